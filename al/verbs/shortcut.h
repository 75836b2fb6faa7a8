/*
 * The fast entry into a data-path call: pins the object, and takes the call's lock.
 *
 * Getting from a handle to its lock takes five dependent loads, and a driver's doorbell fence keeps
 * the processor from starting them early. So a thread caches the result for each recent handle
 * whose lock is biased to it, in a "memo". No handle is issued twice, so a memo needs no
 * invalidation: it is correct as long as the pin succeeds and the thread still has the bias, and
 * both are checked on every use.
 */
#ifndef AL_VERBS_SHORTCUT_H
#define AL_VERBS_SHORTCUT_H

#include "al/verbs/biased_lock.h"

/* Each call has memos of its own, so a hit also proves the handle's class. */
struct call {
	const struct ibal_class *cls;
	/* What the call works on. */
	void *(*part_of)(const struct slot *slot);
	/* The part's lock; or NULL if the call can never apply to this object. */
	struct biased_lock *(*lock_of)(void *part);
	/* The libibverbs object that the call goes to. */
	void *(*native_of)(const void *part);
	enum reserved_entry entry;
	unsigned first_memo, memo_count;
};

#define MEMOS_OF_SENDS .first_memo = 0, .memo_count = 32
#define MEMOS_OF_RECVS .first_memo = 32, .memo_count = 16
#define MEMOS_OF_SRQS .first_memo = 48, .memo_count = 4
#define MEMOS_OF_PROCESS .first_memo = 52, .memo_count = 4
#define MEMOS_OF_POLL .first_memo = 56, .memo_count = 4

_Static_assert(PIN_MEMOS == 60, "the ranges above are to fill the thread's memos");

/* shortcut_enter() for a thread that has no memo of the handle. It fills in this memo. */
static ALWAYS_INLINE bool shortcut_find(const struct call *call, struct pin_ctx ctx,
					struct pin_memo *memo)
{
	const struct slot *slot = slot_of(ctx.handle);
	struct biased_lock *lock = NULL;
	lock_guard guard = NULL;
	void *part = NULL;

	if (unlikely(!reserved_is_free(ctx, call->entry)) ||
	    unlikely(!reserved_pin(ctx, call->entry, slot)))
		return false;
	if (likely(slot->cls == call->cls)) {
		part = call->part_of(slot);
		lock = call->lock_of(part);
	}
	if (likely(lock))
		guard = biased_lock_try(lock, (uintptr_t)ctx.record);
	*memo = (struct pin_memo){ guard ? ctx.handle : ~ctx.handle, slot, part,
				   lock ? call->native_of(part) : NULL, guard };
	if (likely(guard))
		return true;
	/*
	 * Leave a contended single_threaded lock to the slow path, which reports the second thread
	 * before it waits.
	 */
	if (unlikely(!lock) || (SANITIZING && lock->eager)) {
		reserved_unpin(ctx, call->entry, slot);
		return false;
	}
	memo->guard = ibal__biased_lock_slow(lock, true);
	return true;
}

static ALWAYS_INLINE bool shortcut_recall(const struct call *call, struct pin_ctx ctx,
					  struct pin_memo *memo)
{
	if (unlikely(!reserved_pin_cached(ctx, call->entry, memo)))
		return false;
	if (likely(bias_enter(memo->guard)))
		return true;
	ibal__memo_forget(call->entry, memo);
	return false;
}

/*
 * Pins the object and takes the lock. The memo that it returns is valid until the next such call.
 * End with biased_unlock() and reserved_unpin(). If it returns NULL, the thread has no pin or lock,
 * no error is set, and the caller must take the slow path. Without may_search it succeeds only by
 * a memo, and so only with the bias.
 */
static ALWAYS_INLINE const struct pin_memo *
shortcut_enter(const struct call *call, struct pin_ctx ctx, const bool may_search)
{
	struct pin_memo *memo =
		&ctx.record->memos[call->first_memo + ctx.handle % call->memo_count];

	hide_origin(memo);
	if (call->entry != ENTRY_FOR_LEAF && unlikely(!reserved_is_free(ctx, call->entry)))
		return NULL;
	assume(memo);
	if (likely(shortcut_recall(call, ctx, memo)) ||
	    (may_search && shortcut_find(call, ctx, memo)))
		return memo;
	return NULL;
}

#endif
