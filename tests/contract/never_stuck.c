/* Requests that a device would keep for ever, or crash on, if they reached it as they are. */
#include "tests/contract/cm_rig.h"
#include "tests/contract/common.h"

static void send_to_a_peer_that_has_stopped(struct rig *rig)
{
	const struct pair pair = rig_pair(rig, NULL);
	struct ibv_qp_attr error = { .qp_state = IBV_QPS_ERR };
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8);
	const struct ibv_send_wr send = make_send(IBV_WR_SEND, &sge, NULL);

	/* Behind the library's back, since it would tell a connected peer. */
	if (rig->connects)
		require_eq(ibv_modify_qp(ibal_qp_native(pair.b->qp), &error, IBV_QP_STATE), 0);
	else
		rig_destroy(&pair.b->watch);
	require_eq(perform(pair.a, &send).status, IBV_WC_RETRY_EXC_ERR);
	require_eq(await_end(pair.a), -EIO);
	rig_close(rig);
}

TEST(a_send_over_a_link_with_the_default_path_fails_if_the_peer_has_gone)
{
	struct rig *rig = rig_open(NULL);

	need_linking(rig);
	send_to_a_peer_that_has_stopped(rig);
}

TEST(a_send_over_a_connection_with_the_default_path_fails_if_the_peer_has_gone)
{
	struct rig *rig = rig_open(NULL);

	need_that(rig, is_roce(rig) && getenv("IBAL_TEST_ADDRESS"),
		  "rdma_cm on InfiniBand or RoCE");
	rig->connects = true;
	send_to_a_peer_that_has_stopped(rig);
}

static void require_reads_refused(struct end *end)
{
	struct rig *rig = end->watch.rig;
	struct ibv_sge sge = buffer_sge(rig->mem, 64, 8);
	const struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);
	const struct ibv_send_wr add = make_send(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, rig->mem);

	require_fails(end_post_send(end, &read), EOPNOTSUPP);
	require_fails(end_post_send(end, &add), EOPNOTSUPP);
}

/* Either end can be the reader, and either end's path can rule its reads out. */
static void read_at_depth_zero(struct rig *rig)
{
	static const struct ibal_qp_attr usual,
		serves_none = { .path.set = IBAL_PATH_RESPONDER_RESOURCES },
		issues_none = { .path.set = IBAL_PATH_INITIATOR_DEPTH };
	struct ibv_sge sge = buffer_sge(rig->mem, 64, 8);
	const struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, rig->mem);

	for (int turn = 0; turn < 4; turn++) {
		struct end *reader = rig_qp(rig, turn & 1 ? &issues_none : &usual);
		struct end *peer = rig_qp(rig, turn & 1 ? &usual : &serves_none);
		struct end *first = turn & 2 ? peer : reader, *second = turn & 2 ? reader : peer;

		rig_join(first, second);
		/* An acceptor on siw serves the reads that it is asked for, whatever its path says.
		 */
		if (turn == 0 && rig_is_kernel_iwarp(rig))
			require_eq(perform(reader, &read).status, IBV_WC_SUCCESS);
		else
			require_reads_refused(reader);
		rig_exchange(first, second);
	}
	rig_close(rig);
}

TEST(a_read_or_atomic_at_a_depth_of_zero_is_refused_on_a_link)
{
	struct rig *rig = rig_open(NULL);

	need_linking(rig);
	read_at_depth_zero(rig);
}

TEST(a_read_or_atomic_at_a_depth_of_zero_is_refused_on_a_connection)
{
	struct rig *rig = rig_open(NULL);

	need_that(rig, is_soft(rig) || getenv("IBAL_TEST_ADDRESS"), "IBAL_TEST_ADDRESS");
	rig->connects = true;
	read_at_depth_zero(rig);
}

TEST(empty_sges_among_others_move_nothing_and_harm_nothing)
{
	struct rig *rig = rig_open(NULL);
	const struct pair pair = rig_pair(rig, NULL);
	struct buffer *near = rig_buffer(rig, 64), *far = rig_buffer(rig, 64);
	struct ibv_sge from[] = {
		buffer_sge(near, 0, 0), buffer_sge(near, 0, 9), buffer_sge(near, 9, 7), { 0 }
	};
	struct ibv_sge to[] = { buffer_sge(far, 0, 4), { 0 }, buffer_sge(far, 4, 60) };
	struct ibv_send_wr send = make_send(IBV_WR_SEND, from, NULL);

	fill(near->bytes, 64, 3);
	send.num_sge = ARRAY_SIZE(from);
	require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ .sg_list = to, .num_sge = 3 }));
	require_eq(perform(pair.a, &send).status, IBV_WC_SUCCESS);
	require_eq(await_recv(pair.b, 0)->wc.byte_len, 16);
	require(!memcmp(near->bytes, far->bytes, 16) && is_zero(far->bytes + 16, 48));
	rig_close(rig);
}
