/* A minimal JIT: copies a function that faults into anonymous memory, and lists it in a perf map. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096L
#define SLOT 256
#define CODE ((char *)0x300000000000)
#define ARENA ((char *)0x200000000000)

__attribute__((section("copied"))) void touch(char *pages, long count)
{
	for (long page = 0; page < count; page++)
		((volatile char *)pages)[page * PAGE] = 1;
}
extern char __start_copied[], __stop_copied[];

static char *map_path(void)
{
	static char path[64];

	sprintf(path, "/tmp/perf-%d.map", getpid());
	return path;
}

static void define(long slot, const char *name)
{
	static pid_t writer;
	FILE *map = fopen(map_path(), writer == getpid() ? "a" : "w");

	writer = getpid();
	fprintf(map, "%lx %x %s\n", (long)(CODE + slot * SLOT), SLOT, name);
	fclose(map);
}

static void map_code(void)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

	mmap(ARENA, 1000 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
	madvise(ARENA, 1000 * PAGE, MADV_NOHUGEPAGE);
	mmap(CODE, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0);
	for (long offset = 0; offset < PAGE; offset += SLOT)
		memcpy(CODE + offset, __start_copied, __stop_copied - __start_copied);
	__builtin___clear_cache(CODE, CODE + PAGE);
}

static void run(void (*touch_function)(char *, long), long faults)
{
	touch_function(ARENA, faults);
	madvise(ARENA, faults * PAGE, MADV_DONTNEED);
}

#define IS(step, arguments) (!strcmp(argv[0], step) && (consumed = 1 + (arguments)) <= argc)

/* The arguments are steps, run in order. */
int main(int argc, char **argv)
{
	int consumed = 1;

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (argc--, argv++; argc; argc -= consumed, argv += consumed) {
		if (IS("map", 0)) {
			map_code();
		} else if (IS("define", 2)) { /* SLOT NAME */
			define(atol(argv[1]), argv[2]);
		} else if (IS("run", 2)) { /* SLOT FAULTS */
			run((void (*)(char *, long))(CODE + atol(argv[1]) * SLOT), atol(argv[2]));
		} else if (IS("native", 1)) { /* FAULTS */
			run(touch, atol(argv[1]));
		} else if (IS("fork", 0)) { /* the child runs the remaining steps */
			if (fork())
				return wait(NULL) < 0;
		} else if (IS("wait", 0)) {
			puts("ready");
			getchar();
		} else if (IS("unlink", 0)) {
			unlink(map_path());
		} else {
			return 2;
		}
	}
	return 0;
}
