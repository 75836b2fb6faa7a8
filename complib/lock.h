/*
 * A spinlock for short sections of the data path: one atomic instruction to take, and a plain store
 * to release. A waiter spins, then yields, then sleeps, so a preempted holder always gets to run.
 * Zero is unlocked, and there is nothing to destroy.
 */
#ifndef COMPLIB_LOCK_H
#define COMPLIB_LOCK_H

#include <stdbool.h>

#include "complib/util.h"

struct lock {
	atomic_bool held;
};

void ibal__lock_contended(struct lock *lock);
/* Backs off while another thread finishes a short step: yields, or after many tries sleeps. */
void ibal__give_way(unsigned tries);

static inline bool lock_try(struct lock *lock)
{
	return !atomic_exchange_explicit(&lock->held, true, memory_order_acquire);
}

static inline void lock_acquire(struct lock *lock)
{
	if (unlikely(!lock_try(lock)))
		ibal__lock_contended(lock);
}

static inline void lock_release(struct lock *lock)
{
	store_release(&lock->held, false);
}

#endif
