// SPDX-License-Identifier: GPL-2.0
/*
 * Register-level model of the Intel and AMD PMUs. It contains no perf_event code.
 *
 * The workload sends itself an NMI with MODEL_REQUEST_MAGIC in rax and a struct model_sample pointer in rsi.
 * This module's NMI handler runs first and updates the registers. The drivers' handlers run in the same NMI.
 */
#include <linux/hrtimer.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>
#include <asm/apic.h>
#include <asm/nmi.h>
#include "pmu_model.h"

#define COUNTER_MASK GENMASK_ULL(47, 0)
#define MAX_SAMPLING_PERIOD BIT_ULL(40)
#define MAX_COUNTERS 12
#define BANK_SIZE 0x2000
#define PERIODIC_INCREMENT 1000000
#define FIXED_BASE 32
#define ATOM_CORE_TYPE 0x20
#define PERFORMANCE_CORE_TYPE 0x40
#define BRS_ENABLED BIT_ULL(2)
#define BRS_VALID BIT_ULL(5)
#define BRS_INDEX_MASK GENMASK_ULL(19, 16)

struct cpu_description {
	u8 family, model;
	u8 perfmon_version, general_count, fixed_count, pebs_format;
	bool has_arch_lbr, has_instruction_latency, has_retire_latency, is_hybrid;
	u32 ibs_capabilities;
	bool has_brs;
};

static const struct cpu_description descriptions[] = {
	{ 6, 0x55, 4, 4, 3, 3 },                         /* Skylake server */
	{ 6, 0x6a, 5, 8, 4, 4 },                         /* Ice Lake server */
	{ 6, 0x8f, 5, 8, 4, 4, true, true },             /* Sapphire Rapids */
	{ 6, 0xad, 5, 8, 4, 5, true, true, true },       /* Granite Rapids */
	{ 6, 0x97, 5, 6, 3, 4, true, true, false, true }, /* Alder Lake: CPU 0 is a P-core, CPU 1 an E-core */
	{ 0x17, 0x31, 1, 6, .ibs_capabilities = 0x3ff }, /* Zen 2 */
	{ 0x19, 0x01, 1, 6, .ibs_capabilities = 0x3ff, .has_brs = true }, /* Zen 3 */
	{ 0x19, 0x11, 2, 6, .ibs_capabilities = 0xbff }, /* Zen 4 */
};

struct cpu_state {
	u64 registers[3 * BANK_SIZE];
	struct model_sample sample;
	bool has_kernel_request, has_periodic_request;
	struct hrtimer timer;
	/* For one operation: the largest increment of a sampling counter, and the counting counters that it matched. */
	u64 sampled_increment, *counting_counters[MAX_COUNTERS];
	u32 counting_counter_count;
};

static unsigned int interval_us;
module_param(interval_us, uint, 0644);
MODULE_PARM_DESC(interval_us, "If not 0, each CPU repeats its last sample at this interval, at the interrupted IP");

static const struct cpu_description *description;
static struct cpu_state *cpu_states;

static struct cpu_state *get_state(void)
{
	return &cpu_states[raw_smp_processor_id()];
}

static u64 *get_register(u32 msr)
{
	u32 bank = msr >= 0xc0010000 ? 2 : msr >= 0xc0000000;

	if (msr >= MSR_IA32_PMC0 && msr < MSR_IA32_PMC0 + 8)
		msr += MSR_IA32_PERFCTR0 - MSR_IA32_PMC0;
	return &get_state()->registers[bank * BANK_SIZE + msr % BANK_SIZE];
}
#define REGISTER(msr) (*get_register(msr))

static void clear_registers(u32 first_msr, u32 count)
{
	memset(get_register(first_msr), 0, count * sizeof(u64));
}

u8 model_get_core_type(void)
{
	return !description->is_hybrid ? 0 : raw_smp_processor_id() % 2 ? ATOM_CORE_TYPE : PERFORMANCE_CORE_TYPE;
}

