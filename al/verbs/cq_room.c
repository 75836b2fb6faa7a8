/* A queue's room and place in its CQ. With room for all that can complete, a CQ cannot overrun. */
#include <stdlib.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/qp.h"

#define FIRST_PLACES 4

/* An SRQ's room, which all its QPs on the CQ share. */
struct share {
	struct list link;
	const struct srq *srq;
	size_t users;
};

int ibal__cq_native_size(const struct dev *dev, uint32_t size)
{
	uint64_t wanted = dev->adapter.traits & ADAPTER_DOUBLES ? 2 * (uint64_t)size : size;

	return wanted < (uint64_t)dev->limits.max_cqe ? (int)wanted : dev->limits.max_cqe;
}

static int grow(struct cq *cq, uint64_t needed)
{
	struct dev *dev = cq->dev;
	uint32_t limit = (uint32_t)dev->limits.max_cqe, size = cq->size;
	int err = -ENOSPC;

	if (needed <= limit) {
		/* Doubling keeps the cost for each QP level. */
		size = min_u32(max_u32((uint32_t)needed, 2 * size), limit);
		err = dev_provider(dev)->resize_cq(cq->native, ibal__cq_native_size(dev, size));
	}
	if (!err) {
		cq->size = size;
		return 0;
	}
	if (ibal__dev_has_gone(dev, err))
		return ibal__dev_check(dev);
	return ibal_set_error(
		err == -ENOMEM ? err : -ENOSPC,
		"cannot create the QP: %s would need %ju entries and has %u, and %s cannot enlarge it (%s): use a larger CQ, or another",
		ibal_obj_name(cq), (uintmax_t)needed, cq->size, dev_name(dev),
		needed > limit ? "past its limit" : ibal__strerror(err));
}

static int reserve(struct cq *cq, uint32_t entries)
{
	uint64_t needed = (uint64_t)cq->reserved + entries;
	int err = needed > cq->size ? grow(cq, needed) : 0;

	if (!err)
		cq->reserved = (uint32_t)needed;
	return err;
}

static struct share *find_share(const struct cq *cq, const struct srq *srq)
{
	for (const struct list *at = cq->shares.next; at != &cq->shares; at = at->next) {
		struct share *share = container_of(at, struct share, link);

		if (share->srq == srq)
			return share;
	}
	return NULL;
}

static int no_memory(void)
{
	return ibal_set_error(-ENOMEM, "cannot create the QP: out of memory");
}

static int reserve_shared(struct cq *cq, const struct srq *srq)
{
	struct share *share = find_share(cq, srq);
	int err;

	if (share) {
		share->users++;
		return 0;
	}
	share = malloc(sizeof(*share));
	if (!share)
		return no_memory();
	err = reserve(cq, srq->depth);
	if (err) {
		free(share);
		return err;
	}
	*share = (struct share){ .srq = srq, .users = 1 };
	list_append(&cq->shares, &share->link);
	return 0;
}

static void give_room_back(struct cq *cq, const struct wq *wq)
{
	struct share *share = wq->srq ? find_share(cq, wq->srq) : NULL;

	if (!share) {
		cq->reserved -= wq->depth;
	} else if (--share->users == 0) {
		cq->reserved -= wq->srq->depth;
		list_remove(&share->link);
		free(share);
	}
}

/* The table changes only under both the mutex and the lock, so either is enough to read it. */
static int add_places(struct cq *cq)
{
	uint32_t old_count = cq->place_count, count = max_u32(2 * old_count, FIRST_PLACES);
	struct cq_place *old = cq->places, *places;

	if (count > TOKEN_PLACES)
		return ibal_set_error(-ENOSPC, "cannot create the QP: a CQ can serve %u queues",
				      TOKEN_PLACES - 1);
	places = calloc(count, sizeof(*places));
	if (!places)
		return no_memory();
	if (old)
		memcpy(places, old, old_count * sizeof(*places));
	cq->first_free = max_u32(old_count, 1);
	for (uint32_t i = cq->first_free; i + 1 < count; i++)
		places[i].next_free = i + 1;
	lock_acquire(&cq->lock);
	cq->places = places;
	cq->place_count = count;
	lock_release(&cq->lock);
	free(old);
	return 0;
}

static void take_place(struct cq *cq, struct wq *wq)
{
	struct cq_place *place = &cq->places[cq->first_free];

	wq->token = (uint64_t)cq->first_free << TOKEN_SEQ_BITS;
	wq->first = wq->done = wq->released = place->next_seq;
	store_relaxed(&wq->head, wq->first);
	store_relaxed(&wq->tail, wq->first);
	cq->first_free = place->next_free;
	lock_acquire(&cq->lock);
	place->wq = wq;
	lock_release(&cq->lock);
}

static int check_unbroken(const struct cq *cq)
{
	if (!cq->broken)
		return 0;
	return ibal_set_error(-EIO,
			      "cannot create the QP: %s has overrun or failed, so make another",
			      ibal_obj_name(cq));
}

int ibal__cq_attach(struct wq *wq)
{
	struct cq *cq = wq->cq;
	int err;

	pthread_mutex_lock(&cq->control);
	err = check_unbroken(cq);
	if (!err && !cq->first_free)
		err = add_places(cq);
	if (!err && !cq->overcommit)
		err = wq->srq ? reserve_shared(cq, wq->srq) : reserve(cq, wq->depth);
	if (!err)
		take_place(cq, wq);
	pthread_mutex_unlock(&cq->control);
	/* A breakage ends only the QPs that had their places by then. */
	return err ? err : check_unbroken(cq);
}

void ibal__cq_map(struct wq *wq)
{
	struct cq *cq = wq->cq;
	struct hash_node *elder;

	lock_acquire(&cq->lock);
	elder = hash_find(&cq->by_number, wq->qp_num);
	if (elder) {
		/* The device has issued again the number of a QP whose last entries are unread. */
		lock_release(&cq->lock);
		ibal__cq_reap_all(cq);
		lock_acquire(&cq->lock);
		elder = hash_find(&cq->by_number, wq->qp_num);
	}
	if (elder)
		ibal__hash_remove(&cq->by_number, elder);
	ibal__hash_add(&cq->by_number, &wq->by_number, wq->qp_num);
	lock_release(&cq->lock);
}

void ibal__cq_detach(struct wq *wq)
{
	uint32_t index = (uint32_t)(wq->token >> TOKEN_SEQ_BITS);
	struct cq *cq = wq->cq;

	if (!index)
		return;
	pthread_mutex_lock(&cq->control);
	lock_acquire(&cq->lock);
	cq->places[index] = (struct cq_place){ NULL, wq->done, cq->first_free };
	if (wq->srq)
		ibal__hash_remove(&cq->by_number, &wq->by_number);
	lock_release(&cq->lock);
	cq->first_free = index;
	if (!cq->overcommit)
		give_room_back(cq, wq);
	pthread_mutex_unlock(&cq->control);
}
