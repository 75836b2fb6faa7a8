/*
 * Bounces datagrams off a copy of itself, or off the stock ibv_ud_pingpong -n 100.
 *
 *	ud-pingpong server|client ADDRESS PORT
 *
 * The two sides swap their QP numbers and GIDs over TCP, in the stock program's format.
 */
#include <ibal/ibal.h>
#include <unistd.h>

#include "examples/must.h"

#define QKEY 0x11111111
#define ROUNDS 100
#define GRH_SIZE 40

struct card {
	char text[sizeof("0000:000000:000000:00000000000000000000000000000000")];
};

static struct {
	char sent[1024], received[GRH_SIZE + 1024];
} buffers;
static struct ibv_sge send_sge = { .length = sizeof(buffers.sent) };
static struct ibv_sge recv_sge = { .length = sizeof(buffers.received) };
static struct ibv_send_wr ping = { .sg_list = &send_sge, .num_sge = 1, .opcode = IBV_WR_SEND };
static struct ibv_recv_wr room = { .sg_list = &recv_sge, .num_sge = 1 };
static int posted, sent, received;

static void send_next(ibal_qp_t qp)
{
	if (posted++ < ROUNDS)
		must(ibal_qp_post_send(qp, &ping));
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)context;
	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS)
			die(ibv_wc_status_str(wc[i].status));
		if (wc[i].opcode == IBV_WC_SEND) {
			sent++;
			continue;
		}
		received++;
		must(ibal_qp_post_recv(qp, &room));
		send_next(qp);
	}
}

static int meet(bool is_client, const char *host, const char *port)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_port = htons((uint16_t)strtoul(port, NULL, 10)) };
	struct sockaddr *any = (struct sockaddr *)&address;
	socklen_t size = sizeof(address);
	const int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (fd < 0 || inet_pton(AF_INET, host, &address.sin_addr) != 1)
		die("the address must be IPv4");
	if (is_client)
		return connect(fd, any, size) ? -1 : fd;
	if (bind(fd, any, size) || listen(fd, 1) || getsockname(fd, any, &size))
		return -1;
	printf("listening on port %u\n", ntohs(address.sin_port));
	fflush(stdout);
	return accept(fd, NULL, NULL);
}

/* Tells the peer where we are, and replaces that with where it is. */
static void swap(int fd, bool is_client, struct ibal_ah_info *where)
{
	uint8_t *gid = where->path.grh.dgid.raw;
	struct card own, peer;
	char done[sizeof("done")] = "done";
	int at = sprintf(own.text, "%04x:%06x:000000:", where->path.dlid, where->remote_qpn);

	for (int i = 0; i < 16; i++)
		at += sprintf(own.text + at, "%02x", gid[i]);
	if (fd < 0 || write(fd, &own, sizeof(own)) != sizeof(own) ||
	    recv(fd, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer) ||
	    (is_client ? write(fd, done, sizeof(done)) : read(fd, done, sizeof(done))) <= 0)
		die("cannot swap addresses with the peer");
	peer.text[sizeof(peer.text) - 1] = '\0';
	where->path.dlid = (uint16_t)strtoul(peer.text, NULL, 16);
	where->remote_qpn = (uint32_t)strtoul(peer.text + sizeof("0000"), NULL, 16);
	for (int i = 15; i >= 0; i--) {
		at -= 2;
		gid[i] = (uint8_t)strtoul(peer.text + at, NULL, 16);
		peer.text[at] = '\0';
	}
}

int main(int argc, char **argv)
{
	const bool is_client = argc == 4 && !strcmp(argv[1], "client");
	const struct ibal_mr_attr memory = { .addr = &buffers,
					     .length = sizeof(buffers),
					     .access = IBV_ACCESS_LOCAL_WRITE };
	struct ibal_qp_attr attr = { .type = IBV_QPT_UD,
				     .qkey = QKEY,
				     .on_completion = on_completion };
	struct ibal_ah_info where;
	struct ibal_qp_addr addr;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_mr_t mr;
	ibal_qp_t qp;
	ibal_ah_t ah;
	ibal_t al;

	if (argc != 4 || (!is_client && strcmp(argv[1], "server") != 0))
		die("usage: ud-pingpong server|client ADDRESS PORT");
	must(ibal_open(NULL, &al));
	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_mr_create(pd, &memory, &mr));
	must(ibal_mr_keys(mr, &send_sge.lkey, NULL));
	recv_sge.lkey = send_sge.lkey;
	send_sge.addr = (uintptr_t)buffers.sent;
	recv_sge.addr = (uintptr_t)buffers.received;
	must(ibal_cq_create(dev, NULL, &attr.recv_cq));
	must(ibal_qp_create(pd, &attr, &qp));
	must(ibal_qp_post_recv(qp, &room));

	/* Two users of libibal would swap addr itself. The path to ourselves spells it out. */
	must(ibal_qp_get_addr(qp, &addr));
	must(ibal_ah_create_from_addr(qp, &addr, NULL, &ah));
	must(ibal_ah_get_info(ah, &where));
	swap(meet(is_client, argv[2], argv[3]), is_client, &where);
	must(ibal_ah_create(pd, &(struct ibal_ah_attr){ .path = where.path }, &ah));
	ping.wr.ud.ah = ibal_ah_native(ah);
	ping.wr.ud.remote_qpn = where.remote_qpn;
	ping.wr.ud.remote_qkey = QKEY;

	if (is_client)
		send_next(qp);
	while (sent < ROUNDS || received < ROUNDS)
		must(ibal_progress(al, -1));
	printf("%d datagrams each way\n", received);
	must(ibal_close(al, -1));
}
