#include "al/verbs/srq.h"

#include "al/verbs/post.h"

#define DEFAULT_DEPTH 1024
#define RECLAIMS_PER_RUN 16

static bool reclaim_batch(struct srq *srq)
{
	if (srq->on_reclaim)
		return ibal__shared_reclaim(&srq->shared, srq->on_reclaim, ibal_obj_context(srq));
	return ibal__shared_reclaim(&srq->shared, supplier_reclaim, &srq->supplier);
}

static void run(void *arg, unsigned reasons)
{
	static const struct ibal_event writable = { .type = IBAL_EVENT_WRITABLE };
	struct srq *srq = arg;
	struct ibal_task *unfinished ON_EXIT(defer_on_exit) = &srq->task;
	int left = RECLAIMS_PER_RUN;

	if (reasons & IBAL_TASK_TIMER)
		ibal__shared_find_lost(&srq->shared);
	/* Once it is closing, the rest must wait until on_closing has run. */
	while (left && gate_is_open(ibal_obj_handle(srq)) && reclaim_batch(srq))
		left--;
	ibal__inbox_deliver(&srq->inbox, INBOX_SIZE, srq, srq->on_event);
	if (ibal__shared_take_writable(&srq->shared))
		ibal__event_deliver(srq, srq->on_event, &writable);
	if (left)
		unfinished = NULL;
}

static void raise_event(void *state, enum ibv_event_type type)
{
	struct srq *srq = state;

	if (type == IBV_EVENT_DEVICE_FATAL) {
		ibal__poster_set_gate(&srq->shared.poster, POSTS_ENDED);
		return;
	}
	ibal__inbox_add(&srq->inbox, type, 0);
	ibal_task_defer(&srq->task);
}

/* It runs again from the top if on_reclaim throws. */
static int teardown(void *state)
{
	struct srq *srq = state;
	struct dev *dev = srq->pd->dev;
	int err = srq->native ? dev_provider(dev)->destroy_srq(srq->native) : 0;

	err = ibal__dev_destroyed(dev, err, "destroy the SRQ");
	if (err)
		return err;
	srq->native = NULL;
	ibal__target_remove(dev, &srq->target);
	if (!srq->shared.poster.native)
		return 0;
	ibal__shared_flush_all(&srq->shared);
	while (reclaim_batch(srq))
		;
	ibal__keys_clear(&srq->shared.cold.keys);
	return 0;
}

static void release(void *state)
{
	struct srq *srq = state;

	ibal__log_unfollow(&srq->log_follower);
	ibal__free_list_free(&srq->shared.records);
	ibal__poster_free(&srq->shared.poster);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct srq *srq = state;

	ibal_dump_number(dumper, "depth", srq->shared.cold.depth);
	ibal_dump_number(dumper, "outstanding", shared_outstanding(&srq->shared));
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
	if (limit <= srq->shared.cold.depth)
		return 0;
	return ibal_set_error(-EINVAL, "the limit %u is more than the depth of %s, which is %u",
			      limit, ibal_obj_name(srq), srq->shared.cold.depth);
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
	srq->shared.cold.depth = attr->cap.max_wr;
	srq->shared.cold.max_sge = attr->cap.max_sge;
	srq->on_reclaim = attr->on_reclaim;
	srq->on_event = attr->on_event;
	err = ibal__dev_fit(dev, &srq->shared.cold.depth, DEFAULT_DEPTH, deepest, "cap.max_wr");
	if (!err)
		err = ibal__dev_fit(dev, &srq->shared.cold.max_sge, 1, dev->limits.max_srq_sge,
				    "cap.max_sge");
	return err ? err : check_limit(srq, attr->cap.srq_limit);
}

static void follow_log_level(void *state)
{
	struct srq *srq = state;

	ibal__poster_trace(&srq->shared.poster, TRACE_BY_LEVEL,
			   ibal_log_enabled(srq, IBAL_LOG_TRACE));
}

static int set_up_queue(struct srq *srq)
{
	struct poster *poster = &srq->shared.poster;

	poster->lock = &srq->shared.post_lock;
	poster->cold->dev = srq->pd->dev;
	poster->cold->keys.await = ibal__shared_await_key;
	ibal__poster_init(poster, srq, false);
	ibal__poster_set_gate(poster, POSTS_OPEN);
	ibal__log_follow(&srq->log_follower, srq, follow_log_level);
	if (ibal__shared_init(&srq->shared, &srq->task))
		return ibal_set_error(-ENOMEM, "cannot create an SRQ of depth %u: out of memory",
				      poster->cold->depth);
	return 0;
}

static int create_native(struct srq *srq)
{
	struct ibv_srq_init_attr init = { srq,
					  { srq->shared.cold.depth, srq->shared.cold.max_sge, 0 } };
	struct dev *dev = srq->pd->dev;
	int err = ibal__target_add(dev, &srq->target, srq, raise_event);

	if (err)
		return err;
	err = dev_provider(dev)->create_srq(srq->pd->native, &init, &srq->native);
	srq->shared.poster.native = srq->native;
	return ibal__dev_pinned(dev, err, "create an SRQ");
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
	made->shared.poster.cold = &made->shared.cold;
	ibal_task_init(&made->task, made, 0, run, made);
	err = configure(made, attr);
	if (!err)
		err = set_up_queue(made);
	return ibal__child_finish(made, err ? err : create_native(made), &srq->obj);
}

static NOINLINE int post_to_srq(ibal_srq_t srq, const struct ibv_recv_wr *wr)
{
	const struct pin_ctx ctx = pin_ctx_for(srq.obj);
	int err;
	struct srq *state = ctx_pin_as(ctx, &ibal__srq_class, &err);

	if (unlikely(!state))
		return err;

	const struct pin_ctx pinned ON_EXIT(leave_on_exit) = ctx;

	(void)pinned;
	if (unlikely(!wr))
		return ibal__fail_null("ibal_srq_post_recv", "wr");
	return ibal__post(WR_ID_SHARED, &state->shared.poster, wr);
}

static inline void *poster_of(const struct slot *slot)
{
	return &((struct srq *)slot->state)->shared.poster;
}

static const struct call post_call = { POST_CALL(ibal__srq_class, poster_of), MEMOS_OF_SRQS };

static HOT NOINLINE int post_recv(ibal_srq_t srq, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_SHARED, ONE_BY_SEARCH, &post_call, srq.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_srq(srq, wr);
}

static HOT NOINLINE int post_recvs(ibal_srq_t srq, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_SHARED, CHAIN, &post_call, srq.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_srq(srq, wr);
}

int ibal_srq_post_recv(ibal_srq_t srq, const struct ibv_recv_wr *wr)
{
	if (unlikely(!wr))
		return post_to_srq(srq, wr);
	return wr->next ? post_recvs(srq, wr) : post_recv(srq, wr);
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

void ibal__srq_set_supplier(ibal_srq_t srq, ibal_obj_t handle, supplier_fn *reclaim)
{
	void *state;

	if (ibal_pin_as(srq.obj, &ibal__srq_class, &state))
		return;
	supplier_set(&((struct srq *)state)->supplier, handle, reclaim);
	ibal_unpin(srq.obj);
}

static int fill_info(void *state, void *to)
{
	const struct srq *srq = state;

	*(struct ibal_srq_info *)to = (struct ibal_srq_info){
		.pd = { ibal_obj_handle(srq->pd) },
		.cap = { .max_wr = srq->shared.cold.depth, .max_sge = srq->shared.cold.max_sge },
		.outstanding = shared_outstanding(&srq->shared),
		.in_doubt = srq->shared.in_doubt,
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
