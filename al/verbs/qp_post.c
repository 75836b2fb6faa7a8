/*
 * Posting to a QP. A post checks and records its whole chain, and only then calls the device, with
 * copies that bear our tokens. It never looks again at a request that the device has.
 */
#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/post.h"
#include "al/verbs/post_plain.h"
#include "al/verbs/qp.h"
#include "complib/sigpipe.h"

#define ATOMICS (1U << IBV_WR_ATOMIC_CMP_AND_SWP | 1U << IBV_WR_ATOMIC_FETCH_AND_ADD)
#define FETCHES (ATOMICS | 1U << IBV_WR_RDMA_READ)
/* IBV_WR_ATOMIC_WRITE, which older headers lack. */
#define LAST_OPCODE 15U
/* What follows these bytes of a send is for other kinds of QP, and for opcodes that we refuse. */
#define SEND_WR_BYTES offsetof(struct ibv_send_wr, qp_type)

/* The chain did not fit, but room may have been made since: try again. */
#define POST_AGAIN 1

static COLD int refuse_closed(const struct qp *qp)
{
	int err = ibal__qp_check_not_ended(qp);

	return err ? err
		   : ibal_set_error(-ENOTCONN, "cannot send on %s yet: link or connect it first",
				    ibal_obj_name(qp));
}

/* For a chain of count requests that does not fit now. */
static int refuse_full(struct wq *wq, uint64_t count)
{
	const uint64_t wanted = load_relaxed(&wq->tail) + count - wq->depth;
	bool full;

	if (count > wq->depth)
		return refuse_chain(wq->qp, wq->depth);
	/* Silent sends give the user no reason to poll. */
	if (wq->selective)
		ibal__cq_reap_all(wq->cq);
	/* Whoever moves the head settles the queue afterwards, under this lock. */
	lock_acquire(&wq->cq->lock);
	full = load_relaxed(&wq->head) < wanted;
	if (full && (!wq->wanted || wanted < wq->wanted)) {
		wq->wanted = wanted;
		ibal__wq_settle(wq);
	}
	lock_release(&wq->cq->lock);
	if (!full)
		return POST_AGAIN;
	atomic_fetch_add_explicit(&wq->qp->full, 1, memory_order_relaxed);
	return ibal__fail_with(
		-EAGAIN,
		"qp %#jx has no room for the chain in its depth of %ju: wait for IBAL_EVENT_WRITABLE",
		wq->handle, wq->depth);
}

/* The device did not take all of the chunk that began at seq, in a chain that began at first. */
static COLD int recover(struct wq *wq, struct refusal refusal, uint64_t first, uint64_t seq,
			uint32_t count)
{
	const bool untouched = !refusal.unsure && !refusal.taken && seq == first;
	struct qp *qp = wq->qp;

	lock_acquire(&wq->cq->lock);
	if (untouched) {
		ibal__wq_retract(wq, first);
	} else {
		/* siw says ENOTCONN while a connection goes down, and its cause is on the way. */
		ibal__qp_fail(qp,
			      refusal.err == -ENOTCONN ? IBV_WC_WR_FLUSH_ERR : IBV_WC_GENERAL_ERR);
		ibal__wq_flush(wq, seq + (refusal.unsure ? count : refusal.taken));
		ibal__cq_kick(wq->cq);
	}
	lock_release(&wq->cq->lock);
	if (!untouched)
		return 0;
	/* A device that is flushing may show an entry before it frees the request's place. */
	if (qp->ended)
		return refuse_closed(qp);
	return ibal__dev_result(qp->dev, refusal.err, "post the request");
}

static COLD int refuse_opcode(const struct qp *qp, const struct ibv_send_wr *wr)
{
	if ((unsigned)wr->opcode > LAST_OPCODE)
		return ibal_set_error(-EINVAL, "cannot post to %s: %d is no enum ibv_wr_opcode",
				      ibal_obj_name(qp), (int)wr->opcode);
	return ibal_set_error(-EOPNOTSUPP,
			      "cannot post opcode %d on %s: see the features in ibal_dev_get_info",
			      (int)wr->opcode, dev_name(qp->dev));
}

static COLD int refuse_length(const struct qp *qp, const char *what, uint64_t length,
			      uint32_t limit)
{
	return ibal_set_error(-EMSGSIZE, "cannot post %s of %ju bytes to %s: the limit is %u", what,
			      (uintmax_t)length, ibal_obj_name(qp), limit);
}

