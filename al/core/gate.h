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

/*
 * Any pin can use one of these first entries. When they are full, further pins are counted in the
 * slot.
 */
#define PIN_OPEN_ENTRIES 12

/* The other entries are reserved for the data path, which therefore needs no search. */
enum reserved_entry {
	ENTRY_FOR_PROCESS = PIN_OPEN_ENTRIES,
	ENTRY_FOR_CALLBACK, /* only used under a pin in the entry above, so always free */
	ENTRY_FOR_LEAF,	    /* for a call that makes no callback, so it is always free */
	PIN_ENTRIES
};

/*
 * An unused entry. Zero instead means that the thread is not registered, which forces the slow
 * path.
 */
#define PIN_FREE 1

struct pin_entry {
	_Atomic ibal_obj_t handle;
	const struct slot *slot;
};

/* Whether dispatchers scan a record. They stop scanning those of idle threads; see pin_record.c. */
enum pin_standing {
	RECORD_UNLISTED,
	RECORD_DOUBTED,
	RECORD_LISTED,
};

#define PIN_MEMOS 60

/*
 * A per-thread cache of what a handle resolved to when it was last pinned: see
 * reserved_pin_cached(). A memo's index has the same low bit as its handle, so an empty memo stores
 * a value with the other low bit. Before the thread's first pin the memos are all zero, but no pin
 * can succeed then, because the record is not listed.
 */
struct pin_memo {
	ibal_obj_t handle;
	const struct slot *slot;
	void *part, *native, *guard; /* for the class's own use */
};

/* A pin takes the first free entry, so its cost does not depend on the handle's value. */
struct pin_record {
	_Alignas(CACHE_LINE) _Atomic uint8_t standing[PIN_MODES];
	struct pin_entry entries[PIN_ENTRIES];
	_Alignas(CACHE_LINE) struct pin_memo memos[PIN_MEMOS];
};

extern _Thread_local struct pin_record ibal__pins __attribute__((visibility("hidden")));

enum pin_kind {
	PIN_USER,     /* may not use the reserve that lets the library work when out of memory */
	PIN_CALL,     /* for the length of one call */
	PIN_CALLBACK, /* only on a live object, even under a pin; sets no error */
};

enum pin_outcome {
	PIN_HELD,
	PIN_NOT_TRIED,
	PIN_TOO_LATE, /* the entry has the handle, and must be erased */
};

/*
 * Call before a thread's first pin of any kind. It arranges to unpin when the thread exits, and
 * makes ibal__fence_all_threads() reach the thread.
 */
void ibal__record_register(void);
/* The slow path, after pin_fast() has failed. "late" is its entry after PIN_TOO_LATE, else NULL. */
int ibal__pin_slow(ibal_obj_t handle, enum pin_kind kind, struct pin_entry *late);
int ibal__unpin_slow(ibal_obj_t handle);
/* Unpins, and gives -EBADF. */
int ibal__pin_wrong_class(const struct slot *slot, ibal_obj_t handle, const struct ibal_class *cls);
/* Makes the dispatcher recheck a closing object. Any handle is safe. */
void ibal__wake(ibal_obj_t handle);

static ALWAYS_INLINE struct pin_record *own_record(void)
{
	struct pin_record *record = &ibal__pins;

	/*
	 * The compiler treats a TLS lookup as a call. This keeps it from repeating that for each
	 * use.
	 */
	hide_origin(record);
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

/* The slow path of an unpin: the entry is erased, and the gate is closed or in fenced mode. */
void ibal__pin_erase_fenced(struct pin_entry *entry, const struct slot *slot, ibal_obj_t handle);

/* Returns false if that slow path must follow. */
static ALWAYS_INLINE bool pin_erased(struct pin_entry *entry, const struct slot *slot,
				     ibal_obj_t handle)
{
	/* Erase before looking: the other way round, the dispatcher can see the pin, sleep, and
	 * never be woken. */
	store_release(&entry->handle, PIN_FREE);
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_ERASED, handle);
	return load_relaxed(&slot->gate) == gate_key(handle, PIN_ASYMMETRIC);
}

static ALWAYS_INLINE void pin_erase(struct pin_entry *entry, ibal_obj_t handle)
{
	const struct slot *slot = entry->slot;

	if (unlikely(!pin_erased(entry, slot, handle)))
		ibal__pin_erase_fenced(entry, slot, handle);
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
	/* The dispatcher's membarrier() turns this into a full fence when that matters. */
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_RECORDED, handle);
	return likely(atomic_load_explicit(&record->standing[mode], look) == RECORD_LISTED) &&
	       likely(atomic_load_explicit(&slot->gate, look) == gate_key(handle, mode));
}

/*
 * Checks the gate before recording the pin. Otherwise a stream of failing pins could delay a
 * closing object's teardown for ever.
 */
