#include "tests/bench/raw.h"

#include <netinet/in.h>
#include <stdlib.h>

enum {
	PORT = 1
};

struct raw_station *raw_station_open(const char *device)
{
	struct raw_station *station = bench_alloc(sizeof(*station));
	struct ibv_device **list = ibv_get_device_list(NULL), **found = list;

	bench_need(list, "list the devices");
	while (*found && strcmp(ibv_get_device_name(*found), device) != 0)
		found++;
	if (!*found)
		bench_die("there is no device called \"%s\"", device);
	station->context = ibv_open_device(*found);
	bench_need(station->context, "open the device");
	ibv_free_device_list(list);
	station->pd = ibv_alloc_pd(station->context);
	bench_need(station->pd, "allocate a PD");
	station->mr = ibv_reg_mr(station->pd, station->memory, sizeof(station->memory),
				 IBV_ACCESS_LOCAL_WRITE);
	bench_need(station->mr, "register memory");
	return station;
}

void raw_station_close(struct raw_station *station)
{
	raw_check(ibv_dereg_mr(station->mr), "deregister memory");
	raw_check(ibv_dealloc_pd(station->pd), "free a PD");
	bench_need(ibv_close_device(station->context) == 0, "close the device");
	free(station);
}

struct raw_lane *raw_lane_open(struct raw_station *station, unsigned length)
{
	struct raw_lane *lane = bench_alloc(sizeof(*lane));
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = PORT };
	struct ibv_qp_init_attr attr = {
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, INLINE_ROOM },
		.qp_type = IBV_QPT_RC,
	};

	load_init(&lane->load, station->memory, station->mr->lkey, length);
	lane->cq = ibv_create_cq(station->context, CQ_SIZE, NULL, NULL, 0);
	bench_need(lane->cq, "create a CQ");
	attr.send_cq = attr.recv_cq = lane->cq;
	lane->qp = ibv_create_qp(station->pd, &attr);
	bench_need(lane->qp, "create a QP");
	raw_check(
		ibv_modify_qp(lane->qp, &init,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
		"move a QP to INIT");
	return lane;
}

void raw_lane_close(struct raw_lane *lane)
{
	raw_check(ibv_destroy_qp(lane->qp), "destroy a QP");
	raw_check(ibv_destroy_cq(lane->cq), "destroy a CQ");
	free(lane);
}

/* As the library does, this prefers RoCE v2 over IPv4. */
static struct ibv_ah_attr path_to_self(struct ibv_context *context,
				       const struct ibv_port_attr *port)
{
	struct ibv_ah_attr path = { .dlid = port->lid, .port_num = PORT };
	struct ibv_gid_entry entry;

	for (int i = 0; i < port->gid_tbl_len && i <= UINT8_MAX && !path.is_global; i++) {
		if (ibv_query_gid_ex(context, PORT, (uint32_t)i, &entry, 0) != 0 ||
		    entry.gid_type != IBV_GID_TYPE_ROCE_V2 || !IN6_IS_ADDR_V4MAPPED(&entry.gid))
			continue;
		path.is_global = 1;
		path.grh = (struct ibv_global_route){
			.dgid = entry.gid,
			.sgid_index = (uint8_t)i,
			.hop_limit = 64,
		};
	}
	return path;
}

void raw_link(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_port_attr port;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.dest_qp_num = peer->qp_num,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	raw_check(ibv_query_port(qp->context, PORT, &port), "query the port");
	attr.path_mtu = port.active_mtu;
	attr.ah_attr = path_to_self(qp->context, &port);
	raw_check(ibv_modify_qp(qp, &attr,
				IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
					IBV_QP_MIN_RNR_TIMER),
		  "move a QP to RTR");
	attr.qp_state = IBV_QPS_RTS;
	raw_check(ibv_modify_qp(qp, &attr,
				IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
		  "move a QP to RTS");
}
