/* PDs, MRs and memory windows, and the host memory that their keys lead to. */
#include "tests/mlx5/model/model.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	ANY_QP = MASK24,
	REMOTE_WRITES = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC
};

/* An MR or a memory window. Its key is its id, followed by a byte that a bind can change. */
struct mkey {
	struct object obj;
	const struct object *pd;
	uint64_t iova, length;
	uint64_t start; /* of an MR, in the process; of a window, in its MR */
	unsigned access;
	uint8_t variant;

	/* Windows only. */
	enum ibv_mw_type type;
	bool free;
	uint32_t mr_key, qp_num;
};

static struct mkey *find_key(enum kind kind, const struct object *pd, uint32_t key)
{
	struct mkey *mkey = object_find(NULL, kind, key >> 8);

	return mkey && mkey->pd == pd && mkey->variant == (uint8_t)key ? mkey : NULL;
}

static bool allows(const struct mkey *mkey, unsigned access, uint64_t address, size_t length)
{
	return mkey && (mkey->access & access) == access && address >= mkey->iova &&
	       length <= mkey->length && address - mkey->iova <= mkey->length - length;
}

void buffer_add(struct buffer *buffer, void *base, size_t length)
{
	buffer->piece[buffer->count++] = (struct iovec){ base, length };
	buffer->length += length;
}

/* No key is checked for an empty range. */
static bool add_from_mr(struct buffer *buffer, const struct object *pd, unsigned access,
			uint32_t key, uint64_t address, size_t length)
{
	const struct mkey *mr = find_key(MR, pd, key);

	if (!length)
		return true;
	if (!allows(mr, access, address, length))
		return false;
	buffer_add(buffer, POINTER(mr->start + (address - mr->iova)), length);
	return true;
}

/* A bad key in a part of a receive that the message does not reach does no harm. */
bool buffer_add_local(struct buffer *buffer, const struct object *pd, unsigned access,
		      const struct mlx5_wqe_data_seg *seg, const void *end, size_t enough)
{
	for (; (const void *)seg < end && buffer->length < enough; seg++) {
		size_t length = MIN(be32toh(seg->byte_count), enough - buffer->length);
		uint32_t key = be32toh(seg->lkey);

		if (!length && key == MLX5_INVALID_LKEY)
			break;
		if (!add_from_mr(buffer, pd, access, key, be64toh(seg->addr), length))
			return false;
	}
	return true;
}

static struct mkey *find_bound_window(const struct qp *qp, uint32_t key)
{
	struct mkey *mw = find_key(MW, qp->pd, key);

	return mw && !mw->free && (mw->qp_num == ANY_QP || mw->qp_num == qp->obj.id) ? mw : NULL;
}

bool buffer_add_remote(struct buffer *buffer, const struct qp *responder, unsigned access,
		       const struct mlx5_wqe_raddr_seg *at, size_t length)
{
	const struct mkey *mw = find_bound_window(responder, be32toh(at->rkey));
	uint64_t address = be64toh(at->raddr);

	if (!mw)
		return add_from_mr(buffer, responder->pd, access, be32toh(at->rkey), address,
				   length);
	/* A window holds its MR's key and not the MR, so that key is checked at each access. */
	return allows(mw, access, address, length) &&
	       add_from_mr(buffer, mw->pd, access & REMOTE_WRITES ? IBV_ACCESS_LOCAL_WRITE : 0,
			   mw->mr_key, mw->start + (address - mw->iova), length);
}

void buffer_copy(struct buffer *target, struct buffer *source)
{
	struct iovec *to = target->piece, *from = source->piece;

	for (size_t left = source->length, step; left; left -= step) {
		step = MIN(to->iov_len, from->iov_len);
		memmove(to->iov_base, from->iov_base, step);
		*to = (struct iovec){ (char *)to->iov_base + step, to->iov_len - step };
		*from = (struct iovec){ (char *)from->iov_base + step, from->iov_len - step };
		to += !to->iov_len;
		from += !from->iov_len;
	}
}

static unsigned window_access(uint8_t flags)
{
	unsigned access = 0;

	if (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ)
		access |= IBV_ACCESS_REMOTE_READ;
	if (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE)
		access |= IBV_ACCESS_REMOTE_WRITE;
	if (flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC)
		access |= IBV_ACCESS_REMOTE_ATOMIC;
	return access;
}

/* libmlx5 makes the same kind of WQE for IBV_WR_BIND_MW and IBV_WR_LOCAL_INV: see set_bind_wr(). */
bool window_update(const struct qp *qp, uint32_t key, const struct umr *umr)
{
	const struct mlx5_wqe_mkey_context_seg *next = (const void *)umr->mkey;
	struct mkey *mw = object_find(NULL, MW, key >> 8);

	if (!mw || mw->pd != qp->pd)
		return false;
	if (umr->ctrl.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE && !mw->free)
		return false;
	if (umr->ctrl.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN && !mw->free &&
	    mw->qp_num != qp->obj.id)
		return false;
	mw->free = next->free & MLX5_WQE_MKEY_CONTEXT_FREE;
	mw->variant = (uint8_t)be32toh(next->qpn_mkey);
	mw->qp_num = be32toh(next->qpn_mkey) >> 8;
	if (mw->free)
		return true;
	mw->access = window_access(next->access_flags);
	mw->iova = be64toh(next->start_addr);
	mw->length = be64toh(next->len);
	mw->mr_key = be32toh(umr->klm.mkey);
	mw->start = be64toh(umr->klm.address);
	return true;
}