static ALWAYS_INLINE enum pin_outcome pin_fast(const struct pin_record *record,
					       struct pin_entry *entry, const struct slot *slot,
					       ibal_obj_t handle)
{
	uint64_t gate;

	if (unlikely(!entry || !slot))
		return PIN_NOT_TRIED;
	entry->slot = slot;
	/* The acquire pairs with the commit, so that the object is seen fully built. */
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

/* A handle and the thread's record, which the data path looks up once for both pin and unpin. */
struct pin_ctx {
	struct pin_record *record;
	ibal_obj_t handle;
};

static ALWAYS_INLINE struct pin_ctx pin_ctx_for(ibal_obj_t handle)
{
	return (struct pin_ctx){ own_record(), handle };
}

/* ibal_pin_as(), inlined: the state, or NULL with the error in *err. */
static ALWAYS_INLINE void *ctx_pin_as(struct pin_ctx ctx, const struct ibal_class *cls, int *err)
{
	struct slot *slot;

	*err = pin_in_record(ctx.record, ctx.handle, PIN_CALL, &slot);
	if (unlikely(*err))
		return NULL;
	if (unlikely(slot->cls != cls)) {
		*err = ibal__pin_wrong_class(slot, ctx.handle, cls);
		return NULL;
	}
	assume(slot->state);
	return slot->state;
}

/* ibal_callback_begin(), inlined. */
static ALWAYS_INLINE bool ctx_pin_live(struct pin_ctx ctx)
{
	struct slot *slot;

	return !pin_in_record(ctx.record, ctx.handle, PIN_CALLBACK, &slot);
}

/* Unpins, after either of those has succeeded. */
static ALWAYS_INLINE void ctx_unpin(struct pin_ctx ctx)
{
	assume(ctx.handle > PIN_FREE);
	unpin_in_record(ctx.record, ctx.handle);
}

/*
 * Pins in one of the data path's entries, which must be free. The slot may be NULL. If it returns
 * false it has set no error, and the caller must fall back to one of the functions above.
 */
static ALWAYS_INLINE bool reserved_pin(struct pin_ctx ctx, enum reserved_entry index,
				       const struct slot *slot)
{
	struct pin_entry *entry = &ctx.record->entries[index];
	const enum pin_outcome outcome = pin_fast(ctx.record, entry, slot, ctx.handle);

	if (unlikely(outcome == PIN_TOO_LATE))
		pin_erase(entry, ctx.handle);
	return likely(outcome == PIN_HELD);
}

/* Also false in a thread that has never pinned. */
static ALWAYS_INLINE bool reserved_is_free(struct pin_ctx ctx, enum reserved_entry index)
{
	return load_relaxed(&ctx.record->entries[index].handle) == PIN_FREE;
}

/* Undoes a pin of reserved_pin_cached() that cannot be used, and empties the memo. */
void ibal__memo_forget(enum reserved_entry index, struct pin_memo *memo);

/*
 * Like reserved_pin(), but only if the memo has the handle. The thread then found the object live
 * earlier, in an instance without counted_pins. That replaces the first check of the gate, so a
 * failure must empty the memo.
 */
static ALWAYS_INLINE bool reserved_pin_cached(struct pin_ctx ctx, enum reserved_entry index,
					      struct pin_memo *memo)
{
	struct pin_entry *entry = &ctx.record->entries[index];

	if (unlikely(memo->handle != ctx.handle))
		return false;
	if (likely(pin_record(ctx.record, entry, memo->slot, ctx.handle, PIN_ASYMMETRIC)))
		return true;
	ibal__memo_forget(index, memo);
	return false;
}

/* The slow path of reserved_pin_nested(), for counted_pins or a closed gate. */
bool ibal__pin_nested_fenced(struct pin_ctx ctx, const struct slot *slot);

/*
 * Pins a live object in ENTRY_FOR_CALLBACK. The thread has another object of the same instance
 * pinned in ENTRY_FOR_PROCESS, which keeps its record listed. The caller has already seen the
 * object fully built, and does not retry once it is closing, so the first check of the gate is not
 * needed either.
 */
static ALWAYS_INLINE bool reserved_pin_nested(struct pin_ctx ctx, const struct slot *slot)
{
	test_hook(HOOK_PIN_CHECKED, ctx.handle);
	store_release(&ctx.record->entries[ENTRY_FOR_CALLBACK].handle, ctx.handle);
	atomic_signal_fence(memory_order_seq_cst);
	test_hook(HOOK_PIN_RECORDED, ctx.handle);
	return likely(load_acquire(&slot->gate) == gate_key(ctx.handle, PIN_ASYMMETRIC)) ||
	       ibal__pin_nested_fenced(ctx, slot);
}

void ibal__reserved_erase_fenced(enum reserved_entry index, const struct slot *slot,
				 ibal_obj_t handle);

/* Ends any of those three. */
static ALWAYS_INLINE void reserved_unpin(struct pin_ctx ctx, enum reserved_entry index,
					 const struct slot *slot)
{
	if (unlikely(!pin_erased(&ctx.record->entries[index], slot, ctx.handle)))
		ibal__reserved_erase_fenced(index, slot, ctx.handle);
}

static ALWAYS_INLINE void *gate_enter(ibal_obj_t handle, const struct ibal_class *cls, int *err)
{
	return ctx_pin_as(pin_ctx_for(handle), cls, err);
}

static ALWAYS_INLINE bool gate_admit(ibal_obj_t handle)
{
	return ctx_pin_live(pin_ctx_for(handle));
}

/* Whether the object is live: committed, and not yet destroyed. */
static inline bool gate_is_open(ibal_obj_t handle)
{
	const struct slot *slot = slot_of(handle);

	return slot && slot_is_live(slot, handle);
}

#endif