/* The rules for all but a plain send or write. */
static int check_special(const struct qp *qp, const struct ibv_send_wr *wr, uint64_t length)
{
	const bool is_inline = wr->send_flags & IBV_SEND_INLINE;
	uint32_t bit;

	if ((size_t)wr->opcode >= ARRAY_SIZE(wc_opcodes) || !(qp->opcodes >> wr->opcode & 1))
		return refuse_opcode(qp, wr);
	bit = 1U << wr->opcode;
	if (wr->send_flags & ~(PLAIN_FLAGS | IBV_SEND_INLINE))
		return ibal_set_error(-EINVAL, "cannot post to %s: send_flags %#x has unknown bits",
				      ibal_obj_name(qp), wr->send_flags);
	if (is_inline && (bit & FETCHES))
		return ibal_set_error(-EINVAL,
				      "cannot post to %s: a read or an atomic cannot be inline",
				      ibal_obj_name(qp));
	if ((bit & FETCHES) && (wr->send_flags & IBV_SEND_FENCE) &&
	    (qp->dev->adapter.traits & ADAPTER_NO_FENCED_READ))
		return ibal_set_error(-EOPNOTSUPP,
				      "cannot fence a read on %s: fence the next send or write",
				      dev_name(qp->dev));
	if (is_inline && length > qp->max_inline)
		return refuse_length(qp, "inline data", length, qp->max_inline);
	if (length > qp->max_message)
		return refuse_length(qp, "a message", length, qp->max_message);
	if ((bit & ATOMICS) && (length != sizeof(uint64_t) || wr->num_sge != 1))
		return ibal_set_error(-EINVAL,
				      "cannot post to %s: an atomic needs one SGE of 8 bytes",
				      ibal_obj_name(qp));
	if (wr->opcode == IBV_WR_RDMA_READ && (uint32_t)wr->num_sge > qp->max_read_sge)
		return ibal__refuse_sges(qp, wr->sg_list, wr->num_sge, qp->max_read_sge);
	return 0;
}

static ALWAYS_INLINE int record_send(const struct qp *qp, uint64_t seq,
				     const struct ibv_send_wr *wr, uint64_t *filter)
{
	const struct wq *wq = &qp->sq;
	struct record *record = wq_record(wq, seq);
	uint32_t *keys = wq_keys(wq, seq);
	uint64_t length;

	if (unlikely(!sges_are_sound(wr->sg_list, wr->num_sge, wq->max_sge)))
		return ibal__refuse_sges(qp, wr->sg_list, wr->num_sge, wq->max_sge);
	length = record_post(record, keys, wr->wr_id, wr->sg_list, wr->num_sge, filter);
	if (unlikely((wr->opcode != IBV_WR_SEND && wr->opcode != IBV_WR_RDMA_WRITE) ||
		     (wr->send_flags & ~PLAIN_FLAGS) || length > qp->max_message)) {
		int err = check_special(qp, wr, length);

		if (err)
			return err;
		if (wr->send_flags & IBV_SEND_INLINE)
			keys[0] = 0;
	}
	record->opcode = wc_opcodes[wr->opcode];
	if (wq->selective && !(wr->send_flags & IBV_SEND_SIGNALED))
		record->flags = RECORD_QUIET;
	return 0;
}

static ALWAYS_INLINE void copy_send(const struct wq *wq, uint64_t seq, struct ibv_send_wr *copy,
				    const struct ibv_send_wr *wr, unsigned flags)
{
	memcpy(copy, wr, SEND_WR_BYTES);
	copy->wr_id = wq_token(wq, seq);
	copy->next = copy + 1;
	copy->send_flags = wr->send_flags | flags;
}

/* Gives the device a chunk that begins at seq, in a chain that begins at first. */
static ALWAYS_INLINE bool hand_over_sends(struct qp *qp, struct ibv_send_wr *chunk, uint32_t count,
					  uint64_t first, uint64_t seq, int *err)
{
	struct ibv_send_wr *bad = NULL;
	int result;

	test_hook(HOOK_POST_RECORDED, qp->sq.handle);
	result = ibv_post_send(qp->native, chunk, &bad);
	if (unlikely(result || bad)) {
		*err = recover(&qp->sq, refusal_of(result, chunk, bad, sizeof(*bad)), first, seq,
			       count);
		return false;
	}
	test_hook(HOOK_POST_DONE, qp->sq.handle);
	return true;
}

