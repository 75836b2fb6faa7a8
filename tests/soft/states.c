/* The states of QPs, what they wait for, and the rules of CQs and SRQs. */
#include <sys/wait.h>
#include <unistd.h>

#include "tests/soft/bare.h"

TEST(a_modify_needs_a_legal_move_mask_and_values)
{
	const int to_rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);

	path.qp_state = IBV_QPS_RTS;
	require_eq(soft->modify_qp(bare->a, &path, to_rtr), -EINVAL);
	path.qp_state = IBV_QPS_RTR;
	require_eq(soft->modify_qp(bare->a, &path, to_rtr & ~IBV_QP_RQ_PSN), -EINVAL);
	require_eq(soft->modify_qp(bare->a, &path, to_rtr | IBV_QP_SQ_PSN), -EINVAL);
	path.ah_attr.is_global = 0;
	require_eq(soft->modify_qp(bare->a, &path, to_rtr), -EINVAL);
	require_eq(bare_state(bare->a), IBV_QPS_INIT);
	path.ah_attr.is_global = 1;
	require_eq(soft->modify_qp(bare->a, &path, to_rtr), 0);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), EINVAL);
	bare_close(bare);
}

TEST(work_waits_for_a_peer_that_is_still_in_init)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);

	bare_start(bare->a, bare_path(bare->b));
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	expect_none(bare->cq_a);
	bare_start(bare->b, bare_path(bare->a));
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	bare_close(bare);
}

TEST(the_wait_for_a_peer_ends_with_the_retries)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);
	uint64_t start = ibal_now();

	path.timeout = 10;
	path.retry_cnt = 2;
	bare_start(bare->a, path);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	bare_await_entry(bare, bare->cq_a);
	require_ge(ibal_now() - start, 3 * (4096 << 10));
	expect(bare->cq_a, 1, IBV_WC_RETRY_EXC_ERR);
	bare_close(bare);
}

static void require_no_answer(struct bare *bare)
{
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	expect(bare->cq_a, 1, IBV_WC_RETRY_EXC_ERR);
	bare_close(bare);
}

TEST(a_peer_that_is_unknown_failed_taken_or_out_of_sequence_never_answers)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);

	path.ah_attr.grh.dgid.raw[15] ^= 1;
	bare_start(bare->a, path);
	require_no_answer(bare);

	bare = bare_open("soft", 0);
	bare_fail(bare->b);
	require_no_answer(bare);

	bare = bare_open("soft", BARE_UNLINKED);
	bare_link(bare->b, bare_qp(bare, bare->cq_b, NULL));
	bare_start(bare->a, bare_path(bare->b));
	require_no_answer(bare);

	bare = bare_open("soft", BARE_UNLINKED);
	path = bare_path(bare->b);
	path.sq_psn = 1;
	bare_start(bare->a, path);
	bare_start(bare->b, bare_path(bare->a));
	require_no_answer(bare);
}

TEST(a_qp_can_be_linked_to_itself)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);

	bare_start(bare->a, bare_path(bare->a));
	bare->b = bare->a;
	require_eq(bare_do(bare, IBV_WR_SEND, 1), 0);
	require_eq(bare_recv(bare, 2), 0);
	expect(bare->cq_a, 2, IBV_WC_SUCCESS);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	require_eq(bare_recv_into(bare, 3, 1, bare->mr->lkey), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 4), 0);
	expect(bare->cq_a, 3, IBV_WC_LOC_LEN_ERR);
	expect(bare->cq_a, 4, IBV_WC_REM_INV_REQ_ERR);
	expect_none(bare->cq_a);
	bare_close(bare);
}

TEST(a_send_waits_for_a_receive_and_holds_up_those_behind_it)
{
	for (unsigned options = 0; options <= BARE_SRQ; options += BARE_SRQ) {
		struct bare *bare = bare_open("soft", options);

		require_eq(bare_do(bare, IBV_WR_SEND, 1), 0);
		require_eq(bare_do(bare, IBV_WR_RDMA_READ, 2), 0);
		require_eq(bare_do(bare, IBV_WR_SEND, 3), 0);
		require_eq(bare_do(bare, IBV_WR_SEND, 4), 0);
		expect_none(bare->cq_a);
		require_eq(bare_recv(bare, 5), 0);
		expect(bare->cq_a, 1, IBV_WC_SUCCESS);
		expect(bare->cq_a, 2, IBV_WC_SUCCESS);
		expect_none(bare->cq_a);
		require_eq(bare_destroy_qp(bare->b), 0);
		expect(bare->cq_a, 3, IBV_WC_RETRY_EXC_ERR);
		expect(bare->cq_a, 4, IBV_WC_WR_FLUSH_ERR);
		bare_close(bare);
	}
}

