/* False sharing: two threads, each with its own counter, on one cache line. -DFIXED gives each a line. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct {
	atomic_long hits;
#ifdef FIXED
	_Alignas(128) /* some CPUs fetch 64-byte lines in pairs */
#endif
	atomic_long misses;
} stats __attribute__((aligned(128)));

static long requests;

/* In so short a run the scheduler may leave both threads on one CPU, where sharing costs nothing. */
static void move_to_cpu(int index)
{
	cpu_set_t cpus;

	sched_getaffinity(0, sizeof(cpus), &cpus);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus) && index-- != 0)
			CPU_CLR(cpu, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
}

void *count_hits(void *unused)
{
	move_to_cpu(0);
	for (long left = requests; left > 0; left--)
		stats.hits++;
	return unused;
}

void *count_misses(void *unused)
{
	move_to_cpu(1);
	for (long left = requests; left > 0; left--)
		stats.misses++;
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t first, second;

	requests = (argc > 1 ? atoi(argv[1]) : 8) * 4000000L;
	if (pthread_create(&first, NULL, count_hits, NULL) || pthread_create(&second, NULL, count_misses, NULL))
		abort();
	pthread_join(first, NULL);
	pthread_join(second, NULL);
	fprintf(stderr, "counted %ld\n", stats.hits + stats.misses);
	return 0;
}
