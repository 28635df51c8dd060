// SPDX-License-Identifier: GPL-2.0
/* The sysfs attributes of the PMU, and the module parameters that tests read and write. */
#include <linux/module.h>
#include <linux/stringify.h>

#include "lab_pmu.h"

static ssize_t lab_text_show(struct device *dev, struct device_attribute *attr, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attr, struct perf_pmu_events_attr, attr)->event_str);
}

#define TEXT_FILE(file, text)                                                              \
	(&(struct perf_pmu_events_attr){                                                   \
		.attr = { .attr = { .name = file, .mode = 0444 }, .show = lab_text_show }, \
		.event_str = text,                                                         \
	}.attr.attr)

static char pmu_name[32] = "granite_rapids";
module_param_string(pmu_name, pmu_name, sizeof(pmu_name), 0644);

static struct attribute *formats[] = {
	TEXT_FILE("event", "config:0-7"),
	TEXT_FILE("umask", "config:8-15"),
	TEXT_FILE("edge", "config:18"),
	TEXT_FILE("inv", "config:23"),
	TEXT_FILE("cmask", "config:24-31"),
	TEXT_FILE("ldlat", "config1:0-15"),
	NULL,
};

static struct attribute *events[] = {
	TEXT_FILE("cpu-cycles", "event=0x3c"),
	TEXT_FILE("instructions", "event=0xc0"),
	TEXT_FILE("branch-instructions", "event=0xc4"),
	TEXT_FILE("mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
	TEXT_FILE("mem-stores", "event=0xcd,umask=0x2"),
	NULL,
};

static struct attribute *caps[] = {
	TEXT_FILE("max_precise", __stringify(LAB_MAX_PRECISE)),
	TEXT_FILE("branches", __stringify(LAB_MAX_BRANCHES)),
	TEXT_FILE("pmu_name", pmu_name),
	NULL,
};

const struct attribute_group *lab_attribute_groups[] = {
	&(struct attribute_group){ .name = "format", .attrs = formats },
	&(struct attribute_group){ .name = "events", .attrs = events },
	&(struct attribute_group){ .name = "caps", .attrs = caps },
	NULL,
};

static struct perf_event_attr last_attr;

void lab_save_last_attr(const struct perf_event_attr *attr)
{
	last_attr = *attr;
}

static int last_attr_get(char *page, const struct kernel_param *param)
{
	int length = 0;

#define SHOW(member) (length += sysfs_emit_at(page, length, #member " %llu\n", (u64)last_attr.member))
	SHOW(type);
	SHOW(config);
	SHOW(config1);
	SHOW(sample_period);
	SHOW(freq);
	SHOW(precise_ip);
	SHOW(sample_type);
	SHOW(branch_sample_type);
	SHOW(wakeup_events);
	SHOW(watermark);
	SHOW(inherit);
	SHOW(exclude_user);
	SHOW(exclude_kernel);
	SHOW(exclude_hv);
	SHOW(exclude_guest);
	SHOW(exclude_callchain_user);
	SHOW(exclude_callchain_kernel);
#undef SHOW
	return length;
}

static const struct kernel_param_ops last_attr_ops = { .get = last_attr_get };
module_param_cb(last_attr, &last_attr_ops, NULL, 0444);
