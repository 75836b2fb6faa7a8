#include "al/verbs/srq.h"

#include <stdlib.h>

#include "al/core/class_ext.h"

#define DEFAULT_DEPTH 1024
#define RECLAIMS_PER_RUN 16

static void run(void *arg, unsigned reasons)
{
	static const struct ibal_event writable = { .type = IBAL_EVENT_WRITABLE };
	struct srq *srq = arg;
	int left = RECLAIMS_PER_RUN;
	bool has_room;

	if (reasons & IBAL_TASK_TIMER)
		ibal__srq_find_lost(srq);
	/* Once it is closing, the rest must wait until on_closing has run. */
	while (left && gate_is_open(ibal_obj_handle(srq)) && ibal__srq_reclaim(srq))
		left--;
	if (!left)
		ibal_task_defer(&srq->task);
	ibal__inbox_deliver(&srq->inbox, srq, srq->on_event);
	lock_acquire(&srq->lock);
	has_room = srq->writable;
	srq->writable = false;
	lock_release(&srq->lock);
	if (has_room)
		ibal__event_deliver(srq, srq->on_event, &writable);
}

static void raise_event(void *state, enum ibv_event_type type)
{
	struct srq *srq = state;

	if (type == IBV_EVENT_DEVICE_FATAL)
		return;
	ibal__inbox_add(&srq->inbox, type, 0);
	ibal_task_defer(&srq->task);
}

static int teardown(void *state)
{
	struct srq *srq = state;
	struct dev *dev = srq->pd->dev;

	if (srq->native) {
		int err = dev_provider(dev)->destroy_srq(srq->native);

		err = ibal__dev_destroyed(dev, err, "destroy the SRQ");
		if (err)
			return err;
		ibal__srq_flush_all(srq);
		while (ibal__srq_reclaim(srq))
			;
	}
	ibal__target_remove(dev, &srq->target);
	pthread_mutex_lock(&srq->pd->mutex);
	list_remove(&srq->pd_link);
	pthread_mutex_unlock(&srq->pd->mutex);
	return 0;
}

static void release(void *state)
{
	const struct srq *srq = state;

	free(srq->records);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct srq *srq = state;

	ibal_dump_number(dumper, "depth", srq->depth);
	ibal_dump_number(dumper, "outstanding", srq->outstanding);
}

const struct ibal_class ibal__srq_class = {
	.name = "srq",
	.size = sizeof(struct srq),
	.teardown = teardown,
	.release = release,
	.dump = dump,
};

static int check_limit(const struct srq *srq, uint32_t limit)
{
	if (limit <= srq->depth)
		return 0;
	return ibal_set_error(-EINVAL, "the limit %u is more than the depth of %s, which is %u",
			      limit, ibal_obj_name(srq), srq->depth);
}

static int configure(struct srq *srq, const struct ibal_srq_attr *attr)
{
	const struct dev *dev = srq->pd->dev;
	int deepest =
		dev->limits.max_srq_wr < SRQ_MAX_DEPTH ? dev->limits.max_srq_wr : SRQ_MAX_DEPTH;
	int err;

	if (!dev->limits.max_srq)
		return ibal_set_error(-EOPNOTSUPP, "%s has no shared receive queues",
				      dev_name(dev));
	srq->depth = attr->cap.max_wr;
	srq->max_sge = attr->cap.max_sge;
	srq->on_reclaim = attr->on_reclaim;
	srq->on_event = attr->on_event;
	srq->tracing = ibal_log_enabled(srq, IBAL_LOG_TRACE);
	err = ibal__dev_fit(dev, &srq->depth, DEFAULT_DEPTH, deepest, "cap.max_wr");
	if (!err)
		err = ibal__dev_fit(dev, &srq->max_sge, 1, dev->limits.max_srq_sge, "cap.max_sge");
	return err ? err : check_limit(srq, attr->cap.srq_limit);
}

static int make_records(struct srq *srq)
{
	size_t count = (size_t)srq->depth + BATCH;

	srq->records =
		calloc(count, sizeof(*srq->records) + (srq->max_sge + 1) * sizeof(*srq->keys));
	if (!srq->records)
		return ibal_set_error(-ENOMEM, "cannot create an SRQ of depth %u: out of memory",
				      srq->depth);
	srq->keys = (uint32_t *)(void *)(srq->records + count);
	for (size_t i = 0; i + 1 < count; i++)
		srq->records[i].next = &srq->records[i + 1];
	srq->free = srq->records;
	/* Counts start apart, so that one SRQ's token means nothing to another. */
	srq->next_seq = hash_mix(ibal_obj_handle(srq)) + 1;
	return 0;
}

static int create_native(struct srq *srq)
{
	struct ibv_srq_init_attr init = { srq, { srq->depth, srq->max_sge, 0 } };
	struct dev *dev = srq->pd->dev;
	int err = ibal__target_add(dev, &srq->target, srq, raise_event);

	if (err)
		return err;
	pthread_mutex_lock(&srq->pd->mutex);
	list_append(&srq->pd->srqs, &srq->pd_link);
	pthread_mutex_unlock(&srq->pd->mutex);
	err = dev_provider(dev)->create_srq(srq->pd->native, &init, &srq->native);
	return ibal__dev_result(dev, err, "create an SRQ");
}

int ibal_srq_create(ibal_pd_t pd, const struct ibal_srq_attr *attr, ibal_srq_t *srq)
{
	static const struct ibal_srq_attr defaults;
	void *state, *parent;
	struct srq *made;
	int err;

	if (!srq)
		return ibal__fail_null("ibal_srq_create", "srq");
	attr = attr ? attr : &defaults;
	err = ibal__child_new(&ibal__srq_class, pd.obj, &ibal__pd_class, &attr->obj, &state,
			      &parent);
	if (err)
		return err;
	made = state;
	made->pd = parent;
	list_init(&made->pd_link);
	list_init(&made->waiters);
	list_init(&made->members);
	ibal_task_init(&made->task, made, 0, run, made);
	err = configure(made, attr);
	if (!err)
		err = make_records(made);
	return ibal__child_finish(made, err ? err : create_native(made), &srq->obj);
}

static int arm(struct srq *srq, uint32_t limit)
{
	struct dev *dev = srq->pd->dev;
	int err = check_limit(srq, limit);

	if (!err)
		err = ibal__dev_check(dev);
	if (err)
		return err;
	return ibal__dev_result(dev, dev_provider(dev)->arm_srq(srq->native, limit), "arm the SRQ");
}

int ibal_srq_arm(ibal_srq_t srq, uint32_t limit)
{
	void *state;
	int err = ibal_pin_as(srq.obj, &ibal__srq_class, &state);

	if (err)
		return err;
	err = arm(state, limit);
	ibal_unpin(srq.obj);
	return err;
}

static int fill_info(void *state, void *to)
{
	const struct srq *srq = state;

	*(struct ibal_srq_info *)to = (struct ibal_srq_info){
		.pd = { ibal_obj_handle(srq->pd) },
		.cap = { .max_wr = srq->depth, .max_sge = srq->max_sge },
		.outstanding = srq->outstanding,
	};
	return 0;
}

int ibal_srq_get_info(ibal_srq_t srq, struct ibal_srq_info *info)
{
	return ibal__get(srq.obj, &ibal__srq_class, fill_info, info, "ibal_srq_get_info", "info");
}

struct ibv_srq *ibal_srq_native(ibal_srq_t srq)
{
	return ibal__native(srq.obj, &ibal__srq_class, offsetof(struct srq, native));
}
