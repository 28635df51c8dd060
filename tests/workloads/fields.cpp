// Globals whose names and layouts only C++ has, and much inlined library code.
#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

struct Base { long first, second; };
struct Empty {};
struct Derived : Base { virtual ~Derived() {} long own; };
struct Shared : virtual Base { long own; };

namespace app {
Derived derived;
Shared shared;
struct Pool : Empty { static Base spare; std::atomic<long> taken; std::mutex lock; std::array<Base, 4> slots; };
Base Pool::spare;
Pool pool;
namespace { volatile Base hidden; }

long next()
{
	static volatile Base state;
	return state.first++ + hidden.second++;
}
}

int main(int argc, char **argv)
{
	std::map<std::string, long> counts;
	for (int word = 0; word < argc; word++)
		counts[argv[word]] += app::next();
	std::sort(argv, argv + argc, [&](char *a, char *b) { return counts[a] < counts[b]; });
	return counts.size();
}
