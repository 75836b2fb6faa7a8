#include "al/verbs/shortcut.h"

bool ibal__shortcut_find(const struct call *call, struct pin_ctx ctx, struct pin_memo *memo)
{
	const struct slot *slot = slot_of(ctx.handle);
	struct biased_lock *lock;
	lock_guard guard = NULL;
	void *part;

	if (unlikely(!reserved_is_free(ctx, call->entry)) ||
	    unlikely(!reserved_pin(ctx, call->entry, slot)))
		return false;
	part = (char *)slot->state + call->offset;
	lock = likely(slot->cls == call->cls) ? call->lock_of(part) : NULL;
	if (likely(lock))
		guard = biased_lock_try(lock, (uintptr_t)ctx.record);
	*memo = (struct pin_memo){ guard ? ctx.handle : ~ctx.handle, slot, part, guard };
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
