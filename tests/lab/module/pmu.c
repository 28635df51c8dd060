// SPDX-License-Identifier: GPL-2.0
/* A core PMU without hardware: which events it accepts, and which are scheduled where. */
#include <linux/module.h>

#include "lab_pmu.h"

DEFINE_PER_CPU(struct lab_counters, lab_counters);

/* With fewer counters than events, the core multiplexes them. */
static uint counters = LAB_COUNTERS;
module_param(counters, uint, 0644);

/* Pairs of a config and its events per microsecond, which are counted in addition to the samples' periods. */
static ulong rates[128];
static int rates_length;
module_param_array(rates, ulong, &rates_length, 0644);

/* Intel's encodings, so that a script names `cycles` and `cpu/event=0x3c/` alike. */
static const u64 generic_configs[PERF_COUNT_HW_MAX] = {
	[PERF_COUNT_HW_CPU_CYCLES] = 0x003c,
	[PERF_COUNT_HW_INSTRUCTIONS] = 0x00c0,
	[PERF_COUNT_HW_CACHE_REFERENCES] = 0x4f2e,
	[PERF_COUNT_HW_CACHE_MISSES] = 0x412e,
	[PERF_COUNT_HW_BRANCH_INSTRUCTIONS] = 0x00c4,
	[PERF_COUNT_HW_BRANCH_MISSES] = 0x00c5,
	[PERF_COUNT_HW_BUS_CYCLES] = 0x013c,
	[PERF_COUNT_HW_REF_CPU_CYCLES] = 0x0300,
};

static int lab_event_init(struct perf_event *event)
{
	const struct perf_event_attr *attr = &event->attr;

	if (attr->type == event->pmu->type)
		event->hw.config = attr->config;
	else if (attr->type == PERF_TYPE_HARDWARE && attr->config < PERF_COUNT_HW_MAX &&
		 generic_configs[attr->config])
		event->hw.config = generic_configs[attr->config];
	else
		return -ENOENT;

	if (attr->precise_ip > LAB_MAX_PRECISE)
		return -EOPNOTSUPP;
	if (attr->precise_ip && !is_sampling_event(event))
		return -EINVAL;

	if (!event->parent)
		lab_save_last_attr(attr);
	return 0;
}

static int lab_add(struct perf_event *event, int flags)
{
	struct perf_event **events = this_cpu_ptr(&lab_counters)->events;
	int counter;

	for (counter = 0; counter < min_t(uint, counters, LAB_COUNTERS); counter++) {
		if (!events[counter]) {
			events[counter] = event;
			event->hw.idx = counter;
			local64_set(&event->hw.prev_count, event->ctx->time);
			return 0;
		}
	}
	return -EAGAIN;
}

/* Uses the context's clock, because under emulation any other would drift from time_running. */
static void lab_read(struct perf_event *event)
{
	u64 now = event->ctx->time, previous = local64_xchg(&event->hw.prev_count, now);
	int index;

	for (index = 0; index + 1 < rates_length; index += 2)
		if (rates[index] == event->hw.config)
			local64_add(now * rates[index + 1] / 1000 - previous * rates[index + 1] / 1000, &event->count);
}

static void lab_del(struct perf_event *event, int flags)
{
	lab_read(event);
	this_cpu_ptr(&lab_counters)->events[event->hw.idx] = NULL;
}

/* The core stops an event only to throttle or retune it, and neither may drop a scripted sample. */
static void lab_start_or_stop(struct perf_event *event, int flags)
{
}

static struct pmu lab_pmu = {
	.module = THIS_MODULE,
	.attr_groups = lab_attribute_groups,
	.task_ctx_nr = perf_hw_context,
#ifdef PERF_PMU_CAP_HETEROGENEOUS_CPUS
	/* Without it, older kernels give out the hardware context once per boot, and a reload fails. */
	.capabilities = PERF_PMU_CAP_HETEROGENEOUS_CPUS,
#endif
	.event_init = lab_event_init,
	.add = lab_add,
	.del = lab_del,
	.start = lab_start_or_stop,
	.stop = lab_start_or_stop,
	.read = lab_read,
};

static int __init lab_init(void)
{
	int error = lab_device_register();

	if (error)
		return error;
	error = perf_pmu_register(&lab_pmu, "cpu", PERF_TYPE_RAW);
	if (error)
		lab_device_unregister();
	return error;
}

static void lab_exit(void)
{
	perf_pmu_unregister(&lab_pmu);
	lab_device_unregister();
}

module_init(lab_init);
module_exit(lab_exit);
MODULE_DESCRIPTION("A core PMU that emits scripted samples");
MODULE_LICENSE("GPL");