static u64 get_perf_capabilities(void)
{
	u64 value = (description->has_arch_lbr ? 0x3f : 5) | BIT(6) | BIT(7) | BIT(13);

	value |= description->pebs_format << 8;
	if (description->pebs_format >= 4)
		value |= BIT(14) | (description->is_hybrid ? 0 : BIT(15));
	return value | (description->has_retire_latency ? BIT(17) : 0);
}

u64 model_read_msr(u32 msr)
{
	if (msr == MSR_IA32_PERF_CAPABILITIES)
		return get_perf_capabilities();
	if (msr == MSR_AMD64_IBSCTL)
		return BIT(8); /* LvtOffsetVal */
	return REGISTER(msr);
}

static void clear_arch_lbr(void)
{
	clear_registers(MSR_ARCH_LBR_FROM_0, 32);
	clear_registers(MSR_ARCH_LBR_TO_0, 32);
	clear_registers(MSR_ARCH_LBR_INFO_0, 32);
}

void model_write_msr(u32 msr, u64 value)
{
	if (msr == MSR_CORE_PERF_GLOBAL_OVF_CTRL)
		REGISTER(MSR_CORE_PERF_GLOBAL_STATUS) &= ~value;
	else if (msr == MSR_AMD64_PERF_CNTR_GLOBAL_STATUS_CLR)
		REGISTER(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS) &= ~value;
	else
		REGISTER(msr) = value;
	if (msr == MSR_ARCH_LBR_DEPTH)
		clear_arch_lbr();
}

u64 model_read_pmc(u32 index)
{
	if (description->ibs_capabilities)
		return REGISTER(MSR_F15H_PERF_CTR + 2 * index);
	if (index & BIT(29))
		return REGISTER(MSR_PERF_METRICS);
	return REGISTER((index & BIT(30) ? MSR_CORE_PERF_FIXED_CTR0 : MSR_IA32_PERFCTR0) + (index & 0xff));
}

void model_read_cpuid(u32 leaf, u32 subleaf, u32 *eax, u32 *ebx, u32 *ecx, u32 *edx)
{
	*eax = *ebx = *ecx = *edx = 0;
	switch (leaf) {
	case 0xa:
		*eax = description->perfmon_version | description->general_count << 8 | 48 << 16 | 8 << 24;
		*ecx = BIT(description->fixed_count) - 1;
		*edx = description->fixed_count | 48 << 5 | (description->perfmon_version >= 5) << 15;
		break;
	case 0x1c:
		*eax = 0xb; /* depths 8, 16 and 32 */
		*ebx = *ecx = 7;
		break;
	case 0x80000000:
		*eax = 0x80000022;
		break;
	case 0x8000001b:
		*eax = description->ibs_capabilities;
		break;
	case 0x80000022:
		*eax = 7;
		*ebx = description->general_count | 16 << 4;
		break;
	}
}

static bool is_kernel_address(u64 address)
{
	return (s64)address < 0;
}

/* Applies an LBR_SELECT value, whose set bits suppress records. Intel and AMD share the layout. */
static bool is_branch_selected(const struct model_branch *branch, u64 select)
{
	static const u8 type_bits[] = { 2, 6, 7, 4, 3, 5, 8 };

	return !(select & (BIT(type_bits[branch->type]) | (is_kernel_address(branch->to) ? 1 : 2)));
}

static void push_register(u32 first_msr, u32 count, u64 value)
{
	u64 *registers = get_register(first_msr);

	memmove(registers + 1, registers, (count - 1) * sizeof(u64));
	registers[0] = value;
}

