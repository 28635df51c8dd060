/* Replaces its own code with a copy, as programs do that run from huge pages, and then faults in the arena.
 * argv[1] is `mremap`, or `mmap` for an in-place copy. With a second argument it waits for input first. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ARENA ((char *)0x200000000000)
#define BYTES (2 << 20)
#define HOT __attribute__((section("hot"), noipa))
#define NO_TAIL_CALL() asm volatile("")

asm(".section hot,\"ax\"; .balign 2 << 20; hot_start: .text");
extern char hot_start[] __attribute__((visibility("hidden")));
HOT static void leaf(void) { *(volatile char *)ARENA = 1; }
HOT static void middle(void) { leaf(); NO_TAIL_CALL(); }
HOT static void outer(void) { middle(); NO_TAIL_CALL(); }
asm(".section hot,\"ax\"; .balign 2 << 20; .skip 8192; .text");

int run(int argc, char **argv)
{
	volatile char sized_at_run_time[argc]; /* gives this function a frame pointer, which would skip the others */
	int flags = MAP_PRIVATE | MAP_ANONYMOUS, protection = PROT_READ | PROT_WRITE | PROT_EXEC;
	char *copy = memcpy(mmap(0, BYTES, protection, flags, -1, 0), hot_start, BYTES);

	if (!strcmp(argv[1], "mremap"))
		mremap(copy, BYTES, BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, hot_start);
	else
		memcpy(mmap(hot_start, BYTES, protection, flags | MAP_FIXED, -1, 0), copy, BYTES);
	mmap(ARENA, 4096, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0);
	if (argc > 2) {
		write(1, "ready\n", 6);
		getchar();
	}
	outer();
	return sized_at_run_time[0] = 0;
}
