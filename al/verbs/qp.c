/* A QP as an object: creating it, tearing it down, and the calls on its handle. */
#include "al/verbs/qp.h"

#include <stdlib.h>

#include "al/verbs/host_native.h"
#include "al/verbs/post.h"

#define DEFAULT_DEPTH 128
#define DEFAULT_SGES 4
#define DEFAULT_INLINE 64
#define INLINE_STEP 16
/* Without signal_every, this matters only within long chains. */
#define DEFAULT_SIGNAL_EVERY 32
/* One probe for a waiter, and one more as the QP ends. */
#define PROBE_SLOTS 2

/* Kinds of slab. Add a queue's enum wr_id_kind. */
enum {
	SLAB_OF_QUEUES = 1,
	SLAB_OF_LOCKS = 3,
};

/* Hang up here, not in the teardown hook, which runs only after the connection has closed. */
static void closing(void *state)
{
	struct qp *qp = state;

	if (qp->connection)
		ibal__qp_closing(qp);
	/* The teardown waits for the windows too, so they must not wait for it. */
	if (qp->rq && qp->sq->poster.cold->had_windows)
		ibal__cq_close_queue(qp->sq);
}

static void return_requests(struct qp *qp, struct queue *queue)
{
	if (qp->on_reclaim || queue == qp->sq)
		ibal__cq_reclaim(queue, qp->on_reclaim, queue->context);
	else
		ibal__cq_reclaim(queue, supplier_reclaim, &qp->supplier);
}

/* It runs again from the top if the device needs time, or if on_reclaim throws. */
static int teardown(void *state)
{
	struct qp *qp = state;
	struct queue *const queues[] = { qp->sq, qp->rq };
	int err;

	if (!qp->rq)
		return 0;
	/* From here on, only the teardown returns completions. */
	ibal__qp_pause(qp, true);
	err = ibal__qp_destroy_native(qp);
	if (!err && qp->parent_domain)
		err = ibal__dev_destroyed(qp->dev,
					  dev_provider(qp->dev)->dealloc_pd(qp->parent_domain),
					  "free the QP's parent domain");
	if (err)
		return err;
	qp->parent_domain = NULL;
	ibal__target_remove(qp->dev, &qp->target);
	if (qp->ended_in != QP_INIT && !qp->end_told)
		ibal__qp_log_end(qp);
	for (size_t i = 0; i < ARRAY_SIZE(queues); i++) {
		ibal__cq_flush_all(queues[i]);
		if (!queues[i]->shared)
			return_requests(qp, queues[i]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(queues); i++) {
		ibal__keys_clear(&queues[i]->poster.cold->keys);
		ibal__cq_unreserve(queues[i]);
	}
	if (qp->srq)
		ibal__shared_leave(qp->rq, qp->ended_in != QP_INIT);
	return 0;
}

static void free_queue(const struct queue_cold *rest)
{
	if (rest->queue) {
		ibal__ring_free(&rest->queue->ring);
		ibal__poster_free(&rest->queue->poster);
	}
	ibal__slab_free(rest->queue);
	ibal__slab_free(rest->own_lock);
}

static void release(void *state)
{
	struct qp *qp = state;

	if (qp->connection && qp->connection->release)
		qp->connection->release(qp->connection);
	ibal__log_unfollow(&qp->log_follower);
	for (size_t i = 0; i < ARRAY_SIZE(qp->cold_queues); i++)
		free_queue(&qp->cold_queues[i]);
	if (!qp->rq)
		return;
	pthread_mutex_destroy(&qp->control);
	pthread_mutex_destroy(&qp->source_mutex);
	pthread_mutex_destroy(&qp->groups_mutex);
}

static int fill_counters(void *state, void *to)
{
	const struct qp *qp = state;
	const struct ring *sends = &qp->sq->ring, *recvs = &qp->rq->ring;
	struct ibal_qp_counters *counters = to;

	/* Read heads before tails, so that the returned counts never exceed the posted ones. */
	counters->sends_returned = load_acquire(&sends->head) - cold(qp->sq)->first;
	counters->recvs_returned = load_acquire(&recvs->head) - cold(qp->rq)->first;
	counters->sends_posted = load_acquire(&sends->tail) - cold(qp->sq)->first;
	counters->recvs_posted = qp->srq ? 0 : load_acquire(&recvs->tail) - cold(qp->rq)->first;
	counters->errors = sends->errors + recvs->errors;
	counters->full = qp->sq->poster.cold->refused_full + qp->rq->poster.cold->refused_full;
	return 0;
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct qp *qp = state;
	const enum qp_state now = qp->state;
	const char *sending = now == QP_RTS ? "connected" : "unconnected";
	struct ibal_qp_counters counters;

	fill_counters(state, &counters);
	ibal_dump_number(dumper, "qp_num", qp->sq->poster.cold->qp_num);
	ibal_dump_string(dumper, "connection", now >= QP_ENDING ? "ended" : sending);
	ibal_dump_number(dumper, "sends", counters.sends_posted - counters.sends_returned);
	if (!qp->srq)
		ibal_dump_number(dumper, "recvs", counters.recvs_posted - counters.recvs_returned);
	if (qp->type != IBV_QPT_RC)
		ibal_dump_string(dumper, "transport", qp_type_name(qp->type));
}

const struct ibal_class ibal__qp_class = {
	.name = "qp",
	.size = sizeof(struct qp),
	.closing = closing,
	.teardown = teardown,
	.release = release,
	.dump = dump,
};

/* ---- Creating ---- */

static void ignore_completions(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)wc;
	(void)count;
	(void)context;
}

