/* Making a QP, and describing it. */
#include "al/verbs/qp.h"

#include "al/core/class_ext.h"

#define DEFAULT_DEPTH 128
#define DEFAULT_SGES 4
#define DEFAULT_INLINE 64

/* Not in the teardown, which waits for the connection to close. */
static void closing(void *state)
{
	struct qp *qp = state;

	if (qp->connection)
		ibal__qp_hang_up(qp);
}

static void release(void *state)
{
	struct qp *qp = state;

	if (qp->connection && qp->connection->release)
		qp->connection->release(qp->connection);
	ibal__wq_free(&qp->sq);
	ibal__wq_free(&qp->rq);
	pthread_mutex_destroy(&qp->control);
}

static int fill_counters(void *state, void *to)
{
	const struct qp *qp = state;
	struct ibal_qp_counters *counters = to;

	/* Heads before tails, so that no more seem to have returned than were posted. */
	counters->sends_returned = load_acquire(&qp->sq.head) - qp->sq.first;
	counters->recvs_returned = load_acquire(&qp->rq.head) - qp->rq.first;
	counters->sends_posted = load_acquire(&qp->sq.tail) - qp->sq.first;
	counters->recvs_posted = qp->rq.srq ? 0 : load_acquire(&qp->rq.tail) - qp->rq.first;
	counters->errors = qp->errors;
	counters->full = qp->full;
	return 0;
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct qp *qp = state;
	const char *sending = qp->sq.open ? "connected" : "unconnected";
	struct ibal_qp_counters counters;

	fill_counters(state, &counters);
	ibal_dump_number(dumper, "qp_num", qp->sq.qp_num);
	ibal_dump_string(dumper, "connection", qp->ended ? "ended" : sending);
	ibal_dump_number(dumper, "sends", counters.sends_posted - counters.sends_returned);
	if (!qp->rq.srq)
		ibal_dump_number(dumper, "recvs", counters.recvs_posted - counters.recvs_returned);
}

const struct ibal_class ibal__qp_class = {
	.name = "qp",
	.size = sizeof(struct qp),
	.closing = closing,
	.teardown = ibal__qp_teardown,
	.release = release,
	.dump = dump,
};

static void prepare_queue(struct qp *qp, struct wq *wq, struct cq *cq)
{
	wq->qp = qp;
	wq->cq = cq;
	wq->handle = ibal_obj_handle(qp);
	wq->ordered = !(qp->dev->adapter.traits & ADAPTER_UNORDERED);
	list_init(&wq->ready);
	list_init(&wq->waiters);
	list_init(&wq->member);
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
		err = ibal_obj_new(&ibal__qp_class, parents, count, &attr->obj, &state);
	if (err)
		return err;
	qp = state;
	qp->pd = states[0];
	qp->dev = qp->pd->dev;
	prepare_queue(qp, &qp->sq, states[1]);
	prepare_queue(qp, &qp->rq, states[2]);
	qp->rq.srq = states[3];
	qp->rq.open = true;
	qp->sq.is_send = true;
	pthread_mutex_init(&qp->control, NULL);
	list_init(&qp->eventful);
	ibal_task_init(&qp->task, qp, 0, ibal__qp_run, qp);
	*made = qp;
	return 0;
}

static int check_parents(const struct qp *qp)
{
	const void *stranger = NULL;

	if (qp->sq.cq->dev != qp->dev)
		stranger = qp->sq.cq;
	else if (qp->rq.cq->dev != qp->dev)
		stranger = qp->rq.cq;
	else if (qp->rq.srq && qp->rq.srq->pd->dev != qp->dev)
		stranger = qp->rq.srq;
	if (!stranger)
		return 0;
	return ibal_set_error(
		-EXDEV,
		"cannot create the QP: %s and %s were not made from one opening of a device",
		ibal_obj_name(qp->pd), ibal_obj_name(stranger));
}

static int set_sizes(struct qp *qp, const struct ibv_qp_cap *cap)
{
	const struct dev *dev = qp->dev;
	const int depth = dev->limits.max_qp_wr, sges = dev->limits.max_sge;
	int err;

	qp->sq.depth = cap->max_send_wr;
	qp->sq.max_sge = cap->max_send_sge;
	err = ibal__dev_fit(dev, &qp->sq.depth, DEFAULT_DEPTH, depth, "cap.max_send_wr");
	if (!err)
		err = ibal__dev_fit(dev, &qp->sq.max_sge, DEFAULT_SGES, sges, "cap.max_send_sge");
	qp->max_read_sge = qp->sq.max_sge;
	if (dev->limits.max_sge_rd > 0)
		qp->max_read_sge = min_u32(qp->max_read_sge, (uint32_t)dev->limits.max_sge_rd);
	if (qp->rq.srq) {
		qp->rq.max_sge = qp->rq.srq->max_sge;
		return err;
	}
	qp->rq.depth = cap->max_recv_wr;
	qp->rq.max_sge = cap->max_recv_sge;
	if (!err)
		err = ibal__dev_fit(dev, &qp->rq.depth, DEFAULT_DEPTH, depth, "cap.max_recv_wr");
	if (!err)
		err = ibal__dev_fit(dev, &qp->rq.max_sge, DEFAULT_SGES, sges, "cap.max_recv_sge");
	return err;
}

