/* Reads the sample fields of the current task. */
#pragma once
#include "context.h"

#define MAX_PID_NAMESPACE_LEVELS 32

/* As in perf's records, a task outside the profiler's pid namespace has id 0. */
INLINE u64 get_id_in_namespace(void *task, u64 namespace)
{
	u64 pid = read_kernel_word((u64)task + TASK_THREAD_PID);
	u64 task_level = (u32)read_kernel_word(pid + PID_LEVEL);

#pragma clang loop unroll(disable)
	for (u64 level = 1; level <= MAX_PID_NAMESPACE_LEVELS; level++) {
		barrier_var(task_level); /* or clang merges the two bounds, which the verifier of Linux 6.1 cannot follow */
		if (level > task_level)
			break;
		u64 upid = pid + PID_NUMBERS + level * UPID_BYTES;

		if ((u32)read_kernel_word(read_kernel_word(upid + UPID_NS) + PID_NAMESPACE_INUM) == namespace)
			return (u32)read_kernel_word(upid + UPID_NR);
	}
	return 0;
}

/* Returns a value that changes on pid reuse, exec, or a change of mappings. It is part of the key, so no slot spans
 * such a change, and a slot can be symbolized at the time of its first sample. */
INLINE u64 get_address_space_id(void *task, void *leader)
{
	u64 image = MEMBER(u64, leader, TASK_START_TIME) + (MEMBER(u64, task, TASK_SELF_EXEC_ID) << 56);

#ifdef MM_GENERATION
	void *mm = MEMBER(void *, task, TASK_MM);

	if (mm)
		image += MEMBER(MM_GENERATION_TYPE, mm, MM_GENERATION) * 0x9e3779b97f4a7c15ULL;
#endif
	return image;
}

INLINE void read_task(struct sample *s, u64 pid_namespace)
{
#if READS_PID || READS_TID || READS_COMM
	void *task = bpf_get_current_task_btf();
	void *leader = MEMBER(void *, task, TASK_GROUP_LEADER);

	if (READS_PID)
		s->pid = IN_PID_NAMESPACE ? get_id_in_namespace(leader, pid_namespace) : MEMBER(u32, task, TASK_TGID);
	if (READS_TID)
		s->tid = IN_PID_NAMESPACE ? get_id_in_namespace(task, pid_namespace) : MEMBER(u32, task, TASK_PID);
	s->comm = MEMBER(u64, task, TASK_COMM);
	s->comm_tail = MEMBER(u64, task, TASK_COMM + 8);
	s->image = get_address_space_id(task, leader);
#endif
	if (READS_CGROUP)
		s->cgroup = bpf_get_current_cgroup_id();
}
