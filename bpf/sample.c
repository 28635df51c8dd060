/* The program that runs on every sample. */
#include "cgroup.h"
#include "fields.h"
#include "next_program.h"
#include "python.h"
#include "sample.h"
#include "target.h"

/* bcc's rewriter modifies this file but not headers, so pointer dereferences belong in headers. */
int on_sample(void *ctx)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct percpu_state *state = map_lookup_elem(PERCPU_STATES, &cpu);
	struct sample sample = { .cpu = cpu };

	if (!state || !(is_python_return() || (select_target_sample(ctx, state) && is_in_target_cgroup())))
		return 0;
	sample.python = read_python_key(ctx);
	sample.epoch = begin_invocation(&state->control);
	read_fields(ctx, &sample);
	aggregate_sample(ctx, state, &sample);
	end_invocation(&state->control);
	run_next_program(ctx);
	return 0; /* the kernel writes no record */
}
