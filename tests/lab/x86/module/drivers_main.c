// SPDX-License-Identifier: GPL-2.0
/* Runs the drivers' initcalls, and defines the symbols of the driver files that are not compiled. */
#include <linux/smp.h>
#include <linux/version.h>
#include "events/perf_event.h"

int call_init_hw_perf_events(void);
int call_amd_ibs_init(void);

/* The kernel's copies of these are in its freed init section. */
#define DEFINE_ABSENT_DRIVER(name) int name(void); int name(void) { return -ENODEV; }
DEFINE_ABSENT_DRIVER(p4_pmu_init)
DEFINE_ABSENT_DRIVER(p6_pmu_init)
DEFINE_ABSENT_DRIVER(knc_pmu_init)
DEFINE_ABSENT_DRIVER(zhaoxin_pmu_init)

static void write_local_msr(void *argument)
{
	u64 *words = argument;

	model_write_msr(words[0], words[1]);
}

void model_write_msr_on_cpu(unsigned int cpu, u32 msr, u64 value)
{
	u64 words[] = { msr, value };

	smp_call_function_single(cpu, write_local_msr, words, true);
}

/* Opening the first event changes x86_pmu, and with it caps/max_precise, until the next boot. */
static struct x86_pmu initial_x86_pmu;

static int reset_drivers(const char *value, const struct kernel_param *parameter)
{
	if (has_open_events())
		return -EBUSY;
	x86_pmu = initial_x86_pmu;
	return 0;
}

static const struct kernel_param_ops reset_operations = { .set = reset_drivers };
module_param_cb(reset, &reset_operations, NULL, 0200);
MODULE_PARM_DESC(reset, "Any write restores the state that x86_pmu had before the first event was opened");

/*
 * At boot, the secondary CPUs start after the PMUs are registered, and each points its perf_cpu_context at its own
 * hybrid PMU. Here they are online before that. From Linux 6.2, a context has no single PMU.
 */
static void assign_cpu_contexts(void)
{
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
	int cpu;

	for_each_online_cpu(cpu)
		x86_pmu_update_cpu_context(per_cpu(cpu_hw_events, cpu).pmu, cpu);
#endif
}

static int __init init_drivers(void)
{
	int error = call_init_hw_perf_events();

	if (!error && boot_cpu_has(X86_FEATURE_IBS))
		error = call_amd_ibs_init();
	assign_cpu_contexts();
	initial_x86_pmu = x86_pmu;
	return error;
}
module_init(init_drivers);
MODULE_DESCRIPTION("The kernel's x86 PMU drivers on pmu_model");
MODULE_LICENSE("GPL");
