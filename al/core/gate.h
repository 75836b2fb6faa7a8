/*
 * The gate: pins, inlined into every call of the data path.
 *
 * A pin is a hazard pointer with an asymmetric fence. The thread writes the handle into a free
 * entry of its own record and then reads the slot's gate word, with no atomic instruction and no
 * fence. The dispatcher supplies the fence for both sides: between closing the gate and reading the
 * records, it calls membarrier(). So either the thread sees the gate closed, or the dispatcher sees
 * the pin. In an instance with counted_pins there is no membarrier(), and the thread fences itself.
 *
 * Every store to an entry is a release and the dispatcher reads it with acquire. That orders the
 * pinner's work before the teardown, and states it in terms that ThreadSanitizer can see.
 */
#ifndef AL_CORE_GATE_H
#define AL_CORE_GATE_H

#include "al/core/slot.h"
#include "complib/hook.h"

/* Any pin can take one of the first entries. A thread's further pins are counted in the slot. */
#define PIN_OPEN_ENTRIES 12

/* The data path has the other entries to itself, and so needs no search. */
enum pass_entry {
	PASS_FOR_PROCESS = PIN_OPEN_ENTRIES,
	PASS_FOR_CALLBACK, /* only under a pin in the entry above, so it is free when needed */
	PASS_FOR_LEAF,	   /* a call that runs no callback, so it is always free */
	PIN_ENTRIES
};

/* An unused entry. Zero means that the thread is not registered, which closes the fast path. */
#define PIN_FREE 1

struct pin_entry {
	_Atomic ibal_obj_t handle;
	const struct slot *slot;
};

/* Whether dispatchers read a record. They drop those of idle threads; see pin_record.c. */
enum pin_standing {
	RECORD_UNLISTED,
	RECORD_DOUBTED,
	RECORD_LISTED,
};

#define PIN_MEMOS 60

/*
 * What a handle led to when the thread last pinned it: see pass_recall(). Only the thread reads it.
 * A memo's index has the handle's low bit, so one that is empty holds a handle with the other.
 * Before the thread's first pin they are all zero, and no pin holds since the record is not listed.
 */
struct pin_memo {
	ibal_obj_t handle;
	const struct slot *slot;
	void *part, *hold; /* the class's own */
};

/* A pin takes the first free entry, so its cost does not depend on the handle's value. */
struct pin_record {
	_Alignas(CACHE_LINE) _Atomic uint8_t standing[PIN_MODES];
	struct pin_entry entries[PIN_ENTRIES];
	_Alignas(CACHE_LINE) struct pin_memo memos[PIN_MEMOS];
};

extern _Thread_local struct pin_record ibal__pins __attribute__((visibility("hidden")));

enum pin_kind {
	PIN_USER,     /* may not use the reserve that keeps the library going without memory */
	PIN_CALL,     /* for the length of one call */
	PIN_CALLBACK, /* only on a live object, even under a pin; sets no error */
};

enum pin_outcome {
	PIN_HELD,
	PIN_NOT_TRIED,
	PIN_TOO_LATE, /* the entry has the handle, and must be erased */
};

/*
 * Comes before a thread's first pin of any kind, and arranges to unpin when the thread exits. From
 * then on ibal__fence_all_threads() reaches the thread.
 */
void ibal__record_register(void);
/* Follows a pin_fast() that did not hold. late is its entry after PIN_TOO_LATE, else NULL. */
int ibal__pin_slow(ibal_obj_t handle, enum pin_kind kind, struct pin_entry *late);
int ibal__unpin_slow(ibal_obj_t handle);
/* Unpins, and gives -EBADF. */
int ibal__pin_wrong_class(const struct slot *slot, ibal_obj_t handle, const struct ibal_class *cls);
/* Has the dispatcher look at a closing object again. Any handle is safe. */
void ibal__wake(ibal_obj_t handle);

static ALWAYS_INLINE struct pin_record *own_record(void)
{
	struct pin_record *record = &ibal__pins;

	/* Finding it counts as a call, which the compiler must not make again for each use. */
	__asm__("" : "+r"(record));
	return record;
}

/* The first open entry that has this value, or NULL. */
static ALWAYS_INLINE struct pin_entry *entry_with(struct pin_record *record, ibal_obj_t value)
{
	struct pin_entry *entry = record->entries;

	if (likely(load_relaxed(&entry->handle) == value))
		return entry;
	if (likely(load_relaxed(&(++entry)->handle) == value))
		return entry;
	while (++entry < record->entries + PIN_OPEN_ENTRIES) {
		if (load_relaxed(&entry->handle) == value)
			return entry;
	}
	return NULL;
}

