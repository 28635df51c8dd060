/* usage: spin. Loops over 512 arithmetic functions. On SIGUSR1, prints its interrupted time and its CPU time, in seconds.
 * A gap between consecutive clock reads counts as an interrupt, unless it exceeds MAX_GAP_NS, which implies preemption. */
#include <signal.h>
#include <stdio.h>
#include <time.h>

#define MIN_GAP_NS 700
#define MAX_GAP_NS 100000

#define STEP(n) \
	__attribute__((noipa)) long step_##n(long x) \
	{ \
		for (int iteration = 0; iteration < 40; iteration++) \
			x = x * 6364136223846793005 + 1##n; \
		return x; \
	}
#define NAME(n) step_##n,
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define ALL(X) SIXTY_FOUR(X, 0) SIXTY_FOUR(X, 1) SIXTY_FOUR(X, 2) SIXTY_FOUR(X, 3) SIXTY_FOUR(X, 4) SIXTY_FOUR(X, 5) SIXTY_FOUR(X, 6) SIXTY_FOUR(X, 7)

ALL(STEP)
static long (*steps[512])(long) = { ALL(NAME) };
static volatile sig_atomic_t is_report_requested;

static void request_report(int signal)
{
	is_report_requested = 1;
}

static long read_clock_ns(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void)
{
	long interrupted_ns = 0, x = 1, previous_ns = read_clock_ns(CLOCK_MONOTONIC);

	signal(SIGUSR1, request_report);
	for (is_report_requested = 1;;) {
		long current_ns = read_clock_ns(CLOCK_MONOTONIC), gap_ns = current_ns - previous_ns;

		if (gap_ns > MIN_GAP_NS && gap_ns < MAX_GAP_NS)
			interrupted_ns += gap_ns;
		previous_ns = current_ns;
		x = steps[(unsigned long)x >> 55](x);
		if (is_report_requested) {
			is_report_requested = 0;
			printf("%f %f\n", interrupted_ns / 1e9, read_clock_ns(CLOCK_PROCESS_CPUTIME_ID) / 1e9);
			fflush(stdout);
		}
	}
}