/* The kernel lets a peer invalidate a type 2 window, but no other key of a user's. */
bool window_invalidate(const struct qp *responder, uint32_t key)
{
	struct mkey *mw = find_bound_window(responder, key);

	if (!mw || mw->type != IBV_MW_TYPE_2)
		return false;
	mw->free = true;
	return true;
}

int alloc_pd(const struct call *call)
{
	struct ib_uverbs_alloc_pd_resp *out = call->out;
	struct mlx5_ib_alloc_pd_resp *driver = call->driver_out;
	const struct object *pd = object_create(PD, sizeof(*pd), call->context, 0);

	out->pd_handle = driver->pdn = pd->id;
	return 0;
}

int dealloc_pd(const struct call *call)
{
	const struct ib_uverbs_dealloc_pd *in = call->in;

	return object_destroy_unused(object_find(call->context, PD, in->pd_handle), NULL);
}

int reg_mr(const struct call *call)
{
	const struct ib_uverbs_reg_mr *in = call->in;
	struct ib_uverbs_reg_mr_resp *out = call->out;
	struct object *pd = object_find(call->context, PD, in->pd_handle);
	size_t offset = in->start % (size_t)getpagesize();
	struct mkey *mr;

	if (!pd ||
	    (in->access_flags & REMOTE_WRITES && !(in->access_flags & IBV_ACCESS_LOCAL_WRITE)))
		return EINVAL;
	/* No page is really pinned, but this fails on a hole as pinning would. */
	if (msync(POINTER(in->start - offset), in->length + offset, MS_ASYNC) != 0)
		return EFAULT;
	mr = object_create(MR, sizeof(*mr), call->context, 0);
	if (!object_pin(&mr->obj, in->start, in->length))
		return ENOMEM;
	mr->pd = object_use(&mr->obj, pd);
	mr->start = in->start;
	mr->length = in->length;
	mr->iova = in->hca_va;
	mr->access = in->access_flags;
	out->mr_handle = mr->obj.id;
	out->lkey = out->rkey = mr->obj.id << 8;
	return 0;
}

static struct ib_uverbs_attr *find_attr(struct ib_uverbs_ioctl_hdr *header, unsigned id)
{
	for (unsigned i = 0; i < header->num_attrs; i++)
		if (header->attrs[i].attr_id == id)
			return &header->attrs[i];
	die("an ioctl lacks an attribute that it must have");
}

#define DMABUF(name) find_attr(header, UVERBS_ATTR_REG_DMABUF_MR_##name)->data

int reg_dmabuf_mr(struct context *context, struct ib_uverbs_ioctl_hdr *header)
{
	struct object *pd = object_find(context, PD, (uint32_t)DMABUF(PD_HANDLE));
	const uint64_t offset = DMABUF(OFFSET), length = DMABUF(LENGTH);
	const int fd = (int)DMABUF(FD);
	struct stat file;
	struct mkey *mr;
	void *memory;

	if (fstat(fd, &file))
		return EBADF;
	if (!pd || offset + length > (uint64_t)file.st_size ||
	    (offset - DMABUF(IOVA)) % (uint64_t)getpagesize())
		return EINVAL;
	memory = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (memory == MAP_FAILED)
		return EINVAL;
	mr = object_create(MR, sizeof(*mr), context, 0);
	mr->obj.mapping = (struct iovec){ memory, offset + length };
	mr->pd = object_use(&mr->obj, pd);
	mr->start = (uintptr_t)memory + offset;
	mr->length = length;
	mr->iova = DMABUF(IOVA);
	mr->access = (unsigned)DMABUF(ACCESS_FLAGS);
	DMABUF(HANDLE) = mr->obj.id;
	*(uint32_t *)POINTER(DMABUF(RESP_LKEY)) = mr->obj.id << 8;
	*(uint32_t *)POINTER(DMABUF(RESP_RKEY)) = mr->obj.id << 8;
	return 0;
}

int dereg_mr(const struct call *call)
{
	const struct ib_uverbs_dereg_mr *in = call->in;

	return object_destroy_unused(object_find(call->context, MR, in->mr_handle), NULL);
}

int alloc_mw(const struct call *call)
{
	const struct ib_uverbs_alloc_mw *in = call->in;
	struct ib_uverbs_alloc_mw_resp *out = call->out;
	struct object *pd = object_find(call->context, PD, in->pd_handle);
	struct mkey *mw;

	if (!pd || (in->mw_type != IBV_MW_TYPE_1 && in->mw_type != IBV_MW_TYPE_2))
		return EINVAL;
	mw = object_create(MW, sizeof(*mw), call->context, 0);
	mw->pd = object_use(&mw->obj, pd);
	mw->type = in->mw_type;
	mw->free = true;
	out->mw_handle = mw->obj.id;
	out->rkey = mw->obj.id << 8;
	return 0;
}

int dealloc_mw(const struct call *call)
{
	const struct ib_uverbs_dealloc_mw *in = call->in;

	return object_destroy_unused(object_find(call->context, MW, in->mw_handle), NULL);
}
