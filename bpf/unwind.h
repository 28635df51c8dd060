/* Unwinds an x86-64 user stack by each file's .eh_frame rules. abi/callchain.py describes the result. bpf_loop calls
 * unwind_step until it returns LOOP_BREAK. Each step does one operation, such as fetching a rule: the verifier
 * follows every path through a callback, and sequential operations would multiply the paths. */
#pragma once
#include "callchain.h"
#include "go_switches.h"
#include "mappings.h"
#include "rules.h"
#if COPIES_STACKS
#include "stack_fingerprint.h"
#else
#define MAX_SCAN_STEPS 0
#endif

#define LOOP_CONTINUE 0
#define LOOP_BREAK 1
#define MAX_UNWIND_STEPS (5 * MAX_UNWOUND_FRAMES + MAX_SCAN_STEPS)
#define FP_FRAMES_PER_STEP 16
/* Offsets in the ucontext_t that follows a signal handler's return address. */
#define SIGNAL_BP 120
#define SIGNAL_BX 128
#define SIGNAL_SP 160
#define SIGNAL_IP 168

#define SP(walk) ((walk)->registers[REGISTER_SP])
#define BP(walk) ((walk)->registers[REGISTER_BP])
#define BX_ADDRESS(walk) ((walk)->bx_addresses[1])

static long (*const call_bpf_loop)(u32 count, void *callback, void *argument, u64 flags) = (void *)181; /* bpf_loop */

INLINE void push_word(struct percpu_state *state, u64 word)
{
	push_frame(state, word);
	state->walk.hash = mix_hash(state->walk.hash, word);
}

INLINE int stop_unwinding(struct walk *walk, u64 status)
{
	walk->status = status;
	return LOOP_BREAK;
}

/* Starts up to 64 bytes below `address`, to include the frame's saved registers. */
INLINE bool move_window(struct percpu_state *state, u64 address)
{
	return fill_window(state, address % PAGE_BYTES < 64 ? address - address % PAGE_BYTES : address - 64);
}

/* Registers other than sp and bp are valid only in the first frame. */
INLINE bool is_first_frame(struct percpu_state *state)
{
	return ACCESS_ONCE(state->depth) == state->walk.first_frame_index;
}

/* Unwinds up to FP_FRAMES_PER_STEP frame-pointer frames, because a bpf_loop step costs several times more than one. */
INLINE int unwind_fp_frames(struct percpu_state *state)
{
	struct walk *walk = &state->walk;
	u64 ip = walk->ip, bp = BP(walk), count;
	u64 *callers = &state->callchain[get_callchain_depth(state)];

#pragma clang loop unroll(disable)
	for (count = 0; count < FP_FRAMES_PER_STEP; count++) {
		u64 tag = compute_rule_tag(&walk->mapping, ip - 1), offset = bp - state->window_start;
		struct rule_cache_entry *cached = get_rule_cache_entry(state, tag);
		/* Each term is negative if its bounds check passes. */
		u64 checks = (ip - 1 - walk->mapping.end) & (walk->mapping.start - ip) & ~offset &
			      (offset + 8 - state->window_limit) & ~(bp - SP(walk));

		barrier_var(checks);
		checks = (~checks >> 63) | (cached->fp_tag ^ tag);
		barrier_var(checks);
		if (checks)
			break;
		callers[count] = ip;
		walk->hash = mix_hash(walk->hash, ip);
		walk->bx_addresses[cached->saves_bx % 2] = bp + 16 - cached->bx_cfa_offset;
		SP(walk) = bp + 16;
		u64 *saved = (u64 *)&state->window[offset % STACK_WINDOW];

		bp = saved[0];
		ip = saved[1];
	}
	walk->ip = ip;
	BP(walk) = bp;
	ACCESS_ONCE(state->depth) += count;
	if (count || (bp >= SP(walk) && bp % 8 == 0 && fill_window(state, bp)))
		return LOOP_CONTINUE;
	push_word(state, ip);
	return stop_unwinding(walk, UNWIND_NO_RULE);
}

