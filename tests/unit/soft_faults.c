/* Each fault of <ibal/soft.h> happens as asked, and the library keeps its promises through it. */
#include <string.h>

#include "tests/unit/soft_rig.h"

TEST(the_nth_create_fails_as_often_as_asked)
{
	struct rig *rig = soft_rig("soft");
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq };
	struct ibal_soft_info info;
	ibal_srq_t srq;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_qp_t qp;

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_CREATE, 2, 4, -ENOMEM));
	require_ok(ibal_pd_create(rig->dev, NULL, &pd));
	require_fails(ibal_pd_create(rig->dev, NULL, &pd), ENOMEM);
	require_fails(ibal_cq_create(rig->dev, NULL, &cq), ENOMEM);
	require_fails(ibal_srq_create(rig->pd, NULL, &srq), ENOMEM);
	require_fails(ibal_qp_create(rig->pd, &attr, &qp), ENOMEM);
	require_ok(ibal_qp_create(rig->pd, &attr, &qp));
	require_ok(ibal_soft_get_info(rig->dev, &info));
	require_eq(info.faults, 4);
	rig_close(rig);
}

TEST(a_registration_fails_until_the_plan_is_cancelled)
{
	struct rig *rig = soft_rig("soft");
	struct ibal_mr_attr attr = { .addr = rig->mem->bytes, .length = 8 };
	ibal_mr_t mr;

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_REGISTER, 1, IBAL_SOFT_FOREVER, -EFAULT));
	for (int i = 0; i < 3; i++)
		require_fails(ibal_mr_create(rig->pd, &attr, &mr), EFAULT);
	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_REGISTER, 0, 0, 0));
	require_ok(ibal_mr_create(rig->pd, &attr, &mr));
	rig_close(rig);
}

TEST(a_qp_that_cannot_reach_init_gives_its_room_back)
{
	struct rig *rig = soft_rig("soft");
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq };
	struct ibal_cq_info info;
	ibal_qp_t qp;

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_MODIFY, 1, 1, -EPERM));
	require_fails(ibal_qp_create(rig->pd, &attr, &qp), EPERM);
	rig_settle();
	require_ok(ibal_cq_get_info(rig->queue->cq, &info));
	require_eq(info.reserved, 0);
	rig_close(rig);
}

static void refuse_midway(struct rig *rig, unsigned quirks)
{
	struct pair pair = rig_pair(rig, NULL);

	(void)quirks;
	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_POST_SEND, 3, 1, -ENOMEM));
	require_ok(post_rdma(pair.a, "WWWW"));
	require_ne(await_end(pair.a)->status, 0);
	require_eq(pair.a->sends.returned, 4);
	require_eq(await_send(pair.a, 1)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(pair.a, 2)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_eq(await_send(pair.a, 3)->wc.status, IBV_WC_WR_FLUSH_ERR);
}

TEST(a_chain_that_is_refused_midway_comes_back_whole)
{
	under_every_word(refuse_midway);
}

/* The rig's ledger fails the test if a refused post comes back, or an accepted one does not. */
static void refuse_outright(struct rig *rig, unsigned quirks)
{
	struct pair pair = rig_pair(rig, NULL);
	int err;

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_POST_RECV, 1, 1, -EPERM));
	require_fails(end_recv(pair.b, 8), EPERM);
	rig_exchange(pair.a, pair.b);

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_POST_SEND, 1, 1, -EPERM));
	err = post_rdma(pair.a, "WW");
	require_eq(err, quirks & IBAL_SOFT_QUEUED_REFUSAL ? 0 : -EPERM);
	if (err)
		rig_exchange(pair.a, pair.b);
	else
		await_end(pair.a);
}

TEST(a_post_that_is_refused_outright_never_comes_back_unless_it_may_be_queued)
{
	under_every_word(refuse_outright);
}

