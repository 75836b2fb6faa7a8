/*
 * An object, as the core sees it. One allocation holds, in order: this struct, the class's state,
 * a struct retry if the class has a teardown hook, the edges to its parents, and its name.
 *
 * What can change is guarded by the instance's mutex.
 */
#ifndef AL_CORE_OBJECT_H
#define AL_CORE_OBJECT_H

#include <stdlib.h>

#include "al/core/slot.h"
#include "al/core/task.h"
#include "complib/list.h"
#include "complib/slab.h"
#include "complib/usdt.h"

/*
 * A finer division of the slot's state. Each comment says what the object waits for in that step.
 */
enum step {
	STEP_NEW,	 /* its creator */
	STEP_LIVE,	 /* ibal_destroy() */
	STEP_PINS,	 /* closing: pins; then the closing hook and on_closing */
	STEP_HOLDERS,	 /* closing: references, and the objects made from it */
	STEP_TASKS,	 /* teardown: tasks that are still running */
	STEP_HOOK,	 /* teardown: its teardown hook */
	STEP_DEPENDENTS, /* teardown: the on_destroyed of every dependent */
	STEP_DEAD,	 /* its own on_destroyed */
};

#define ALL_HOOKS 2

/* The callbacks that a closing object gets exactly once, in order. */
enum once {
	ONCE_CLOSING_HOOK,
	ONCE_ON_CLOSING,
	ONCE_RELEASE_HOOK,
	ONCE_ON_DESTROYED,
};

struct edge {
	struct list link; /* among the parent's dependents */
	struct object *parent, *child;
};

/* Why a teardown hook is to be called again, and when. */
struct retry {
	struct task timer;
	const char *what;
	int delay_ms;
	int error;
	unsigned failures;
	bool asked; /* the hook has called ibal_obj_wait() in this run */
	bool resumed;
};

struct object {
	_Alignas(max_align_t) ibal_obj_t handle;
	struct slot *slot;
	struct instance *instance;
	void (*on_closing)(void *context);
	void (*on_destroyed)(void *context);
	struct edge *edges; /* what it was made from, then its owner */
	uint64_t born;
	struct list dependents;
	struct list tasks;
	struct list queue; /* in one of the instance's queues */
	uint32_t made;	   /* dependents made from it that still block its teardown */
	uint16_t dumps;	   /* dumps that are reading it */
	uint16_t running;  /* tasks that are off the queue and not finished */
	uint8_t step;	   /* enum step */
	uint8_t edge_count;
	uint8_t counted_edges; /* how many of the edges are counted in their parent's "made" */
	uint8_t calls_made;    /* the next enum once to call */
	/* a thread's record may have a pin on it, so each check must read the records */
	bool seen_pinned;
	bool named, owned, aborted;
	bool packed;  /* its memory is from the instance's slabs */
	bool doomed;  /* still new, and a parent is closing or doomed */
	bool busy;    /* a thread is taking it through its steps */
	bool awaited; /* by ibal_destroy_wait() */
};

static inline struct object *object_of(const void *state)
{
	return (struct object *)state - 1;
}

static inline void *object_state(struct object *object)
{
	return object + 1;
}

static inline struct retry *object_retry(const struct object *object)
{
	return (struct retry *)(void *)object->edges - 1;
}

static inline const char *object_name(const struct object *object)
{
	return (const char *)(object->edges + object->edge_count);
}

/* Fires the USDT probe for an object's entry into a destroy state. */
#define USDT_STATE(state, object)                                \
	USDT(state, (object)->handle, (object)->slot->cls->name, \
	     (object)->named ? object_name(object) : "")

/* A class's closing and teardown hooks are where it makes native calls, which may be slow. */
static inline bool hook_is_next(const struct object *object)
{
	const struct ibal_class *cls = object->slot->cls;

	if (object->step == STEP_HOLDERS)
		return cls->closing && object->calls_made == ONCE_CLOSING_HOOK;
	return object->step == STEP_HOOK && cls->teardown;
}

static inline struct edge *edge_of(const struct list *link)
{
	return container_of(link, struct edge, link);
}

/* obj.c */

static inline void object_free(struct object *object)
{
	if (object && object->packed)
		ibal__slab_free(object);
	else
		free(object);
}

/* With no parents, for an instance; otherwise as ibal_obj_new(). The mutex is held. */
int ibal__object_make(struct instance *instance, const struct ibal_class *cls,
		      const ibal_obj_t *parents, unsigned count, const struct ibal_obj_attr *attr,
		      bool packed, struct object **made);
/* Stores the handle and opens the gate. The mutex is held. */
void ibal__object_publish(struct object *object, ibal_obj_t *handle);

/* destroy.c: the mutex is held. */

/* Marks a live object and its dependents as closing. */
void ibal__object_close(struct object *object);
/*
 * Advances a closing object as far as possible, and frees it if it finishes. Drops the mutex
 * meanwhile. Calls at most "hooks" closing or teardown hooks; if another is needed, it queues the
 * object in a lane instead.
 */
void ibal__object_advance(struct object *object, unsigned hooks);

/* explain.c: the mutex is held. */

/* How many threads have it pinned. */
unsigned ibal__object_pins(const struct object *object);
/*
 * Writes the end of the sentence "... waits for" for an object that is not live. If the object
 * waits for a dependent, returns that dependent.
 */
const struct object *ibal__object_explain(const struct object *object, char *text, size_t size);

#endif
