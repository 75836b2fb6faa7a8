/*
 * The reliable connected transport. There is no wire: the requester calls the responder, and a
 * request happens whole or not at all. A function that acts on one returns 0, the syndrome of the
 * requester's error CQE, or STALLED.
 */
#include "tests/mlx5/model/model.h"

#include <time.h>

enum {
	STALLED = -1,	  /* try the WQE again later */
	CQE_PAYLOAD = 32, /* the longest message that travels in a CQE of 64 bytes */
	RNR_DELAY_NS = 1000 * 1000,
	RNR_FOREVER = 7
};

struct send_wqe {
	struct mlx5_wqe_ctrl_seg ctrl;
	union {
		struct {
			struct mlx5_wqe_raddr_seg remote;
			struct mlx5_wqe_atomic_seg atomic;
		};
		struct umr umr;
		struct mlx5_wqe_data_seg data[MAX_SEGMENTS - 1];
	};
};

/* What an opcode does at the responder. */
static const struct operation {
	unsigned access; /* to the memory that the WQE names there */
	uint8_t cqe;	 /* the opcode of the CQE, if it consumes a receive */
	uint8_t header;	 /* segments between the control segment and the data */
} operations[UINT8_MAX + 1] = {
	[MLX5_OPCODE_SEND] = { 0, MLX5_CQE_RESP_SEND, 0 },
	[MLX5_OPCODE_SEND_IMM] = { 0, MLX5_CQE_RESP_SEND_IMM, 0 },
	[MLX5_OPCODE_SEND_INVAL] = { 0, MLX5_CQE_RESP_SEND_INV, 0 },
	[MLX5_OPCODE_RDMA_WRITE] = { IBV_ACCESS_REMOTE_WRITE, 0, 1 },
	[MLX5_OPCODE_RDMA_WRITE_IMM] = { IBV_ACCESS_REMOTE_WRITE, MLX5_CQE_RESP_WR_IMM, 1 },
	[MLX5_OPCODE_RDMA_READ] = { IBV_ACCESS_REMOTE_READ, 0, 1 },
	[MLX5_OPCODE_ATOMIC_CS] = { IBV_ACCESS_REMOTE_ATOMIC, 0, 2 },
	[MLX5_OPCODE_ATOMIC_FA] = { IBV_ACCESS_REMOTE_ATOMIC, 0, 2 },
};

static uint8_t opcode_of(const struct send_wqe *wqe)
{
	return (uint8_t)be32toh(wqe->ctrl.opmod_idx_opcode);
}

void qp_fail(struct qp *qp)
{
	if (qp->srq && qp->attr.qp_state != IBV_QPS_ERR)
		raise_async(&qp->obj, IBV_EVENT_QP_LAST_WQE_REACHED);
	qp->attr.qp_state = IBV_QPS_ERR;
}

/* Names the QP in an entry, turns it into an error entry if need be, and delivers it. */
static void complete(struct qp *qp, struct mlx5_cqe64 *cqe, int syndrome)
{
	bool send = mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ;

	cqe->srqn_uidx = htobe32(qp->user_index);
	cqe->sop_drop_qpn |= htobe32(qp->obj.id);
	if (syndrome) {
		((uint8_t *)cqe)[offsetof(struct mlx5_err_cqe, syndrome)] = (uint8_t)syndrome;
		cqe->op_own = (send ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR) << 4;
	}
	cq_push(send ? qp->send_cq : qp->recv_cq, cqe);
	if (syndrome)
		qp_fail(qp);
}

/* ---- The responder ---- */

static bool can_respond(const struct qp *qp)
{
	return qp->attr.qp_state == IBV_QPS_RTR || qp->attr.qp_state == IBV_QPS_RTS;
}

static uint16_t receives_posted(const struct qp *qp)
{
	const struct rq *rq = qp->srq ? &qp->srq->rq : &qp->rq;

	return (uint16_t)(read_doorbell(rq->doorbell) - rq->taken);
}

