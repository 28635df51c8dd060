/* The Python reader's state, and the records in which it copies code objects and stacks to user space.
 * abi/python_frames.py describes the records. */
#pragma once
#include "context.h"

#define PYTHON_INTERPRETERS MAP(PYTHON_MAP_INDEX + 2)
#define PYTHON_WALKS MAP(PYTHON_MAP_INDEX + 3)
#define PYTHON_CACHES MAP(PYTHON_MAP_INDEX + 4)
#define PYTHON_RINGBUF MAP(PYTHON_MAP_INDEX + 5)

/* Reads a member of a copied struct. The mask is for the verifier: user space has checked the offset. */
#define COPIED_MEMBER(type, copy, offset) MEMBER(type, copy, (offset) & (PYTHON_COPY_BYTES - sizeof(type)))
#define UNICODE_COMPACT 8
#define UNICODE_ASCII 16
#define UNICODE_UTF8_CACHE_BYTES 16 /* what PyCompactUnicodeObject adds to PyASCIIObject */

struct python_interpreter {
	u64 runtime_offset; /* of _PyRuntime from mm->start_code */
#define DECLARE_LAYOUT_FIELD(name) u32 name;
	PYTHON_LAYOUT(DECLARE_LAYOUT_FIELD) /* documented in binary/cpython.py */
};

struct python_code_record {
	u64 key;
	u32 first_line;
	u16 name_bytes, path_bytes;
	u32 line_table_bytes;
	u16 name_kind, path_kind;
	char content[2 * PYTHON_STRING_BYTES + PYTHON_LINE_TABLE_BYTES];
};

struct python_walk { /* one for each CPU */
	struct python_interpreter layout;
	u64 generation, process_hash, tid;
	u64 interpreter, thread, searched_count, frame; /* the cursors */
	u64 depth, is_complete;
	u64 code_address, code_key; /* of the previous frame */
	u64 missed_tid, skipped_searches;
	char frame_copy[PYTHON_COPY_BYTES], code_copy[PYTHON_COPY_BYTES], object_copy[PYTHON_COPY_BYTES];
	struct {
		u64 key, frames[PYTHON_MAX_FRAMES];
	} stack;
	struct python_code_record code;
};

struct python_caches { /* shared by all CPUs without a lock, as each word is validated on its own */
	u64 emitted_records[PYTHON_EMITTED_SLOTS];
	u64 thread_states[PYTHON_THREAD_SLOTS];
};

_Static_assert(sizeof(struct python_walk) <= PYTHON_WALK_BYTES, "python_reader.py allocates too few bytes");

/* Returns 0 if `address` is unreadable. */
INLINE u64 read_python_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

/* Copies `bytes` bytes, from 1 to `capacity`, which is a power of two. */
INLINE bool copy_python_memory(void *copy, u64 address, u64 bytes, u64 capacity)
{
	barrier_var(bytes);
	return !bpf_probe_read_user(copy, ((bytes - 1) & (capacity - 1)) + 1, (void *)address);
}

INLINE u64 *get_emitted_slot(struct python_caches *caches, u64 key)
{
	return &caches->emitted_records[(key >> PYTHON_CODE_SHIFT) % PYTHON_EMITTED_SLOTS];
}

INLINE bool is_record_emitted(struct python_walk *walk, struct python_caches *caches, u64 key)
{
	return ACCESS_ONCE(*get_emitted_slot(caches, key)) == key + walk->generation;
}

/* Fails if the ring buffer is full, or locked in an NMI. The next sample that needs the record retries. */
INLINE bool emit_record(struct python_walk *walk, struct python_caches *caches, u64 *record, u64 bytes)
{
	u64 key = record[0], pending_bytes = bpf_ringbuf_query(PYTHON_RINGBUF, BPF_RB_AVAIL_DATA);

	if (pending_bytes > PYTHON_RING_BYTES / 4)
		bpf_ringbuf_output(WAKEUP_RINGBUF, record, sizeof(u64), BPF_RB_FORCE_WAKEUP);
	if (bpf_ringbuf_output(PYTHON_RINGBUF, record, bytes, BPF_RB_NO_WAKEUP))
		return false;
	ACCESS_ONCE(*get_emitted_slot(caches, key)) = key + walk->generation;
	return true;
}

