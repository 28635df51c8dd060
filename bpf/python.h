/* Hands a sample of a CPython process to the program in python_frames.h, which tail-calls back with the key field
 * `python`. That program is loaded only when an interpreter is seen, so other runs never wait for its verification. */
#pragma once
#include "context.h"

#if READS_PYTHON

#define PYTHON_HANDOFFS MAP(PYTHON_MAP_INDEX)
#define PYTHON_PROGRAMS MAP(PYTHON_MAP_INDEX + 1)
#define PYTHON_READER_PROGRAM 0
#define PYTHON_CALLER_PROGRAM 1

static long (*const call_python_program)(void *ctx, void *map, u32 index) = (void *)BPF_FUNC_tail_call;

struct python_handoff { /* one for each CPU; engines/bpf/python_reader.py mirrors it */
	/* Written by user space. */
	u64 generation; /* 0 until the reader is loaded; incremented to have all records emitted again */
	u64 code_sizes[PYTHON_FILTER_BITS / 64]; /* a Bloom filter of the executables that host an interpreter */

	/* Written by the reader. */
	u64 is_returning, key;
	u64 padding;
};

INLINE struct python_handoff *get_python_handoff(void)
{
	u32 cpu = bpf_get_smp_processor_id();

	return map_lookup_elem(PYTHON_HANDOFFS, &cpu);
}

/* Returns whether the reader made this invocation, in which case the sample has already been selected. */
INLINE bool is_python_return(void)
{
	if (!FILTERS_TASKS && !TARGET_CGROUP_ID)
		return false; /* selecting it again costs nothing */
	struct python_handoff *handoff = get_python_handoff();

	return handoff && ACCESS_ONCE(handoff->is_returning);
}

/* For a Python process, this restarts the calling program, so it must precede all side effects. */
INLINE u64 read_python_key(void *ctx)
{
	struct python_handoff *handoff = get_python_handoff();

	if (!handoff || !handoff->generation)
		return 0;
	if (ACCESS_ONCE(handoff->is_returning)) {
		ACCESS_ONCE(handoff->is_returning) = 0;
		return handoff->key;
	}
	void *mm = MEMBER(void *, bpf_get_current_task_btf(), TASK_MM);

	if (!mm)
		return 0;
	u64 code_size = MEMBER(u64, mm, PYTHON_MM_END_CODE) - MEMBER(u64, mm, PYTHON_MM_START_CODE);
	u64 bit = mix_hash(0, code_size) % PYTHON_FILTER_BITS;

	if (handoff->code_sizes[bit / 64] >> bit % 64 & 1)
		call_python_program(ctx, PYTHON_PROGRAMS, PYTHON_READER_PROGRAM);
	return 0;
}

#include "python_frames.h"

#else

INLINE bool is_python_return(void) { return false; }
INLINE u64 read_python_key(void *ctx) { return 0; }

#endif