TEST(a_send_with_a_chosen_status_is_not_carried_out_and_ends_the_qp)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);

	rig->mem->bytes[0] = 0;
	require_ok(ibal_soft_fail_send(pair.a->qp, 2, IBV_WC_REM_ACCESS_ERR));
	require_ok(post_rdma(pair.a, "W"));
	rig->mem->bytes[0] = 1;
	require_ok(post_rdma(pair.a, "WW"));
	require_eq(await_end(pair.a)->wc_status, IBV_WC_REM_ACCESS_ERR);
	require_eq(await_send(pair.a, 0)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(pair.a, 1)->wc.status, IBV_WC_REM_ACCESS_ERR);
	require_eq(await_send(pair.a, 2)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_eq(rig->mem->bytes[RIG_MEM_SIZE / 2], 0);
	rig_close(rig);
}

TEST(a_receive_can_be_given_a_chosen_status)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);

	require_ok(ibal_soft_fail_recv(pair.b->qp, 2, IBV_WC_LOC_LEN_ERR));
	rig_exchange(pair.a, pair.b);
	require_ok(end_recv(pair.b, 8));
	require_ok(end_recv(pair.b, 8));
	require_ok(end_send(pair.a, 8));
	require_eq(await_end(pair.b)->wc_status, IBV_WC_LOC_LEN_ERR);
	require_eq(await_recv(pair.b, 1)->wc.status, IBV_WC_LOC_LEN_ERR);
	require_eq(await_recv(pair.b, 2)->wc.status, IBV_WC_WR_FLUSH_ERR);
	rig_close(rig);
}

TEST(held_completions_arrive_when_they_are_released)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);

	rig_settle();
	rig->mem->bytes[0] = 1;
	require_ok(ibal_soft_hold_cq(rig->queue->cq));
	require_ok(post_rdma(pair.a, "WW"));
	rig_settle();
	require_eq(rig->mem->bytes[RIG_MEM_SIZE / 2], 1);
	require_eq(pair.a->sends.returned, 0);
	require_eq(ibal_soft_release_cq(rig->queue->cq), 2);
	require_eq(await_send(pair.a, 1)->wc.status, IBV_WC_SUCCESS);
	require_eq(ibal_soft_release_cq(rig->queue->cq), 0);
	rig_close(rig);
}

TEST(requests_whose_entries_a_failed_poll_lost_still_come_back)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);

	require_ok(ibal_soft_fail(rig->dev, IBAL_SOFT_POLL, 1, 1, -ENOENT));
	require_ok(end_recv(pair.b, 8));
	require_ok(end_send(pair.a, 8));
	await_send(pair.a, 0);
	require_ne(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

static void require_raised(struct watch *watch, enum ibv_event_type type)
{
	require_ok(ibal_soft_raise(watch->obj, type));
	require_eq(await_event(watch, IBAL_EVENT_VERBS)->event.verbs, type);
}

TEST(a_raised_event_reaches_the_object_that_it_is_about)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);

	require_raised(rig->dev_watch, IBV_EVENT_PORT_ERR);
	require_eq(rig->dev_watch->events[0].event.port, 1);
	require_raised(&rig_cq(rig, NULL)->watch, IBV_EVENT_CQ_ERR);
	require_raised(&rig_srq(rig, NULL)->watch, IBV_EVENT_SRQ_LIMIT_REACHED);
	require_raised(&pair.a->watch, IBV_EVENT_PATH_MIG);
	rig_exchange(pair.a, pair.b);

	require_ok(end_recv(pair.b, 8));
	require_ok(ibal_soft_raise(pair.b->qp.obj, IBV_EVENT_QP_FATAL));
	require_ne(await_end(pair.b)->status, 0);
	require_eq(await_recv(pair.b, 1)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_ok(ibal_soft_raise(rig->dev.obj, IBV_EVENT_DEVICE_FATAL));
	require_eq(await_end(pair.a)->status, -ENODEV);
	rig_close(rig);
}