/* Returns NULL if there is no memory. */
static struct queue *queue_new(struct qp *qp, enum wr_id_kind kind, struct cq *cq,
			       const struct ibal_qp_attr *attr)
{
	const bool is_member = kind == WR_ID_RECV && qp->srq;
	struct queue_cold *rest = &qp->cold_queues[kind];
	struct queue *queue;

	rest->own_lock =
		ibal__slab_alloc(ibal__slabs_of(qp), SLAB_OF_LOCKS + kind, sizeof(*rest->own_lock));
	if (!rest->own_lock)
		return NULL;
	queue = ibal__slab_alloc(ibal__slabs_of(qp), SLAB_OF_QUEUES + kind,
				 sizeof(*queue) + is_member * sizeof(*queue->member));
	if (!queue)
		return NULL;
	queue->handle = ibal_obj_handle(qp);
	queue->slot = slot_of(queue->handle);
	queue->on_completion = attr->on_completion ? attr->on_completion : ignore_completions;
	queue->context = attr->obj.context;
	queue->poster.lock = rest->own_lock;
	queue->poster.cold = &rest->poster;
	list_init(&queue->ready);
	rest->queue = queue;
	rest->cq = cq;
	rest->poster.dev = qp->dev;
	rest->poster.keys.object = qp;
	list_init(&rest->with_events);
	if (is_member) {
		queue->shared = &qp->srq->shared;
		list_init(&queue->member->arrived);
		queue->member->taken = &queue->member->arrived;
	}
	return queue;
}

/* Makes the object, with all that its teardown relies on. */
static int qp_new(ibal_pd_t pd, const struct ibal_qp_attr *attr, struct qp **made)
{
	static const struct ibal_class *const classes[] = { &ibal__pd_class, &ibal__cq_class,
							    &ibal__cq_class, &ibal__srq_class };
	const ibal_obj_t parents[] = { pd.obj,
				       attr->send_cq.obj ? attr->send_cq.obj : attr->recv_cq.obj,
				       attr->recv_cq.obj ? attr->recv_cq.obj : attr->send_cq.obj,
				       attr->srq.obj };
	const unsigned count = attr->srq.obj ? 4 : 3;
	void *states[ARRAY_SIZE(parents)] = { NULL }, *state;
	struct qp *qp;
	int err = ibal__state_of(pd.obj, classes[0], &states[0]);

	if (!err && !parents[1])
		return ibal_set_error(-EINVAL, "a QP needs a CQ: set send_cq, recv_cq or both");
	for (unsigned i = 1; i < count && !err; i++)
		err = ibal__state_of(parents[i], classes[i], &states[i]);
	if (!err)
		err = ibal__obj_new_packed(&ibal__qp_class, parents, count, &attr->obj, &state);
	if (err)
		return err;
	qp = state;
	qp->pd = states[0];
	qp->dev = qp->pd->dev;
	qp->srq = states[3];
	qp->sq = queue_new(qp, WR_ID_SEND, states[1], attr);
	qp->rq = qp->sq ? queue_new(qp, WR_ID_RECV, states[2], attr) : NULL;
	if (!qp->rq) {
		ibal_obj_abort(qp);
		return ibal_set_error(-ENOMEM, "cannot create the QP: out of memory");
	}
	qp->sq->recvs = qp->rq;
	ibal__obj_set_part(qp, qp->sq);
	pthread_mutex_init(&qp->source_mutex, NULL);
	pthread_mutex_init(&qp->groups_mutex, NULL);
	ibal__qp_init_state(qp);
	*made = qp;
	return 0;
}