INLINE int unwind_sp_frame(struct percpu_state *state, struct rule_cache_entry *cached)
{
	struct walk *walk = &state->walk;
	u64 frame = SP(walk) + cached->rule.offset, offset = frame - 8 - state->window_start;

	if (offset >= state->window_limit) {
		if (frame % 8 == 0 && move_window(state, frame - 8))
			return LOOP_CONTINUE;
		push_word(state, walk->ip);
		return stop_unwinding(walk, UNWIND_UNREADABLE);
	}
	push_word(state, walk->ip);
	walk->ip = *(u64 *)&state->window[offset % STACK_WINDOW];
	SP(walk) = frame;
	walk->bx_addresses[cached->saves_bx % 2] = frame - cached->bx_cfa_offset;
	if (cached->rule.bp) {
		u64 below = 8 * cached->rule.bp;

		offset += 8 - below;
		BP(walk) = (s64)offset < 0 ? read_user_word(frame - below) : *(u64 *)&state->window[offset % STACK_WINDOW];
	}
	return LOOP_CONTINUE;
}

INLINE int unwind_signal_frame(struct percpu_state *state)
{
	struct walk *walk = &state->walk;
	u64 context = SP(walk);

	push_word(state, walk->ip + 1); /* not a return address: the preceding byte has no symbol */
	BP(walk) = read_user_word(context + SIGNAL_BP);
	SP(walk) = read_user_word(context + SIGNAL_SP);
	BX_ADDRESS(walk) = context + SIGNAL_BX;
	walk->ip = read_user_word(context + SIGNAL_IP) + 1;
	return LOOP_CONTINUE;
}

/* Returns false if the stack cannot be copied. User space stores a block with the key `file ^ FILE_KEY` if it has no
 * table to load for `file`. */
INLINE bool start_deferral(struct percpu_state *state, u64 file)
{
#if COPIES_STACKS
	u64 block_key[2] = { file ^ FILE_KEY };

	if (has_copy_capacity(state) && !map_lookup_elem(UNWIND_TABLES, block_key)) {
		start_stack_scan(&state->walk.scan);
		return true;
	}
#endif
	return false;
}

/* Copies the current frame's registers and the rest of the stack, from which user space continues. */
INLINE void defer_unwinding(struct percpu_state *state, struct sample *s)
{
#if COPIES_STACKS
	struct walk *walk = &state->walk;
	struct stack_copy *copy = get_next_copy(state);

	bpf_probe_read_kernel(copy->registers, sizeof(walk->registers), walk->registers);
	copy->file_key = walk->mapping.key;
	copy->unwound_count = ACCESS_ONCE(state->depth) - walk->first_frame_index;
	copy->registers[REGS_IP / 8] = walk->ip - is_zero(copy->unwound_count);
	if (BX_ADDRESS(walk))
		copy->registers[REGISTER_BX] = BX_ADDRESS(walk) % 8 ? 0 : read_user_word(BX_ADDRESS(walk));
	u64 id = copy->id = compute_copy_id(&walk->scan, copy, s), *emitted = state->emitted_copies[id % COPY_CACHE_SETS];

	walk->hash = mix_hash(walk->hash, id);
	push_copy_reference(state, id);
	if (emitted[0] != id && emitted[1] != id) {
		emitted[1] = emitted[0];
		emitted[0] = id;
		commit_stack_copy(state, copy, SP(walk), walk->scan.stack_end);
	}
#endif
}

/* The unwind table of this file is not in the BPF map yet, so leave the rest of the stack to user space. If it cannot
 * be copied, step by frame pointer and push the file's key. User space then checks the step against .eh_frame, and
 * truncates the callchain here if the frame has no frame pointer. */
INLINE int unwind_without_table(struct percpu_state *state, struct rule_cache_entry *cached)
{
	struct walk *walk = &state->walk;
	u64 bp = BP(walk), file = walk->mapping.key, saved[2];
	u64 *requested = &state->requested_tables[(u32)file % REQUESTED_TABLE_SLOTS];

	cached->tag = 0;
	state->needs_unwind_table |= *requested ^ file;
	*requested = file;
	if (start_deferral(state, file))
		return LOOP_CONTINUE;
	push_word(state, walk->ip);
	push_word(state, file);
	if (bp < SP(walk) || bp % 8 || bpf_probe_read_user(saved, sizeof(saved), (void *)bp))
		return stop_unwinding(walk, UNWIND_NO_RULE);
	SP(walk) = bp + 16;
	BP(walk) = saved[0];
	BX_ADDRESS(walk) = 1;
	walk->ip = saved[1];
	return LOOP_CONTINUE;
}

