/* Built with -fsanitize=address, this spends its time in libasan: optimised C++ whose DWARF comes with gcc. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
	char *allocations[1024] = { 0 }, text[64];

	for (long iteration = atol(argv[1]); iteration--;) {
		char **slot = allocations + iteration % 1024;

		snprintf(text, sizeof(text), "%ld %s", iteration, argv[0]);
		free(*slot);
		*slot = iteration % 3 ? strdup(text) : calloc(1, iteration % 3000 + 1);
		*slot = realloc(*slot, strlen(*slot) + 1 + iteration % 200);
	}
	_Exit(0);
}
