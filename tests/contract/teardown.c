/* Promises 3 to 6 and 8: what comes back, and in what order, when verbs objects are destroyed. */
#include "tests/contract/common.h"

TEST(destroy_calls_nothing_back_inline_and_closes_every_dependent)
{
	struct rig *rig = rig_open(NULL);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .srq = shared->srq });
	const struct watch *closing[] = { rig->pd_watch, &rig->mem->watch, &shared->watch,
					  &end->watch };

	require_ok(shared_recv(shared, 1, 64));
	require_ok(ibal_destroy(rig->pd.obj));
	for (size_t i = 0; i < ARRAY_SIZE(closing); i++) {
		require(!closing[i]->closing);
		require_fails(ibal_destroy(closing[i]->obj), ESTALE);
	}
	require_eq(shared->reclaims.returned, 0);
	await_destroyed(rig->pd_watch);
	require(!rig->queue->watch.closing);
	require_eq(cq_info(rig->queue).reserved, 0);
	rig_close(rig);
}

TEST(whichever_is_destroyed_first_dependents_end_before_their_parents)
{
	for (size_t first = 0; first < 7; first++) {
		struct rig *rig = rig_open(NULL);
		struct queue *recvs = rig_cq(rig, NULL);
		struct shared *shared = rig_srq(rig, NULL);
		struct ibal_qp_attr attr = { .send_cq = rig->queue->cq,
					     .recv_cq = recvs->cq,
					     .srq = shared->srq };
		struct watch *qp = &rig_qp(rig, &attr)->watch, *dev = rig->dev_watch;
		struct watch *pd = rig->pd_watch, *mr = &rig->mem->watch, *srq = &shared->watch;
		struct watch *all[] = { dev, pd, mr, &rig->queue->watch, &recvs->watch, srq, qp };

		require_ok(shared_recv(shared, 1, 64));
		require_ok(ibal_destroy(all[first]->obj));
		rig_settle();
		require_eq(qp->closing != 0, all[first] != mr);
		require_ok(ibal_destroy_wait(dev->obj, -1));

		require_lt(qp->destroyed, srq->destroyed);
		require_lt(qp->destroyed, recvs->watch.destroyed);
		require_lt(qp->destroyed, rig->queue->watch.destroyed);
		require_lt(await_entry(&shared->reclaims, 0)->at, mr->destroyed);
		require_lt(srq->destroyed, pd->destroyed);
		require_lt(mr->destroyed, pd->destroyed);
		for (size_t i = 1; i < ARRAY_SIZE(all); i++)
			require_lt(all[i]->destroyed, dev->destroyed);
		rig_close(rig);
	}
}

TEST(an_owner_takes_its_verbs_objects_with_it)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_obj_attr attr = { 0 };
	struct watch *owner = rig_watch(rig, sizeof(*owner), &attr);
	struct queue *queue;
	struct end *end;

	require_ok(ibal_obj_create(rig->al.obj, &attr, &owner->obj));
	queue = rig_cq(rig, &(struct ibal_cq_attr){ .obj.owner = owner->obj });
	end = rig_qp(rig, &(struct ibal_qp_attr){ .obj.owner = owner->obj });
	post_recvs(end, 2);
	rig_destroy(owner);
	require(end->watch.destroyed && queue->watch.destroyed);
	require_eq(end->recvs.reclaimed, 2);
	require(!rig->queue->watch.closing);
	rig_close(rig);
}

static void check_finished_keep_status(struct rig *rig)
{
	struct end *b = rig_qp(rig, NULL);
	struct end *a = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = rig_cq(rig, NULL)->cq });
	struct ibv_sge sge = buffer_sge(rig->mem, 64, 8);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);

	rig_join(a, b);
	rig->queue->by_hand = true;
	post_recvs(b, 5);
	require_ok(end_send(a, 11));
	require_ok(end_send(a, 12));
	/* A read behind the sends proves that they have arrived, on iWARP too. */
	require_ok(end_post_send(a, &read));
	require_eq(await_send(a, 2)->wc.status, IBV_WC_SUCCESS);

	rig_destroy(&b->watch);
	for (size_t i = 0; i < 5; i++) {
		const struct entry *entry = await_recv(b, i);

		require(entry->reclaimed || rig->queue->mode == IBAL_CQ_DISPATCH);
		require_eq(entry->wc.opcode, IBV_WC_RECV);
		require_eq(entry->wc.status, i < 2 ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR);
		require_eq(entry->wc.byte_len, i < 2 ? 11 + i : 0);
	}
}

