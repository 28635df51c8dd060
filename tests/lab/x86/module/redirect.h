/* Included before each unmodified driver file. Redirects its hardware accesses to pmu_model.c. */
#pragma once
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/kvm_host.h>
#include <linux/static_call.h>
#include <asm/apic.h>
#include <asm/cpu.h>
#include <asm/cpu_entry_area.h>
#include <asm/debugreg.h>
#include <asm/mmu_context.h>
#include <asm/msr.h>
#include "pmu_model.h"

/* asm/tlbflush.h declares these only for built-in code. */
bool nmi_uaccess_okay(void);
void flush_tlb_kernel_range(unsigned long start, unsigned long end);

#undef rdmsr
#undef wrmsr
#undef rdmsrl
#undef wrmsrl
#undef rdmsrl_safe
#undef wrmsrl_safe
#undef rdpmcl
#undef native_wrmsrl
#define rdmsr(msr, low, high) ({ u64 value_ = model_read_msr(msr); (low) = (u32)value_; (high) = value_ >> 32; })
#define wrmsr(msr, low, high) model_write_msr(msr, (u32)(low) | (u64)(high) << 32)
#define rdmsrl(msr, value) ((value) = model_read_msr(msr))
#define wrmsrl(msr, value) model_write_msr(msr, value)
#define rdmsrl_safe(msr, pointer) ({ *(pointer) = model_read_msr(msr); 0; })
#define wrmsrl_safe(msr, value) ({ model_write_msr(msr, value); 0; })
#define __rdmsr(msr) model_read_msr(msr)
#define __wrmsr(msr, low, high) wrmsr(msr, low, high)
#define native_wrmsrl(msr, value) model_write_msr(msr, value)
#define rdpmcl(index, value) ((value) = model_read_pmc(index))
#define get_debugctlmsr() model_read_msr(MSR_IA32_DEBUGCTLMSR)
#define update_debugctlmsr(value) model_write_msr(MSR_IA32_DEBUGCTLMSR, value)
#define msr_set_bit(msr, bit) ({ model_write_msr(msr, model_read_msr(msr) | BIT_ULL(bit)); 1; })
#define msr_clear_bit(msr, bit) ({ model_write_msr(msr, model_read_msr(msr) & ~BIT_ULL(bit)); 1; })
#define wrmsr_on_cpu(cpu, msr, low, high) model_write_msr_on_cpu(cpu, msr, (u32)(low) | (u64)(high) << 32)
void model_write_msr_on_cpu(unsigned int cpu, u32 msr, u64 value);

#define cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) model_read_cpuid(leaf, subleaf, eax, ebx, ecx, edx)
#define cpuid(leaf, eax, ebx, ecx, edx) model_read_cpuid(leaf, 0, eax, ebx, ecx, edx)
#define CPUID_WORD(leaf, index) ({ u32 words_[4]; cpuid(leaf, words_, words_ + 1, words_ + 2, words_ + 3); words_[index]; })
#define cpuid_eax(leaf) CPUID_WORD(leaf, 0)
#define cpuid_ebx(leaf) CPUID_WORD(leaf, 1)
#define get_this_hybrid_cpu_type() model_get_core_type()

/* QEMU has no extended LVT. */
#define setup_APIC_eilvt(offset, vector, type, mask) ({ 0; })

/* The built-in copy of the drivers exports the same names. */
#undef EXPORT_SYMBOL
#undef EXPORT_SYMBOL_GPL
#undef EXPORT_STATIC_CALL_TRAMP_GPL
#define EXPORT_SYMBOL(name)
#define EXPORT_SYMBOL_GPL(name)
#define EXPORT_STATIC_CALL_TRAMP_GPL(name)

/* cpu_debug_store exceeds the per-CPU space of modules. The drivers use the kernel's, through cpu_entry_area. */
#undef DEFINE_PER_CPU_PAGE_ALIGNED
#define DEFINE_PER_CPU_PAGE_ALIGNED(type, name) DECLARE_PER_CPU_PAGE_ALIGNED(type, name)

/* A module has one init function, so drivers_main.c calls these. */
#undef early_initcall
#undef device_initcall
#undef subsys_initcall
#define device_initcall(function) int call_##function(void); int __init call_##function(void) { return function(); }
#define subsys_initcall(function) device_initcall(function)
/*
 * Only core.c has one, so this expansion can name its static variables. The module loader does not relocate
 * per-CPU data, so cpu_hw_events.pmu is set here.
 */
bool has_open_events(void);
#define early_initcall(function)                                \
	bool has_open_events(void)                              \
	{                                                       \
		return atomic_read(&pmc_refcount);              \
	}                                                       \
	int call_##function(void);                              \
	int __init call_##function(void)                        \
	{                                                       \
		int cpu;                                        \
		for_each_possible_cpu(cpu)                      \
			per_cpu(cpu_hw_events, cpu).pmu = &pmu; \
		return function();                              \
	}