static void record_arch_branch(const struct model_branch *branch)
{
	static const u8 type_bits[] = { 16, 18, 17, 20, 19, 21, 22 };
	u64 required = 1 | BIT(type_bits[branch->type]) | (is_kernel_address(branch->to) ? 2 : 4);
	u64 type = branch->type == BRANCH_FAR ? 8 : branch->type;

	if ((REGISTER(MSR_ARCH_LBR_CTL) & required) != required)
		return;
	push_register(MSR_ARCH_LBR_FROM_0, 32, branch->from);
	push_register(MSR_ARCH_LBR_TO_0, 32, branch->to);
	push_register(MSR_ARCH_LBR_INFO_0, 32, branch->mispredicted << 63 | BIT_ULL(60) | type << 56 | branch->cycles);
}

static void record_legacy_branch(const struct model_branch *branch)
{
	u64 index = (REGISTER(MSR_LBR_TOS) + 1) % 32;

	if (!(REGISTER(MSR_IA32_DEBUGCTLMSR) & 1) || !is_branch_selected(branch, REGISTER(MSR_LBR_SELECT)))
		return;
	REGISTER(MSR_LBR_TOS) = index;
	REGISTER(MSR_LBR_NHM_FROM + index) = branch->from;
	REGISTER(MSR_LBR_NHM_TO + index) = branch->to;
	REGISTER(MSR_LBR_INFO_0 + index) = branch->mispredicted << 63 | branch->cycles;
}

static void record_amd_branch(const struct model_branch *branch)
{
	if (!(REGISTER(MSR_AMD_DBG_EXTN_CFG) & BIT(6)) || !is_branch_selected(branch, REGISTER(MSR_AMD64_LBR_SELECT)))
		return;
	push_register(MSR_AMD_SAMP_BR_FROM, 32, (branch->to & GENMASK_ULL(60, 0)) | BIT_ULL(branch->wrong_path ? 62 : 63));
	push_register(MSR_AMD_SAMP_BR_FROM, 32, (branch->from & GENMASK_ULL(62, 0)) | branch->mispredicted << 63);
}

/* BRS fills its 16 entries once, oldest first. Bits 16-19 of its control register index the next entry. */
static void record_brs_branch(const struct model_branch *branch)
{
	u64 control = REGISTER(MSR_AMD_DBG_EXTN_CFG), index = control >> 16 & 15;

	if (!(control & BRS_ENABLED) || (control & BRS_VALID && !index))
		return;
	REGISTER(MSR_AMD_SAMP_BR_FROM + 2 * index) = branch->from;
	REGISTER(MSR_AMD_SAMP_BR_FROM + 2 * index + 1) = branch->to;
	REGISTER(MSR_AMD_DBG_EXTN_CFG) = (control & ~BRS_INDEX_MASK) | (index + 1) % 16 << 16 | BRS_VALID;
}

/* Older records are cleared, so that the result does not depend on context switches. */
static void record_branches(const struct model_sample *sample)
{
	clear_arch_lbr();
	clear_registers(MSR_LBR_TOS, 1);
	clear_registers(MSR_LBR_NHM_FROM, 32);
	clear_registers(MSR_LBR_NHM_TO, 32);
	clear_registers(MSR_LBR_INFO_0, 32);
	clear_registers(MSR_AMD_SAMP_BR_FROM, 32);
	REGISTER(MSR_AMD_DBG_EXTN_CFG) &= ~(BRS_INDEX_MASK | BRS_VALID);
	for (u64 index = 0; index < min_t(u64, sample->branch_count, MODEL_MAX_BRANCHES); index++) {
		const struct model_branch *branch = &sample->branches[index];

		if (branch->type > BRANCH_FAR)
			continue;
		if (description->ibs_capabilities && !description->has_brs)
			record_amd_branch(branch);
		else if (branch->wrong_path)
			continue;
		else if (description->has_brs)
			record_brs_branch(branch);
		else if (description->has_arch_lbr)
			record_arch_branch(branch);
		else
			record_legacy_branch(branch);
	}
}

