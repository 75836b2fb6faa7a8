/*
 * An instance: one graph of objects under one mutex, and the queues of its dispatcher.
 *
 * The mutex is never held across a callback, a hook or a device call. Only the locks of the slot
 * table and of the pin records are taken under it, so it can be taken under any other.
 */
#ifndef AL_CORE_INSTANCE_H
#define AL_CORE_INSTANCE_H

#include <pthread.h>

#include "al/core/class_ext.h"
#include "al/core/object.h"
#include "complib/heap.h"
#include "complib/poller.h"

enum instance_phase {
	INSTANCE_OPEN,
	INSTANCE_FINISHED, /* its on_destroyed has returned; threads and descriptors remain */
	INSTANCE_REAPING,
	INSTANCE_GONE,
};

struct instance {
	pthread_mutex_t mutex;
	_Atomic size_t
		keep; /* of this memory: one until it is gone, and one for each call inside */
	enum instance_phase phase;
	struct object *root;
	struct list index; /* see index.c */

	/* Fixed at the open. */
	bool counted_pins;
	enum ibal_log_level log_level;
	void (*on_log)(enum ibal_log_level level, const char *line, void *context);
	void *log_context;

	struct list unfenced; /* closing objects whose pins cannot be trusted to show yet */
	struct list ready;    /* closing objects to look at */
	struct list due;      /* tasks to run */
	size_t due_count;
	struct heap timers;
	uint64_t fence_retry; /* after a refused membarrier(): when to try again; else 0 */

	struct poller poller;
	struct watch_table watches;
	bool fd_is_out;	      /* the host has asked for the poller's descriptor */
	bool polling;	      /* the leader is in the poller */
	unsigned followers;   /* threads that wait on "turn" */
	unsigned dispatching; /* threads inside a pass, asleep or not */
	pthread_cond_t turn;
	pthread_cond_t gone; /* an awaited object has gone, or the phase has moved */

	uint32_t dump_mark;
	struct ibal_counters counters;
	unsigned thread_count;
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

/* If not, the flag and the alarm can wait until a leader is about to sleep. */
static inline bool poller_is_heeded(const struct instance *instance)
{
	return instance->polling || instance->fd_is_out;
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
/* With the mutex held: the handle's object, if it is in this instance. */
struct object *ibal__object_find(const struct instance *instance, ibal_obj_t handle);

/* instance.c */

/* With the mutex held, once the instance has finished: ends its threads and descriptors. */
void ibal__instance_reap(struct instance *instance);

/* dispatch.c: the mutex is held. */

/*
 * Does a bounded amount of work; with none at hand, it first waits for some, until the deadline at
 * most (0: not at all). Returns the pieces done, or -EINTR if a signal came and there were none.
 */
int ibal__dispatch_pass(struct instance *instance, uint64_t deadline);
/* The descriptor for a host, which from now on shows whether there is work. */
int ibal__dispatch_fd(struct instance *instance);

/* wake.c: the mutex is held. */

/* Queues a closing object to be looked at again. */
void ibal__object_kick(struct object *object);
void ibal__dispatch_set_alarm(struct instance *instance);
/* After queueing work. */
void ibal__dispatch_wake(struct instance *instance);
/* After changing the timers. */
void ibal__dispatch_retime(struct instance *instance);
/* Wakes every waiting thread, to look at what it waits for. */
void ibal__dispatch_wake_all(struct instance *instance);
void ibal__instance_sleep(struct instance *instance, pthread_cond_t *cond, uint64_t deadline);

/* A thread's stack of places where the library has called out, or may. */
struct callback_frame {
	struct callback_frame *outer;
	const struct instance *instance;
	bool in_pass;
};

void ibal__frame_push(struct callback_frame *frame, const struct instance *instance, bool in_pass);
void ibal__frame_pop(const struct callback_frame *frame);
bool ibal__in_any_callback(void);
bool ibal__called_from(const struct instance *instance);
bool ibal__in_pass_of(const struct instance *instance);

#endif