static int check_parents(const struct qp *qp)
{
	const void *stranger = NULL;

	if (cold(qp->sq)->cq->dev != qp->dev)
		stranger = cold(qp->sq)->cq;
	else if (cold(qp->rq)->cq->dev != qp->dev)
		stranger = cold(qp->rq)->cq;
	else if (qp->srq && qp->srq->pd->dev != qp->dev)
		stranger = qp->srq;
	if (!stranger)
		return 0;
	return ibal_set_error(
		-EXDEV, "cannot create the QP: %s and %s were made from different device handles",
		ibal_obj_name(qp->pd), ibal_obj_name(stranger));
}

static int set_type(struct qp *qp, const struct ibal_qp_attr *attr)
{
	qp->type = attr->type ? attr->type : IBV_QPT_RC;
	qp->qkey = qp->type == IBV_QPT_UD ? attr->qkey : 0;
	if (qp->type == IBV_QPT_RC)
		return 0;
	if (qp->type != IBV_QPT_UC && qp->type != IBV_QPT_UD)
		return ibal_set_error(-EINVAL,
				      "cannot create a QP of type %d: use IBV_QPT_RC, _UC or _UD",
				      (int)attr->type);
	return ibal__dev_check_unreliable(qp->dev, "UC or UD QPs");
}

static int set_sizes(struct qp *qp, const struct ibv_qp_cap *cap)
{
	const struct dev *dev = qp->dev;
	const int depth = dev->limits.max_qp_wr, sges = dev->limits.max_sge;
	const int send_sges = dev->adapter.max_send_sge ? dev->adapter.max_send_sge : sges;
	const int recv_sges = dev->adapter.max_recv_sge ? dev->adapter.max_recv_sge : sges;
	struct poster *sends = &qp->sq->poster, *recvs = &qp->rq->poster;
	int err;

	sends->cold->depth = cap->max_send_wr;
	sends->cold->max_sge = cap->max_send_sge;
	err = ibal__dev_fit(dev, &sends->cold->depth, DEFAULT_DEPTH, depth, "cap.max_send_wr");
	if (!err)
		err = ibal__dev_fit(dev, &sends->cold->max_sge, DEFAULT_SGES, send_sges,
				    "cap.max_send_sge");
	if (err || qp->srq)
		return err;
	recvs->cold->depth = cap->max_recv_wr;
	recvs->cold->max_sge = cap->max_recv_sge;
	err = ibal__dev_fit(dev, &recvs->cold->depth, DEFAULT_DEPTH, depth, "cap.max_recv_wr");
	return err ? err
		   : ibal__dev_fit(dev, &recvs->cold->max_sge, DEFAULT_SGES, recv_sges,
				   "cap.max_recv_sge");
}

static bool keeps_order(const struct qp *qp)
{
	return !(qp->dev->adapter.traits & ADAPTER_UNORDERED);
}