static uint32_t opcodes_of(unsigned features)
{
	uint32_t opcodes = 1U << IBV_WR_SEND | 1U << IBV_WR_RDMA_WRITE | 1U << IBV_WR_RDMA_READ;

	if (features & IBAL_DEV_IMMEDIATE)
		opcodes |= 1U << IBV_WR_SEND_WITH_IMM | 1U << IBV_WR_RDMA_WRITE_WITH_IMM;
	if (features & IBAL_DEV_ATOMICS)
		opcodes |= 1U << IBV_WR_ATOMIC_CMP_AND_SWP | 1U << IBV_WR_ATOMIC_FETCH_AND_ADD;
	if (features & IBAL_DEV_INVALIDATE)
		opcodes |= 1U << IBV_WR_LOCAL_INV;
	if (features & IBAL_DEV_SEND_WITH_INV)
		opcodes |= 1U << IBV_WR_SEND_WITH_INV;
	return opcodes;
}

static int configure(struct qp *qp, const struct ibal_qp_attr *attr)
{
	int err = check_parents(qp);

	qp->context = attr->obj.context;
	qp->on_completion = attr->on_completion;
	qp->on_reclaim = attr->on_reclaim;
	qp->on_event = attr->on_event;
	qp->sq.selective = attr->selective_signaling;
	qp->opcodes = opcodes_of(qp->dev->adapter.info.features);
	qp->max_message = qp->dev->max_message;
	qp->tracing = ibal_log_enabled(qp, IBAL_LOG_TRACE);
	qp->sq.plain =
		!qp->tracing && !qp->sq.selective && !(qp->dev->adapter.traits & ADAPTER_SIGPIPE);
	qp->rq.plain = !qp->tracing && !qp->rq.srq;
	if (!err)
		err = set_sizes(qp, &attr->cap);
	return err ? err : ibal__qp_set_path(qp, attr->port, &attr->path);
}

static int set_up_queue(struct wq *wq)
{
	/* The rings come first, since a reaper can find the queue as soon as it has a place. */
	if (!ibal__wq_init(wq)) {
		int err = ibal__cq_attach(wq);

		if (err || !ibal__hold_join(wq))
			return err;
	}
	return ibal_set_error(-ENOMEM, "cannot create a QP of depth %u: out of memory", wq->depth);
}

static struct ibv_qp_cap cap_of(const struct qp *qp)
{
	return (struct ibv_qp_cap){
		.max_send_wr = qp->sq.depth,
		.max_recv_wr = qp->rq.depth,
		.max_send_sge = qp->sq.max_sge,
		.max_recv_sge = qp->rq.srq ? 0 : qp->rq.max_sge,
		.max_inline_data = qp->max_inline,
	};
}

static int try_native(struct qp *qp, uint32_t max_inline)
{
	struct ibv_qp_init_attr init = {
		.qp_context = qp,
		.send_cq = qp->sq.cq->native,
		.recv_cq = qp->rq.cq->native,
		.srq = qp->rq.srq ? qp->rq.srq->native : NULL,
		.qp_type = IBV_QPT_RC,
	};

	qp->max_inline = max_inline;
	init.cap = cap_of(qp);
	return dev_provider(qp->dev)->create_qp(qp->pd->native, &init, &qp->native);
}

/* No device tells its limit on inline data, except by refusing. */
static int create_native(struct qp *qp, uint32_t max_inline)
{
	int err = try_native(qp, max_inline ? max_inline : DEFAULT_INLINE);

	if (err == -EINVAL && !max_inline)
		err = try_native(qp, 0);
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses a QP of %u sends, %u SGEs and %u inline bytes: ask for less",
			dev_name(qp->dev), qp->sq.depth, qp->sq.max_sge, qp->max_inline);
	if (err)
		return ibal__dev_result(qp->dev, err, "create a QP");
	qp->sq.qp_num = qp->rq.qp_num = qp->native->qp_num;
	if (qp->rq.srq) {
		ibal__srq_join(&qp->rq);
		ibal__cq_map(&qp->rq);
	}
	return ibal__qp_init_native(qp);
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
		err = set_up_queue(&made->sq);
	if (!err)
		err = set_up_queue(&made->rq);
	if (!err)
		err = create_native(made, attr->cap.max_inline_data);
	return ibal__child_finish(made, err, &qp->obj);
}

static int fill_info(void *state, void *to)
{
	const struct qp *qp = state;

	*(struct ibal_qp_info *)to = (struct ibal_qp_info){
		.dev = { ibal_obj_handle(qp->dev) },
		.pd = { ibal_obj_handle(qp->pd) },
		.send_cq = { ibal_obj_handle(qp->sq.cq) },
		.recv_cq = { ibal_obj_handle(qp->rq.cq) },
		.srq = { qp->rq.srq ? ibal_obj_handle(qp->rq.srq) : 0 },
		.qp_num = qp->sq.qp_num,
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

static int query(void *state, void *to)
{
	struct qp *qp = state;
	struct ibv_qp_attr *attr = to;
	int err;

	/* libibverbs writes the state into the native QP, in a query as in a modify. */
	pthread_mutex_lock(&qp->control);
	err = dev_provider(qp->dev)->query_qp(qp->native, attr);
	pthread_mutex_unlock(&qp->control);
	attr->cap = cap_of(qp);
	return ibal__dev_result(qp->dev, err, "query the QP");
}

int ibal_qp_query(ibal_qp_t qp, struct ibv_qp_attr *attr)
{
	return ibal__get(qp.obj, &ibal__qp_class, query, attr, "ibal_qp_query", "attr");
}

struct ibv_qp *ibal_qp_native(ibal_qp_t qp)
{
	return ibal__native(qp.obj, &ibal__qp_class, offsetof(struct qp, native));
}
