/* Promises 1 and 2: any handle value is safe, and a hold keeps an object whole. */
#include "tests/contract/common.h"

enum kind {
	DEV,
	PD,
	MR,
	CQ,
	SRQ,
	QP,
	KINDS
};

static void dev_calls_give(ibal_dev_t dev, int error)
{
	struct ibv_async_event event = { .event_type = IBV_EVENT_PORT_ACTIVE };
	struct ibv_device_attr limits;
	struct ibal_dev_info info;
	struct ibv_port_attr port;
	struct ibv_gid_entry gid;
	ibal_pd_t pd;
	ibal_cq_t cq;

	require_fails(ibal_dev_get_info(dev, &info), error);
	require_fails(ibal_dev_query(dev, &limits), error);
	require_fails(ibal_dev_query_port(dev, 1, &port), error);
	require_fails(ibal_dev_query_gid(dev, 1, 0, &gid), error);
	require_fails(ibal_dev_feed_event(dev, &event), error);
	require_fails(ibal_pd_create(dev, NULL, &pd), error);
	require_fails(ibal_cq_create(dev, NULL, &cq), error);
}

static void pd_calls_give(struct rig *rig, ibal_pd_t pd, int error)
{
	struct ibal_mr_attr mr_attr = { .addr = &mr_attr, .length = sizeof(mr_attr) };
	struct ibal_qp_attr qp_attr = { .send_cq = rig->queue->cq };
	ibal_dev_t dev;
	ibal_srq_t srq;
	ibal_mr_t mr;
	ibal_qp_t qp;

	require_fails(ibal_pd_get_dev(pd, &dev), error);
	require_fails(ibal_mr_create(pd, &mr_attr, &mr), error);
	require_fails(ibal_mr_create_iova(pd, &mr_attr, 0, &mr), error);
	require_fails(ibal_mr_create_dmabuf(pd, &mr_attr, -1, 0, 0, &mr), error);
	require_fails(ibal_srq_create(pd, NULL, &srq), error);
	require_fails(ibal_qp_create(pd, &qp_attr, &qp), error);
}

static void cq_calls_give(struct rig *rig, ibal_cq_t cq, int error)
{
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .recv_cq = cq };
	struct ibal_cq_counters counters;
	struct ibal_cq_info info;
	struct ibv_wc wc;
	ibal_qp_t qp;

	require_fails(ibal_cq_process(cq, 1), error);
	require_fails(ibal_cq_poll(cq, 1, &wc), error);
	require_fails(ibal_cq_arm(cq, false), error);
	require_fails(ibal_cq_moderate(cq, 0, 0), error);
	require_fails(ibal_cq_get_info(cq, &info), error);
	require_fails(ibal_cq_get_counters(cq, &counters), error);
	if (cq.obj)
		require_fails(ibal_qp_create(rig->pd, &attr, &qp), error);
}

static void srq_calls_give(struct rig *rig, ibal_srq_t srq, int error)
{
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .srq = srq };
	struct ibal_srq_info info;
	ibal_qp_t qp;

	require_fails(ibal_srq_post_recv(srq, &(struct ibv_recv_wr){ 0 }), error);
	require_fails(ibal_srq_arm(srq, 1), error);
	require_fails(ibal_srq_get_info(srq, &info), error);
	if (srq.obj)
		require_fails(ibal_qp_create(rig->pd, &attr, &qp), error);
}

static void qp_calls_give(ibal_qp_t qp, int error)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct ibv_send_wr send = make_send(IBV_WR_SEND, NULL, NULL);
	struct ibal_qp_counters counters;
	struct ibal_qp_addr addr = { 0 };
	struct ibal_qp_info info;

	require_fails(ibal_qp_post_send(qp, &send), error);
	require_fails(ibal_qp_post_recv(qp, &(struct ibv_recv_wr){ 0 }), error);
	require_fails(ibal_qp_modify(qp, &attr, IBV_QP_STATE), error);
	require_fails(ibal_qp_query(qp, &attr), error);
	require_fails(ibal_qp_link(qp, &addr), error);
	require_fails(ibal_qp_get_addr(qp, &addr), error);
	require_fails(ibal_qp_get_info(qp, &info), error);
	require_fails(ibal_qp_get_counters(qp, &counters), error);
}

