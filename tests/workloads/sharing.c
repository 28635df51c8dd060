/* Two threads on two CPUs that use memory as argv[1] says. Prints how many ms each saw the other run. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LINE __attribute__((aligned(128)))
#define REPEAT for (int round = 0; round < 20000; round++)
#define RUN_NS 150000000L /* of each thread's CPU time */
#define TURN_NS 8000000L

struct {
	volatile long first, second;
} LINE adjacent; /* the aligned type fills its line */
struct {
	volatile long count LINE;
} padded[2];
volatile long common LINE;
volatile long constants[8] LINE;

static struct {
	volatile long heartbeat LINE;
	long overlap_ns LINE;
} *progress;
static pthread_barrier_t *barrier;
static const char *mode;
static int cpus[2];

static long read_cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static int is_mode(const char *name) { return !strcmp(mode, name); }

/* The multiplications keep the loads and stores apart, as in real code, so that the line moves for each. */
__attribute__((noinline)) void increment(volatile long *counter)
{
	unsigned long value = (unsigned long)counter;

	REPEAT {
		(*counter)++;
		for (int step = 0; step < 4; step++)
			asm volatile("" : "+r"(value) : "r"(value *= value));
	}
}

__attribute__((noinline)) void increment_atomically(volatile long *counter) { REPEAT __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

__attribute__((noinline)) void read_value(volatile long *value) { REPEAT for (int n = 0; n < 8; n++) (void)*value; }

/* Its store waits in the store buffer while it divides, so it is hardly ever sampled there. */
__attribute__((noinline)) void publish(volatile long *value)
{
	double quotient = (long)value;

	REPEAT {
		*value = round;
		quotient = 3 / quotient;
		asm volatile("" : "+x"(quotient));
	}
}

static void run_for(long index, long duration_ns)
{
	volatile long *own_counter = index ? &adjacent.second : &adjacent.first;

	for (long now = read_cpu_time(), end = now + duration_ns; now < end;) {
		long heartbeat = progress[!index].heartbeat, start = now;

		if (is_mode("true"))
			increment_atomically(&common);
		else if (is_mode("padded"))
			increment_atomically(&padded[index].count);
		else if (is_mode("one-sided"))
			(index ? publish : increment_atomically)(own_counter);
		else if (is_mode("read-only"))
			read_value(&constants[index]);
		else if (is_mode("false"))
			increment(own_counter);
		else /* an uncontended plain increment is too fast to be sampled */
			increment_atomically(own_counter);
		progress[index].heartbeat++;
		now = read_cpu_time();
		if (heartbeat != progress[!index].heartbeat)
			progress[index].overlap_ns += now - start;
	}
}

static void *run_thread(void *argument)
{
	long index = (long)argument;
	cpu_set_t cpu;

	CPU_ZERO(&cpu);
	CPU_SET(cpus[is_mode("one-cpu") ? 0 : index], &cpu);
	sched_setaffinity(0, sizeof(cpu), &cpu);
	if (!is_mode("one-cpu")) /* so that other work leaves both CPUs to the threads */
		pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 });
	pthread_barrier_wait(barrier);
	if (!is_mode("turns")) {
		run_for(index, RUN_NS);
		return NULL;
	}
	for (long turn = 0; turn < 2 * RUN_NS / TURN_NS; turn++) {
		if (turn % 2 == index)
			run_for(index, TURN_NS);
		pthread_barrier_wait(barrier);
	}
	return NULL;
}

int main(int argument_count, char **arguments)
{
	cpu_set_t allowed;
	pthread_t thread;
	pthread_barrierattr_t attributes;

	mode = arguments[argument_count - 1];
	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int cpu = 0, count = 0; cpu < CPU_SETSIZE && count < 2; cpu++)
		if (CPU_ISSET(cpu, &allowed))
			cpus[count++] = cpu;
	progress = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	barrier = (pthread_barrier_t *)&progress[2];
	pthread_barrierattr_init(&attributes);
	pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(barrier, &attributes, 2);
	if (is_mode("processes")) {
		if (!fork())
			_exit((long)run_thread((void *)1));
		run_thread(NULL);
		wait(NULL);
	} else {
		pthread_create(&thread, NULL, run_thread, (void *)1);
		run_thread(NULL);
		pthread_join(thread, NULL);
	}
	fprintf(stderr, "overlap %ld ms\n", (progress[0].overlap_ns + progress[1].overlap_ns) / 1000000);
}
