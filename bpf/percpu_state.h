/* Per-CPU state, which user space also maps: engines/bpf/percpu_state.py mirrors control, slots and frames. The
 * kernel never nests perf programs on a CPU, so the program needs no lock. */
#pragma once
#include "context.h"

struct control {
	/* Written by user space. */
	u64 epoch; /* incremented to close all existing slots */
	u64 tail, frames_tail, copies_tail;
	u64 pid_namespace;
	u64 time_origin, time_quantum; /* of the key `time` */
	u64 jit_pid_mask; /* bit pid % 64; see jit_time.h */
	u64 is_tracing; /* see tracepoint.h */
	u64 marker_id, attach_time, profiler_pid; /* see target.h */
	u64 root_pids[ROOT_PID_SLOTS]; /* the target's top-level processes, at index pid % ROOT_PID_SLOTS */

	/* Written by the program. */
	u64 begin_count, end_count; /* invocations; equal when none is in progress */
	u64 epoch_start; /* high 32 bits: the last epoch seen; low 32 bits: its first slot */
	u64 head, frames_head, copies_head;
	u64 notified_epoch; /* the epoch of the last wakeup of user space */
	u64 period_seen, filtered, table_full, without_branches;
	u64 exiting_period, detached_period, outside_target, nested_hits;
};

struct slot {
	u64 key[KEY_FIELD_COUNT];
	u64 fingerprint, count, period;
#if HAS_VALUES
	u64 sum, weighted;
#endif
#if WEIGHT_COUNT
	u64 max;
#endif
#if SYMBOLIZES_CODE
	u64 time;
#endif
#if KEEPS_LAST_TIME
	u64 last_time;
#endif
#if READS_STACK
	u64 depth; /* 0 if an earlier slot of this epoch stored the same stack */
#endif
};

struct branch { /* struct perf_branch_entry */
	u64 from, to, flags;
};

#if UNWINDS
#define ANONYMOUS_CODE (1ULL << 63)
#define MAX_REGISTERS 32
#define MAPPING_CACHE_SIZE 128
#define RULE_CACHE_BITS 11
#define REQUESTED_TABLE_SLOTS 128
#define COPY_CACHE_SETS 256

union rule { /* documented in binary/cfi.py */
	struct {
		s32 offset;
		u8 kind : 3, base : 5;
		u8 bp, bx, extra;
	};
	u64 word;
};

struct mapping {
	u64 image, start, end;
	u64 key; /* of the file's unwind table; has ANONYMOUS_CODE if there is no file */
	u64 bias; /* address + bias is the file offset */
};

enum unwind_method { METHOD_GENERIC, METHOD_FP, METHOD_SP, METHOD_NO_TABLE };

struct rule_cache_entry {
	u64 tag;
	u64 fp_tag; /* equals `tag` if the method is METHOD_FP */
	union rule rule;
	u16 method, saves_bx, bx_cfa_offset; /* bx is saved at CFA - bx_cfa_offset */
};

struct stack_scan { /* see stack_fingerprint.h */
	u64 stage, address, hash;
	u64 lowest_address, heap_start, heap_end, stack_end;
};

struct walk {
	u64 image, ip, hash, status;
	u64 first_frame_index; /* of the first user frame in the callchain */
	u64 bx_addresses[2]; /* [1]: where bx was saved, or 0; [0]: a dummy, for branchless stores */
	struct mapping mapping;
	struct stack_scan scan;
	u64 registers[MAX_REGISTERS]; /* struct pt_regs */
};
#endif

#define MAPLE_PIVOTS 15
#define STACK_WINDOW 2048
#define STACK_CACHE_SIZE 4096

struct percpu_state {
	union {
		struct { /* first, so that an instruction's 16-bit offset can address these */
			struct control control;
			u64 depth, branch_count, needs_unwind_table, namespace_level;
			u64 hit_count, lock_count, lock_owner; /* see tracepoint.h */
			u64 window_start, window_limit; /* in registers they would give the verifier more states */
			struct branch branches[MAX_BRANCHES];
			char window[STACK_WINDOW + 16];
#if UNWINDS
			struct walk walk;
			u64 maple_pivots[MAPLE_PIVOTS]; /* a program and its callback share 512 bytes of stack */
#endif
		};
		char control_page[CONTROL_BYTES];
	};
	struct slot slots[SLOTS]; /* a ring buffer, in insertion order */
#if COPIES_STACKS
	u64 copies[COPY_RING_WORDS + MAX_COPY_WORDS]; /* a ring buffer of struct stack_copy */
#endif
#if READS_STACK
	u64 frames[FRAMES + CALLCHAIN_WORDS]; /* a ring buffer of the slots' stacks; padded for the verifier */
	u64 callchain[2 * CALLCHAIN_WORDS];
	u64 emitted_stacks[STACK_CACHE_SIZE];
#endif
#if UNWINDS
	struct mapping mappings[MAPPING_CACHE_SIZE];
	struct rule_cache_entry rules[1 << RULE_CACHE_BITS];
	u64 requested_tables[REQUESTED_TABLE_SLOTS];
	u64 emitted_copies[COPY_CACHE_SETS][2]; /* two ways, so that two alternating stacks cannot evict each other */
#endif
	u32 index[1 << INDEX_BITS][2]; /* two-way set-associative: the last two slots allocated for a hash */
};

_Static_assert(__builtin_offsetof(struct percpu_state, slots) == CONTROL_BYTES, "the control page overflows");
_Static_assert(sizeof(struct slot) == SLOT_BYTES, "percpu_state.py has a different slot layout");
_Static_assert(sizeof(struct percpu_state) <= STATE_BYTES, "percpu_state.py allocates too few bytes");
