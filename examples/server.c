/* A server that is slow although its CPUs are idle: docs/slow-server.md.
 *
 *     cc -O2 -g -pthread server.c -o server && ./server [SECONDS]
 *
 * Workers answer requests from a cache, and fetch a missing value from a backend. The clients are threads of the same
 * process. With -DFIXED, a worker does not hold the cache's lock during the fetch.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define CONNECTION_COUNT 8
#define CACHE_SIZE 256
#define KEY_COUNT 512
#define BACKEND_LATENCY_US 10000

static struct {
	int key, value;
} cache[CACHE_SIZE];
static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_long response_count;

static NOINLINE int fetch_from_backend(int key)
{
	usleep(BACKEND_LATENCY_US); /* in place of a network round trip */
	return key * key;
}

static NOINLINE int look_up_value(int key)
{
	int index = key % CACHE_SIZE;

	pthread_mutex_lock(&cache_lock);
	int value = cache[index].value;

	if (cache[index].key != key) {
#ifdef FIXED
		pthread_mutex_unlock(&cache_lock);
		value = fetch_from_backend(key);
		pthread_mutex_lock(&cache_lock);
#else
		value = fetch_from_backend(key);
#endif
		cache[index].key = key;
		cache[index].value = value;
	}
	pthread_mutex_unlock(&cache_lock);
	return value;
}

static void *serve_connection(void *argument)
{
	int socket_fd = (long)argument, key;

	pthread_setname_np(pthread_self(), "worker");
	while (read(socket_fd, &key, sizeof(key)) == sizeof(key)) {
		int value = look_up_value(key);

		if (write(socket_fd, &value, sizeof(value)) != sizeof(value))
			break;
	}
	return NULL;
}

static void *send_requests(void *argument)
{
	int socket_fd = (long)argument;
	unsigned seed = socket_fd;

	pthread_setname_np(pthread_self(), "client");
	for (;;) {
		int key = rand_r(&seed) % KEY_COUNT, value;

		if (write(socket_fd, &key, sizeof(key)) != sizeof(key) ||
		    read(socket_fd, &value, sizeof(value)) != sizeof(value) || value != key * key)
			abort();
		response_count++;
	}
}

int main(int argc, char **argv)
{
	double duration_s = argc > 1 ? atof(argv[1]) : 1;

	for (int index = 0; index < CONNECTION_COUNT; index++) {
		pthread_t thread;
		int sockets[2];

		if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) ||
		    pthread_create(&thread, NULL, serve_connection, (void *)(long)sockets[0]) ||
		    pthread_create(&thread, NULL, send_requests, (void *)(long)sockets[1]))
			return 1;
	}
	usleep(duration_s * 1e6);
	fprintf(stderr, "%.0f requests per second\n", response_count / duration_s);
	return 0;
}
