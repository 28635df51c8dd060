/* The steps that sample.c and tracepoint.c share. */
#pragma once
#include "entries.h"
#include "jit_time.h"
#include "task.h"
#include "time_buckets.h"

/* Adds the task's fields and the time to the event's fields in `s`, and aggregates it. */
INLINE void aggregate_sample(void *ctx, struct percpu_state *state, struct sample *s)
{
	read_task(s, state->control.pid_namespace);
	add_jit_time(&state->control, s);
	read_elapsed(&state->control, s);
	state->control.period_seen += s->period;
	aggregate_entries(ctx, state, s);
	notify_at_watermark(state);
}
