/*
 * An object, as the core sees it. One allocation holds, in order: this struct, the class's state,
 * a struct retry if the class has a teardown hook, the edges to its parents, and its name.
 *
 * What can change is guarded by the instance's mutex.
 */
#ifndef AL_CORE_OBJECT_H
#define AL_CORE_OBJECT_H

#include "al/core/slot.h"
#include "al/core/task.h"
#include "complib/list.h"
#include "complib/usdt.h"

/* Finer than the slot's state: what the object waits for. */
enum step {
	STEP_NEW,	 /* its creator */
	STEP_LIVE,	 /* ibal_destroy() */
	STEP_PINS,	 /* closing: pins; then the closing hook and on_closing */
	STEP_HOLDERS,	 /* closing: references, and what was made from it */
	STEP_TASKS,	 /* teardown: tasks that are still running */
	STEP_HOOK,	 /* teardown: its teardown hook */
	STEP_DEPENDENTS, /* teardown: the on_destroyed of every dependent */
	STEP_DEAD,	 /* its own on_destroyed */
};

#define ALL_HOOKS 2

/* The calls that a closing object gets once each, in their order. */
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

/* Why, and until when, a teardown hook is put off. */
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
	uint32_t made;	   /* dependents that still need it whole */
	uint16_t dumps;	   /* dumps that are reading it */
	uint16_t running;  /* tasks that are off the queue and not finished */
	uint8_t step;	   /* enum step */
	uint8_t edge_count;
	uint8_t holding;    /* of the edges, how many count in their parent's "made" */
	uint8_t calls_made; /* of the four that come once each, in enum once */
	bool seen_pinned;   /* it may be in a thread's record, so each look must read them */
	bool named, owned, aborted;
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

/* The probe for an object's entry into a destroy state. */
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

/* With no parents, for an instance; otherwise as ibal_obj_new(). The mutex is held. */
int ibal__object_make(struct instance *instance, const struct ibal_class *cls,
		      const ibal_obj_t *parents, unsigned count, const struct ibal_obj_attr *attr,
		      struct object **made);
/* Stores the handle and opens the gate. The mutex is held. */
void ibal__object_publish(struct object *object, ibal_obj_t *handle);

/* destroy.c: the mutex is held. */

/* Marks a live object and its dependents as closing. */
void ibal__object_close(struct object *object);
/*
 * Takes a closing object as far as it can go, perhaps to its end. It drops the mutex for a time.
 * It calls so many closing or teardown hooks at most, and before another puts it into a lane.
 */
void ibal__object_advance(struct object *object, unsigned hooks);

/* explain.c: the mutex is held. */

/* How many threads have it pinned. */
unsigned ibal__object_pins(const struct object *object);
/*
 * Completes "waits for ..." for an object that is not live. If that is a dependent, it is
 * returned.
 */
const struct object *ibal__object_explain(const struct object *object, char *text, size_t size);

#endif