/*
 * Returns true on overflow. The part of `increment` beyond the overflow is discarded. A counting event never
 * overflows, so finish_operation() gives it the increment of the sampling events: their periods then sum to its count.
 */
static bool increment_counter(u64 *counter, u64 increment)
{
	struct cpu_state *state = get_state();
	u64 remaining = COUNTER_MASK - (*counter & COUNTER_MASK) + 1;

	if (min(increment, remaining) > MAX_SAMPLING_PERIOD) {
		state->counting_counters[state->counting_counter_count++] = counter;
		return false;
	}
	state->sampled_increment = max(state->sampled_increment, min(increment, remaining));
	*counter = (*counter + min(increment, remaining)) & COUNTER_MASK;
	return increment >= remaining;
}

static void finish_operation(struct cpu_state *state)
{
	while (state->counting_counter_count)
		*state->counting_counters[--state->counting_counter_count] += state->sampled_increment;
	state->sampled_increment = 0;
}

/*
 * Events per 100 cycles, for OPERATION_ADVANCE. `event` is umask << 8 | event select.
 * The top-down events of Skylake and Gracemont give the shares that PERF_METRICS gives on the other cores.
 */
static u64 get_event_rate(u32 event)
{
	switch (event) {
	case 0x003c: case 0x0076: case 0x0300:
		return 100; /* cycles */
	case 0x00c0: case 0x0100:
		return 150; /* instructions */
	case 0x00c2:
		return description->ibs_capabilities ? 20 : 200; /* AMD's branches; Gracemont's retiring slots */
	case 0x00c4:
		return 20; /* branches */
	case 0x00c3: case 0x00c5:
		return 1; /* branch misses */
	case 0x0400:
		return description->has_arch_lbr ? 600 : 500; /* slots */
	case 0x02c2:
		return 160; /* Skylake's retired slots */
	case 0x010e:
		return 213; /* Skylake's issued slots */
	case 0x019c:
		return 80; /* Skylake's fetch bubbles */
	case 0x0071:
		return 100; /* Gracemont's frontend-bound slots */
	case 0x0073:
		return 67; /* Gracemont's bad-speculation slots */
	case 0x0074:
		return 133; /* Gracemont's backend-bound slots */
	case 0x010d: case 0x100d: case 0x10ad:
		return 0; /* INT_MISC, with which perf's metrics correct the top-down shares */
	}
	return event >> 8; /* lets a test choose the rate */
}

static u64 get_intel_increment(const struct model_sample *sample, u32 event)
{
	if (sample->kind == OPERATION_ADVANCE)
		return sample->increment / 100 * get_event_rate(event);
	switch (event) {
	case 0x01cd: case 0x05d0:
		if (sample->cache_latency <= (REGISTER(MSR_PEBS_LD_LAT_THRESHOLD) & 0xffff))
			return 0;
		fallthrough;
	case 0x81d0:
		return sample->kind == OPERATION_LOAD ? sample->increment : 0;
	case 0x02cd: case 0x06d0: case 0x82d0:
		return sample->kind == OPERATION_STORE ? sample->increment : 0;
	case 0x8203: /* mem-loads-aux */
		return 0;
	}
	return sample->increment;
}

static u64 *write_pebs_registers(u64 *word, const struct pt_regs *regs, u64 ip, bool is_adaptive)
{
	const u64 adaptive[] = { regs->ax, regs->cx, regs->dx, regs->bx, regs->sp, regs->bp, regs->si, regs->di };
	const u64 legacy[] = { regs->ax, regs->bx, regs->cx, regs->dx, regs->si, regs->di, regs->bp, regs->sp };
	const u64 upper[] = { regs->r8, regs->r9, regs->r10, regs->r11, regs->r12, regs->r13, regs->r14, regs->r15 };

	word[0] = regs->flags;
	word[1] = ip + 1; /* the instruction after the eventing IP */
	memcpy(word + 2, is_adaptive ? adaptive : legacy, sizeof(adaptive));
	memcpy(word + 10, upper, sizeof(upper));
	return word + 18;
}

