/* Starts the waits that no context switch begins: those of new threads, and of threads that wait at attach. */
#pragma once
#include "waits.h"

#define MAX_CGROUP_LEVELS 32

static long (*const get_task_stack)(void *task, void *buffer, u32 size, u64 flags) = (void *)BPF_FUNC_get_task_stack;
static long (*const write_to_iterator)(void *file, const void *data, u32 size) = (void *)BPF_FUNC_seq_write;

INLINE u64 get_cgroup(u64 task)
{
	return read_kernel_word(read_kernel_word(task + TASK_CGROUPS) + CSS_SET_CGROUP);
}

INLINE u64 get_cgroup_id(u64 cgroup)
{
	return read_kernel_word(read_kernel_word(cgroup + CGROUP_NODE) + KERNFS_NODE_ID);
}

INLINE bool is_task_in_target(struct percpu_state *state, u64 task)
{
	if (!IS_TARGET_CPU((u32)read_kernel_word(task + TASK_CPU)))
		return false;
#if TARGET_CGROUP_ID
	u64 cgroup = get_cgroup(task);

#pragma clang loop unroll(disable)
	for (int level = 0; level < MAX_CGROUP_LEVELS && cgroup; level++) {
		if (get_cgroup_id(cgroup) == TARGET_CGROUP_ID)
			return true;
		cgroup = read_kernel_word(cgroup + CGROUP_PARENT);
	}
	return false;
#else
	return has_marker(state, task);
#endif
}

/* Like read_task, for a task that is not the current one. */
INLINE void read_other_task(struct percpu_state *state, u64 task, struct thread *thread)
{
	u64 leader = read_kernel_word(task + TASK_GROUP_LEADER), namespace = state->control.pid_namespace;

	thread->pid = IN_PID_NAMESPACE ? get_id_in_namespace((void *)leader, namespace) :
					 (u32)read_kernel_word(task + TASK_TGID);
	thread->tid = IN_PID_NAMESPACE ? get_id_in_namespace((void *)task, namespace) :
					 (u32)read_kernel_word(task + TASK_PID);
	thread->cpu = (u32)read_kernel_word(task + TASK_CPU);
	thread->comm = read_kernel_word(task + TASK_COMM);
	thread->comm_tail = read_kernel_word(task + TASK_COMM + 8);
	thread->image = read_kernel_word(leader + TASK_START_TIME);
	if (READS_CGROUP)
		thread->cgroup = get_cgroup_id(get_cgroup(task));
}

INLINE void handle_new_task(void *ctx)
{
	u64 task = MEMBER(u64, ctx, 0);
	struct percpu_state *state = get_percpu_state();

	if (!state || !is_task_in_target(state, task))
		return;
	struct thread thread = { .state = STATE_RUNNABLE, .stack = NEW_THREAD_STACK, .start_time = bpf_ktime_get_ns() };

	read_other_task(state, task, &thread);
	insert_thread(state, task, &thread);
}

/* `ctx` is a struct bpf_iter__task. The output for a waiting thread is its record, its kernel stack and its user
 * registers. User space unwinds the user stack, and gives the callchain the id in thread.stack. */
INLINE void handle_existing_task(void *ctx)
{
	void *task = MEMBER(void *, ctx, 8);
	struct percpu_state *state = get_percpu_state();

	if (!task)
		return;
	if (!state)
		return;
	/* The iterator can be preempted, so it has no per-CPU scratch memory. */
	struct thread thread = { .start_time = state->control.attach_time };
	u64 words[INITIAL_STACK_WORDS];

	words[0] = (u64)task;
	u64 address = read_kernel_word((u64)words); /* the verifier permits no arithmetic on the pointer itself */

	if (!is_task_in_target(state, address))
		return;
	read_other_task(state, address, &thread);
	thread.stack = mix_hash(address, thread.start_time);
	thread.state = MEMBER(u8, task, TASK_ON_CPU) ? STATE_RUNNING : get_wait_state(MEMBER(u32, task, TASK_STATE));
	if (MEMBER(u32, task, TASK_EXIT_STATE) || map_update_elem(THREADS, &address, &thread, UPDATE_IF_ABSENT))
		return;
#if READS_STACK
	void *file = MEMBER(void *, MEMBER(void *, ctx, 0), 0);

	if (thread.state == STATE_RUNNING)
		return;
	get_task_stack(task, words, sizeof(words), 0);
	long error = write_to_iterator(file, &thread, sizeof(thread)) | write_to_iterator(file, words, sizeof(words));

	bpf_probe_read_kernel(words, REGISTER_BYTES, (void *)bpf_task_pt_regs(task));
	/* If the output does not fit, the kernel calls the program again for this task. */
	if (error | write_to_iterator(file, words, REGISTER_BYTES))
		map_delete_elem(THREADS, &address);
#endif
}
