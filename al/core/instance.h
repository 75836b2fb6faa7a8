/*
 * An instance: one graph of objects under one mutex, and the queues of its dispatcher.
 *
 * The mutex is never held across a callback, a hook or a device call. Only the locks of the slot
 * table and of the pin records are taken under it, so it can be taken under any other.
 */
#ifndef AL_CORE_INSTANCE_H
#define AL_CORE_INSTANCE_H

#include <pthread.h>

#include "al/core/callback.h"
#include "al/core/class_ext.h"
#include "al/core/object.h"
#include "complib/hash.h"
#include "complib/heap.h"
#include "complib/poller.h"
#include "complib/slab.h"

enum instance_phase {
	INSTANCE_OPEN,
	INSTANCE_FINISHED, /* its on_destroyed has returned; threads and descriptors remain */
	INSTANCE_REAPING,
	INSTANCE_GONE,
	INSTANCE_INHERITED, /* this is a forked child, and the instance is its parent's */
};

/*
 * Work that has lower priority than tasks is kept in queues called lanes, which are served
 * round-robin in time slices. Work in any lane but the first may make slow native calls. As long as
 * there are enough lanes, each class's hooks get their own, so that quick hooks do not queue behind
 * slow ones.
 */
enum {
	LANE_READY, /* closing objects that may be able to advance */
	LANE_SLOW_TASKS,
	LANE_FIRST_HOOKS,
	LANES = 12
};

struct lanes {
	struct list queues[LANES];
	unsigned turn;
	uint64_t steps;	       /* total destroy steps completed, to detect progress */
	size_t hooks;	       /* objects in the lanes from LANE_FIRST_HOOKS on */
	size_t slow;	       /* those objects, plus the slow tasks */
	unsigned slow_running; /* threads that are doing such work */
	uint64_t stuck_at;     /* when the last of them to start will count as blocked */
};

/*
 * How far teardown lags behind the objects that the dispatcher's own callbacks create and destroy.
 * All zero while it keeps up.
 */
struct backlog {
	bool behind;  /* the last pass left objects in the lanes */
	bool stalled; /* the last work in the lanes advanced no object */
	/* objects that callbacks created while behind, less those moved to "owed" */
	size_t created;
	/* destroys that followed such creations, less the teardowns finished since */
	size_t owed;
};

/* Closing objects that need a barrier before all pins on them are certain to be visible. */
struct fencing {
	struct list waiting, batch;
	/* for the rate limit: when the cost of earlier barriers will be paid off */
	uint64_t paid_until;
	uint64_t not_before; /* 0 if the next barrier need not wait */
	bool refused;
};

/* Expired timers, which wait until the events that arrived before them have been handled. */
struct expiry {
	uint64_t cutoff; /* the time by which they expired; 0 if there are none */
	size_t polls;	 /* polls that this round still needs, to have seen every descriptor */
	size_t tasks;	 /* tasks of the last round that have yet to start */
	unsigned rounds;
	uint64_t wait_until; /* time limit for the tasks that other threads are running; else 0 */
};

struct instance {
	pthread_mutex_t mutex;
	/*
	 * Reference count of this struct: one until INSTANCE_GONE, and one for each call in
	 * progress.
	 */
	_Atomic size_t keep;
	enum instance_phase phase;
	struct object *root;
	struct list index, index_followers; /* see index.c */

	/* Fixed at the open. */
	enum pin_mode pin_mode;
	void (*on_log)(enum ibal_log_level level, const char *line, void *context);
	void (*on_thread_start)(unsigned index, void *context);
	void *context;

	_Atomic enum ibal_log_level log_level; /* read without the mutex */
	struct list log_followers;

	struct list due; /* tasks to run */
	size_t due_count;
	unsigned tasks_running;
	struct heap timers;
	struct expiry expiry;
	struct fencing fencing;
	struct lanes lanes;
	struct backlog backlog;

	struct poller poller;
	struct hash watches; /* tasks, by the number of their watch */
	uint64_t last_watch;
	bool fd_exported;      /* the application has called ibal_fd() */
	bool polling;	       /* the leader is in the poller */
	unsigned dispatching;  /* threads inside a pass, asleep or not */
	struct list followers; /* threads that sleep until there is work */
	struct hash waiters;   /* threads that sleep until an object has gone, by its handle */
	pthread_cond_t phase_moved;

