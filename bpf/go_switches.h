/* Finds the goroutine stack that Go's runtime left for a system stack. binary/cfi.py documents the rules. */
#pragma once
#include "callchain.h"

/* Offsets in runtime.g. They are equal in Go 1.18 to 1.26. */
#define G_STACK_HIGH 8
#define G_M 48
#define G_SAVED_SP 56
#define G_SAVED_IP 64
#define REGISTER_G 1 /* r14, in struct pt_regs */

/* Returns 0 if `address` is unreadable. */
INLINE u64 read_user_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

/* Returns rsp before asmcgocall. It stores a depth, because a callback can move the goroutine's stack. */
INLINE u64 get_sp_before_cgo(u64 slot)
{
	u64 depth = read_user_word(slot), goroutine = read_user_word(slot + 8);

	return goroutine ? read_user_word(goroutine + G_STACK_HIGH) - depth : depth;
}

/* Returns the runtime.m of `goroutine`, or 0 if that is not a runtime.g. */
INLINE u64 get_goroutine_thread(u64 goroutine)
{
	u64 thread = read_user_word(goroutine + G_M);

	return read_user_word(read_user_word(thread) + G_M) == thread ? thread : 0; /* m.g0.m */
}

/* Go code keeps the current runtime.g in r14. Under C code and the vDSO, it is usually the last word of the TLS. */
INLINE u64 get_go_thread(struct walk *walk)
{
	return get_goroutine_thread(walk->registers[REGISTER_G]) ?:
		       get_goroutine_thread(read_user_word(read_kernel_word(bpf_get_current_task() + TASK_FS_BASE) - 8));
}
