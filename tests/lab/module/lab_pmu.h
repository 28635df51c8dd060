/* SPDX-License-Identifier: GPL-2.0 */
#ifndef LAB_PMU_H
#define LAB_PMU_H

#include <linux/perf_event.h>

#define LAB_COUNTERS 32
#define LAB_MAX_BRANCHES 32
#define LAB_MAX_RAW 16
#define LAB_MAX_PRECISE 2

/* lab_sample.flags */
#define LAB_FOR_CONFIG BIT(0)
#define LAB_THROTTLE BIT(1)

/* A write to the device is a run of these. script.py packs them. */
struct lab_sample {
	u64 ip; /* 0 keeps the writer's own */
	u64 addr;
	u64 period; /* 0 means the event's own */
	u64 weight;
	u64 data_src;
	u64 hw_idx;
	u64 unfilled; /* PERF_SAMPLE_* members that the driver does not supply */
	u64 config;
	u64 flags;
	u64 nr_raw; /* words after the branches: the raw payload starts in the upper half of the first */
	u64 nr_branches;
	struct perf_branch_entry branches[];
};

/* The events that are scheduled on one CPU; a free counter is NULL. */
struct lab_counters {
	struct perf_event *events[LAB_COUNTERS];
};
DECLARE_PER_CPU(struct lab_counters, lab_counters);

extern const struct attribute_group *lab_attribute_groups[];
void lab_save_last_attr(const struct perf_event_attr *attr);

int lab_device_register(void);
void lab_device_unregister(void);

#endif
