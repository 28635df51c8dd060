/* Follows each thread of the target through the scheduler, and aggregates a wait when the thread runs again.
 * engines/bpf/wait_sampler.py is the user-space side.
 *
 * sched_switch and the timer of --wall run with interrupts disabled, so they never nest on a CPU's table. A thread's
 * record is written under the lock of its run queue, or by its own timer. */
#pragma once
#include "cgroup.h"
#include "entries.h"
#include "python.h"
#include "target.h"
#include "task.h"
#include "time_buckets.h"

#define THREADS MAP(WAITS_MAP_INDEX) /* struct thread, by the address of the task_struct */
#define TASK_UNINTERRUPTIBLE 2
#define TASK_DEAD 0x80
#define TASK_NOLOAD 0x400
#define UPDATE_IF_ABSENT 1 /* BPF_NOEXIST */

static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) =
	(void *)BPF_FUNC_map_update_elem;
static long (*const map_delete_elem)(void *map, const void *key) = (void *)BPF_FUNC_map_delete_elem;

/* engines/bpf/wait_program.py mirrors it. */
struct thread {
	u64 pid, tid, cpu, cgroup, comm, comm_tail, image, stack, python; /* as of the start of the wait */
	u64 state, start_time;
	u64 wakeup_time; /* 0 until a blocked thread is woken */
	u64 unsampled_ns; /* CPU time between the last sample and start_time */
	u64 epoch; /* in which the wait began; last, so that a reader sees it change if any other member has */
};

#define COPY_TASK_FIELDS(to, from) ({ \
	(to)->pid = (from)->pid; \
	(to)->tid = (from)->tid; \
	(to)->cpu = (from)->cpu; \
	(to)->cgroup = (from)->cgroup; \
	(to)->comm = (from)->comm; \
	(to)->comm_tail = (from)->comm_tail; \
	(to)->image = (from)->image; \
	(to)->stack = (from)->stack; \
	(to)->python = (from)->python; \
})

INLINE struct percpu_state *get_percpu_state(void)
{
	u32 cpu = bpf_get_smp_processor_id();

	return map_lookup_elem(PERCPU_STATES, &cpu);
}

