/* Copies the user registers and stack to a per-CPU ring, for the user-space unwinder. engines/bpf/stack_copies.py
 * reads it. */
#pragma once
#include "callchain.h"

#if COPIES_STACKS
#define RED_ZONE_BYTES 512 /* at least what each ABI lets a function use below the stack pointer */
#define MAX_GOROUTINE_STACK_BYTES (1 << 30)

struct stack_copy {
	u64 page_count, id;
	u64 file_key; /* of the missing unwind table, or 0 */
	u64 address; /* of pages[0] */
	u64 unwound_count; /* the frames that precede that of `registers` */
	u64 is_truncated;
	u64 registers[COPY_REGISTER_COUNT]; /* struct pt_regs */
	char pages[MAX_COPY_PAGES][PAGE_BYTES];
};

_Static_assert(sizeof(struct stack_copy) == MAX_COPY_WORDS * sizeof(u64), "stack_copies.py has a different layout");

INLINE u64 count_copied_words(struct percpu_state *state)
{
	return state->control.copies_head - ACCESS_ONCE(state->control.copies_tail);
}

INLINE bool has_copy_capacity(struct percpu_state *state)
{
	return count_copied_words(state) + MAX_COPY_WORDS <= COPY_RING_WORDS;
}

/* A copy never wraps: it continues in the padding after the ring. */
INLINE struct stack_copy *get_next_copy(struct percpu_state *state)
{
	return (struct stack_copy *)&state->copies[state->control.copies_head % COPY_RING_WORDS];
}

INLINE u64 get_copy_start(u64 stack_pointer)
{
	return (stack_pointer - RED_ZONE_BYTES) & -PAGE_BYTES;
}

/* Copies the stack to `copy`, whose other members are set, and commits it. `stack_end` is an upper bound on the last
 * address of the stack. */
INLINE void commit_stack_copy(struct percpu_state *state, struct stack_copy *copy, u64 stack_pointer, u64 stack_end)
{
	u64 address = get_copy_start(stack_pointer), page_count = (stack_end - address) / PAGE_BYTES + 1;

	copy->address = address;
	copy->is_truncated = page_count > MAX_COPY_PAGES;
	copy->page_count = page_count > MAX_COPY_PAGES ? MAX_COPY_PAGES : page_count;
	/* A large frame can have pages that were never touched. Reading one fails, and stores zeros. */
#pragma clang loop unroll(disable)
	for (u64 index = 0; index < MAX_COPY_PAGES; index++) {
		u64 page = ACCESS_ONCE(copy->address) + index * PAGE_BYTES;

		if (bpf_probe_read_user(copy->pages[index], PAGE_BYTES, (void *)page) &&
		    ENDS_COPY_AT_FAULT(page, stack_pointer)) {
			copy->page_count = index;
			copy->is_truncated = false;
		}
		if (index + 1 >= ACCESS_ONCE(copy->page_count))
			break;
	}
	state->control.copies_head += (__builtin_offsetof(struct stack_copy, pages) +
				       ACCESS_ONCE(copy->page_count) * PAGE_BYTES) / sizeof(u64);
}

INLINE void push_copy_reference(struct percpu_state *state, u64 id)
{
	push_frame(state, STACK_COPY_MARKER);
	push_frame(state, id);
}
#endif

#if COPIES_STACKS && !UNWINDS
/* Returns an upper bound on the last address of the stack: the lowest of those that lie above `stack_pointer`. */
INLINE u64 find_stack_end(void *task, u64 *registers, u64 stack_pointer)
{
	u64 size = read_kernel_word(read_kernel_word(bpf_get_current_task() + TASK_MM) + MM_START_STACK) - stack_pointer;
	u64 thread_size = GET_THREAD_POINTER(task, registers) - stack_pointer; /* libc puts it above a thread's stack */
	u64 goroutine_bounds[2]; /* the start of runtime.g, if this is Go code */

	size = thread_size < size ? thread_size : size;
	bpf_probe_read_user(goroutine_bounds, sizeof(goroutine_bounds), (void *)registers[GOROUTINE_REGISTER]);
	if (goroutine_bounds[0] - 1 < stack_pointer && stack_pointer - goroutine_bounds[0] < MAX_GOROUTINE_STACK_BYTES &&
	    goroutine_bounds[1] - stack_pointer < size)
		size = goroutine_bounds[1] - stack_pointer;
	return stack_pointer + size;
}
#endif

/* For the architectures without bpf/unwind.h. The callchain keeps the kernel's user frames, as a fallback. */
INLINE void copy_user_stack(struct percpu_state *state)
{
#if COPIES_STACKS && !UNWINDS
	void *task = bpf_get_current_task_btf();
	struct stack_copy *copy = get_next_copy(state);

	if (!MEMBER(void *, task, TASK_MM))
		return;
	if (!has_copy_capacity(state)) {
		push_frame(state, WITHOUT_COPY_STATUS);
		return;
	}
	bpf_probe_read_kernel(copy->registers, sizeof(copy->registers), (void *)bpf_task_pt_regs(task));
	copy->file_key = copy->unwound_count = 0;
	if (!copy->registers[REGS_IP / 8] || !IS_64_BIT_TASK(copy->registers))
		return;
	copy->id = (u64)bpf_get_smp_processor_id() << 44 | state->control.copies_head << 20 >> 20;
	push_copy_reference(state, copy->id);
	commit_stack_copy(state, copy, copy->registers[COPY_STACK_POINTER],
			  find_stack_end(task, copy->registers, copy->registers[COPY_STACK_POINTER]));
#endif
}

INLINE bool copies_need_draining(struct percpu_state *state)
{
#if COPIES_STACKS
	return count_copied_words(state) >= COPY_RING_WORDS / 4;
#else
	return false;
#endif
}
