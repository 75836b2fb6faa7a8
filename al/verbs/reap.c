#include "al/verbs/reap.h"

void ibal__queue_serve_waiters(struct queue *queue)
{
	ibal__waiters_wake(&queue->waiters, load_relaxed(&queue->ring.retired));
	if (queue->poster.selective && queue->waiters.top &&
	    (queue_needs_reaping(queue) || queue_needs_probe(queue)))
		cold(queue)->ops->stalled(queue);
	queue->fussy = queue->waiters.top || ring_is_in_callback(&queue->ring);
}

NOINLINE void ibal__queue_retire(struct queue *queue)
{
	if (queue->poster.selective) {
		ring_skip_silent(&queue->ring);
		/* It may have been on the ready list only for unsignaled sends. */
		if (!has_results(queue))
			list_remove(&queue->ready);
	}
	ring_retire(&queue->ring);
	ibal__queue_serve_waiters(queue);
}

HOT bool ibal__queue_skip_to(struct queue *queue, uint64_t wr_id)
{
	return likely(queue->poster.selective) && likely(!queue->paused) && likely(!queue->fussy) &&
	       ring_skip_to(&queue->ring, wr_id);
}

COLD void ibal__reap_fail_all(struct cq *cq)
{
	for (uint32_t i = 1; i < cq->index_count; i++) {
		if (cq->queues[i])
			cold(cq->queues[i])->ops->failed(cq->queues[i], IBV_WC_GENERAL_ERR);
	}
}

/* ---- Recording completions ---- */

/*
 * Completes the send before the probe. If the probe succeeded, so did that send. If it failed, the
 * send's outcome is unknown, so it is flushed.
 */
static int complete_probe(struct queue *queue, const struct ibv_wc *wc)
{
	const struct ibv_wc proxy = {
		.wr_id = wc->wr_id - WR_ID_PROBE,
		.status = wc->status == IBV_WC_SUCCESS ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR,
	};

	return ibal__ring_complete(&queue->ring, &proxy) == RING_STALE ? RING_STALE
								       : (int)wc->status;
}

/* Acts on what ibal__ring_complete() or its like has returned. */
static NOINLINE void note_outcome(struct cq *cq, struct queue *queue, int outcome)
{
	if (outcome == RING_STALE) {
		counter_add(&cq->stale_entries, 1);
		return;
	}
	if (outcome != IBV_WC_SUCCESS) {
		cq->urgent = true;
		cold(queue)->ops->failed(queue, (enum ibv_wc_status)outcome);
	}
	advance(cq, queue);
}

/* The slow path: records any one completion of a ring that is not part of a run. */
static NOINLINE void record_one(struct cq *cq, const struct ibv_wc *wc)
{
	struct queue *queue = queue_by_index(cq, wc->wr_id);

	if (!queue)
		note_outcome(cq, NULL, RING_STALE);
	else if ((wc->wr_id & WR_ID_KIND_MASK) == WR_ID_PROBE)
		note_outcome(cq, queue, complete_probe(queue, wc));
	else
		note_outcome(cq, queue, ibal__ring_complete(&queue->ring, wc));
}

/* list_if_ready(), for a queue that has a completion and is not paused. */
static ALWAYS_INLINE void list_unpaused(struct cq *cq, struct queue *queue)
{
	if (likely(!list_linked(&queue->ready)))
		list_append(&cq->ready, &queue->ready);
}

static ALWAYS_INLINE void record_shared(struct cq *cq, const struct ibv_wc *wc)
{
	struct queue *queue = queue_by_qp_num(cq, wc->qp_num);
	struct ibv_wc *record = likely(queue) && likely(wc->status == IBV_WC_SUCCESS)
					? shared_accept(queue, wc->wr_id, wc->qp_num)
					: NULL;

	if (likely(record)) {
		record_receive(record, wc);
		list_unpaused(cq, queue);
	} else {
		note_outcome(cq, queue, queue ? ibal__shared_complete(queue, wc) : RING_STALE);
	}
}

