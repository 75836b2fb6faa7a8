/*
 * mlx5 puts a short message in its CQE, and libmlx5's poll copies it to the buffer that the WQE
 * names. But it frees an SRQ's WQE first, so another thread's post can reuse the WQE, and the
 * message lands in that thread's buffer. A QP on an SRQ is therefore made without scatter to CQE.
 *
 * libmlx5 is also the one driver for which ibv_wr_start() is known to be the faster way to post.
 */
#include "al/provider/ibverbs/ibverbs.h"

#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

#define FIND(library, name) ((__typeof__(&(name)))dlsym(library, #name))

static struct ibv_qp *create_extended(void *libmlx5, struct ibv_pd *pd,
				      struct ibv_qp_init_attr *attr, uint64_t send_ops)
{
	struct mlx5dv_qp_init_attr options = {
		.comp_mask = attr->srq ? MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS : 0,
		.create_flags = attr->srq ? MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE : 0,
	};
	struct ibv_qp_init_attr_ex extended = {
		.qp_context = attr->qp_context,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.cap = attr->cap,
		.qp_type = attr->qp_type,
		.sq_sig_all = attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = pd,
		.send_ops_flags = send_ops,
	};
	struct ibv_qp *qp = FIND(libmlx5, mlx5dv_create_qp)(pd->context, &extended, &options);

	attr->cap = extended.cap;
	return qp;
}

struct ibv_qp *ibal__mlx5_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr,
				    uint64_t send_ops)
{
	/*
	 * If this is an mlx5 device, libibverbs has loaded libmlx5, so no program has to link it.
	 */
	void *libmlx5 =
		attr->srq || send_ops ? dlopen("libmlx5.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
	/* mlx4 has the same vendor_id. */
	const bool is_mlx5 = libmlx5 && FIND(libmlx5, mlx5dv_is_supported)(pd->context->device);
	struct ibv_qp *qp = NULL;
	int error;

	errno = 0;
	if (is_mlx5)
		qp = create_extended(libmlx5, pd, attr, send_ops);
	else if (!send_ops)
		qp = ibv_create_qp(pd, attr);
	else
		errno = EOPNOTSUPP;
	error = errno;
	if (libmlx5)
		dlclose(libmlx5);
	errno = error;
	return qp;
}