static u64 *write_pebs_memory_info(u64 *word, const struct model_sample *sample)
{
	*word++ = sample->address;
	*word++ = sample->pebs_source;
	*word++ = description->has_instruction_latency ? sample->cache_latency << 32 | sample->instruction_latency
						       : sample->cache_latency;
	return word;
}

static u64 *write_legacy_record(u64 *word, const struct model_sample *sample, const struct pt_regs *regs, u64 counters)
{
	word = write_pebs_registers(word, regs, sample->ip, false);
	*word++ = counters;
	word = write_pebs_memory_info(word, sample);
	*word++ = sample->ip;
	*word++ = 0; /* TSX */
	*word++ = rdtsc();
	return word;
}

static u64 *write_adaptive_record(u64 *start, const struct model_sample *sample, const struct pt_regs *regs,
				  u64 counters, u64 groups)
{
	u64 *word = start + 1;

	*word++ = sample->ip;
	*word++ = counters;
	*word++ = rdtsc();
	if (groups & 1) {
		word = write_pebs_memory_info(word, sample);
		*word++ = 0; /* TSX */
	}
	if (groups & 2)
		word = write_pebs_registers(word, regs, sample->ip, true);
	if (groups & 4)
		word = (u64 *)memset(word, 0, 256) + 32;
	for (u32 age = 0; groups & 8 && age <= (groups >> 24 & 31); age++) {
		u32 index = description->has_arch_lbr ? age : (REGISTER(MSR_LBR_TOS) - age) % 32;

		*word++ = REGISTER((description->has_arch_lbr ? MSR_ARCH_LBR_FROM_0 : MSR_LBR_NHM_FROM) + index);
		*word++ = REGISTER((description->has_arch_lbr ? MSR_ARCH_LBR_TO_0 : MSR_LBR_NHM_TO) + index);
		*word++ = REGISTER((description->has_arch_lbr ? MSR_ARCH_LBR_INFO_0 : MSR_LBR_INFO_0) + index);
	}
	*start = (u64)(word - start) * 8 << 48 | (u32)groups;
	if (description->has_retire_latency)
		*start |= sample->retire_latency << 32;
	return word;
}

/* Indices of the 64-bit words of the debug store area. */
enum { DS_PEBS_INDEX = 5, DS_PEBS_MAXIMUM, DS_PEBS_THRESHOLD, DS_COUNTER_RESET };
#define MAX_PEBS_RECORD_SIZE 1232

