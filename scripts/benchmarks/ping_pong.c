/* usage: ping_pong COUNT. Two processes pass a byte back and forth COUNT times, with two context switches each time. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int pipes[2][2];
	char byte = 0;

	if (pipe(pipes[0]) || pipe(pipes[1]))
		return 1;
	int is_child = !fork();

	if (is_child && write(pipes[1][1], &byte, 1) != 1)
		return 1;
	for (long count = atol(argv[1]); count; count--)
		if (read(pipes[!is_child][0], &byte, 1) != 1 || write(pipes[is_child][1], &byte, 1) != 1)
			return 1;
	wait(NULL);
	return 0;
}
