/* usage: memory_stalls MODE MILLISECONDS. Runs one loop for that much CPU time. Each loop has one slow instruction. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LOOP __attribute__((noinline)) uint64_t
#define ITERATIONS 100000
#define NEXT(state) ((state) * 6364136223846793005ULL + 1442695040888963407ULL)

uint32_t large[1 << 25], small[1024];
struct { uint64_t padding[3], value; } counter __attribute__((aligned(64)));

/* Each index depends on the loads before it, so the misses in `large` do not overlap. */
LOOP sum_arrays(uint64_t state)
{
	for (int i = 0; i < ITERATIONS; i++) {
		state = NEXT(state);
		state += large[state >> 39] + (uint64_t)small[state & 1023] + small[state >> 10 & 1023];
	}
	return state;
}

LOOP add_atomically(uint64_t state)
{
	for (int i = 0; i < ITERATIONS; i++)
		__atomic_fetch_add(&counter.value, 1, __ATOMIC_RELAXED);
	return state;
}

LOOP multiply(uint64_t state)
{
	for (int i = 0; i < ITERATIONS; i++)
		state = NEXT(state) * state;
	return state;
}

int main(int argc, char **argv)
{
	uint64_t (*loop)(uint64_t) = argv[1][0] == 's' ? sum_arrays : argv[1][0] == 'a' ? add_atomically : multiply;
	volatile uint64_t state = 1;

	if (loop == sum_arrays) /* or every page would be the one zero page */
		for (size_t i = 0; i < sizeof(large) / sizeof(*large); i += 1024)
			large[i] = small[i >> 15] = argc;
	for (clock_t end = clock() + atol(argv[2]) * (CLOCKS_PER_SEC / 1000); clock() < end;)
		state = loop(state);
	return 0;
}
