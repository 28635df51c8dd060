/* Collects the callchain, in the layout of PERF_SAMPLE_CALLCHAIN. */
#pragma once
#include "percpu_state.h"

#if READS_STACK

#include "callchain.h"
#include "kernel_stack_cache.h"
#include "link_registers.h"
#include "return_probes.h"
#include "stack_copies.h"
#if UNWINDS
#include "unwind.h"
#endif

#if WALKS_USER_STACK
INLINE void walk_frame_pointers(struct percpu_state *state, u64 frame)
{
	u64 *callers = &state->callchain[get_callchain_depth(state)];
	u64 frame_count;

	ACCESS_ONCE(state->window_limit) = 0;
#pragma clang loop unroll(disable)
	for (frame_count = 0; frame_count < MAX_FRAMES - 1 && frame % 8 == 0; frame_count++) {
		u64 offset = frame - ACCESS_ONCE(state->window_start);

		if (offset >= ACCESS_ONCE(state->window_limit)) {
			offset = 0;
			if (!fill_window(state, frame))
				break;
		}
		u64 *saved = (u64 *)&state->window[offset & (STACK_WINDOW - 8)];

		frame = saved[0];
		callers[frame_count] = saved[1];
	}
	ACCESS_ONCE(state->depth) += frame_count;
}
#endif

INLINE void push_user_stack(void *ctx, struct percpu_state *state)
{
#if WALKS_USER_STACK
	void *task = bpf_get_current_task_btf();
	u64 ip = 0, segment = 0, frame = 0;

	if (!USES_KERNEL_CALLCHAIN) { /* a tracepoint's context has no registers */
		ip = MEMBER(u64, ctx, REGS_IP);
		segment = MEMBER(u64, ctx, REGS_CS) & 0xffff;
		frame = MEMBER(u64, ctx, REGS_BP);
	}

	if (!(segment & 3)) {
		u64 saved[REGS_SP / 8 + 1];

		bpf_probe_read_kernel(saved, sizeof(saved), (void *)bpf_task_pt_regs(task));
		ip = saved[REGS_IP / 8];
		segment = saved[REGS_CS / 8] & 0xffff;
		frame = saved[REGS_BP / 8];
		if (!MEMBER(void *, task, TASK_MM) || !ip)
			return; /* a kernel thread */
	}
	if (segment == X86_64_USER_CS && !has_pending_returns(task)) { /* else the kernel restores the addresses */
		push_frame(state, ip);
		walk_frame_pointers(state, frame); /* it may be below rsp, on a goroutine's stack */
		return;
	}
#endif
	push_stack_from_kernel(ctx, state, BPF_F_USER_STACK);
}

/* Hashes four frames per iteration: the two multiplication chains run in parallel, and the verifier checks fewer
 * iterations. */
INLINE u64 hash_callchain(struct percpu_state *state)
{
	u64 depth = get_callchain_depth(state), even = 0, odd = 0;

	state->callchain[depth] = state->callchain[depth + 1] = state->callchain[depth + 2] = 0;
#pragma clang loop unroll(disable)
	for (u64 index = 0; index < 2 * MAX_FRAMES + 3; index += 4) {
		u64 *frames = &state->callchain[index];

		even = mix_hash(mix_hash(even, frames[0]), frames[2]);
		odd = mix_hash(mix_hash(odd, frames[1]), frames[3]);
		/* Reload the depth, or clang merges the two bounds, which the verifier of Linux 6.1 cannot follow. */
		if (index + 4 >= ACCESS_ONCE(state->depth))
			break;
	}
	return mix_hash(mix_hash(0, even), odd);
}

INLINE void read_stack(void *ctx, struct percpu_state *state, struct sample *s)
{
	ACCESS_ONCE(state->depth) = 0;
	if ((USES_KERNEL_CALLCHAIN && !ON_TRACEPOINT) || (s64)s->ip < 0)
		push_kernel_stack(ctx, state);
	push_frame(state, PERF_CONTEXT_USER);
#if UNWINDS
	if (read_registers(ctx, state))
		push_stack_from_kernel(ctx, state, BPF_F_USER_STACK);
	s->stack = hash_callchain(state);
	if (ACCESS_ONCE(state->walk.ip))
		s->stack = unwind_user_stack(state, s);
#else
	push_user_stack(ctx, state);
	copy_user_stack(state);
	push_link_registers(ctx, state);
	s->stack = hash_callchain(state);
#endif
}

INLINE bool has_stack_capacity(struct percpu_state *state, u64 count)
{
	return state->control.frames_head + count * get_callchain_depth(state) -
	       ACCESS_ONCE(state->control.frames_tail) <= FRAMES;
}

INLINE void store_stack(struct percpu_state *state, struct slot *slot, struct sample *s)
{
	u64 *emitted = &state->emitted_stacks[s->stack % STACK_CACHE_SIZE];

	if (*emitted == mix_hash(s->stack, s->epoch))
		return;
	*emitted = mix_hash(s->stack, s->epoch);

	u64 depth = get_callchain_depth(state), index = state->control.frames_head % FRAMES;
	u64 before_wrap = depth < FRAMES - index ? depth : FRAMES - index;
	u64 after_wrap = depth - before_wrap;

	barrier_var(before_wrap);
	barrier_var(after_wrap);
	before_wrap &= CALLCHAIN_WORDS - 1;
	after_wrap &= CALLCHAIN_WORDS - 1;
	bpf_probe_read_kernel(&state->frames[index], before_wrap * sizeof(u64), state->callchain);
	bpf_probe_read_kernel(state->frames, after_wrap * sizeof(u64), &state->callchain[before_wrap]);
	slot->depth = depth;
	state->control.frames_head += depth;
}

INLINE bool frames_need_draining(struct percpu_state *state)
{
	return state->needs_unwind_table || copies_need_draining(state) ||
	       state->control.frames_head - ACCESS_ONCE(state->control.frames_tail) >= FRAMES / 4;
}

#else

INLINE void read_stack(void *ctx, struct percpu_state *state, struct sample *s) {}
INLINE bool has_stack_capacity(struct percpu_state *state, u64 count) { return true; }
INLINE void store_stack(struct percpu_state *state, struct slot *slot, struct sample *s) {}
INLINE bool frames_need_draining(struct percpu_state *state) { return false; }

#endif
