/*
 * Memory windows, of type 2. A device refuses to free the MR of a bound window, and some cannot
 * free its QP, so a window is made from both. The core then frees the three in the right order.
 */
#include "al/verbs/post.h"
#include "al/verbs/qp.h"

struct mw {
	struct qp *qp;
	struct window window;
	struct waiter waiter;
};

static void wake(struct waiter *waiter)
{
	ibal_obj_resume(container_of(waiter, struct mw, waiter));
}

/* The device may give a freed window's key to another, which a queued bind would then take. */
static int teardown(void *state)
{
	struct mw *mw = state;
	struct dev *dev = mw->qp->dev;
	int err;

	if (!mw->window.native)
		return 0;
	ibal__poster_remove_window(&mw->qp->sq->poster, &mw->window);
	err = ibal__qp_await_sends(mw->qp, mw->window.use.last, &mw->waiter, mw);
	if (err)
		return err;
	return ibal__dev_destroyed(dev, dev_provider(dev)->dealloc_mw(mw->window.native),
				   "free the window");
}

/* As for an MR, the key stays out of dumps. */
static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct mw *mw = state;
	const uint64_t last = mw->window.use.last;

	ibal_dump_number(dumper, "in_use", last > load_acquire(&mw->qp->sq->ring.retired));
}

static const struct ibal_class mw_class = {
	.name = "mw",
	.size = sizeof(struct mw),
	.teardown = teardown,
	.dump = dump,
};

/* Use the native only once something else keeps the MR from being destroyed. */
static int native_of(ibal_mr_t mr, struct ibv_mr **native)
{
	const int err = ibal_pin(mr.obj, NULL);

	if (err)
		return err;
	*native = ibal_mr_native(mr);
	ibal_unpin(mr.obj);
	return *native ? 0 : -EBADF;
}

static int allocate(struct mw *mw)
{
	struct qp *qp = mw->qp;
	int err = ibal__dev_check(qp->dev);

	if (err)
		return err;
	if (!(qp->sq->poster.cold->opcodes & 1U << IBV_WR_BIND_MW))
		return ibal_set_error(
			-EOPNOTSUPP,
			"%s cannot bind windows: that needs an RC QP, on a device with IBAL_DEV_INVALIDATE",
			ibal_obj_name(qp));
	if (mw->window.mr->pd != qp->pd->native)
		return ibal_set_error(-EXDEV,
				      "cannot make a window for %s: the MR belongs to another PD",
				      ibal_obj_name(qp));
	err = dev_provider(qp->dev)->alloc_mw(qp->pd->native, &mw->window.native);
	if (!err)
		ibal__poster_add_window(&qp->sq->poster, &mw->window);
	return ibal__dev_result(qp->dev, err, "allocate a window");
}

int ibal_mw_create(ibal_qp_t qp, ibal_mr_t mr, const struct ibal_obj_attr *attr, ibal_mw_t *mw)
{
	const ibal_obj_t parents[] = { qp.obj, mr.obj };
	struct ibv_mr *native_mr = NULL;
	void *state, *qp_state;
	struct mw *made;
	int err;

	if (!mw)
		return ibal__fail_null("ibal_mw_create", "mw");
	err = ibal__state_of(qp.obj, &ibal__qp_class, &qp_state);
	if (!err)
		err = native_of(mr, &native_mr);
	if (!err)
		err = ibal_obj_new(&mw_class, parents, ARRAY_SIZE(parents), attr, &state);
	if (err)
		return err;
	made = state;
	made->qp = qp_state;
	made->waiter.wake = wake;
	made->window.handle = ibal_obj_handle(made);
	made->window.mr = native_mr;
	return ibal__child_finish(made, allocate(made), &mw->obj);
}

struct ibv_mw *ibal_mw_native(ibal_mw_t mw)
{
	return ibal__native(mw.obj, &mw_class, offsetof(struct mw, window.native));
}
