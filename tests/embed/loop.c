/* An event loop that sleeps on one CQ, and a trace of one of its two QPs. */
#include "exchange.h"

#include <poll.h>
#include <stdio.h>

static int returned;

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)context;
	for (int i = 0; i < count; i++)
		returned += wc[i].status == IBV_WC_SUCCESS;
}

static void on_log(enum ibal_log_level level, const char *line, void *context)
{
	(void)level;
	(void)context;
	printf("log: %s\n", line);
}

/* The QP is linked to itself, and writes no bytes. */
static void start_write(ibal_pd_t pd, ibal_cq_t cq, const char *name, bool traced)
{
	const struct ibal_qp_attr attr = { .obj.name = name,
					   .send_cq = cq,
					   .on_completion = on_completion };
	struct ibal_qp_addr addr;
	ibal_qp_t qp;

	must(ibal_qp_create(pd, &attr, &qp));
	must(ibal_qp_get_addr(qp, &addr));
	must(ibal_qp_link(qp, &addr));
	must(ibal_qp_trace(qp, traced));
	must(ibal_qp_post_send(qp, &(struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE }));
}

int main(void)
{
	struct pollfd ready = { .events = POLLIN };
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_t al;

	must(ibal_open(&(struct ibal_attr){ .threads = 1, .on_log = on_log }, &al));
	must(ibal_dev_open(al, "soft", NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_cq_create(dev, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL }, &cq));
	ready.fd = ibal_cq_fd(cq);
	must(ready.fd);

	start_write(pd, cq, "watched", true);
	start_write(pd, cq, "other", false);
	while (returned < 2 && poll(&ready, 1, -1) > 0)
		must(ibal_cq_process(cq, 64));
	printf("%d writes are back\n", returned);
	must(ibal_close(al, -1));
	return 0;
}
