/* Reads the registers from which abi/hazard_sources.py extracts the sample field `hazard`. */
#pragma once
#include "context.h"

#ifdef HAZARD

/* POWER's interrupt handler keeps SIER in pt_regs.dar, word 41 of the public context. */
#define REGS_SIER (41 * 8)

struct hazard_registers {
	u64 sier, data_src;
	u32 padding;
	/* The remaining members are the start of an IBS payload. */
	u32 raw_caps;
	u64 raw_control, raw_address, raw_data, raw_data2, raw_data3;
};

INLINE u64 read_hazard(void *ctx)
{
	struct hazard_registers registers = {}, *s = &registers;

#if HAZARD_IN_REGS_INTR
	s->sier = MEMBER(u64, ctx, REGS_SIER);
#else
	u64 data = read_kernel_word((u64)ctx + CONTEXT_DATA);

	if (!(read_kernel_word(data + DATA_SAMPLE_FLAGS) & HAZARD_SAMPLE_FLAG))
		return 0;
#if HAZARD_IN_RAW
	u64 raw = read_kernel_word(data + DATA_RAW);
	u32 size;

	bpf_probe_read_kernel(&size, sizeof(size), (void *)(raw + RAW_SIZE)); /* 0 if raw is NULL */
	if (size < HAZARD_RAW_BYTES)
		return 0;
	bpf_probe_read_kernel(&s->raw_caps, HAZARD_RAW_BYTES, (void *)read_kernel_word(raw + RAW_DATA));
#else
	s->data_src = fix_atom_store_op(read_kernel_word(data + DATA_DATA_SRC));
#endif
#endif
	return HAZARD;
}

#else
#define read_hazard(ctx) 0
#endif