static void set_signaling(struct qp *qp, const struct ibal_qp_attr *attr)
{
	struct poster *sends = &qp->sq->poster;

	sends->selective = attr->selective_signaling;
	sends->signal_every = attr->signal_every ? attr->signal_every : DEFAULT_SIGNAL_EVERY;
	/* If sends can finish out of order, each one needs its own completion. */
	if (!keeps_order(qp) || !sends->selective)
		sends->signal_every = 1;
	sends->signal_last = 1;
	sends->unsignaled = sends->selective ? RECORD_SILENT : IBV_WC_SUCCESS;
	/* A probe is a write, which UD lacks. */
	if (qp->type != IBV_QPT_UD && sends->selective && attr->signal_every &&
	    sends->signal_every > 1 &&
	    sends->cold->depth + PROBE_SLOTS <= (uint32_t)qp->dev->limits.max_qp_wr)
		cold(qp->sq)->probe_slots = PROBE_SLOTS;
}

static bool is_single_threaded(const struct qp *qp)
{
	return cold(qp->sq)->cq->single_threaded && cold(qp->rq)->cq->single_threaded;
}

static void trace(struct qp *qp, enum trace_reason reason, bool on)
{
	ibal__poster_trace(&qp->sq->poster, reason, on);
	ibal__poster_trace(&qp->rq->poster, reason, on);
}

static void follow_log_level(void *qp)
{
	trace(qp, TRACE_BY_LEVEL, ibal_log_enabled(qp, IBAL_LOG_TRACE));
}

static void set_up_posters(struct qp *qp)
{
	qp->sq->poster.cold->type = qp->type;
	ibal__poster_init(&qp->sq->poster, qp, is_single_threaded(qp));
	ibal__poster_init_sends(&qp->sq->poster);
	ibal__poster_init(&qp->rq->poster, qp, is_single_threaded(qp));
	if (!qp->srq)
		ibal__poster_set_gate(&qp->rq->poster, POSTS_OPEN);
	ibal__log_follow(&qp->log_follower, qp, follow_log_level);
}

static COLD int fail_depth(const struct poster *poster)
{
	return ibal_set_error(-ENOMEM, "cannot create a QP of depth %u: out of memory",
			      poster->cold->depth);
}

/* A datagram is one packet. */
static int set_up_datagrams(struct qp *qp)
{
	struct poster *sends = &qp->sq->poster;
	struct ibv_port_attr port;
	const int err = ibal__dev_query_port(qp->dev, qp->port, &port);

	if (err)
		return err;
	sends->max_message = UINT32_C(128) << min_u32(qp->path.mtu, port.active_mtu);
	sends->cold->pd = qp->pd->native;
	sends->cold->ahs = calloc(sends->cold->depth, sizeof(*sends->cold->ahs));
	if (!sends->cold->ahs)
		return fail_depth(sends);
	ibal__cq_expect_datagrams(cold(qp->rq)->cq);
	return 0;
}

static int configure(struct qp *qp, const struct ibal_qp_attr *attr)
{
	int err = check_parents(qp);

	qp->on_reclaim = attr->on_reclaim;
	qp->on_event = attr->on_event;
	qp->addr_change_events = attr->addr_change_events;
	if (!err)
		err = set_type(qp, attr);
	if (!err)
		err = set_sizes(qp, &attr->cap);
	if (err)
		return err;
	set_signaling(qp, attr);
	set_up_posters(qp);
	err = ibal__qp_set_path(qp, attr->port, &attr->path);
	return err || qp->type != IBV_QPT_UD ? err : set_up_datagrams(qp);
}

static int set_up_queue(struct qp *qp, struct queue *queue, enum wr_id_kind kind)
{
	struct poster *poster = &queue->poster;
	int err;

	poster->cold->keys.retired = &queue->ring.retired;
	poster->cold->keys.await = ibal__cq_await_key;
	/* Set up the ring first: a polling thread can find the queue as soon as it is attached. */
	if (ibal__ring_init(&queue->ring, poster->cold->depth, keeps_order(qp), ibal__slabs_of(qp)))
		return fail_depth(poster);
	err = ibal__cq_reserve(queue, kind);
	store_relaxed(&poster->signaled, cold(queue)->first);
	return err;
}

