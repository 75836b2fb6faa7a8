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
	/* The part's lock; or NULL if the call is not for this object, once and for all. */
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

/* shortcut_enter() for a thread that has no memo of the handle. It fills in that one. */
bool ibal__shortcut_find(const struct call *call, struct pass pass, struct pin_memo *memo);

static ALWAYS_INLINE bool shortcut_recall(const struct call *call, struct pass pass,
					  struct pin_memo *memo)
{
	if (unlikely(!pass_recall(pass, call->entry, memo)))
		return false;
	if (likely(seat_enter(memo->hold)))
		return true;
	ibal__pass_forget(call->entry, memo);
	return false;
}

/*
 * Pins the object and takes the lock. The result has the slot, the part and the hold, until the
 * next such call. End with biased_unlock() and pass_end(). After NULL the thread holds nothing and
 * has set no error, and the caller must go the general way.
 */
static ALWAYS_INLINE const struct pin_memo *shortcut_enter(const struct call *call,
							   struct pass pass)
{
	struct pin_memo *memo =
		&pass.record->memos[call->first_memo + pass.handle % call->memo_count];

	/* Or the compiler works the address out again for each field. */
	__asm__("" : "+r"(memo));
	if (call->entry != PASS_FOR_LEAF && unlikely(!pass_is_free(pass, call->entry)))
		return NULL;
	assume(memo);
	if (likely(shortcut_recall(call, pass, memo)) || ibal__shortcut_find(call, pass, memo))
		return memo;
	return NULL;
}

#endif
