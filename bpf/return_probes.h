/* A uretprobe replaces a return address with that of a trampoline, and keeps the original in the task. */
#pragma once
#include "percpu_state.h"

/* The last struct return_instance that was examined, or 0. struct pt_regs does not reach this slot. */
#define RETURN_INSTANCE(walk) ((walk)->registers[MAX_REGISTERS - 1])

#ifdef TASK_UPROBES
/* Returns the address of the page with the trampoline and the probed instructions, or 0. */
INLINE u64 get_uprobe_page(u64 mm)
{
	return read_kernel_word(read_kernel_word(mm + MM_UPROBE_AREA) + UPROBE_AREA_ADDRESS);
}

INLINE bool has_pending_returns(void *task)
{
	u64 uprobes = MEMBER(u64, task, TASK_UPROBES);

	return uprobes && read_kernel_word(uprobes + UPROBES_RETURNS);
}

#if UNWINDS
/* Examines one of the task's pending returns, innermost first, and restores walk->ip if it was stored at `slot`.
 * Returns false if walk->ip is not the trampoline, or no return remains. */
INLINE bool restore_return_address(struct walk *walk, u64 slot)
{
	u64 task = bpf_get_current_task(), instance = RETURN_INSTANCE(walk);

	if (walk->ip != get_uprobe_page(read_kernel_word(task + TASK_MM)))
		return false;
	instance = read_kernel_word(instance ? instance + RETURN_NEXT :
					       read_kernel_word(task + TASK_UPROBES) + UPROBES_RETURNS);
	RETURN_INSTANCE(walk) = instance;
	if (read_kernel_word(instance + RETURN_SLOT) == slot)
		walk->ip = read_kernel_word(instance + RETURN_ADDRESS);
	return instance;
}
#endif
#else
INLINE u64 get_uprobe_page(u64 mm) { return 0; }
INLINE bool has_pending_returns(void *task) { return false; }
#define restore_return_address(walk, slot) false
#endif