static struct ibv_qp_cap cap_of(const struct qp *qp)
{
	return (struct ibv_qp_cap){
		.max_send_wr = qp->sq->poster.cold->depth,
		.max_recv_wr = qp->rq->poster.cold->depth,
		.max_send_sge = qp->sq->poster.cold->max_sge,
		.max_recv_sge = qp->rq->poster.cold->max_sge,
		.max_inline_data = qp->sq->poster.max_inline,
	};
}

static int explain_refusal(struct qp *qp, int err)
{
	const struct poster *sends = &qp->sq->poster;

	if (err == -EOPNOTSUPP)
		return ibal_set_error(err, "%s has no %s QPs", dev_name(qp->dev),
				      qp->type == IBV_QPT_RC ? "reliable connected (RC)"
							     : qp_type_name(qp->type));
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses a QP of %u sends, %u SGEs and %u inline bytes: ask for less",
			dev_name(qp->dev), sends->cold->depth, sends->cold->max_sge,
			sends->max_inline);
	return ibal__dev_pinned(qp->dev, err, "create a QP");
}

/* Makes a native QP that build_send() can post to. Returns false if the device has none. */
static bool try_building(struct qp *qp, struct ibv_qp_init_attr init)
{
	struct poster *sends = &qp->sq->poster;

	sends->builds = qp->parent_domain && qp->type == IBV_QPT_RC &&
			!dev_provider(qp->dev)->create_building_qp(
				&qp->dev->adapter, qp->parent_domain, &init, sends->cold->opcodes,
				&qp->native);
	return sends->builds;
}

/* *declined says that an error is the device's or the hook's, and not the library's own. */
static int try_native(struct qp *qp, const struct ibal_qp_attr *attr, uint32_t max_inline,
		      bool *declined)
{
	struct ibv_pd *pd = qp->parent_domain ? qp->parent_domain : qp->pd->native;
	struct ibv_qp_init_attr init = {
		.qp_context = qp,
		.send_cq = cold(qp->sq)->cq->native,
		.recv_cq = cold(qp->rq)->cq->native,
		.srq = qp->srq ? qp->srq->native : NULL,
		.qp_type = qp->type,
	};

	qp->sq->poster.max_inline = max_inline;
	init.cap = cap_of(qp);
	init.cap.max_send_wr += cold(qp->sq)->probe_slots;
	if (attr->create_native)
		return ibal__host_create_qp(qp, attr, pd, &init, declined);
	*declined = true;
	if (try_building(qp, init))
		return 0;
	return explain_refusal(
		qp, dev_provider(qp->dev)->create_qp(&qp->dev->adapter, pd, &init, &qp->native));
}

/*
 * In a thread domain the driver takes no lock. If the QP cannot join it, the driver locks as usual.
 */
static void join_thread_domain(struct qp *qp)
{
	struct cq *cq = cold(qp->sq)->cq;

	if (is_single_threaded(qp) && cq->domain &&
	    !dev_provider(qp->dev)->alloc_parent_domain(qp->pd->native, cq->domain,
							&qp->parent_domain))
		qp->sq->poster.lock = &cq->doorbell;
}

/* No device reports its limit on inline data, so try smaller sizes until one is accepted. */
static int create_native(struct qp *qp, const struct ibal_qp_attr *attr)
{
	const uint32_t max_inline = attr->cap.max_inline_data;
	const struct poster *sends = &qp->sq->poster;
	bool declined;
	int err;

	join_thread_domain(qp);
	err = try_native(qp, attr, max_inline ? max_inline : DEFAULT_INLINE, &declined);
	while (err == -EINVAL && declined && !max_inline && sends->max_inline)
		err = try_native(qp, attr, sends->max_inline - INLINE_STEP, &declined);
	if (err)
		return err;
	qp->sq->poster.native = qp->rq->poster.native = qp->native;
	qp->sq->poster.cold->qp_num = qp->rq->poster.cold->qp_num = qp->native->qp_num;
	ibal__ring_label(&qp->sq->ring, qp->native->qp_num);
	ibal__ring_label(&qp->rq->ring, qp->native->qp_num);
	if (qp->srq) {
		ibal__shared_join(qp->rq);
		ibal__cq_map(qp->rq);
	}
	return ibal__qp_init_native(qp);
}

