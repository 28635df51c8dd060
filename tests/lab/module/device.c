// SPDX-License-Identifier: GPL-2.0
/* /dev/lab_pmu: each sample written to it overflows the events that are active on the writer's CPU. */
#include <linux/delay.h>
#include <linux/kprobes.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/version.h>

#include "lab_pmu.h"

#define POISON 0xa5
#define THROTTLED (~0ULL) /* MAX_INTERRUPTS in kernel/events/core.c */

/* What built-in PMU drivers call, and the kernel does not export. */
static typeof(perf_event_overflow) *core_overflow;
static typeof(perf_event_account_interrupt) *core_account_interrupt;
static typeof(perf_callchain) *core_callchain;

/* State of the write() in progress. */
struct playback {
	const struct lab_sample *sample;
	const void *end;
	struct perf_branch_stack *branch_stack;
};

static const struct lab_sample *next_sample(const struct lab_sample *sample)
{
	return (const void *)&sample->branches[sample->nr_branches] + sample->nr_raw * sizeof(u64);
}

static bool in_kernel(const struct lab_sample *sample)
{
	return sample->ip >> 63;
}

static bool sample_matches_event(const struct lab_sample *sample, const struct perf_event *event)
{
	if ((sample->flags & LAB_FOR_CONFIG) && sample->config != event->hw.config)
		return false;
	return in_kernel(sample) ? !event->attr.exclude_kernel : !event->attr.exclude_user;
}

static void fill_regs(struct pt_regs *regs, const struct lab_sample *sample, const struct perf_event *event)
{
	*regs = *task_pt_regs(current);
	if (sample->ip)
		regs->ip = sample->ip;
	if (in_kernel(sample))
		regs->cs = __KERNEL_CS;
	if (event->attr.precise_ip)
		regs->flags |= PERF_EFLAGS_EXACT;
}

/* From 6.3 a driver adds the size of what it supplies to dyn_size. */
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
#define add_dynamic_size(data, bytes) ((data)->dyn_size += (bytes))
#define save_branch_stack(data, event, stack) perf_sample_save_brstack(data, event, stack, NULL)
#else
#define add_dynamic_size(data, bytes)
#define save_branch_stack(data, event, stack) \
	((data)->br_stack = (stack), (data)->sample_flags |= PERF_SAMPLE_BRANCH_STACK)
#endif

static void fill_data(struct perf_sample_data *data, const struct playback *playback,
		      struct perf_event *event, struct pt_regs *regs)
{
	const struct lab_sample *sample = playback->sample;
	u64 sample_type = event->attr.sample_type;

	if (sample_type & (PERF_SAMPLE_PHYS_ADDR | PERF_SAMPLE_DATA_PAGE_SIZE))
		sample_type |= PERF_SAMPLE_ADDR;
	sample_type &= ~sample->unfilled;

	/* A real driver leaves stack garbage in the members that it does not flag. */
	memset(data, POISON, sizeof(*data));
	perf_sample_data_init(data, 0, event->hw.last_period);

	if (sample_type & PERF_SAMPLE_ADDR) {
		data->addr = sample->addr;
		data->sample_flags |= PERF_SAMPLE_ADDR;
	}
	if (sample_type & PERF_SAMPLE_WEIGHT_TYPE) {
		data->weight.full = sample->weight;
		data->sample_flags |= PERF_SAMPLE_WEIGHT_TYPE;
	}
	if (sample_type & PERF_SAMPLE_DATA_SRC) {
		data->data_src.val = sample->data_src;
		data->sample_flags |= PERF_SAMPLE_DATA_SRC;
	}
	if (sample_type & PERF_SAMPLE_BRANCH_STACK) {
		struct perf_branch_stack *stack = playback->branch_stack;

		memset(stack, POISON, struct_size(stack, entries, LAB_MAX_BRANCHES));
		stack->nr = sample->nr_branches;
		stack->hw_idx = sample->hw_idx;
		memcpy(stack->entries, sample->branches, flex_array_size(stack, entries, stack->nr));
		save_branch_stack(data, event, stack);
	}
	if ((sample_type & PERF_SAMPLE_CALLCHAIN) && event->attr.precise_ip) {
		data->callchain = core_callchain(event, regs);
		data->sample_flags |= PERF_SAMPLE_CALLCHAIN;
		add_dynamic_size(data, (1 + data->callchain->nr) * sizeof(u64));
	}
}

/* As AMD's IBS driver does. */
static void fill_raw(struct perf_sample_data *data, struct perf_raw_record *raw,
		     const struct lab_sample *sample, struct perf_event *event)
{
	if (!sample->nr_raw || !(event->attr.sample_type & PERF_SAMPLE_RAW))
		return;
	*raw = (struct perf_raw_record){
		.frag.size = sample->nr_raw * sizeof(u64) - sizeof(u32),
		.frag.data = (void *)&sample->branches[sample->nr_branches] + sizeof(u32),
	};
	raw->size = raw->frag.size;
	data->raw = raw;
	data->sample_flags |= PERF_SAMPLE_RAW;
	add_dynamic_size(data, sample->nr_raw * sizeof(u64));
}

