/* Passes the sample to the program of another view that shares the event; see agent/ibs_sharing.py. */
#pragma once
#include "context.h"

#define NEXT_PROGRAM MAP(NEXT_PROGRAM_MAP_INDEX)

static long (*const tail_call)(void *ctx, void *map, u32 index) = (void *)BPF_FUNC_tail_call;

/* Returns only if there is no next program. */
INLINE void run_next_program(void *ctx)
{
#if IS_SHAREABLE
	tail_call(ctx, NEXT_PROGRAM, 0);
#endif
}
