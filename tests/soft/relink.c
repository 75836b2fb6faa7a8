/* A QP is replaced by one of the same number, which is how ibal-sim resets it. */
#include "tests/soft/bare.h"

static const unsigned transports[] = { 0, BARE_SOCKETS };

static void link_unnoticed(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	bare_start_unnoticed(qp, bare_path(peer));
}

static void post_unnoticed(struct bare *bare, struct ibv_qp *qp, uint64_t id)
{
	struct request request;
	struct ibv_send_wr *bad;

	bare_request(&request, bare, IBV_WR_RDMA_WRITE, id);
	require_eq(ibv_post_send(qp, &request.wr, &bad), 0);
}

/*
 * A destroy runs the dispatcher. So the QP is only stopped, which is all that its peer sees of a
 * destroy, and changes numbers with a new one.
 */
static void reset(struct bare *bare, struct ibv_qp **qp)
{
	struct ibv_qp *old = *qp, *new = bare_qp(bare, old->send_cq, NULL);
	struct soft_table *numbers = &bare->dev->numbers;
	const uint32_t number = old->qp_num;

	soft_qp_lock(soft_qp_of(old));
	ibal__soft_qp_stop(soft_qp_of(old));
	soft_qp_unlock(soft_qp_of(old));
	soft_table_remove(numbers, &old->qp_num);
	soft_table_remove(numbers, &new->qp_num);
	old->qp_num = new->qp_num;
	new->qp_num = number;
	require(soft_table_insert(numbers, &old->qp_num));
	require(soft_table_insert(numbers, &new->qp_num));
	*qp = new;
}

static void require_linked(struct bare *bare)
{
	post_unnoticed(bare, bare->a, 1);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	post_unnoticed(bare, bare->b, 2);
	expect(bare->cq_b, 2, IBV_WC_SUCCESS);
}

TEST(a_qp_that_is_reset_before_its_peer_has_accepted_links_again)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++) {
		struct bare *bare = bare_open("soft", transports[i] | BARE_UNLINKED);

		link_unnoticed(bare->b, bare->a);
		for (int round = 0; round < 2; round++) {
			link_unnoticed(bare->a, bare->b);
			reset(bare, &bare->a);
		}
		link_unnoticed(bare->a, bare->b);
		require_linked(bare);
		bare_close(bare);
	}
}

TEST(a_qp_that_is_reset_on_an_unused_link_links_again_whenever_its_peer_notices)
{
	for (size_t i = 0; i < 2 * ARRAY_SIZE(transports); i++) {
		struct bare *bare = bare_open("soft", transports[i / 2]);

		reset(bare, &bare->a);
		if (i % 2)
			bare_settle(bare->dev);
		link_unnoticed(bare->a, bare->b);
		require_linked(bare);
		bare_close(bare);
	}
}

TEST(two_qps_that_are_reset_and_linked_one_after_the_other_find_each_other)
{
	for (size_t i = 0; i < 2 * ARRAY_SIZE(transports); i++) {
		struct bare *bare = bare_open("soft", transports[i / 2] | BARE_UNLINKED);

		link_unnoticed(bare->b, bare->a);
		link_unnoticed(bare->a, bare->b);
		if (i % 2)
			require_linked(bare);
		reset(bare, &bare->a);
		link_unnoticed(bare->a, bare->b);
		reset(bare, &bare->b);
		link_unnoticed(bare->b, bare->a);
		require_linked(bare);
		bare_close(bare);
	}
}

/* On an adapter their sequence numbers would no longer match. */
TEST(a_qp_that_has_carried_requests_does_not_reach_its_peers_successor)
{
	for (size_t i = 0; i < ARRAY_SIZE(transports); i++) {
		struct bare *bare = bare_open("soft", transports[i]);

		require_linked(bare);
		reset(bare, &bare->a);
		link_unnoticed(bare->a, bare->b);
		post_unnoticed(bare, bare->b, 3);
		expect(bare->cq_b, 3, IBV_WC_RETRY_EXC_ERR);
		bare_close(bare);
	}
}
