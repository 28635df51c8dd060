/* A JIT that writes a jitdump file in the current directory, and flushes it only at exit.
 * One address holds `first` and then `second`, which is then moved. They fault on 100, 300 and 50 pages.
 * With an argument, the timestamps are the TSC's. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* push %rbp; mov %rsp,%rbp; movb $1,(%rdi); pop %rbp; ret */
static const char code[] = "\x55\x48\x89\xe5\xc6\x07\x01\x5d\xc3";
static FILE *dump;
static int uses_tsc;

static uint64_t get_timestamp(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return uses_tsc ? __builtin_ia32_rdtsc() : now.tv_sec * 1000000000ULL + now.tv_nsec;
}

#define WRITE(...) fwrite((uint64_t[]){ __VA_ARGS__ }, sizeof((uint64_t[]){ __VA_ARGS__ }), 1, dump)
#define PAIR(low, high) ((uint64_t)(high) << 32 | (low))

static void load_code(char *address, const char name[8], int index, int line)
{
	uint64_t start = (uint64_t)address, pids = PAIR(getpid(), getpid());

	memcpy(address, code, sizeof(code));
	WRITE(PAIR(2, 32 + 3 * 24), get_timestamp(), start, 3);
	for (int entry = 0; entry < 3; entry++) {
		WRITE(start + (int[]){ 0, 4, 7 }[entry], line + entry - 1);
		fwrite("game.js", 8, 1, dump);
	}
	WRITE(PAIR(0, 56 + 8 + sizeof(code)), get_timestamp(), pids, start, start, sizeof(code), index);
	fwrite(name, 8, 1, dump);
	fwrite(code, sizeof(code), 1, dump);
}

static void run_code(char *address, int page_count)
{
	char *pages = mmap(0, page_count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	usleep(5000);
	for (int page = 0; page < page_count; page++)
		((void (*)(char *))address)(pages + page * 4096);
	usleep(5000);
}

int main(int argc, char **argv)
{
	char path[64], *text = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	uses_tsc = argc > 1;
	sprintf(path, "jit-%d.dump", getpid());
	dump = fopen(path, "w+");
	mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
	WRITE(PAIR(0x4A695444, 1), PAIR(40, 62), PAIR(0, getpid()), get_timestamp(), uses_tsc);
	load_code(text, "first\0\0", 1, 10);
	run_code(text, 100);
	load_code(text, "second\0", 2, 20);
	run_code(text, 300);
	memcpy(text + 64, code, sizeof(code));
	WRITE(PAIR(1, 64), get_timestamp(), PAIR(getpid(), getpid()), (uint64_t)text + 64, (uint64_t)text,
	      (uint64_t)text + 64, sizeof(code), 2);
	run_code(text + 64, 50);
	return 0;
}
