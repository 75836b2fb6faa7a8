#include "tests/bench/station.h"

#include <stdlib.h>

struct station *station_open(const char *device, const struct ibal_attr *attr)
{
	struct station *station = bench_alloc(sizeof(*station));

	bench_check(ibal_open(attr, &station->al));
	bench_check(ibal_dev_open(station->al, device, NULL, &station->dev));
	bench_check(ibal_pd_create(station->dev, NULL, &station->pd));
	bench_check(ibal_mr_keys(station_mr(station, station->pd), &station->lkey, NULL));
	return station;
}

void station_close(struct station *station)
{
	bench_check(ibal_close(station->al, -1));
	free(station);
}

ibal_mr_t station_mr(struct station *station, ibal_pd_t pd)
{
	const struct ibal_mr_attr attr = {
		.addr = station->memory,
		.length = sizeof(station->memory),
		.access = IBV_ACCESS_LOCAL_WRITE,
	};
	ibal_mr_t mr;

	bench_check(ibal_mr_create(pd, &attr, &mr));
	return mr;
}

ibal_cq_t station_cq(const struct station *station, enum ibal_cq_mode mode)
{
	const struct ibal_cq_attr attr = { .mode = mode, .size = CQ_SIZE };
	ibal_cq_t cq;

	bench_check(ibal_cq_create(station->dev, &attr, &cq));
	return cq;
}

void station_link(ibal_qp_t qp, ibal_qp_t peer)
{
	struct ibal_qp_addr addr;

	bench_check(ibal_qp_get_addr(peer, &addr));
	bench_check(ibal_qp_link(qp, &addr));
}

void load_init(struct load *load, void *memory, uint32_t lkey, unsigned length)
{
	*load = (struct load){ .length = length, .sge = { (uintptr_t)memory, MESSAGE_SIZE, lkey } };
	for (unsigned i = 0; i < length; i++) {
		load->sends[i] = (struct ibv_send_wr){
			.wr_id = i,
			.next = i + 1 < length ? &load->sends[i + 1] : NULL,
			.sg_list = &load->sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
		};
		load->recvs[i] = (struct ibv_recv_wr){
			.wr_id = i,
			.next = i + 1 < length ? &load->recvs[i + 1] : NULL,
			.sg_list = &load->sge,
			.num_sge = 1,
		};
	}
}

void load_completed(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct load *load = context;

	(void)qp;
	for (int i = 0; i < count; i++)
		if (wc[i].status != IBV_WC_SUCCESS || wc[i].wr_id >= load->length)
			bench_die("request %ju came back with \"%s\"", (uintmax_t)wc[i].wr_id,
				  ibv_wc_status_str(wc[i].status));
	load->completed += (size_t)count;
}

struct lane *lane_open(struct station *station, struct ibal_qp_attr attr, unsigned length)
{
	struct lane *lane = bench_alloc(sizeof(*lane));

	load_init(&lane->load, station->memory, station->lkey, length);
	lane->cq = attr.send_cq;
	attr.obj.context = lane;
	attr.obj.on_destroyed = free;
	attr.cap = (struct ibv_qp_cap){ QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, INLINE_ROOM };
	if (!attr.on_completion)
		attr.on_completion = load_completed;
	bench_check(ibal_qp_create(station->pd, &attr, &lane->qp));
	return lane;
}

struct lane *lane_open_alone(struct station *station, unsigned length)
{
	const struct ibal_qp_attr attr = { .send_cq = station_cq(station, IBAL_CQ_MANUAL) };
	struct lane *lane = lane_open(station, attr, length);

	station_link(lane->qp, lane->qp);
	return lane;
}

static void send_again(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct load *load = context;

	load_completed(qp, wc, count, load);
	if (load->completed % load->length == 0)
		bench_check(ibal_qp_post_send(qp, load->sends));
}

struct lane *lane_open_endless(struct station *station)
{
	const struct ibal_qp_attr attr = {
		.send_cq = station_cq(station, IBAL_CQ_DISPATCH),
		.on_completion = send_again,
	};
	struct lane *lane = lane_open(station, attr, CHAIN_MAX);

	station_link(lane->qp, lane->qp);
	bench_check(ibal_qp_post_send(lane->qp, lane->load.sends));
	return lane;
}

/* One call is enough, unless another QP on the CQ is being torn down. */
static inline void finish_chain(struct lane *lane)
{
	size_t goal = lane->load.completed + lane->load.length;

	do
		bench_check(ibal_cq_process(lane->cq, CHAIN_MAX));
	while (lane->load.completed < goal);
}

void lane_send(void *arg, size_t count)
{
	struct lane *lane = arg;

	while (count--) {
		bench_check(ibal_qp_post_send(lane->qp, lane->load.sends));
		finish_chain(lane);
	}
}

static void never_completes(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	(void)context;
	bench_die("an idle QP has %d completions: %s", count, ibv_wc_status_str(wc->status));
}

ibal_qp_t station_idle_qp(struct station *station, ibal_pd_t pd, uint32_t lkey,
			  struct ibal_qp_attr attr)
{
	struct ibv_sge sge = { (uintptr_t)station->memory, MESSAGE_SIZE, lkey };
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	ibal_qp_t qp;

	attr.cap = (struct ibv_qp_cap){ 4, 4, 1, 1, 0 };
	attr.on_completion = never_completes;
	bench_check(ibal_qp_create(pd, &attr, &qp));
	bench_check(ibal_qp_post_recv(qp, &wr));
	station_link(qp, qp);
	return qp;
}
