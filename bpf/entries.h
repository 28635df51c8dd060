/* Aggregates a sample's entries, as model/aggregate.py defines them. Either all are recorded, or the sample is lost. */
#pragma once
#include "overload.h"
#include "table.h"

/* Returns false if the filter rejects the sample, or overload drops it. Either is counted. */
INLINE bool filter_and_admit_sample(struct percpu_state *state, struct sample *s)
{
	if (!PASSES_FILTER) {
		state->control.filtered++;
		return false;
	}
	return admit_sample(state, s);
}

/* Must match util/histogram.py. Branchless, so that the verifier checks one path. */
INLINE u64 get_bucket_index(u64 value)
{
	u64 dropped_bits = 0;

#pragma unroll
	for (int step = 16; step; step /= 2) {
		u64 negated_high_bits = -(value >> dropped_bits >> (step + SUB_BUCKET_BITS));

		barrier_var(negated_high_bits);
		dropped_bits += (negated_high_bits >> 63) * step;
	}
	return (dropped_bits << SUB_BUCKET_BITS) + (value >> dropped_bits);
}

#if USES_BRANCH_STACK

#ifndef READ_BRANCHES /* defined by the benchmark, which has no PMU */
#define READ_BRANCHES(ctx, to) bpf_read_branch_records(ctx, to, sizeof(to), 0)
#endif

/* Sets the start of the basic block that ends at branch `index`. Must match abi/basic_blocks.py. Branchless, so that
 * the verifier checks one path. */
INLINE void read_block(struct percpu_state *state, struct sample *s, u64 index)
{
#if READS_BLOCKS
	struct branch *older_branch = &state->branches[(index + 1) % MAX_BRANCHES];
	/* Each value is negative if its condition holds. */
	u64 has_older_branch = index + 1 - ACCESS_ONCE(state->branch_count);
	u64 is_short_block = (s->branch_from - older_branch->to) / MAX_BLOCK_BYTES - 1;
	u64 is_retired = -((older_branch->flags & WRONG_PATH_MASK) ^ WRONG_PATH_VALUE);

	barrier_var(has_older_branch);
	barrier_var(is_short_block);
	barrier_var(is_retired);
	u64 valid_mask = (s64)(has_older_branch & is_short_block & is_retired) >> 63;

	barrier_var(valid_mask);
	s->branch_start = older_branch->to & valid_mask;
	s->branch_origin = older_branch->from & valid_mask;
#endif
}

INLINE void aggregate_entries(void *ctx, struct percpu_state *state, struct sample *s)
{
	long bytes = READ_BRANCHES(ctx, state->branches);
	u64 count = bytes > 0 ? bytes / sizeof(struct branch) : 0;
	u64 is_older_entry = 0;

	if (!admit_sample(state, s))
		return;
	read_stack(ctx, state, s);
	hash_sample(s);
	if (!has_capacity(state, count)) {
		state->control.table_full++;
		return;
	}
	ACCESS_ONCE(state->branch_count) = count;
	/* Unrolled because the verifier of Linux 6.1 loses bounds between iterations and rejects the loop. */
#pragma unroll
	for (u64 index = 0; index < MAX_BRANCHES; index++) {
		if (index >= ACCESS_ONCE(state->branch_count))
			break;
		s->branch_from = state->branches[index].from;
		s->branch_to = state->branches[index].to;
		s->branch_flags = state->branches[index].flags;
		if (!(s->branch_from | s->branch_to) || IS_WRONG_PATH)
			continue; /* an empty slot, or a branch that never retired */
		read_block(state, s, index);
		u64 cycles = BRANCH_CYCLES, negated = -cycles;

		barrier_var(negated);
		s->tag = is_older_entry << TAG_PART_SHIFT | negated >> 63;
		s->predicate_bits = PREDICATE_BITS;
		if (PASSES_FILTER)
			aggregate_entry(state, s, cycles, true);
		else
			state->control.filtered += !is_older_entry;
		is_older_entry = 1;
	}
	state->control.without_branches += !is_older_entry;
}

#else

INLINE void aggregate_entries(void *ctx, struct percpu_state *state, struct sample *s)
{
	if (!filter_and_admit_sample(state, s))
		return;
	s->predicate_bits = PREDICATE_BITS;
	read_stack(ctx, state, s);
	hash_sample(s);
	if (WEIGHT_COUNT > 1 && !has_capacity(state, WEIGHT_COUNT)) {
		state->control.table_full++;
		return;
	}
#if WEIGHT_COUNT
#define AGGREGATE_WEIGHT(part, value) \
	s->tag = (part) << TAG_PART_SHIFT | get_bucket_index(value); \
	state->control.table_full += !aggregate_entry(state, s, value, WEIGHT_COUNT > 1);
	WEIGHTS(AGGREGATE_WEIGHT)
#else
	state->control.table_full += !aggregate_entry(state, s, 0, false);
#endif
}

#endif
