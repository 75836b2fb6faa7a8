/* Memory regions. */
#include "al/verbs/keys.h"
#include "al/verbs/pd.h"

#define KNOWN_ACCESS                                                                            \
	((unsigned)(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
		    IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |     \
		    IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | IBV_ACCESS_RELAXED_ORDERING))
#define NAME_SIZE 128

struct mr {
	struct pd *pd;
	struct ibv_mr *native;
	size_t length;
	uint32_t lkey, rkey;
	bool adopted;
	bool abandoned; /* a device that is being removed has refused to deregister it */

	struct waiter waiter;
	struct lock lock; /* keeps the MR in memory until its waking is over */
	bool waiting;
	char reason[NAME_SIZE + sizeof("a request of  that names it")];
};

static void wake(struct waiter *waiter)
{
	struct mr *mr = container_of(waiter, struct mr, waiter);

	lock_acquire(&mr->lock);
	mr->waiting = false;
	ibal_obj_resume(mr);
	lock_release(&mr->lock);
}

/* 0 if no request names the MR's key, else what the teardown hook is to return. */
static int await_requests(struct mr *mr)
{
	char holder[NAME_SIZE];
	bool queued;

	lock_acquire(&mr->lock);
	queued = mr->waiting;
	mr->waiting = true;
	lock_release(&mr->lock);
	if (queued)
		return ibal_obj_wait(mr, -1, mr->reason);
	if (!ibal__keys_await(mr->pd->native->context, mr->lkey, &mr->waiter, holder,
			      sizeof(holder))) {
		mr->waiting = false;
		return 0;
	}
	/* A dump may be reading the reason until the core has another. */
	ibal_obj_wait(mr, -1, "a request that names it");
	snprintf(mr->reason, sizeof(mr->reason), "a request of %s that names it", holder);
	return ibal_obj_wait(mr, -1, mr->reason);
}

static int teardown(void *state)
{
	struct mr *mr = state;
	struct dev *dev = mr->pd->dev;
	int err;

	if (!mr->abandoned) {
		err = mr->native ? await_requests(mr) : 0;
		if (err || !mr->native || mr->adopted)
			return err;
		err = dev_provider(dev)->dereg_mr(mr->native);
		if (!err || ibal__dev_destroyed(dev, err, "deregister the memory"))
			return err;
		mr->abandoned = true;
	}
	return ibal__dev_await_removal(dev, mr);
}

/* No rkey: dumps end up in logs, and it is all that a peer needs. */
static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct mr *mr = state;

	ibal_dump_number(dumper, "length", mr->length);
	ibal_dump_number(dumper, "adopted", mr->adopted);
}

static const struct ibal_class mr_class = {
	.name = "mr",
	.size = sizeof(struct mr),
	.teardown = teardown,
	.dump = dump,
};

static int check(const struct dev *dev, const struct ibal_mr_attr *attr)
{
	const unsigned access = attr->access;

	if (access & ~KNOWN_ACCESS)
		return ibal_set_error(-EINVAL, "cannot register memory: unknown access flags %#x",
				      access & ~KNOWN_ACCESS);
	if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
	    !(access & IBV_ACCESS_LOCAL_WRITE))
		return ibal_set_error(
			-EINVAL,
			"cannot register memory for remote writes or atomics alone: add IBV_ACCESS_LOCAL_WRITE");
	/* A whole address space, paged on demand, is asked for in just this way. */
	if ((access & IBV_ACCESS_ON_DEMAND) && !attr->addr && attr->length == SIZE_MAX)
		return 0;
	if (!attr->addr || !attr->length || attr->length > UINTPTR_MAX - (uintptr_t)attr->addr)
		return ibal_set_error(-EINVAL,
				      "cannot register %zu bytes at %p: that is no range of memory",
				      attr->length, attr->addr);
	if (attr->length > dev->limits.max_mr_size)
		return ibal_set_error(-EINVAL, "cannot register %zu bytes: the limit on %s is %ju",
				      attr->length, dev_name(dev),
				      (uintmax_t)dev->limits.max_mr_size);
	return 0;
}

static int explain(struct dev *dev, int err, size_t length)
{
	char action[sizeof("register ") + sizeof(struct size_text)];

	snprintf(action, sizeof(action), "register %s", ibal__size_text(length).text);
	return ibal__dev_pinned(dev, err, action);
}

static int register_memory(struct mr *mr, const struct ibal_mr_attr *attr)
{
	struct dev *dev = mr->pd->dev;
	int err = check(dev, attr);

	if (err)
		return err;
	err = dev_provider(dev)->reg_mr(mr->pd->native, attr->addr, attr->length, attr->access,
					&mr->native);
	return err ? explain(dev, err, attr->length) : 0;
}

static int adopt(struct mr *mr, struct ibv_mr *native)
{
	if (native->pd != mr->pd->native)
		return ibal_set_error(-EXDEV,
				      "cannot adopt the MR: it is not of %s (adopt its own PD)",
				      ibal_obj_name(mr->pd));
	mr->adopted = true;
	mr->native = native;
	return 0;
}

static int make(ibal_pd_t pd, const struct ibal_obj_attr *obj, const struct ibal_mr_attr *attr,
		struct ibv_mr *adopted, ibal_mr_t *handle)
{
	void *state, *parent;
	struct mr *mr;
	int err = ibal__child_new(&mr_class, pd.obj, &ibal__pd_class, obj, &state, &parent);

	if (err)
		return err;
	mr = state;
	mr->pd = parent;
	mr->waiter.wake = wake;
	err = ibal__dev_check(mr->pd->dev);
	if (!err)
		err = attr ? register_memory(mr, attr) : adopt(mr, adopted);
	if (!err) {
		mr->length = mr->native->length;
		mr->lkey = mr->native->lkey;
		mr->rkey = mr->native->rkey;
	}
	return ibal__child_finish(mr, err, &handle->obj);
}

int ibal_mr_create(ibal_pd_t pd, const struct ibal_mr_attr *attr, ibal_mr_t *mr)
{
	if (!attr || !mr)
		return ibal__fail_null("ibal_mr_create", attr ? "mr" : "attr");
	return make(pd, &attr->obj, attr, NULL, mr);
}

int ibal_mr_adopt(ibal_pd_t pd, struct ibv_mr *native, const struct ibal_obj_attr *attr,
		  ibal_mr_t *mr)
{
	if (!native || !mr)
		return ibal__fail_null("ibal_mr_adopt", native ? "mr" : "native");
	return make(pd, attr, NULL, native, mr);
}

int ibal_mr_keys(ibal_mr_t mr, uint32_t *lkey, uint32_t *rkey)
{
	void *state;
	int err = ibal_pin_as(mr.obj, &mr_class, &state);

	if (err)
		return err;
	if (lkey)
		*lkey = ((const struct mr *)state)->lkey;
	if (rkey)
		*rkey = ((const struct mr *)state)->rkey;
	return ibal_unpin(mr.obj);
}

struct ibv_mr *ibal_mr_native(ibal_mr_t mr)
{
	return ibal__native(mr.obj, &mr_class, offsetof(struct mr, native));
}
