/*
 * Posts and polls. The rxe driver would leave receives and completions in rings and tell the kernel
 * nothing, so the simulator puts its own functions in the context's table, and these call the soft
 * device. The program thus sees each of the device's quirks, and its polls move the traffic. Only
 * ibv_wr_*() and ibv_bind_mw() go by the driver's ring and doorbell.
 */
#include <sched.h>

#include "tools/sim/object.h"

#define BATCH 16
#define WR_ATOMIC_WRITE 15 /* which rdma-core names from version 44 on */
#define EMPTY_POLLS_BEFORE_YIELD 16

static const struct ibv_context_ops *soft_ops(void)
{
	return &sim_adapter->context->ops;
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/* Puts a request in the soft device's terms. Keys are the same in both. false: rxe refuses it. */
static bool translate(const struct qp *qp, struct ibv_send_wr *wr, uint32_t ah_handle)
{
	if (qp->signals_all)
		wr->send_flags |= IBV_SEND_SIGNALED;
	if (wr->opcode == IBV_WR_BIND_MW)
		wr->bind_mw.bind_info.mw_access_flags &= ~(unsigned)IBV_ACCESS_LOCAL_WRITE;
	if (qp->attr.qp_type == IBV_QPT_UD) {
		const struct object *ah = object_find(qp->object.context, OBJECT_AH, ah_handle);

		if (!ah)
			return false;
		wr->wr.ud.ah = ah->native;
	}
	return true;
}

static bool translate_posted(const struct qp *qp, struct ibv_send_wr *wr)
{
	const bool has_ah = qp->attr.qp_type == IBV_QPT_UD && wr->wr.ud.ah;

	if (is_atomic(wr->opcode) && wr->wr.atomic.remote_addr % sizeof(uint64_t))
		return false;
	return translate(qp, wr, has_ah ? wr->wr.ud.ah->handle : 0);
}

/*
 * Posts the start of a chain and moves *next past it, or sets it to NULL if the rest must not be
 * posted.
 */
static int post_batch(const struct qp *qp, struct ibv_send_wr **next, struct ibv_send_wr **bad)
{
	struct ibv_send_wr copies[BATCH], *originals[BATCH], *refused = NULL;
	size_t count = 0;
	int err;

	for (; *next && count < BATCH; *next = (*next)->next, count++) {
		originals[count] = *next;
		copies[count] = **next;
		copies[count].next = &copies[count + 1];
		if (!translate_posted(qp, &copies[count]))
			break;
	}
	if (!count || !qp->object.native) {
		*bad = count ? originals[0] : *next;
		return EINVAL;
	}
	copies[count - 1].next = NULL;
	err = soft_ops()->post_send(qp->object.native, copies, &refused);
	if (refused) {
		*bad = originals[refused - copies];
		*next = NULL;
	}
	return err;
}

static int post_send(struct ibv_qp *user, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	UNCANCELLED;
	struct qp *qp = object_find(NULL, OBJECT_QP, user->handle);
	int err = 0;

	if (!bad)
		return EINVAL;
	*bad = qp ? NULL : wr;
	if (!qp || !wr)
		return EINVAL;
	pthread_mutex_lock(&qp->object.lock);
	while (wr && !err)
		err = post_batch(qp, &wr, bad);
	pthread_mutex_unlock(&qp->object.lock);
	return err;
}

static int post_recv(struct ibv_qp *user, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	UNCANCELLED;
	struct object *qp = object_find(NULL, OBJECT_QP, user->handle);
	int err = EINVAL;

	if (!bad)
		return EINVAL;
	*bad = wr;
	if (!qp || !wr)
		return EINVAL;
	pthread_mutex_lock(&qp->lock);
	if (qp->native) {
		*bad = NULL;
		err = soft_ops()->post_recv(qp->native, wr, bad);
	}
	pthread_mutex_unlock(&qp->lock);
	return err;
}

static int post_srq_recv(struct ibv_srq *user, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	UNCANCELLED;
	const struct object *srq = object_find(NULL, OBJECT_SRQ, user->handle);

	if (srq)
		return soft_ops()->post_srq_recv(srq->native, wr, bad);
	*bad = wr;
	return EINVAL;
}

static int post_element(const struct qp *qp, struct rxe_send_wqe *element)
{
	const struct rxe_send_wr *from = &element->wr;
	struct ibv_sge inline_data = { (uintptr_t)element->dma.inline_data, element->dma.length,
				       0 };
	struct ibv_send_wr *bad, wr = {
		.wr_id = from->wr_id,
		.sg_list = (struct ibv_sge *)element->dma.sge,
		.num_sge = (int)element->dma.num_sge,
		.opcode = (enum ibv_wr_opcode)from->opcode,
		.send_flags = from->send_flags,
		.imm_data = from->ex.imm_data,
	};
	struct ibv_mw mw = { .rkey = from->wr.mw.mw_rkey };
	struct ibv_mr mr = { .lkey = from->wr.mw.mr_lkey };
	int err;

	/* ibv_wr_set_inline_data() sets no flag, and no SGE. */
	if (!wr.num_sge && inline_data.length) {
		wr.send_flags |= IBV_SEND_INLINE;
		wr.sg_list = &inline_data;
		wr.num_sge = 1;
	}
	if (qp->attr.qp_type == IBV_QPT_UD) {
		wr.wr.ud.remote_qpn = from->wr.ud.remote_qpn;
		wr.wr.ud.remote_qkey = from->wr.ud.remote_qkey;
	} else if (wr.opcode == IBV_WR_BIND_MW) {
		wr.bind_mw.mw = &mw;
		wr.bind_mw.rkey = from->wr.mw.rkey;
		wr.bind_mw.bind_info =
			(struct ibv_mw_bind_info){ &mr, from->wr.mw.addr, from->wr.mw.length,
						   from->wr.mw.access };
	} else if (is_atomic(wr.opcode)) {
		wr.wr.atomic.remote_addr = from->wr.atomic.remote_addr;
		wr.wr.atomic.compare_add = from->wr.atomic.compare_add;
		wr.wr.atomic.swap = from->wr.atomic.swap;
		wr.wr.atomic.rkey = from->wr.atomic.rkey;
	} else {
		wr.wr.rdma.remote_addr = from->wr.rdma.remote_addr;
		wr.wr.rdma.rkey = from->wr.rdma.rkey;
	}
	/* The soft device has no atomic write, but copies an aligned word in one piece. */
	if (from->opcode == WR_ATOMIC_WRITE && wr.wr.rdma.remote_addr % sizeof(uint64_t) == 0)
		wr.opcode = IBV_WR_RDMA_WRITE;
	if (wr.opcode > IBV_WR_SEND_WITH_INV)
		return -EOPNOTSUPP;
	if (!translate(qp, &wr, from->wr.ud.ah_num))
		return -EINVAL;
	err = soft_ops()->post_send(qp->object.native, &wr, &bad);
	return err > 0 ? -err : err;
}

/* It empties the ring, since the program takes an error to mean that nothing is left to send. */
int data_path_doorbell(struct qp *qp)
{
	struct rxe_queue_buf *ring = qp->ring;
	uint32_t end;
	int err = 0;

	pthread_mutex_lock(&qp->object.lock);
	end = __atomic_load_n(&ring->producer_index, __ATOMIC_ACQUIRE);
	if (!qp->object.native)
		err = -EINVAL;
	else if (((end - ring->consumer_index) & ring->index_mask) >
		 device_free_send_slots(qp->object.native))
		err = -ENOSPC;
	for (uint32_t i = ring->consumer_index; !err && i != end; i = (i + 1) & ring->index_mask)
		err = post_element(qp, (void *)(ring->data + ((size_t)i << ring->log2_elem_size)));
	__atomic_store_n(&ring->consumer_index, end, __ATOMIC_RELEASE);
	pthread_mutex_unlock(&qp->object.lock);
	return err;
}

/*
 * A program that spins must not keep a shared processor from its peer. On a busy machine each yield
 * costs a whole time slice, so the intervals double.
 */
static int poll_native(struct cq *cq, int room, struct ibv_wc *wc)
{
	UNCANCELLED;
	const int count = soft_ops()->poll_cq(cq->object.native, room, wc);
	const unsigned empty_polls = count ? 0 : load_relaxed(&cq->empty_polls) + 1;

	store_relaxed(&cq->empty_polls, empty_polls);
	if (empty_polls >= EMPTY_POLLS_BEFORE_YIELD && !(empty_polls & (empty_polls - 1)))
		sched_yield();
	return count;
}

static int poll_cq(struct ibv_cq *user, int room, struct ibv_wc *wc)
{
	struct cq *cq = object_find(NULL, OBJECT_CQ, user->handle);

	return cq ? poll_native(cq, room, wc) : -EINVAL;
}

static int req_notify_cq(struct ibv_cq *user, int solicited_only)
{
	struct cq *cq = object_find(NULL, OBJECT_CQ, user->handle);

	if (!cq)
		return EINVAL;
	store_relaxed(&cq->empty_polls, 0);
	return soft_ops()->req_notify_cq(cq->object.native, solicited_only);
}

/* At the context's first CQ or SRQ, so no other thread is using the table yet. */
void data_path_take_context(struct ibv_context *context)
{
	if (context->ops.poll_cq == poll_cq)
		return;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.post_srq_recv = post_srq_recv;
	context->ops.poll_cq = poll_cq;
	context->ops.req_notify_cq = req_notify_cq;
}

static struct cq *cq_of(const struct ibv_cq_ex *user)
{
	return object_find(NULL, OBJECT_CQ, user->handle);
}

static int next_poll(struct ibv_cq_ex *user)
{
	struct cq *cq = cq_of(user);
	const int count = poll_native(cq, 1, &cq->current);

	if (count <= 0) {
		errno = count ? -count : ENOENT;
		return errno;
	}
	user->status = cq->current.status;
	user->wr_id = cq->current.wr_id;
	return 0;
}

static int start_poll(struct ibv_cq_ex *user, struct ibv_poll_cq_attr *attr)
{
	struct cq *cq = cq_of(user);
	int err;

	(void)attr;
	if (!cq)
		return EINVAL;
	pthread_mutex_lock(&cq->object.lock);
	err = next_poll(user);
	if (err)
		pthread_mutex_unlock(&cq->object.lock);
	return err;
}

static void end_poll(struct ibv_cq_ex *user)
{
	pthread_mutex_unlock(&cq_of(user)->object.lock);
}

#define READER(type, field)                              \
	static type read_##field(struct ibv_cq_ex *user) \
	{                                                \
		return cq_of(user)->current.field;       \
	}

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned, wc_flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

/*
 * The driver fills in these functions after the CQ is created, so they are replaced when its first
 * QP is. Until then the driver's functions correctly find the CQ empty. A plain rxe CQ has the same
 * fields, zeroed.
 */
void data_path_take_extended_cq(struct cq *cq)
{
	struct ibv_cq_ex *user = user_pointer(cq->object.target.user_handle);

	if (!user->start_poll || user->start_poll == start_poll)
		return;
	user->next_poll = next_poll;
	user->end_poll = end_poll;
	user->read_opcode = read_opcode;
	user->read_vendor_err = read_vendor_err;
	user->read_byte_len = read_byte_len;
	user->read_imm_data = read_imm_data;
	user->read_qp_num = read_qp_num;
	user->read_src_qp = read_src_qp;
	user->read_wc_flags = read_wc_flags;
	user->read_slid = read_slid;
	user->read_sl = read_sl;
	user->read_dlid_path_bits = read_dlid_path_bits;
	user->start_poll = start_poll;
}