/* The core throttles on hw.interrupts, its count of overflows in this tick; the script decides instead. */
static void overflow(struct perf_event *event, struct perf_sample_data *data, struct pt_regs *regs,
		     bool throttle)
{
	bool was_throttled = event->hw.interrupts == THROTTLED;

	event->hw.interrupts = 0;
	if (throttle && !was_throttled) {
		/* The first overflow of a tick resets the count, so account for one interrupt first. */
		core_account_interrupt(event);
		event->hw.interrupts = U32_MAX;
	}
	core_overflow(event, data, regs);
	if (was_throttled)
		event->hw.interrupts = THROTTLED;
}

static void emit(const struct playback *playback, struct perf_event *event)
{
	const struct lab_sample *sample = playback->sample;
	/* In frequency mode, the core would respond to a burst by raising the period until sums overflow. */
	u64 event_period = event->attr.freq ? 1 : event->hw.sample_period;
	u64 period = sample->period ?: event_period ?: 1;
	struct perf_sample_data data;
	struct perf_raw_record raw;
	struct pt_regs regs;

	local64_add(period, &event->count);
	if (!is_sampling_event(event))
		return;

	event->hw.last_period = period;
	fill_regs(&regs, sample, event);
	fill_data(&data, playback, event, &regs);
	fill_raw(&data, &raw, sample, event);
	overflow(event, &data, &regs, sample->flags & LAB_THROTTLE);
}

static void interrupt(const struct playback *playback)
{
	unsigned long irq_flags;
	int counter;

	local_irq_save(irq_flags);
	for (counter = 0; counter < LAB_COUNTERS; counter++) {
		struct perf_event *event = this_cpu_ptr(&lab_counters)->events[counter];

		if (event && sample_matches_event(playback->sample, event))
			emit(playback, event);
	}
	local_irq_restore(irq_flags);

	/* Stay on the CPU until a tick has logged the matching UNTHROTTLE. */
	if (playback->sample->flags & LAB_THROTTLE)
		mdelay(jiffies_to_msecs(3));
}

static bool has_complete_samples(const struct lab_sample *sample, const void *end)
{
	for (; (const void *)sample < end; sample = next_sample(sample))
		if ((const void *)sample->branches > end || sample->nr_branches > LAB_MAX_BRANCHES ||
		    sample->nr_raw > LAB_MAX_RAW)
			return false;
	return sample == end;
}

static ssize_t lab_write(struct file *file, const char __user *buffer, size_t size, loff_t *position)
{
	void *samples = vmemdup_user(buffer, size);
	struct playback playback = { .sample = samples, .end = samples + size };
	ssize_t result = size;

	if (IS_ERR(samples))
		return PTR_ERR(samples);

	playback.branch_stack =
		kmalloc(struct_size(playback.branch_stack, entries, LAB_MAX_BRANCHES), GFP_KERNEL);
	if (!playback.branch_stack) {
		result = -ENOMEM;
	} else if (!has_complete_samples(samples, playback.end)) {
		result = -EINVAL;
	} else {
		for (; (const void *)playback.sample < playback.end;
		     playback.sample = next_sample(playback.sample)) {
			interrupt(&playback);
			cond_resched();
		}
	}
	kfree(playback.branch_stack);
	kvfree(samples);
	return result;
}

static const struct file_operations lab_operations = { .owner = THIS_MODULE, .write = lab_write };

static struct miscdevice lab_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "lab_pmu",
	.fops = &lab_operations,
	.mode = 0666, /* tests of unprivileged use emit samples too */
};

/* Registering a kprobe is the one way left for a module to look up an unexported symbol. */
static void *lookup_symbol_address(const char *symbol)
{
	struct kprobe probe = { .symbol_name = symbol, .flags = KPROBE_FLAG_DISABLED };

	if (register_kprobe(&probe)) {
		pr_err("lab_pmu: cannot find %s\n", symbol);
		return NULL;
	}
	unregister_kprobe(&probe);
	return probe.addr;
}

int lab_device_register(void)
{
	core_overflow = lookup_symbol_address("perf_event_overflow");
	core_account_interrupt = lookup_symbol_address("perf_event_account_interrupt");
	core_callchain = lookup_symbol_address("perf_callchain");
	if (!core_overflow || !core_account_interrupt || !core_callchain)
		return -ENOENT;
	return misc_register(&lab_device);
}

void lab_device_unregister(void)
{
	misc_deregister(&lab_device);
}
