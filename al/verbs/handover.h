/*
 * How the device gets a work request with the library's wr_id and signals in place of the user's.
 * Either it gets a copy, through ibv_post_send() and its like; or the library "builds" the request,
 * through ibv_wr_start() and its family. Building needs no copy and takes libmlx5 fewer
 * instructions, but touches more of the QP's cache lines.
 */
#ifndef AL_VERBS_HANDOVER_H
#define AL_VERBS_HANDOVER_H

#include <string.h>

#include "al/verbs/plain.h"

/*
 * The flags that the device is to get for a send. *unsignaled counts the sends since the last
 * signal. "fills" says that the post fills the queue.
 */
static ALWAYS_INLINE unsigned device_flags(const struct poster *poster, unsigned flags,
					   uint64_t *unsignaled, bool is_last, bool fills)
{
	/* A post may end unsignaled only if a probe can follow it, and fits. */
	if (!(flags & IBV_SEND_SIGNALED) && (is_last ? ++*unsignaled < poster->signal_last && !fills
						     : ++*unsignaled < poster->signal_every))
		return flags;
	*unsignaled = 0;
	return flags | IBV_SEND_SIGNALED;
}

static ALWAYS_INLINE size_t wr_size(enum wr_id_kind kind)
{
	return kind == WR_ID_SEND ? sizeof(struct ibv_send_wr) : sizeof(struct ibv_recv_wr);
}

/* Skips the end of a send, which is only for atomics and binds: ibal__post_describe() copies it. */
static ALWAYS_INLINE void copy_request(enum wr_id_kind kind, struct any_wr *copy,
				       const struct any_wr *wr)
{
	const size_t end = kind == WR_ID_SEND ? offsetof(struct ibv_send_wr, wr.atomic.rkey)
					      : sizeof(struct ibv_recv_wr);

	memcpy(&copy->sg_list, &wr->sg_list, end - offsetof(struct any_wr, sg_list));
}

static ALWAYS_INLINE int post_to_device(enum wr_id_kind kind, void *native, void *copies,
					void **bad)
{
	if (kind == WR_ID_SEND)
		return ibv_post_send(native, copies, (struct ibv_send_wr **)bad);
	if (kind == WR_ID_RECV)
		return ibv_post_recv(native, copies, (struct ibv_recv_wr **)bad);
	return ibv_post_srq_recv(native, copies, (struct ibv_recv_wr **)bad);
}

static ALWAYS_INLINE struct any_wr *copy_after(enum wr_id_kind kind, struct any_wr *copy)
{
	return (struct any_wr *)((char *)copy + wr_size(kind));
}

static ALWAYS_INLINE void copy_in_chain(enum wr_id_kind kind, struct any_wr *copy,
					const struct any_wr *wr, uint64_t wr_id)
{
	copy->wr_id = wr_id;
	copy->next = copy_after(kind, copy);
	copy_request(kind, copy, wr);
}

/* Adds the library's signals to the copies. Returns how many sends follow the last signal. */
static inline uint64_t signal_copies(const struct poster *poster, struct ibv_send_wr *copy,
				     uint64_t first, bool fills)
{
	uint64_t unsignaled = first - load_relaxed(&poster->signaled);

	for (; copy; copy = copy->next)
		copy->send_flags =
			device_flags(poster, copy->send_flags, &unsignaled, !copy->next, fills);
	return unsignaled;
}

/* For a plain send, whose wr_id and flags are set in the QP. */
static ALWAYS_INLINE void build_send(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	if (likely(wr->opcode == IBV_WR_RDMA_WRITE))
		ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
	else if (likely(wr->opcode == IBV_WR_SEND))
		ibv_wr_send(qp);
	else if (likely(wr->opcode == IBV_WR_RDMA_READ))
		ibv_wr_rdma_read(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
	else if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		ibv_wr_rdma_write_imm(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, wr->imm_data);
	else if (wr->opcode == IBV_WR_SEND_WITH_IMM)
		ibv_wr_send_imm(qp, wr->imm_data);
	else
		ibv_wr_send_inv(qp, wr->invalidate_rkey);

	if (unlikely(wr->send_flags & IBV_SEND_INLINE))
		ibv_wr_set_inline_data(qp, (void *)(uintptr_t)wr->sg_list->addr,
				       wr->sg_list->length);
	else
		ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
}

#endif
