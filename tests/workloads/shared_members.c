/* Two threads increment adjacent members of one heap object. */
#include <pthread.h>
#include <stdlib.h>

struct counters { char tag; volatile long left, right; char unused[64]; int last; };
static long rounds;

static void *count_left(void *argument) {
    struct counters *counters = argument;
    for (long round = 0; round < rounds; round++) __atomic_add_fetch(&counters->left, 1, __ATOMIC_RELAXED);
    return 0;
}

int main(int argc, char **argv) {
    struct counters *counters = aligned_alloc(64, 128);
    pthread_t thread;
    rounds = argc > 1 ? atol(argv[1]) : 20000000;
    pthread_create(&thread, 0, count_left, counters);
    for (long round = 0; round < rounds; round++) __atomic_add_fetch(&counters->right, 1, __ATOMIC_RELAXED);
    pthread_join(thread, 0);
}
