/* Globals of many shapes. Without arguments it faults on 3 pages of one member and 5 of another. */
#include <pthread.h>

#define PAGE 4096

struct counters {
	char tag;
	long hits, marker[0], misses;
	struct { int low, high; } range;
	union { int whole; short halves[2]; };
	unsigned ready : 1, closed : 1, : 6, level : 8;
	pthread_mutex_t mutex;
};
typedef volatile struct { long lock; int uses[6]; } slot;

struct counters stats;
static slot table[1000][3];
long plain[100];
union { struct { char kind; long id; } key; char small; slot rows[2]; } either;
struct { char first[3 * PAGE], second[5 * PAGE]; } paged __attribute__((aligned(PAGE)));

static inline __attribute__((always_inline)) void poke(volatile char *at)
{
	*at = 1; /* the fault */
}

static inline __attribute__((always_inline)) void sweep(char *memory, long pages)
{
	for (long page = 0; page < pages; page++)
		poke(memory + page * PAGE); /* the call */
}

__attribute__((noinline)) void touch(char *memory, long pages)
{
	sweep(memory, pages);
}

__attribute__((noinline)) long bump(int row)
{
	static volatile struct { long calls, rows; } seen;

	seen.rows += row;
	return seen.calls++ + table[row][1].lock++;
}

int main(int argc, char **argv)
{
	touch(paged.first, argc + 2);
	touch(paged.second, argc + 4);
	return bump(argc) != 0;
}