/* The first count requests of the chain are recorded and in the chunk, and wr is the next. */
static NOINLINE int post_any_sends(struct qp *qp, const struct ibv_send_wr *wr,
				   struct ibv_send_wr *chunk, uint32_t count)
{
	struct wq *wq = &qp->sq;
	const uint64_t first = load_relaxed(&wq->tail), room = wq_room(wq, first);
	const unsigned flags = wq->selective && wq->ordered ? 0 : IBV_SEND_SIGNALED;
	const struct ibv_send_wr *rest = NULL;
	uint64_t filter = wq->filter, last_key = wq->last_key;
	int err = 0;

	if (unlikely(!load_acquire(&wq->open)))
		return refuse_closed(qp);
	for (; wr && likely(count < room); wr = wr->next, count++) {
		err = record_send(qp, first + count, wr, &filter);
		if (unlikely(err))
			return err;
		last_key = wr->num_sge ? wr->sg_list->lkey : last_key;
		if (likely(count < POST_CHUNK))
			copy_send(wq, first + count, &chunk[count], wr, flags);
		else if (!rest)
			rest = wr;
	}
	if (unlikely(wr)) {
		for (; wr && count <= wq->depth; wr = wr->next)
			count++;
		return refuse_full(wq, count);
	}
	wq->last_key = wq->plain ? last_key : NO_KEY;
	wq_publish(wq, first + count, filter);
	count = min_u32(count, POST_CHUNK);
	for (uint64_t seq = first;;) {
		/* The last is always signaled, so that no silent tail is left in doubt. */
		chunk[count - 1].send_flags |= IBV_SEND_SIGNALED;
		chunk[count - 1].next = NULL;
		if (!hand_over_sends(qp, chunk, count, first, seq, &err) || likely(!rest))
			return err;
		seq += count;
		for (count = 0; rest && count < POST_CHUNK; rest = rest->next, count++)
			copy_send(wq, seq + count, &chunk[count], rest, flags);
	}
}

/* A device that can raise SIGPIPE has no plain sends, so all of its come here. */
static COLD int post_shielded_sends(struct qp *qp, const struct ibv_send_wr *wr,
				    struct ibv_send_wr *chunk)
{
	const struct sigpipe_shield shield = ibal__sigpipe_raise_shield(true);
	const int err = post_any_sends(qp, wr, chunk, 0);

	ibal__sigpipe_lower_shield(shield);
	return err;
}

static ALWAYS_INLINE int post_sends(struct qp *qp, const struct ibv_send_wr *wr)
{
	struct wq *wq = &qp->sq;
	const uint64_t first = load_relaxed(&wq->tail);
	struct ibv_send_wr chunk[POST_CHUNK], *end = chunk;
	uint32_t count;
	int err = 0;

	if (likely(load_acquire(&wq->open)))
		end = record_plain_sends(qp, first, &wr, chunk);
	count = (uint32_t)(end - chunk);
	if (unlikely(wr)) {
		do
			err = unlikely(qp->dev->adapter.traits & ADAPTER_SIGPIPE)
				      ? post_shielded_sends(qp, wr, chunk)
				      : post_any_sends(qp, wr, chunk, count);
		while (unlikely(err == POST_AGAIN));
		return err;
	}
	store_release(&wq->tail, first + count);
	end[-1].next = NULL;
	hand_over_sends(qp, chunk, count, first, first, &err);
	return err;
}

int ibal_qp_post_send(ibal_qp_t qp, const struct ibv_send_wr *wr)
{
	const struct pass pass = pass_for(qp.obj);
	int err;
	struct qp *state = pass_enter(pass, &ibal__qp_class, &err);

	if (unlikely(!state))
		return err;
	if (unlikely(!wr)) {
		err = ibal__fail_null("ibal_qp_post_send", "wr");
	} else {
		if (unlikely(state->tracing))
			ibal__trace_sends(state, wr, state->sq.depth);
		lock_acquire(&state->sq.post_lock);
		err = post_sends(state, wr);
		lock_release(&state->sq.post_lock);
	}
	pass_leave(pass);
	return err;
}

