/* The commands of <rdma/rdma_user_cm.h>, which librdmacm sends by write(). */
#include <endian.h>
#include <netinet/ip.h>
#include <stdlib.h>

#include "tools/sim/cm_id.h"

#define DEFAULT_PKEY 0xffff
#define PACKET_LIFE_TIME 16
#define SELECTOR_EXACTLY 2

union request {
	struct rdma_ucm_create_id create;
	struct rdma_ucm_destroy_id destroy;
	struct rdma_ucm_bind_ip bind;
	struct rdma_ucm_resolve_ip resolve;
	struct rdma_ucm_resolve_route route;
	struct rdma_ucm_query query;
	struct rdma_ucm_connect connect;
	struct rdma_ucm_listen listen;
	struct rdma_ucm_accept accept;
	struct rdma_ucm_reject reject;
	struct rdma_ucm_disconnect disconnect;
	struct rdma_ucm_init_qp_attr attr;
	struct rdma_ucm_get_event get;
	struct rdma_ucm_set_option option;
	struct rdma_ucm_notify notify;
	struct rdma_ucm_migrate_id migrate;
};

struct call {
	struct file *file;
	struct cm_id *id;
	size_t response_room;
	union request in;
};

static int respond(const struct call *call, uint64_t address, const void *response, size_t size)
{
	memcpy(user_pointer(address), response, min_size(size, call->response_room));
	return 0;
}

static int respond_number(const struct call *call, uint64_t address, uint32_t number)
{
	return respond(call, address, &number, sizeof(number));
}

static int create_id(const struct call *call)
{
	const struct rdma_ucm_create_id *request = &call->in.create;
	enum ibv_qp_type type = request->ps == RDMA_PS_TCP ? IBV_QPT_RC : IBV_QPT_UD;
	struct cm_id *id;
	int err;

	if (request->ps == RDMA_PS_IB)
		type = (enum ibv_qp_type)request->qp_type;
	else if (request->ps != RDMA_PS_TCP && request->ps != RDMA_PS_UDP &&
		 request->ps != RDMA_PS_IPOIB)
		return -EINVAL;
	err = id_new(request->ps, type, &id);
	if (err)
		return err;
	id->uid = request->uid;
	id_move(id, call->file);
	return respond_number(call, request->response, id->number);
}

static int destroy_id(const struct call *call)
{
	return respond_number(call, call->in.destroy.response, id_destroy(call->id));
}

static bool is_ip(const union cm_address *address)
{
	return address->any.sa_family == AF_INET || address->any.sa_family == AF_INET6;
}

static int bind_to(struct cm_id *id, const union cm_address *address)
{
	int err = 0;

	if (id->state != ID_IDLE || !is_ip(address))
		return -EINVAL;
	if (!ibal__address_is_wildcard(address))
		err = device_is_removed() ? -ENODEV : port_check_local(address);
	if (err)
		return err;
	id->port.address = *address;
	err = port_bind(&id->port);
	if (err)
		return err;
	id->has_device = !ibal__address_is_wildcard(address);
	id->state = ID_BOUND;
	return 0;
}

static int bind_address(const struct call *call)
{
	return bind_to(call->id, &(union cm_address){ .v6 = call->in.bind.addr });
}

static union cm_address with_port(union cm_address address, uint16_t port)
{
	ibal__address_set_port(&address, port);
	return address;
}

/* A wildcard destination means the loopback address. */
static union cm_address source_for(union cm_address to)
{
	if (!ibal__address_is_wildcard(&to))
		return to;
	if (to.any.sa_family == AF_INET)
		to.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	else
		to.v6.sin6_addr = in6addr_loopback;
	return to;
}

static int resolve_address(const struct call *call)
{
	union cm_address from = { .v6 = call->in.resolve.src_addr };
	const union cm_address to = { .v6 = call->in.resolve.dst_addr };
	const union cm_address source = source_for(to);
	struct cm_id *id = call->id;
	int err = 0;

	if (!is_ip(&to))
		return -EINVAL;
	if (!is_ip(&from))
		from = (union cm_address){ .v6.sin6_family = to.any.sa_family };
	if (id->state == ID_IDLE)
		err = bind_to(id, &from);
	if (err)
		return err;
	if (id->state != ID_BOUND || id->port.address.any.sa_family != to.any.sa_family)
		return -EINVAL;
	err = device_is_removed() ? -ENODEV : port_check_local(&source);
	if (err) {
		id_raise(id, CM_ADDR_ERROR, err == -EADDRNOTAVAIL ? -EHOSTUNREACH : err);
		return 0;
	}
	if (!id->has_device)
		id->port.address = with_port(source, cm_address_port(&id->port.address));
	id->peer = source;
	id->has_device = true;
	id->state = ID_ADDR_RESOLVED;
	id_raise(id, CM_ADDR_RESOLVED, 0);
	return 0;
}

