// Faults in functions with mangled names, and writes to a variable for a breakpoint to watch.
#include <sys/mman.h>

volatile long watched;

static char *fresh_pages(long count)
{
	void *pages = mmap(nullptr, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	madvise(pages, count * 4096, MADV_NOHUGEPAGE);
	return static_cast<char *>(pages);
}

namespace store {
template <typename Item> struct Table {
	static void fill(char *pages, long count)
	{
		for (long page = 0; page < count; page++)
			pages[page * 4096] = 1;
	}
};
}

extern "C" void write_watched(long value)
{
	watched = value;
}

int main()
{
	store::Table<int>::fill(fresh_pages(300), 300);
	store::Table<char>::fill(fresh_pages(200), 200);
	for (long n = 0; n < 1234; n++)
		write_watched(n);
}
