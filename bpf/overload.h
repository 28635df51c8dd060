/* Random subsampling while the table is nearly full.
 * If only samples that need a new slot were dropped, the keys that already have one would be overrepresented. */
#pragma once
#include "percpu_state.h"

/* The last eighth of a ring is divided into OVERLOAD_LEVELS equal ranges. Each halves the probability of
 * keeping a sample, so the ring takes thousands of times its capacity before it is full. */
#define OVERLOAD_LEVELS 16
#define OVERLOAD_THRESHOLD(capacity) ((capacity) - (capacity) / 8)
#define OVERLOAD_RANGE(capacity) ((capacity) / 8 / OVERLOAD_LEVELS)

/* Returns 0 below the threshold, and 1 in the first range above it. */
INLINE u64 get_overload_level(u64 used, u64 capacity)
{
	return used < OVERLOAD_THRESHOLD(capacity) ? 0 : (used - OVERLOAD_THRESHOLD(capacity)) / OVERLOAD_RANGE(capacity) + 1;
}

/* Keeps the sample with probability 2^-level, whatever its key, and multiplies its period by 2^level.
 * Every sum of periods is then an unbiased estimate. A dropped sample is counted in table_full. */
INLINE bool admit_sample(struct percpu_state *state, struct sample *s)
{
	struct control *control = &state->control;
	u64 level = get_overload_level(control->head - ACCESS_ONCE(control->tail), SLOTS);

#if READS_STACK
	u64 frames_level = get_overload_level(control->frames_head - ACCESS_ONCE(control->frames_tail), FRAMES);

	level = frames_level > level ? frames_level : level;
#endif
	if (__builtin_expect(level, 0)) {
		if (level >= OVERLOAD_LEVELS || bpf_get_prandom_u32() & ((1ULL << level) - 1)) {
			control->table_full++;
			return false;
		}
		s->period <<= level;
	}
	return true;
}
