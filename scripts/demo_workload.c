/* Something for each view to find: cache misses, a coin-toss branch, and pages that keep faulting. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define NODES (1 << 19) /* 32 MB */
#define REQUESTS 200
#define SCRATCH_PAGES 3
#define FUNCTION __attribute__((noipa))

struct node {
	struct node *next;
	char rest_of_cache_line[56];
};

static uint64_t random_state = 1;
static volatile long heads, tails;

static inline __attribute__((always_inline)) uint64_t next_random(void)
{
	random_state ^= random_state << 13;
	random_state ^= random_state >> 7;
	return random_state ^= random_state << 17;
}

/* Sattolo's shuffle: one cycle through every node, in an order that no prefetcher can guess. */
FUNCTION struct node *build_list(void)
{
	struct node *nodes = calloc(NODES, sizeof(*nodes));

	if (!nodes)
		abort();
	for (long n = 0; n < NODES; n++)
		nodes[n].next = &nodes[n];
	for (long n = NODES - 1; n > 0; n--) {
		struct node *other = &nodes[next_random() % n], *next = other->next;

		other->next = nodes[n].next;
		nodes[n].next = next;
	}
	return nodes;
}

FUNCTION struct node *chase_pointers(struct node *node)
{
	for (int step = 0; step < 20000; step++)
		node = node->next;
	return node;
}

FUNCTION void toss_coins(void)
{
	for (int toss = 0; toss < 200000; toss++) {
		if (next_random() & 1)
			heads++;
		else
			tails++;
	}
}

/* Gives its pages back each time, so the next request faults them in again. */
FUNCTION void fill_scratch(char *scratch, long page_size)
{
	for (long page = 0; page < SCRATCH_PAGES; page++)
		scratch[page * page_size] = 1;
	madvise(scratch, SCRATCH_PAGES * page_size, MADV_DONTNEED);
}

FUNCTION struct node *serve_request(struct node *node, char *scratch, long page_size)
{
	fill_scratch(scratch, page_size);
	toss_coins();
	return chase_pointers(node);
}

int main(void)
{
	long page_size = sysconf(_SC_PAGESIZE);
	char *scratch = aligned_alloc(page_size, SCRATCH_PAGES * page_size);
	struct node *node = build_list();

	if (!scratch)
		abort();
	for (int request = 0; request < REQUESTS; request++)
		node = serve_request(node, scratch, page_size);
	return 0;
}
