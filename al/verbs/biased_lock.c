#include "al/verbs/biased_lock.h"

/*
 * With these, a lock's first three revocations are at least 64, 512 and 4,096 acquisitions apart.
 */
#define FIRST_STREAK 64
#define STREAK_GROWTH 8
#define LONGEST_STREAK (UINT32_C(1) << 17)

_Static_assert(_Alignof(struct pin_record) >= BIAS_ENTRIES, "a thread's id needs zero low bits");

void ibal__biased_lock_init(struct biased_lock *lock, const void *object, bool eager)
{
	lock->object = object;
	lock->eager = eager;
	if (ibal__fences_are_asymmetric(object))
		lock->streak_needed = eager ? 1 : FIRST_STREAK;
}

static COLD void revoke_bias(struct biased_lock *lock)
{
	struct bias_entry *entry = &lock->entries[load_relaxed(&lock->owner) % BIAS_ENTRIES];

	store_relaxed(&lock->owner, 0);
	atomic_store(&entry->granted, false);
	/* After the barrier, either the owner sees the revocation, or we see it inside. */
	for (unsigned tries = 0; ibal__fence_all_threads(lock->object); tries++)
		ibal__give_way(tries);
	for (unsigned tries = 0; load_acquire(&entry->inside.held); tries++)
		ibal__give_way(tries);
	lock->streak_needed = min_u32(lock->streak_needed * STREAK_GROWTH, LONGEST_STREAK);
}

static COLD void grant_bias(struct biased_lock *lock, uintptr_t thread)
{
	lock->streak = 0;
	for (size_t i = 0; i < BIAS_ENTRIES; i++) {
		if (!lock->threads[i] || lock->threads[i] == thread) {
			lock->threads[i] = thread;
			store_relaxed(&lock->entries[i].granted, true);
			store_release(&lock->owner, thread + i);
			return;
		}
	}
}

/*
 * A waiter holds the turnstile, so the lock's holder cannot release it and take it straight back.
 */
static COLD void wait_in_line(struct biased_lock *lock)
{
	lock_acquire(&lock->turnstile);
	lock_acquire(&lock->plain.inside);
	lock_release(&lock->turnstile);
}

lock_guard ibal__biased_lock_slow(struct biased_lock *lock, bool seeks_bias)
{
	const uintptr_t thread = this_thread();

	if (unlikely(load_relaxed(&lock->turnstile.held)) ||
	    unlikely(!lock_try(&lock->plain.inside)))
		wait_in_line(lock);
	if (lock->streak_needed) {
		if (unlikely(load_relaxed(&lock->owner)))
			revoke_bias(lock);
		if (lock->last != thread) {
			lock->last = thread;
			lock->streak = 0;
		}
		if (seeks_bias && unlikely(++lock->streak >= lock->streak_needed))
			grant_bias(lock, thread);
	}
	return &lock->plain;
}

lock_guard ibal__biased_lock_anew(struct biased_lock *lock)
{
	return biased_lock(lock);
}

lock_guard ibal__biased_lock_briefly(struct biased_lock *lock)
{
	/*
	 * Register the thread, so that the barrier reaches it. Even one that has never pinned can
	 * have the bias, by reusing a dead thread's id.
	 */
	ibal__record_register();
	return biased_lock_as(lock, false);
}
