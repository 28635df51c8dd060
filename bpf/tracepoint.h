/* Selects the hits of a tracepoint or probe. Its program belongs to the whole tracepoint, so the kernel applies none of
 * the perf event's task, CPU, cgroup, period and enabled state. */
#pragma once
#include "cgroup.h"
#include "python.h"
#include "target.h"

#define KEEP_RECORD 1 /* a return value of 0 would hide the hit from every perf event on the tracepoint */

INLINE bool select_hit(struct percpu_state *state)
{
	if (!state->control.is_tracing) /* also 0 on the CPUs that -C excludes */
		return false;
#if FILTERS_TASKS
	if (find_marker(bpf_get_current_task(), state->control.marker_id) != MARKER_ENABLED)
		return false;
#endif
	return is_in_target_cgroup() && (TRACEPOINT_PERIOD == 1 || ++state->hit_count % TRACEPOINT_PERIOD == 0);
}

/* A uprobe's program can be preempted by another invocation on the same CPU. That one is counted and dropped. */
INLINE bool lock_state(struct percpu_state *state)
{
	__sync_fetch_and_add(&state->lock_count, 1);
	if (ACCESS_ONCE(state->lock_count) != 1) {
		__sync_fetch_and_add(&state->control.nested_hits, 1);
		__sync_fetch_and_add(&state->lock_count, -1);
		return false;
	}
	ACCESS_ONCE(state->lock_owner) = bpf_get_current_task();
	return true;
}

INLINE void unlock_state(struct percpu_state *state)
{
	ACCESS_ONCE(state->lock_owner) = 0;
	__sync_fetch_and_add(&state->lock_count, -1);
}

/* Returns whether the Python reader made this invocation, which then already holds the lock. */
INLINE bool resumes_hit(struct percpu_state *state)
{
	u64 owner = ACCESS_ONCE(state->lock_owner);

	return owner && owner == bpf_get_current_task() && is_python_return();
}

/* Returns the ip of perf's sample. A probe's context is its struct pt_regs, and a tracepoint's starts with a pointer
 * to one. For syscalls:*, perf uses the user registers. */
INLINE u64 read_hit_address(void *ctx)
{
	if (IS_SYSCALL_TRACEPOINT)
		return read_kernel_word(bpf_task_pt_regs(bpf_get_current_task_btf()) + REGS_IP);
	return read_kernel_word((IS_PROBE ? (u64)ctx : read_kernel_word((u64)ctx)) + REGS_IP);
}
