#include "al/verbs/object.h"

#include <string.h>

int ibal__state_of(ibal_obj_t handle, const struct ibal_class *cls, void **state)
{
	int err = ibal_pin_as(handle, cls, state);

	return err ? err : ibal_unpin(handle);
}

void *ibal__native(ibal_obj_t handle, const struct ibal_class *cls, size_t offset)
{
	void *state, *native;

	if (ibal_hold_as(handle, cls, &state))
		return NULL;
	memcpy((void *)&native, (const char *)state + offset, sizeof(native));
	ibal_put(handle);
	return native;
}

int ibal__child_new(const struct ibal_class *cls, ibal_obj_t parent,
		    const struct ibal_class *parent_cls, const struct ibal_obj_attr *attr,
		    void **state, void **parent_state)
{
	int err = ibal__state_of(parent, parent_cls, parent_state);

	/* No handle is issued twice, so if this succeeds, *parent_state is still that parent's. */
	return err ? err : ibal_obj_new(cls, &parent, 1, attr, state);
}

int ibal__child_finish(void *state, int err, ibal_obj_t *handle)
{
	if (!err)
		return ibal_obj_commit(state, handle);
	ibal_obj_abort(state);
	return err;
}

int ibal__get(ibal_obj_t handle, const struct ibal_class *cls, int (*fill)(void *state, void *to),
	      void *to, const char *call, const char *argument)
{
	void *state;
	int err = ibal_pin_as(handle, cls, &state);

	if (err)
		return err;
	err = to ? fill(state, to) : ibal__fail_null(call, argument);
	ibal_unpin(handle);
	return err;
}
