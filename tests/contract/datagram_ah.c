/* Address handles. */
#include "tests/contract/datagram_rig.h"

TEST(an_ah_from_a_completion_leads_back_to_the_sender)
{
	struct rig *rig = rig_open(NULL), *other = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(other, NULL);
	struct ibv_wc wc;
	ibal_ah_t ah;

	ud_exchange(a, target_of(a, b), b);
	ud_exchange(b, target_of_sender(b, 0), a);
	wc = await_recv(b, 0)->wc;
	if (wc.wc_flags & IBV_WC_GRH)
		require_fails(ibal_ah_create_from_wc(b->qp, &wc, NULL, NULL, &ah), EINVAL);
	wc = await_send(b, 0)->wc;
	require_fails(ibal_ah_create_from_wc(b->qp, &wc, other->mem->bytes, NULL, &ah), EINVAL);
	rig_close(other);
	rig_close(rig);
}

TEST(an_ah_fills_in_the_destination_of_a_send_and_nothing_else)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, &(struct ibal_qp_attr){ .qkey = 7 });
	struct target *target = target_of(a, b);
	struct ibv_send_wr wr = { .wr_id = 5 };

	require_ok(ibal_ah_fill_wr(target->ah, &wr));
	require(wr.wr.ud.ah == ibal_ah_native(target->ah));
	require_eq(wr.wr.ud.remote_qpn, ibal_qp_native(b->qp)->qp_num);
	require_eq(wr.wr.ud.remote_qkey, 7);
	require_eq(wr.wr_id, 5);
	require_fails(ibal_ah_fill_wr(target->ah, NULL), EINVAL);
	require_fails(ibal_ah_fill_wr((ibal_ah_t){ a->qp.obj }, &wr), EBADF);
	rig_destroy(&target->watch);
	require_fails(ibal_ah_fill_wr(target->ah, &wr), ESTALE);
	rig_close(rig);
}

TEST(an_ah_is_made_from_a_path_that_the_device_accepts)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL);
	struct target *target = target_of(a, b);
	struct ibal_ah_attr attr = { 0 };
	struct ibal_ah_info info;
	ibal_ah_t ah;

	require_ok(ibal_ah_get_info(target->ah, &info));
	require(info.native->pd == ibal_pd_native(rig->pd));
	attr.path = info.path;
	attr.path.port_num = 0;
	require_ok(ibal_ah_create(rig->pd, &attr, &ah));
	target->name = ibal_ah_native(ah);
	ud_exchange(a, target, b);
	attr.path.port_num = 99;
	require_fails(ibal_ah_create(rig->pd, &attr, &ah), EINVAL);
	require_fails(ibal_ah_create(rig->pd, NULL, &ah), EINVAL);
	rig_close(rig);
}

TEST(a_closing_ah_waits_for_the_sends_that_name_it_and_for_no_others)
{
	struct rig *rig = rig_open(NULL);
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct end *a = ud_qp(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq });
	struct target *named = target_of(a, a), *idle = target_of(a, a);
	struct ibv_sge sge;
	struct ibv_send_wr wr = datagram(a, named, &sge, 8);
	char *dump;

	queue->by_hand = true;
	wr.send_flags |= IBV_SEND_INLINE;
	require_ok(end_post_send(a, &wr));
	require_ok(ibal_destroy(named->ah.obj));
	rig_destroy(&idle->watch);
	rig_settle();
	require(!named->watch.destroyed);
	dump = rig_dump(rig->pd.obj, IBAL_DUMP_TEXT);
	require_contains(dump, "waits_for=\"a request of qp");
	require_contains(dump, "UD");
	free(dump);
	queue->by_hand = false;
	await_destroyed(&named->watch);
	require_lt(await_send(a, 0)->at, named->watch.destroyed);
	rig_close(rig);
}

TEST(a_post_that_names_a_destroyed_ah_is_refused_though_another_has_its_memory)
{
	struct rig *rig = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(rig, NULL);
	struct target *dead = target_of(a, b), *next;

	ud_exchange(a, dead, b);
	require_ok(ibal_destroy(dead->ah.obj));
	require_fails(ud_send(a, dead, 8), ESTALE);
	require_contains(ibal_last_error(), "names a destroyed AH");
	await_destroyed(&dead->watch);
	next = target_of(a, b);
	require_fails(ud_send(a, dead, 8), ESTALE);
	require(!ibal_ah_native(dead->ah));
	ud_exchange(a, next, b);
	rig_close(rig);
}

TEST(a_post_refuses_what_is_no_ah_of_its_pd)
{
	struct rig *rig = rig_open(NULL), *other = rig_open(NULL);
	struct end *a = ud_qp(rig, NULL), *b = ud_qp(other, NULL);
	struct target *target = target_of(a, b);
	struct ibal_ah_info info;

	require_fails(ud_send(b, target, 8), EXDEV);
	target->name = NULL;
	require_fails(ud_send(a, target, 8), EBADF);
	require_ok(ibal_ah_get_info(target->ah, &info));
	target->name = info.native;
	require_lt(ud_send(a, target, 8), 0);
	require_contains(ibal_last_error(), "wr.ud.ah");
	require_eq(qp_counters(a).sends_posted, 0);
	rig_close(other);
	rig_close(rig);
}

/* The chain has more AHs than a thread has fast pins, or a queue has idle uses. */
TEST(a_refused_chain_holds_none_of_its_ahs_and_an_accepted_one_all)
{
	enum {
		COUNT = 80
	};
	struct rig *rig = rig_open(NULL);
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct end *a = ud_qp(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq });
	struct target *targets[COUNT];
	struct ibv_send_wr chain[COUNT];
	struct ibv_sge sge;

	queue->by_hand = true;
	for (size_t i = 0; i < COUNT; i++) {
		targets[i] = target_of(a, a);
		chain[i] = datagram(a, targets[i], &sge, 8);
		chain[i].wr_id = i;
		chain[i].next = i + 1 < COUNT ? &chain[i + 1] : NULL;
	}
	rig_destroy(&targets[COUNT - 1]->watch);
	require_fails(end_post_send(a, chain), ESTALE);
	chain[COUNT - 2].next = NULL;
	require_ok(end_post_send(a, &chain[1]));
	for (size_t i = 1; i < COUNT - 1; i++)
		require_ok(ibal_destroy(targets[i]->ah.obj));
	rig_destroy(&targets[0]->watch);
	rig_settle();
	for (size_t i = 1; i < COUNT - 1; i++)
		require(!targets[i]->watch.destroyed);
	rig_close(rig);
}
