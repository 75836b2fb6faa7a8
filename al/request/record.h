/*
 * What the library remembers of a work request, in send, receive and shared queues alike, and the
 * wr_id by which a completion finds it. The device never sees the user's wr_id.
 *
 *	in a ring:	sequence number << 25 | the queue's index in its CQ << 2 | kind
 *	in an SRQ:	sequence number << 26 | the record's index << 2 | kind
 */
#ifndef AL_REQUEST_RECORD_H
#define AL_REQUEST_RECORD_H

#include <stdbool.h>

#include <infiniband/verbs.h>

#include "complib/util.h"

/* The last means nothing on an RC QP, and the kernel's own flag for an invalidation has its value.
 */
#define FLAGS_WITH_DATA (IBV_WC_WITH_IMM | IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)

#define WR_ID_KIND_BITS 2
#define WR_ID_KIND_MASK 3U

/* Receives are odd. */
enum wr_id_kind {
	WR_ID_SEND,
	WR_ID_RECV,
	WR_ID_PROBE, /* a write of the library's own; the number is that of the send before it */
	WR_ID_SHARED,
};

/* A post fills it in as a success, so that a send that succeeds needs no second write. */
struct record {
	struct ibv_wc wc; /* as the user will get it, but for qp_num */
	uint64_t addr;	  /* of the first SGE, if the queue is traced */
	bool silent;	  /* the user does not hear of it; a failure clears this */
	bool early;	  /* it has finished, and an earlier request has not */
};

/* The device's completion defines little else when its status is bad. */
static inline void record_fail(struct record *record, enum ibv_wc_status status,
			       uint32_t vendor_err)
{
	record->wc = (struct ibv_wc){
		.wr_id = record->wc.wr_id,
		.status = status,
		.opcode = record->wc.opcode,
		.vendor_err = vendor_err,
	};
	record->silent = false;
}

/* Turns the device's completion into the request's result. */
static ALWAYS_INLINE void record_complete(struct record *record, const struct ibv_wc *wc)
{
	struct ibv_wc *result = &record->wc;

	if (unlikely(wc->status != IBV_WC_SUCCESS)) {
		record_fail(record, wc->status, wc->vendor_err);
	} else if (wc->wr_id & WR_ID_RECV) {
		result->status = IBV_WC_SUCCESS;
		result->opcode = wc->opcode;
		result->vendor_err = 0;
		result->byte_len = wc->byte_len;
		result->imm_data = wc->wc_flags & FLAGS_WITH_DATA ? wc->imm_data : 0;
		result->src_qp = wc->src_qp;
		result->wc_flags = wc->wc_flags;
		result->pkey_index = wc->pkey_index;
		result->slid = wc->slid;
		result->sl = wc->sl;
		result->dlid_path_bits = wc->dlid_path_bits;
	}
}

static ALWAYS_INLINE void record_copy_out(const struct record *record, uint32_t qp_num,
					  struct ibv_wc *wc)
{
	*wc = record->wc;
	wc->qp_num = qp_num;
}

#endif
