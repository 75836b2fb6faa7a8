/*
 * Receives a short message straight into a dma-buf, on mlx5. Link it with -lmlx5.
 *
 * A memfd stands in for the GPU's memory, which only the mlx5 model accepts. With a real adapter,
 * take the descriptor from the GPU's runtime.
 */
#include <ibal/ibal.h>
#include <infiniband/mlx5dv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "must.h"

#define SIZE 4096
#define IOVA 0x10000

static int completions;

/* By default libmlx5 copies a short message from its completion to the SGE's address. */
static struct ibv_qp *create_without_scatter_to_cqe(struct ibv_context *device,
						    struct ibv_qp_init_attr_ex *attr, void *context)
{
	struct mlx5dv_qp_init_attr mlx5 = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	};

	(void)context;
	return mlx5dv_create_qp(device, attr, &mlx5);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)context;
	for (int i = 0; i < count; i++, completions++)
		if (wc[i].status != IBV_WC_SUCCESS)
			die(ibv_wc_status_str(wc[i].status));
}

int main(void)
{
	char text[] = "hello, GPU", arrived[sizeof(text)];
	const struct ibal_mr_attr memory = { .length = SIZE, .access = IBV_ACCESS_LOCAL_WRITE };
	struct ibal_qp_attr attr = { .on_completion = on_completion,
				     .create_native = create_without_scatter_to_cqe };
	struct ibv_sge from = { (uintptr_t)text, sizeof(text), 0 }, to = { IOVA, SIZE, 0 };
	struct ibv_send_wr send = {
		.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE
	};
	const int dmabuf = (int)syscall(SYS_memfd_create, "gpu", 0);
	struct ibal_qp_addr addr;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_qp_t qp;
	ibal_t al;

	if (dmabuf < 0 || ftruncate(dmabuf, SIZE))
		die("cannot make the memory");
	must(ibal_open(NULL, &al));
	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_mr_create_dmabuf(pd, &memory, dmabuf, 0, IOVA, &mr));
	must(ibal_mr_keys(mr, &to.lkey, NULL));
	must(ibal_cq_create(dev, NULL, &attr.recv_cq));
	must(ibal_qp_create(pd, &attr, &qp));
	must(ibal_qp_get_addr(qp, &addr));
	must(ibal_qp_link(qp, &addr));

	must(ibal_qp_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &to, .num_sge = 1 }));
	must(ibal_qp_post_send(qp, &send));
	while (completions < 2)
		must(ibal_progress(al, -1));
	must(ibal_close(al, -1));
	if (read(dmabuf, arrived, sizeof(arrived)) != sizeof(arrived))
		die("cannot read the memory");
	puts(arrived);
}
