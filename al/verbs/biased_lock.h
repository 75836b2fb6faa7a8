/*
 * The lock of the data path. A thread that takes it many times in a row gets the bias, and from
 * then on takes it with plain loads and stores. Any other thread can still take it at any time: it
 * first revokes the bias, which costs one membarrier(). It is the same asymmetric fence as a pin's:
 *
 *	owner		set "inside" in its entry; if "granted" is still set, enter
 *	revoker		take the plain lock; clear "granted"; membarrier(); wait until not "inside"
 *
 * Each revocation makes the next bias harder to get, so a lock that threads really share stays a
 * plain one. A thread that has to wait is served before the holder can take the lock again.
 */
#ifndef AL_VERBS_BIASED_LOCK_H
#define AL_VERBS_BIASED_LOCK_H

#include "al/core/class_ext.h"
#include "complib/lock.h"

/*
 * A former owner may be about to set "inside", however long ago it lost the bias. So an entry
 * belongs to its thread for ever, and only this many different threads can get one lock's bias.
 */
#define BIAS_ENTRIES 8

struct bias_entry {
	struct lock inside;
	atomic_bool granted;
};

struct biased_lock {
	_Atomic uintptr_t owner; /* a thread's id plus the index of its entry, or 0 */
	struct bias_entry entries[BIAS_ENTRIES];
	struct bias_entry plain; /* never granted; its "inside" is the plain lock */
	struct lock turnstile;
	bool eager; /* its user has promised one thread at a time */

	/* Under the plain lock. */
	uint32_t streak;	/* acquisitions in a row by the last thread */
	uint32_t streak_needed; /* to get the bias; 0 if membarrier() may not be used */
	uintptr_t last, threads[BIAS_ENTRIES];
	const void *object;
};

/* What to pass to biased_unlock(): the holder's own entry, or the plain lock's. */
typedef struct bias_entry *lock_guard;

/* Unique among the living threads, and a multiple of BIAS_ENTRIES. */
static ALWAYS_INLINE uintptr_t this_thread(void)
{
	return (uintptr_t)&ibal__pins;
}

/* object is the state of the lock's object. With eager, the first user gets the bias at once. */
void ibal__biased_lock_init(struct biased_lock *lock, const void *object, bool eager);
/* For a thread that has found that it lacks the bias. */
lock_guard ibal__biased_lock_slow(struct biased_lock *lock, bool seeks_bias);
/* biased_lock(), not inlined. */
lock_guard ibal__biased_lock_anew(struct biased_lock *lock);
/*
 * For the control path. It uses the bias if the thread has it, but does not count towards getting
 * it.
 */
lock_guard ibal__biased_lock_briefly(struct biased_lock *lock);

/* Takes the lock if the entry, which is the caller's own, still has the bias. */
static ALWAYS_INLINE bool bias_enter(struct bias_entry *entry)
{
	/* A thread can reuse a dead one's id. TSan does not see libc's ordering of the two. */
	if (SANITIZING)
		(void)load_acquire(&entry->inside.held);
	store_relaxed(&entry->inside.held, true);
	/* Store before loading "granted"; membarrier() turns this into a full fence. */
	atomic_signal_fence(memory_order_seq_cst);
	if (likely(load_acquire(&entry->granted)))
		return true;
	lock_release(&entry->inside);
	return false;
}

/* Returns NULL unless the thread, which is this_thread(), has the bias. */
static ALWAYS_INLINE lock_guard biased_lock_try(struct biased_lock *lock, uintptr_t thread)
{
	const uintptr_t index = load_acquire(&lock->owner) ^ thread;

	if (unlikely(index >= BIAS_ENTRIES) || unlikely(!bias_enter(&lock->entries[index])))
		return NULL;
	return &lock->entries[index];
}

static ALWAYS_INLINE lock_guard biased_lock_as(struct biased_lock *lock, bool seeks_bias)
{
	lock_guard guard = biased_lock_try(lock, this_thread());

	return likely(guard) ? guard : ibal__biased_lock_slow(lock, seeks_bias);
}

/* For the data path. The caller has an object pinned, so the barrier reaches its thread. */
static ALWAYS_INLINE lock_guard biased_lock(struct biased_lock *lock)
{
	return biased_lock_as(lock, true);
}

/*
 * The same, but faster, for a thread that has just unlocked with this value. "by_bias" says that
 * the value is known not to be the plain lock's.
 */
static ALWAYS_INLINE lock_guard biased_lock_again(struct biased_lock *lock, lock_guard guard,
						  const bool by_bias)
{
	if ((by_bias || likely(load_relaxed(&guard->granted))) && likely(bias_enter(guard)))
		return guard;
	return ibal__biased_lock_anew(lock);
}

static ALWAYS_INLINE void biased_unlock(lock_guard guard)
{
	lock_release(&guard->inside);
}

#endif