static void execute_on_intel(const struct model_sample *sample, const struct pt_regs *regs)
{
	static const u32 fixed_events[] = { 0xc0, 0x3c, 0x300, 0x400 };
	u64 *debug_store = (u64 *)REGISTER(MSR_IA32_DS_AREA);
	u64 fixed_control = REGISTER(MSR_CORE_PERF_FIXED_CTR_CTRL), pebs_counters = 0, groups = 0;
	bool in_kernel = is_kernel_address(sample->ip);

	for (u32 bit = 0; bit < FIXED_BASE + 4; bit = bit == 7 ? FIXED_BASE : bit + 1) {
		u32 index = bit % FIXED_BASE, event, reset_index = index;
		bool is_enabled, is_adaptive;
		u64 *counter;

		if (bit >= FIXED_BASE) {
			counter = get_register(MSR_CORE_PERF_FIXED_CTR0 + index);
			event = fixed_events[index];
			is_enabled = fixed_control >> 4 * index & (in_kernel ? 1 : 2);
			is_adaptive = fixed_control >> (32 + 4 * index) & 1;
			reset_index += description->pebs_format >= 5 ? 32 : 8;
		} else {
			u64 control = REGISTER(MSR_P6_EVNTSEL0 + index);

			counter = get_register(MSR_IA32_PERFCTR0 + index);
			event = control & 0xffff;
			is_enabled = control & BIT(22) && control & BIT(in_kernel ? 17 : 16);
			is_adaptive = control >> 34 & 1;
		}
		if (!is_enabled || !(REGISTER(MSR_CORE_PERF_GLOBAL_CTRL) >> bit & 1))
			continue;
		/* Level 1 in 255ths: retiring 40%, bad speculation 13.3%, frontend 20%, backend 26.7%. */
		if (bit == FIXED_BASE + 3 && REGISTER(MSR_CORE_PERF_GLOBAL_CTRL) & BIT_ULL(48))
			REGISTER(MSR_PERF_METRICS) = 0x44332266 | (description->has_arch_lbr ? 0x37221111ULL << 32 : 0);
		if (!increment_counter(counter, get_intel_increment(sample, event)))
			continue;
		/* Before adaptive PEBS, bits 32-35 enable load latency, and fixed counters have no PEBS. */
		if (debug_store && REGISTER(MSR_IA32_PEBS_ENABLE) >> bit & 1 &&
		    (bit < FIXED_BASE || description->pebs_format >= 4)) {
			pebs_counters |= BIT_ULL(bit);
			groups |= is_adaptive ? REGISTER(MSR_PEBS_DATA_CFG) : 0;
			*counter = debug_store[DS_COUNTER_RESET + reset_index] & COUNTER_MASK;
		} else {
			REGISTER(MSR_CORE_PERF_GLOBAL_STATUS) |= BIT_ULL(bit);
		}
	}
	if (!pebs_counters)
		return;

	u64 *start = (u64 *)debug_store[DS_PEBS_INDEX];

	if ((u64)start + MAX_PEBS_RECORD_SIZE <= debug_store[DS_PEBS_MAXIMUM])
		debug_store[DS_PEBS_INDEX] = (u64)(description->pebs_format >= 4
			? write_adaptive_record(start, sample, regs, pebs_counters, groups)
			: write_legacy_record(start, sample, regs, pebs_counters));
	if (debug_store[DS_PEBS_INDEX] >= debug_store[DS_PEBS_THRESHOLD] ||
	    debug_store[DS_PEBS_INDEX] + MAX_PEBS_RECORD_SIZE > debug_store[DS_PEBS_MAXIMUM])
		REGISTER(MSR_CORE_PERF_GLOBAL_STATUS) |= BIT_ULL(62);
}

static void execute_on_ibs(const struct model_sample *sample)
{
	u64 control = REGISTER(MSR_AMD64_IBSOPCTL), fetch_control = REGISTER(MSR_AMD64_IBSFETCHCTL);
	u64 maximum = (control & 0xffff) << 4 | (control & GENMASK_ULL(26, 20));
	u64 count = (control >> 32 & GENMASK_ULL(26, 0)) + sample->increment;

	if (fetch_control & BIT_ULL(48) && !(fetch_control & BIT_ULL(49))) {
		fetch_control = (fetch_control & ~GENMASK_ULL(31, 16)) | (fetch_control & 0xffff) << 16;
		REGISTER(MSR_AMD64_IBSFETCHCTL) = fetch_control | BIT_ULL(49) | sample->ibs_fetch_status;
		REGISTER(MSR_AMD64_IBSFETCHLINAD) = sample->ip;
	}
	if (!(control & BIT(17)) || control & BIT(18))
		return;
	control &= ~GENMASK_ULL(58, 32);
	if (count < maximum) {
		REGISTER(MSR_AMD64_IBSOPCTL) = control | count << 32;
		return;
	}
	get_state()->sampled_increment = max(get_state()->sampled_increment, maximum);
	REGISTER(MSR_AMD64_IBSOPCTL) = control | BIT(18);
	REGISTER(MSR_AMD64_IBSOPRIP) = sample->ip;
	REGISTER(MSR_AMD64_IBSOPDATA) = sample->ibs_op_data;
	REGISTER(MSR_AMD64_IBSOPDATA2) = sample->ibs_op_data2;
	REGISTER(MSR_AMD64_IBSOPDATA3) = sample->ibs_op_data3;
	REGISTER(MSR_AMD64_IBSDCLINAD) = sample->address;
	REGISTER(MSR_AMD64_IBSDCPHYSAD) = sample->physical_address;
}

