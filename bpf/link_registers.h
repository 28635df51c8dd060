/* arm64's link registers, appended to a callchain as abi/callchain.py describes. */
#pragma once
#include "callchain.h"

INLINE void push_link_registers(void *ctx, struct percpu_state *state)
{
#ifdef REGS_LINK_REGISTER
	bool is_in_kernel = MEMBER(s64, ctx, REGS_IP) < 0;
	u64 link = MEMBER(u64, ctx, REGS_LINK_REGISTER);

	push_frame(state, LINK_REGISTERS_MARKER);
	push_frame(state, link);
	if (is_in_kernel)
		link = read_kernel_word(bpf_task_pt_regs(bpf_get_current_task_btf()) + REGS_LINK_REGISTER);
	push_frame(state, link);
#endif
}
