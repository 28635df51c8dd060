/*
 * spe_workload SCRIPT REPEAT_COUNT PAUSE_US [START_FILE]
 *
 * Writes the records in SCRIPT to /dev/lab_spe. With START_FILE, it first waits until that file exists, and
 * spins at the end until it is killed. It is linked at a fixed address, so that a script can name its symbols.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

long counters[8] __attribute__((aligned(64)));

void lookup(void) {}
void insert(void) {}

int main(int argc, char **argv)
{
	static char script[1 << 20];
	ssize_t size = read(open(argv[1], O_RDONLY), script, sizeof(script));
	int device_fd = open("/dev/lab_spe", O_WRONLY);

	while (argc > 4 && access(argv[4], F_OK))
		usleep(20000);
	for (int round = atoi(argv[2]); round > 0; round--) {
		if (write(device_fd, script, size) != size)
			return 1;
		usleep(atoi(argv[3]));
	}
	if (argc > 4) {
		dprintf(STDOUT_FILENO, "written\n");
		for (;;)
			;
	}
	return 0;
}
