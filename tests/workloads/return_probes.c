/* Sets uretprobes on two of its own functions, and faults in the arena under them. argv[1] is the uprobe PMU's type. */
#include <linux/perf_event.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ARENA ((char *)0x200000000000)

extern char __executable_start[];

void leaf(void) { *ARENA = 1; }
void middle(void) { leaf(); }
void outer(void) { middle(); }

static void set_return_probe(int type, void *function)
{
	struct perf_event_attr attr = {
		.type = type,
		.size = sizeof(attr),
		.config = 1, /* retprobe */
		.uprobe_path = (long)"/proc/self/exe",
		.probe_offset = (char *)function - __executable_start,
	};

	if (syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0) < 0)
		exit(1);
}

int main(int argc, char **argv)
{
	mmap(ARENA, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	set_return_probe(atoi(argv[1]), outer);
	set_return_probe(atoi(argv[1]), middle);
	outer();
	return 0;
}
