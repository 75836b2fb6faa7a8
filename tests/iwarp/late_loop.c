/* The limit on a stall ends no connection whose peer is well, however late the loop comes round. */
#include <poll.h>
#include <sys/socket.h>

#include "al/provider/soft/iwarp/conn.h"
#include "tests/iwarp/peer.h"

#define MEBIBYTE ((size_t)1 << 20)

static struct iwarp_conn *conn_of(const struct end *end)
{
	struct iwarp_conn *conn;

	require_ok(ibal_pin(end->qp.obj, NULL));
	conn = soft_qp_of(ibal_qp_native(end->qp))->transport_state;
	require_ok(ibal_unpin(end->qp.obj));
	return conn;
}

/* As a pass does that finds the timer due, and has more ready descriptors than it takes. */
static void fire_timer(const struct end *end, unsigned times)
{
	while (times--)
		ibal__iwarp_run(conn_of(end), IBAL_TASK_TIMER);
}

static void await_socket(const struct end *end, short events)
{
	require_eq(poll(&(struct pollfd){ .fd = conn_of(end)->fd, .events = events }, 1, -1), 1);
}

TEST(the_last_tick_of_a_stall_first_reads_the_answer_that_has_come)
{
	struct rig *rig = soft_rig("soft");
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_segment request;

	post(peer->end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	request = peer_expect(peer, RDMAP_READ_REQUEST);
	fire_timer(peer->end, IWARP_TICKS_PER_STALL);
	peer_send(peer, a_tagged(RDMAP_READ_RESPONSE, request.read.sink_stag, 0, 8));
	await_socket(peer->end, POLLIN);
	fire_timer(peer->end, 1);
	require_eq(await_send(peer->end, 0)->wc.status, IBV_WC_SUCCESS);
	peer_sync(peer);
	peer_close(peer);
	rig_close(rig);
}

TEST(the_last_tick_of_a_stall_first_uses_the_room_that_the_peer_has_made)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, MEBIBYTE);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	const struct iwarp_conn *conn = conn_of(peer->end);

	for (int i = 0; i < 100; i++)
		post(peer->end, IBV_WR_RDMA_WRITE, buffer_sge(source, 0, MEBIBYTE), source);
	while (conn->stall.tx < IWARP_TICKS_PER_STALL * IWARP_LATE_TICKS_PER_TICK)
		fire_timer(peer->end, 1);
	while (!poll(&(struct pollfd){ .fd = conn->fd, .events = POLLOUT }, 1, 0))
		require_gt(recv(peer->fd, peer->input, sizeof(peer->input), 0), 0);
	fire_timer(peer->end, 1);
	require_eq(conn->phase, IWARP_OPEN);
	peer_close(peer);
	rig_close(rig);
}

/* It comes after the whole limit of "soft:stall=8". */
static void late_pass(const struct rig *rig)
{
	require_eq(poll(NULL, 0, 10), 0);
	require_ge(ibal_progress(rig->al, 0), 0);
}

/* As if the peer were a busy instance in the same loop, which needs many turns to get to it. */
TEST(a_read_succeeds_that_the_peer_answers_after_many_late_passes)
{
	struct rig *rig = soft_rig("soft:stall=8");
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_segment request;

	rig_settle();
	post(peer->end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	for (int pass = 0; pass < 2 * IWARP_TICKS_PER_STALL; pass++)
		late_pass(rig);
	request = peer_expect(peer, RDMAP_READ_REQUEST);
	peer_send(peer, a_tagged(RDMAP_READ_RESPONSE, request.read.sink_stag, 0, 8));
	require_eq(await_send(peer->end, 0)->wc.status, IBV_WC_SUCCESS);
	peer_close(peer);
	rig_close(rig);
}

TEST(a_loop_that_is_always_late_still_gives_up_on_a_silent_peer)
{
	struct rig *rig = soft_rig("soft:stall=8");
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));

	post(peer->end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	while (!peer->end->sends.returned)
		late_pass(rig);
	require_eq(await_end(peer->end), -ETIMEDOUT);
	peer_close(peer);
	rig_close(rig);
}
