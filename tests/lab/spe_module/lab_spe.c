// SPDX-License-Identifier: GPL-2.0
/*
 * A scripted PMU named arm_spe_0. Records written to /dev/lab_spe go to the AUX buffer of the event that is active
 * on the writer's CPU, through the kernel's own AUX code. As with Arm's driver, data becomes visible only at the
 * watermark or when the event stops, the end of the buffer is padded, and a full buffer disables the event.
 */
#include <linux/cpu.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#define TS_ENABLE BIT_ULL(0)
#define PA_ENABLE BIT_ULL(1)
#define TYPE_FILTER_SHIFT 32
#define TIMESTAMP_PACKET_BYTES 9
#define MAX_RECORD_BYTES 128

/* scripted_record.flags */
#define HAS_CONTEXT BIT(0) /* append a Context packet with the writer's tid */
#define IS_KERNEL BIT(1)
#define IS_PARTIAL BIT(2) /* write no terminator, and stop with PERF_AUX_FLAG_PARTIAL */
#define HAS_COLLISION BIT(3)

/* spe_workload.c writes an array of these. The PMU appends the Timestamp or End packet. */
struct scripted_record {
	u8 type_filter_bit; /* branch 1, load 2, store 4 */
	u8 flags;
	u16 latency;
	u32 size;
	u8 packets[88];
};

struct aux_buffer {
	u8 *base;
	unsigned long size;
};

struct cpu_state {
	struct perf_output_handle handle; /* handle.event is set during an AUX transaction */
	unsigned long written_bytes; /* in this transaction */
	struct kobject *regs_directory;
};

static DEFINE_PER_CPU(struct cpu_state, cpu_states);

static unsigned long midr = 0x413fd0c1; /* Neoverse N1 */
module_param(midr, ulong, 0644);

static void begin_output(struct cpu_state *state, struct perf_event *event)
{
	state->written_bytes = 0;
	perf_aux_output_begin(&state->handle, event);
}

static void end_output(struct cpu_state *state, u64 flags)
{
	perf_aux_output_flag(&state->handle, flags);
	perf_aux_output_end(&state->handle, state->written_bytes);
}

/* Returns where `size` bytes fit without wrapping, or NULL after reporting truncation. */
static u8 *reserve_bytes(struct cpu_state *state, unsigned long size)
{
	struct aux_buffer *buffer = perf_get_aux(&state->handle);
	unsigned long offset = (state->handle.head + state->written_bytes) % buffer->size;
	unsigned long padding = buffer->size - offset < MAX_RECORD_BYTES ? buffer->size - offset : 0;

	if (state->written_bytes + padding + size > state->handle.size) {
		end_output(state, PERF_AUX_FLAG_TRUNCATED);
		return NULL;
	}
	memset(buffer->base + offset, 0, padding);
	state->written_bytes += padding + size;
	return buffer->base + (offset + padding) % buffer->size;
}

static bool passes_filters(const struct scripted_record *record, const struct perf_event_attr *attr)
{
	u8 type_filter = attr->config >> TYPE_FILTER_SHIFT & 7;

	if (record->flags & IS_KERNEL ? attr->exclude_kernel : attr->exclude_user)
		return false;
	return (!type_filter || type_filter & record->type_filter_bit) && record->latency >= attr->config2;
}

static void emit_record(struct cpu_state *state, const struct scripted_record *record)
{
	struct perf_event *event = state->handle.event;
	u8 bytes[MAX_RECORD_BYTES], *destination;
	u32 size = min_t(u32, record->size, sizeof(record->packets)), tid = current->pid;
	u64 cycles = rdtsc(); /* the counter that x86's perf_event_mmap_page converts */

	if (!event || event->hw.state || !passes_filters(record, &event->attr))
		return;
	memcpy(bytes, record->packets, size);
	if (record->flags & HAS_CONTEXT) {
		bytes[size++] = 0x65;
		memcpy(bytes + size, &tid, sizeof(tid));
		size += sizeof(tid);
	}
	if (!(record->flags & IS_PARTIAL)) {
		bytes[size] = event->attr.config & TS_ENABLE ? 0x71 : 0x01;
		memcpy(bytes + size + 1, &cycles, sizeof(cycles));
		size += event->attr.config & TS_ENABLE ? TIMESTAMP_PACKET_BYTES : 1;
	}
	destination = reserve_bytes(state, size);
	if (!destination)
		return;
	memcpy(destination, bytes, size);
	if (record->flags & HAS_COLLISION)
		perf_aux_output_flag(&state->handle, PERF_AUX_FLAG_COLLISION);
	if (record->flags & IS_PARTIAL) {
		end_output(state, PERF_AUX_FLAG_TRUNCATED | PERF_AUX_FLAG_PARTIAL);
	} else if (state->handle.head + state->written_bytes >= state->handle.wakeup) {
		end_output(state, 0);
		begin_output(state, event);
	}
}

static ssize_t write_records(struct file *file, const char __user *data, size_t size, loff_t *position)
{
	struct scripted_record *records = vmemdup_user(data, size);
	size_t index;

	if (IS_ERR(records))
		return PTR_ERR(records);
	for (index = 0; index < size / sizeof(*records); index++) {
		local_irq_disable();
		emit_record(this_cpu_ptr(&cpu_states), &records[index]);
		local_irq_enable();
	}
	kvfree(records);
	return size;
}

