/* The steps that the creating calls and getters of all verbs objects have in common. */
#ifndef AL_VERBS_OBJECT_H
#define AL_VERBS_OBJECT_H

#include "al/core/class_ext.h"

/* For ON_EXIT(), round a callback that may throw. */
static inline void unpin_on_exit(const ibal_obj_t *handle)
{
	gate_unpin(*handle);
}

static ALWAYS_INLINE void leave_on_exit(const struct pin_ctx *ctx)
{
	ctx_unpin(*ctx);
}

/*
 * ibal_obj_new() for an object with one parent, of a given class. The parent's state is valid until
 * the commit or the abort.
 */
int ibal__child_new(const struct ibal_class *cls, ibal_obj_t parent,
		    const struct ibal_class *parent_cls, const struct ibal_obj_attr *attr,
		    void **state, void **parent_state);
/* Ends a creating call: commits the object, or aborts it if err is set. */
int ibal__child_finish(void *state, int err, ibal_obj_t *handle);
/* The state of a live object. Use it only once something else keeps the object from being freed. */
int ibal__state_of(ibal_obj_t handle, const struct ibal_class *cls, void **state);
/*
 * Reads the pointer at an offset in an object's state. The object must be live, referenced or
 * pinned. NULL on an error.
 */
void *ibal__native(ibal_obj_t handle, const struct ibal_class *cls, size_t offset);

/*
 * A getter: pins the object, refuses a NULL result, and returns what fill returns. call and
 * argument are the names for that refusal.
 */
int ibal__get(ibal_obj_t handle, const struct ibal_class *cls, int (*fill)(void *state, void *to),
	      void *to, const char *call, const char *argument);

#endif