static int resolve_route(const struct call *call)
{
	if (call->id->state != ID_ADDR_RESOLVED)
		return -EINVAL;
	call->id->state = ID_ROUTE_RESOLVED;
	call->id->has_route = true;
	id_raise(call->id, CM_ROUTE_RESOLVED, 0);
	return 0;
}

static int query_route(const struct call *call)
{
	const struct cm_id *id = call->id;
	const union ibv_gid own = device_gid(0);
	struct rdma_ucm_query_route_resp response = {
		.node_guid = id->has_device ? htobe64(SIM_GUID) : 0,
		.ib_route[0] = { .reversible = 1,
				 .mtu = IBV_MTU_4096,
				 .mtu_selector = SELECTOR_EXACTLY,
				 .pkey = DEFAULT_PKEY,
				 .hop_limit = IPDEFTTL,
				 .traffic_class = id->traffic_class,
				 .numb_path = 1,
				 .packet_life_time = PACKET_LIFE_TIME },
		.src_addr = id->port.address.v6,
		.dst_addr = id->peer.v6,
		.num_paths = id->has_route,
		.port_num = SIM_PORT,
	};

	memcpy(response.ib_route[0].sgid, own.raw, sizeof(own.raw));
	memcpy(response.ib_route[0].dgid, id->peer_gid.raw, sizeof(own.raw));
	/* Older kernels end here, and librdmacm then finds the device by its GUID. */
	return respond(call, call->in.query.response, &response,
		       offsetof(struct rdma_ucm_query_route_resp, port_num) + sizeof(uint32_t));
}

static int start_listening(const struct call *call)
{
	struct cm_id *id = call->id;
	int err = 0;

	if (id->state == ID_IDLE)
		err = bind_to(id, &(union cm_address){ .v6.sin6_family = AF_INET });
	if (err)
		return err;
	return id->state == ID_BOUND ? id_listen(id, call->in.listen.backlog) : -EINVAL;
}

static int send_request(const struct call *call)
{
	return id_connect(call->id, &call->in.connect.conn_param);
}

static int send_answer(const struct call *call)
{
	const struct rdma_ucm_accept *request = &call->in.accept;
	const int err =
		id_accept(call->id, request->conn_param.valid ? &request->conn_param : NULL);

	if (!err && request->conn_param.valid)
		call->id->uid = request->uid;
	return err;
}

static int send_rejection(const struct call *call)
{
	return id_reject(call->id, &call->in.reject);
}

static int disconnect(const struct call *call)
{
	return id_disconnect(call->id);
}

static int notify(const struct call *call)
{
	return call->in.notify.event == IBV_EVENT_COMM_EST ? id_notify(call->id) : -EINVAL;
}

