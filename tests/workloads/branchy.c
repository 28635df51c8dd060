/* Never run: tests walk its machine code to synthesize branch records. */
#include <unistd.h>

int twice(int n)
{
	return 2 * n;
}

int step(int n)
{
	if (n & 1)
		return 3 * n + 1;
	return n / 2;
}

int main(int count, char **arguments)
{
	int (*next)(int) = count > 1 ? twice : step;

	for (;;) {
		count = next(count);
		if (count > 9)
			count = step(count);
		else
			count += getpid();
	}
}
