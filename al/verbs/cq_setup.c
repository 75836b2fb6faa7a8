/*
 * Creating, sizing and describing a CQ. Each queue reserves entries for all of its requests, so the
 * CQ cannot overrun.
 */
#include <stdlib.h>

#include "al/verbs/cq.h"
#include "al/verbs/host_native.h"
#include "al/verbs/shared_queue.h"

#define DEFAULT_SIZE 4096

/* An SRQ's reservation in the CQ, which all of its QPs on that CQ share. */
struct share {
	struct hash_node by_srq;
	size_t users;
};

/* What to ask of the device for a CQ that is to hold so many requests. */
static int native_size(const struct dev *dev, uint32_t size, bool spare)
{
	const bool doubles = dev->adapter.traits & ADAPTER_DOUBLES;
	const uint64_t wanted = (uint64_t)size * (1U + doubles + spare);

	return wanted < (uint64_t)dev->limits.max_cqe ? (int)wanted : dev->limits.max_cqe;
}

static void note_native_size(struct cq *cq)
{
	store_relaxed(&cq->most_polls, (uint32_t)cq->native->cqe / REAP_BATCH + 2);
}

static int resize(struct cq *cq, uint32_t size, bool spare)
{
	int err;

	if (cq->dev->adapter.traits & ADAPTER_NO_RESIZE)
		return -EOPNOTSUPP;
	ibal__cq_suspend(cq);
	err = dev_provider(cq->dev)->resize_cq(cq->native, native_size(cq->dev, size, spare));
	note_native_size(cq);
	ibal__cq_resume(cq);
	return err;
}

static int grow(struct cq *cq, uint64_t needed)
{
	struct dev *dev = cq->dev;
	uint32_t limit = (uint32_t)dev->limits.max_cqe, size = cq->size;
	int err = -ENOSPC;

	if (needed <= limit) {
		/* Doubling keeps the amortized cost of each QP constant. */
		size = min_u32(max_u32((uint32_t)needed, 2 * size), limit);
		err = resize(cq, size, cq->has_spare);
	}
	if (!err) {
		cq->size = size;
		return 0;
	}
	if (ibal__dev_has_gone(dev, err))
		return ibal__dev_check(dev);
	if (err == -ENOMEM)
		return ibal__dev_pinned(dev, err, "enlarge the CQ for another QP");
	return ibal_set_error(
		-ENOSPC,
		"cannot create the QP: %s would need %ju entries and has %u, and %s cannot enlarge it (%s): use a larger CQ, or another",
		ibal_obj_name(cq), (uintmax_t)needed, cq->size, dev_name(dev),
		needed > limit ? "past its limit" : ibal__strerror(err));
}

static int take_room(struct cq *cq, uint32_t entries)
{
	const uint64_t needed = (uint64_t)cq->reserved + entries;
	const int err = needed > cq->size ? grow(cq, needed) : 0;

	if (!err)
		cq->reserved = (uint32_t)needed;
	return err;
}

static struct share *find_share(const struct cq *cq, const struct shared_queue *shared)
{
	struct hash_node *node = hash_find(&cq->shares, (uintptr_t)shared);

	return node ? container_of(node, struct share, by_srq) : NULL;
}

/*
 * A buffer in doubt may complete after it has been replaced, so the CQ needs room beyond the SRQ's
 * depth.
 */
static void allow_for_doubt(struct cq *cq, struct shared_queue *shared)
{
	if (!(cq->dev->adapter.traits & ADAPTER_SRQ_IN_ORDER) || cq->has_spare)
		return;
	cq->has_spare = !resize(cq, cq->size, true);
	if (!cq->has_spare)
		shared->replaces_doubtful = false;
}

