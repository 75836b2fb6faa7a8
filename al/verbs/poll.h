/* Polling a device's CQ into an array, through either of the two interfaces of libibverbs. */
#ifndef AL_VERBS_POLL_H
#define AL_VERBS_POLL_H

#include <errno.h>

#include "al/request/record.h"

/* The most completions that one poll gives. */
#define REAP_BATCH 32

enum poll_method {
	POLL_ARRAY,
	POLL_EXTENDED, /* the only kind of CQ on which a driver can be told to take no lock */
	POLL_IWARP,
	POLL_SUSPENDED, /* see ibal__cq_suspend() */
};

/* Verbs defines these only for datagrams. */
static ALWAYS_INLINE void clear_datagram_fields(struct ibv_wc *wc)
{
	wc->src_qp = wc->pkey_index = wc->slid = 0;
	wc->sl = wc->dlid_path_bits = 0;
}

/* For a receive, or a failure. Each field costs a call. */
static ALWAYS_INLINE void read_the_rest(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
	if ((wc->wr_id & WR_ID_KIND_MASK) == WR_ID_SHARED)
		wc->qp_num = ibv_wc_read_qp_num(cq);
	if (unlikely(wc->status != IBV_WC_SUCCESS)) {
		wc->vendor_err = ibv_wc_read_vendor_err(cq);
		return;
	}
	wc->byte_len = ibv_wc_read_byte_len(cq);
	wc->wc_flags = ibv_wc_read_wc_flags(cq);
	wc->opcode = IBV_WC_RECV;
	if (wc->wc_flags & IBV_WC_WITH_IMM) {
		wc->opcode = ibv_wc_read_opcode(cq);
		wc->imm_data = ibv_wc_read_imm_data(cq);
	} else if (wc->wc_flags & FLAGS_WITH_DATA) {
		wc->invalidated_rkey = ibv_wc_read_invalidated_rkey(cq);
	}
	clear_datagram_fields(wc);
}

static ALWAYS_INLINE void read_completion(struct ibv_cq_ex *cq, struct ibv_wc *wc)
{
	wc->wr_id = cq->wr_id;
	wc->status = cq->status;
	if (unlikely(wc->wr_id & WR_ID_RECV) || unlikely(wc->status != IBV_WC_SUCCESS))
		read_the_rest(cq, wc);
}

/*
 * Continues a poll that has found a second completion. The driver has a load fence for each one,
 * which would wait for any work that we did in between, so they are only copied here.
 */
static NOINLINE int poll_extended_on(struct ibv_cq_ex *cq, struct ibv_wc array[REAP_BATCH])
{
	struct ibv_wc *wc = array + 1;
	int err = 0;

	do
		read_completion(cq, wc++);
	while (likely(wc != array + REAP_BATCH) && likely(!(err = ibv_next_poll(cq))));
	ibv_end_poll(cq);
	return likely(err == ENOENT || !err) ? (int)(wc - array) : -EIO;
}

static ALWAYS_INLINE int poll_extended(struct ibv_cq_ex *cq, struct ibv_wc array[REAP_BATCH])
{
	static struct ibv_poll_cq_attr attr;
	int err = ibv_start_poll(cq, &attr);

	if (err)
		return err == ENOENT ? 0 : -EIO;
	read_completion(cq, array);
	err = ibv_next_poll(cq);
	if (!err)
		return poll_extended_on(cq, array);
	if (unlikely(err != ENOENT)) {
		ibv_end_poll(cq);
		return -EIO;
	}
	ibv_end_poll(cq);
	return 1;
}

/* iWARP has no source QP, LIDs or partitions, and its drivers leave those fields unwritten. */
static NOINLINE int poll_iwarp(struct ibv_cq *cq, struct ibv_wc wc[REAP_BATCH])
{
	const int count = ibv_poll_cq(cq, REAP_BATCH, wc);

	for (int i = 0; i < count; i++)
		clear_datagram_fields(&wc[i]);
	return count;
}

/* As ibv_poll_cq(), but it need not fill in more than wr_id, status and vendor_err of a send. */
static ALWAYS_INLINE int poll_native(enum poll_method method, struct ibv_cq *cq,
				     struct ibv_wc wc[REAP_BATCH])
{
	if (likely(method == POLL_EXTENDED))
		return poll_extended((struct ibv_cq_ex *)cq, wc);
	if (likely(method == POLL_ARRAY))
		return ibv_poll_cq(cq, REAP_BATCH, wc);
	return method == POLL_IWARP ? poll_iwarp(cq, wc) : 0;
}

#endif
