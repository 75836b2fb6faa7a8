/*
 * The rules for one request between linked QPs, as InfiniBand prescribes them, wherever the peer
 * is. The responder's completion or event is made here, and the requester's status is returned.
 * IBV_WC_RNR_RETRY_EXC_ERR means that there is no receive, and that nothing has been done.
 */
#ifndef AL_PROVIDER_SOFT_REQUEST_H
#define AL_PROVIDER_SOFT_REQUEST_H

#include "al/provider/soft/soft.h"

/* The requester's own checks. It maps all of the request's buffers. */
static inline enum ibv_wc_status
soft_check_request(struct soft_qp *qp, const struct soft_send *send, struct soft_span *local)
{
	if (unlikely(send->length > SOFT_MAX_MESSAGE))
		return IBV_WC_LOC_LEN_ERR;
	if (unlikely(soft_fetches(send->opcode) && !qp->attr.max_rd_atomic))
		return IBV_WC_LOC_QP_OP_ERR;
	if (unlikely(!ibal__soft_map_send(qp, send, 0, send->length, local)))
		return IBV_WC_LOC_PROT_ERR;
	if (unlikely(soft_is_atomic(send->opcode) && send->length != sizeof(uint64_t)))
		return IBV_WC_LOC_LEN_ERR;
	return IBV_WC_SUCCESS;
}

static inline enum ibv_wc_status soft_fail_recv(struct soft_qp *qp, enum ibv_wc_status status)
{
	struct ibv_wc wc = { .status = status, .opcode = IBV_WC_RECV };

	ibal__soft_recv_complete(qp, &wc, false);
	return status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static inline enum ibv_wc_status soft_admit_send(struct soft_qp *qp, const struct soft_send *send,
						 struct soft_span *target)
{
	const struct soft_recv *recv = ibal__soft_recv_take(qp);

	if (!recv)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	if (unlikely(send->length > recv->length))
		return soft_fail_recv(qp, IBV_WC_LOC_LEN_ERR);
	if (unlikely(send->opcode == IBV_WR_SEND_WITH_INV) && !ibal__soft_is_bound(qp, send->rkey))
		return soft_fail_recv(qp, IBV_WC_MW_BIND_ERR);
	if (unlikely(!ibal__soft_map_recv(qp, recv, 0, send->length, target)))
		return soft_fail_recv(qp, IBV_WC_LOC_PROT_ERR);
	return IBV_WC_SUCCESS;
}

static inline bool soft_is_valid_access(const struct soft_qp *qp, const struct soft_send *send,
					unsigned access)
{
	if (!(qp->attr.qp_access_flags & access))
		return false;
	if (access != IBV_ACCESS_REMOTE_WRITE && !qp->attr.max_dest_rd_atomic)
		return false;
	return access != IBV_ACCESS_REMOTE_ATOMIC || send->remote_addr % sizeof(uint64_t) == 0;
}

static inline enum ibv_wc_status soft_admit_access(struct soft_qp *qp, const struct soft_send *send,
						   unsigned access, struct soft_span *target)
{
	if (unlikely(!soft_is_valid_access(qp, send, access))) {
		ibal__soft_qp_raise(qp, IBV_EVENT_QP_REQ_ERR);
		return IBV_WC_REM_INV_REQ_ERR;
	}
	/* A request for no bytes needs no key. */
	target->count = send->length != 0;
	target->iov[0] = (struct iovec){ .iov_len = send->length };
	if (send->length &&
	    ibal__soft_map_remote(qp, send->rkey, send->remote_addr, send->length, access,
				  &target->iov[0].iov_base) != SOFT_GRANTED) {
		ibal__soft_qp_raise(qp, IBV_EVENT_QP_ACCESS_ERR);
		return IBV_WC_REM_ACCESS_ERR;
	}
	return IBV_WC_SUCCESS;
}

/*
 * The responder checks the whole request first, so that a refused one moves no bytes. This maps all
 * of the target, and may be repeated until soft_conclude().
 */
static ALWAYS_INLINE enum ibv_wc_status soft_admit(struct soft_qp *qp, const struct soft_send *send,
						   struct soft_span *target)
{
	enum ibv_wc_status status;

	switch (send->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
	case IBV_WR_SEND_WITH_INV:
		return soft_admit_send(qp, send, target);
	case IBV_WR_RDMA_WRITE:
		return soft_admit_access(qp, send, IBV_ACCESS_REMOTE_WRITE, target);
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		status = soft_admit_access(qp, send, IBV_ACCESS_REMOTE_WRITE, target);
		if (status == IBV_WC_SUCCESS && !ibal__soft_recv_take(qp))
			return IBV_WC_RNR_RETRY_EXC_ERR;
		return status;
	case IBV_WR_RDMA_READ:
		return soft_admit_access(qp, send, IBV_ACCESS_REMOTE_READ, target);
	default:
		return soft_admit_access(qp, send, IBV_ACCESS_REMOTE_ATOMIC, target);
	}
}

/* Once all the bytes of a send or a write are in place. */
static inline void soft_conclude(struct soft_qp *qp, const struct soft_send *send)
{
	struct ibv_wc wc;

	if (send->opcode == IBV_WR_RDMA_WRITE)
		return;
	wc = (struct ibv_wc){ .opcode = IBV_WC_RECV, .byte_len = (uint32_t)send->length };
	if (unlikely(send->opcode == IBV_WR_SEND_WITH_INV)) {
		ibal__soft_invalidate(qp, send->rkey);
		wc.wc_flags = IBV_WC_WITH_INV;
		wc.invalidated_rkey = send->rkey;
	} else if (send->opcode != IBV_WR_SEND) {
		wc.wc_flags = IBV_WC_WITH_IMM;
		wc.imm_data = send->imm_data;
		if (send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
			wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	}
	ibal__soft_recv_complete(qp, &wc, send->flags & IBV_SEND_SOLICITED);
}

/* Carries out an atomic, and points the span at what the word held, which is kept in *old. */
static inline void soft_apply_atomic(const struct soft_send *send, struct soft_span *target,
				     uint64_t *old)
{
	_Atomic uint64_t *word = target->iov[0].iov_base;

	*old = send->compare_add;
	if (send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		*old = atomic_fetch_add(word, send->compare_add);
	else
		atomic_compare_exchange_strong(word, old, send->swap);
	target->iov[0].iov_base = old;
}

/* Whether a status means that the responder has refused the request, and has failed. */
static inline bool soft_is_refusal(enum ibv_wc_status status)
{
	return status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_ACCESS_ERR ||
	       status == IBV_WC_REM_OP_ERR;
}

#endif
