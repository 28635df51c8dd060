/* Threads whose waits have known lengths. The argument is the length of the lock wait, in milliseconds. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define POLL_COUNT 100

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile long call_count; /* incremented after calls, so that they are not tail calls */

static long read_clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static NOINLINE void acquire_lock(void)
{
	pthread_mutex_lock(&mutex);
	call_count++;
}

static NOINLINE void poll_briefly(void)
{
	for (int index = 0; index < POLL_COUNT; index++)
		usleep(100);
	call_count++;
}

static NOINLINE void hold_lock(long duration_ms)
{
	usleep(duration_ms * 1000);
	call_count++;
}

static NOINLINE void spin(long duration_ms)
{
	long end_ns = read_clock_ns(CLOCK_THREAD_CPUTIME_ID) + duration_ms * 1000000;

	while (read_clock_ns(CLOCK_THREAD_CPUTIME_ID) < end_ns)
		for (int index = 0; index < 100000; index++)
			call_count++;
}

/* The parent of vfork sleeps uninterruptibly. */
static NOINLINE void wait_for_vfork(void)
{
	if (!vfork()) {
		usleep(50000);
		_exit(0);
	}
	call_count++;
}

/* Prints its tid, and the time from its creation until it had the lock and until it ended. */
static void *run_waiter(void *start_ns)
{
	acquire_lock();
	long locked_ns = read_clock_ns(CLOCK_MONOTONIC) - (long)start_ns;

	spin(50);
	poll_briefly();
	printf("%d %ld %ld\n", gettid(), locked_ns, read_clock_ns(CLOCK_MONOTONIC) - (long)start_ns);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t waiter;

	pthread_mutex_lock(&mutex);
	pthread_create(&waiter, NULL, run_waiter, (void *)read_clock_ns(CLOCK_MONOTONIC));
	hold_lock(atol(argv[1]));
	pthread_mutex_unlock(&mutex);
	wait_for_vfork();
	pthread_join(waiter, NULL);
}
