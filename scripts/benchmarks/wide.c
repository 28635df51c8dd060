/* usage: wide FAULTS PROCESSES THREADS PAGES SKEWED DEPTH. The faults are divided among the tasks, which all
 * run concurrently and start after one byte or EOF on stdin. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L

static long faults_per_thread, pages, skewed, depth;
static pthread_barrier_t start_barrier;

/* Weak defaults, overridden by the generated program of the `binary` case. */
typedef void touch_function(volatile char *page);
__attribute__((noipa)) static void touch_page(volatile char *page) { *page; }
__attribute__((weak)) touch_function *touch_functions[] = { touch_page };
__attribute__((weak)) long touch_function_count = 1;

__attribute__((noipa)) static void recurse(long remaining_depth, char *memory, unsigned short *seed)
{
	if (remaining_depth > 0)
		return recurse(remaining_depth - 1, memory, seed);
	for (long fault_count = 0; fault_count < faults_per_thread; fault_count++) {
		char *page = memory + PAGE * (long)(skewed ? pow(pages, erand48(seed)) : pages * erand48(seed));

		touch_functions[nrand48(seed) % touch_function_count](page);
		madvise(page, PAGE, MADV_DONTNEED);
	}
}

static void *run_thread(void *thread_index)
{
	char *memory = mmap(0, (pages + 1) * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	madvise(memory, (pages + 1) * PAGE, MADV_NOHUGEPAGE);
	pthread_barrier_wait(&start_barrier);
	recurse(depth - 3, memory, (unsigned short[]){ 1, getpid(), (long)thread_index });
	return 0;
}

int main(int argc, char **argv)
{
	long processes = atol(argv[2]), threads = atol(argv[3]), process_count = 1;
	pthread_t *thread_ids = calloc(threads, sizeof(pthread_t));
	char start_byte;

	faults_per_thread = atol(argv[1]) / processes / threads;
	pages = atol(argv[4]), skewed = atol(argv[5]), depth = atol(argv[6]);
	while (process_count < processes && fork() > 0)
		process_count++;
	pthread_barrier_init(&start_barrier, 0, threads);
	for (long index = 1; index < threads; index++)
		pthread_create(&thread_ids[index], 0, run_thread, (void *)index);
	if (process_count == processes)
		write(1, "ready\n", 6);
	if (read(0, &start_byte, 1) < 0)
		return 1;
	run_thread(0);
	for (long index = 1; index < threads; index++)
		pthread_join(thread_ids[index], 0);
	while (wait(0) > 0)
		;
}