/* Consumes a receive, and copies out its scatter list. Returns the end of that list. */
static const void *take_receive(struct qp *qp, struct mlx5_cqe64 *cqe,
				struct mlx5_wqe_data_seg list[MAX_SEGMENTS])
{
	struct srq *srq = qp->srq;
	struct rq *rq = srq ? &srq->rq : &qp->rq;
	uint16_t index = (uint16_t)((srq ? srq->next : rq->taken) & (rq->size - 1));
	const char *wqe = rq->ring + index * rq->stride;
	size_t skip = srq ? sizeof(struct mlx5_wqe_srq_next_seg) : 0;

	tsan_after_doorbell(srq ? &srq->obj : &qp->obj);
	copy_ring(list, wqe + skip, rq->stride - skip);
	cqe->wqe_counter = htobe16(index);
	rq->taken++;
	/* Shared receives complete in any order, so they form a list and not a ring. */
	if (srq) {
		srq->next = be16toh(((const struct mlx5_wqe_srq_next_seg *)wqe)->next_wqe_index);
		if (receives_posted(qp) < srq->limit) {
			srq->limit = 0;
			raise_async(&srq->obj, IBV_EVENT_SRQ_LIMIT_REACHED);
		}
	}
	return (const char *)list + rq->stride - skip;
}

/* Places a message, and returns the syndrome of the responder's own CQE. */
static int scatter(const struct qp *qp, struct mlx5_cqe64 *cqe, struct buffer *data,
		   const struct mlx5_wqe_data_seg *list, const void *end)
{
	struct buffer target;

	buffer_init(&target);
	if (!buffer_add_local(&target, qp->srq ? qp->srq->rq.pd : qp->pd, IBV_ACCESS_LOCAL_WRITE,
			      list, end, data->length))
		return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	if (target.length < data->length)
		return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
	/* A short message goes in the CQE, and libmlx5 copies it to the buffer in the poll. */
	if (qp->scatter_to_cqe && data->length && data->length <= CQE_PAYLOAD) {
		buffer_init(&target);
		buffer_add(&target, cqe, data->length);
		cqe->op_own |= MLX5_INLINE_SCATTER_32;
	}
	buffer_copy(&target, data);
	return 0;
}

static int receive(struct qp *qp, const struct mlx5_wqe_ctrl_seg *ctrl, uint8_t opcode,
		   struct buffer *data)
{
	struct mlx5_cqe64 cqe = {
		.imm_inval_pkey = ctrl->imm,
		.byte_cnt = htobe32((uint32_t)data->length),
		.flags_rqpn = htobe32(qp->attr.dest_qp_num),
		/* The solicited bit is the same in both. */
		.op_own = (uint8_t)(opcode << 4 | (ctrl->fm_ce_se & MLX5_WQE_CTRL_SOLICITED)),
	};
	struct mlx5_wqe_data_seg list[MAX_SEGMENTS];
	const void *end = take_receive(qp, &cqe, list);
	int syndrome = opcode == MLX5_CQE_RESP_WR_IMM ? 0 : scatter(qp, &cqe, data, list, end);

	if (!syndrome && opcode == MLX5_CQE_RESP_SEND_INV &&
	    !window_invalidate(qp, be32toh(ctrl->imm)))
		syndrome = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	complete(qp, &cqe, syndrome);
	if (syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR)
		return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
	return syndrome ? MLX5_CQE_SYNDROME_REMOTE_OP_ERR : 0;
}

bool qp_deliver(struct qp *qp, const void *bytes, uint32_t length)
{
	struct buffer data;

	if (!can_respond(qp) || !receives_posted(qp))
		return false;
	buffer_init(&data);
	buffer_add(&data, (void *)bytes, length);
	return !receive(qp, &(struct mlx5_wqe_ctrl_seg){ 0 }, MLX5_CQE_RESP_SEND, &data);
}

