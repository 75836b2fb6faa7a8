/*
 * One request between linked QPs, checked and answered as InfiniBand prescribes. The responder's
 * entry or event is made here; the requester's status is returned. A refused request moves no byte.
 */
#include <string.h>

#include "al/provider/soft/parts.h"

/* The spans are equally long, and may overlap. */
static inline void copy(const struct soft_span *to, const struct soft_span *from)
{
	const struct iovec *in = from->iov;
	size_t used = 0;

	for (unsigned i = 0; i < to->count; i++) {
		const struct iovec *out = &to->iov[i];

		for (size_t filled = 0; filled < out->iov_len;) {
			size_t size = min_size(out->iov_len - filled, in->iov_len - used);

			memmove((char *)out->iov_base + filled, (char *)in->iov_base + used, size);
			filled += size;
			used += size;
			if (used == in->iov_len) {
				in++;
				used = 0;
			}
		}
	}
}

static void complete_recv(struct soft_qp *peer, const struct soft_send *send,
			  enum ibv_wc_opcode opcode)
{
	struct ibv_wc wc = { .opcode = opcode, .byte_len = (uint32_t)send->length };

	if (send->opcode != IBV_WR_SEND) {
		wc.wc_flags = IBV_WC_WITH_IMM;
		wc.imm_data = send->imm_data;
	}
	ibal__soft_recv_complete(peer, &wc, send->flags & IBV_SEND_SOLICITED);
}

static COLD enum ibv_wc_status fail_recv(struct soft_qp *peer, enum ibv_wc_status status)
{
	struct ibv_wc wc = { .status = status, .opcode = IBV_WC_RECV };

	ibal__soft_recv_complete(peer, &wc, false);
	return status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static enum ibv_wc_status execute_send(struct soft_qp *peer, const struct soft_send *send,
				       const struct soft_span *local)
{
	const struct soft_recv *recv = ibal__soft_recv_take(peer);
	struct soft_span remote;

	if (!recv)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	if (unlikely(send->length > recv->length))
		return fail_recv(peer, IBV_WC_LOC_LEN_ERR);
	if (unlikely(!ibal__soft_map_recv(peer, recv, 0, send->length, &remote)))
		return fail_recv(peer, IBV_WC_LOC_PROT_ERR);
	copy(&remote, local);
	complete_recv(peer, send, IBV_WC_RECV);
	return IBV_WC_SUCCESS;
}

static bool is_valid_request(const struct soft_qp *peer, const struct soft_send *send,
			     unsigned access)
{
	if (!(peer->attr.qp_access_flags & access))
		return false;
	if (soft_fetches(send->opcode) && !peer->attr.max_dest_rd_atomic)
		return false;
	return access != IBV_ACCESS_REMOTE_ATOMIC || send->remote_addr % sizeof(uint64_t) == 0;
}

static enum ibv_wc_status map_target(struct soft_qp *peer, const struct soft_send *send,
				     unsigned access, struct soft_span *remote)
{
	if (unlikely(!is_valid_request(peer, send, access))) {
		ibal__soft_qp_raise(peer, IBV_EVENT_QP_REQ_ERR);
		return IBV_WC_REM_INV_REQ_ERR;
	}
	/* A request for no bytes needs no key. */
	remote->count = send->length != 0;
	remote->iov[0] = (struct iovec){ .iov_len = send->length };
	if (send->length &&
	    ibal__soft_map_remote(peer, send->rkey, send->remote_addr, send->length, access,
				  &remote->iov[0].iov_base) != SOFT_GRANTED) {
		ibal__soft_qp_raise(peer, IBV_EVENT_QP_ACCESS_ERR);
		return IBV_WC_REM_ACCESS_ERR;
	}
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status execute_write(struct soft_qp *peer, const struct soft_send *send,
					const struct soft_span *local)
{
	bool immediate = send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	struct soft_span remote;
	enum ibv_wc_status status = map_target(peer, send, IBV_ACCESS_REMOTE_WRITE, &remote);

	if (unlikely(status != IBV_WC_SUCCESS))
		return status;
	if (immediate && !ibal__soft_recv_take(peer))
		return IBV_WC_RNR_RETRY_EXC_ERR;
	copy(&remote, local);
	if (immediate)
		complete_recv(peer, send, IBV_WC_RECV_RDMA_WITH_IMM);
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status execute_read(struct soft_qp *peer, const struct soft_send *send,
				       const struct soft_span *local)
{
	struct soft_span remote;
	enum ibv_wc_status status = map_target(peer, send, IBV_ACCESS_REMOTE_READ, &remote);

	if (likely(status == IBV_WC_SUCCESS) && remote.count)
		copy(local, &remote);
	return status;
}

static enum ibv_wc_status execute_atomic(struct soft_qp *peer, const struct soft_send *send,
					 const struct soft_span *local)
{
	uint64_t old = send->compare_add;
	enum ibv_wc_status status;
	struct soft_span span;

	if (send->length != sizeof(old))
		return IBV_WC_LOC_LEN_ERR;
	status = map_target(peer, send, IBV_ACCESS_REMOTE_ATOMIC, &span);
	if (status != IBV_WC_SUCCESS)
		return status;
	if (send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		old = atomic_fetch_add((_Atomic uint64_t *)span.iov[0].iov_base, send->compare_add);
	else
		atomic_compare_exchange_strong((_Atomic uint64_t *)span.iov[0].iov_base, &old,
					       send->swap);
	span.iov[0].iov_base = &old;
	copy(local, &span);
	return IBV_WC_SUCCESS;
}

enum ibv_wc_status ibal__soft_link_execute(struct soft_qp *qp, const struct soft_send *send)
{
	struct soft_qp *peer = qp->link.peer;
	struct soft_span local;

	if (unlikely(send->length > SOFT_MAX_MESSAGE))
		return IBV_WC_LOC_LEN_ERR;
	if (unlikely(soft_fetches(send->opcode) && !qp->attr.max_rd_atomic))
		return IBV_WC_LOC_QP_OP_ERR;
	if (unlikely(!ibal__soft_map_send(qp, send, 0, send->length, &local)))
		return IBV_WC_LOC_PROT_ERR;
	if (unlikely(!peer || qp->attr.sq_psn != peer->attr.rq_psn))
		return IBV_WC_RETRY_EXC_ERR;

	switch (send->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
		return execute_send(peer, send, &local);
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return execute_write(peer, send, &local);
	case IBV_WR_RDMA_READ:
		return execute_read(peer, send, &local);
	default:
		return execute_atomic(peer, send, &local);
	}
}
