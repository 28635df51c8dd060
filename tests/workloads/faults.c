/* Page faults whose count, address and callers are known exactly. Build with frame pointers. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define BATCH 256
#define ARENA ((char *)0x200000000000) /* fixed, so that tests know the addresses */

#ifndef TOUCH /* another build of this file is then another program */
#define TOUCH touch
#endif

/* All counted faults happen here: one for each page. */
__attribute__((noipa)) void TOUCH(char *pages, long count)
{
	for (long page = 0; page < count; page++)
		((volatile char *)pages)[page * PAGE] = 1;
}

static char *map_pages(char *address, long count)
{
	char *pages = mmap(address, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (pages == MAP_FAILED || (address && pages != address))
		abort();
	madvise(pages, count * PAGE, MADV_NOHUGEPAGE);
	return pages;
}

/* Cycles through `distinct` pages, releasing each with MADV_DONTNEED after touching it. */
static void fault(char *pages, long distinct, long faults, void (*touch_function)(char *, long))
{
	for (long index = 0, count; faults; faults -= count, index = (index + count) % distinct) {
		count = faults < BATCH ? faults : BATCH;
		count = count < distinct - index ? count : distinct - index;
		touch_function(pages + index * PAGE, count);
		madvise(pages + index * PAGE, count * PAGE, MADV_DONTNEED);
	}
}

static void *hot(void *faults)
{
	char *pages = map_pages(NULL, BATCH);

	fault(pages, BATCH, (long)faults, TOUCH);
	munmap(pages, BATCH * PAGE);
	return NULL;
}

/* The bits of `path` choose the callers. */
void left(long path, int depth, long faults);
void right(long path, int depth, long faults);

#define STEP(name) \
	__attribute__((noipa)) void name(long path, int depth, long faults) \
	{ \
		if (depth) \
			(path & 1 ? right : left)(path >> 1, depth - 1, faults); \
		else \
			fault(ARENA, BATCH, faults, TOUCH); \
	}
STEP(left)
STEP(right)

static void use_library(const char *path, const char *function, long faults)
{
	void *library = dlopen(path, RTLD_NOW);
	void (*touch_function)(char *, long) = library ? dlsym(library, function) : NULL;

	if (!touch_function)
		abort();
	printf("%p\n", touch_function);
	fault(ARENA, BATCH, faults, touch_function);
	dlclose(library);
}

static void print_and_wait(const char *line)
{
	puts(line);
	fflush(stdout);
	getchar();
}

static void *wait_then_fault(void *faults)
{
	char start_byte;

	return read(0, &start_byte, 1) == 1 ? hot(faults) : NULL;
}

static void in_threads(void *(*thread_main)(void *), long count, long faults)
{
	pthread_t *threads = calloc(count, sizeof(*threads));

	for (long n = 0; n < count; n++)
		pthread_create(&threads[n], NULL, thread_main, (void *)faults);
	if (thread_main == wait_then_fault) {
		puts("ready");
		fflush(stdout);
	}
	for (long n = 0; n < count; n++)
		pthread_join(threads[n], NULL);
}

/* Starts threads without pause. Each waits for a byte on standard input, and then faults. */
static void spawn_slowly(long count, long faults)
{
	pthread_t *threads = calloc(count, sizeof(*threads));

	for (long n = 0; n < count; n++) {
		pthread_create(&threads[n], NULL, wait_then_fault, (void *)faults);
		usleep(3000);
	}
	for (long n = 0; n < count; n++)
		pthread_join(threads[n], NULL);
}

#define IS(step, arguments) (!strcmp(argv[0], step) && (consumed = 1 + (arguments)) <= argc)
#define NUMBER(index) atol(argv[index])

/* The arguments are steps, run in order. */
int main(int argc, char **argv)
{
	int consumed = 1;

	map_pages(ARENA, 1L << 25);
	for (argc--, argv++; argc; argc -= consumed, argv += consumed) {
		if (IS("hot", 1)) { /* FAULTS */
			hot((void *)NUMBER(1));
		} else if (IS("pages", 2)) { /* DISTINCT FAULTS */
			fault(ARENA, NUMBER(1), NUMBER(2), TOUCH);
		} else if (IS("paths", 3)) { /* PATHS DEPTH FAULTS_EACH */
			for (long path = 0; path < NUMBER(1); path++)
				left(path, NUMBER(2), NUMBER(3));
		} else if (IS("threads", 2)) { /* THREADS FAULTS_EACH */
			in_threads(hot, NUMBER(1), NUMBER(2));
		} else if (IS("waiting-threads", 2)) {
			in_threads(wait_then_fault, NUMBER(1), NUMBER(2));
		} else if (IS("spawn-slowly", 2)) {
			spawn_slowly(NUMBER(1), NUMBER(2));
		} else if (IS("child", 1)) { /* FAULTS */
			if (!fork())
				_exit(hot((void *)NUMBER(1)) != NULL);
			wait(NULL);
		} else if (IS("library", 3)) { /* PATH FUNCTION FAULTS */
			use_library(argv[1], argv[2], NUMBER(3));
		} else if (IS("name", 1)) {
			prctl(PR_SET_NAME, argv[1]);
		} else if (IS("wait", 1)) { /* LINE */
			print_and_wait(argv[1]);
		} else if (IS("sleep", 1)) { /* MILLISECONDS */
			usleep(NUMBER(1) * 1000);
		} else if (IS("exit", 1)) {
			return NUMBER(1);
		} else if (IS("exec", 1)) { /* PROGRAM STEP... */
			execv(argv[1], argv + 1);
			abort();
		} else {
			fprintf(stderr, "unknown step %s\n", argv[0]);
			return 2;
		}
	}
	return 0;
}
