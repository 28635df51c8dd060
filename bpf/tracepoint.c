/* The program that runs on every hit of a tracepoint or probe, in any task. */
#include "python.h"
#include "sample.h"
#include "tracepoint.h"

int on_sample(void *ctx)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct percpu_state *state = map_lookup_elem(PERCPU_STATES, &cpu);
	struct sample sample = { .cpu = cpu, .period = TRACEPOINT_PERIOD };

	if (!state || !(resumes_hit(state) || (select_hit(state) && lock_state(state))))
		return KEEP_RECORD;
	sample.python = read_python_key(ctx);
	sample.epoch = begin_invocation(&state->control);
	sample.ip = read_hit_address(ctx);
	aggregate_sample(ctx, state, &sample);
	end_invocation(&state->control);
	unlock_state(state);
	return KEEP_RECORD;
}