INLINE u64 get_wait_state(u64 task_state)
{
	if (!task_state)
		return STATE_RUNNABLE;
	/* With TASK_NOLOAD it is an idle kernel thread. */
	return (task_state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE ? STATE_UNINTERRUPTIBLE :
											     STATE_SLEEPING;
}

INLINE bool has_marker(struct percpu_state *state, u64 task)
{
#if FILTERS_TASKS
	return find_marker(task, state->control.marker_id) == MARKER_ENABLED;
#else
	return true;
#endif
}

/* Returns NULL if the map is full. */
INLINE struct thread *insert_thread(struct percpu_state *state, u64 task, struct thread *thread)
{
	map_update_elem(THREADS, &task, thread, UPDATE_IF_ABSENT);
	thread = map_lookup_elem(THREADS, &task);
	if (!thread)
		__sync_fetch_and_add(&state->control.table_full, 1);
	return thread;
}

/* Returns the record of the current task, or NULL if it is outside the target. A thread keeps its record when the
 * kernel removes its marker, at exit or at a setuid exec. */
INLINE struct thread *get_current_thread(u64 task)
{
	void *current = bpf_get_current_task_btf();
	struct thread *thread = map_lookup_elem(THREADS, &task);

	if (!is_in_target_cgroup() || !IS_TARGET_CPU(bpf_get_smp_processor_id())) {
		if (thread)
			map_delete_elem(THREADS, &task);
		return NULL;
	}
	if (thread)
		return thread;
	if (FILTERS_TASKS ? !MEMBER(void *, current, TASK_SOFTWARE_CONTEXT) : !MEMBER(u32, current, TASK_PID))
		return NULL;
	struct percpu_state *state = get_percpu_state();

	if (!state || !has_marker(state, task))
		return NULL;
	struct thread running = { .state = STATE_RUNNING, .start_time = bpf_ktime_get_ns() };

	return insert_thread(state, task, &running);
}

INLINE void aggregate_time(struct percpu_state *state, struct sample *s, u64 duration_ns)
{
	s->period = s->wait = duration_ns;
	/* User space filters the waits that have a wait_start, which are also too long to drop at random. */
	if (!s->wait_start && !filter_and_admit_sample(state, s))
		return;
	s->predicate_bits = PREDICATE_BITS;
	s->tag = WEIGHT_COUNT ? get_bucket_index(duration_ns) : 0;
	state->control.table_full += !aggregate_entry(state, s, duration_ns, false);
}

/* Returns the CPU time since the thread's last sample, and restarts the count. */
INLINE u64 take_cpu_time(struct thread *thread, u64 now)
{
	u64 cpu_time = thread->unsampled_ns + (thread->state == STATE_RUNNING ? now - thread->start_time : 0);

	thread->unsampled_ns = 0;
	thread->start_time = now;
	return cpu_time;
}

/* The wait may end on another CPU or in another epoch, so its frames go to user space now, in a slot without samples. */
INLINE void emit_stack(struct percpu_state *state, struct sample *s)
{
#if READS_STACK
	if (state->emitted_stacks[s->stack % STACK_CACHE_SIZE] == mix_hash(s->stack, s->epoch))
		return;
	if (has_capacity(state, 1))
		allocate_slot(state, s, 0);
	else
		s->stack = 0;
#endif
}

INLINE void begin_wait(void *ctx, struct percpu_state *state, struct thread *thread, u64 python, u64 epoch, u64 now)
{
	struct sample sample = { .cpu = bpf_get_smp_processor_id(), .python = python, .epoch = epoch };
	u64 is_preempted = MEMBER(u64, ctx, 0), task_state = MEMBER(u64, ctx, 24);

	/* Before Linux 6.15, prev_state is stale if a pending signal kept the task runnable. */
	if (is_preempted || !MEMBER(u32, bpf_get_current_task_btf(), TASK_STATE))
		task_state = 0;
	ACCESS_ONCE(thread->epoch) = epoch;
	thread->unsampled_ns = take_cpu_time(thread, now);
	thread->state = get_wait_state(task_state);
	thread->wakeup_time = 0;
	read_task(&sample, state->control.pid_namespace);
	read_stack(ctx, state, &sample);
	emit_stack(state, &sample);
	COPY_TASK_FIELDS(thread, &sample);
}

/* Aggregating with an empty callchain stores no frames. */
INLINE void prepare_stackless_sample(struct percpu_state *state, struct sample *s)
{
	ACCESS_ONCE(state->depth) = 0;
	hash_sample(s);
}

INLINE void end_thread(struct percpu_state *state, struct thread *thread, u64 task, u64 epoch, u64 now)
{
#if MEASURES_WALL_TIME
	struct sample sample = { .cpu = bpf_get_smp_processor_id(), .epoch = epoch, .state = STATE_RUNNING };

	read_task(&sample, state->control.pid_namespace);
	read_elapsed(&state->control, &sample);
	if (IN_PID_NAMESPACE && thread->pid) { /* a task that has been reaped has no struct pid */
		sample.pid = thread->pid;
		sample.tid = thread->tid;
	}
	prepare_stackless_sample(state, &sample);
	aggregate_time(state, &sample, take_cpu_time(thread, now));
#endif
	map_delete_elem(THREADS, &task);
}

INLINE void end_wait(struct percpu_state *state, struct thread *thread, u64 task, u64 epoch, u64 now)
{
	struct sample sample = { .epoch = epoch, .state = thread->state };
	u64 start = thread->start_time, wakeup = thread->wakeup_time;
	u64 span_mask = thread->epoch ^ epoch;

#if READS_ELAPSED
	sample.elapsed = get_time_bucket(&state->control, now);
	span_mask |= sample.elapsed ^ get_time_bucket(&state->control, start);
#endif
	/* A wait gets slots of its own if it spans a drain, as user space may have counted a part of it, or if it spans
	 * time buckets, over which user space divides it. */
	span_mask = -is_nonzero(span_mask);
	thread->state = STATE_RUNNING;
	thread->start_time = now;
	if (sample.state == STATE_RUNNING)
		return;
	COPY_TASK_FIELDS(&sample, thread);
	sample.wait_task = task & span_mask;
	prepare_stackless_sample(state, &sample);
	if (wakeup) {
		wakeup = wakeup < now ? wakeup : now;
		sample.wait_start = start & span_mask;
		aggregate_time(state, &sample, wakeup > start ? wakeup - start : 0);
		sample.state = STATE_RUNNABLE;
		start = wakeup;
	}
	sample.wait_start = start & span_mask;
	aggregate_time(state, &sample, now > start ? now - start : 0);
}

/* The arguments of sched_switch are preempt, prev, next and prev_state. */
INLINE void handle_switch(void *ctx)
{
	u64 previous_task = MEMBER(u64, ctx, 8), next_task = MEMBER(u64, ctx, 16);
	struct thread *previous = get_current_thread(previous_task), *next = map_lookup_elem(THREADS, &next_task);

	barrier_var(previous);
	if (!previous) {
		barrier_var(next); /* or clang combines the two pointers, which the verifier rejects */
		if (!next)
			return;
	}
	struct percpu_state *state = get_percpu_state();

	if (!state)
		return;
	u64 python = previous ? read_python_key(ctx) : 0;
	u64 epoch = begin_invocation(&state->control), now = bpf_ktime_get_ns();

	if (previous && MEMBER(u64, ctx, 24) & TASK_DEAD)
		end_thread(state, previous, previous_task, epoch, now);
	else if (previous)
		begin_wait(ctx, state, previous, python, epoch, now);
	if (next)
		end_wait(state, next, next_task, epoch, now);
	notify_at_watermark(state);
	end_invocation(&state->control);
}

INLINE void handle_wakeup(void *ctx)
{
	u64 task = MEMBER(u64, ctx, 0);
	struct thread *thread = map_lookup_elem(THREADS, &task);

	if (thread && (thread->state == STATE_SLEEPING || thread->state == STATE_UNINTERRUPTIBLE))
		thread->wakeup_time = bpf_ktime_get_ns();
}

/* A sample's period is the thread's measured CPU time since its previous sample, so a thread's total is exact. */
INLINE void handle_timer(void *ctx)
{
	struct thread *thread = get_current_thread(bpf_get_current_task());
	struct percpu_state *state = get_percpu_state();

	barrier_var(thread);
	if (!thread)
		return;
	if (!state)
		return;
	struct sample sample = { .cpu = bpf_get_smp_processor_id(), .state = STATE_RUNNING };

	sample.python = read_python_key(ctx);
	sample.epoch = begin_invocation(&state->control);
	sample.ip = MEMBER(u64, ctx, REGS_IP);
	read_task(&sample, state->control.pid_namespace);
	read_elapsed(&state->control, &sample);
	read_stack(ctx, state, &sample);
	hash_sample(&sample);
	COPY_TASK_FIELDS(thread, &sample);
	aggregate_time(state, &sample, take_cpu_time(thread, bpf_ktime_get_ns()));
	thread->state = STATE_RUNNING;
	notify_at_watermark(state);
	end_invocation(&state->control);
}
