/* The quirks of posts and other calls. */
#include "tests/soft/quirks.h"

static long result_when_full(struct bare *bare)
{
	for (uint64_t id = 0; id < BARE_DEPTH; id++)
		require_eq(bare_recv(bare, id), 0);
	return bare_recv(bare, BARE_DEPTH);
}

TEST(a_full_queue_can_have_a_negative_errno_or_more_room_than_was_asked)
{
	struct bare *bare = bare_open("soft:rounded", 0);

	require_eq(bare->cq_a->cqe, 127);
	bare_close(bare);
	compare("negative-errno", 0, result_when_full, ENOMEM, -ENOMEM);
	compare("rounded", 0, result_when_full, ENOMEM, 0);
	compare("rounded", BARE_SRQ, result_when_full, ENOMEM, 0);
}

static long result_of_a_broken_chain(struct bare *bare)
{
	struct ibv_send_wr *bad = NULL;
	struct request first, second;
	int result;

	bare_request(&first, bare, IBV_WR_RDMA_WRITE, 1);
	bare_request(&second, bare, IBV_WR_TSO, 2);
	first.wr.next = &second.wr;
	result = ibv_post_send(bare->a, &first.wr, &bad);
	require(bad == &second.wr);
	require_eq(bare_drain(bare->cq_a), 1);
	return result;
}

TEST(silent_refusal_returns_zero_for_a_broken_chain)
{
	compare("silent-refusal", 0, result_of_a_broken_chain, EINVAL, 0);
}

static long entries_for_a_refused_send(struct bare *bare)
{
	struct ibv_send_wr *bad = NULL;
	struct request request;

	bare_request(&request, bare, IBV_WR_SEND, 1);
	require_eq(ibv_post_send(bare->a, &request.wr, &bad), EINVAL);
	bare_fail(bare->a);
	require_eq(bare_drain(bare->cq_a), bad == NULL);
	return bad == NULL;
}

TEST(queued_refusal_keeps_a_send_that_it_refused)
{
	compare("queued-refusal", BARE_UNLINKED, entries_for_a_refused_send, 0, 1);
}

static long result_behind_unsignaled_sends(struct bare *bare)
{
	struct request request;
	int result;

	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.wr.send_flags = 0;
	for (int i = 0; i < BARE_DEPTH - 1; i++)
		require_eq(bare_post(bare->a, &request), 0);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 2), 0);
	result = bare_post(bare->a, &request);
	expect(bare->cq_a, 2, IBV_WC_SUCCESS);
	for (int i = 0; i < BARE_DEPTH; i++)
		require_eq(bare_post(bare->a, &request), 0);
	return result;
}

TEST(lazy_slots_are_freed_by_polling)
{
	compare("lazy-slots", 0, result_behind_unsignaled_sends, 0, ENOMEM);
}

static long result_of_a_resize(struct bare *bare)
{
	return soft->resize_cq(bare->cq_a, 200);
}

TEST(no_resize_refuses)
{
	compare("no-resize", 0, result_of_a_resize, 0, -EOPNOTSUPP);
}

static long number_comes_back(struct bare *bare)
{
	uint32_t number = bare->a->qp_num;

	require_eq(bare_destroy_qp(bare->a), 0);
	return bare_qp(bare, bare->cq_a, NULL)->qp_num == number;
}

static long key_comes_back(struct bare *bare)
{
	uint32_t key = bare->mr->lkey;

	require_eq(soft->dereg_mr(bare->mr), 0);
	require_eq(soft->reg_mr(bare->pd, bare->bytes, 1, (uintptr_t)bare->bytes, 0, &bare->mr), 0);
	return bare->mr->lkey == key;
}

TEST(numbers_and_keys_can_come_back_at_once)
{
	compare("reused-qpn", 0, number_comes_back, 0, 1);
	compare("reused-keys", 0, key_comes_back, 0, 1);
}

static long rich_opcodes_accepted(struct bare *bare)
{
	return !bare_do(bare, IBV_WR_ATOMIC_FETCH_AND_ADD, 1) +
	       !bare_do(bare, IBV_WR_SEND_WITH_IMM, 2) +
	       !!(bare->adapter.info.features & (IBAL_DEV_ATOMICS | IBAL_DEV_IMMEDIATE));
}