/* Returns the address at which a register was saved, or 1 if its value is lost. */
INLINE u64 get_saved_register_address(u64 slot, u64 frame, u64 bp)
{
	return slot == SLOT_LOST ? 1 : (slot & SLOT_FROM_BP ? bp : frame) - slot % SLOT_FROM_BP * sizeof(u64);
}

INLINE int unwind_generic_frame(struct percpu_state *state, union rule *rule)
{
	struct walk *walk = &state->walk;
	u64 frame = walk->registers[rule->base], bp = BP(walk), ip = walk->ip;
	bool needs_first_frame = rule->kind == RULE_IN_REGISTER || rule->kind == RULE_INDEXED ||
				 (rule->base != REGISTER_SP && rule->base != REGISTER_BP);

	if (rule->base == REGISTER_BX && BX_ADDRESS(walk))
		frame = BX_ADDRESS(walk) % 8 ? 0 : read_user_word(BX_ADDRESS(walk));
	else if (needs_first_frame && !is_first_frame(state))
		frame = 0;
	push_word(state, ip);
	if (frame < MIN_USER_ADDRESS)
		return stop_unwinding(walk, UNWIND_NO_RULE);
	if (rule->kind == RULE_INDEXED)
		frame += (rule->offset >> 8) + (walk->registers[(rule->offset >> 2) & (MAX_REGISTERS - 1)] << (rule->offset & 3));
	else
		frame += rule->offset;
	if (rule->kind == RULE_INDIRECT || rule->kind == RULE_INDEXED)
		frame = read_user_word(frame) + rule->extra;
	walk->ip = rule->kind == RULE_IN_REGISTER ? walk->registers[rule->extra % MAX_REGISTERS] : read_user_word(frame - 8);
	SP(walk) = frame;
	if (rule->bx)
		BX_ADDRESS(walk) = get_saved_register_address(rule->bx, frame, bp);
	if (rule->bp)
		BP(walk) = read_user_word(get_saved_register_address(rule->bp, frame, bp));
	return LOOP_CONTINUE;
}

INLINE int unwind_go_switch(struct percpu_state *state, union rule *rule)
{
	struct walk *walk = &state->walk;
	u64 frame, ip_address, bp_address;

	push_word(state, walk->ip);
	if (rule->base == GO_CGO || rule->base == GO_FRAME_POINTER) {
		frame = rule->base == GO_CGO ? get_sp_before_cgo(SP(walk) + rule->extra) : BP(walk);
		frame += rule->bp ? 16 : 8;
		ip_address = frame - 8;
		bp_address = rule->bp ? frame - 16 : 0;
	} else {
		u64 thread = get_go_thread(walk), goroutine = read_user_word(thread + rule->offset);

		if (!thread)
			return stop_unwinding(walk, UNWIND_NO_RULE);
		if (!goroutine || (rule->base == GO_MCALL && goroutine != read_user_word(SP(walk))))
			return stop_unwinding(walk, rule->base == GO_SYSTEMSTACK ? UNWIND_NO_RULE : UNWIND_COMPLETE);
		frame = read_user_word(goroutine + G_SAVED_SP);
		ip_address = goroutine + G_SAVED_IP;
		bp_address = goroutine + G_SAVED_SP + 8 * rule->extra;
		if (rule->base == GO_SYSTEMSTACK) { /* it saves a placeholder as the ip */
			ip_address = frame;
			frame += 8;
		}
	}
	walk->ip = read_user_word(ip_address);
	if (bp_address)
		BP(walk) = read_user_word(bp_address);
	SP(walk) = frame;
	BX_ADDRESS(walk) = 1;
	return LOOP_CONTINUE;
}

INLINE int unwind_step(void)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct percpu_state *state = map_lookup_elem(PERCPU_STATES, &cpu);

	if (!state)
		return LOOP_BREAK;
	struct walk *walk = &state->walk;
	u64 address = walk->ip - 1; /* a call may be its function's last instruction */