/*
 * A UD QP can receive from its SRQ before it is live. A CQ that fails to pin a QP assumes that it
 * is closing and pauses its queue, so resume the queue after the commit.
 */
static int finish_ud(struct qp *qp, ibal_obj_t *stored)
{
	const ibal_obj_t handle = ibal_obj_handle(qp);
	const int err = ibal_obj_commit(qp, stored);

	if (!err && ibal_callback_begin(handle)) {
		ibal__qp_pause(qp, false);
		ibal_callback_end(handle);
	}
	return err;
}

int ibal_qp_create(ibal_pd_t pd, const struct ibal_qp_attr *attr, ibal_qp_t *qp)
{
	struct qp *made = NULL;
	int err;

	if (!attr || !qp)
		return ibal__fail_null("ibal_qp_create", attr ? "qp" : "attr");
	err = qp_new(pd, attr, &made);
	if (!made)
		return err;
	err = configure(made, attr);
	if (!err)
		err = ibal__target_add(made->dev, &made->target, made, ibal__qp_async_event);
	if (!err)
		err = set_up_queue(made, made->sq, WR_ID_SEND);
	if (!err)
		err = set_up_queue(made, made->rq, WR_ID_RECV);
	if (!err)
		err = create_native(made, attr);
	if (!err && made->type == IBV_QPT_UD)
		return finish_ud(made, &qp->obj);
	return ibal__child_finish(made, err, &qp->obj);
}

/* ---- Calls on a QP ---- */

static COLD int refuse_post(const struct qp *qp, enum wr_id_kind kind)
{
	if (kind == WR_ID_SEND)
		return ibal__fail_null("ibal_qp_post_send", "wr");
	if (!qp->srq)
		return ibal__fail_null("ibal_qp_post_recv", "wr");
	return ibal_set_error(-EINVAL, "%s takes its buffers from %s: post them there",
			      ibal_obj_name(qp), ibal_obj_name(qp->srq));
}

static NOINLINE int post_to_qp(enum wr_id_kind kind, ibal_qp_t handle, const void *wr)
{
	const struct pin_ctx ctx = pin_ctx_for(handle.obj);
	int err;
	struct qp *qp = ctx_pin_as(ctx, &ibal__qp_class, &err);

	if (unlikely(!qp))
		return err;

	const struct pin_ctx pinned ON_EXIT(leave_on_exit) = ctx;
	struct queue *queue = kind == WR_ID_SEND ? qp->sq : qp->rq;
	struct cq *const occupied ON_EXIT(cq_leave) = cq_enter(cold(queue)->cq);

	(void)pinned;
	(void)occupied;
	if (unlikely(!wr) || unlikely(queue->shared))
		return refuse_post(qp, kind);
	if (unlikely(load_relaxed(&queue->poster.cold->suspect)))
		ibal__qp_recover(qp);
	return ibal__post(kind, &queue->poster, wr);
}

/*
 * A thread that has no memo of a queue has not used it lately, so its lines are probably not in the
 * cache. Fetch them together, and not each when the previous one has led to it.
 */
static ALWAYS_INLINE void *fetch_poster(struct queue *queue)
{
#pragma GCC unroll 8
	for (size_t at = 0; at < offsetof(struct queue, poster.recent.first.waiters);
	     at += CACHE_LINE)
		__builtin_prefetch((const char *)queue + at, 1);
	return &queue->poster;
}

static inline void *sends_of(const struct slot *slot)
{
	return fetch_poster(slot->part);
}

static inline void *recvs_of(const struct slot *slot)
{
	return fetch_poster(((struct queue *)slot->part)->recvs);
}

static const struct call send_call = { POST_CALL(ibal__qp_class, sends_of), MEMOS_OF_SENDS };
static const struct call recv_call = { POST_CALL(ibal__qp_class, recvs_of), MEMOS_OF_RECVS };

static HOT NOINLINE int post_send_by_search(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_SEND, ONE_BY_SEARCH, &send_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_qp(WR_ID_SEND, qp, wr);
}

