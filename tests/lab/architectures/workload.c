/* Usage: workload MODE COUNT. Every mode runs under main -> call_outer -> call_middle, and has a known answer. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define TOUCH_PAGES(count) for (long index = 0; index < (count); index++, next_page += page_size) *next_page = 1

static volatile long sink;
static volatile char *next_page;
static long page_size;

NOINLINE void add_one(void) { sink += 1; }
NOINLINE void add_two(void) { sink += 2; }
NOINLINE void add_three(void) { sink += 3; }
static void (*volatile indirect_targets[])(void) = { add_two, add_two, add_two, add_three };

/* Has no stack frame, so its caller is only in the link register. */
NOINLINE void touch_in_leaf(long page_count)
{
	TOUCH_PAGES(page_count);
}

/* Has a stack frame, and does not save the link register in it. */
NOINLINE void touch_in_leaf_with_frame(long page_count)
{
	volatile long locals[128];

	locals[page_count % 128] = 1;
	TOUCH_PAGES(page_count);
	sink += locals[page_count % 128];
}

/* The link register points into the caller before the call, and into this function after it. */
NOINLINE void touch_around_call(long page_count)
{
	TOUCH_PAGES(page_count);
	add_one();
	TOUCH_PAGES(page_count);
}

/* The innermost call has the same return address in the link register as its caller has on the stack. */
NOINLINE void touch_recursively(long page_count, int depth)
{
	if (depth)
		touch_recursively(page_count, depth - 1);
	else
		TOUCH_PAGES(page_count);
	sink++;
}

/* Faults in a system call, which is made from a function of libc. */
NOINLINE void touch_in_kernel(long page_count)
{
	sink += read(open("/dev/zero", O_RDONLY), (void *)next_page, page_count * page_size);
}

NOINLINE void handle_signal(int signal_number)
{
	touch_in_leaf(1);
	sink += signal_number;
}

/* Its CFA is relative to the frame pointer. */
NOINLINE void signal_from_sized_frame(long size)
{
	volatile char buffer[size];

	buffer[0] = 1;
	signal(SIGUSR1, handle_signal);
	kill(getpid(), SIGUSR1);
	sink += buffer[0];
}

NOINLINE void spin_loop(long iteration_count)
{
	for (long index = 0; index < iteration_count; index++)
		sink += index;
}

/* Each iteration makes one direct call, and one indirect call of which 3 in 4 go to add_two. */
NOINLINE void take_branches(long iteration_count)
{
	for (long index = 0; index < iteration_count; index++) {
		add_one();
		indirect_targets[index % 4]();
	}
}

NOINLINE void call_middle(const char *mode, long count)
{
	if (!strcmp(mode, "faults")) {
		page_size = sysconf(_SC_PAGESIZE);
		next_page = mmap(NULL, 7 * count * page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		madvise((void *)next_page, 7 * count * page_size, MADV_NOHUGEPAGE);
		touch_in_leaf(count);
		touch_around_call(count);
		touch_in_leaf_with_frame(count);
		touch_recursively(count, 2);
		signal_from_sized_frame(count);
		touch_in_kernel(count);
	} else if (!strcmp(mode, "branches")) {
		take_branches(count);
	} else {
		spin_loop(count);
	}
	sink++; /* prevents a tail call */
}

NOINLINE void call_outer(const char *mode, long count)
{
	call_middle(mode, count);
	sink++;
}

int main(int argc, char **argv)
{
	if (argc != 3)
		return 2;
	call_outer(argv[1], atol(argv[2]));
	return 0;
}