static void execute_on_amd(const struct model_sample *sample)
{
	bool is_advance = sample->kind == OPERATION_ADVANCE;

	for (u32 index = 0; index < description->general_count; index++) {
		u64 control = REGISTER(MSR_F15H_PERF_CTL + 2 * index);
		u64 increment = is_advance ? sample->increment / 100 * get_event_rate(control & 0xffff) : sample->increment;

		if (!(control & BIT(22)) || !(control & BIT(is_kernel_address(sample->ip) ? 17 : 16)))
			continue;
		if (description->perfmon_version >= 2 && !(REGISTER(MSR_AMD64_PERF_CNTR_GLOBAL_CTL) >> index & 1))
			continue;
		if (!increment_counter(get_register(MSR_F15H_PERF_CTR + 2 * index), increment))
			continue;
		REGISTER(MSR_AMD64_PERF_CNTR_GLOBAL_STATUS) |= BIT_ULL(index);
		/* BRS delays counter 0's NMI until 16 more branches have retired. */
		if (!index && description->has_brs && REGISTER(MSR_AMD_DBG_EXTN_CFG) & BRS_ENABLED)
			REGISTER(MSR_F15H_PERF_CTR) += 16;
	}
	if (!is_advance)
		execute_on_ibs(sample);
}

/* Never executed. The drivers' software branch filter decodes it. */
extern const char conditional_branch[];
asm(".pushsection .text; conditional_branch: jne conditional_branch; int3; .popsection");

/* Replaces the workload's addresses with ones that are mapped in the interrupted process. */
static void make_sample_periodic(struct model_sample *sample)
{
	sample->ip = 0;
	sample->address = task_pt_regs(current)->sp;
	sample->increment = PERIODIC_INCREMENT;
	sample->branches[0].from = sample->branches[0].to = (u64)conditional_branch;
}

static int handle_nmi(unsigned int type, struct pt_regs *regs)
{
	struct cpu_state *state = get_state();
	struct model_sample *sample = &state->sample;

	if (user_mode(regs) && regs->ax == MODEL_REQUEST_MAGIC) {
		regs->ax = copy_from_user_nmi(sample, (void __user *)regs->si, sizeof(*sample));
		if (regs->ax)
			return NMI_HANDLED;
	} else if (READ_ONCE(state->has_kernel_request)) {
		WRITE_ONCE(state->has_kernel_request, false);
	} else if (xchg(&state->has_periodic_request, false)) {
		make_sample_periodic(sample);
	} else {
		/* Two periodic NMIs can arrive for one request. */
		return READ_ONCE(interval_us) ? NMI_HANDLED : NMI_DONE;
	}
	if (!sample->ip)
		sample->ip = regs->ip;
	record_branches(sample);
	if (description->ibs_capabilities)
		execute_on_amd(sample);
	else
		execute_on_intel(sample, is_kernel_address(sample->ip) ? regs : task_pt_regs(current));
	finish_operation(state);
	return NMI_HANDLED;
}

/* Executes one sample with the NMI taken in kernel mode. */
static ssize_t write_sample(struct file *file, const char __user *buffer, size_t size, loff_t *offset)
{
	struct model_sample *sample = memdup_user(buffer, sizeof(*sample));
	unsigned long flags;

	if (IS_ERR(sample))
		return PTR_ERR(sample);
	local_irq_save(flags);
	get_state()->sample = *sample;
	WRITE_ONCE(get_state()->has_kernel_request, true);
	apic_write(APIC_ICR, APIC_DEST_SELF | APIC_DM_NMI);
	while (READ_ONCE(get_state()->has_kernel_request))
		cpu_relax();
	local_irq_restore(flags);
	kfree(sample);
	return size;
}

