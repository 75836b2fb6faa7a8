/* Reading a device's CQ, through either of the two interfaces of libibverbs. */
#ifndef AL_VERBS_POLL_H
#define AL_VERBS_POLL_H

#include <errno.h>

#include "al/request/ring.h"

/* The most completions that one poll gives. */
#define REAP_BATCH 32

enum poll_method {
	POLL_EXTENDED, /* the only kind of CQ on which a driver can be told to take no lock */
	POLL_ARRAY,
	POLL_IWARP,
	POLL_SUSPENDED, /* see ibal__cq_suspend() */
};

/* Verbs defines these only for datagrams. */
static ALWAYS_INLINE void clear_datagram_fields(struct ibv_wc *wc)
{
	wc->src_qp = 0;
	memset(&wc->pkey_index, 0, WC_PATH_SIZE);
}

/* iWARP has no source QP, LIDs or partitions, and its drivers leave those fields unwritten. */
static inline int poll_iwarp(struct ibv_cq *cq, struct ibv_wc wc[REAP_BATCH])
{
	const int count = ibv_poll_cq(cq, REAP_BATCH, wc);

	for (int i = 0; i < count; i++)
		clear_datagram_fields(&wc[i]);
	return count;
}

/* As ibv_poll_cq(), for any method but POLL_EXTENDED. */
static ALWAYS_INLINE int poll_array(enum poll_method method, struct ibv_cq *cq,
				    struct ibv_wc wc[REAP_BATCH])
{
	if (likely(method == POLL_ARRAY))
		return ibv_poll_cq(cq, REAP_BATCH, wc);
	return method == POLL_IWARP ? poll_iwarp(cq, wc) : 0;
}

/* Returns 0 if the CQ now shows a completion. ibv_end_poll() must then follow. */
static ALWAYS_INLINE int poll_start(struct ibv_cq_ex *cq)
{
	static struct ibv_poll_cq_attr attr;

	return ibv_start_poll(cq, &attr);
}

/*
 * record_receive(), from the completion that the CQ shows. Each field costs a call, so it leaves
 * the fields of datagrams as they are.
 */
static ALWAYS_INLINE void poll_receive(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
	record_success(wc, IBV_WC_SUCCESS, IBV_WC_RECV, ibv_wc_read_byte_len(cq));
	wc->imm_data = 0;
	wc->wc_flags = ibv_wc_read_wc_flags(cq);
	if (likely(!(wc->wc_flags & FLAGS_WITH_DATA)))
		return;
	if (wc->wc_flags & IBV_WC_WITH_IMM) {
		wc->opcode = ibv_wc_read_opcode(cq);
		wc->imm_data = ibv_wc_read_imm_data(cq);
	} else {
		wc->invalidated_rkey = ibv_wc_read_invalidated_rkey(cq);
	}
}

/* Copies out the completion that the CQ shows, which is a receive's or a failure. */
static ALWAYS_INLINE void poll_read(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
	wc->wr_id = cq->wr_id;
	wc->qp_num = ibv_wc_read_qp_num(cq);
	if (unlikely(cq->status != IBV_WC_SUCCESS)) {
		wc->status = cq->status;
		wc->vendor_err = ibv_wc_read_vendor_err(cq);
		return;
	}
	poll_receive(cq, wc);
	clear_datagram_fields(wc);
}

/*
 * Passes over completions for as long as they are the successes of sends from wr_id onwards, up to
 * "most" of them, which is at least 1. Returns how many. *err is from the last ibv_next_poll().
 */
static ALWAYS_INLINE int poll_skip_run(struct ibv_cq_ex *cq, uint64_t wr_id, uint64_t most,
				       int *err)
{
	const uint64_t first = wr_id, end = first + most * RING_WR_ID_STEP;
	int result = 0;

	while (likely(cq->wr_id == wr_id) && likely(cq->status == IBV_WC_SUCCESS)) {
		wr_id += RING_WR_ID_STEP;
		result = ibv_next_poll(cq);
		if (unlikely(result) || unlikely(wr_id == end))
			break;
	}
	*err = result;
	return (int)((wr_id - first) / RING_WR_ID_STEP);
}

#endif
