/* Spends its time in a callback of qsort. */
#include <stdlib.h>

static int compare_ints(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

int main(int argc, char **argv)
{
	static int numbers[100000];

	for (int iteration = atoi(argv[1]); iteration--;) {
		for (int index = 0; index < 100000; index++)
			numbers[index] = rand();
		qsort(numbers, 100000, sizeof(int), compare_ints);
	}
}
