/* Reads the CPython frames of the current thread. All of it is user memory, so every loop and size has a limit.
 * bpf_loop calls read_python_step, which visits one thread state or one frame. */
#pragma once
#include "python_records.h"

#define PYTHON_MAX_STEPS (PYTHON_MAX_THREADS + 3 * PYTHON_MAX_FRAMES)
#define PYTHON_CONTINUE 0
#define PYTHON_BREAK 1
#define PYTHON_COOKIE 0x7970677562656478ULL /* "xdebugpy" */
/* The bit of PyThreadState._status that marks, among a thread's states in several interpreters, the one that was
 * activated last. It stays set without the GIL, and is cleared before the state is freed. */
#define STATUS_BOUND_GILSTATE 8
#define FIRST_ENTRY_OWNER 3 /* an entry frame has no code, and stands for a call of the interpreter from C */
#define STACK_REFERENCE_TAGS 7ULL
#define THREADS_PER_SKIPPED_SEARCH 64

static long (*const run_python_steps)(u32 count, void *callback, void *argument, u64 flags) = (void *)181; /* bpf_loop */

INLINE bool is_own_thread_state(struct python_walk *walk, u64 thread)
{
	return read_python_word(thread + walk->layout.thread_native_id) == walk->tid &&
	       read_python_word(thread + walk->layout.thread_status) & STATUS_BOUND_GILSTATE;
}

INLINE u64 *get_thread_state_slot(struct python_walk *walk, struct python_caches *caches)
{
	return &caches->thread_states[(walk->process_hash + walk->tid) % PYTHON_THREAD_SLOTS];
}

INLINE int search_thread_states(struct python_walk *walk, struct python_caches *caches)
{
	struct python_interpreter *layout = &walk->layout;
	u64 thread = walk->thread;

	if (++walk->searched_count > PYTHON_MAX_THREADS || !(thread | walk->interpreter)) {
		/* A thread that runs no Python code would otherwise search a long list at every sample. */
		walk->missed_tid = walk->process_hash + walk->tid;
		walk->skipped_searches = walk->searched_count / THREADS_PER_SKIPPED_SEARCH;
		return PYTHON_BREAK;
	}
	if (!thread) {
		walk->thread = read_python_word(walk->interpreter + layout->interpreter_threads);
		walk->interpreter = read_python_word(walk->interpreter + layout->interpreter_next);
		return PYTHON_CONTINUE;
	}
	if (!is_own_thread_state(walk, thread)) {
		walk->thread = read_python_word(thread + layout->thread_next);
		return PYTHON_CONTINUE;
	}
	ACCESS_ONCE(*get_thread_state_slot(walk, caches)) = thread;
	walk->frame = read_python_word(thread + layout->thread_frame);
	return !walk->frame;
}

/* Sets walk->code_key. An address can be reused, so the key includes co_version, which an interpreter increments for
 * each code object, and the process, as a forked child counts on from its parent's value. */
INLINE bool read_code(struct python_walk *walk, u64 address)
{
	struct python_interpreter *layout = &walk->layout;

	if (!copy_python_memory(walk->code_copy, address, layout->code_instructions, PYTHON_COPY_BYTES))
		return false;
	u64 hash = mix_hash(walk->process_hash, address);

	hash = mix_hash(hash, COPIED_MEMBER(u32, walk->code_copy, layout->code_version));
	hash = mix_hash(hash, COPIED_MEMBER(u64, walk->code_copy, layout->code_qualname));
	hash = mix_hash(hash, COPIED_MEMBER(u64, walk->code_copy, layout->code_filename));
	hash = mix_hash(hash, COPIED_MEMBER(u64, walk->code_copy, layout->code_linetable));
	walk->code_key = (hash & PYTHON_CODE_MASK) | PYTHON_FRAME;
	walk->code_address = address;
	return true;
}

/* The specializer pushes a frame of this code below __init__, to check its result. Tracebacks omit it. */
INLINE bool is_init_trampoline(struct python_walk *walk)
{
	struct python_interpreter *layout = &walk->layout;
	u64 differences = COPIED_MEMBER(u32, walk->code_copy, layout->code_first_line) |
			  (COPIED_MEMBER(u64, walk->code_copy, layout->code_qualname) ^
			   COPIED_MEMBER(u64, walk->code_copy, layout->code_filename));

	barrier_var(differences);
	return !differences;
}