static void calls_give(struct rig *rig, enum kind kind, ibal_obj_t obj, int error)
{
	uint32_t key;

	if (kind == DEV)
		dev_calls_give((ibal_dev_t){ obj }, error);
	else if (kind == PD)
		pd_calls_give(rig, (ibal_pd_t){ obj }, error);
	else if (kind == MR)
		require_fails(ibal_mr_keys((ibal_mr_t){ obj }, &key, &key), error);
	else if (kind == CQ)
		cq_calls_give(rig, (ibal_cq_t){ obj }, error);
	else if (kind == SRQ)
		srq_calls_give(rig, (ibal_srq_t){ obj }, error);
	else
		qp_calls_give((ibal_qp_t){ obj }, error);
}

static bool has_native(enum kind kind, ibal_obj_t obj)
{
	switch (kind) {
	case DEV:
		return ibal_dev_native((ibal_dev_t){ obj });
	case PD:
		return ibal_pd_native((ibal_pd_t){ obj });
	case MR:
		return ibal_mr_native((ibal_mr_t){ obj });
	case CQ:
		return ibal_cq_native((ibal_cq_t){ obj });
	case SRQ:
		return ibal_srq_native((ibal_srq_t){ obj });
	default:
		return ibal_qp_native((ibal_qp_t){ obj });
	}
}

/* One of each, on a second opening of the device, so that the rig's own objects stay live. */
static void make_family(struct rig *rig, ibal_obj_t family[KINDS])
{
	struct ibal_mr_attr mr_attr = { .addr = rig->mem->bytes, .length = 64 };
	ibal_dev_t dev;
	ibal_srq_t srq;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_cq_t cq;
	ibal_qp_t qp;

	require_ok(ibal_dev_open(rig->al, rig_device_name(), NULL, &dev));
	require_ok(ibal_pd_create(dev, NULL, &pd));
	require_ok(ibal_mr_create(pd, &mr_attr, &mr));
	require_ok(ibal_cq_create(dev, NULL, &cq));
	require_ok(ibal_srq_create(pd, NULL, &srq));
	require_ok(ibal_qp_create(pd, &(struct ibal_qp_attr){ .send_cq = cq, .srq = srq }, &qp));
	memcpy(family, (ibal_obj_t[]){ dev.obj, pd.obj, mr.obj, cq.obj, srq.obj, qp.obj },
	       KINDS * sizeof(*family));
}

TEST(zero_and_handles_of_other_types_are_bad)
{
	struct rig *rig = rig_open(NULL);
	ibal_obj_t family[KINDS];
	ibal_dev_t dev;

	make_family(rig, family);
	for (enum kind kind = 0; kind < KINDS; kind++) {
		calls_give(rig, kind, 0, EBADF);
		calls_give(rig, kind, rig->al.obj, EBADF);
		require(!has_native(kind, 0));
		require_fails(ibal_dev_open((ibal_t){ family[kind] }, "soft", NULL, &dev), EBADF);
		for (enum kind other = 0; other < KINDS; other++) {
			require_eq(has_native(kind, family[other]), other == kind);
			if (other != kind)
				calls_give(rig, kind, family[other], EBADF);
		}
	}
	rig_close(rig);
}