/* Records a ring's run of completions, or else one of them. Returns the next. */
static ALWAYS_INLINE const struct ibv_wc *
record_run(struct cq *cq, const struct ibv_wc *wc, const struct ibv_wc *end, const bool is_receive)
{
	struct queue *queue = queue_by_index(cq, wc->wr_id);
	const struct ibv_wc *next =
		likely(queue) ? ring_complete_run(&queue->ring, wc, end, is_receive) : wc;

	if (unlikely(next == wc)) {
		record_one(cq, wc);
		return wc + 1;
	}
	if (unlikely(!queue->simple))
		advance(cq, queue);
	else
		list_unpaused(cq, queue);
	return next;
}

static ALWAYS_INLINE void record_all(struct cq *cq, const struct ibv_wc *wc,
				     const struct ibv_wc *end)
{
	while (wc != end) {
		if (likely(!(wc->wr_id & WR_ID_RECV)))
			wc = record_run(cq, wc, end, false);
		else if ((wc->wr_id & WR_ID_KIND_MASK) == WR_ID_RECV)
			wc = record_run(cq, wc, end, true);
		else
			record_shared(cq, wc++);
	}
}

/* ---- Polling ---- */

/*
 * A failed poll loses its batch. If it fails twice in a row, report an empty CQ, so that the caller
 * stops.
 */
static COLD int fail_poll(struct cq *cq)
{
	const uint64_t now = load_relaxed(&cq->entries) + load_relaxed(&cq->direct) + 1;
	const bool again = cq->failed_at == now;

	cq->failed_at = now;
	ibal__reap_fail_all(cq);
	return again ? 0 : REAP_BATCH;
}

static ALWAYS_INLINE bool leave_run(struct poll *poll, struct queue *queue, int result,
				    int recorded)
{
	poll->result = result;
	poll->recorded = recorded;
	poll->first = queue;
	return false;
}

HOT bool ibal__reap_extended_run(struct cq *cq, struct poll *poll, struct queue *queue, int result)
{
	struct ibv_cq_ex *native = (struct ibv_cq_ex *)cq->native;
	struct ring *ring = &queue->ring;
	/* The poll keeps room for a completion that ends the run. */
	const uint64_t most = min_size(load_acquire(&ring->tail) - ring->done, REAP_BATCH - 2);
	int more = 0;

	if (likely(!result) && likely(most) && likely(!(ring->tag & WR_ID_RECV)) &&
	    likely(queue->simple))
		more = poll_skip_run(native, ring_wr_id(ring, ring->done), most, &result);
	ring->done += (uint64_t)more;
	if (unlikely(result != ENOENT))
		return leave_run(poll, queue, result, 1 + more);
	ibv_end_poll(native);
	counter_add(&cq->entries, 1 + (uint64_t)more);
	return true;
}

HOT bool ibal__reap_array_run(struct cq *cq, struct poll *poll, struct queue *queue, int result)
{
	const struct ibv_wc *const wc = poll->wc, *const end = wc + result;
	const struct ibv_wc *const limit = likely(queue->simple) ? end : wc + 1;
	const struct ibv_wc *next = wc->wr_id & WR_ID_RECV
					    ? ring_complete_run(&queue->ring, wc, limit, true)
					    : ring_complete_run(&queue->ring, wc, limit, false);

	if (unlikely(next != end) || unlikely(result == REAP_BATCH))
		return leave_run(poll, queue, result, (int)(next - wc));
	counter_add(&cq->entries, (uint64_t)result);
	return true;
}

/*
 * Records a send's success during an extended poll, or returns false. "in_order" says that no
 * earlier completion of the poll is still to be recorded: that might be a silent send's.
 */
static ALWAYS_INLINE bool record_sent(struct cq *cq, uint64_t wr_id, bool in_order)
{
	struct queue *queue = queue_by_index(cq, wr_id);

	if (unlikely(!queue) || !queue_expects(queue, wr_id, in_order))
		return false;
	queue->ring.done++;
	list_unpaused(cq, queue);
	return true;
}