/* Returns the index of the frame's current code unit. */
INLINE u64 get_instruction_index(struct python_walk *walk)
{
	struct python_interpreter *layout = &walk->layout;
	u64 instructions = walk->code_address + layout->code_instructions;

	if (layout->code_thread_copies) { /* in a free-threaded build, each thread runs its own copy of the bytecode */
		u64 index = COPIED_MEMBER(u32, walk->frame_copy, layout->frame_copy_index);

		if (index)
			instructions = read_python_word(COPIED_MEMBER(u64, walk->code_copy, layout->code_thread_copies) +
							(1 + index) * sizeof(u64));
	}
	return get_minimum((COPIED_MEMBER(u64, walk->frame_copy, layout->frame_instruction) - instructions) / 2,
			   PYTHON_INDEX_MASK);
}

INLINE int read_python_frame(struct python_walk *walk, struct python_caches *caches)
{
	struct python_interpreter *layout = &walk->layout;

	if (!copy_python_memory(walk->frame_copy, walk->frame, layout->frame_owner + 1, PYTHON_COPY_BYTES))
		return PYTHON_BREAK;
	walk->frame = COPIED_MEMBER(u64, walk->frame_copy, layout->frame_previous);
	if (COPIED_MEMBER(u8, walk->frame_copy, layout->frame_owner) >= FIRST_ENTRY_OWNER) {
		walk->stack.frames[(walk->depth - 1) % PYTHON_MAX_FRAMES] |= PYTHON_ENTRY; /* at depth 0, an unused word */
		walk->is_complete = !walk->frame;
		return !walk->frame;
	}
	u64 code = COPIED_MEMBER(u64, walk->frame_copy, layout->frame_executable) & ~STACK_REFERENCE_TAGS;

	if (code != walk->code_address && !read_code(walk, code))
		return PYTHON_BREAK;
	if (is_init_trampoline(walk))
		return !walk->frame;
	if (!is_record_emitted(walk, caches, walk->code_key) && !emit_code(walk, caches))
		return PYTHON_BREAK;
	u64 word = walk->code_key, depth = ACCESS_ONCE(walk->depth);

	if (depth >= PYTHON_MAX_FRAMES)
		return PYTHON_BREAK;
	if (PYTHON_READS_LINES && (PYTHON_READS_CALLER_LINES || !depth))
		word |= get_instruction_index(walk);
	barrier_var(depth);
	walk->stack.frames[depth % PYTHON_MAX_FRAMES] = word;
	walk->depth = depth + 1;
	/* Each frame's entry flag is final once the next frame is pushed. */
	walk->stack.key = mix_hash(walk->stack.key, word + (depth ? walk->stack.frames[(depth - 1) % PYTHON_MAX_FRAMES] & PYTHON_ENTRY : 0));
	return !READS_STACK || !walk->frame;
}

INLINE int read_python_step(void)
{
	u32 cpu = bpf_get_smp_processor_id(), zero = 0;
	struct python_walk *walk = map_lookup_elem(PYTHON_WALKS, &cpu);
	struct python_caches *caches = map_lookup_elem(PYTHON_CACHES, &zero);

	if (!walk || !caches)
		return PYTHON_BREAK;
	if (walk->frame ? read_python_frame(walk, caches) : search_thread_states(walk, caches))
		return PYTHON_BREAK;
	return PYTHON_CONTINUE;
}

/* Both keys survive a fork, and hold in any namespace. Must match engines/bpf/python_reader.py. */
INLINE struct python_interpreter *find_interpreter(void *mm)
{
	u64 start_code = MEMBER(u64, mm, PYTHON_MM_START_CODE);
	u64 key[2] = { MEMBER(u64, mm, PYTHON_MM_END_CODE) - start_code, MEMBER(u64, mm, PYTHON_MM_END_DATA) - start_code };
	struct python_interpreter *interpreter = map_lookup_elem(PYTHON_INTERPRETERS, key);

	if (interpreter) /* the executable contains the interpreter, in every process */
		return interpreter;
	key[1] = MEMBER(u64, mm, PYTHON_MM_START_STACK);
	return map_lookup_elem(PYTHON_INTERPRETERS, key);
}

