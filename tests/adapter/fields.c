/* Fields that only an adapter acts on pass through the library unchanged, in both directions. */
#include "tests/bench/standin.h"
#include "tests/contract/common.h"

enum {
	CHAIN = 40, /* more than the device gets in one call, and than a handler gets */
	FIRST_KEY = 0x7abc0000,
	RECV_FLAGS = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK
};

static struct ibv_send_wr seen[CHAIN];
static uint32_t sends_seen, recvs_seen;

static int note_sends(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (const struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		struct ibv_send_wr *note = &seen[sends_seen++ % CHAIN];

		note->opcode = wr->opcode;
		note->send_flags = wr->send_flags;
		note->invalidate_rkey = wr->invalidate_rkey;
	}
	return standin_ops.post_send(qp, chain, bad);
}

static void check_chain(struct end *end, enum ibv_wr_opcode opcode)
{
	static const unsigned flags[] = { IBV_SEND_FENCE, 0, IBV_SEND_SOLICITED,
					  IBV_SEND_FENCE | IBV_SEND_SOLICITED };
	struct ibv_sge sge = buffer_sge(end->watch.rig->mem, 0, 8);
	const size_t before = end->sends.returned;
	struct ibv_send_wr chain[CHAIN];

	for (uint32_t i = 0; i < CHAIN; i++) {
		chain[i] = make_send(opcode, &sge, NULL);
		chain[i].send_flags |= flags[i % ARRAY_SIZE(flags)];
		chain[i].invalidate_rkey = FIRST_KEY + i;
		chain[i].next = i + 1 < CHAIN ? &chain[i + 1] : NULL;
	}
	sends_seen = 0;
	require_ok(end_post_send(end, chain));
	require_eq(sends_seen, CHAIN);
	for (uint32_t i = 0; i < CHAIN; i++) {
		require_eq(seen[i].opcode, opcode);
		require_eq(seen[i].send_flags, chain[i].send_flags);
		if (opcode == IBV_WR_SEND_WITH_INV)
			require_eq(seen[i].invalidate_rkey, FIRST_KEY + i);
		require_eq(await_send(end, before + i)->wc.opcode, IBV_WC_SEND);
	}
}

TEST(fences_solicitations_and_keys_to_invalidate_reach_the_device)
{
	struct rig *rig = rig_open(NULL);

	ibal_dev_native(rig->dev)->ops.post_send = note_sends;
	for (int selective = 0; selective <= 1; selective++) {
		struct ibal_qp_attr attr = { .selective_signaling = selective };
		struct end *end = rig_pair(rig, &attr).a;

		check_chain(end, IBV_WR_SEND_WITH_INV);
		/* The queue knows the MR by now, so these take the short way. */
		check_chain(end, IBV_WR_SEND);
	}
	rig_close(rig);
}

static int poll_invalidations(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int count = standin_ops.poll_cq(cq, room, wc);

	for (int i = 0; i < count; i++) {
		wc[i].wc_flags = RECV_FLAGS;
		wc[i].invalidated_rkey = FIRST_KEY + recvs_seen++;
	}
	return count;
}

static void check_receives(struct rig *rig, bool reclaimed)
{
	struct end *end = rig_pair(rig, NULL).a;

	ibal_dev_native(rig->dev)->ops.poll_cq = poll_invalidations;
	end->unchecked = true; /* nothing is sent for these completions */
	recvs_seen = 0;
	post_recvs(end, CHAIN);
	if (reclaimed)
		require_ok(ibal_destroy(end->qp.obj));
	for (uint32_t i = 0; i < CHAIN; i++) {
		const struct entry *entry = await_recv(end, i);

		require_eq(entry->reclaimed, reclaimed);
		require_eq(entry->wc.wc_flags, RECV_FLAGS);
		require_eq(entry->wc.invalidated_rkey, FIRST_KEY + i);
	}
}

static void check_both_ways_back(struct rig *rig)
{
	check_receives(rig, false);
	check_receives(rig, true);
}

TEST(a_completion_keeps_its_flags_and_the_key_that_was_invalidated)
{
	in_every_cq_mode(check_both_ways_back);
}
