/* What a QP's log says of its peer, and of its end. */
#include "tests/contract/common.h"

#include <ibal/cm.h>

/* How the log of a QP whose peer is this end begins to name it. */
static void name_of(const struct end *end, char *name, size_t size)
{
	const char *address = getenv("IBAL_TEST_ADDRESS");

	if (end->watch.rig->connects)
		snprintf(name, size, "%s:", address ? address : "127.0.0.1");
	else
		snprintf(name, size, "QP %u at ", end->qp_num);
}

static void require_line(const char *start, const struct end *peer)
{
	char name[64], line[128];

	name_of(peer, name, sizeof(name));
	snprintf(line, sizeof(line), "%s%s", start, name);
	require_msg(count_logged(peer->watch.rig, line), "no \"%s\" in:\n%s", line,
		    rig_log(peer->watch.rig));
}

static struct rig *open_logged(void)
{
	return rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO });
}

TEST(the_log_names_the_peer_and_tells_of_a_local_destroy)
{
	struct rig *rig = open_logged();
	struct pair pair = rig_pair(rig, NULL);

	require_line(rig->connects ? "connected to " : "linked to ", pair.b);
	rig_destroy(&pair.a->watch);
	require_line("ended: destroyed by this end (peer: ", pair.b);
	if (rig->connects) {
		await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
		require_line("ended: disconnected by the peer (peer: ", pair.a);
	}
	rig_close(rig);
}

TEST(the_log_has_the_first_cause_once_whether_or_not_its_event_was_delivered)
{
	for (int delivered = 0; delivered < 2; delivered++) {
		struct rig *rig = open_logged();
		struct pair pair = rig_pair(rig, NULL);

		require_ok(ibal_qp_disconnect(pair.a->qp));
		if (delivered)
			await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED);
		rig_destroy(&pair.a->watch);
		require_line("ended: disconnected by this end (peer: ", pair.b);
		require_eq(count_logged(rig, "by this end"), 1);
		rig_close(rig);
	}
}

TEST(the_log_has_the_status_of_the_request_that_ended_the_qp)
{
	struct rig *rig = open_logged();
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_sge sge = buffer_sge(rig->mem, RIG_MEM_SIZE, 256);
	const struct ibv_send_wr wr = make_send(IBV_WR_RDMA_WRITE, &sge, rig->mem);
	const struct ibal_event *end;
	char start[64];

	require_ne(perform(pair.a, &wr).status, IBV_WC_SUCCESS);
	end = &await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED)->event;
	require_eq(end->status, -EIO);
	snprintf(start, sizeof(start), "ended: %s (peer: ", ibv_wc_status_str(end->wc_status));
	require_line(start, pair.b);
	rig_close(rig);
}

TEST(a_qp_that_never_had_a_peer_is_destroyed_in_silence)
{
	struct rig *rig = open_logged();

	rig_destroy(&rig_qp(rig, NULL)->watch);
	require_eq(count_logged(rig, "ended"), 0);
	rig_close(rig);
}

TEST(the_log_names_the_peer_of_a_qp_that_is_moved_by_hand)
{
	const int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	struct rig *rig = open_logged();
	struct ibv_qp_attr attr;
	struct pair pair;

	need_linking(rig);
	pair = rig_pair(rig, NULL);
	require_ok(ibal_qp_query(pair.a->qp, &attr));
	attr.qp_state = IBV_QPS_RTR;
	require_ok(ibal_qp_modify(rig_qp(rig, NULL)->qp, &attr, mask));
	require_eq(count_logged(rig, "linked to QP "), 3);
	rig_close(rig);
}