TEST(reclaimed_requests_that_had_finished_keep_their_status_and_length)
{
	in_every_cq_mode(check_finished_keep_status);
}

static void check_reclaimed_opcodes(struct rig *rig)
{
	static const struct {
		enum ibv_wr_opcode posted;
		enum ibv_wc_opcode returned;
		unsigned feature;
	} kinds[] = {
		{ IBV_WR_SEND, IBV_WC_SEND, 0 },
		{ IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, 0 },
		{ IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, 0 },
		{ IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBAL_DEV_IMMEDIATE },
		{ IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE, IBAL_DEV_IMMEDIATE },
		{ IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP, IBAL_DEV_ATOMICS },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD, IBAL_DEV_ATOMICS },
	};
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_sge sge = buffer_sge(rig->mem, 64, sizeof(uint64_t));
	struct ibv_send_wr wrs[ARRAY_SIZE(kinds)];
	size_t count = 0;

	for (; count < ARRAY_SIZE(kinds) && !(kinds[count].feature & ~rig->info.features);
	     count++) {
		wrs[count] = make_send(kinds[count].posted, &sge, rig->mem);
		if (count)
			wrs[count - 1].next = &wrs[count];
	}
	/* The peer has no receive, so the send holds back the rest, or breaks the connection. */
	require_ok(end_post_send(pair.a, wrs));
	rig_destroy(&pair.a->watch);
	require_eq(pair.a->sends.reclaimed, count);
	for (size_t i = 0; i < count; i++) {
		require_eq(await_send(pair.a, i)->wc.opcode, kinds[i].returned);
		if (rig_sends_wait(rig))
			require_eq(await_send(pair.a, i)->wc.status, IBV_WC_WR_FLUSH_ERR);
	}
}

TEST(flushed_requests_show_their_true_opcodes)
{
	in_every_cq_mode(check_reclaimed_opcodes);
}

TEST(unsignaled_sends_that_never_ran_are_reclaimed_too)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_send_wr wr = make_send(IBV_WR_SEND, NULL, NULL);
	struct pair pair;

	need_waiting_sends(rig);
	pair = rig_pair(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	wr.send_flags = 0;
	for (wr.wr_id = 0; wr.wr_id < 5; wr.wr_id++)
		require_ok(end_post_send(pair.a, &wr));
	rig_destroy(&pair.a->watch);
	require_eq(pair.a->sends.reclaimed, 5);
	rig_close(rig);
}

static void check_pool(struct rig *rig)
{
	enum {
		POOL = 8
	};
	struct ibal_qp_attr attr = { .cap = { .max_send_wr = POOL, .max_recv_wr = POOL } };
	struct ibv_sge sge = buffer_sge(rig->mem, 64, 512);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);
	size_t rounds = test_scale(rig->connects ? 100 : 334);

	/* Each teardown then waits out its deadline for the entries that never come. */
	if (rig->quirks & IBAL_SOFT_DROPPED)
		rounds = 8;
	read.wr.rdma.remote_addr += 1024;
	for (size_t round = 0; round < rounds; round++) {
		struct pair pair;

		rig->queue->by_hand = false;
		pair = rig_pair(rig, &attr);
		rig->queue->by_hand = true;
		post_recvs(pair.b, POOL);
		for (size_t i = 0; i < POOL / 2; i++) {
			post_sends(pair.a, 1);
			require_ok(end_post_send(pair.a, &read));
		}
		require_ok(ibal_destroy(round % 2 ? pair.a->qp.obj : pair.b->qp.obj));
		require_ok(ibal_destroy(round % 2 ? pair.b->qp.obj : pair.a->qp.obj));
		await_destroyed(&pair.a->watch);
		await_destroyed(&pair.b->watch);
		require_eq(pair.a->sends.reclaimed, POOL);
		require_eq(pair.b->recvs.reclaimed, POOL);
	}
}

TEST(posting_and_destroying_without_polling_leaves_the_pool_full)
{
	in_every_cq_mode(check_pool);
}