static HOT NOINLINE int post_send(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_SEND, ONE_BY_MEMO, &send_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_send_by_search(qp, wr);
}

static HOT NOINLINE int post_sends(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_SEND, CHAIN, &send_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_qp(WR_ID_SEND, qp, wr);
}

int ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr)
{
	if (unlikely(!wr))
		return post_to_qp(WR_ID_SEND, qp, wr);
	return wr->next ? post_sends(qp, wr) : post_send(qp, wr);
}

static HOT NOINLINE int post_recv_by_search(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_RECV, ONE_BY_SEARCH, &recv_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_qp(WR_ID_RECV, qp, wr);
}

static HOT NOINLINE int post_recv(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_RECV, ONE_BY_MEMO, &recv_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_recv_by_search(qp, wr);
}

static HOT NOINLINE int post_recvs(ibal_qp_t qp, const void *wr)
{
	const int result = post_by_shortcut(WR_ID_RECV, CHAIN, &recv_call, qp.obj, wr);

	return likely(result != POST_AGAIN) ? result : post_to_qp(WR_ID_RECV, qp, wr);
}

int ibal_qp_post_recv(ibal_qp_t qp, const struct ibv_recv_wr *wr)
{
	if (unlikely(!wr))
		return post_to_qp(WR_ID_RECV, qp, wr);
	return wr->next ? post_recvs(qp, wr) : post_recv(qp, wr);
}

int ibal_qp_modify(ibal_qp_t qp, const struct ibv_qp_attr *attr, int mask)
{
	void *state;
	int err = ibal_pin_as(qp.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = qp.obj;

	return attr ? ibal__qp_modify(state, attr, mask)
		    : ibal__fail_null("ibal_qp_modify", "attr");
}

void ibal__qp_set_supplier(ibal_qp_t qp, ibal_obj_t handle, supplier_fn *reclaim)
{
	void *state;

	if (ibal_pin_as(qp.obj, &ibal__qp_class, &state))
		return;
	supplier_set(&((struct qp *)state)->supplier, handle, reclaim);
	ibal_unpin(qp.obj);
}

static int fill_info(void *state, void *to)
{
	const struct qp *qp = state;

	*(struct ibal_qp_info *)to = (struct ibal_qp_info){
		.dev = { ibal_obj_handle(qp->dev) },
		.pd = { ibal_obj_handle(qp->pd) },
		.send_cq = { ibal_obj_handle(cold(qp->sq)->cq) },
		.recv_cq = { ibal_obj_handle(cold(qp->rq)->cq) },
		.srq = { qp->srq ? ibal_obj_handle(qp->srq) : 0 },
		.qp_num = qp->sq->poster.cold->qp_num,
		.cap = cap_of(qp),
		.port = qp->port,
	};
	return 0;
}

int ibal_qp_get_info(ibal_qp_t qp, struct ibal_qp_info *info)
{
	return ibal__get(qp.obj, &ibal__qp_class, fill_info, info, "ibal_qp_get_info", "info");
}

int ibal_qp_get_counters(ibal_qp_t qp, struct ibal_qp_counters *counters)
{
	return ibal__get(qp.obj, &ibal__qp_class, fill_counters, counters, "ibal_qp_get_counters",
			 "counters");
}

int ibal_qp_trace(ibal_qp_t qp, bool on)
{
	void *state;
	const int err = ibal_pin_as(qp.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	trace(state, TRACE_BY_REQUEST, on);
	ibal_unpin(qp.obj);
	return 0;
}

static int query(void *state, void *to)
{
	struct ibv_qp_attr *attr = to;
	const int err = ibal__qp_query(state, attr);

	attr->cap = cap_of(state);
	return err;
}

int ibal_qp_query(ibal_qp_t qp, struct ibv_qp_attr *attr)
{
	return ibal__get(qp.obj, &ibal__qp_class, query, attr, "ibal_qp_query", "attr");
}

struct ibv_qp *ibal_qp_native(ibal_qp_t qp)
{
	return ibal__native(qp.obj, &ibal__qp_class, offsetof(struct qp, native));
}
