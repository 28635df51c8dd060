/* Usage: stack_workload MILLISECONDS MODE... Spends that much CPU time in each mode, under main -> run_MODE. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define VALUE_COUNT 200

static volatile long sink;
static int values[VALUE_COUNT];

NOINLINE void spin_loop(long iteration_count)
{
	for (long index = 0; index < iteration_count; index++)
		sink += index;
}

NOINLINE int compare_values(const void *first, const void *second)
{
	spin_loop(2);
	return *(const int *)first - *(const int *)second;
}

NOINLINE void run_sort(void)
{
	for (int index = 0; index < VALUE_COUNT; index++)
		values[index] = index * 7919 % VALUE_COUNT;
	qsort(values, VALUE_COUNT, sizeof(int), compare_values);
	sink++; /* prevents a tail call */
}

NOINLINE void handle_signal(int signal_number)
{
	spin_loop(20000);
	sink += signal_number;
}

/* The signal interrupts a system call. */
NOINLINE void run_signal(void)
{
	kill(getpid(), SIGUSR1);
	sink++;
}

NOINLINE void wait_in_leaf(volatile long *flag)
{
	while (!*flag)
		;
}

static volatile long has_expired;

NOINLINE void handle_timer(int signal_number)
{
	spin_loop(500000);
	has_expired = signal_number;
}

/* The signal interrupts a function whose return address is only in the link register. */
NOINLINE void run_timer(void)
{
	has_expired = 0;
	setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 1000 }, NULL);
	wait_in_leaf(&has_expired);
	sink++;
}

NOINLINE void run_clock(void)
{
	struct timespec now;

	for (int index = 0; index < 1000; index++)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

NOINLINE void *start_thread_work(void *argument)
{
	spin_loop(500000);
	return argument;
}

NOINLINE void run_thread(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, start_thread_work, NULL);
	pthread_join(thread, NULL);
}

static const struct {
	const char *name;
	void (*run)(void);
} modes[] = {
	{ "sort", run_sort },	{ "signal", run_signal }, { "timer", run_timer },
	{ "clock", run_clock }, { "thread", run_thread },
};

int main(int argc, char **argv)
{
	signal(SIGUSR1, handle_signal);
	signal(SIGALRM, handle_timer);
	for (int argument = 2; argument < argc; argument++) {
		clock_t end = clock() + atol(argv[1]) * (CLOCKS_PER_SEC / 1000);

		for (size_t index = 0; index < sizeof(modes) / sizeof(modes[0]); index++)
			while (!strcmp(argv[argument], modes[index].name) && clock() < end)
				modes[index].run();
	}
	return 0;
}
