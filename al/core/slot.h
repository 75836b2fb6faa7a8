/*
 * The slot table, which turns handles into objects. Slots are never freed, so any handle value can
 * be tested against one. Only this header and slot.c touch the word.
 *
 *	handle:	generation << 25 | index
 *	word:	generation << 36 | state << 32 | references
 *	gate:	gate_key() of the handle while the object is live, else a value that is no key
 */
#ifndef AL_CORE_SLOT_H
#define AL_CORE_SLOT_H

#include <errno.h>

#include <ibal/class.h>

#include "complib/util.h"

#define SLOT_INDEX_BITS 25
#define SLOT_CHUNK_BITS 12
#define SLOT_LIMIT (UINT32_C(1) << SLOT_INDEX_BITS)
#define SLOT_CHUNK_SIZE (UINT32_C(1) << SLOT_CHUNK_BITS)
#define SLOT_CHUNKS (SLOT_LIMIT / SLOT_CHUNK_SIZE)
#define SLOT_LAST_GENERATION ((UINT32_C(1) << 28) - 1)
#define SLOT_MAX_REFS UINT32_MAX

enum slot_state {
	SLOT_FREE,
	SLOT_NEW,
	SLOT_LIVE,
	SLOT_CLOSING,
	SLOT_TEARDOWN,
	SLOT_DEAD
};

#define SLOT_STATE_MASK 7U

/*
 * Which side pays for the fence between recording a pin and reading the gate. Fixed per instance.
 */
enum pin_mode {
	PIN_ASYMMETRIC, /* the dispatcher, with membarrier() */
	PIN_FENCED,	/* the thread that pins */
	PIN_MODES
};

struct instance;

struct slot {
	_Alignas(CACHE_LINE) _Atomic uint64_t word;
	/*
	 * A pin tests this in one comparison. It opens after "word" becomes live, and closes before
	 * "word" stops being live.
	 */
	_Atomic uint64_t gate;
	/* Counted pins. A stale handle can raise it for a moment, so it is never reset. */
	_Atomic uint32_t pins;
	uint32_t index;
	/* These do not change while the reader has a pin, a reference or the instance's mutex. */
	void *state;
	void *context;
	const struct ibal_class *cls;
	struct instance *_Atomic instance;
	union {
		void *part; /* see ibal__obj_set_part() */
		struct slot *next_free;
	};
};

extern struct slot *_Atomic ibal__slot_chunks[SLOT_CHUNKS] __attribute__((visibility("hidden")));

/* NULL if no such slot has been made. */
static ALWAYS_INLINE struct slot *slot_of(ibal_obj_t handle)
{
	struct slot *chunk =
		load_acquire(&ibal__slot_chunks[(handle >> SLOT_CHUNK_BITS) % SLOT_CHUNKS]);

	return likely(chunk) ? &chunk[handle % SLOT_CHUNK_SIZE] : NULL;
}

/* A handle's complement belongs to another slot, so a key of one mode never matches the other. */
static ALWAYS_INLINE uint64_t gate_key(ibal_obj_t handle, enum pin_mode mode)
{
	return mode == PIN_FENCED ? ~handle : handle;
}

/* Tests generation and state in one comparison. */
static ALWAYS_INLINE bool word_is_live(uint64_t word, ibal_obj_t handle)
{
	return word >> 32 == (handle >> SLOT_INDEX_BITS << 4) + SLOT_LIVE;
}

/* SLOT_FREE if the word belongs to another generation. */
static inline enum slot_state word_state(uint64_t word, ibal_obj_t handle)
{
	if (word >> 36 != handle >> SLOT_INDEX_BITS)
		return SLOT_FREE;
	return (enum slot_state)(word >> 32 & SLOT_STATE_MASK);
}

static ALWAYS_INLINE bool slot_is_live(const struct slot *slot, ibal_obj_t handle)
{
	return word_is_live(atomic_load(&slot->word), handle);
}

