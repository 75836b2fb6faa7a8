/* UC QPs whose packets go through sockets: lost packets, and races with a destroy. */
#include "al/provider/soft/remote/socket.h"
#include "tests/soft/bare.h"

#define MTU 4096

static void start(struct ibv_qp *qp, uint32_t dest_qp_num)
{
	struct ibv_qp_attr path = bare_path(qp);

	path.dest_qp_num = dest_qp_num;
	path.qp_state = IBV_QPS_RTR;
	require_eq(soft->modify_qp(qp, &path,
				   IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					   IBV_QP_RQ_PSN),
		   0);
	path.qp_state = IBV_QPS_RTS;
	require_eq(soft->modify_qp(qp, &path, IBV_QP_STATE | IBV_QP_SQ_PSN), 0);
}

/* a sends to that QP number, or to b if it is 0. */
static struct bare *open_pair(uint32_t dest_qp_num)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_UNLINKED);

	bare->a = bare_qp_of_type(bare, IBV_QPT_UC, bare->cq_a, NULL);
	bare->b = bare_qp_of_type(bare, IBV_QPT_UC, bare->cq_b, NULL);
	start(bare->a, dest_qp_num ? dest_qp_num : bare->b->qp_num);
	start(bare->b, bare->a->qp_num);
	return bare;
}

/* A destroy stops the driving and then frees the QP, so a poll must not find it in between. */
TEST(a_poll_does_not_touch_a_qp_that_it_has_stopped_driving)
{
	struct bare *bare = open_pair(0);

	bare_qp_of_type(bare, IBV_QPT_UC, bare->cq_b, NULL);
	require_eq(bare_recv(bare, 1), 0);
	expect_none(bare->cq_b);
	require_eq(soft_cq_of(bare->cq_b)->parked, 2);
	ibal__soft_qp_stop_driving(soft_qp_of(bare->b));
	require_eq(bare_do(bare, IBV_WR_SEND, 2), 0);
	expect_none(bare->cq_b);
	bare_close(bare);
}

TEST(the_halves_of_two_uc_messages_do_not_make_one)
{
	static const bool arrives[] = { true, false, false, true, true, true };
	struct bare *bare = open_pair(SOFT_24_BITS);
	const struct remote_end relay_end = { bare->dev->gid, SOFT_24_BITS };
	const struct remote_end b_end = { bare->dev->gid, bare->b->qp_num };
	struct remote_socket relay;
	struct request request;
	uint8_t packet[2 * MTU];

	require_eq(ibal__remote_bind(&relay, ibal__remote_name(&relay_end, 0)), 0);
	bare_request(&request, bare, IBV_WR_SEND_WITH_IMM, 0);
	request.sge[1] = request.sge[0];
	request.sge[0].length = MTU;
	request.wr.num_sge = 2;
	require_eq(ibv_post_recv(bare->b,
				 &(struct ibv_recv_wr){
					 .wr_id = 1, .sg_list = request.sge, .num_sge = 2 },
				 &(struct ibv_recv_wr *){ NULL }),
		   0);
	for (uint32_t i = 0; i < 3; i++) {
		request.wr.imm_data = i;
		require_eq(bare_post(bare->a, &request), 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(arrives); i++) {
		const ssize_t size = ibal__remote_receive(&relay, packet, sizeof(packet));

		require_ge(size, 1);
		if (arrives[i])
			require_eq(ibal__remote_send(&relay, ibal__remote_name(&b_end, 0), packet,
						     (size_t)size),
				   0);
	}
	require_eq(expect(bare->cq_b, 1, IBV_WC_SUCCESS).imm_data, 2);
	ibal__remote_close(&relay);
	bare_close(bare);
}

static struct ibv_mr *vanishing;

__typeof__(ibal__soft_map_send) __real_ibal__soft_map_send, __wrap_ibal__soft_map_send;

/* A deregistration removes the key first, and only then waits for the QP's lock. */
bool __wrap_ibal__soft_map_send(struct soft_qp *qp, const struct soft_send *send, uint64_t offset,
				uint64_t length, struct soft_span *span)
{
	const bool mapped = __real_ibal__soft_map_send(qp, send, offset, length, span);

	if (vanishing) {
		soft_table_remove(&qp->dev->keys, &vanishing->lkey);
		vanishing = NULL;
	}
	return mapped;
}

TEST(a_uc_send_whose_mr_goes_after_the_check_fails_and_sends_nothing)
{
	struct bare *bare = open_pair(0);

	require_eq(bare_recv(bare, 1), 0);
	vanishing = bare->mr;
	require_eq(bare_do(bare, IBV_WR_SEND, 2), 0);
	require(soft_table_insert(&bare->dev->keys, &bare->mr->lkey));
	expect(bare->cq_a, 2, IBV_WC_LOC_PROT_ERR);
	expect_none(bare->cq_b);
	bare_close(bare);
}

TEST(peers_that_do_not_read_do_not_hold_up_datagrams_to_others)
{
	static const uint8_t packet[MTU];
	struct bare *bare = bare_open("soft", BARE_UNLINKED);
	const struct remote_end end = { bare->dev->gid, SOFT_24_BITS };
	struct remote_socket sockets[8]; /* the first is the sender's */

	for (unsigned i = 0; i < ARRAY_SIZE(sockets); i++)
		require_eq(ibal__remote_bind(&sockets[i], ibal__remote_name(&end, i)), 0);
	for (unsigned i = 1; i < ARRAY_SIZE(sockets); i++) {
		const uint64_t name = ibal__remote_name(&end, i);

		require_eq(ibal__remote_send(&sockets[0], name, packet, MTU), 0);
		for (int more = 0; more < 64; more++)
			ibal__remote_send(&sockets[0], name, packet, MTU);
	}
	for (unsigned i = 0; i < ARRAY_SIZE(sockets); i++)
		ibal__remote_close(&sockets[i]);
	bare_close(bare);
}
