// Each function maps memory in one way. touch() then faults in a number of its pages that identifies it.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#define FUNCTION extern "C" __attribute__((noinline, optimize("no-optimize-sibling-calls")))
constexpr long PAGE = 4096, MIB = 1 << 20;
static __thread char per_thread[64 * PAGE];

FUNCTION void touch(void *start, long page_count)
{
	for (long page = 1; page <= page_count; page++)
		((volatile char *)start)[page * PAGE] = 1;
}

static inline __attribute__((always_inline)) void *map_pages(void *address, long size, int flags = MAP_PRIVATE)
{
	return mmap(address, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);
}

FUNCTION void *map_first() { return map_pages(nullptr, 2 * MIB); }
FUNCTION void *map_adjacent(void *address) { return map_pages(address, MIB); }
FUNCTION void *map_again(void *address) { return map_pages(address, MIB); }
FUNCTION void *map_shared() { return map_pages(nullptr, MIB, MAP_SHARED); }
FUNCTION void *large_malloc() { return malloc(48 * MIB); }
FUNCTION void *new_array() { return new char[40 * MIB]; }
FUNCTION void reserve_vector(std::vector<long> &values) { values.reserve(5 * MIB); }
FUNCTION void *grow_block(void *block) { return realloc(block, 96 * MIB); }
FUNCTION void *extend_break() { return sbrk(MIB); }

// Zaps the pages first, because glibc has initialized them.
static void touch_thread_local(long page_count)
{
	char *start = (char *)(((long)per_thread + PAGE) & -PAGE);

	madvise(start, 60 * PAGE, MADV_DONTNEED);
	touch(start, page_count);
}

FUNCTION void *run_thread(void *wait_for_input)
{
	if (wait_for_input)
		getchar();
	touch((char *)__builtin_frame_address(0) - 100 * PAGE, 21);
	touch_thread_local(22);
	return nullptr;
}

FUNCTION void start_worker(pthread_t *thread, void *argument)
{
	pthread_attr_t attributes;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 4 * MIB);
	pthread_create(thread, &attributes, run_thread, argument);
}

// Maps some memory and starts a thread before the profiler attaches, which a line of input signals.
static void run_attached()
{
	pthread_t thread;
	void *early = map_first();

	start_worker(&thread, &thread);
	puts("ready");
	fflush(stdout);
	pthread_join(thread, nullptr);
	touch(early, 11);
	touch(large_malloc(), 15);
	touch_thread_local(23);
}

int main(int argument_count, char **arguments)
{
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	if (argument_count > 1) {
		run_attached();
		return 0;
	}
	char *first = (char *)map_first();
	munmap(first + MIB, MIB);
	void *adjacent = map_adjacent(first + MIB);
	touch(first, 11);
	touch(adjacent, 12);
	munmap(first, MIB);
	touch(map_again(first), 13);
	touch(map_shared(), 14);
	char *block = (char *)large_malloc();
	touch(block, 15);
	touch((char *)grow_block(block) + 64 * MIB, 16);
	char *array = (char *)new_array();
	if (!fork()) {
		touch(array, 17);
		_exit(0);
	}
	wait(nullptr);
	std::vector<long> values;
	reserve_vector(values);
	touch(values.data(), 18);
	touch(extend_break(), 19);
	pthread_t thread;
	start_worker(&thread, nullptr);
	pthread_join(thread, nullptr);
}
