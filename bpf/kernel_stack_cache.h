/* Caches kernel stacks at context switches, where the ORC unwinder would be most of the program's cost.
 *
 * An entry has a callchain and the words of the kernel stack that held its return addresses, by offset from the
 * tracepoint's arguments. If those words are unchanged, unwinding would give the same callchain. Stale copies of a
 * return address cannot be distinguished from the live one, so all are checked at first, and one is dropped when it has changed
 * although the callchain has not. That also drops the outermost word, which RANDOMIZE_KSTACK_OFFSET moves. */
#pragma once
#include "callchain.h"

#if CACHES_KERNEL_STACKS

#define KERNEL_STACK_CACHES MAP(WAITS_MAP_INDEX + 1)
#define CACHED_STACK_BITS 7
#define MAX_CACHED_FRAMES 32
#define MAX_CHECKED_WORDS 64
#define MAX_STACK_WORDS 512
#define FILTER_BYTES 512
/* The program's and bpf_trace_run's return addresses are below the arguments, and the outermost one moves. */
#define UNCHECKED_FRAMES 3

struct cached_stack {
	u64 key, depth, word_count, span_bytes;
	u64 frames[MAX_CACHED_FRAMES];
	u64 words[MAX_CHECKED_WORDS];
	u16 indices[MAX_CHECKED_WORDS];
};

struct kernel_stack_cache {
	u64 stack_start, stack_end; /* a pointer becomes a number for the verifier by passing through memory */
	u64 loop_limit;
	u64 stack[MAX_STACK_WORDS];
	u8 filter[FILTER_BYTES]; /* a Bloom filter of the callchain's addresses */
	struct cached_stack entries[1 << CACHED_STACK_BITS];
};

_Static_assert(sizeof(struct kernel_stack_cache) <= KERNEL_STACK_CACHE_BYTES, "wait_program.py allocates too few bytes");

INLINE bool copy_kernel_stack(struct kernel_stack_cache *cache, u64 bytes)
{
	barrier_var(bytes);
	return bytes <= sizeof(cache->stack) &&
	       !bpf_probe_read_kernel(cache->stack, bytes, (void *)ACCESS_ONCE(cache->stack_start));
}

INLINE bool are_words_unchanged(struct kernel_stack_cache *cache, struct cached_stack *entry)
{
	u64 difference = 0;

#pragma clang loop unroll(disable)
	for (u64 index = 0; index < MAX_CHECKED_WORDS; index++) {
		difference |= cache->stack[entry->indices[index] % MAX_STACK_WORDS] ^ entry->words[index];
		if (index + 1 >= ACCESS_ONCE(entry->word_count))
			break;
	}
	return !difference;
}

/* Appends word `index` of the stack to the checked words if `is_checked` is 1. */
INLINE void append_word(struct kernel_stack_cache *cache, struct cached_stack *entry, u64 index, u64 is_checked)
{
	u64 count = ACCESS_ONCE(entry->word_count);

	entry->words[count % MAX_CHECKED_WORDS] = cache->stack[index % MAX_STACK_WORDS];
	entry->indices[count % MAX_CHECKED_WORDS] = index;
	ACCESS_ONCE(entry->word_count) = count + is_checked;
}

INLINE void drop_changed_words(struct kernel_stack_cache *cache, struct cached_stack *entry)
{
	ACCESS_ONCE(cache->loop_limit) = entry->word_count;
	ACCESS_ONCE(entry->word_count) = 0;
#pragma clang loop unroll(disable)
	for (u64 position = 0; position < MAX_CHECKED_WORDS; position++) {
		u64 index = entry->indices[position] % MAX_STACK_WORDS;

		append_word(cache, entry, index, 1 - is_nonzero(cache->stack[index] ^ entry->words[position]));
		if (position + 1 >= ACCESS_ONCE(cache->loop_limit))
			break;
	}
}

INLINE u8 *get_filter_byte(struct kernel_stack_cache *cache, u64 address)
{
	return &cache->filter[(address ^ address >> 9) % FILTER_BYTES];
}

