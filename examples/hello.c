/* Sends a message from one QP to another, and tears down. Try it with IBAL_DEVICE=soft. */
#include <ibal/ibal.h>
#include <stdlib.h>

static struct {
	char sent[32], received[2][32];
} buffers = { .sent = "hello, fabric" };
static int completions;

static void must(int result)
{
	if (result < 0) {
		fprintf(stderr, "%s\n", ibal_last_error());
		exit(EXIT_FAILURE);
	}
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS)
			must(ibal_set_error(-1, "%s", ibv_wc_status_str(wc[i].status)));
		if (wc[i].opcode & IBV_WC_RECV)
			printf("%s got \"%s\"\n", (char *)context, buffers.received[wc[i].wr_id]);
		completions++;
	}
}

/* Whatever a QP still has when it is destroyed comes back here. */
static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	for (int i = 0; i < count; i++)
		printf("%s gave back request %d\n", (char *)context, (int)wc[i].wr_id);
}

int main(void)
{
	struct ibal_mr_attr memory = { .addr = &buffers,
				       .length = sizeof(buffers),
				       .access = IBV_ACCESS_LOCAL_WRITE };
	struct ibal_qp_attr attr = { .on_completion = on_completion, .on_reclaim = on_reclaim };
	struct ibv_sge sge = { .length = sizeof(buffers.sent) };
	struct ibv_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct ibv_recv_wr recv = { .sg_list = &sge, .num_sge = 1 };
	struct ibal_qp_addr addr[2];
	ibal_qp_t qp[2];
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_t al;

	must(ibal_open(NULL, &al));
	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_mr_create(pd, &memory, &mr));
	must(ibal_mr_keys(mr, &sge.lkey, NULL));
	must(ibal_cq_create(dev, NULL, &attr.recv_cq));
	for (int i = 0; i < 2; i++) {
		attr.obj.context = i ? "the receiver" : "the sender";
		must(ibal_qp_create(pd, &attr, &qp[i]));
		must(ibal_qp_get_addr(qp[i], &addr[i]));
	}
	must(ibal_qp_link(qp[0], &addr[1]));
	must(ibal_qp_link(qp[1], &addr[0]));

	for (; recv.wr_id < 2; recv.wr_id++) {
		sge.addr = (uintptr_t)buffers.received[recv.wr_id];
		must(ibal_qp_post_recv(qp[1], &recv));
	}
	sge.addr = (uintptr_t)buffers.sent;
	must(ibal_qp_post_send(qp[0], &send));
	while (completions < 2)
		must(ibal_progress(al, -1));
	must(ibal_close(al, -1)); /* destroys every object, each after its dependents */
}
