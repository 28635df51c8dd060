/* Calls getppid 30,000 times under `first` and 60,000 times under `second`, alternately. The two stacks have the same
 * stack pointer, and differ only in return addresses and a counter. */
#include <unistd.h>

#define FUNCTION(name, call) \
	__attribute__((noipa)) void name(volatile long counter) \
	{ \
		call; \
		asm volatile(""); /* prevents a tail call */ \
	}

FUNCTION(leaf, getppid())
FUNCTION(first, leaf(counter))
FUNCTION(second, leaf(counter))

int main(void)
{
	for (long index = 0; index < 90000; index++)
		(index % 3 ? second : first)(index * 41);
	return 0;
}