#if COPIES_STACKS
	if (walk->scan.stage)
		return advance_stack_scan(state, SP(walk)) ? stop_unwinding(walk, UNWIND_TABLE_NOT_LOADED) : LOOP_CONTINUE;
#endif
	if (!contains_address(&walk->mapping, address) && !lookup_cached_mapping(state, address)) {
		if (read_mapping(state, get_mapping_cache_entry(state, address), walk->image, address))
			return LOOP_CONTINUE;
		if (!is_first_frame(state))
			return restore_return_address(walk, SP(walk) - 8) ? LOOP_CONTINUE :
									    stop_unwinding(walk, UNWIND_NO_RULE);
		push_word(state, walk->ip);
		return stop_unwinding(walk, UNWIND_UNREADABLE); /* the sampled ip is in no executable mapping */
	}
	u64 tag = compute_rule_tag(&walk->mapping, address);
	struct rule_cache_entry *cached = get_rule_cache_entry(state, tag);

	if (ACCESS_ONCE(state->depth) >= walk->first_frame_index + MAX_UNWOUND_FRAMES)
		return stop_unwinding(walk, UNWIND_TOO_DEEP);
	if (cached->tag != tag) {
		cache_rule(cached, &walk->mapping, address);
		return LOOP_CONTINUE;
	}
	switch (cached->method) {
	case METHOD_FP:
		return unwind_fp_frames(state);
	case METHOD_SP:
		return unwind_sp_frame(state, cached);
	case METHOD_NO_TABLE:
		return unwind_without_table(state, cached);
	}
	if (cached->rule.kind == RULE_SIGNAL)
		return unwind_signal_frame(state);
	if (cached->rule.kind == RULE_GO_SWITCH)
		return unwind_go_switch(state, &cached->rule);
	if (cached->rule.kind != RULE_NONE && cached->rule.kind != RULE_OUTERMOST)
		return unwind_generic_frame(state, &cached->rule);
	push_word(state, walk->ip + cached->rule.offset);
	return stop_unwinding(walk, cached->rule.kind == RULE_NONE ? UNWIND_NO_RULE : UNWIND_COMPLETE);
}

/* Sets walk->ip to 0 if there is nothing to unwind. Returns true if the reason is that the task is 32-bit. */
INLINE bool read_registers(void *ctx, struct percpu_state *state)
{
	void *task = bpf_get_current_task_btf();
	struct walk *walk = &state->walk;
	/* A precise sample's registers do not match the current contents of the stack. */
	bool is_current = !USES_KERNEL_CALLCHAIN && MEMBER(u64, ctx, REGS_CS) & 3;
	u64 registers = is_current ? read_kernel_word((u64)ctx) : bpf_task_pt_regs(task);

	bpf_probe_read_kernel(walk->registers, REGS_SP + sizeof(u64), (void *)registers);
	walk->ip = 0;
	void *mm = MEMBER(void *, task, TASK_MM);

	if (!mm || !MEMBER(u64, mm, MM_END_CODE) || !walk->registers[REGS_IP / 8])
		return false; /* a kernel thread, or an exec that has dropped the old program */
	if ((u16)walk->registers[REGS_CS / 8] != X86_64_USER_CS)
		return true;
	walk->ip = walk->registers[REGS_IP / 8] + 1; /* treated as a return address until the walk ends */
	return false;
}

/* Returns the hash of the whole chain. */
INLINE u64 unwind_user_stack(struct percpu_state *state, struct sample *s)
{
	struct walk *walk = &state->walk;
	u64 image = mix_hash(s->image, s->pid);

	if (walk->image != image)
		walk->mapping.end = 0;
	walk->image = image;
	walk->hash = s->stack;
	walk->first_frame_index = ACCESS_ONCE(state->depth);
	walk->status = UNWIND_TOO_DEEP;
	BX_ADDRESS(walk) = RETURN_INSTANCE(walk) = walk->scan.stage = 0;
	move_window(state, SP(walk));
	call_bpf_loop(MAX_UNWIND_STEPS, CALLBACK, 0, 0);
	state->callchain[walk->first_frame_index % CALLCHAIN_WORDS]--;
	if (ACCESS_ONCE(walk->status) == UNWIND_TABLE_NOT_LOADED)
		defer_unwinding(state, s);
	else
		push_word(state, walk->status);
	return walk->hash;
}