/* Sets the cursors to the thread's innermost frame if its state is cached, and otherwise to the first interpreter. */
INLINE bool start_python_walk(struct python_walk *walk, struct python_caches *caches)
{
	void *task = bpf_get_current_task_btf(), *mm = MEMBER(void *, task, TASK_MM);
	struct python_interpreter *interpreter = mm ? find_interpreter(mm) : 0;

	if (!interpreter)
		return false;
	walk->layout = *interpreter;
	u64 pid = read_kernel_word((u64)task + TASK_THREAD_PID), level = (u32)read_kernel_word(pid + PID_LEVEL);
	u64 start_time = MEMBER(u64, MEMBER(void *, task, TASK_GROUP_LEADER), TASK_START_TIME);

	walk->tid = (u32)read_kernel_word(pid + PID_NUMBERS + level * UPID_BYTES + UPID_NR); /* what gettid() returns */
	walk->process_hash = mix_hash(mix_hash(start_time, MEMBER(u32, task, TASK_TGID)), MEMBER(u64, task, TASK_SELF_EXEC_ID));
	walk->stack.key = walk->depth = walk->is_complete = walk->searched_count = walk->thread = walk->frame = 0;
	walk->code_address = 1; /* no object has this address */
	u64 thread = ACCESS_ONCE(*get_thread_state_slot(walk, caches));

	if (thread && is_own_thread_state(walk, thread)) {
		walk->frame = read_python_word(thread + walk->layout.thread_frame);
		return walk->frame;
	}
	if (walk->missed_tid == walk->process_hash + walk->tid && walk->skipped_searches) {
		walk->skipped_searches--;
		return false;
	}
	u64 runtime = MEMBER(u64, mm, PYTHON_MM_START_CODE) + walk->layout.runtime_offset;

	walk->interpreter = read_python_word(runtime + walk->layout.runtime_interpreters);
	return read_python_word(runtime) == PYTHON_COOKIE && (u32)read_python_word(runtime + sizeof(u64)) == walk->layout.version;
}

/* Returns the innermost frame, or with stacks the key of the stack's record. Returns 0 if there is no frame. */
INLINE u64 read_python_frames(u64 generation)
{
	u32 cpu = bpf_get_smp_processor_id(), zero = 0;
	struct python_walk *walk = map_lookup_elem(PYTHON_WALKS, &cpu);
	struct python_caches *caches = map_lookup_elem(PYTHON_CACHES, &zero);

	if (!walk || !caches || !start_python_walk(walk, caches))
		return 0;
	walk->generation = generation;
	run_python_steps(PYTHON_MAX_STEPS, CALLBACK, 0, 0);
	u64 depth = ACCESS_ONCE(walk->depth);

	if (!depth)
		return 0;
	if (!READS_STACK)
		return walk->stack.frames[0];
	u64 key = (walk->stack.key | PYTHON_STACK | PYTHON_TRUNCATED) & ~PYTHON_FRAME;

	walk->stack.key = key -= walk->is_complete * PYTHON_TRUNCATED;
	if (is_record_emitted(walk, caches, key))
		return key;
	barrier_var(depth); /* keeps the modulo, which bounds the size for the verifier */
	return emit_record(walk, caches, &walk->stack.key, (1 + depth % (2 * PYTHON_MAX_FRAMES)) * sizeof(u64)) ? key : 0;
}

INLINE int run_python_reader(void *ctx)
{
	struct python_handoff *handoff = get_python_handoff();

	if (!handoff)
		return 0;
	handoff->key = read_python_frames(handoff->generation);
	ACCESS_ONCE(handoff->is_returning) = 1;
	call_python_program(ctx, PYTHON_PROGRAMS, PYTHON_CALLER_PROGRAM);
	ACCESS_ONCE(handoff->is_returning) = 0;
	return 0;
}
