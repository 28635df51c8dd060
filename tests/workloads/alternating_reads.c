/* One call of read() blocks three times on a pipe and then once on a socket, 50 times over. */
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define READ_COUNT 200

static int read_byte(int fd)
{
	char byte;

	return read(fd, &byte, 1) == 1;
}

static void wait_until_blocked(pid_t pid)
{
	char path[32], state = 0;

	sprintf(path, "/proc/%d/stat", pid);
	while (state != 'S') {
		usleep(200);
		FILE *file = fopen(path, "r");

		if (!file || fscanf(file, "%*d %*s %c", &state) != 1)
			_exit(1);
		fclose(file);
	}
}

int main(void)
{
	int fds[2][2];

	if (pipe(fds[0]) || socketpair(AF_UNIX, SOCK_STREAM, 0, fds[1]))
		return 1;
	int is_reader = fork();

	for (int index = 0; index < READ_COUNT; index++) {
		int *pair = fds[index % 4 == 3];

		if (!is_reader)
			wait_until_blocked(getppid());
		if (is_reader ? !read_byte(pair[0]) : write(pair[1], "", 1) != 1)
			return 1;
	}
	return 0;
}