/* For an erased entry whose gate is not open to asymmetric pins. */
void ibal__pin_erase_fenced(struct pin_entry *entry, const struct slot *slot, ibal_obj_t handle);

static ALWAYS_INLINE void pin_erase_of(struct pin_entry *entry, const struct slot *slot,
				       ibal_obj_t handle)
{
	/* Erase before looking: the other way round, the dispatcher can see the pin, sleep, and
	 * never be woken. */
	store_release(&entry->handle, PIN_FREE);
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_ERASED, handle);
	if (unlikely(load_relaxed(&slot->gate) != gate_key(handle, PIN_ASYMMETRIC)))
		ibal__pin_erase_fenced(entry, slot, handle);
}

static ALWAYS_INLINE void pin_erase(struct pin_entry *entry, ibal_obj_t handle)
{
	pin_erase_of(entry, entry->slot, handle);
}

/* Records the pin, and then checks that the dispatcher cannot have missed it. */
static ALWAYS_INLINE bool pin_record(const struct pin_record *record, struct pin_entry *entry,
				     const struct slot *slot, ibal_obj_t handle, enum pin_mode mode)
{
	memory_order look = mode == PIN_FENCED ? memory_order_seq_cst : memory_order_relaxed;

	test_hook(HOOK_PIN_CHECKED, handle);
	if (mode == PIN_FENCED)
		atomic_store(&entry->handle, handle);
	else
		store_release(&entry->handle, handle);
	/* membarrier() makes a full fence of this when it matters. */
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_RECORDED, handle);
	return likely(atomic_load_explicit(&record->standing[mode], look) == RECORD_LISTED) &&
	       likely(atomic_load_explicit(&slot->gate, look) == gate_key(handle, mode));
}

/* The first look keeps a stream of failing pins from holding a closing object for ever. */
static ALWAYS_INLINE enum pin_outcome pin_fast(const struct pin_record *record,
					       struct pin_entry *entry, const struct slot *slot,
					       ibal_obj_t handle)
{
	uint64_t gate;

	if (unlikely(!entry || !slot))
		return PIN_NOT_TRIED;
	entry->slot = slot;
	/* The acquire pairs with the commit, to show a whole object. */
	gate = load_acquire(&slot->gate);
	if (likely(gate == gate_key(handle, PIN_ASYMMETRIC)))
		return pin_record(record, entry, slot, handle, PIN_ASYMMETRIC) ? PIN_HELD
									       : PIN_TOO_LATE;
	if (likely(gate == gate_key(handle, PIN_FENCED)))
		return pin_record(record, entry, slot, handle, PIN_FENCED) ? PIN_HELD
									   : PIN_TOO_LATE;
	return PIN_NOT_TRIED;
}

static ALWAYS_INLINE int pin_in_record(struct pin_record *record, ibal_obj_t handle,
				       enum pin_kind kind, struct slot **slot)
{
	struct pin_entry *entry = entry_with(record, PIN_FREE);
	enum pin_outcome outcome;
	int err;

	*slot = slot_of(handle);
	outcome = pin_fast(record, entry, *slot, handle);
	if (likely(outcome == PIN_HELD))
		return 0;
	err = ibal__pin_slow(handle, kind, outcome == PIN_TOO_LATE ? entry : NULL);
	*slot = slot_of(handle);
	assume(err || *slot);
	return err;
}

/* A thread's pins of one handle are all alike, so it does not matter which of them ends. */
static ALWAYS_INLINE int unpin_in_record(struct pin_record *record, ibal_obj_t handle)
{
	struct pin_entry *entry = entry_with(record, handle);

	if (unlikely(!entry || handle <= PIN_FREE))
		return ibal__unpin_slow(handle);
	pin_erase(entry, handle);
	return 0;
}

static ALWAYS_INLINE int gate_pin(ibal_obj_t handle, enum pin_kind kind, struct slot **slot)
{
	return pin_in_record(own_record(), handle, kind, slot);
}

static ALWAYS_INLINE int gate_unpin(ibal_obj_t handle)
{
	return unpin_in_record(own_record(), handle);
}

/* A handle and the thread's record, which the data path finds once for the pin and the unpin. */
struct pass {
	struct pin_record *record;
	ibal_obj_t handle;
};

