/* 700 page faults in kernel mode, inside read(), then 300 in user mode. */
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096L
#define ARENA ((char *)0x200000000000)

void read_into(char *pages, long count)
{
	int pipe_fds[2];

	if (pipe(pipe_fds))
		_exit(1);
	for (long page = 0; page < count; page++)
		if (write(pipe_fds[1], "x", 1) != 1 || read(pipe_fds[0], pages + page * PAGE, 1) != 1)
			_exit(1);
}

void touch(char *pages, long count)
{
	for (long page = 0; page < count; page++)
		pages[page * PAGE] = 1;
}

int main(void)
{
	if (mmap(ARENA, 1000 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != ARENA)
		return 1;
	madvise(ARENA, 1000 * PAGE, MADV_NOHUGEPAGE);
	read_into(ARENA, 700);
	touch(ARENA + 700 * PAGE, 300);
	return 0;
}
