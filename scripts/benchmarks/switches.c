/* Two threads on one CPU pass a byte back and forth through pipes. For each count on standard input, it makes that many
 * round trips and prints the CPU time per context switch, in nanoseconds. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static int requests[2], responses[2];

static void *echo_bytes(void *unused)
{
	char byte;

	while (read(requests[0], &byte, 1) == 1 && write(responses[1], &byte, 1) == 1)
		;
	return NULL;
}

static long count_switches(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static double read_cpu_time_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void)
{
	cpu_set_t cpus;
	pthread_t thread;
	char byte = 0;
	long count;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus) || pipe(requests) || pipe(responses) ||
	    pthread_create(&thread, NULL, echo_bytes, NULL))
		return 1;
	while (scanf("%ld", &count) == 1) {
		long switch_count = count_switches();
		double start_ns = read_cpu_time_ns();

		while (count--)
			if (write(requests[1], &byte, 1) != 1 || read(responses[0], &byte, 1) != 1)
				return 1;
		printf("%f\n", (read_cpu_time_ns() - start_ns) / (count_switches() - switch_count));
		fflush(stdout);
	}
	return 0;
}
