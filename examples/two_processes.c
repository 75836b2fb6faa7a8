/*
 * Two processes swap QP addresses over a socket pair, and link. The child then writes into the
 * parent's memory, with immediate data to say so. Try it with IBAL_DEVICE=soft.
 */
#include <ibal/ibal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "must.h"

/* What each end tells the other. */
struct card {
	struct ibal_qp_addr qp;
	uint64_t addr;
	uint32_t rkey;
};

static char text[32];
static bool done;

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)count;
	(void)context;
	if (wc->status != IBV_WC_SUCCESS)
		die(ibv_wc_status_str(wc->status));
	done = true;
}

static void swap(int fd, const void *own, void *peer, size_t size)
{
	if (send(fd, own, size, MSG_NOSIGNAL) != (ssize_t)size ||
	    recv(fd, peer, size, MSG_WAITALL) != (ssize_t)size)
		die("the other process has gone");
}

static void run(int fd, bool writes)
{
	struct ibal_mr_attr memory = { .addr = text,
				       .length = sizeof(text),
				       .access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };
	struct ibal_qp_attr attr = { .on_completion = on_completion };
	struct ibv_sge sge = { .addr = (uintptr_t)text, .length = sizeof(text) };
	struct ibv_send_wr wr = { .sg_list = &sge,
				  .num_sge = 1,
				  .opcode = IBV_WR_RDMA_WRITE_WITH_IMM };
	static struct card own, peer;
	char ready = 1;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_qp_t qp;
	ibal_t al;

	must(ibal_open(NULL, &al));
	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_mr_create(pd, &memory, &mr));
	must(ibal_mr_keys(mr, &sge.lkey, &own.rkey));
	must(ibal_cq_create(dev, NULL, &attr.recv_cq));
	must(ibal_qp_create(pd, &attr, &qp));

	own.addr = sge.addr;
	must(ibal_qp_get_addr(qp, &own.qp));
	swap(fd, &own, &peer, sizeof(own));
	must(ibal_qp_link(qp, &peer.qp));
	swap(fd, &ready, &ready, 1); /* both ends link before either sends */

	if (writes) {
		snprintf(text, sizeof(text), "hello from the child");
		wr.wr.rdma.remote_addr = peer.addr;
		wr.wr.rdma.rkey = peer.rkey;
		must(ibal_qp_post_send(qp, &wr));
	} else {
		must(ibal_qp_post_recv(qp, &(struct ibv_recv_wr){ 0 }));
	}
	while (!done)
		must(ibal_progress(al, -1));
	swap(fd, &ready, &ready, 1); /* neither leaves while the other may need to hear from it */
	must(ibal_close(al, -1));
}

int main(void)
{
	int fds[2], status;
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, fds))
		die("cannot make a socket pair");
	child = fork();
	if (child < 0)
		die("cannot fork");
	close(fds[child != 0]);
	run(fds[child == 0], child == 0);
	if (child == 0)
		return EXIT_SUCCESS;
	printf("the parent got \"%s\"\n", text);
	return waitpid(child, &status, 0) == child && status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