static int take_share(struct cq *cq, struct shared_queue *shared)
{
	struct share *share = find_share(cq, shared);
	int err;

	if (share) {
		share->users++;
		return 0;
	}
	share = malloc(sizeof(*share));
	if (!share)
		return ibal_set_error(-ENOMEM, "cannot create the QP: out of memory");
	err = take_room(cq, shared->cold.depth);
	if (err) {
		free(share);
		return err;
	}
	share->users = 1;
	ibal__hash_add(&cq->shares, &share->by_srq, (uintptr_t)shared);
	allow_for_doubt(cq, shared);
	return 0;
}

static void return_share(struct cq *cq, const struct shared_queue *shared)
{
	struct share *share = find_share(cq, shared);

	if (--share->users)
		return;
	cq->reserved -= shared->cold.depth;
	ibal__hash_remove(&cq->shares, &share->by_srq);
	free(share);
}

static int check_unbroken(const struct cq *cq)
{
	if (!cq->broken)
		return 0;
	return ibal_set_error(-EIO,
			      "cannot create the QP: %s has overrun or failed, so make another",
			      ibal_obj_name(cq));
}

int ibal__cq_reserve(struct queue *queue, enum wr_id_kind kind)
{
	struct shared_queue *shared = queue->shared;
	struct cq *cq = cold(queue)->cq;
	int err = check_unbroken(cq);

	if (!err && !cq->overcommit) {
		pthread_mutex_lock(&cq->room);
		err = shared ? take_share(cq, shared)
			     : take_room(cq, queue->poster.cold->depth + cold(queue)->probe_slots);
		pthread_mutex_unlock(&cq->room);
		cold(queue)->has_room = !err;
	}
	if (!err)
		err = ibal__cq_attach(queue, kind);
	/* Check again: a CQ error ends only the QPs that were attached when it came. */
	return err ? err : check_unbroken(cq);
}

void ibal__cq_unreserve(struct queue *queue)
{
	struct cq *cq = cold(queue)->cq;

	ibal__cq_detach(queue);
	if (!cold(queue)->has_room)
		return;
	pthread_mutex_lock(&cq->room);
	if (queue->shared)
		return_share(cq, queue->shared);
	else
		cq->reserved -= queue->poster.cold->depth + cold(queue)->probe_slots;
	pthread_mutex_unlock(&cq->room);
}

static int configure(struct cq *cq, const struct ibal_cq_attr *attr)
{
	const struct dev *dev = cq->dev;
	int vectors = dev->adapter.context->num_comp_vectors, err;
	uint32_t size = attr->size;

	if ((unsigned)attr->mode > IBAL_CQ_POLL)
		return ibal_set_error(-EINVAL,
				      "cannot create the CQ: %d is not a valid enum ibal_cq_mode",
				      (int)attr->mode);
	if (attr->comp_vector < 0 || (attr->comp_vector && attr->comp_vector >= vectors))
		return ibal_set_error(-EINVAL,
				      "cannot create the CQ on completion vector %d: %s has %d",
				      attr->comp_vector, dev_name(dev), vectors);
	err = ibal__dev_fit(dev, &size, DEFAULT_SIZE, dev->limits.max_cqe, "the CQ's size");
	cq->size = size;
	cq->mode = attr->mode;
	cq->comp_vector = attr->comp_vector;
	cq->overcommit = attr->overcommit;
	cq->on_notify = attr->on_notify;
	cq->on_event = attr->on_event;
	return err;
}

static int create_by_provider(struct cq *cq, int size)
{
	struct dev *dev = cq->dev;
	const struct provider *provider = dev_provider(dev);
	int err = -EOPNOTSUPP;

	if (cq->single_threaded && provider->create_unlocked_cq)
		err = provider->create_unlocked_cq(&dev->adapter, size, cq->comp_vector,
						   cq->fd.channel, cq, &cq->native, &cq->domain);
	/*
	 * Few devices have thread domains, and those have few. Fall back to a CQ with the driver's
	 * lock.
	 */
	if (err)
		err = provider->create_cq(&dev->adapter, size, cq->comp_vector, cq->fd.channel, cq,
					  &cq->native);
	return ibal__dev_pinned(dev, err, "create a CQ");
}

