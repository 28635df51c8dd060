/* Selects the target's tasks for an event that is open on whole CPUs.
 *
 * The target's tasks carry a marker: the side-band event, whose config1 is control.marker_id. The kernel copies it
 * to every child, leaves it with orphans, and enables it at a command's exec. It removes the marker early in
 * do_exit and at a setuid exec; such a task is recognized by its ancestors. */
#pragma once
#include "percpu_state.h"
#include "task.h"

enum membership {
	OUTSIDE_TARGET,
	IN_TARGET,
	EXITING, /* the target's, after the kernel has stopped its per-task counters */
	DETACHED, /* the target's, but without a side band, so its addresses cannot be symbolized */
};

#if FILTERS_TASKS

#define MAX_ANCESTORS 32
#define PF_EXITING 4

enum marker_state { MARKER_ABSENT, MARKER_DISABLED, MARKER_ENABLED };

/* Follows list_head.prev, from the oldest event: the marker is opened before the other events of its run. */
INLINE enum marker_state find_marker(u64 task, u64 marker_id)
{
	u64 context = read_kernel_word(task + TASK_SOFTWARE_CONTEXT);
	u64 head = context + PERF_CONTEXT_EVENTS, link = head;

	if (!context)
		return MARKER_ABSENT;
#pragma clang loop unroll(disable)
	for (u32 index = 0; index < MAX_EVENTS_PER_TASK; index++) {
		link = read_kernel_word(link + sizeof(void *));
		if (link == head)
			break;
		if (read_kernel_word(link - EVENT_LINK + EVENT_CONFIG1) == marker_id)
			return (int)read_kernel_word(link - EVENT_LINK + EVENT_STATE) < 0 ? MARKER_DISABLED : MARKER_ENABLED;
	}
	return MARKER_ABSENT;
}

/* Stores the level of the profiler's pid namespace in state->namespace_level. Returns false if `task` is outside it.
 * The level goes through memory so that the verifier does not check the ancestor loop once for each level. */
INLINE bool find_namespace_level(struct percpu_state *state, u64 task)
{
#if IN_PID_NAMESPACE
	u64 pid = read_kernel_word(task + TASK_THREAD_PID);
	u64 task_level = (u32)read_kernel_word(pid + PID_LEVEL);

#pragma clang loop unroll(disable)
	for (u64 level = 1; level <= MAX_PID_NAMESPACE_LEVELS; level++) {
		barrier_var(task_level); /* or clang merges the two bounds, which the verifier of Linux 6.1 cannot follow */
		if (level > task_level)
			break;
		u64 namespace = read_kernel_word(pid + PID_NUMBERS + level * UPID_BYTES + UPID_NS);

		ACCESS_ONCE(state->namespace_level) = level;
		if ((u32)read_kernel_word(namespace + PID_NAMESPACE_INUM) == state->control.pid_namespace)
			return true;
	}
	return false;
#else
	return true;
#endif
}

/* Returns the pid of `leader` in the profiler's namespace, or 0 if it is in an outer one. */
INLINE u32 get_process_id(struct percpu_state *state, u64 leader)
{
#if IN_PID_NAMESPACE
	u64 pid = read_kernel_word(leader + TASK_THREAD_PID), level = ACCESS_ONCE(state->namespace_level);

	if ((u32)read_kernel_word(pid + PID_LEVEL) < level)
		return 0;
	return read_kernel_word(pid + PID_NUMBERS + level * UPID_BYTES + UPID_NR);
#else
	return read_kernel_word(leader + TASK_TGID);
#endif
}

INLINE bool descends_from_target(struct percpu_state *state, u64 task)
{
	struct control *control = &state->control;
	u64 leader = read_kernel_word(task + TASK_GROUP_LEADER), ancestor = leader;

	if (!find_namespace_level(state, leader))
		return false;
#pragma clang loop unroll(disable)
	for (u32 depth = 0; depth < MAX_ANCESTORS; depth++) {
		u32 pid = get_process_id(state, ancestor);

		if (!pid)
			break;
		/* A process that started after attach_time has only reused the pid. */
		if (control->root_pids[pid % ROOT_PID_SLOTS] == pid &&
		    read_kernel_word(ancestor + TASK_START_TIME) < control->attach_time)
			return true;
		if (pid == control->profiler_pid)
			return false; /* the profiler may be a descendant of the shell that it profiles */
		ancestor = read_kernel_word(read_kernel_word(ancestor + TASK_REAL_PARENT) + TASK_GROUP_LEADER);
	}
	/* The children of an orphan, or of a --tid thread, have no root among their ancestors. */
	return read_kernel_word(leader + TASK_START_TIME) >= control->attach_time &&
	       find_marker(read_kernel_word(leader + TASK_REAL_PARENT), control->marker_id) == MARKER_ENABLED;
}

INLINE enum membership get_membership(struct percpu_state *state)
{
	u64 task = bpf_get_current_task();
	enum marker_state marker = find_marker(task, state->control.marker_id);

	if (marker != MARKER_ABSENT)
		return marker == MARKER_ENABLED ? IN_TARGET : OUTSIDE_TARGET;
	if (!descends_from_target(state, task))
		return OUTSIDE_TARGET;
	return read_kernel_word(task + TASK_FLAGS) & PF_EXITING ? EXITING : DETACHED;
}

#else

INLINE enum membership get_membership(struct percpu_state *state) { return IN_TARGET; }

#endif

/* Returns whether to record this sample. Also sums the periods that the target's per-task counters miss. */
INLINE bool select_target_sample(void *ctx, struct percpu_state *state)
{
	enum membership membership = get_membership(state);

	if (membership == EXITING)
		state->control.exiting_period += MEMBER(u64, ctx, CONTEXT_PERIOD);
	if (membership == DETACHED)
		state->control.detached_period += MEMBER(u64, ctx, CONTEXT_PERIOD);
	if (membership == IN_TARGET || membership == EXITING)
		return true;
	state->control.outside_target++; /* for the agent's CPU budget; not reported */
	return false;
}
