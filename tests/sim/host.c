#include "tests/sim/host.h"

#include <arpa/inet.h>
#include <stdlib.h>

#define TIMEOUT_MS 5000

struct ibv_context *open_device(void)
{
	int count;
	struct ibv_device **list = ibv_get_device_list(&count);
	struct ibv_context *context;

	require_msg(getenv("IBAL_SIM_RUN"), "these tests run only under ibal-sim");
	require_eq(count, 1);
	context = ibv_open_device(list[0]);
	ibv_free_device_list(list);
	require(context);
	return context;
}

void host_open(struct host *host)
{
	struct ibv_qp_init_attr attr = { .cap = { DEPTH, DEPTH, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC,
					 .sq_sig_all = 1 };

	*host = (struct host){ .context = open_device() };
	require((host->pd = ibv_alloc_pd(host->context)));
	require((host->channel = ibv_create_comp_channel(host->context)));
	require((host->cq = ibv_create_cq(host->context, 4 * DEPTH, NULL, host->channel, 0)));
	require((host->mr = ibv_reg_mr(host->pd, host->bytes, sizeof(host->bytes),
				       RIGHTS | IBV_ACCESS_MW_BIND)));
	attr.send_cq = attr.recv_cq = host->cq;
	require((host->qp = ibv_create_qp(host->pd, &attr)));
}

void host_close(const struct host *host)
{
	require(!host->qp || !ibv_destroy_qp(host->qp));
	require_eq(ibv_dereg_mr(host->mr), 0);
	require_eq(ibv_destroy_cq(host->cq), 0);
	require_eq(ibv_destroy_comp_channel(host->channel), 0);
	require_eq(ibv_dealloc_pd(host->pd), 0);
	require_eq(ibv_close_device(host->context), 0);
}

struct address address_of(const struct host *host)
{
	struct address address = { .qp_num = host->qp->qp_num,
				   .rkey = host->mr->rkey,
				   .bytes = (uintptr_t)host->bytes };

	require_eq(ibv_query_gid(host->context, 1, 1, &address.gid), 0);
	return address;
}

void link_to(const struct host *host, const struct address *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = RIGHTS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.ah_attr = { .grh = { .dgid = peer->gid, .sgid_index = 1 },
			     .is_global = 1,
			     .port_num = 1 },
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.rnr_retry = 7,
	};

	require_eq(
		ibv_modify_qp(host->qp, &attr,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
		0);
	attr.qp_state = IBV_QPS_RTR;
	require_eq(ibv_modify_qp(host->qp, &attr,
				 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
					 IBV_QP_MIN_RNR_TIMER),
		   0);
	attr.qp_state = IBV_QPS_RTS;
	require_eq(ibv_modify_qp(host->qp, &attr,
				 IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
		   0);
}

void open_linked(struct host *a, struct host *b)
{
	struct address of_a, of_b;

	host_open(a);
	host_open(b);
	of_a = address_of(a);
	of_b = address_of(b);
	link_to(a, &of_b);
	link_to(b, &of_a);
}

int move_to(const struct host *host, enum ibv_qp_state state)
{
	return ibv_modify_qp(host->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

int post(const struct host *host, enum ibv_wr_opcode opcode, const struct address *peer)
{
	struct ibv_sge sge = { (uintptr_t)host->bytes, 8, host->mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .opcode = opcode };

	if (peer) {
		wr.wr.rdma.remote_addr = peer->bytes;
		wr.wr.rdma.rkey = peer->rkey;
	}
	return ibv_post_send(host->qp, &wr, &bad);
}

int post_receive(const struct host *host)
{
	struct ibv_sge sge = { (uintptr_t)host->bytes, 8, host->mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	return ibv_post_recv(host->qp, &wr, &bad);
}

struct ibv_wc next_completion(const struct host *host)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(host->cq, 1, &wc)))
		;
	require_eq(count, 1);
	return wc;
}

enum ibv_event_type next_async_event(const struct host *host)
{
	struct ibv_async_event event;

	require_eq(ibv_get_async_event(host->context, &event), 0);
	ibv_ack_async_event(&event);
	return event.event_type;
}

struct rdma_cm_id *new_id(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	require_msg(getenv("IBAL_SIM_RUN"), "these tests run only under ibal-sim");
	require(channel);
	require_eq(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), 0);
	return id;
}

void free_id(struct rdma_cm_id *id)
{
	struct rdma_event_channel *channel = id->channel;

	require_eq(rdma_destroy_id(id), 0);
	rdma_destroy_event_channel(channel);
}

int bind_id(struct rdma_cm_id *id, const char *ipv4, uint16_t port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = port };

	require_eq(inet_pton(AF_INET, ipv4, &address.sin_addr), 1);
	return rdma_bind_addr(id, (struct sockaddr *)&address) ? errno : 0;
}

struct rdma_cm_id *new_listener(void)
{
	struct rdma_cm_id *id = new_id();

	require_eq(bind_id(id, "0.0.0.0", 0), 0);
	require_eq(rdma_listen(id, 0), 0);
	return id;
}

struct rdma_cm_event *next_cm_event(const struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	require_eq(rdma_get_cm_event(id->channel, &event), 0);
	require_streq(rdma_event_str(event->event), rdma_event_str(type));
	return event;
}

void skip_cm_event(const struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	rdma_ack_cm_event(next_cm_event(id, type));
}

struct rdma_cm_id *request_connection(uint16_t port, uint32_t qp_num, const char *text)
{
	struct sockaddr_in to = { .sin_family = AF_INET,
				  .sin_port = port,
				  .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_conn_param param = { .private_data = text,
					 .private_data_len = (uint8_t)strlen(text),
					 .initiator_depth = 3,
					 .qp_num = qp_num };
	struct rdma_cm_id *id = new_id();

	require_eq(rdma_resolve_addr(id, NULL, (struct sockaddr *)&to, TIMEOUT_MS), 0);
	skip_cm_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	require_eq(rdma_resolve_route(id, TIMEOUT_MS), 0);
	skip_cm_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
	require_eq(rdma_connect(id, &param), 0);
	return id;
}

struct connection new_connection(uint32_t active_qp_num, uint32_t passive_qp_num)
{
	struct connection made = { .listener = new_listener() };
	struct rdma_cm_event *event;

	made.active = request_connection(rdma_get_src_port(made.listener), active_qp_num, "");
	event = next_cm_event(made.listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	made.passive = event->id;
	rdma_ack_cm_event(event);
	require_eq(rdma_accept(made.passive, &(struct rdma_conn_param){ .qp_num = passive_qp_num }),
		   0);
	skip_cm_event(made.active, RDMA_CM_EVENT_CONNECT_RESPONSE);
	require_eq(rdma_establish(made.active), 0);
	skip_cm_event(made.passive, RDMA_CM_EVENT_ESTABLISHED);
	return made;
}

void free_connection(const struct connection *connection)
{
	require_eq(rdma_destroy_id(connection->passive), 0);
	free_id(connection->active);
	free_id(connection->listener);
}