/* As IBV_ATOMIC_HCA promises, this is atomic only with respect to the adapter's own accesses. */
static void apply_atomic(const struct send_wqe *wqe, void *word, struct buffer *result)
{
	uint64_t old, operand = be64toh(wqe->atomic.swap_add);
	struct buffer fetched;

	memmove(&old, word, sizeof(old));
	if (opcode_of(wqe) == MLX5_OPCODE_ATOMIC_FA)
		operand += old;
	if (opcode_of(wqe) == MLX5_OPCODE_ATOMIC_FA || old == be64toh(wqe->atomic.compare))
		memmove(word, &operand, sizeof(operand));
	buffer_init(&fetched);
	buffer_add(&fetched, &old, sizeof(old));
	buffer_copy(result, &fetched);
}

static int refuse(struct qp *qp, enum ibv_event_type event, int syndrome)
{
	raise_async(&qp->obj, event);
	qp_fail(qp);
	return syndrome;
}

static int access_memory(struct qp *qp, const struct send_wqe *wqe, unsigned access,
			 struct buffer *data)
{
	/* The kernel turns reads and atomics off for a QP that has no responder resources. */
	unsigned allowed = qp->attr.qp_access_flags &
			   (qp->attr.max_dest_rd_atomic ? ~0U : IBV_ACCESS_REMOTE_WRITE);
	struct buffer memory;

