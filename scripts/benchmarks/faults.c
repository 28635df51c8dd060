/* usage: faults FAULTS DISTINCT_PAGES DEPTH. Starts after one byte or EOF on stdin.
 * The faults are reads of the zero page, the cheapest kind, so that the sampling overhead dominates. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096L
#define BATCH 256
#define BRANCHES ((unsigned long *)0x100000000000) /* suite_sampling.py reads its branch records from this address */
#define DISTINCT_BRANCHES 448

__attribute__((noipa)) static void touch_pages(volatile char *pages)
{
	for (long page = 0; page < BATCH; page++)
		pages[page * PAGE];
}

__attribute__((noipa)) static void recurse(int depth, char *pages, long faults, long distinct_pages)
{
	volatile char locals[32] = {};

	if (depth > 0)
		return recurse(depth - 1 + locals[0], pages, faults, distinct_pages);
	for (long fault_count = 0; fault_count < faults; fault_count += BATCH) {
		touch_pages(pages + fault_count % distinct_pages * PAGE);
		madvise(pages + fault_count % distinct_pages * PAGE, BATCH * PAGE, MADV_DONTNEED);
	}
}

int main(int argc, char **argv)
{
	long faults = atol(argv[1]), distinct_pages = atol(argv[2]);
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
	char *pages = mmap(NULL, (distinct_pages + BATCH) * PAGE, PROT_READ, flags, -1, 0), start_byte;

	madvise(pages, (distinct_pages + BATCH) * PAGE, MADV_NOHUGEPAGE);
	mmap(BRANCHES, DISTINCT_BRANCHES * 24, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0);
	for (long n = 0; n < DISTINCT_BRANCHES; n++) {
		BRANCHES[3 * n] = 0x400000 + 23 * n;
		BRANCHES[3 * n + 1] = 0x400000 + 71 * n % 9000;
		BRANCHES[3 * n + 2] = (n % 40 + 1) << 4 | (n % 16 ? 2 : 1);
	}
	if (read(0, &start_byte, 1) < 0)
		return 1;
	recurse(atoi(argv[3]) - 4, pages, faults, distinct_pages); /* 4 frames are libc, main, recurse and touch_pages */
	return 0;
}
