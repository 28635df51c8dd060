/* The key `time`. Must match aggregation/sample_aggregator.py. */
#pragma once
#include "percpu_state.h"

INLINE u64 get_time_bucket(struct control *control, u64 time)
{
	u64 elapsed = time > control->time_origin ? time - control->time_origin : 0;

	return elapsed - elapsed % control->time_quantum;
}

INLINE void read_elapsed(struct control *control, struct sample *s)
{
#if READS_ELAPSED
	s->elapsed = get_time_bucket(control, bpf_ktime_get_ns());
#endif
#if READS_TIMESTAMP
	s->timestamp = bpf_ktime_get_ns();
#endif
}
