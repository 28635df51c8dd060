/* Interface between the workload and the PMU register model. */
#pragma once
#include <linux/types.h>

#define MODEL_REQUEST_MAGIC 0x504d554d4f44454cULL
#define MODEL_MAX_BRANCHES 32

enum model_operation { OPERATION_OTHER, OPERATION_LOAD, OPERATION_STORE, OPERATION_ADVANCE };

/* The values are the BR_TYPE encoding of architectural LBR. */
enum model_branch_type {
	BRANCH_CONDITIONAL,
	BRANCH_INDIRECT_JUMP,
	BRANCH_RELATIVE_JUMP,
	BRANCH_INDIRECT_CALL,
	BRANCH_RELATIVE_CALL,
	BRANCH_RETURN,
	BRANCH_FAR,
};

struct model_branch {
	__u64 from, to, type, mispredicted, cycles, wrong_path;
};

/* One retired operation, in hardware encodings. The drivers derive every perf field from these. */
struct model_sample {
	__u64 kind; /* enum model_operation */
	/* Upper bound of each matching counter's increment. For OPERATION_ADVANCE, a cycle count. */
	__u64 increment;
	__u64 ip, address, physical_address;
	__u64 pebs_source, cache_latency, instruction_latency, retire_latency;
	__u64 ibs_op_data, ibs_op_data2, ibs_op_data3, ibs_fetch_status;
	__u64 branch_count;
	struct model_branch branches[MODEL_MAX_BRANCHES]; /* oldest first */
};

#ifdef __KERNEL__
u64 model_read_msr(u32 msr);
void model_write_msr(u32 msr, u64 value);
u64 model_read_pmc(u32 index);
void model_read_cpuid(u32 leaf, u32 subleaf, u32 *eax, u32 *ebx, u32 *ecx, u32 *edx);
u8 model_get_core_type(void);
#endif
