/* The aggregation table: a ring buffer of slots that user space drains, and a hash index over them. A slot is never
 * moved or evicted. A key that was evicted from the index allocates another slot. */
#pragma once
#include "percpu_state.h"
#include "stack.h"

/* Increments a counter that only this CPU writes, with a full memory barrier. It is an exchange because bcc 0.32
 * and later compile for -mcpu=v1, where LLVM 20 and later reject the use of __sync_fetch_and_add's result. */
INLINE void increment_with_barrier(u64 *counter)
{
	u64 previous = __sync_lock_test_and_set(counter, ACCESS_ONCE(*counter) + 1);

	barrier_var(previous); /* without a use, the compiler may emit a plain store */
}

/* Returns the epoch. */
INLINE u64 begin_invocation(struct control *control)
{
	/* A full barrier: either user space sees this invocation and waits for it, or the invocation sees the new
	 * epoch. */
	increment_with_barrier(&control->begin_count);

	u32 epoch = ACCESS_ONCE(control->epoch);

	if (epoch != control->epoch_start >> 32)
		ACCESS_ONCE(control->epoch_start) = (u64)epoch << 32 | (u32)control->head;
	return epoch;
}

INLINE void end_invocation(struct control *control)
{
#if STORES_ARE_ORDERED
	asm volatile("" ::: "memory");
	ACCESS_ONCE(control->end_count) = control->begin_count;
#else
	increment_with_barrier(&control->end_count);
#endif
}

INLINE bool has_capacity(struct percpu_state *state, u64 entries)
{
	return state->control.head + entries - ACCESS_ONCE(state->control.tail) <= SLOTS &&
	       has_stack_capacity(state, entries);
}

INLINE void notify_at_watermark(struct percpu_state *state)
{
	struct control *control = &state->control;
	u64 epoch = control->epoch_start >> 32;

	if (control->notified_epoch == epoch ||
	    ((u32)(control->head - control->epoch_start) < SLOTS / 4 && !frames_need_draining(state)))
		return;
	/* This can fail in an NMI. The next invocation retries. */
	if (!bpf_ringbuf_output(WAKEUP_RINGBUF, &control->notified_epoch, sizeof(u64), BPF_RB_FORCE_WAKEUP)) {
		control->notified_epoch = epoch;
		state->needs_unwind_table = 0;
	}
}

/* Per-entry fields are only multiplied and summed: those products run in parallel, whereas mix_hash calls are
 * serial. */
#define MIX_SAMPLE_FIELD(index, field, mask, factor) \
	if (!(factor)) \
		hash = mix_hash(hash, s->field & (mask));
#define ADD_ENTRY_FIELD(index, field, mask, factor) + (s->field & (mask)) * (factor)
#define STORE_KEY_FIELD(index, field, mask, factor) slot->key[index] = s->field & (mask);

INLINE struct slot *allocate_slot(struct percpu_state *state, struct sample *s, u64 fingerprint)
{
	struct slot *slot = &state->slots[state->control.head++ % SLOTS];

	*slot = (struct slot){ .fingerprint = fingerprint };
	KEY(STORE_KEY_FIELD)
#if SYMBOLIZES_CODE
	slot->time = bpf_ktime_get_ns();
#endif
	store_stack(state, slot, s);
	return slot;
}

/* Computes the part of the hash that a sample's entries share. It includes the epoch, so a closed slot never
 * matches. */
INLINE void hash_sample(struct sample *s)
{
	u64 hash = mix_hash(0, s->epoch);

	KEY(MIX_SAMPLE_FIELD)
	barrier_var(hash); /* or clang recomputes it for each entry */
	s->hash = hash;
}

/* Returns false if the entry needs a new slot and the table is full. Keys are compared by their 64-bit hash only. */
INLINE bool aggregate_entry(struct percpu_state *state, struct sample *s, u64 value, bool is_capacity_checked)
{
	u64 fingerprint = s->hash KEY(ADD_ENTRY_FIELD);
	u32 *ways = state->index[fingerprint >> (64 - INDEX_BITS)];
	struct slot *slot = &state->slots[ways[0] % SLOTS];

	if (__builtin_expect(slot->fingerprint != fingerprint, 0)) {
		slot = &state->slots[ways[1] % SLOTS];
		if (slot->fingerprint != fingerprint) {
			if (!is_capacity_checked && !has_capacity(state, 1))
				return false;
			ways[1] = ways[0];
			ways[0] = state->control.head;
			slot = allocate_slot(state, s, fingerprint);
		}
	}
	slot->count++;
	slot->period += s->period;
#if HAS_VALUES
	slot->sum += value;
	slot->weighted += value * s->period;
#endif
#if WEIGHT_COUNT
	if (value > slot->max)
		slot->max = value;
#endif
#if KEEPS_LAST_TIME
	slot->last_time = bpf_ktime_get_ns();
#endif
	return true;
}