/* The same, but faster for a live object with asymmetric pins. */
static ALWAYS_INLINE bool slot_is_open(const struct slot *slot, ibal_obj_t handle)
{
	return likely(load_relaxed(&slot->gate) == gate_key(handle, PIN_ASYMMETRIC)) ||
	       slot_is_live(slot, handle);
}

static inline enum slot_state slot_state(const struct slot *slot, ibal_obj_t handle)
{
	return word_state(atomic_load(&slot->word), handle);
}

static inline uint32_t slot_refs(const struct slot *slot)
{
	return (uint32_t)load_relaxed(&slot->word);
}

/* One atomic step tests generation and state and takes the reference. */
static ALWAYS_INLINE int slot_tryget(struct slot *slot, ibal_obj_t handle)
{
	uint64_t word = load_relaxed(&slot->word);

	do {
		if (unlikely(!word_is_live(word, handle)))
			return -ESTALE;
		if (unlikely((uint32_t)word == SLOT_MAX_REFS))
			return -EOVERFLOW;
	} while (unlikely(!atomic_compare_exchange_weak_explicit(
		&slot->word, &word, word + 1, memory_order_acquire, memory_order_relaxed)));
	return 0;
}

enum slot_put {
	SLOT_PUT_DONE,
	SLOT_PUT_LAST_OF_CLOSING,
	SLOT_PUT_NOTHING,
	SLOT_PUT_STALE
};

/* Not a plain decrement: that would let a stray put damage the slot's next object. */
static ALWAYS_INLINE enum slot_put slot_put(struct slot *slot, ibal_obj_t handle)
{
	uint64_t word = load_relaxed(&slot->word);

	do {
		if (unlikely(word >> 36 != handle >> SLOT_INDEX_BITS))
			return SLOT_PUT_STALE;
		if (unlikely(!(uint32_t)word))
			return word_state(word, handle) ? SLOT_PUT_NOTHING : SLOT_PUT_STALE;
	} while (unlikely(!atomic_compare_exchange_weak_explicit(
		&slot->word, &word, word - 1, memory_order_release, memory_order_relaxed)));
	if (unlikely((word >> 32 & SLOT_STATE_MASK) == SLOT_CLOSING) && (uint32_t)word == 1)
		return SLOT_PUT_LAST_OF_CLOSING;
	return SLOT_PUT_DONE;
}

/* Adds a reference to a closing object, if it has one already or the caller has it pinned. */
int ibal__slot_get_closing(struct slot *slot, ibal_obj_t handle, bool pinned);
/* The handle of the closing object in this slot, or 0. */
ibal_obj_t ibal__slot_closing_handle(const struct slot *slot);
/* Whether the handle was issued, and its object has gone. */
bool ibal__slot_outlived(ibal_obj_t handle);

/* The functions below change a slot's state. The caller holds the mutex of its instance. */

/* A slot in the state SLOT_NEW; -ENOMEM, or -ENOSPC at the limit. */
int ibal__slot_take(struct instance *instance, struct slot **slot, ibal_obj_t *handle);
/* From new to live. */
void ibal__slot_open(struct slot *slot, ibal_obj_t handle, enum pin_mode mode);
/* Any later change of state, which closes the gate. */
void ibal__slot_advance(struct slot *slot, enum slot_state from, enum slot_state to);
/* From closing to teardown, unless a reference remains. */
bool ibal__slot_begin_teardown(struct slot *slot);
void ibal__slot_free(struct slot *slot);

/* While the table is locked no slot is taken or freed, so a slot's instance stays in memory. */
void ibal__slots_lock(void);
void ibal__slots_unlock(void);
/* In a forked child, with the table locked: makes every inherited handle stale. */
void ibal__slots_forget(void);

#ifdef IBAL_TEST_HOOKS
/* Sets the generation of the next slot to be taken, so that a test can exhaust it. */
void ibal__slot_age_next(uint32_t generation);
#endif

#endif
