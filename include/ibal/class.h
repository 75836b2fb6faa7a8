/*
 * Defining new kinds of object. A class gives an object private state and hooks into its teardown.
 * Tasks give it deferred calls, timers and watched descriptors, which stop when it is destroyed.
 * Every object of the library is built this way.
 *
 * Calls that take a "state" pointer do not validate it. Use them only while the object cannot have
 * been freed: before the commit, under a pin or a reference, in its hooks and tasks, or on behalf
 * of an object that depends on it.
 */
#ifndef IBAL_CLASS_H
#define IBAL_CLASS_H

#include <ibal/obj.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ibal_dumper;

/*
 * The hooks are optional, and are called with no lock held. Apart from dump, one object's hooks
 * never overlap. They also run for an aborted object, so they must cope with half-built state.
 */
struct ibal_class {
	const char *name; /* "qp": shown in dumps, logs and errors */
	size_t size;	  /* of the state, which starts zeroed */
	/* Called once, after the last pin and task have ended, just before on_closing. */
	void (*closing)(void *state);
	/*
	 * Called when no reference remains, and no object that was made from this one. Return 0
	 * when done, or the result of ibal_obj_wait() to be called again. Any other error is logged
	 * with ibal_last_error(), and the hook is retried at growing intervals. It must not block.
	 */
	int (*teardown)(void *state);
	/* The last hook, just before on_destroyed: free what dump reads. */
	void (*release)(void *state);
	/* Adds fields to a dump. Any thread may call it, at any time from commit to release. */
	void (*dump)(void *state, struct ibal_dumper *dumper);
	/* Follows "waits for 1 reference" in dumps and timeouts. NULL: "a missing ibal_put?". */
	const char *reference_hint;
};

#define IBAL_MAX_PARENTS 8

/*
 * Allocates an object that depends on each of the parents (at least one; repeats count once) and on
 * attr->owner, and keeps them valid. Nobody can pin it until ibal_obj_commit(), but it can already
 * be a parent. End with exactly one commit or abort.
 */
IBAL_MUST_CHECK int ibal_obj_new(const struct ibal_class *cls, const ibal_obj_t *parents,
				 unsigned count, const struct ibal_obj_attr *attr, void **state);

/*
 * Stores the handle in *obj and makes the object live; from then on anyone may destroy it, so do
 * not touch the state afterwards. If a parent is closing, it aborts the object and gives -ESTALE.
 */
IBAL_MUST_CHECK int ibal_obj_commit(void *state, ibal_obj_t *obj);

/*
 * Destroys an object that was never committed. Its class's hooks run, at once if there is nothing
 * to wait for, but on_closing and on_destroyed do not. ibal_last_error() is preserved.
 */
void ibal_obj_abort(void *state);

/*
 * For a creating call that fails: destroys an object that it has already created, such as a QP.
 * Unlike ibal_destroy(), it runs that object's hooks and callbacks at once if there is nothing to
 * wait for, so discard dependents first. It ignores 0 and stale handles, and preserves
 * ibal_last_error().
 */
void ibal_obj_discard(ibal_obj_t obj);

ibal_obj_t ibal_obj_handle(const void *state);
void *ibal_obj_context(const void *state);
/*
 * A name for messages: qp "uplink", or qp 0x100000007. The string stays valid during this thread's
 * next four calls of this function.
 */
const char *ibal_obj_name(const void *state);

/*
 * Like ibal_pin(), but checks the class (else -EBADF) and gives the state. End with ibal_unpin().
 */
IBAL_MUST_CHECK int ibal_pin_as(ibal_obj_t obj, const struct ibal_class *cls, void **state);

/*
 * Like ibal_tryget(), but checks the class and gives the state. It also succeeds on a closing
 * object that still has a reference, or that this thread has pinned. End with ibal_put().
 */
IBAL_MUST_CHECK int ibal_hold_as(ibal_obj_t obj, const struct ibal_class *cls, void **state);

/*
 * Brackets a callback to the user that receives the handle. ibal_callback_begin() pins the object
 * only if it is live, even under a pin, and leaves ibal_last_error() alone. If it returns true,
 * call the user and then ibal_callback_end().
 */
IBAL_MUST_CHECK bool ibal_callback_begin(ibal_obj_t obj);
void ibal_callback_end(ibal_obj_t obj);

/*
 * Stores up to room handles of the live objects of one class that depend directly on parent,
 * oldest first, and returns how many there are.
 */
IBAL_MUST_CHECK int ibal_obj_list(ibal_obj_t parent, const struct ibal_class *cls, ibal_obj_t *list,
				  int room);

/*
 * A teardown hook returns this to be called again: after ibal_obj_resume(), or after delay_ms
 * unless that is negative. "what" completes "waits for ..." in dumps. It is not copied, so it must
 * stay valid.
 */
int ibal_obj_wait(void *state, int delay_ms, const char *what);
/* Makes the teardown hook run again soon, even if it is running now. Harmless at other times. */
void ibal_obj_resume(void *state);

/* Why a task runs. Several reasons can come in one call. */
enum ibal_task_reason {
	IBAL_TASK_READABLE = 1 << 0, /* an error or a hang-up counts as readable and writable */
	IBAL_TASK_WRITABLE = 1 << 1,
	IBAL_TASK_DEFERRED = 1 << 2,
	IBAL_TASK_TIMER = 1 << 3,
};

enum ibal_task_flag {
	/* Keep running while the object is closing, until its teardown hook is due. */
	IBAL_TASK_WHILE_CLOSING = 1 << 0,
};

typedef void ibal_task_fn(void *arg, unsigned reasons);

/*
 * A function that the dispatcher calls for an object, never on two threads at once. It runs only
 * between the commit and the destroy, with the object pinned. The struct must stay valid until the
 * object's teardown hook. The calls below do not validate the task, and do nothing once it has
 * stopped. They never call back, so they are safe under your locks.
 */
struct ibal_task {
	uint64_t opaque[16];
};

void ibal_task_init(struct ibal_task *task, void *state, unsigned flags, ibal_task_fn *fn,
		    void *arg);
/* Runs the task soon. Calls made before it starts are merged. */
void ibal_task_defer(struct ibal_task *task);
/* Runs the task once after delay_ms, in place of any earlier timer. A negative delay cancels. */
void ibal_task_set_timer(struct ibal_task *task, int delay_ms);
/*
 * Runs the task for as long as fd is IBAL_TASK_READABLE or IBAL_TASK_WRITABLE, in place of any
 * earlier watch; a run can be spurious. reasons = 0 ends the watch, and cannot fail. Close fd only
 * after that, or once the task has stopped. An instance can watch a descriptor only once.
 */
int ibal_task_watch(struct ibal_task *task, int fd, unsigned reasons);

/* Sets ibal_last_error(), which may be among the arguments, and returns err. */
int ibal_set_error(int err, const char *format, ...) IBAL_PRINTF(2, 3);

/* Calls on_log with a line that starts with the object's name. Do not call it under a lock. */
void ibal_log(const void *state, enum ibal_log_level level, const char *format, ...)
	IBAL_PRINTF(3, 4);
bool ibal_log_enabled(const void *state, enum ibal_log_level level);

/* For a dump hook. */
void ibal_dump_number(struct ibal_dumper *dumper, const char *key, uint64_t value);
void ibal_dump_string(struct ibal_dumper *dumper, const char *key, const char *value);

#ifdef __cplusplus
}
#endif

#endif
