/* A JIT can replace code without changing its mappings, and a slot is symbolized at the time of its first sample.
 * The slots of a process that writes a jitdump file therefore span at most a millisecond. */
#pragma once
#include "percpu_state.h"

#define JIT_TIME_SHIFT 20

INLINE void add_jit_time(struct control *control, struct sample *s)
{
#if SYMBOLIZES_CODE
	if (control->jit_pid_mask >> (s->pid & 63) & 1)
		s->image += bpf_ktime_get_ns() >> JIT_TIME_SHIFT << JIT_TIME_SHIFT;
#endif
}
