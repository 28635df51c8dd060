/*
 * The lab's workload: writes a script from script.py to /dev/lab_pmu.
 *
 *     emitter SCRIPT [--repeat N] [--pause MILLISECONDS] [--after FILE]
 *
 * Built without optimisation, so that every function below keeps its name and its frame.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* One write to the device. `words` holds the callers, then the relocations, then the samples. */
struct batch {
	uint64_t nr_callers, nr_relocations, nr_sample_words;
	uint64_t words[];
};

/* Adds a symbol's run-time address to one word of the samples. */
struct relocation {
	uint32_t word, symbol;
};

typedef void step(struct batch *batch, uint64_t depth);
step lookup, insert, scan, serve, parse, flush;
char table[65536] __attribute__((aligned(4096)));
char counters[65536] __attribute__((aligned(4096)));

/* In the order of SYMBOLS in script.py. */
static void *const symbols[] = { lookup, insert, scan, serve, parse, flush, table, counters };

static int device;

static uint64_t *get_samples(struct batch *batch)
{
	return batch->words + batch->nr_callers + batch->nr_relocations;
}

static struct batch *next_batch(struct batch *batch)
{
	return (struct batch *)(get_samples(batch) + batch->nr_sample_words);
}

/* Issue the system call inline because libc's write() keeps no frame, and would hide our caller. */
void emit(struct batch *batch, uint64_t depth)
{
	uint64_t *samples = get_samples(batch);
	long result = SYS_write;

	asm volatile("syscall"
		     : "+a"(result)
		     : "D"(device), "S"(samples), "d"(batch->nr_sample_words * sizeof(*samples))
		     : "rcx", "r11", "memory");
	if (result < 0) {
		errno = -result;
		err(1, "cannot write samples");
	}
}

static step *get_step(struct batch *batch, uint64_t depth)
{
	return depth < batch->nr_callers ? symbols[batch->words[depth]] : emit;
}

/* The padding makes every offset below 256 fall inside the function. */
#define STEP(name)                                       \
	void name(struct batch *batch, uint64_t depth)   \
	{                                                \
		get_step(batch, depth)(batch, depth + 1); \
		asm volatile(".skip 256, 0x90");         \
	}

STEP(lookup)
STEP(insert)
STEP(scan)
STEP(serve)
STEP(parse)
STEP(flush)

static void relocate(struct batch *batch)
{
	struct relocation *relocations = (struct relocation *)(batch->words + batch->nr_callers);

	for (uint64_t i = 0; i < batch->nr_relocations; i++)
		get_samples(batch)[relocations[i].word] += (uintptr_t)symbols[relocations[i].symbol];
}

static struct batch *read_script(const char *path, struct batch **end)
{
	int file = open(path, O_RDONLY);
	struct stat status;

	if (file < 0 || fstat(file, &status))
		err(1, "%s", path);
	char *script = malloc(status.st_size);
	if (!script || read(file, script, status.st_size) != status.st_size)
		err(1, "%s", path);
	close(file);
	*end = (struct batch *)(script + status.st_size);
	return (struct batch *)script;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "repeat", required_argument, NULL, 'r' },
		{ "pause", required_argument, NULL, 'p' },
		{ "after", required_argument, NULL, 'a' },
		{ 0 },
	};
	long repeat = 1, pause_ms = 0;
	const char *start_file = NULL;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'r')
			repeat = atol(optarg);
		else if (option == 'p')
			pause_ms = atol(optarg);
		else if (option == 'a')
			start_file = optarg;
		else
			return 2;
	}
	if (optind != argc - 1)
		errx(2, "usage: emitter SCRIPT [--repeat N] [--pause MILLISECONDS] [--after FILE]");

	struct batch *end, *script = read_script(argv[optind], &end);
	for (struct batch *batch = script; batch < end; batch = next_batch(batch))
		relocate(batch);

	/* Only a resident page has a size and a physical address. */
	memset(table, 1, sizeof(table));
	memset(counters, 1, sizeof(counters));

	device = open("/dev/lab_pmu", O_WRONLY);
	if (device < 0)
		err(1, "/dev/lab_pmu");
	while (start_file && access(start_file, F_OK))
		usleep(20000);

	for (long iteration = 0; iteration < repeat; iteration++) {
		if (iteration && pause_ms)
			usleep(pause_ms * 1000);
		for (struct batch *batch = script; batch < end; batch = next_batch(batch))
			get_step(batch, 0)(batch, 1);
	}
	return 0;
}
