/* Baseline for branch aggregation: the keys and sums of sample.c, stored in a per-CPU BPF hash map. */
#include "percpu_state.h"
#include "fields.h"
#include "task.h"

#define HASH MAP(2)
#define STORE_WORD(index, field, mask, factor) key[index] = s->field & (mask);

static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)BPF_FUNC_map_update_elem;

INLINE void aggregate_in_hash_map(void *ctx, struct percpu_state *state, struct sample *s)
{
	READ_BRANCHES(ctx, state->branches);
	for (int index = 0; index < 32; index++) {
		u64 key[KEY_FIELD_COUNT], zeros[4] = {}, *sums;

		s->branch_from = state->branches[index].from;
		s->branch_to = state->branches[index].to;
		s->branch_flags = state->branches[index].flags;
		s->tag = !!index << TAG_PART_SHIFT | !!BRANCH_CYCLES;
		KEY(STORE_WORD)
		if (!(sums = map_lookup_elem(HASH, key))) {
			map_update_elem(HASH, key, zeros, BPF_NOEXIST);
			if (!(sums = map_lookup_elem(HASH, key)))
				continue;
		}
		sums[0]++;
		sums[1] += s->period;
		sums[2] += BRANCH_CYCLES;
		sums[3] += BRANCH_CYCLES * s->period;
	}
}

int on_sample(void *ctx)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct percpu_state *state = map_lookup_elem(PERCPU_STATES, &cpu);
	struct sample sample = {};

	if (!state)
		return 0;
	state->control.begin_count++;
	read_fields(ctx, &sample);
	read_task(&sample, state->control.pid_namespace);
	aggregate_in_hash_map(ctx, state, &sample);
	return 0;
}