/* Sends the NMI to the next CPU, so that it also arrives in user mode and with interrupts disabled. */
static enum hrtimer_restart send_periodic_nmi(struct hrtimer *timer)
{
	unsigned int interval = READ_ONCE(interval_us), cpu = (smp_processor_id() + 1) % num_online_cpus();

	if (interval && !xchg(&cpu_states[cpu].has_periodic_request, true))
		apic->send_IPI(cpu, NMI_VECTOR);
	hrtimer_forward_now(timer, (interval ?: 200000) * NSEC_PER_USEC);
	return HRTIMER_RESTART;
}

static void start_timer(void *unused)
{
	hrtimer_init(&get_state()->timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED);
	get_state()->timer.function = send_periodic_nmi;
	hrtimer_start(&get_state()->timer, NSEC_PER_SEC, HRTIMER_MODE_REL_PINNED);
}

/* Maps the local APIC, so that the workload can take the NMI in user mode. */
static int map_local_apic(struct file *file, struct vm_area_struct *vma)
{
	return io_remap_pfn_range(vma, vma->vm_start, APIC_DEFAULT_PHYS_BASE >> PAGE_SHIFT, PAGE_SIZE,
				  pgprot_noncached(vma->vm_page_prot));
}

static const struct file_operations operations = { .owner = THIS_MODULE, .write = write_sample, .mmap = map_local_apic };
static struct miscdevice device = { .minor = MISC_DYNAMIC_MINOR, .name = "pmu_model", .fops = &operations, .mode = 0666 };

static void set_feature(int feature, bool is_present)
{
	int cpu;

	if (!is_present)
		return;
	set_cpu_cap(&boot_cpu_data, feature);
	for_each_possible_cpu(cpu)
		set_cpu_cap(&cpu_data(cpu), feature);
}

static int __init init_model(void)
{
	for (u32 index = 0; index < ARRAY_SIZE(descriptions); index++)
		if (descriptions[index].family == boot_cpu_data.x86 && descriptions[index].model == boot_cpu_data.x86_model)
			description = &descriptions[index];
	if (!description)
		return -ENODEV;
	cpu_states = vzalloc(nr_cpu_ids * sizeof(*cpu_states));
	if (!cpu_states)
		return -ENOMEM;

	bool is_amd = description->ibs_capabilities;

	set_feature(X86_FEATURE_IBS, is_amd);
	set_feature(X86_FEATURE_BRS, description->has_brs);
	set_feature(X86_FEATURE_PERFCTR_CORE, is_amd);
	set_feature(X86_FEATURE_PERFMON_V2, is_amd && description->perfmon_version >= 2);
	set_feature(X86_FEATURE_AMD_LBR_V2, is_amd && description->perfmon_version >= 2);
	set_feature(X86_FEATURE_ARCH_PERFMON, !is_amd);
	set_feature(X86_FEATURE_PDCM, !is_amd);
	set_feature(X86_FEATURE_DS, !is_amd);
	set_feature(X86_FEATURE_DTES64, !is_amd);
	set_feature(X86_FEATURE_PEBS, !is_amd);
	set_feature(X86_FEATURE_ARCH_LBR, description->has_arch_lbr);
	set_feature(X86_FEATURE_HYBRID_CPU, description->is_hybrid);
	on_each_cpu(start_timer, NULL, true);
	return register_nmi_handler(NMI_LOCAL, handle_nmi, NMI_FLAG_FIRST, "pmu_model") ?: misc_register(&device);
}
module_init(init_model);
MODULE_DESCRIPTION("Register-level model of the x86 PMUs");
MODULE_LICENSE("GPL");
