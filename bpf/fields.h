/* Reads the members of struct perf_sample_data that struct bpf_perf_event_data does not expose. */
#pragma once
#include "context.h"
#include "hazards.h"

/* POWER's sampled address is in SIAR. Before Linux 6.3, perf_sample_data has it only after the program has run,
 * but it is also the first entry of the callchain. An interrupt in user mode has no kernel callchain. */
INLINE void read_siar(void *ctx, struct sample *s)
{
#if READS_SIAR_FROM_CALLCHAIN
	u64 siar;

	if (bpf_get_stack(ctx, &siar, sizeof(siar), 0) > 0 ||
	    bpf_get_stack(ctx, &siar, sizeof(siar), BPF_F_USER_STACK) > 0)
		s->ip = siar;
#endif
}

INLINE void read_fields(void *ctx, struct sample *s)
{
	s->period = MEMBER(u64, ctx, CONTEXT_PERIOD);
	s->ip = MEMBER(u64, ctx, REGS_IP);
	s->registers = ctx;
	read_siar(ctx, s);
	s->hazard = read_hazard(ctx);
#if DATA_BYTES
	/* The context is really a struct bpf_perf_event_data_kern. One copy costs less than several. */
	u64 data[DATA_BYTES / 8];

	bpf_probe_read_kernel(data, sizeof(data), (void *)read_kernel_word((u64)ctx + CONTEXT_DATA));
	/* The struct is on the kernel stack: a member whose bit is not in sample_flags is uninitialized. */
#define READ_FIELD(field, offset, flags, mask) \
	if (data[DATA_SAMPLE_FLAGS / 8] & (flags)) \
		s->field = data[(offset) / 8] & (mask);
	DATA_FIELDS(READ_FIELD)
	s->data_src = normalize_ibs_near_cache(fix_atom_store_op(s->data_src));
	if (s->addr == ~0ULL) /* POWER's value for a sample without a data address */
		s->addr = 0;
#endif
}
