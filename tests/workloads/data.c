/* Faults on each kind of memory, a different number of pages for each. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L
#define PAGES(name, count) char name[(count) * PAGE] __attribute__((aligned(PAGE)))

PAGES(initialised, 11) = { 1 };
PAGES(zeroed, 12);
static PAGES(private_to_file, 13);

__attribute__((noipa)) void touch(char *memory, long pages)
{
	for (long page = 0; page < pages; page++)
		((volatile char *)memory)[page * PAGE] = 1;
}

static char *map(long pages, int flags, int file)
{
	char *memory = mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, flags, file, 0);

	madvise(memory, pages * PAGE, MADV_NOHUGEPAGE);
	return memory;
}

/* The argument is a file of at least 17 pages. */
int main(int argc, char **argv)
{
	int file = open(argv[1], O_RDWR);

	touch(initialised, 11);
	touch(zeroed, 12);
	touch(private_to_file, 13);
	touch((char *)sbrk(15 * PAGE) + PAGE, 14);
	touch((char *)&file - 100 * PAGE, 15);
	touch(map(16, MAP_PRIVATE | MAP_ANONYMOUS, -1), 16);
	touch(map(17, MAP_PRIVATE, file), 17);
	/* The same three pages, at another address in each of two processes. */
	touch(map(3, MAP_SHARED, file), 3);
	if (!fork())
		touch(map(3, MAP_SHARED, file), 3);
	wait(NULL);
	return 0;
}
