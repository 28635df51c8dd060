/* A pointer chase: orders that are linked in another order than they lie in. -DFIXED reads them as they lie. */
#include <stdio.h>
#include <stdlib.h>

#define ORDERS (1 << 20) /* 64 MB */

struct order {
	struct order *next;
	long amount;
	char customer[48];
};

struct order orders[ORDERS] __attribute__((aligned(64)));

/* Sattolo's shuffle: one ring through every order, which no prefetcher can guess. */
__attribute__((noinline)) void link_orders(void)
{
	for (long n = 0; n < ORDERS; n++)
		orders[n] = (struct order){ .next = &orders[n], .amount = n % 100 };
	for (long n = ORDERS - 1; n > 0; n--) {
		struct order *other = &orders[random() % n], *next = other->next;

		other->next = orders[n].next;
		orders[n].next = next;
	}
}

__attribute__((noipa)) long sum_orders(void)
{
	struct order *order = orders;
	long sum = 0;

	for (long n = 0; n < ORDERS; n++) {
#ifdef FIXED
		order = &orders[n];
#else
		order = order->next;
#endif
		sum += order->amount;
	}
	return sum;
}

int main(int argc, char **argv)
{
	long sum = 0;

	link_orders();
	for (int rounds = argc > 1 ? atoi(argv[1]) : 8; rounds > 0; rounds--)
		sum += sum_orders();
	fprintf(stderr, "sum %ld\n", sum);
	return 0;
}
