#include "al/verbs/shortcut.h"

bool ibal__shortcut_find(const struct call *call, struct pass pass, struct pin_memo *memo)
{
	const struct slot *slot = slot_of(pass.handle);
	struct biased_lock *lock;
	lock_hold hold = NULL;
	void *part;

	if (unlikely(!pass_is_free(pass, call->entry)) ||
	    unlikely(!pass_try(pass, call->entry, slot)))
		return false;
	part = (char *)slot->state + call->offset;
	lock = likely(slot->cls == call->cls) ? call->lock_of(part) : NULL;
	if (likely(lock))
		hold = biased_lock_try(lock, (uintptr_t)pass.record);
	*memo = (struct pin_memo){ hold ? pass.handle : ~pass.handle, slot, part, hold };
	if (likely(hold))
		return true;
	/*
	 * Leave a contended single_threaded lock to the slow path, which reports the second thread
	 * before it waits.
	 */
	if (unlikely(!lock) || (SANITIZING && lock->eager)) {
		pass_end(pass, call->entry, slot);
		return false;
	}
	memo->hold = ibal__biased_lock_slow(lock, true);
	return true;
}
