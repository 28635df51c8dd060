/* Shared by both stack walkers: the callchain buffer, and a cached window of user stack memory. */
#pragma once
#include "percpu_state.h"

#define PERF_CONTEXT_USER ((u64)-512)
#define PAGE_BYTES 4096
#define MIN_USER_ADDRESS 0x10000
#define MAX_USER_ADDRESS (1ULL << 56)
#define X86_64_USER_CS 0x33

/* The depth is kept in map memory, whose value the verifier does not track. Otherwise it would verify the rest of
 * the program once for every depth. */
INLINE u64 get_callchain_depth(struct percpu_state *state)
{
	return ACCESS_ONCE(state->depth) & (CALLCHAIN_WORDS - 1);
}

INLINE void push_frame(struct percpu_state *state, u64 address)
{
	u64 depth = get_callchain_depth(state);

	state->callchain[depth] = address;
	ACCESS_ONCE(state->depth) = depth + 1;
}

INLINE void push_stack_from_kernel(void *ctx, struct percpu_state *state, u64 flags)
{
	u64 depth = get_callchain_depth(state);
	long bytes = bpf_get_stack(ctx, &state->callchain[depth], (MAX_FRAMES + 1) * sizeof(u64), flags);

	ACCESS_ONCE(state->depth) = depth + (bytes > 0 ? bytes / sizeof(u64) : 0);
}

/* Copies user memory from `start` into state->window. The fixed cost of a read dominates, so each fetches many
 * frames. A failed read costs most: reject implausible addresses, and stop at the page boundary, as the next page
 * may be unmapped. */
INLINE bool fill_window(struct percpu_state *state, u64 start)
{
	u64 bytes = PAGE_BYTES - start % PAGE_BYTES;

	ACCESS_ONCE(state->window_limit) = 0;
	if (start - MIN_USER_ADDRESS >= MAX_USER_ADDRESS)
		return false;
	bytes = bytes > STACK_WINDOW ? STACK_WINDOW : bytes < 16 ? 16 : bytes;
	barrier_var(bytes);
	if (bpf_probe_read_user(state->window, ((bytes - 1) & (STACK_WINDOW - 1)) + 1, (void *)start))
		return false;
	ACCESS_ONCE(state->window_start) = start;
	ACCESS_ONCE(state->window_limit) = bytes - 8 + UNWINDS; /* a frame pointer step reads two words, a CFI step one */
	return true;
}
