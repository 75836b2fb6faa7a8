/*
 * The lock of the data path. A thread that takes it many times in a row gets the bias, and from
 * then on takes it with plain loads and stores. Any other thread can still take it at any time: it
 * first revokes the bias, which costs one membarrier(). This is the gate's handshake again:
 *
 *	owner		raise its flag; if it is still the owner, enter
 *	revoker		take the plain lock; clear the owner; membarrier(); wait for the flag to
 *drop
 *
 * Each revocation makes the next bias harder to get, so a lock that threads really share stays a
 * plain one. A thread that has to wait is served before the holder can take the lock again.
 */
#ifndef AL_VERBS_BIASED_LOCK_H
#define AL_VERBS_BIASED_LOCK_H

#include "al/core/class_ext.h"
#include "complib/lock.h"

/*
 * A former owner may be about to raise its flag, however long ago it lost the bias. So a flag stays
 * with its thread for good, and only this many different threads can get one lock's bias.
 */
#define BIAS_FLAGS 8

struct biased_lock {
	_Atomic uintptr_t owner; /* a thread's id plus the index of its flag, or 0 */
	atomic_bool flags[BIAS_FLAGS];
	struct lock plain, turnstile;
	bool eager; /* its user has promised one thread at a time */

	/* Under the plain lock. */
	uint32_t streak;	/* acquisitions in a row by the last thread */
	uint32_t streak_needed; /* for the bias; 0 where membarrier() may not be used */
	uintptr_t last, threads[BIAS_FLAGS];
	const void *object;
};

/* What biased_unlock() clears: the owner's flag, or the plain lock. */
typedef atomic_bool *lock_hold;

/* Unique among the living threads, and a multiple of BIAS_FLAGS. */
static ALWAYS_INLINE uintptr_t this_thread(void)
{
	return (uintptr_t)&ibal__pins;
}

/* object is the state of the lock's object. With eager, the first user gets the bias at once. */
void ibal__biased_lock_init(struct biased_lock *lock, const void *object, bool eager);
lock_hold ibal__biased_lock_slow(struct biased_lock *lock, bool seeks_bias);
/* For the control path, which uses a bias that the thread has, and never earns it one. */
lock_hold ibal__biased_lock_briefly(struct biased_lock *lock);

/* Fails unless the thread, which is this_thread(), has the bias. flag is from an earlier hold. */
static ALWAYS_INLINE bool biased_lock_again(struct biased_lock *lock, lock_hold flag,
					    uintptr_t thread)
{
	store_relaxed(flag, true);
	/* Raise before looking; membarrier() makes a full fence of this. */
	atomic_signal_fence(memory_order_seq_cst);
	if (likely((load_acquire(&lock->owner) ^ thread) < BIAS_FLAGS))
		return true;
	store_release(flag, false);
	return false;
}

/* Returns NULL unless the thread has the bias. */
static ALWAYS_INLINE lock_hold biased_lock_try(struct biased_lock *lock, uintptr_t thread)
{
	const uintptr_t index = load_relaxed(&lock->owner) ^ thread;
	atomic_bool *flag;

	if (unlikely(index >= BIAS_FLAGS))
		return NULL;
	flag = &lock->flags[index];
	/* A thread can inherit a dead one's id. TSan does not see libc order the two. */
	if (SANITIZING)
		(void)load_acquire(flag);
	return likely(biased_lock_again(lock, flag, thread)) ? flag : NULL;
}

static ALWAYS_INLINE lock_hold biased_lock_as(struct biased_lock *lock, uintptr_t thread,
					      bool seeks_bias)
{
	lock_hold hold = biased_lock_try(lock, thread);

	return likely(hold) ? hold : ibal__biased_lock_slow(lock, seeks_bias);
}

/* For the data path. The caller has an object pinned, so the barrier reaches its thread. */
static ALWAYS_INLINE lock_hold biased_lock(struct biased_lock *lock)
{
	return biased_lock_as(lock, this_thread(), true);
}

/* The same, for a caller that has this_thread() at hand. */
static ALWAYS_INLINE lock_hold biased_lock_for(struct biased_lock *lock, uintptr_t thread)
{
	return biased_lock_as(lock, thread, true);
}

static ALWAYS_INLINE void biased_unlock(lock_hold hold)
{
	store_release(hold, false);
}

#endif