/* Branchless, so that the verifier checks one path. Both values are below 2^63. */
INLINE u64 get_minimum(u64 value, u64 limit)
{
	s64 excess = value - limit;

	barrier_var(excess);
	return limit + (excess & excess >> 63);
}

/* Copies a str's characters. Returns their size in bytes, or -1. It copies the terminator too, so never 0 bytes. */
INLINE s64 copy_python_string(struct python_walk *walk, u64 address, char *copy, u16 *kind)
{
	struct python_interpreter *layout = &walk->layout;

	if (!copy_python_memory(walk->object_copy, address, layout->string_characters, PYTHON_COPY_BYTES))
		return -1;
	u64 state = COPIED_MEMBER(u32, walk->object_copy, layout->string_state) >> (layout->string_kind_shift & 31);
	u64 length = COPIED_MEMBER(u32, walk->object_copy, layout->string_length);
	u64 bytes = get_minimum(length * (state & 7), PYTHON_STRING_BYTES - 4);

	address += layout->string_characters + UNICODE_UTF8_CACHE_BYTES * (~state / UNICODE_ASCII & 1);
	if (!(state & UNICODE_COMPACT)) /* an instance of a subclass of str */
		address = read_python_word(address + UNICODE_UTF8_CACHE_BYTES * (state / UNICODE_ASCII & 1));
	*kind = state & 7;
	return copy_python_memory(copy, address, bytes + 1, PYTHON_STRING_BYTES) ? bytes : -1;
}

/* Emits the code object in walk->code_copy. Returns false if it is an object of another type. */
INLINE bool emit_code(struct python_walk *walk, struct python_caches *caches)
{
	struct python_interpreter *layout = &walk->layout;
	struct python_code_record *record = &walk->code;
	u64 type_name = read_python_word(COPIED_MEMBER(u64, walk->code_copy, layout->object_type) + layout->type_name);

	/* The name is in .rodata, so its page may not be mapped yet. */
	if (!type_name || ((type_name = read_python_word(type_name)) && type_name << 24 >> 24 != 0x65646f63)) /* "code" */
		return false;
	u64 name = COPIED_MEMBER(u64, walk->code_copy, layout->code_qualname);
	s64 bytes = copy_python_string(walk, name, record->content, &record->name_kind);

	if (bytes < 0)
		return true;
	record->name_bytes = bytes;
	u64 path = COPIED_MEMBER(u64, walk->code_copy, layout->code_filename);
	u64 offset = *(volatile u16 *)&record->name_bytes % PYTHON_STRING_BYTES;

	bytes = copy_python_string(walk, path, &record->content[offset], &record->path_kind);
	if (bytes < 0)
		return true;
	record->path_bytes = bytes;
	u64 line_table = COPIED_MEMBER(u64, walk->code_copy, layout->code_linetable);

	offset = (*(volatile u16 *)&record->name_bytes + *(volatile u16 *)&record->path_bytes) % (2 * PYTHON_STRING_BYTES);
	bytes = get_minimum((u32)read_python_word(line_table + layout->bytes_size), PYTHON_LINE_TABLE_BYTES - 1);
	bytes *= PYTHON_READS_LINES;
	if (PYTHON_READS_LINES && !copy_python_memory(&record->content[offset], line_table + layout->bytes_content, bytes + 1,
						      PYTHON_LINE_TABLE_BYTES))
		return true;
	record->key = walk->code_key;
	record->first_line = COPIED_MEMBER(u32, walk->code_copy, layout->code_first_line);
	record->line_table_bytes = bytes;
	bytes = *(volatile u32 *)&record->line_table_bytes % PYTHON_LINE_TABLE_BYTES;
	emit_record(walk, caches, &record->key, __builtin_offsetof(struct python_code_record, content) + offset + bytes);
	return true;
}