TEST(every_call_on_a_closing_or_dead_object_is_stale)
{
	struct rig *rig = rig_open(NULL);
	ibal_obj_t family[KINDS], heirs[KINDS];

	make_family(rig, family);
	require_ok(ibal_destroy(family[DEV]));
	for (enum kind kind = 0; kind < KINDS; kind++) {
		calls_give(rig, kind, family[kind], ESTALE);
		require_fails(ibal_tryget(family[kind], NULL), ESTALE);
		require_fails(ibal_destroy(family[kind]), ESTALE);
	}
	require_ok(ibal_destroy_wait(family[DEV], -1));
	/* New objects take the slots, and must not answer to the old handles. */
	make_family(rig, heirs);
	for (enum kind kind = 0; kind < KINDS; kind++) {
		calls_give(rig, kind, family[kind], ESTALE);
		require(!has_native(kind, family[kind]));
		require(has_native(kind, heirs[kind]));
	}
	rig_close(rig);
}

TEST(made_up_handles_are_refused)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, NULL);
	struct ibal_qp_info info;

	for (unsigned bit = 0; bit < 64; bit++) {
		const ibal_qp_t guesses[] = { { end->qp.obj ^ (UINT64_C(1) << bit) },
					      { UINT64_MAX << bit } };

		for (size_t i = 0; i < ARRAY_SIZE(guesses); i++) {
			int err = ibal_qp_post_recv(guesses[i], &(struct ibv_recv_wr){ 0 });

			require(err == -EBADF || err == -ESTALE);
			require_eq(ibal_qp_get_info(guesses[i], &info), err);
			require(!ibal_qp_native(guesses[i]));
		}
	}
	rig_close(rig);
}

TEST(a_reference_to_a_qp_keeps_all_that_it_was_made_from)
{
	struct rig *rig = rig_open(NULL);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .srq = shared->srq });
	const struct ibv_qp *native;
	void *context;

	require_ok(ibal_tryget(end->qp.obj, &context));
	require(context == end);
	require_ok(ibal_destroy(rig->dev.obj));
	await_destroyed(&rig->mem->watch);
	rig_settle();
	require(end->watch.closing && rig->dev_watch->closing);
	require(!end->watch.destroyed && !shared->watch.destroyed && !rig->queue->watch.destroyed);
	require(!rig->pd_watch->destroyed && !rig->dev_watch->destroyed);

	native = ibal_qp_native(end->qp);
	require(native);
	require_eq(native->qp_num, end->qp_num);
	require(native->pd->context == native->send_cq->context);
	require(native->srq->context == native->context);
	require_fails(ibal_tryget(end->qp.obj, NULL), ESTALE);
	require_ok(ibal_put(end->qp.obj));
	await_destroyed(rig->dev_watch);
	rig_close(rig);
}

TEST(under_a_pin_a_destroyed_qp_still_takes_posts_and_returns_them)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);

	post_recvs(pair.b, 1);
	require_ok(ibal_pin(pair.a->qp.obj, NULL));
	require_ok(ibal_destroy(pair.a->qp.obj));
	post_recvs(pair.a, 1);
	post_sends(pair.a, 1);
	require_eq(qp_info(pair.a).qp_num, pair.a->qp_num);
	require_fails(ibal_tryget(pair.a->qp.obj, NULL), ESTALE);
	require_fails(ibal_destroy_wait(pair.a->qp.obj, 0), EDEADLK);
	rig_settle();
	require(!pair.a->watch.closing);
	require_ok(ibal_unpin(pair.a->qp.obj));

	await_destroyed(&pair.a->watch);
	require_eq(pair.a->sends.reclaimed, 1);
	require_eq(pair.a->recvs.reclaimed, 1);
	rig_close(rig);
}

TEST(a_pin_does_not_allow_a_new_dependent_of_a_destroyed_parent)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = rig_cq(rig, NULL);
	ibal_qp_t qp;

	require_ok(ibal_pin(queue->cq.obj, NULL));
	require_ok(ibal_destroy(queue->cq.obj));
	require_fails(ibal_qp_create(rig->pd, &(struct ibal_qp_attr){ .send_cq = queue->cq }, &qp),
		      ESTALE);
	require_eq(cq_info(queue).reserved, 0);
	require_ok(ibal_unpin(queue->cq.obj));
	rig_close(rig);
}
