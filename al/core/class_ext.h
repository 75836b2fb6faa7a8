/*
 * All that the library's own classes use beyond <ibal/class.h>. Code outside al/core/ includes no
 * other header of the core. Nothing here lets a class do what a user's class cannot:
 *
 *  - gate.h has ibal_pin_as(), ibal_callback_begin() and ibal_unpin() as inline functions, for the
 *    data path, and forms of them that skip the searches;
 *  - error.h has the error messages that many calls share;
 *  - an instance's class lets a call check that a handle is an ibal_t;
 *  - an instance's index is a faster ibal_obj_list(), which walks only the indexed children, and
 *    which can wake a task when it grows;
 *  - a log follower keeps a copy of ibal_log_enabled() up to date, for the data path;
 *  - the gate's asymmetric fence is available for a class's own synchronization;
 *  - an instance's slabs, and a pointer in the slot, only save cache misses;
 *  - TASK_SLOW changes only when a task runs.
 */
#ifndef AL_CORE_CLASS_EXT_H
#define AL_CORE_CLASS_EXT_H

#include <ibal/class.h>

#include "al/core/error.h"
#include "al/core/gate.h"
#include "complib/list.h"
#include "complib/slab.h"

extern const struct ibal_class ibal__instance_class;

/* The slabs of an object's instance. Free each block in the release hook at the latest. */
struct slabs *ibal__slabs_of(const void *state);
/* ibal_obj_new(), with memory from those slabs, of kind 0. It does not check its arguments. */
int ibal__obj_new_packed(const struct ibal_class *cls, const ibal_obj_t *parents, unsigned count,
			 const struct ibal_obj_attr *attr, void **state);
/* Before the commit: sets slot->part, so that a call can reach it without reading the state. */
void ibal__obj_set_part(const void *state, void *part);

struct index_entry {
	struct list link;
	void *state;
};

/* Add an object before its commit or abort, and remove it in its release hook. */
void ibal__index_add(struct index_entry *entry, void *state);
void ibal__index_remove(struct index_entry *entry);
/* Stores up to room handles of one class's live objects, oldest first, from state's instance. */
int ibal__index_list(const void *state, const struct ibal_class *cls, ibal_obj_t *list, int room);

struct index_follower {
	struct index_entry entry; /* for ibal__index_remove() */
	struct ibal_task *task;
	atomic_bool news; /* for the task to clear */
};

/* From now on, each ibal__index_announce() sets follower->news and defers the task. */
void ibal__index_follow(struct index_follower *follower, void *state, struct ibal_task *task);
/* Says that an object of the index has been committed. It ignores an instance that is closing. */
void ibal__index_announce(ibal_t al);

struct log_follower {
	struct list link;
	void *state;
	void (*fn)(void *state);
};

/*
 * Calls fn now and after each ibal_set_log_level(), on the caller's thread and under the instance's
 * mutex. So fn may call ibal_log_enabled() and store the answer, but must take no lock.
 */
void ibal__log_follow(struct log_follower *follower, void *state, void (*fn)(void *state));
/* Call it in the release hook at the latest. It ignores a follower that is still zeroed. */
void ibal__log_unfollow(struct log_follower *follower);
/* ibal_log() at IBAL_LOG_TRACE, whatever the instance's level. */
void ibal__trace(const void *state, const char *format, ...) __attribute__((format(printf, 2, 3)));

/*
 * A flag for ibal_task_init(): the task may make slow native calls. It then shares time with
 * closing and teardown hooks, at a lower priority than other tasks, for which one dispatcher thread
 * is kept free.
 */
#define TASK_SLOW (1U << 31)

/*
 * Whether the fast side of an asymmetric fence may be just a compiler barrier. If not, it must be a
 * real fence. The answer is fixed when the object's instance is opened.
 */
bool ibal__fences_are_asymmetric(const void *state);
/*
 * The slow side of an asymmetric fence. When it returns 0, every thread that has ever pinned an
 * object has executed a full fence since the call began, or else uses real fences. It returns
 * -errno only if no kind of barrier works in this process. Any thread may call it, under any lock
 * except the core's.
 */
int ibal__fence_all_threads(const void *state);

#endif
