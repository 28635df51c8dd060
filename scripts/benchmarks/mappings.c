/* Prints the CPU time of a small malloc and free, and of an mmap and munmap, in ns. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#define BLOCKS 10000000
#define MAPPINGS 2000

static double read_cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void)
{
	double start = read_cpu_time();

	for (int count = 0; count < BLOCKS; count++) {
		void *volatile block = malloc(64);

		free(block);
	}
	double middle = read_cpu_time();

	for (int count = 0; count < MAPPINGS; count++)
		munmap(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
	fprintf(stderr, "malloc %f mmap %f\n", (middle - start) / BLOCKS, (read_cpu_time() - middle) / MAPPINGS);
	return 0;
}