static int init_event(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	if (event->attr.exclude_idle)
		return -EOPNOTSUPP;
	if (event->attr.freq)
		return -EINVAL;
	return event->attr.config & PA_ENABLE && !perfmon_capable() ? -EACCES : 0;
}

static void start_event(struct perf_event *event, int flags)
{
	struct cpu_state *state = this_cpu_ptr(&cpu_states);

	begin_output(state, event);
	event->hw.state = state->handle.event ? 0 : PERF_HES_STOPPED;
}

static void stop_event(struct perf_event *event, int flags)
{
	struct cpu_state *state = this_cpu_ptr(&cpu_states);

	if (state->handle.event == event)
		end_output(state, 0);
	event->hw.state = PERF_HES_STOPPED;
}

static int add_event(struct perf_event *event, int flags)
{
	event->hw.state = PERF_HES_STOPPED;
	if (!(flags & PERF_EF_START))
		return 0;
	start_event(event, 0);
	return event->hw.state ? -EINVAL : 0;
}

static void read_event(struct perf_event *event)
{
}

static void *setup_aux(struct perf_event *event, void **addresses, int page_count, bool is_snapshot)
{
	struct aux_buffer *buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);
	struct page **pages = kcalloc(page_count, sizeof(*pages), GFP_KERNEL);
	int index;

	if (buffer && pages && page_count >= 2 && !is_snapshot) {
		for (index = 0; index < page_count; index++)
			pages[index] = virt_to_page(addresses[index]);
		buffer->base = vmap(pages, page_count, VM_MAP, PAGE_KERNEL);
		buffer->size = page_count * PAGE_SIZE;
	}
	kfree(pages);
	if (buffer && buffer->base)
		return buffer;
	kfree(buffer);
	return NULL;
}

static void free_aux(void *buffer)
{
	vunmap(((struct aux_buffer *)buffer)->base);
	kfree(buffer);
}

static ssize_t show_text(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attribute, struct perf_pmu_events_attr, attr)->event_str);
}

#define TEXT_FILE(file, text)                                                          \
	(&(struct perf_pmu_events_attr){                                               \
		.attr = { .attr = { .name = file, .mode = 0444 }, .show = show_text }, \
		.event_str = text,                                                     \
	}.attr.attr)

static struct attribute *format_files[] = {
	TEXT_FILE("ts_enable", "config:0"),
	TEXT_FILE("pa_enable", "config:1"),
	TEXT_FILE("jitter", "config:16"),
	TEXT_FILE("branch_filter", "config:32"),
	TEXT_FILE("load_filter", "config:33"),
	TEXT_FILE("store_filter", "config:34"),
	TEXT_FILE("event_filter", "config1:0-63"),
	TEXT_FILE("min_latency", "config2:0-11"),
	NULL,
};
static struct attribute *capability_files[] = { TEXT_FILE("min_interval", "1024"), NULL };
static struct attribute *pmu_files[] = { TEXT_FILE("cpumask", "0-1"), NULL };
static const struct attribute_group format_group = { .name = "format", .attrs = format_files };
static const struct attribute_group capability_group = { .name = "caps", .attrs = capability_files };
static const struct attribute_group pmu_group = { .attrs = pmu_files };
static const struct attribute_group *attribute_groups[] = { &format_group, &capability_group, &pmu_group, NULL };

static struct pmu spe_pmu = {
	.module = THIS_MODULE,
	.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
	.attr_groups = attribute_groups,
	.task_ctx_nr = perf_sw_context,
	.event_init = init_event,
	.add = add_event,
	.del = stop_event,
	.start = start_event,
	.stop = stop_event,
	.read = read_event,
	.setup_aux = setup_aux,
	.free_aux = free_aux,
};

static ssize_t midr_el1_show(struct kobject *object, struct kobj_attribute *attribute, char *page)
{
	return sysfs_emit(page, "0x%016lx\n", midr);
}

static struct kobj_attribute midr_attribute = __ATTR_RO(midr_el1);
static struct attribute *register_files[] = { &midr_attribute.attr, NULL };
static const struct attribute_group register_group = { .name = "identification", .attrs = register_files };

static const struct file_operations device_operations = { .owner = THIS_MODULE, .write = write_records };
static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "lab_spe",
	.fops = &device_operations,
	.mode = 0666,
};

static int __init load_module(void)
{
	int cpu, error = 0;

	for_each_online_cpu(cpu) {
		struct kobject *directory = kobject_create_and_add("regs", &get_cpu_device(cpu)->kobj);

		per_cpu(cpu_states, cpu).regs_directory = directory;
		error = error ?: sysfs_create_group(directory, &register_group);
	}
	return error ?: perf_pmu_register(&spe_pmu, "arm_spe_0", -1) ?: misc_register(&device);
}

static void __exit unload_module(void)
{
	int cpu;

	misc_deregister(&device);
	perf_pmu_unregister(&spe_pmu);
	for_each_possible_cpu(cpu)
		kobject_put(per_cpu(cpu_states, cpu).regs_directory);
}

module_init(load_module);
module_exit(unload_module);
MODULE_DESCRIPTION("Scripted Arm SPE PMU");
MODULE_LICENSE("GPL");
