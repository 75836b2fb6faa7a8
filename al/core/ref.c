/* Counted references. */
#include "al/core/error.h"
#include "al/core/pin.h"

static COLD int refuse_get(ibal_obj_t obj, int err)
{
	if (err == -EOVERFLOW)
		return ibal__fail_with(
			err,
			"%#jx has %ju references, which is the limit: release some with ibal_put",
			obj, SLOT_MAX_REFS);
	return ibal__fail_handle(obj);
}

int ibal_tryget(ibal_obj_t obj, void **context)
{
	struct slot *slot = slot_of(obj);
	int err = slot ? slot_tryget(slot, obj) : -ESTALE;

	if (unlikely(err))
		return refuse_get(obj, err);
	if (context)
		*context = slot->context;
	return 0;
}

static COLD int finish_put(ibal_obj_t obj, enum slot_put outcome)
{
	if (outcome == SLOT_PUT_LAST_OF_CLOSING) {
		ibal__wake(obj);
		return 0;
	}
	if (outcome == SLOT_PUT_STALE)
		return ibal__fail_handle(obj);
	return ibal__fail_with(
		-EINVAL, "cannot put %#jx: it has no reference (put once for each ibal_tryget)",
		obj, 0);
}

int ibal_put(ibal_obj_t obj)
{
	struct slot *slot = slot_of(obj);
	enum slot_put outcome = slot ? slot_put(slot, obj) : SLOT_PUT_STALE;

	return likely(outcome == SLOT_PUT_DONE) ? 0 : finish_put(obj, outcome);
}

int ibal_hold_as(ibal_obj_t obj, const struct ibal_class *cls, void **state)
{
	struct slot *slot = slot_of(obj);
	int err;

	if (!cls || !state)
		return ibal__fail_null("ibal_hold_as", cls ? "state" : "cls");
	if (!slot)
		return ibal__fail_handle(obj);
	err = slot_tryget(slot, obj);
	if (err == -ESTALE)
		err = ibal__slot_get_closing(slot, obj, ibal__pinned_here(obj));
	if (err)
		return refuse_get(obj, err);
	if (slot->cls != cls) {
		err = ibal__fail_class(slot->state, cls);
		ibal_put(obj);
		return err;
	}
	*state = slot->state;
	return 0;
}
