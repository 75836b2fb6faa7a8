/*
 * Named points at which a test can stop a thread, to force one exact interleaving. They compile to
 * nothing unless IBAL_TEST_HOOKS is defined. No lock is held at any of them unless it says so,
 * except that a QP is admitted to its handler under the lock of the CQ.
 */
#ifndef COMPLIB_HOOK_H
#define COMPLIB_HOOK_H

#include <stdbool.h>
#include <stdint.h>

/* Each passes the handle of the object that its comment names. */
enum hook_point {
	HOOK_PIN_CHECKED,   /* any object: seen to be live; the pin is not yet recorded */
	HOOK_PIN_RECORDED,  /* any object: the pin is recorded; the gate is not yet rechecked */
	HOOK_PIN_ERASED,    /* any object: the pin is erased; the gate is not yet checked */
	HOOK_COMMIT,	    /* the new object: its parents are not yet checked again */
	HOOK_TASK_TAKEN,    /* the task's object: the task is dequeued; the object is not pinned */
	HOOK_CQ_EVENT,	    /* the CQ: its event is read, and nothing is pinned yet (any lock) */
	HOOK_CQ_ARMING,	    /* the CQ: found empty, and not yet armed */
	HOOK_BATCH_TAKEN,   /* the QP: completions are dequeued; the handler has not begun */
	HOOK_POST_RECORDED, /* the QP or SRQ: the device is about to be called (post lock) */
	HOOK_POST_DONE,	    /* the QP or SRQ: the device call has just returned (post lock) */
};

/* Whether this is a build for testing, which can afford checks on the data path. */
#if defined(IBAL_TEST_HOOKS) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZING 1
#elif defined(__has_feature)
#define SANITIZING (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define SANITIZING 0
#endif

/* Set while a pool refills a queue, which any thread may do, even on a single_threaded CQ. */
extern _Thread_local bool ibal__refilling;

static inline void note_refilling(bool refilling)
{
	if (SANITIZING)
		ibal__refilling = refilling;
}

#ifdef IBAL_TEST_HOOKS

typedef void hook_fn(enum hook_point point, uint64_t handle);
extern hook_fn *_Atomic ibal__hook;

static inline void test_hook(enum hook_point point, uint64_t handle)
{
	hook_fn *fn = ibal__hook;

	if (fn)
		fn(point, handle);
}

#else

static inline void test_hook(enum hook_point point, uint64_t handle)
{
	(void)point;
	(void)handle;
}

#endif

#endif
