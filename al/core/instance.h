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

enum instance_phase {
	INSTANCE_OPEN,
	INSTANCE_FINISHED, /* its on_destroyed has returned; threads and descriptors remain */
	INSTANCE_REAPING,
	INSTANCE_GONE,
	INSTANCE_INHERITED, /* this is a forked child, and the instance is its parent's */
};

/*
 * Work that can wait behind tasks lies in lanes, which take turns by time. All lanes but the first
 * may make slow native calls. Each class's hooks have a lane to themselves while there
 * are enough, so that quick hooks do not queue behind slow ones.
 */
enum {
	LANE_READY, /* closing objects to look at */
	LANE_SLOW_TASKS,
	LANE_FIRST_HOOKS,
	LANES = 12
};

struct lanes {
	struct list queues[LANES];
	unsigned turn;
	uint64_t steps;	       /* that objects have got past */
	size_t hooks;	       /* objects in the lanes of hooks */
	size_t slow;	       /* those, and slow tasks */
	unsigned slow_running; /* threads that are doing such work */
	uint64_t stuck_at;     /* when the latest of them will have been at it for too long */
};

/* How far the dispatcher's own callbacks have outrun teardown. All is zero while it keeps up. */
struct arrears {
	bool behind;	/* the last pass left objects in the lanes */
	bool stalled;	/* the last turn in the lanes took no object a step further */
	size_t created; /* by callbacks while behind, less those that count below */
	size_t owed;	/* destroys that followed such creations, less the objects that have gone */
};

/* Closing objects whose pins cannot be trusted to show until the next barrier. */
struct fencing {
	struct list waiting, batch;
	uint64_t paid_until; /* when the disturbance of earlier barriers will have averaged out */
	uint64_t not_before; /* 0 if the next barrier need not wait */
	bool refused;
};

/* Timers that have expired, and are waiting for what arrived before them. */
struct expiry {
	uint64_t cutoff; /* the time by which they expired; 0 if there are none */
	size_t polls;	 /* that this wave still needs, to have seen every descriptor */
	size_t tasks;	 /* of the last wave, which have yet to start */
	unsigned waves;
	uint64_t wait_until; /* for the tasks that other threads are running; else 0 */
};

struct instance {
	pthread_mutex_t mutex;
	/* Of this memory: one until it is gone, and one for each call inside. */
	_Atomic size_t keep;
	enum instance_phase phase;
	struct object *root;
	struct list index; /* see index.c */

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
	struct arrears arrears;

	struct poller poller;
	struct hash watches; /* tasks, by the number of their watch */
	uint64_t last_watch;
	bool fd_is_out;	       /* the host has asked for the poller's descriptor */
	bool polling;	       /* the leader is in the poller */
	unsigned dispatching;  /* threads inside a pass, asleep or not */
	struct list followers; /* threads that sleep until there is work */
	struct hash waiters;   /* threads that sleep until an object has gone, by its handle */
	pthread_cond_t phase_moved;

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

/* Drops the mutex until the end of the scope, however a callback ends it. */
#define UNLOCKED(of) \
	struct instance *const unlocked ON_EXIT(instance_relock) = (instance_unlock(of), of)

/* If not, the flag and the alarm can wait until a leader is about to sleep. */
static inline bool poller_is_heeded(const struct instance *instance)
{
	return instance->polling || instance->fd_is_out;
}

/* Each call of on_thread_start counts as a pin on the instance, from the open until it returns. */
static inline unsigned pins_of_starting_threads(const struct object *object)
{
	return object == object->instance->root ? object->instance->hooks_unfinished : 0;
}

/* enter.c */

/*
 * The object of any handle, in any state, with its instance locked and kept in memory; or NULL.
 * End with ibal__instance_leave().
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
 * Does a bounded amount of work; with none at hand, it first waits for some, until the deadline at
 * most (0: not at all) or until the awaited object (if not 0) has gone. Returns the pieces done, or
 * -EINTR if a signal came and there were none.
 */
int ibal__dispatch_pass(struct instance *instance, uint64_t deadline, ibal_obj_t awaited);
/* The descriptor for a host, which from now on shows whether there is work. */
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
/* Has a closing object looked at again, unless that will happen anyway. */
void ibal__object_kick(struct object *object);
/* After queueing work. */
void ibal__dispatch_wake(struct instance *instance);
/* Returns false if no thread was following. */
bool ibal__dispatch_wake_follower(struct instance *instance);
/* Wakes the threads that wait for an object, which has gone. */
void ibal__dispatch_wake_waiters(const struct object *object);
void ibal__dispatch_set_alarm(struct instance *instance);
/* After changing the timers. */
void ibal__dispatch_retime(struct instance *instance);
/* Sleeps until the deadline, until awaited (if not 0) has gone, or as a follower until work comes.
 */
void ibal__instance_sleep(struct instance *instance, uint64_t deadline, ibal_obj_t awaited,
			  bool follows);

#endif
