/* Faults on the arena's first page, under main and 100 calls of descend. */
#include <sys/mman.h>

static volatile char *const page = (char *)ARENA;

__attribute__((noipa)) void descend(int depth)
{
	if (depth)
		descend(depth - 1);
	else
		*page = 1;
	asm volatile(""); /* prevents a tail call */
}

int main(void)
{
	mmap((void *)page, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	descend(99);
	return 0;
}
