/*
 * The way into a call of the data path: the pin, and then the call's lock.
 *
 * From a handle to a held lock is a chain of five dependent loads, and a driver's doorbell fence
 * keeps the processor from starting on it early. So a thread remembers where each of its recent
 * handles led, if it has the bias. No handle is issued twice, so the memo needs no invalidation: it
 * is right for as long as the pin holds and the thread is the lock's owner, and both are checked
 * each time.
 */
#ifndef AL_VERBS_SHORTCUT_H
#define AL_VERBS_SHORTCUT_H

#include "al/verbs/biased_lock.h"

/* Each call has memos of its own, so a hit also proves the handle's class. */
struct call {
	const struct ibal_class *cls;
	size_t offset; /* in the object's state, of the part that the call works on */
	bool (*accepts)(
		const void *part); /* whether the call is for this object, once and for all */
	struct biased_lock *(*lock_of)(void *part);
	enum pass_entry entry;
	unsigned first_memo, memo_count;
};

#define MEMOS_OF_SENDS .first_memo = 0, .memo_count = 32
#define MEMOS_OF_RECVS .first_memo = 32, .memo_count = 16
#define MEMOS_OF_SRQS .first_memo = 48, .memo_count = 4
#define MEMOS_OF_PROCESS .first_memo = 52, .memo_count = 4
#define MEMOS_OF_POLL .first_memo = 56, .memo_count = 4

_Static_assert(PIN_MEMOS == 60, "the ranges above are to fill the thread's memos");

/* The general way looks for a second thread first: after the wait, the first would have left. */
static ALWAYS_INLINE void *enter_without_bias(const struct call call, struct pass pass, void *part,
					      lock_hold *hold)
{
	if (SANITIZING && call.lock_of(part)->eager) {
		pass_end_at_once(pass, call.entry);
		return NULL;
	}
	*hold = ibal__biased_lock_slow(call.lock_of(part), true);
	return part;
}

/*
 * Pins the object and takes the lock, and returns the part. After NULL it holds neither and has set
 * no error, and the caller must go the general way. End with pass_end() or pass_end_at_once().
 */
static ALWAYS_INLINE void *shortcut_enter(const struct call call, struct pass pass, lock_hold *hold)
{
	struct pin_memo *memo =
		&pass.record->memos[call.first_memo + pass.handle % call.memo_count];
	const uintptr_t thread = (uintptr_t)pass.record;
	const struct slot *slot;
	void *part;

	if (likely(pass_recall(pass, call.entry, memo))) {
		part = memo->part;
		*hold = memo->flag;
		if (unlikely(!biased_lock_again(call.lock_of(part), *hold, thread)))
			return enter_without_bias(call, pass, part, hold);
		return part;
	}
	slot = slot_of(pass.handle);
	if (unlikely(!pass_try(pass, call.entry, slot)))
		return NULL;
	part = (char *)slot->state + call.offset;
	if (unlikely(slot->cls != call.cls) || unlikely(!call.accepts(part))) {
		pass_end_at_once(pass, call.entry);
		return NULL;
	}
	*hold = biased_lock_try(call.lock_of(part), thread);
	if (unlikely(!*hold))
		return enter_without_bias(call, pass, part, hold);
	*memo = (struct pin_memo){ pass.handle, slot, part, *hold };
	return part;
}

#endif