TEST(a_finite_rnr_count_runs_out_by_the_receivers_timer)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);
	uint64_t start = ibal_now();

	path.rnr_retry = 6;
	path.min_rnr_timer = 1;
	bare_start(bare->a, path);
	bare_start(bare->b, bare_path(bare->a));
	require_eq(bare_do(bare, IBV_WR_SEND, 1), 0);
	bare_await_entry(bare, bare->cq_a);
	require_ge(ibal_now() - start, 6 * 640000);
	expect(bare->cq_a, 1, IBV_WC_RNR_RETRY_EXC_ERR);
	require_eq(bare_state(bare->b), IBV_QPS_RTS);
	bare_close(bare);
}

TEST(a_solicited_only_arming_sleeps_through_other_entries)
{
	struct bare *bare = bare_open("soft", 0);
	struct request request;

	for (uint64_t id = 0; id < 3; id++)
		require_eq(bare_recv(bare, id), 0);
	require_eq(ibv_req_notify_cq(bare->cq_b, 1), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 0), 0);
	require_eq(bare->notified, 0);
	bare_request(&request, bare, IBV_WR_SEND, 1);
	request.wr.send_flags |= IBV_SEND_SOLICITED;
	require_eq(bare_post(bare->a, &request), 0);
	require_eq(bare_post(bare->a, &request), 0);
	require_eq(bare->notified, 1);
	bare_close(bare);
}

TEST(a_full_cq_loses_entries_and_says_so_once_and_a_resized_one_keeps_them)
{
	struct bare *bare = bare_open("soft", 0);

	require_eq(soft->resize_cq(bare->cq_a, 3), 0);
	for (uint64_t id = 0; id < 5; id++)
		require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, id), 0);
	require_eq(bare->events[IBV_EVENT_CQ_ERR], 1);
	require_eq(bare_state(bare->a), IBV_QPS_RTS);
	expect(bare->cq_a, 0, IBV_WC_SUCCESS);
	require_eq(soft->resize_cq(bare->cq_a, 1), -EINVAL);
	require_eq(soft->resize_cq(bare->cq_a, 9), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	expect(bare->cq_a, 2, IBV_WC_SUCCESS);
	expect_none(bare->cq_a);
	bare_close(bare);
}

TEST(an_srq_raises_its_limit_event_once)
{
	struct bare *bare = bare_open("soft", BARE_SRQ);

	for (uint64_t id = 0; id < 4; id++)
		require_eq(bare_recv(bare, id), 0);
	require_eq(soft->arm_srq(bare->srq, 3), 0);
	for (uint64_t id = 0; id < 4; id++) {
		require_eq(bare_do(bare, IBV_WR_SEND, id), 0);
		require_eq(expect(bare->cq_b, id, IBV_WC_SUCCESS).qp_num, bare->b->qp_num);
		require_eq(bare->events[IBV_EVENT_SRQ_LIMIT_REACHED], id >= 1);
	}
	bare_close(bare);
}

static void link_in_a_child(struct ibv_qp_attr path)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);

	/* The parent's QP is in the child's memory too, and must not answer. */
	path.timeout = 1;
	bare_start(bare->a, path);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	bare_await_entry(bare, bare->cq_a);
	expect(bare->cq_a, 1, IBV_WC_RETRY_EXC_ERR);
	bare_close(bare);
}

TEST(a_forked_child_has_devices_of_its_own_though_the_registry_was_locked)
{
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);
	int status;
	pid_t child;

	ibal__soft_registry_lock();
	child = fork();
	if (!child) {
		link_in_a_child(path);
		/* Not an exit, at which a leak checker would count the parent's objects. */
		raise(SIGKILL);
	}
	ibal__soft_registry_unlock();
	require_eq(waitpid(child, &status, 0), child);
	require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
	bare_close(bare);
}