static int create_native(struct cq *cq, const struct ibal_cq_attr *attr)
{
	const int size = native_size(cq->dev, cq->size, false);
	int err;

	if (cq->mode == IBAL_CQ_MANUAL)
		ibal__cq_fd_prepare(&cq->fd, cq->dev);
	err = attr->create_native ? ibal__host_create_cq(cq, attr, size)
				  : create_by_provider(cq, size);
	if (!err) {
		note_native_size(cq);
		ibal__cq_start(cq);
	}
	return err;
}

int ibal_cq_create(ibal_dev_t dev, const struct ibal_cq_attr *attr, ibal_cq_t *cq)
{
	static const struct ibal_cq_attr defaults;
	void *state, *parent;
	struct cq *made;
	int err;

	if (!cq)
		return ibal__fail_null("ibal_cq_create", "cq");
	attr = attr ? attr : &defaults;
	err = ibal__child_new(&ibal__cq_class, dev.obj, &ibal__dev_class, &attr->obj, &state,
			      &parent);
	if (err)
		return err;
	made = state;
	made->dev = parent;
	made->single_threaded = attr->single_threaded;
	err = ibal__cq_init(made);
	if (!err)
		err = configure(made, attr);
	return ibal__child_finish(made, err ? err : create_native(made, attr), &cq->obj);
}

static int moderate(struct cq *cq, uint16_t count, uint16_t period_us)
{
	struct dev *dev = cq->dev;
	int err = -EOPNOTSUPP;

	if (count > 1 && !period_us)
		return ibal_set_error(
			-EINVAL,
			"cannot moderate %s by a count alone, since the last completions might raise no event: give a period too",
			ibal_obj_name(cq));
	if (dev_provider(dev)->moderate_cq)
		err = dev_provider(dev)->moderate_cq(cq->native, count, period_us);
	if (err == -EOPNOTSUPP)
		return ibal_set_error(err, "%s has no CQ moderation: it raises each event at once",
				      dev_name(dev));
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses to moderate a CQ by %u completions and %u microseconds: ibv_devinfo -v shows its limits",
			dev_name(dev), count, period_us);
	return ibal__dev_result(dev, err, "moderate the CQ");
}

int ibal_cq_moderate(ibal_cq_t cq, uint16_t count, uint16_t period_us)
{
	void *state;
	int err = ibal_pin_as(cq.obj, &ibal__cq_class, &state);

	if (err)
		return err;
	err = moderate(state, count, period_us);
	ibal_unpin(cq.obj);
	return err;
}

static int fill_info(void *state, void *to)
{
	const struct cq *cq = state;

	*(struct ibal_cq_info *)to = (struct ibal_cq_info){
		.dev = { ibal_obj_handle(cq->dev) },
		.mode = cq->mode,
		.size = cq->size,
		.reserved = cq->reserved,
		.comp_vector = cq->comp_vector,
	};
	return 0;
}

int ibal_cq_get_info(ibal_cq_t cq, struct ibal_cq_info *info)
{
	return ibal__get(cq.obj, &ibal__cq_class, fill_info, info, "ibal_cq_get_info", "info");
}

static int fill_counters(void *state, void *to)
{
	const struct cq *cq = state;
	struct ibal_cq_counters *counters = to;
	const uint64_t direct = cq->direct;

	/*
	 * Read in the reverse order of their updates, so that no count exceeds one that includes
	 * it.
	 */
	counters->delivered = cq->delivered + direct;
	counters->stale_entries = cq->stale_entries;
	counters->entries = cq->entries + direct;
	counters->notifications = cq->notifications;
	return 0;
}

int ibal_cq_get_counters(ibal_cq_t cq, struct ibal_cq_counters *counters)
{
	return ibal__get(cq.obj, &ibal__cq_class, fill_counters, counters, "ibal_cq_get_counters",
			 "counters");
}

struct ibv_cq *ibal_cq_native(ibal_cq_t cq)
{
	return ibal__native(cq.obj, &ibal__cq_class, offsetof(struct cq, native));
}