static ALWAYS_INLINE struct pass pass_for(ibal_obj_t handle)
{
	return (struct pass){ own_record(), handle };
}

/* ibal_pin_as(), inlined: the state, or NULL with the error in *err. */
static ALWAYS_INLINE void *pass_enter(struct pass pass, const struct ibal_class *cls, int *err)
{
	struct slot *slot;

	*err = pin_in_record(pass.record, pass.handle, PIN_CALL, &slot);
	if (unlikely(*err))
		return NULL;
	if (unlikely(slot->cls != cls)) {
		*err = ibal__pin_wrong_class(slot, pass.handle, cls);
		return NULL;
	}
	assume(slot->state);
	return slot->state;
}

/* ibal_callback_begin(), inlined. */
static ALWAYS_INLINE bool pass_admit(struct pass pass)
{
	struct slot *slot;

	return !pin_in_record(pass.record, pass.handle, PIN_CALLBACK, &slot);
}

/* After either has succeeded. */
static ALWAYS_INLINE void pass_leave(struct pass pass)
{
	assume(pass.handle > PIN_FREE);
	unpin_in_record(pass.record, pass.handle);
}

/*
 * A pin in one of the data path's entries, which must be free. The slot may be NULL. After false it
 * has set no error, and the caller must try one of the pins above in its place.
 */
static ALWAYS_INLINE bool pass_try(struct pass pass, enum pass_entry index, const struct slot *slot)
{
	struct pin_entry *entry = &pass.record->entries[index];
	const enum pin_outcome outcome = pin_fast(pass.record, entry, slot, pass.handle);

	if (unlikely(outcome == PIN_TOO_LATE))
		pin_erase(entry, pass.handle);
	return likely(outcome == PIN_HELD);
}

/* Also false in a thread that has never pinned. */
static ALWAYS_INLINE bool pass_is_free(struct pass pass, enum pass_entry index)
{
	return load_relaxed(&pass.record->entries[index].handle) == PIN_FREE;
}

/* Takes back a pin of pass_recall() that has not held, and empties the memo. */
void ibal__pass_forget(enum pass_entry index, struct pin_memo *memo);

/*
 * As pass_try(), if the memo has the handle, which the thread has then found live in an instance
 * without counted_pins. That stands for the first look at the gate, so a failure empties the memo.
 */
static ALWAYS_INLINE bool pass_recall(struct pass pass, enum pass_entry index,
				      struct pin_memo *memo)
{
	struct pin_entry *entry = &pass.record->entries[index];

	if (unlikely(memo->handle != pass.handle))
		return false;
	if (likely(pin_record(pass.record, entry, memo->slot, pass.handle, PIN_ASYMMETRIC)))
		return true;
	ibal__pass_forget(index, memo);
	return false;
}

/* The rest of pass_nest(), with counted_pins or at a closed gate. */
bool ibal__pass_nest_fenced(struct pass pass, const struct slot *slot);

/*
 * Pins a live object in PASS_FOR_CALLBACK. The thread has another of the same instance pinned in
 * PASS_FOR_PROCESS, which keeps the record listed. The caller has seen the object whole, and does
 * not try again once it is closing, so the first look is not needed either.
 */
static ALWAYS_INLINE bool pass_nest(struct pass pass, const struct slot *slot)
{
	test_hook(HOOK_PIN_CHECKED, pass.handle);
	store_release(&pass.record->entries[PASS_FOR_CALLBACK].handle, pass.handle);
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_RECORDED, pass.handle);
	return likely(load_acquire(&slot->gate) == gate_key(pass.handle, PIN_ASYMMETRIC)) ||
	       ibal__pass_nest_fenced(pass, slot);
}

/* Ends any of those three. */
static ALWAYS_INLINE void pass_end(struct pass pass, enum pass_entry index, const struct slot *slot)
{
	pin_erase_of(&pass.record->entries[index], slot, pass.handle);
}

static ALWAYS_INLINE void *gate_enter(ibal_obj_t handle, const struct ibal_class *cls, int *err)
{
	return pass_enter(pass_for(handle), cls, err);
}

static ALWAYS_INLINE bool gate_admit(ibal_obj_t handle)
{
	return pass_admit(pass_for(handle));
}

/* Whether destroy has yet to be called on it. */
static inline bool gate_is_open(ibal_obj_t handle)
{
	const struct slot *slot = slot_of(handle);

	return slot && slot_is_live(slot, handle);
}

#endif