	buffer_init(&memory);
	if (access == IBV_ACCESS_REMOTE_ATOMIC && be64toh(wqe->remote.raddr) % sizeof(uint64_t))
		return refuse(qp, IBV_EVENT_QP_REQ_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
	if (!(allowed & access) ||
	    !buffer_add_remote(&memory, qp, access, &wqe->remote, data->length))
		return refuse(qp, IBV_EVENT_QP_ACCESS_ERR, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
	if (access == IBV_ACCESS_REMOTE_WRITE)
		buffer_copy(&memory, data);
	else if (access == IBV_ACCESS_REMOTE_READ)
		buffer_copy(data, &memory);
	else
		apply_atomic(wqe, memory.piece[0].iov_base, data);
	return 0;
}

/* ---- The requester ---- */

/* Gives STALLED until the requester has made all its tries. A period of 0 ns means for ever. */
static int retry(struct qp *qp, int syndrome, uint64_t period, unsigned tries)
{
	struct timespec time;
	uint64_t now;

	clock_gettime(CLOCK_MONOTONIC, &time);
	now = (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
	if (qp->stall_reason != syndrome)
		qp->stalled_since = now;
	qp->stall_reason = syndrome;
	return period && now - qp->stalled_since >= period * tries ? syndrome : STALLED;
}

/* Finds the local memory that a WQE names, which may be data inside the WQE itself. */
static int gather(const struct qp *qp, struct send_wqe *wqe, size_t size, struct buffer *data)
{
	const struct operation *operation = &operations[opcode_of(wqe)];
	bool fetches = operation->access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
	struct mlx5_wqe_data_seg *seg = &wqe->data[operation->header];
	const char *end = (const char *)wqe + size;

	if ((const char *)seg < end && be32toh(seg->byte_count) & MLX5_INLINE_SEG) {
		char *bytes = (char *)seg + sizeof(struct mlx5_wqe_inl_data_seg);
		size_t length = be32toh(seg->byte_count) & ~(uint32_t)MLX5_INLINE_SEG;

		if (fetches || length > (size_t)(end - bytes))
			return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
		buffer_add(data, bytes, length);
	} else if (!buffer_add_local(data, qp->pd, fetches ? IBV_ACCESS_LOCAL_WRITE : 0, seg, end,
				     SIZE_MAX)) {
		return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	}
	if (operation->access == IBV_ACCESS_REMOTE_ATOMIC && data->length != sizeof(uint64_t))
		return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
	return 0;
}

static int execute(struct qp *qp, struct send_wqe *wqe, size_t size, struct buffer *data)
{
	const struct operation *operation = &operations[opcode_of(wqe)];
	struct qp *peer = object_find(NULL, QP, qp->attr.dest_qp_num);
	int syndrome;

	if (opcode_of(wqe) == MLX5_OPCODE_NOP)
		return 0;
	if (opcode_of(wqe) == MLX5_OPCODE_UMR)
		return window_update(qp, be32toh(wqe->ctrl.imm), &wqe->umr)
			       ? 0
			       : MLX5_CQE_SYNDROME_MW_BIND_ERR;
	if (!operation->access && !operation->cqe)
		return MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR;
	syndrome = gather(qp, wqe, size, data);
	if (syndrome)
		return syndrome;

	/* A peer that is gone, not ready or in error says nothing, as on a wire. */
	if (!peer || peer->attr.dest_qp_num != qp->obj.id || !can_respond(peer))
		return retry(qp, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
			     qp->attr.timeout ? 4096ULL << (qp->attr.timeout & 31) : 0,
			     qp->attr.retry_cnt + 1U);
	if (operation->cqe && !receives_posted(peer))
		return retry(qp, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
			     qp->attr.rnr_retry < RNR_FOREVER ? RNR_DELAY_NS : 0,
			     qp->attr.rnr_retry);

	if (operation->access)
		syndrome = access_memory(peer, wqe, operation->access, data);
	if (syndrome || !operation->cqe)
		return syndrome;
	return receive(peer, &wqe->ctrl, operation->cqe, data);
}

/* Copies out the next WQE, which may wrap round the ring. Returns its size in bytes. */
static size_t fetch(const struct qp *qp, struct send_wqe *wqe)
{
	size_t size = MLX5_SEND_WQE_BB;

	tsan_after_doorbell(&qp->obj);
	for (size_t got = 0; got < size; got += MLX5_SEND_WQE_BB) {
		size_t block = (qp->sq_taken + got / MLX5_SEND_WQE_BB) & (qp->sq_size - 1);

		copy_ring((char *)wqe + got, qp->sq + block * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
		size = MAX(be32toh(wqe->ctrl.qpn_ds) % MAX_SEGMENTS, 1) * SEGMENT;
	}
	return size;
}

/* Returns false if the WQE has to wait. */
static bool run_send(struct qp *qp)
{
	struct mlx5_cqe64 cqe = { .wqe_counter = htobe16(qp->sq_taken) };
	int syndrome = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
	struct send_wqe wqe;
	struct buffer data;
	size_t size = fetch(qp, &wqe);

	buffer_init(&data);
	if (qp->attr.qp_state == IBV_QPS_RTS)
		syndrome = execute(qp, &wqe, size, &data);
	if (syndrome == STALLED)
		return false;
	qp->stall_reason = 0;
	qp->sq_taken += howmany(size, MLX5_SEND_WQE_BB);
	cqe.sop_drop_qpn = htobe32((uint32_t)opcode_of(&wqe) << 24);
	cqe.byte_cnt = htobe32((uint32_t)data.length);
	if (syndrome || wqe.ctrl.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
		complete(qp, &cqe, syndrome);
	return true;
}

int qp_run(struct qp *qp)
{
	uint16_t end = (uint16_t)read_doorbell(qp->sq_doorbell); /* in 64-byte blocks, not WQEs */
	int done = 0;

	while (qp->attr.qp_state >= IBV_QPS_RTS && qp->sq_taken != end && run_send(qp))
		done++;
	for (; qp->attr.qp_state == IBV_QPS_ERR && !qp->srq && receives_posted(qp); done++) {
		struct mlx5_cqe64 cqe = { .op_own = MLX5_CQE_RESP_SEND << 4,
					  .wqe_counter = htobe16(qp->rq.taken++) };

		tsan_after_doorbell(&qp->obj);
		complete(qp, &cqe, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
	}
	return done;
}
