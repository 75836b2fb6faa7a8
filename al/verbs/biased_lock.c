#include "al/verbs/biased_lock.h"

/*
 * With these, a lock's first three revocations come 64, 512 and 4,096 acquisitions apart at
 * least.
 */
#define FIRST_STREAK 64
#define STREAK_GROWTH 8
#define LONGEST_STREAK (UINT32_C(1) << 17)

_Static_assert(_Alignof(struct pin_record) >= BIAS_FLAGS, "a thread's id needs zero low bits");

void ibal__biased_lock_init(struct biased_lock *lock, const void *object, bool eager)
{
	lock->object = object;
	lock->eager = eager;
	if (ibal__fences_are_asymmetric(object))
		lock->streak_needed = eager ? 1 : FIRST_STREAK;
}

static COLD void revoke_bias(struct biased_lock *lock)
{
	const atomic_bool *flag = &lock->flags[atomic_exchange(&lock->owner, 0) % BIAS_FLAGS];

	/*
	 * After the barrier, either the owner sees that it has lost the bias, or we see its
	 * flag.
	 */
	for (unsigned tries = 0; ibal__fence_all_threads(lock->object); tries++)
		ibal__give_way(tries);
	for (unsigned tries = 0; load_acquire(flag); tries++)
		ibal__give_way(tries);
	lock->streak_needed = min_u32(lock->streak_needed * STREAK_GROWTH, LONGEST_STREAK);
}

static COLD void grant_bias(struct biased_lock *lock, uintptr_t thread)
{
	lock->streak = 0;
	for (size_t i = 0; i < BIAS_FLAGS; i++) {
		if (!lock->threads[i] || lock->threads[i] == thread) {
			lock->threads[i] = thread;
			store_relaxed(&lock->owner, thread + i);
			return;
		}
	}
}

/* A waiter holds the turnstile, so the holder cannot release the lock and take it straight back. */
static COLD void wait_in_line(struct biased_lock *lock)
{
	lock_acquire(&lock->turnstile);
	lock_acquire(&lock->plain);
	lock_release(&lock->turnstile);
}

lock_hold ibal__biased_lock_slow(struct biased_lock *lock, bool seeks_bias)
{
	if (unlikely(load_relaxed(&lock->turnstile.held)) || unlikely(!lock_try(&lock->plain)))
		wait_in_line(lock);
	if (lock->streak_needed) {
		const uintptr_t thread = this_thread();

		if (unlikely(load_relaxed(&lock->owner)))
			revoke_bias(lock);
		if (lock->last != thread) {
			lock->last = thread;
			lock->streak = 0;
		}
		if (seeks_bias && unlikely(++lock->streak >= lock->streak_needed))
			grant_bias(lock, thread);
	}
	return &lock->plain.held;
}

lock_hold ibal__biased_lock_briefly(struct biased_lock *lock)
{
	return biased_lock_as(lock, this_thread(), false);
}