/* As hand_over_sends(). */
static ALWAYS_INLINE bool hand_over_recvs(struct qp *qp, struct ibv_recv_wr *chunk, uint32_t count,
					  uint64_t first, uint64_t seq, int *err)
{
	struct ibv_recv_wr *bad = NULL;
	int result;

	test_hook(HOOK_POST_RECORDED, qp->rq.handle);
	result = ibv_post_recv(qp->native, chunk, &bad);
	if (unlikely(result || bad)) {
		*err = recover(&qp->rq, refusal_of(result, chunk, bad, sizeof(*bad)), first, seq,
			       count);
		return false;
	}
	test_hook(HOOK_POST_DONE, qp->rq.handle);
	return true;
}

/* As post_any_sends(). */
static NOINLINE int post_any_recvs(struct qp *qp, const struct ibv_recv_wr *rest,
				   struct ibv_recv_wr *chunk, uint32_t copied)
{
	struct wq *wq = &qp->rq;
	const uint64_t first = load_relaxed(&wq->tail), room = wq_room(wq, first);
	uint64_t filter = wq->filter, last_key = wq->last_key;
	uint32_t count = copied;
	int err = 0;

	if (unlikely(!load_acquire(&wq->open)))
		return refuse_closed(qp);
	for (const struct ibv_recv_wr *wr = rest; wr && count <= wq->depth;
	     wr = wr->next, count++) {
		struct record *record = wq_record(wq, first + count);

		if (unlikely(!sges_are_sound(wr->sg_list, wr->num_sge, wq->max_sge)))
			return ibal__refuse_sges(qp, wr->sg_list, wr->num_sge, wq->max_sge);
		if (unlikely(count >= room))
			continue;
		record_post(record, wq_keys(wq, first + count), wr->wr_id, wr->sg_list, wr->num_sge,
			    &filter);
		record->opcode = IBV_WC_RECV;
		last_key = wr->num_sge ? wr->sg_list->lkey : last_key;
	}
	if (unlikely(count > room))
		return refuse_full(wq, count);
	wq->last_key = wq->plain ? last_key : NO_KEY;
	wq_publish(wq, first + count, filter);
	for (uint64_t seq = first;; seq += copied, copied = 0) {
		for (; rest && copied < POST_CHUNK; rest = rest->next, copied++)
			copy_recv(qp->dev, wq_token(wq, seq + copied), &chunk[copied], rest);
		chunk[copied - 1].next = NULL;
		if (!hand_over_recvs(qp, chunk, copied, first, seq, &err) || likely(!rest))
			return err;
	}
}

static ALWAYS_INLINE int post_recvs(struct qp *qp, const struct ibv_recv_wr *wr)
{
	struct wq *wq = &qp->rq;
	const uint64_t first = load_relaxed(&wq->tail);
	struct ibv_recv_wr chunk[POST_CHUNK], *end = chunk;
	uint32_t count;
	int err = 0;

	if (likely(load_acquire(&wq->open)))
		end = record_plain_recvs(wq, first, &wr, chunk);
	count = (uint32_t)(end - chunk);
	if (unlikely(wr)) {
		do
			err = post_any_recvs(qp, wr, chunk, count);
		while (unlikely(err == POST_AGAIN));
		return err;
	}
	store_release(&wq->tail, first + count);
	end[-1].next = NULL;
	hand_over_recvs(qp, chunk, count, first, first, &err);
	return err;
}

static COLD int refuse_recv(const struct qp *qp)
{
	if (!qp->rq.srq)
		return ibal__fail_null("ibal_qp_post_recv", "wr");
	return ibal_set_error(-EINVAL, "%s takes its buffers from %s: post them there",
			      ibal_obj_name(qp), ibal_obj_name(qp->rq.srq));
}

int ibal_qp_post_recv(ibal_qp_t qp, const struct ibv_recv_wr *wr)
{
	const struct pass pass = pass_for(qp.obj);
	int err;
	struct qp *state = pass_enter(pass, &ibal__qp_class, &err);

	if (unlikely(!state))
		return err;
	if (unlikely(!wr || state->rq.srq)) {
		err = refuse_recv(state);
	} else {
		if (unlikely(state->tracing))
			ibal__trace_recvs(state, wr, state->rq.depth);
		lock_acquire(&state->rq.post_lock);
		err = post_recvs(state, wr);
		lock_release(&state->rq.post_lock);
	}
	pass_leave(pass);
	return err;
}
