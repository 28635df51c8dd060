/* usage: paced PROCESSES STACKS. Each second, the processes together cause one page fault in each of STACKS distinct
 * stacks, and at least one each. The stacks are 16 calls deep, among 4,096 functions. They sleep the rest of the time. */
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define DEPTH 16

typedef void step_function(unsigned long path, int depth);
static step_function *steps[4096];
static volatile char *page;

#define STEP(n) \
	__attribute__((noipa)) static void step_##n(unsigned long path, int depth) \
	{ \
		if (depth) \
			steps[path >> 52](path * 6364136223846793005 + 1, depth - 1); \
		else \
			*page; \
	}
#define NAME(n) step_##n,
#define X8(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define X64(X, n) X8(X, n##0) X8(X, n##1) X8(X, n##2) X8(X, n##3) X8(X, n##4) X8(X, n##5) X8(X, n##6) X8(X, n##7)
#define X512(X, n) X64(X, n##0) X64(X, n##1) X64(X, n##2) X64(X, n##3) X64(X, n##4) X64(X, n##5) X64(X, n##6) X64(X, n##7)
#define ALL(X) X512(X, 0) X512(X, 1) X512(X, 2) X512(X, 3) X512(X, 4) X512(X, 5) X512(X, 6) X512(X, 7)

ALL(STEP)
static step_function *steps[4096] = { ALL(NAME) };

int main(int argc, char **argv)
{
	long process_count = atol(argv[1]), stack_count = atol(argv[2]), process_index = 1;

	page = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	while (process_index < process_count && fork() > 0)
		process_index++;
	if (process_index < process_count)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	else if (write(1, "ready\n", 6) < 0)
		return 1;
	for (;; sleep(1)) {
		long stack_index = process_index - 1;

		do {
			step_0000(stack_index % stack_count * 0x9E3779B97F4A7C15, DEPTH - 1);
			madvise((void *)page, 4096, MADV_DONTNEED);
		} while ((stack_index += process_count) < stack_count);
	}
}
