/*
 * What the library remembers of a work request, in send, receive and shared queues alike, and the
 * wr_id by which a completion finds it. The device never sees the user's wr_id.
 *
 *	in a ring:	sequence number << 25 | the queue's index in its CQ << 2 | kind
 *	in an SRQ:	sequence number << 26 | the record's index << 2 | kind
 */
#ifndef AL_REQUEST_RECORD_H
#define AL_REQUEST_RECORD_H

#include <endian.h>
#include <stdbool.h>
#include <string.h>

#include <infiniband/verbs.h>

#include "complib/util.h"

/* The most completions that one callback gets. */
#define BATCH 16

/*
 * The flags under which imm_data has a value. A driver can report an invalidation with the kernel's
 * own flag, which has the value of IBV_WC_IP_CSUM_OK; that flag means nothing else on an RC QP.
 */
#define FLAGS_WITH_DATA (IBV_WC_WITH_IMM | IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)

/* The end of an ibv_wc, from pkey_index on, describes the path of a datagram. */
#define WC_PATH_SIZE (sizeof(struct ibv_wc) - offsetof(struct ibv_wc, pkey_index))

#define WR_ID_KIND_BITS 2
#define WR_ID_KIND_MASK 3U

/* Receives are odd. */
enum wr_id_kind {
	WR_ID_SEND,
	WR_ID_RECV,
	/*
	 * an RDMA write that the library posted; it has the sequence number of the send before it
	 */
	WR_ID_PROBE,
	WR_ID_SHARED,
};

/*
 * A record is the ibv_wc that the user will get. The post fills it in as a success, so a send that
 * succeeds needs no second write. This status marks an unsignaled send, which is not reported to
 * the user unless a failure replaces the status.
 */
#define RECORD_SILENT ((enum ibv_wc_status)0xff)

/* In an error completion from the device, few other fields are valid. */
static inline void record_fail(struct ibv_wc *record, enum ibv_wc_status status,
			       uint32_t vendor_err)
{
	*record = (struct ibv_wc){
		.wr_id = record->wr_id,
		.status = status,
		.opcode = record->opcode & IBV_WC_RECV ? IBV_WC_RECV : record->opcode,
		.vendor_err = vendor_err,
		.qp_num = record->qp_num,
	};
}

/* Sets two neighbouring fields with one store. The data path's speed is bound by its stores. */
static ALWAYS_INLINE void store_pair(void *first, uint32_t a, uint32_t b)
{
	const uint64_t pair = htole64(htole32(a) | (uint64_t)htole32(b) << 32);

	memcpy(first, &pair, sizeof(pair));
}

/*
 * status may also be RECORD_SILENT. This erases any failure of the record's previous request, which
 * a UC or UD QP can survive.
 */
static ALWAYS_INLINE void record_success(struct ibv_wc *record, enum ibv_wc_status status,
					 enum ibv_wc_opcode opcode, uint32_t byte_len)
{
	store_pair(&record->status, status, opcode);
	store_pair(&record->vendor_err, 0, byte_len);
}

/* Copies from a successful receive completion the fields that were unknown at the post. */
static ALWAYS_INLINE void record_receive(struct ibv_wc *record, const struct ibv_wc *wc)
{
	record_success(record, IBV_WC_SUCCESS, wc->opcode, wc->byte_len);
	record->imm_data = wc->wc_flags & FLAGS_WITH_DATA ? wc->imm_data : 0;
	record->src_qp = wc->src_qp;
	record->wc_flags = wc->wc_flags;
	memcpy(&record->pkey_index, &wc->pkey_index, WC_PATH_SIZE);
}

/* Turns the device's completion into the request's result. */
static ALWAYS_INLINE void record_complete(struct ibv_wc *record, const struct ibv_wc *wc,
					  bool is_receive)
{
	if (unlikely(wc->status != IBV_WC_SUCCESS))
		record_fail(record, wc->status, wc->vendor_err);
	else if (is_receive)
		record_receive(record, wc);
}

#endif
