// Looks up keys in a container that exceeds the caches. Usage: types map|unordered_map [LOOKUPS]
#include <cstdlib>
#include <cstring>
#include <map>
#include <unordered_map>

constexpr long COUNT = 1 << 18;
volatile long sink;

static long get_key(long index) { return (index % COUNT) * 0x9E3779B97F4A7C15ul >> 20; }

template <typename Container> __attribute__((noinline)) long look_up(const Container &container, long lookups) {
    long sum = 0;
    for (long index = 0; index < lookups; index++) {
        auto found = container.find(get_key(index * 100003 + (sum & 1)));
        if (found != container.end()) sum += found->second;
    }
    return sum;
}

template <typename Container> void run(long lookups) {
    auto *container = new Container;
    for (long index = 0; index < COUNT; index++) (*container)[get_key(index)] = 2 * index;
    sink = look_up(*container, lookups);
}

int main(int argc, char **argv) {
    long lookups = argc > 2 ? atol(argv[2]) : 500000;
    if (strcmp(argv[1], "map") == 0) run<std::map<long, long>>(lookups);
    else run<std::unordered_map<long, long>>(lookups);
}
