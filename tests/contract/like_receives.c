/* Like receives give like completions, whichever way they reach the user. */
#include "tests/contract/common.h"

/* More than one call of a handler takes, so that some must wait in the library. */
#define MESSAGES 48

static void require_alike(const struct ibv_wc *wc, const struct ibv_wc *first)
{
	require_eq(wc->status, IBV_WC_SUCCESS);
	require_eq(wc->opcode, first->opcode);
	require_eq(wc->vendor_err, first->vendor_err);
	require_eq(wc->byte_len, first->byte_len);
	require_eq(wc->qp_num, first->qp_num);
	require_eq(wc->src_qp, first->src_qp);
	require_eq(wc->wc_flags, first->wc_flags);
	require_eq(wc->pkey_index, first->pkey_index);
	require_eq(wc->slid, first->slid);
	require_eq(wc->sl, first->sl);
	require_eq(wc->dlid_path_bits, first->dlid_path_bits);
}

/* One message arrives alone, and then all the rest before the first of them is polled. */
static struct ibv_wc check_receives(struct rig *rig, enum ibal_cq_mode mode, bool shares,
				    uint32_t *sender_qp_num)
{
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
	struct shared *shared = shares ? rig_srq(rig, NULL) : NULL;
	struct ibal_qp_attr attr = { .send_cq = queue->cq };
	struct end *sender = rig_qp(rig, NULL), *receiver;

	if (shared)
		attr.srq = shared->srq;
	receiver = rig_qp(rig, &attr);
	rig_join(sender, receiver);
	for (uint64_t id = 0; id < MESSAGES; id++)
		require_ok(shared ? shared_recv(shared, id, 64) : end_recv(receiver, 64));
	post_sends(sender, 1);
	await_recv(receiver, 0);
	queue->by_hand = true;
	post_sends(sender, MESSAGES - 1);
	await_send(sender, MESSAGES - 1);
	queue->by_hand = false;
	for (size_t i = 0; i < MESSAGES; i++)
		require_alike(&await_recv(receiver, i)->wc, &await_recv(receiver, 0)->wc);
	*sender_qp_num = sender->qp_num;
	return await_recv(receiver, 0)->wc;
}

TEST(like_receives_give_like_completions_in_every_cq_mode_and_through_an_srq)
{
	static const enum ibal_cq_mode modes[] = { IBAL_CQ_DISPATCH, IBAL_CQ_MANUAL, IBAL_CQ_POLL };
	struct rig *rig = rig_open(NULL);
	unsigned named_sender = 0;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(modes); i++) {
		uint32_t sender;
		const struct ibv_wc wc = check_receives(rig, modes[i / 2], i % 2, &sender);

		named_sender += wc.src_qp == sender;
	}
	/* Not every device names the sender on an RC QP, but then no mode does. */
	if (named_sender)
		require_eq(named_sender, 2 * ARRAY_SIZE(modes));
	rig_close(rig);
}
