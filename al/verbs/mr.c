/* Memory regions. */
#include <unistd.h>

#include "al/verbs/keys.h"
#include "al/verbs/pd.h"

#define KNOWN_ACCESS                                                                            \
	((unsigned)(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | \
		    IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |     \
		    IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | IBV_ACCESS_RELAXED_ORDERING))

struct mr {
	struct pd *pd;
	struct ibv_mr *native;
	size_t length;
	uint32_t lkey, rkey;
	bool adopted;
	bool abandoned; /* a device that is being removed has refused to deregister it */
	struct key_wait requests;
};

/* What to register: attr->length bytes at attr->addr, or else of a dma-buf. */
struct region {
	const struct ibal_mr_attr *attr;
	uint64_t iova;
	uint64_t start; /* the address, or the offset in the dma-buf */
	bool is_dmabuf;
	int fd;
};

static int await_requests(struct mr *mr)
{
	return ibal__keys_wait(&mr->requests, mr, mr->pd->native->context, mr->lkey);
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

/* Leave out the rkey: dumps end up in logs, and the rkey is all that a peer needs for access. */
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

static int check_access(unsigned access)
{
	if (access & ~KNOWN_ACCESS)
		return ibal_set_error(-EINVAL, "cannot register memory: unknown access flags %#x",
				      access & ~KNOWN_ACCESS);
	if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
	    !(access & IBV_ACCESS_LOCAL_WRITE))
		return ibal_set_error(
			-EINVAL,
			"cannot register memory for remote writes or atomics alone: add IBV_ACCESS_LOCAL_WRITE");
	return 0;
}

static int check_range(const struct dev *dev, const struct region *region)
{
	const struct ibal_mr_attr *attr = region->attr;

	if (region->is_dmabuf && attr->addr)
		return ibal_set_error(-EINVAL, "cannot register a dma-buf at %p: leave addr NULL",
				      attr->addr);
	/* This is how verbs registers the whole address space, with on-demand paging. */
	if ((attr->access & IBV_ACCESS_ON_DEMAND) && !region->start && attr->length == SIZE_MAX)
		return 0;
	if ((!attr->addr && !region->is_dmabuf) || !attr->length ||
	    attr->length > UINT64_MAX - region->start)
		return ibal_set_error(
			-EINVAL,
			"cannot register %zu bytes at %#jx: that is not a valid range of memory",
			attr->length, (uintmax_t)region->start);
	if (attr->length > dev->limits.max_mr_size)
		return ibal_set_error(-EINVAL, "cannot register %zu bytes: the limit on %s is %ju",
				      attr->length, dev_name(dev),
				      (uintmax_t)dev->limits.max_mr_size);
	return 0;
}

/*
 * The kernel requires the same page offset. Checking it here applies that to the soft device too.
 */
static int check_iova(const struct region *region)
{
	if (region->attr->length - 1 > UINT64_MAX - region->iova)
		return ibal_set_error(
			-EINVAL,
			"cannot register %zu bytes with the iova %#jx: they would pass 2^64",
			region->attr->length, (uintmax_t)region->iova);
	if ((region->iova - region->start) % (uint64_t)sysconf(_SC_PAGESIZE))
		return ibal_set_error(
			-EINVAL,
			"cannot register the memory at %#jx with the iova %#jx: both must have the same offset in a page",
			(uintmax_t)region->start, (uintmax_t)region->iova);
	return 0;
}

static int register_memory(struct mr *mr, const struct region *region)
{
	char action[sizeof("register ") + sizeof(struct size_text)];
	const struct ibal_mr_attr *attr = region->attr;
	struct dev *dev = mr->pd->dev;
	int err;

	if (region->iova != region->start && (dev->adapter.traits & ADAPTER_IGNORES_IOVA))
		return ibal_set_error(
			-EOPNOTSUPP,
			"%s ignores an MR's iova: use ibal_mr_create, and the memory's own addresses",
			dev_name(dev));
	err = dev_provider(dev)->reg_mr(mr->pd->native, attr->addr, attr->length, region->iova,
					attr->access, &mr->native);
	if (!err)
		return 0;
	snprintf(action, sizeof(action), "register %s", ibal__size_text(attr->length).text);
	return ibal__dev_pinned(dev, err, action);
}

static int register_dmabuf(struct mr *mr, const struct region *region)
{
	struct dev *dev = mr->pd->dev;
	int err = -EOPNOTSUPP;

	if (dev_provider(dev)->reg_dmabuf_mr)
		err = dev_provider(dev)->reg_dmabuf_mr(mr->pd->native, region->fd, region->start,
						       region->attr->length, region->iova,
						       region->attr->access, &mr->native);
	if (err == -EOPNOTSUPP)
		return ibal_set_error(
			err,
			"%s cannot register a dma-buf: that needs Linux 5.12, an adapter whose driver has it, and an exporter that allows it",
			dev_name(dev));
	/* Callers take -EBADF to mean a wrong handle. */
	if (err == -EBADF || err == -EINVAL)
		return ibal_set_error(
			-EINVAL,
			"%s refuses %zu bytes from offset %ju of descriptor %d: it must be a dma-buf that is long enough",
			dev_name(dev), region->attr->length, (uintmax_t)region->start, region->fd);
	return ibal__dev_result(dev, err, "register the dma-buf");
}

static int register_region(struct mr *mr, const struct region *region)
{
	int err = check_access(region->attr->access);

	if (!err)
		err = check_range(mr->pd->dev, region);
	if (!err)
		err = check_iova(region);
	if (err)
		return err;
	return region->is_dmabuf ? register_dmabuf(mr, region) : register_memory(mr, region);
}

static int adopt(struct mr *mr, struct ibv_mr *native)
{
	if (native->pd != mr->pd->native)
		return ibal_set_error(
			-EXDEV, "cannot adopt the MR: it does not belong to %s (adopt its own PD)",
			ibal_obj_name(mr->pd));
	mr->adopted = true;
	mr->native = native;
	return 0;
}

static int make(ibal_pd_t pd, const struct ibal_obj_attr *obj, const struct region *region,
		struct ibv_mr *adopted, ibal_mr_t *handle)
{
	void *state, *parent;
	struct mr *mr;
	int err = ibal__child_new(&mr_class, pd.obj, &ibal__pd_class, obj, &state, &parent);

	if (err)
		return err;
	mr = state;
	mr->pd = parent;
	err = ibal__dev_check(mr->pd->dev);
	if (!err)
		err = region ? register_region(mr, region) : adopt(mr, adopted);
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
	return ibal_mr_create_iova(pd, attr, (uintptr_t)attr->addr, mr);
}

int ibal_mr_create_iova(ibal_pd_t pd, const struct ibal_mr_attr *attr, uint64_t iova, ibal_mr_t *mr)
{
	struct region region = { .attr = attr, .iova = iova };

	if (!attr || !mr)
		return ibal__fail_null("ibal_mr_create_iova", attr ? "mr" : "attr");
	region.start = (uintptr_t)attr->addr;
	return make(pd, &attr->obj, &region, NULL, mr);
}

int ibal_mr_create_dmabuf(ibal_pd_t pd, const struct ibal_mr_attr *attr, int fd, uint64_t offset,
			  uint64_t iova, ibal_mr_t *mr)
{
	const struct region region = { attr, iova, offset, .is_dmabuf = true, .fd = fd };

	if (!attr || !mr)
		return ibal__fail_null("ibal_mr_create_dmabuf", attr ? "mr" : "attr");
	return make(pd, &attr->obj, &region, NULL, mr);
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
