/* What every other file needs. Names in capitals that are not defined under bpf/ come from
 * engines/bpf/program.py: struct offsets from BTF, table sizes, and the query. */
#pragma once

#define INLINE static inline __attribute__((always_inline))

/* The verifier checks such a load against the kernel's BTF, so it needs no helper call. */
#define MEMBER(type, object, offset) (*(type *)((char *)(object) + (offset)))
#define SHARED(word) (*(volatile u64 *)&(word))

/* Stops the compiler from dropping a bounds check that only the verifier needs. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))

/* The loader swaps this constant for a map, so that compiled code can be kept and loaded again. */
#define MAP(number) ({ \
	void *map; \
	asm("%0 = %1 ll" : "=r"(map) : "i"((u64)MAP_PLACEHOLDER << 32 | (number))); \
	map; \
})
#define AREAS MAP(0)
#define DOORBELL MAP(1)
#define TABLES MAP(2)
#define CALLBACK MAP(CALLBACK_PLACEHOLDER) /* not a map, but on_step */

/* bcc's own name for this helper takes one of its tables. */
static void *(*const lookup)(void *map, const void *key) = (void *)BPF_FUNC_map_lookup_elem;

/* The words of abi/sample_fields.py, and the few that folding adds. The compiler drops those not used. */
struct sample {
	u64 period, ip, addr, data_src, weight, data_page_size, phys_addr, hazard;
	u64 pid, tid, cpu, cgroup, comm, comm_tail, image;
	u64 stack;
	u64 branch_from, branch_to, branch_flags, branch_start, branch_origin;
	u64 epoch, hash, tag, verdicts;
};

INLINE u64 read_kernel_word(u64 address)
{
	u64 word;

	bpf_probe_read_kernel(&word, sizeof(word), (void *)address); /* zeroes on failure */
	return word;
}

/* abi/data_src.py has the same rule, as as_stores. */
INLINE u64 with_true_op(u64 data_src)
{
	return TAKES_ATOM_STORES ? data_src ^ (data_src & 2) * 3 : data_src;
}

/* abi/data_src.py has the same rule, as normalize_ibs_near_cache. */
INLINE u64 normalize_ibs_near_cache(u64 data_src)
{
	if (IS_IBS && (data_src & IBS_NEAR_CACHE_MASK) == IBS_NEAR_CACHE_VALUE)
		return (data_src & ~IBS_NEAR_CACHE_FIELDS_MASK) | IBS_NEAR_CACHE_FIELDS_VALUE;
	return data_src;
}

INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 32;
}
