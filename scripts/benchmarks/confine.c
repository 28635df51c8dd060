/* LD_PRELOAD shim for bpftrace and libbpf-tools: restricts their system-wide events to CONFINE_TO_PID. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <sys/syscall.h>

long syscall(long number, long attr, long pid, long c, long d, long e, long f)
{
	long (*real_syscall)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	struct perf_event_attr *event = (void *)attr;

	if (number == SYS_perf_event_open && event->type == PERF_TYPE_SOFTWARE &&
	    (event->config == PERF_COUNT_SW_PAGE_FAULTS || event->config == PERF_COUNT_SW_CPU_CLOCK))
		pid = atol(getenv("CONFINE_TO_PID"));
	return real_syscall(number, attr, pid, c, d, e, f);
}