	struct slabs slabs; /* it has a lock of its own */
	struct ibal_counters counters;
	unsigned thread_count;
	unsigned hooks_begun, hooks_unfinished; /* calls of on_thread_start */
	pthread_t threads[];
};

static inline void instance_lock(struct instance *instance)
{
	pthread_mutex_lock(&instance->mutex);
}

static inline void instance_unlock(struct instance *instance)
{
	pthread_mutex_unlock(&instance->mutex);
}

/* For ON_EXIT(). */
static inline void instance_relock(struct instance *const *instance)
{
	instance_lock(*instance);
}

/* Drops the mutex until the end of the scope, even if an exception ends it. */
#define UNLOCKED(of) \
	struct instance *const unlocked ON_EXIT(instance_relock) = (instance_unlock(of), of)

/*
 * Whether any thread may be waiting on the poller's descriptor. If not, updates of the flag and the
 * alarm can be deferred until a leader is about to sleep.
 */
static inline bool poller_has_waiter(const struct instance *instance)
{
	return instance->polling || instance->fd_exported;
}

/* Each call of on_thread_start counts as a pin on the instance, from the open until it returns. */
static inline unsigned pins_of_starting_threads(const struct object *object)
{
	return object == object->instance->root ? object->instance->hooks_unfinished : 0;
}

/* enter.c */

/*
 * Returns the handle's object, in any state, with its instance locked and referenced; or NULL. End
 * with ibal__instance_leave().
 */
struct object *ibal__object_enter(ibal_obj_t handle);
/* The same in two steps. During the first, the caller keeps the slot from being freed. */
struct instance *ibal__instance_keep(const struct slot *slot);
struct object *ibal__object_enter_kept(struct instance *instance, ibal_obj_t handle);
void ibal__instance_leave(struct instance *instance);

/* For ON_EXIT(). */
static inline void instance_leave_at_exit(struct instance *const *instance)
{
	ibal__instance_leave(*instance);
}

/* With the mutex held: the handle's object, if it is in this instance. */
struct object *ibal__object_find(const struct instance *instance, ibal_obj_t handle);

/* instance.c */

/* With the mutex held, once the instance has finished: ends its threads and descriptors. */
void ibal__instance_reap(struct instance *instance);

/* dispatch.c: the mutex is held. */

/*
 * Does a bounded amount of work. If there is none, it first waits for some, until the deadline (0:
 * no wait) or until the awaited object (if not 0) is gone. Returns the number of work items done,
 * or -EINTR if a signal arrived and there were none.
 */
int ibal__dispatch_pass(struct instance *instance, uint64_t deadline, ibal_obj_t awaited);
/*
 * Returns the descriptor for ibal_fd(), and from now on keeps it readable whenever there is work.
 */
int ibal__dispatch_fd(struct instance *instance);

/* wake.c: the mutex is held. */

/* Whether slow work must wait, so that one dispatcher thread stays free for tasks. */
static inline bool slow_work_is_at_its_limit(const struct instance *instance)
{
	return instance->thread_count > 1 &&
	       instance->lanes.slow_running >= instance->thread_count - 1;
}

/* Queues a closing object that is on no queue, in the lane for its step. */
void ibal__object_enqueue(struct object *object);
/* Queues a closing object to be rechecked, unless it is queued or being advanced already. */
void ibal__object_kick(struct object *object);
/* After queueing work. */
void ibal__dispatch_wake(struct instance *instance);
/* Returns false if no follower was asleep. */
bool ibal__dispatch_wake_follower(struct instance *instance);
/* Wakes the threads that wait for an object, which has gone. */
void ibal__dispatch_wake_waiters(const struct object *object);
void ibal__dispatch_set_alarm(struct instance *instance);
/* After changing the timers. */
void ibal__dispatch_retime(struct instance *instance);
/*
 * Sleeps until the deadline, or until awaited (if not 0) is gone, or if "follows" is set, until
 * there is work.
 */
void ibal__instance_sleep(struct instance *instance, uint64_t deadline, ibal_obj_t awaited,
			  bool follows);

#endif