/* The same for the success of a receive, which the CQ shows. */
static ALWAYS_INLINE bool record_received(struct cq *cq, struct ibv_cq_ex *native)
{
	const uint64_t wr_id = native->wr_id;
	struct ibv_wc *record;
	struct queue *queue;

	if ((wr_id & WR_ID_KIND_MASK) == WR_ID_RECV) {
		queue = queue_by_index(cq, wr_id);
		if (unlikely(!queue) || !queue_expects(queue, wr_id, false))
			return false;
		record = ring_place(&queue->ring, queue->ring.done++);
	} else {
		const uint32_t qp_num = ibv_wc_read_qp_num(native);

		queue = queue_by_qp_num(cq, qp_num);
		record = likely(queue) ? shared_accept(queue, wr_id, qp_num) : NULL;
		if (unlikely(!record))
			return false;
		clear_datagram_fields(record);
	}
	list_unpaused(cq, queue);
	poll_receive(native, record);
	return true;
}

/*
 * Goes on with an extended poll, and ends it. The driver has a load fence for each completion,
 * which waits for all our work so far. So a send is recorded only after the next completion has
 * been asked for, while the driver's loads for that one are under way.
 *
 * It copies out what record_sent() and record_received() leave, and returns the end of the copies.
 * Recording a silent send's completion would retire it, and so let another thread post before the
 * device knows that the CQ has room.
 */
static ALWAYS_INLINE struct ibv_wc *finish_extended(struct cq *cq, struct ibv_wc *const copies,
						    int *count, int *result)
{
	struct ibv_cq_ex *native = (struct ibv_cq_ex *)cq->native;
	struct ibv_wc *wc = copies;

	while (likely(!*result)) {
		const uint64_t wr_id = native->wr_id;
		const bool succeeded = likely(native->status == IBV_WC_SUCCESS);
		const bool sent = succeeded && likely(!(wr_id & WR_ID_RECV));

		if (!sent && !(succeeded && record_received(cq, native)))
			poll_read(native, wc++);
		*result = likely(++*count < REAP_BATCH) ? ibv_next_poll(native) : ENOENT;
		if (sent && !record_sent(cq, wr_id, wc == copies)) {
			wc->wr_id = wr_id;
			wc++->status = IBV_WC_SUCCESS;
		}
	}
	if (likely(*count))
		ibv_end_poll(native);
	return wc;
}

HOT int ibal__reap_finish(struct cq *cq, struct poll *poll)
{
	struct ibv_wc *const next = poll->wc + poll->recorded;
	const struct ibv_wc *end = next;
	int count = poll->recorded, result = poll->result;
	bool failed = result < 0;

	if (count)
		list_if_ready(cq, poll->first);
	if (cq->method == POLL_EXTENDED) {
		end = finish_extended(cq, next, &count, &result);
		failed = result != ENOENT;
	} else if (likely(!failed)) {
		count = result;
		end = poll->wc + count;
	}
	counter_add(&cq->entries, (uint64_t)count);
	record_all(cq, next, end);
	return unlikely(failed) ? fail_poll(cq) : count;
}

void ibal__reap_list(struct cq *cq, enum found found, struct queue *queue)
{
	counter_add(&cq->entries, found == FOUND_ONE);
	list_if_ready(cq, queue);
}

int ibal__reap(struct cq *cq)
{
	const uint64_t before = load_relaxed(&cq->entries);
	struct poll poll;
	struct queue *queue = NULL;
	const enum found found = reap_begin(cq, cq->native, &poll, &queue);

	if (found == FOUND_MORE)
		return ibal__reap_finish(cq, &poll);
	if (found != FOUND_NONE)
		ibal__reap_list(cq, found, queue);
	return (int)(load_relaxed(&cq->entries) - before);
}
