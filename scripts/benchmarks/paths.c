/* usage: paths FAULTS. Page faults in 64 functions, along 2,000 call paths of mixed depth in a random order. */
#include <stdlib.h>
#include <sys/mman.h>

#define PAGE 4096L
#define BATCH 256
#define PATHS 2000

typedef void step(unsigned long path, int depth, volatile char *page);
extern step *steps[64];

#define STEP(n) \
	__attribute__((noipa)) void step_##n(unsigned long path, int depth, volatile char *page) \
	{ \
		if (depth) \
			steps[path >> 58](path * 6364136223846793005 + 1, depth - 1, page); \
		else \
			*page; \
	}
#define NAME(n) step_##n,
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define ALL(X) EIGHT(X, 0) EIGHT(X, 1) EIGHT(X, 2) EIGHT(X, 3) EIGHT(X, 4) EIGHT(X, 5) EIGHT(X, 6) EIGHT(X, 7)

ALL(STEP)
step *steps[64] = { ALL(NAME) };

int main(int argc, char **argv)
{
	char *pages = mmap(NULL, BATCH * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (long fault_count = 0; fault_count < atol(argv[1]); fault_count += BATCH) {
		for (long page = 0; page < BATCH; page++) {
			unsigned long path = random() % PATHS;

			steps[0](path * 0x9e3779b97f4a7c15, 1 + path % 37, pages + page * PAGE);
		}
		madvise(pages, BATCH * PAGE, MADV_DONTNEED);
	}
	return 0;
}
