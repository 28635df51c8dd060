/* Finds the file that backs a user code address. It searches the kernel's VMA tree, so fork, exec and dlopen need no
 * update from user space. */
#pragma once
#include "return_probes.h"

#define PAGE_SHIFT 12
#define VM_EXEC 4
#define FROM_CODE_START (1ULL << 40) /* in a file offset: it is relative to the first page of the code */
#define MAPLE_LEAF 1 /* a range node is 2, and an arange node 3 */
#define MAPLE_ARANGE_PIVOTS 9
#define MAX_MAPLE_LEVELS 9

/* Like mtree_lookup_walk in lib/maple_tree.c, but lockless: the caller must validate the returned VMA. */
INLINE u64 search_maple_tree(struct percpu_state *state, u64 entry, u64 address)
{
#pragma clang loop unroll(disable)
	for (int level = 0; level < MAX_MAPLE_LEVELS; level++) {
		u64 node = entry & ~0xffULL, type = entry >> 3 & 0xf;
		u64 *pivots = state->maple_pivots, below = 0, all_below = 1;

		if (bpf_probe_read_kernel(pivots, sizeof(state->maple_pivots), (void *)node + sizeof(u64)))
			return 0;
		/* Branchless, so that the verifier checks one path. */
#pragma unroll
		for (int index = 0; index < MAPLE_PIVOTS; index++) {
			u64 distance = (pivots[index] >> PAGE_SHIFT) - (address >> PAGE_SHIFT);

			barrier_var(distance);
			all_below &= distance >> 63;
			below += all_below;
		}
		/* An arange node has fewer pivots. Its first slot holds a kernel address, which ended the count
		 * above. */
		u64 count = MAPLE_PIVOTS - (type >> 1 & type & 1) * (MAPLE_PIVOTS - MAPLE_ARANGE_PIVOTS);

		entry = read_kernel_word(node + (1 + count + below) * sizeof(u64));
		if (type == MAPLE_LEAF)
			return entry;
	}
	return 0;
}

/* Must match _compute_file_key in engines/bpf/unwind_table_manager.py. */
INLINE u64 compute_file_key(u64 file)
{
	u64 inode = read_kernel_word(file + FILE_INODE);
	u64 number = read_kernel_word(inode + INODE_NUMBER), size = read_kernel_word(inode + INODE_SIZE);
	u64 modified = read_kernel_word(inode + INODE_SECONDS) * 1000000000 +
		       (u32)read_kernel_word(inode + INODE_NANOSECONDS);

	return FILE_KEY | (number << 34 >> 2) | (u32)mix_hash(mix_hash(0, size), modified);
}

INLINE u64 get_file_size(u64 file)
{
	return read_kernel_word(read_kernel_word(file + FILE_INODE) + INODE_SIZE);
}

INLINE u64 get_file_bias(u64 vma)
{
	return (read_kernel_word(vma + VMA_PAGE_OFFSET) << PAGE_SHIFT) - read_kernel_word(vma + VMA_START);
}

/* Programs replace their code with a copy in huge pages. Returns the original file and updates `mapping` if the
 * executable's code lay at `address`, or if an anonymous VMA has the same library on both sides. Else returns `file`.
 * symbols/remapped_code.py does the same for names. */
INLINE u64 find_remapped_file(struct percpu_state *state, struct mapping *mapping, u64 mm, u64 file, u64 address)
{
	u64 code_start = read_kernel_word(mm + MM_START_CODE) >> PAGE_SHIFT << PAGE_SHIFT;
	u64 executable = read_kernel_word(mm + MM_EXECUTABLE);

	if (address - code_start < read_kernel_word(mm + MM_END_CODE) - code_start) {
		if (get_file_size(file) == get_file_size(executable))
			return file;
		mapping->bias = FROM_CODE_START - code_start;
		return executable;
	}
	if (file)
		return file;
	u64 root = read_kernel_word(mm + MM_ROOT), below = search_maple_tree(state, root, mapping->start - 1);

	file = read_kernel_word(below + VMA_FILE);
	if (!file)
		return 0;
	u64 above = search_maple_tree(state, root, mapping->end);

	if (file != read_kernel_word(above + VMA_FILE))
		return 0;
	u64 code = read_kernel_word(above + VMA_FLAGS) & VM_EXEC ? above : below;

	/* If neither has the rest of the code, the copy is of all of it. */
	mapping->bias = read_kernel_word(code + VMA_FLAGS) & VM_EXEC ? get_file_bias(code) :
								       FROM_CODE_START - mapping->start;
	return file;
}

INLINE bool read_mapping(struct percpu_state *state, struct mapping *mapping, u64 image, u64 address)
{
	u64 mm = read_kernel_word(bpf_get_current_task() + TASK_MM);
	u64 vma = search_maple_tree(state, read_kernel_word(mm + MM_ROOT), address);

	if (!vma)
		return false;
	u64 start = read_kernel_word(vma + VMA_START), end = read_kernel_word(vma + VMA_END);

	if (address < start || address >= end || read_kernel_word(vma + VMA_MM) != mm ||
	    !(read_kernel_word(vma + VMA_FLAGS) & VM_EXEC) || start == get_uprobe_page(mm))
		return false;
	*mapping = (struct mapping){ .image = image, .start = start, .end = end, .bias = get_file_bias(vma) };
	u64 file = find_remapped_file(state, mapping, mm, read_kernel_word(vma + VMA_FILE), address);

	if (file) {
		mapping->key = compute_file_key(file);
	} else if (start == read_kernel_word(mm + MM_VDSO)) {
		mapping->key = FILE_KEY;
		mapping->bias = -start;
	} else {
		mapping->key = image | ANONYMOUS_CODE;
	}
	return true;
}

/* Uses a single comparison, to limit the verifier's paths. */
INLINE bool contains_address(struct mapping *mapping, u64 address)
{
	u64 is_inside = (address - mapping->end) & ~(address - mapping->start) & ~address;

	barrier_var(is_inside);
	return is_inside >> 63;
}

INLINE struct mapping *get_mapping_cache_entry(struct percpu_state *state, u64 address)
{
	return &state->mappings[(address >> 16) % MAPPING_CACHE_SIZE];
}

/* Sets walk->mapping from the per-CPU cache. An entry is valid until the process changes any mapping. */
INLINE bool lookup_cached_mapping(struct percpu_state *state, u64 address)
{
	struct mapping *cached = get_mapping_cache_entry(state, address);

	if (cached->image != state->walk.image || !contains_address(cached, address))
		return false;
	state->walk.mapping = *cached;
	return true;
}
