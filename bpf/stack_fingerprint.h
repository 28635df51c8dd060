/* Hashes the words of a user stack that can affect its unwinding: addresses of code, and of the stack itself. A loop
 * that is sampled a million times a second then needs one copy for each epoch, however late its unwind table is
 * loaded. These are steps of the bpf_loop callback in unwind.h. */
#pragma once
#include "mappings.h"
#include "stack_copies.h"

#define SCAN_CHUNK_BYTES 512
#define MAX_SCAN_STEPS (SCAN_HASH_WORDS + MAX_COPY_PAGES * PAGE_BYTES / SCAN_CHUNK_BYTES)

enum scan_stage { SCAN_INACTIVE, SCAN_FIND_LOWEST_MAPPING, SCAN_FIND_HEAP, SCAN_FIND_STACK_END, SCAN_HASH_WORDS };

/* Returns 0 for a word that is below all mappings, above user space or in the heap: most counters and data. */
INLINE u64 mask_data_word(u64 word, u64 lowest_address, u64 heap_start, u64 heap_end)
{
	u64 is_mappable = (word - MAX_USER_ADDRESS) & ~(word - lowest_address) & ~word;
	s64 is_relevant = is_mappable & ((word - heap_start) | ~(word - heap_end));

	barrier_var(is_relevant);
	return word & is_relevant >> 63;
}

/* The three stages share one search of the maple tree, which the verifier then checks once. */
INLINE void find_scan_bounds(struct percpu_state *state, u64 stack_pointer)
{
	struct stack_scan *scan = &state->walk.scan;
	u64 mm = read_kernel_word(bpf_get_current_task() + TASK_MM);
	u64 vma = search_maple_tree(state, read_kernel_word(mm + MM_ROOT), scan->address);
	u64 start = read_kernel_word(vma + VMA_START), end = read_kernel_word(vma + VMA_END);
	u64 stage = ACCESS_ONCE(scan->stage)++;

	if (stage == SCAN_FIND_LOWEST_MAPPING) { /* the first pivot ends the gap at address 0 */
		scan->lowest_address = vma ? 0 : state->maple_pivots[0];
		scan->address = read_kernel_word(mm + MM_HEAP_END) - 1;
	} else if (stage == SCAN_FIND_HEAP) {
		bool has_only_data = !(read_kernel_word(vma + VMA_FLAGS) & VM_EXEC) && stack_pointer - start >= end - start;

		scan->heap_start = start;
		scan->heap_end = has_only_data ? end : start;
		scan->address = stack_pointer;
	} else {
		u64 main_stack_end = read_kernel_word(mm + MM_START_STACK); /* excludes the environment */

		scan->stack_end = main_stack_end - stack_pointer < MAX_COPY_PAGES * PAGE_BYTES ? main_stack_end : end - 1;
		scan->address = (stack_pointer - RED_ZONE_BYTES) & -SCAN_CHUNK_BYTES;
	}
}

INLINE void start_stack_scan(struct stack_scan *scan)
{
	scan->stage = SCAN_FIND_LOWEST_MAPPING;
	scan->address = scan->hash = 0;
}

/* Returns true when `scan.hash` covers all that a copy of the stack would contain. */
INLINE bool advance_stack_scan(struct percpu_state *state, u64 stack_pointer)
{
	struct stack_scan *scan = &state->walk.scan;

	if (scan->stage != SCAN_HASH_WORDS) {
		find_scan_bounds(state, stack_pointer);
		return false;
	}
	bpf_probe_read_user(state->window, SCAN_CHUNK_BYTES, (void *)scan->address); /* zeroes on failure */
	u64 *words = (u64 *)state->window, hash = scan->hash;
	u64 lowest_address = scan->lowest_address, heap_start = scan->heap_start, heap_end = scan->heap_end;

#pragma clang loop unroll(disable)
	for (u64 index = 0; index < SCAN_CHUNK_BYTES / sizeof(u64); index++)
		hash = mix_hash(hash + 1, mask_data_word(words[index], lowest_address, heap_start, heap_end));
	scan->hash = hash;
	scan->address += SCAN_CHUNK_BYTES;
	return scan->address > scan->stack_end ||
	       scan->address - get_copy_start(stack_pointer) >= MAX_COPY_PAGES * PAGE_BYTES;
}

/* Returns the id of `copy`, whose header has its registers. Copies with equal ids have equal frames. */
INLINE u64 compute_copy_id(struct stack_scan *scan, struct stack_copy *copy, struct sample *s)
{
	u64 hash = mix_hash(mix_hash(mix_hash(scan->hash, s->epoch), s->pid), copy->file_key + copy->unwound_count);

	hash = mix_hash(mix_hash(hash, copy->registers[REGS_IP / 8]), copy->registers[REGISTER_SP]);
	hash = mix_hash(hash, mask_data_word(copy->registers[REGISTER_BP], scan->lowest_address, scan->heap_start, scan->heap_end));
	hash = mix_hash(hash, mask_data_word(copy->registers[REGISTER_BX], scan->lowest_address, scan->heap_start, scan->heap_end));
	return hash >> 2; /* the high bits distinguish file keys and markers in a callchain */
}
