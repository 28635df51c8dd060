/* Looks up and caches the unwind rule for a code address. unwind/tables.py defines the table layout. */
#pragma once
#include "mappings.h"

/* On failure it returns false from the enclosing function, which gives the verifier fewer paths than a flag. */
#define TABLE_WORD(number) ({ \
	u64 index = (number), block_key[2] = { file, index / BLOCK_WORDS }; \
	u32 *block = map_lookup_elem(UNWIND_TABLES, block_key); \
	\
	index %= BLOCK_WORDS; \
	barrier_var(index); \
	if (!block || index >= BLOCK_WORDS) \
		return false; \
	block[index]; \
})

INLINE bool search_table(u64 file, u64 offset, union rule *rule)
{
	u64 page_count = TABLE_WORD(1);

	offset += offset / FROM_CODE_START * (TABLE_WORD(3 + page_count) - FROM_CODE_START);
	u64 page = (offset >> TABLE_PAGE_BITS) - TABLE_WORD(0);

	rule->word = 0;
	if (page >= page_count)
		return true;
	/* The last row of the previous page applies up to the first row of this page. */
	u64 row = TABLE_WORD(2 + page) - 1, count = TABLE_WORD(3 + page) - row;

#pragma unroll
	for (int step = 0; step <= TABLE_PAGE_BITS; step++) {
		if (count <= 1)
			break;
		u64 half = count / 2;
		u64 distance = offset % TABLE_PAGE - TABLE_WORD(row + half) % TABLE_PAGE;

		barrier_var(distance);
		distance = (distance >> 63) - 1;
		barrier_var(distance);
		row += half & distance;
		count -= half;
	}
	u64 rule_index = TABLE_WORD(row) >> TABLE_PAGE_BITS;
	u64 low = TABLE_WORD(rule_index);

	rule->word = (u64)TABLE_WORD(rule_index + 1) << 32 | low;
	return true;
}

/* Recognizes, by the instructions at the return address `ip`, two trampolines that have neither CFI nor a frame
 * pointer. */
INLINE void detect_trampoline(u64 ip, union rule *rule)
{
	u64 code;

	if (bpf_probe_read_user(&code, sizeof(code), (void *)ip))
		return;
	if (code << 24 >> 24 == 0xc308c48348) /* add $8,%rsp; ret: Python's -X perf */
		*rule = (union rule){ .offset = 16, .kind = RULE_REGISTER_OFFSET, .base = REGISTER_SP };
	else if (code == 0x0f0000000fc0c748) /* mov $SYS_rt_sigreturn,%rax; syscall */
		rule->kind = RULE_SIGNAL;
}

INLINE u64 compute_rule_tag(struct mapping *mapping, u64 address)
{
	return mapping->key + (address + mapping->bias) * 0x9e3779b97f4a7c15ULL;
}

INLINE struct rule_cache_entry *get_rule_cache_entry(struct percpu_state *state, u64 tag)
{
	return &state->rules[tag >> (64 - RULE_CACHE_BITS)];
}

/* Returns 1 or 0; `value` must be below 2^63. Branchless, so that the verifier checks one path. */
INLINE u64 is_zero(u64 value)
{
	value--;
	barrier_var(value);
	return value >> 63;
}

INLINE void cache_rule(struct rule_cache_entry *cached, struct mapping *mapping, u64 address)
{
	u64 tag = compute_rule_tag(mapping, address);
	union rule rule = { .word = BY_FRAME_POINTER };

	if (!(mapping->key & ANONYMOUS_CODE) && !search_table(mapping->key, address + mapping->bias, &rule)) {
		*cached = (struct rule_cache_entry){ .tag = tag, .method = METHOD_NO_TABLE };
		return;
	}
	if (!rule.word || rule.word == BY_FRAME_POINTER)
		detect_trampoline(address + 1, &rule);
	u64 is_simple = is_zero(rule.kind ^ RULE_REGISTER_OFFSET) & is_zero((rule.bp + 1 | rule.bx) / SLOT_FROM_BP);
	u64 has_frame_pointer = is_zero(rule.word << 16 >> 16 ^ FP_RULE) & is_simple;

	*cached = (struct rule_cache_entry){
		.tag = tag,
		.fp_tag = tag * has_frame_pointer,
		.rule = rule,
		.method = METHOD_FP * has_frame_pointer + METHOD_SP * (is_simple & is_zero(rule.base ^ REGISTER_SP)),
		.saves_bx = 1 - is_zero(rule.bx),
		.bx_cfa_offset = 8 * rule.bx + is_zero(rule.bx ^ SLOT_LOST), /* odd if bx is unrecoverable */
	};
}
