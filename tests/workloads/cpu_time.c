/* Workloads whose CPU time is split in known parts. Each prints its user plus system time, and that of the parts. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ITERATIONS_PER_CLOCK_READ 20000

static long task_duration_ns, task_count;
static long main_ns, task_ns;
static pthread_barrier_t barrier;

static long read_thread_clock(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* Uses at least `duration_ns` of CPU time, and returns how much. */
#define DEFINE_SPIN(name) \
	__attribute__((noipa)) long name(long duration_ns) \
	{ \
		long start = read_thread_clock(), elapsed; \
		do { \
			for (volatile int iteration = 0; iteration < ITERATIONS_PER_CLOCK_READ; iteration++) \
				; \
		} while ((elapsed = read_thread_clock() - start) < duration_ns); \
		return elapsed; \
	}
DEFINE_SPIN(spin_in_main)
DEFINE_SPIN(spin_in_task)

static void *run_short_thread(void *unused)
{
	task_ns += spin_in_task(task_duration_ns);
	return NULL;
}

static void *run_pool_thread(void *unused)
{
	pthread_barrier_wait(&barrier);
	for (int burst = 0; burst < 4; burst++) {
		__atomic_fetch_add(&task_ns, spin_in_task(task_duration_ns / 4), __ATOMIC_RELAXED);
		usleep(2000);
	}
	pthread_barrier_wait(&barrier);
	return NULL;
}

static long read_process_time(void)
{
	long total_us = 0;

	for (int who = RUSAGE_CHILDREN; who <= RUSAGE_SELF; who++) {
		struct rusage usage;

		getrusage(who, &usage);
		total_us += (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000L;
		total_us += usage.ru_utime.tv_usec + usage.ru_stime.tv_usec;
	}
	return total_us * 1000;
}

static void move_to_cpu(int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		abort();
}

/* Usage: cpu_time MODE TASK_COUNT TASK_MICROSECONDS [wait]
 * main uses as much time as the tasks do. With `wait`, it prints "ready" and waits for a line first. */
int main(int argc, char **argv)
{
	const char *mode = argv[1];
	pthread_t thread;

	task_count = atol(argv[2]);
	task_duration_ns = atol(argv[3]) * 1000;
	if (!strcmp(mode, "pool")) {
		pthread_barrier_init(&barrier, NULL, task_count + 1);
		for (long index = 0; index < task_count; index++)
			pthread_create(&thread, NULL, run_pool_thread, NULL);
	}
	if (argc > 4) {
		puts("ready");
		fflush(stdout);
		getchar();
	}
	long start_ns = read_process_time();

	if (!strcmp(mode, "pool")) {
		pthread_barrier_wait(&barrier);
		main_ns = spin_in_main(task_count * task_duration_ns);
		pthread_barrier_wait(&barrier);
	} else if (!strcmp(mode, "migrate")) { /* TASK_COUNT is not a count here: 100 * first CPU + second CPU */
		move_to_cpu(task_count / 100);
		main_ns = spin_in_main(task_duration_ns);
		move_to_cpu(task_count % 100);
		task_ns = spin_in_task(task_duration_ns);
	} else {
		for (long index = 0; index < task_count; index++) {
			/* From 0 to twice the duration, so that the loop has no period. */
			main_ns += spin_in_main(random() % (2 * task_duration_ns));
			if (!strcmp(mode, "threads")) {
				pthread_create(&thread, NULL, run_short_thread, NULL);
				pthread_join(thread, NULL);
				continue;
			}
			if (!fork())
				_exit(!spin_in_task(task_duration_ns));
			wait(NULL);
			task_ns += task_duration_ns;
		}
	}
	fprintf(stderr, "times %ld %ld %ld\n", read_process_time() - start_ns, main_ns, task_ns);
	return 0;
}