static uint32_t fields_for(const struct cm_id *id, uint32_t state)
{
	const bool reliable = id->qp_type == IBV_QPT_RC;
	const bool knows_peer = id->state >= ID_REQ_RECEIVED && id->state <= ID_ESTABLISHED;

	if (id->qp_type == IBV_QPT_UD)
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	if (id->state < ID_REQ_SENT || (state == IBV_QPS_INIT && id->state <= ID_ESTABLISHED))
		return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	if (state == IBV_QPS_RTR && knows_peer)
		return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		       IBV_QP_RQ_PSN |
		       (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	if (state == IBV_QPS_RTS && knows_peer)
		return IBV_QP_STATE | IBV_QP_SQ_PSN |
		       (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					   IBV_QP_MAX_QP_RD_ATOMIC
				 : 0);
	return 0;
}

static int init_qp_attr(const struct call *call)
{
	const struct cm_id *id = call->id;
	struct ib_uverbs_qp_attr response = {
		.qp_attr_mask = fields_for(id, call->in.attr.qp_state),
		.qp_state = call->in.attr.qp_state,
		.path_mtu = IBV_MTU_4096,
		.qkey = CM_UDP_QKEY,
		.rq_psn = id->psn,
		.sq_psn = id->peer_psn,
		.dest_qp_num = id->peer_qp_num,
		.ah_attr = id_path_to(id, &id->peer_gid),
		.max_rd_atomic = id->initiator_depth,
		.max_dest_rd_atomic = id->responder_resources,
		.port_num = SIM_PORT,
		.timeout = id->ack_timeout,
		.retry_cnt = id->retry_count,
		.rnr_retry = id->rnr_retry_count,
	};

	if (!id->has_device || !response.qp_attr_mask)
		return -EINVAL;
	if (id->state >= ID_REQ_SENT)
		response.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	if (id->state >= ID_REQ_SENT && id->responder_resources)
		response.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	return respond(call, call->in.attr.response, &response, sizeof(response));
}

static int get_event(const struct call *call)
{
	struct rdma_ucm_event_resp event;
	const int size = file_take(call->file, &event, sizeof(event));

	if (size < 0)
		return size;
	if (event.event == CM_CONNECT_REQUEST)
		id_move(id_find(event.id), call->file);
	return respond(call, call->in.get.response, &event, sizeof(event));
}

static int set_option(const struct call *call)
{
	const struct rdma_ucm_set_option *request = &call->in.option;
	const bool is_flag = request->optname == RDMA_OPTION_ID_REUSEADDR ||
			     request->optname == RDMA_OPTION_ID_AFONLY;
	const void *value = user_pointer(request->optval);
	struct cm_id *id = call->id;

	if (request->level != RDMA_OPTION_ID || request->optname > RDMA_OPTION_ID_ACK_TIMEOUT)
		return -EOPNOTSUPP;
	if (request->optlen != (is_flag ? sizeof(int) : sizeof(uint8_t)) ||
	    (is_flag && id->state == ID_LISTENING))
		return -EINVAL;
	if (request->optname == RDMA_OPTION_ID_TOS)
		id->traffic_class = *(const uint8_t *)value;
	else if (request->optname == RDMA_OPTION_ID_ACK_TIMEOUT)
		id->ack_timeout = *(const uint8_t *)value;
	else if (request->optname == RDMA_OPTION_ID_REUSEADDR)
		id->port.reuse = *(const int *)value;
	else
		id->port.one_family = *(const int *)value;
	return 0;
}

static int migrate(const struct call *call)
{
	struct cm_id *id = call->id;
	const uint32_t reported = file_withdraw(id->file, &id->events, call->file);

	id_move(id, call->file);
	return respond_number(call, call->in.migrate.response, reported);
}

/* The commands for AF_IB are missing, so librdmacm uses those for IP. */
static const struct command {
	int (*run)(const struct call *call);
	int id_at; /* in the request, or -1 */
} commands[] = {
#define ID_OF(name) offsetof(struct rdma_ucm_##name, id)
	[RDMA_USER_CM_CMD_CREATE_ID] = { create_id, -1 },
	[RDMA_USER_CM_CMD_DESTROY_ID] = { destroy_id, ID_OF(destroy_id) },
	[RDMA_USER_CM_CMD_BIND_IP] = { bind_address, ID_OF(bind_ip) },
	[RDMA_USER_CM_CMD_RESOLVE_IP] = { resolve_address, ID_OF(resolve_ip) },
	[RDMA_USER_CM_CMD_RESOLVE_ROUTE] = { resolve_route, ID_OF(resolve_route) },
	[RDMA_USER_CM_CMD_QUERY_ROUTE] = { query_route, ID_OF(query) },
	[RDMA_USER_CM_CMD_CONNECT] = { send_request, ID_OF(connect) },
	[RDMA_USER_CM_CMD_LISTEN] = { start_listening, ID_OF(listen) },
	[RDMA_USER_CM_CMD_ACCEPT] = { send_answer, ID_OF(accept) },
	[RDMA_USER_CM_CMD_REJECT] = { send_rejection, ID_OF(reject) },
	[RDMA_USER_CM_CMD_DISCONNECT] = { disconnect, ID_OF(disconnect) },
	[RDMA_USER_CM_CMD_INIT_QP_ATTR] = { init_qp_attr, ID_OF(init_qp_attr) },
	[RDMA_USER_CM_CMD_GET_EVENT] = { get_event, -1 },
	[RDMA_USER_CM_CMD_SET_OPTION] = { set_option, ID_OF(set_option) },
	[RDMA_USER_CM_CMD_NOTIFY] = { notify, ID_OF(notify) },
	[RDMA_USER_CM_CMD_MIGRATE_ID] = { migrate, ID_OF(migrate_id) },
};

static int run(const struct command *command, struct call *call)
{
	uint32_t number;

	if (command->id_at < 0)
		return command->run(call);
	memcpy(&number, (const char *)&call->in + command->id_at, sizeof(number));
	call->id = id_find(number);
	if (!call->id || !call->id->file)
		return -ENOENT;
	if (call->id->state == ID_REMOVED && command->run != destroy_id && command->run != migrate)
		return -ENXIO;
	return command->run(call);
}

int cm_command(struct file *file, const void *bytes, size_t size)
{
	const struct rdma_ucm_cmd_hdr *header = bytes;
	struct call call;
	int err;

	if (size < sizeof(*header))
		return -EINVAL;
	if (header->cmd >= ARRAY_SIZE(commands) || !commands[header->cmd].run)
		return -EOPNOTSUPP;
	memset(&call, 0, sizeof(call));
	call.file = file;
	call.response_room = header->out;
	memcpy(&call.in, header + 1, min_size(size - sizeof(*header), sizeof(call.in)));
	cm_lock();
	err = run(&commands[header->cmd], &call);
	cm_unlock();
	return err;
}

void cm_close(struct file *file)
{
	cm_lock();
	while (!list_empty(&file->contents))
		id_destroy(container_of(file->contents.next, struct cm_id, on_owner));
	cm_unlock();
}
