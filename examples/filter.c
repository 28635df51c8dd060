/* An unpredictable branch: a filter that keeps a random half. -DFIXED does the same with no branch. */
#include <stdio.h>
#include <stdlib.h>

#define PRICES (1 << 20) /* too many for a predictor to learn */

unsigned char prices[PRICES], cheap[PRICES];

__attribute__((noipa)) long keep_cheap(int limit)
{
	long kept = 0;

	for (long n = 0; n < PRICES; n++) {
#ifdef FIXED
		cheap[kept] = prices[n];
		kept += prices[n] < limit;
#else
		if (prices[n] < limit)
			cheap[kept++] = prices[n];
#endif
	}
	return kept;
}

int main(int argc, char **argv)
{
	long kept = 0;

	for (long n = 0; n < PRICES; n++)
		prices[n] = random();
	for (int rounds = (argc > 1 ? atoi(argv[1]) : 8) * 16; rounds > 0; rounds--)
		kept += keep_cheap(128);
	fprintf(stderr, "kept %ld\n", kept);
	return 0;
}