TEST(few_opcodes_has_no_atomics_or_immediate_data)
{
	compare("few-opcodes", 0, rich_opcodes_accepted, 3, 0);
}

static long status_of_a_bad_rkey(struct bare *bare)
{
	struct request request;

	bare_request(&request, bare, IBV_WR_RDMA_WRITE, 1);
	request.wr.wr.rdma.rkey++;
	require_eq(bare_post(bare->a, &request), 0);
	require_eq(bare_state(bare->a), IBV_QPS_ERR);
	return next_entry(bare->cq_a).status;
}

TEST(early_success_hides_the_peers_refusal)
{
	compare("early-success", 0, status_of_a_bad_rkey, IBV_WC_REM_ACCESS_ERR, IBV_WC_SUCCESS);
}

TEST(no_rnr_succeeds_and_breaks_the_link)
{
	struct bare *bare = bare_open("soft:no-rnr", 0);

	require_eq(bare_do(bare, IBV_WR_SEND, 1), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	require_eq(bare_state(bare->a), IBV_QPS_ERR);
	require_eq(bare_state(bare->b), IBV_QPS_ERR);
	require_eq(bare->events[IBV_EVENT_QP_FATAL], 2);
	bare_close(bare);
}

static long status_of_a_bad_send(struct bare *bare)
{
	struct request request;

	bare_request(&request, bare, IBV_WR_SEND, 1);
	request.sge[0].lkey++;
	require_eq(bare_post(bare->a, &request), 0);
	return next_entry(bare->cq_a).status;
}

static long status_of_a_bad_receive(struct bare *bare)
{
	require_eq(bare_recv_into(bare, 1, 8, bare->mr->lkey + 1), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 2), 0);
	return next_entry(bare->cq_b).status;
}

TEST(a_bad_lkey_can_have_the_status_that_rxe_or_siw_gives)
{
	compare("rxe-status", 0, status_of_a_bad_send, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR);
	compare("siw-status", 0, status_of_a_bad_send, IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR);
	compare("rxe-status", 0, status_of_a_bad_receive, IBV_WC_LOC_PROT_ERR,
		IBV_WC_LOC_QP_OP_ERR);
	compare("siw-status", 0, status_of_a_bad_receive, IBV_WC_LOC_PROT_ERR, IBV_WC_GENERAL_ERR);
}

static long result_of_a_destroy_after_an_unplug(struct bare *bare)
{
	int entries, result;

	require_eq(bare_recv(bare, 1), 0);
	ibal__soft_unplug(bare->dev);
	require_eq(bare->events[IBV_EVENT_DEVICE_FATAL], 1);
	entries = bare_drain(bare->cq_b);
	result = bare_destroy_qp(bare->b);
	require_eq(entries, result == 0);
	return result;
}

static long notices_of_an_unplug(struct bare *bare)
{
	long notices;

	ibal__soft_unplug(bare->dev);
	notices = bare->events[IBV_EVENT_DEVICE_FATAL];
	require_eq(bare_state(bare->a), notices ? IBV_QPS_ERR : IBV_QPS_RTS);
	return notices;
}

TEST(an_unplug_can_give_eio_or_go_unnoticed)
{
	compare("eio-unplug", 0, result_of_a_destroy_after_an_unplug, 0, -EIO);
	compare("silent-unplug", 0, notices_of_an_unplug, 1, 0);
}

static long traits(struct bare *bare)
{
	/* Its SRQs are in order with any quirk. */
	return bare->adapter.traits ^ ADAPTER_SRQ_IN_ORDER;
}

TEST(a_quirk_tells_the_layer_what_it_must_know_in_advance)
{
	compare("reordered", 0, traits, 0, ADAPTER_UNORDERED);
	compare("doubled", 0, traits, 0, ADAPTER_DOUBLES);
	compare("no-last-wqe", 0, traits, 0, ADAPTER_NO_LAST_WQE);
}
