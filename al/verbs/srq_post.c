/* Posting to an SRQ. */
#include "al/core/class_ext.h"
#include "al/verbs/post.h"
#include "al/verbs/srq.h"

static int check_chain(const struct srq *srq, const struct ibv_recv_wr *wr, uint32_t *count)
{
	for (*count = 0; wr; wr = wr->next, ++*count) {
		if (unlikely(*count == srq->depth))
			return refuse_chain(srq, srq->depth);
		if (unlikely(!sges_are_sound(wr->sg_list, wr->num_sge, srq->max_sge)))
			return ibal__refuse_sges(srq, wr->sg_list, wr->num_sge, srq->max_sge);
	}
	return unlikely(load_relaxed(&srq->pd->dev->lost)) ? ibal__dev_check(srq->pd->dev) : 0;
}

/* Returns the chain's records, linked in order, or NULL if there is no room. Under the lock. */
static struct srq_record *record_chain(struct srq *srq, const struct ibv_recv_wr *wr,
				       uint32_t count)
{
	const uint32_t outstanding = load_relaxed(&srq->outstanding) + count;
	struct srq_record *first = srq->free, *record;

	if (unlikely(outstanding > srq->depth)) {
		if (!srq->wanted || outstanding - srq->depth < srq->wanted)
			srq->wanted = outstanding - srq->depth;
		return NULL;
	}
	store_relaxed(&srq->outstanding, outstanding);
	do {
		record = srq->free;
		srq->free = record->next;
		record_post(&record->record, srq_keys(srq, record), wr->wr_id, wr->sg_list,
			    wr->num_sge, &srq->filter);
		record->record.opcode = IBV_WC_RECV;
		record->seq = srq->next_seq++;
		record->qp_num = 0;
		record->state = SRQ_POSTED;
		wr = wr->next;
	} while (wr);
	record->next = NULL;
	return first;
}

/*
 * An SRQ cannot end as a QP does, so after a refusal midway it lives on, and the rest of the chain
 * goes to on_reclaim. What the device may have queued stays posted.
 */
static COLD int recover(struct srq *srq, struct refusal refusal, bool at_start,
			struct srq_record *const *records, struct srq_record *rest)
{
	if (!refusal.unsure)
		rest = records[refusal.taken];
	if (refusal.unsure || refusal.taken || !at_start) {
		ibal__srq_flush_chain(srq, rest);
		return 0;
	}
	ibal__srq_retract(srq, rest);
	return refusal.err;
}

/* Of the caller's chain and of the records, only what the device has yet to see is ever read. */
static int hand_over(struct srq *srq, const struct ibv_recv_wr *wr, struct srq_record *record)
{
	for (bool at_start = true; wr; at_start = false) {
		struct ibv_recv_wr chunk[POST_CHUNK], *bad = NULL;
		struct srq_record *records[POST_CHUNK];
		uint32_t count = 0;
		int result;

		for (; wr && count < POST_CHUNK; wr = wr->next, record = record->next, count++) {
			records[count] = record;
			copy_recv(srq->pd->dev, srq_token(srq, record), &chunk[count], wr);
		}
		chunk[count - 1].next = NULL;
		test_hook(HOOK_POST_RECORDED, ibal_obj_handle(srq));
		result = ibv_post_srq_recv(srq->native, chunk, &bad);
		if (unlikely(result || bad))
			return recover(srq, refusal_of(result, chunk, bad, sizeof(*bad)), at_start,
				       records, record);
		test_hook(HOOK_POST_DONE, ibal_obj_handle(srq));
	}
	return 0;
}

static int post_chain(struct srq *srq, const struct ibv_recv_wr *wr)
{
	struct srq_record *first;
	uint32_t count;
	int err = check_chain(srq, wr, &count);

	if (err)
		return err;
	if (unlikely(srq->tracing))
		ibal__trace_recvs(srq, wr, count);
	lock_acquire(&srq->post_lock);
	lock_acquire(&srq->lock);
	first = record_chain(srq, wr, count);
	lock_release(&srq->lock);
	err = first ? hand_over(srq, wr, first) : 0;
	lock_release(&srq->post_lock);
	if (unlikely(!first))
		return ibal__fail_with(
			-EAGAIN,
			"srq %#jx has no room for the chain in its depth of %ju: wait for IBAL_EVENT_WRITABLE",
			ibal_obj_handle(srq), srq->depth);
	return unlikely(err) ? ibal__dev_result(srq->pd->dev, err, "post a receive") : 0;
}

int ibal_srq_post_recv(ibal_srq_t srq, const struct ibv_recv_wr *wr)
{
	int err;
	struct srq *state = gate_enter(srq.obj, &ibal__srq_class, &err);

	if (unlikely(!state))
		return err;
	err = likely(wr) ? post_chain(state, wr) : ibal__fail_null("ibal_srq_post_recv", "wr");
	gate_unpin(srq.obj);
	return err;
}