static void check_neighbour(struct rig *rig)
{
	struct pair doomed = rig_pair(rig, NULL), kept = rig_pair(rig, NULL), heir;

	post_recvs(doomed.b, 20);
	post_recvs(kept.b, 10);
	for (int i = 0; i < 10; i++) {
		post_sends(doomed.a, 1);
		post_sends(kept.a, 1);
	}
	rig->queue->by_hand = true;
	require_ok(ibal_destroy(doomed.a->qp.obj));
	rig_destroy(&doomed.b->watch);
	await_destroyed(&doomed.a->watch);
	rig->queue->by_hand = false;

	/* It may have the numbers of the QPs that have gone, but gets none of their entries. */
	heir = rig_pair(rig, NULL);
	rig_exchange(heir.a, heir.b);
	for (size_t i = 0; i < 10; i++) {
		require_eq(await_send(kept.a, i)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_recv(kept.b, i)->wc.byte_len, 24);
	}
	require_eq(heir.a->sends.returned + heir.b->recvs.returned, 2);
}

TEST(the_teardown_of_a_qp_leaves_others_on_its_cq_their_entries)
{
	in_every_cq_mode(check_neighbour);
}

static void destroy_self(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	require_ok(ibal_destroy(end->qp.obj));
	require_fails(ibal_destroy(end->qp.obj), ESTALE);
	post_recvs(end, 1);
	require_eq(qp_counters(end).recvs_posted, 101);
}

static void check_destroy_in_handler(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);

	pair.b->on_completion = destroy_self;
	post_recvs(pair.b, 100);
	post_sends(pair.a, 90);
	await_destroyed(&pair.b->watch);
	require_eq(pair.b->recvs.returned, 101);
	require_ge(pair.b->recvs.reclaimed, 11);
}

TEST(a_handler_can_destroy_its_qp_and_go_on_using_it)
{
	in_both_handler_modes(check_destroy_in_handler);
}

static void destroy_instance(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	(void)count;
	require_ok(ibal_destroy(end->watch.rig->al.obj));
}

TEST(a_handler_can_destroy_the_whole_instance)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, NULL);

	pair.b->on_completion = destroy_instance;
	post_recvs(pair.b, 10);
	post_sends(pair.a, 5);
	while (!pair.b->recvs.returned)
		require_ge(ibal_progress(rig->al, -1), 0);
	rig_close(rig);
}

static void repost_elsewhere(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)wc;
	require_fails(ibal_qp_post_recv(end->qp, &(struct ibv_recv_wr){ 0 }), ESTALE);
	post_recvs(end->watch.user, (size_t)count);
}

TEST(on_reclaim_can_post_to_another_qp_but_not_to_its_own)
{
	struct rig *rig = rig_open(NULL);
	struct end *old = rig_qp(rig, NULL), *heir = rig_qp(rig, NULL);

	old->watch.user = heir;
	old->on_reclaim = repost_elsewhere;
	post_recvs(old, 100);
	rig_destroy(&old->watch);
	require_eq(qp_counters(heir).recvs_posted, 100);
	rig_close(rig);
}

TEST(a_timeout_names_the_qp_that_is_held_and_frees_nothing)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .obj.name = "limpet" });

	post_recvs(end, 3);
	require_ok(ibal_tryget(end->qp.obj, NULL));
	require_fails(ibal_destroy_wait(rig->queue->cq.obj, 10), ETIMEDOUT);
	require_contains(ibal_last_error(), "limpet");
	/* The MR holds the instance too, and may be named until it has come to wait for the QP. */
	require_ok(ibal_destroy(rig->al.obj));
	while (!rig->mem->watch.closing)
		rig_step();
	rig_settle();
	require_fails(ibal_close(rig->al, 0), ETIMEDOUT);
	require_contains(ibal_last_error(), "limpet");
	require_contains(ibal_last_error(), "reference");
	require_eq(ibal_qp_native(end->qp)->qp_num, end->qp_num);
	require_ok(ibal_put(end->qp.obj));
	rig_close(rig);
}

TEST(objects_need_no_callbacks)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_recv_wr wr = { 0 };
	struct ibal_qp_counters counters;
	ibal_srq_t srq;
	ibal_qp_t qps[2];

	require_ok(ibal_srq_create(rig->pd, NULL, &srq));
	require_ok(ibal_srq_post_recv(srq, &wr));
	for (int i = 0; i < 2; i++) {
		require_ok(ibal_qp_create(
			rig->pd, &(struct ibal_qp_attr){ .send_cq = rig->queue->cq }, &qps[i]));
		require_ok(ibal_qp_post_recv(qps[i], &wr));
	}
	require_ok(ibal_qp_modify(qps[0], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
				  IBV_QP_STATE));
	do {
		rig_step();
		require_ok(ibal_qp_get_counters(qps[0], &counters));
	} while (!counters.recvs_returned);
	rig_close(rig);
}