static void cut(struct rig *rig, unsigned quirks)
{
	struct pair pair = rig_pair(rig, NULL), other = rig_pair(rig, NULL);

	(void)quirks;
	require_ok(end_recv(pair.a, 8));
	require_ok(ibal_soft_cut(pair.a->qp));
	require_ne(await_end(pair.a)->status, 0);
	require_ne(await_end(pair.b)->status, 0);
	require_eq(pair.a->recvs.returned, 1);
	require_ok(ibal_soft_cut(pair.b->qp));
	rig_exchange(other.a, other.b);
}

TEST(a_cut_ends_both_ends_and_nothing_else)
{
	under_every_word(cut);
}

/* Sums up which steps of a fixed script failed. */
static uint64_t trace_of(const char *name)
{
	struct rig *rig = soft_rig(name);
	struct ibal_soft_info info;
	struct pair pairs[16];
	uint64_t trace = 0;

	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		pairs[i] = rig_pair(rig, NULL);
	require_ok(ibal_soft_fail_randomly(rig->dev, 16));
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
		struct end *end = pairs[i].a;
		size_t good = 0;

		while (!post_rdma(end, "W") && await_send(end, good)->wc.status == IBV_WC_SUCCESS)
			good++;
		trace = trace * 31 + good;
	}
	require_ok(ibal_soft_get_info(rig->dev, &info));
	require_ge(info.faults, ARRAY_SIZE(pairs));
	rig_close(rig);
	return trace;
}

TEST(random_faults_repeat_with_their_seed)
{
	require(trace_of("soft:seed=3") == trace_of("soft:seed=3"));
	require(trace_of("soft:seed=3") != trace_of("soft:seed=4"));
}

TEST(the_faults_word_fails_calls_from_the_start)
{
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_t al;

	require_ok(ibal_open(NULL, &al));
	require_ok(ibal_dev_open(al, "soft:faults=1", NULL, &dev));
	require_fails(ibal_pd_create(dev, NULL, &pd), ENOMEM);
	require_ok(ibal_soft_fail_randomly(dev, 0));
	require_ok(ibal_pd_create(dev, NULL, &pd));
	require_ok(ibal_close(al, -1));
}

TEST(a_bad_request_for_a_fault_gets_an_error_and_changes_nothing)
{
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);
	struct end *dead = rig_qp(rig, NULL);
	ibal_qp_t qp = pair.a->qp;

	rig_destroy(&dead->watch);
	require_fails(ibal_soft_cut(dead->qp), ESTALE);
	require_fails(ibal_soft_cut((ibal_qp_t){ 0 }), EBADF);
	require_fails(ibal_soft_hold_cq((ibal_cq_t){ qp.obj }), EBADF);
	require_fails(ibal_soft_unplug((ibal_dev_t){ qp.obj }), EBADF);
	require_fails(ibal_soft_raise(qp.obj, IBV_EVENT_SRQ_ERR), EBADF);
	require_fails(ibal_soft_raise(qp.obj, IBV_EVENT_WQ_FATAL), EINVAL);
	require_fails(ibal_soft_get_info(rig->dev, NULL), EINVAL);
	require_fails(ibal_soft_fail(rig->dev, IBAL_SOFT_DESTROY + 1, 1, 1, -EIO), EINVAL);
	require_fails(ibal_soft_fail(rig->dev, IBAL_SOFT_POST_SEND, 0, 1, -EIO), EINVAL);
	require_fails(ibal_soft_fail(rig->dev, IBAL_SOFT_POST_SEND, 1, 1, EIO), EINVAL);
	require_fails(ibal_soft_fail_send(qp, 0, IBV_WC_FATAL_ERR), EINVAL);
	require_fails(ibal_soft_fail_send(qp, 1, IBV_WC_SUCCESS), EINVAL);
	require_fails(ibal_soft_replug(0), EINVAL);
	require_fails(ibal_soft_replug(IBAL_SOFT_MAX_UNIT + 1), EINVAL);
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}