INLINE void find_return_addresses(struct kernel_stack_cache *cache, struct cached_stack *entry, u64 bytes)
{
	ACCESS_ONCE(cache->loop_limit) = bytes / sizeof(u64);
	ACCESS_ONCE(entry->word_count) = 0;
#pragma unroll
	for (u64 index = 0; index < FILTER_BYTES / sizeof(u64); index++)
		ACCESS_ONCE(((u64 *)cache->filter)[index]) = 0;
#pragma clang loop unroll(disable)
	for (u64 index = 0; index < MAX_CACHED_FRAMES; index++) {
		*get_filter_byte(cache, entry->frames[index]) = 1;
		if (index + 1 >= ACCESS_ONCE(entry->depth))
			break;
	}
#pragma clang loop unroll(disable)
	for (u64 index = 0; index < MAX_STACK_WORDS; index++) {
		u64 word = cache->stack[index];

		/* Kernel code is in the top 4 GiB. */
		append_word(cache, entry, index, *get_filter_byte(cache, word) & ((word >> 32) + 1) >> 32);
		if (index + 1 >= ACCESS_ONCE(cache->loop_limit))
			break;
	}
}

/* Copies the callchain into `entry`, and returns whether that changed it. */
INLINE bool replace_frames(struct percpu_state *state, struct cached_stack *entry)
{
	u64 difference = entry->depth ^ state->depth;

	entry->depth = state->depth;
#pragma clang loop unroll(disable)
	for (u64 index = 0; index < MAX_CACHED_FRAMES; index++) {
		difference |= entry->frames[index] ^ state->callchain[index];
		entry->frames[index] = state->callchain[index];
		if (index + 1 >= ACCESS_ONCE(entry->depth))
			break;
	}
	return difference;
}

INLINE void update_cached_stack(struct percpu_state *state, struct kernel_stack_cache *cache,
				struct cached_stack *entry, u64 key)
{
	u64 bytes = ACCESS_ONCE(cache->stack_end) - ACCESS_ONCE(cache->stack_start), previous_key = entry->key;

	entry->key = 0;
	if (state->depth - 1 >= MAX_CACHED_FRAMES || !copy_kernel_stack(cache, bytes))
		return;
	if (replace_frames(state, entry) || previous_key != key)
		find_return_addresses(cache, entry, bytes);
	else
		drop_changed_words(cache, entry);
	u64 count = ACCESS_ONCE(entry->word_count);

	if (!count || count >= MAX_CHECKED_WORDS || count + UNCHECKED_FRAMES < entry->depth)
		return;
	entry->span_bytes = (entry->indices[(count - 1) % MAX_CHECKED_WORDS] + 1) * sizeof(u64);
	entry->key = key;
}

/* The callchain must be empty. `ctx` is that of sched_switch. */
INLINE void push_kernel_stack(void *ctx, struct percpu_state *state)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct kernel_stack_cache *cache = map_lookup_elem(KERNEL_STACK_CACHES, &cpu);
	void *registers = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());

	if (!cache)
		return;
	/* The key only selects an entry. The stack pointer's page offset tells callers apart, but not threads. */
	u64 key = mix_hash(mix_hash(MEMBER(u64, ctx, 0) + 2 * MEMBER(u64, ctx, 24), MEMBER(u64, registers, REGS_IP)),
			   MEMBER(u64, registers, REGS_SP) % PAGE_BYTES + 1) | 1;
	struct cached_stack *entry = &cache->entries[key >> (64 - CACHED_STACK_BITS)];

	ACCESS_ONCE(cache->stack_start) = (u64)ctx;
	if (entry->key == key && copy_kernel_stack(cache, entry->span_bytes) && are_words_unchanged(cache, entry)) {
#pragma unroll
		for (u64 index = 0; index < MAX_CACHED_FRAMES; index++)
			ACCESS_ONCE(state->callchain[index]) = entry->frames[index];
		ACCESS_ONCE(state->depth) = entry->depth;
		return;
	}
	push_stack_from_kernel(ctx, state, 0);
	ACCESS_ONCE(cache->stack_end) = (u64)registers;
	update_cached_stack(state, cache, entry, key);
}

#else

INLINE void push_kernel_stack(void *ctx, struct percpu_state *state)
{
	push_stack_from_kernel(ctx, state, 0);
}

#endif
