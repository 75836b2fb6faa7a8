/*
 * The commands of <rdma/ib_user_verbs.h>, which libibverbs sends by write(). It tries ioctl()
 * first, which here serves only the GID table.
 */
#include <endian.h>
#include <net/if.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <unistd.h>

#include "tools/sim/object.h"

#define RXE_VENDOR_ID 0xffffff
#define LOG2_CQE_SIZE 6
#define GID_TABLE_SIZE 8
#define STRUCT_MAX 512

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The driver maps a ring for each CQ. This one serves for all, and is always empty. */
static const struct rxe_queue_buf empty_ring = { .log2_elem_size = LOG2_CQE_SIZE };

static const struct provider *provider(void)
{
	return sim_adapter->provider;
}

static int get_context(const struct call *call)
{
	struct ib_uverbs_get_context_resp *response = call->response;
	struct file *async;
	const int err = call->context->async ? -EINVAL : file_open(FILE_ASYNC_EVENTS, &async);

	if (err)
		return err;
	call->context->async = file_hold(async);
	response->async_fd = (uint32_t)async->fd;
	response->num_comp_vectors = (uint32_t)sim_adapter->context->num_comp_vectors;
	return 0;
}

static uint32_t within_handles(int limit)
{
	return min_u32((uint32_t)limit, SIM_MAX_OBJECTS - 1);
}

static int query_device(const struct call *call)
{
	struct ib_uverbs_query_device_resp *response = call->response;
	struct ibv_device_attr attr;
	const int err = provider()->query_device(sim_adapter, &attr);

	if (err)
		return err;
	*response = (struct ib_uverbs_query_device_resp){
		.node_guid = htobe64(SIM_GUID),
		.sys_image_guid = htobe64(SIM_GUID),
		.max_mr_size = attr.max_mr_size,
		.page_size_cap = attr.page_size_cap,
		.vendor_id = RXE_VENDOR_ID,
		.max_qp = within_handles(attr.max_qp),
		.max_qp_wr = attr.max_qp_wr,
		.device_cap_flags =
			attr.device_cap_flags | (attr.max_mw ? IBV_DEVICE_MEM_WINDOW : 0),
		.max_sge = attr.max_sge,
		.max_sge_rd = attr.max_sge_rd,
		.max_cq = within_handles(attr.max_cq),
		.max_cqe = attr.max_cqe,
		.max_mr = within_handles(attr.max_mr),
		.max_pd = within_handles(attr.max_pd),
		.max_qp_rd_atom = attr.max_qp_rd_atom,
		.max_res_rd_atom = attr.max_res_rd_atom,
		.max_qp_init_rd_atom = attr.max_qp_init_rd_atom,
		.atomic_cap = attr.atomic_cap,
		.max_mw = within_handles(attr.max_mw),
		.max_mcast_grp = attr.max_mcast_grp,
		.max_mcast_qp_attach = attr.max_mcast_qp_attach,
		.max_total_mcast_qp_attach = attr.max_total_mcast_qp_attach,
		.max_ah = within_handles(attr.max_ah),
		.max_srq = within_handles(attr.max_srq),
		.max_srq_wr = attr.max_srq_wr,
		.max_srq_sge = attr.max_srq_sge,
		.max_pkeys = attr.max_pkeys,
		.phys_port_cnt = attr.phys_port_cnt,
	};
	return 0;
}

static int query_device_extended(const struct call *call)
{
	struct ib_uverbs_ex_query_device_resp *response = call->response;
	const int err = query_device(call);

	response->response_length = sizeof(*response);
	response->device_cap_flags_ex = response->base.device_cap_flags;
	return err;
}

static int query_port(const struct call *call)
{
	const struct ib_uverbs_query_port *request = call->request;
	struct ib_uverbs_query_port_resp *response = call->response;
	struct ibv_port_attr attr;
	const int err = provider()->query_port(sim_adapter, request->port_num, &attr);

	if (err)
		return err;
	*response = (struct ib_uverbs_query_port_resp){
		.port_cap_flags = IBV_PORT_CM_SUP,
		.max_msg_sz = attr.max_msg_sz,
		.gid_tbl_len = GID_TABLE_SIZE,
		.pkey_tbl_len = attr.pkey_tbl_len,
		.state = attr.state,
		.max_mtu = attr.max_mtu,
		.active_mtu = attr.active_mtu,
		.max_vl_num = attr.max_vl_num,
		.active_width = attr.active_width,
		.active_speed = attr.active_speed,
		.phys_state = attr.phys_state,
		.link_layer = attr.link_layer,
		.flags = attr.flags,
	};
	return 0;
}

static int alloc_pd(const struct call *call)
{
	struct object *pd = object_new(call->context, OBJECT_PD, sizeof(*pd));
	struct ib_uverbs_alloc_pd_resp *response = call->response;
	struct ibv_pd *native;
	const int err =
		pd ? object_finish(pd, provider()->alloc_pd(sim_adapter, &native)) : -ENOMEM;

	if (err)
		return err;
	pd->native = native;
	response->pd_handle = pd->handle;
	return 0;
}

/* Allocates an object in a PD, and returns the native PD too. */
static int new_in_pd(const struct call *call, uint32_t pd_handle, enum object_kind kind,
		     struct object **object, struct ibv_pd **native_pd)
{
	struct object *pd = object_find(call->context, OBJECT_PD, pd_handle);

	if (!pd)
		return -EINVAL;
	*object = object_new(call->context, kind,
			     kind == OBJECT_SRQ ? sizeof(struct srq) : sizeof(struct object));
	if (!*object)
		return -ENOMEM;
	object_depend(*object, pd);
	*native_pd = pd->native;
	return 0;
}

static int reg_mr(const struct call *call)
{
	const struct ib_uverbs_reg_mr *request = call->request;
	struct ib_uverbs_reg_mr_resp *response = call->response;
	struct ibv_mr *native;
	struct object *mr;
	struct ibv_pd *pd;
	int err;

	if (request->access_flags & IBV_ACCESS_ON_DEMAND)
		return -EOPNOTSUPP;
	if (!request->length || (request->start - request->hca_va) % (uint64_t)getpagesize())
		return -EINVAL;
	err = new_in_pd(call, request->pd_handle, OBJECT_MR, &mr, &pd);
	if (!err)
		err = object_finish(mr, provider()->reg_mr(pd, user_pointer(request->start),
							   request->length, request->hca_va,
							   request->access_flags, &native));
	if (err)
		return err;
	mr->native = native;
	response->mr_handle = mr->handle;
	response->lkey = native->lkey;
	response->rkey = native->rkey;
	return 0;
}

static int alloc_mw(const struct call *call)
{
	const struct ib_uverbs_alloc_mw *request = call->request;
	struct ib_uverbs_alloc_mw_resp *response = call->response;
	struct ibv_mw *native;
	struct object *mw;
	struct ibv_pd *pd;
	int err;

	if (!(sim_adapter->info.features & IBAL_DEV_INVALIDATE))
		return -EOPNOTSUPP;
	if (request->mw_type != IBV_MW_TYPE_1 && request->mw_type != IBV_MW_TYPE_2)
		return -EINVAL;
	err = new_in_pd(call, request->pd_handle, OBJECT_MW, &mw, &pd);
	if (!err)
		err = object_finish(mw, provider()->alloc_mw(pd, &native));
	if (err)
		return err;
	native->type = (enum ibv_mw_type)request->mw_type;
	mw->native = native;
	response->mw_handle = mw->handle;
	response->rkey = native->rkey;
	return 0;
}

static int create_ah(const struct call *call)
{
	const struct ib_uverbs_create_ah *request = call->request;
	const struct ib_uverbs_global_route *route = &request->attr.grh;
	struct ib_uverbs_create_ah_resp *response = call->response;
	struct rxe_create_ah_resp *number = call->driver_response;
	struct ibv_ah_attr path = {
		.grh = { .flow_label = route->flow_label,
			 .sgid_index = route->sgid_index,
			 .hop_limit = route->hop_limit,
			 .traffic_class = route->traffic_class },
		.is_global = request->attr.is_global,
		.port_num = request->attr.port_num,
	};
	struct ibv_ah *native;
	struct object *ah;
	struct ibv_pd *pd;
	int err;

	memcpy(&path.grh.dgid, route->dgid, sizeof(route->dgid));
	err = device_route(&path);
	if (!err)
		err = new_in_pd(call, request->pd_handle, OBJECT_AH, &ah, &pd);
	if (!err)
		err = object_finish(ah, provider()->create_ah(pd, &path, &native));
	if (err)
		return err;
	ah->native = native;
	response->ah_handle = number->ah_num = ah->handle;
	return 0;
}

static int create_channel(const struct call *call)
{
	struct ib_uverbs_create_comp_channel_resp *response = call->response;
	struct file *channel;
	const int err = file_open(FILE_CQ_EVENTS, &channel);

	if (!err)
		response->fd = (uint32_t)channel->fd;
	return err;
}

static int build_cq(struct object *cq, const struct ib_uverbs_ex_create_cq *request)
{
	struct event_target *target = &cq->target;
	struct ibv_cq *native = NULL;
	int err;

	target->user_handle = request->user_handle;
	target->channel = file_get(request->comp_channel);
	if (request->comp_channel >= 0 &&
	    (!target->channel || target->channel->kind != FILE_CQ_EVENTS))
		return -EBADF;
	err = provider()->create_cq(sim_adapter, (int)request->cqe, (int)request->comp_vector, NULL,
				    target, &native);
	cq->native = native;
	return err;
}

static int create_any_cq(const struct call *call, const struct ib_uverbs_ex_create_cq *request)
{
	struct object *cq = object_new(call->context, OBJECT_CQ, sizeof(struct cq));
	const struct ibv_cq *user = user_pointer(request->user_handle);
	struct ib_uverbs_create_cq_resp *response = call->response;
	struct rxe_create_cq_resp *queue = call->driver_response;
	const int err = cq ? object_finish(cq, build_cq(cq, request)) : -ENOMEM;

	if (err)
		return err;
	data_path_take_context(user->context);
	response->cq_handle = cq->handle;
	response->cqe = (uint32_t)((struct ibv_cq *)cq->native)->cqe;
	queue->mi.offset = (uintptr_t)&empty_ring;
	return 0;
}

static int create_cq(const struct call *call)
{
	const struct ib_uverbs_create_cq *request = call->request;

	return create_any_cq(call, &(struct ib_uverbs_ex_create_cq){
					   .user_handle = request->user_handle,
					   .cqe = request->cqe,
					   .comp_vector = request->comp_vector,
					   .comp_channel = request->comp_channel,
				   });
}

static int create_cq_extended(const struct call *call)
{
	const struct ib_uverbs_ex_create_cq *request = call->request;
	struct ib_uverbs_ex_create_cq_resp *response = call->response;

	response->response_length = sizeof(*response);
	return request->flags ? -EOPNOTSUPP : create_any_cq(call, request);
}

static int resize_cq(const struct call *call)
{
	const struct ib_uverbs_resize_cq *request = call->request;
	const struct object *cq = object_find(call->context, OBJECT_CQ, request->cq_handle);
	struct ib_uverbs_resize_cq_resp *response = call->response;
	struct rxe_resize_cq_resp *queue = call->driver_response;
	const int err = cq ? provider()->resize_cq(cq->native, (int)request->cqe) : -EINVAL;

	if (err)
		return err;
	response->cqe = (uint32_t)((struct ibv_cq *)cq->native)->cqe;
	queue->mi.offset = (uintptr_t)&empty_ring;
	return 0;
}

static int create_srq(const struct call *call)
{
	const struct ib_uverbs_create_srq *request = call->request;
	const struct ibv_srq *user = user_pointer(request->user_handle);
	struct ib_uverbs_create_srq_resp *response = call->response;
	struct ibv_srq_init_attr attr = { .attr = { request->max_wr, max_u32(request->max_sge, 1),
						    0 } };
	struct ibv_srq *native;
	struct object *srq;
	struct ibv_pd *pd;
	int err = new_in_pd(call, request->pd_handle, OBJECT_SRQ, &srq, &pd);

	if (err)
		return err;
	srq->target.user_handle = request->user_handle;
	attr.srq_context = &srq->target;
	err = object_finish(srq, provider()->create_srq(pd, &attr, &native));
	if (err)
		return err;
	srq->native = native;
	container_of(srq, struct srq, object)->attr = attr.attr;
	data_path_take_context(user->context);
	response->srq_handle = srq->handle;
	response->max_wr = attr.attr.max_wr;
	response->max_sge = attr.attr.max_sge;
	return 0;
}

static int modify_srq(const struct call *call)
{
	const struct ib_uverbs_modify_srq *request = call->request;
	const struct object *srq = object_find(call->context, OBJECT_SRQ, request->srq_handle);

	if (!srq)
		return -EINVAL;
	if (request->attr_mask & ~IBV_SRQ_LIMIT)
		return -EOPNOTSUPP;
	return request->attr_mask ? provider()->arm_srq(srq->native, request->srq_limit) : 0;
}

static int query_srq(const struct call *call)
{
	const struct ib_uverbs_query_srq *request = call->request;
	const struct srq *srq = object_find(call->context, OBJECT_SRQ, request->srq_handle);
	struct ib_uverbs_query_srq_resp *response = call->response;

	if (!srq)
		return -EINVAL;
	response->max_wr = srq->attr.max_wr;
	response->max_sge = srq->attr.max_sge;
	response->srq_limit = device_srq_limit(srq->object.native);
	return 0;
}

/* The native object is destroyed unless this returns -EBUSY. */
static int release(struct object *object)
{
	if (object->dependents)
		return -EBUSY;
	switch (object->kind) {
	case OBJECT_PD:
		return provider()->dealloc_pd(object->native);
	case OBJECT_MR:
		return provider()->dereg_mr(object->native);
	case OBJECT_MW:
		return provider()->dealloc_mw(object->native);
	case OBJECT_AH:
		return device_destroy_ah(object->native);
	case OBJECT_CQ:
		return provider()->destroy_cq(object->native);
	case OBJECT_SRQ:
		return provider()->destroy_srq(object->native);
	default:
		return qp_release(container_of(object, struct qp, object));
	}
}

/*
 * Each destroy command is a handle, preceded by the address of the response if it has one. The
 * response says how many events the program has read, and libibverbs waits until it has
 * acknowledged them.
 */
static int destroy(const struct call *call, enum object_kind kind)
{
	const bool has_events = kind == OBJECT_CQ || kind == OBJECT_SRQ || kind == OBJECT_QP;
	const struct ib_uverbs_destroy_qp *with_response = call->request;
	const struct ib_uverbs_dealloc_pd *plain = call->request;
	struct object *object = object_find(
		call->context, kind, has_events ? with_response->qp_handle : plain->pd_handle);
	uint32_t *reported = call->response;
	struct event_target *target;
	int err;

	if (!object)
		return -EINVAL;
	err = release(object);
	/* EINVAL is rxe's error for an MR which is in use. */
	if (err == -EBUSY)
		return kind == OBJECT_MR && device_has_windows(object->native) ? -EINVAL : err;
	target = &object->target;
	if (kind == OBJECT_CQ)
		*reported++ = file_withdraw(target->channel, &target->cq_events, NULL);
	*reported = file_withdraw(target->async, &target->async_events, NULL);
	object_free(object);
	return err;
}

static const struct command {
	uint32_t code;
	int (*run)(const struct call *call); /* NULL: it destroys an object of this kind */
	enum object_kind kind;
	size_t response_size;
} commands[] = {
#define PLAIN(name) IB_USER_VERBS_CMD_##name
#define EXTENDED(name) (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)
#define RESPONSE(name) .response_size = sizeof(struct ib_uverbs_##name##_resp)
	{ PLAIN(GET_CONTEXT), get_context, RESPONSE(get_context) },
	{ PLAIN(QUERY_DEVICE), query_device, RESPONSE(query_device) },
	{ EXTENDED(QUERY_DEVICE), query_device_extended, RESPONSE(ex_query_device) },
	{ PLAIN(QUERY_PORT), query_port, RESPONSE(query_port) },
	{ PLAIN(ALLOC_PD), alloc_pd, RESPONSE(alloc_pd) },
	{ PLAIN(DEALLOC_PD), .kind = OBJECT_PD },
	{ PLAIN(REG_MR), reg_mr, RESPONSE(reg_mr) },
	{ PLAIN(DEREG_MR), .kind = OBJECT_MR },
	{ PLAIN(ALLOC_MW), alloc_mw, RESPONSE(alloc_mw) },
	{ PLAIN(DEALLOC_MW), .kind = OBJECT_MW },
	{ PLAIN(CREATE_AH), create_ah, RESPONSE(create_ah) },
	{ PLAIN(DESTROY_AH), .kind = OBJECT_AH },
	{ PLAIN(CREATE_COMP_CHANNEL), create_channel, RESPONSE(create_comp_channel) },
	{ PLAIN(CREATE_CQ), create_cq, RESPONSE(create_cq) },
	{ EXTENDED(CREATE_CQ), create_cq_extended, RESPONSE(ex_create_cq) },
	{ PLAIN(RESIZE_CQ), resize_cq, RESPONSE(resize_cq) },
	{ PLAIN(DESTROY_CQ), .kind = OBJECT_CQ, RESPONSE(destroy_cq) },
	{ PLAIN(CREATE_SRQ), create_srq, RESPONSE(create_srq) },
	{ PLAIN(MODIFY_SRQ), .run = modify_srq },
	{ PLAIN(QUERY_SRQ), query_srq, RESPONSE(query_srq) },
	{ PLAIN(DESTROY_SRQ), .kind = OBJECT_SRQ, RESPONSE(destroy_srq) },
	{ PLAIN(CREATE_QP), qp_create, RESPONSE(create_qp) },
	{ EXTENDED(CREATE_QP), qp_create_extended, RESPONSE(ex_create_qp) },
	{ PLAIN(MODIFY_QP), .run = qp_modify },
	{ PLAIN(QUERY_QP), qp_query, RESPONSE(query_qp) },
	{ PLAIN(DESTROY_QP), .kind = OBJECT_QP, RESPONSE(destroy_qp) },
	{ PLAIN(ATTACH_MCAST), .run = qp_attach },
	{ PLAIN(DETACH_MCAST), .run = qp_detach },
};

/* Where the library wants the response, with the driver's part straight after the core's. */
struct reply {
	char *to;
	size_t core_size, driver_size;
};

static struct reply locate_reply(const struct command *command,
				 const struct ib_uverbs_cmd_hdr *header)
{
	/* A plain command that has a response starts with its address too. */
	const struct ib_uverbs_ex_cmd_hdr *extended = (const void *)(header + 1);
	struct reply reply = { 0 };

	if (!command->response_size)
		return reply;
	reply.to = user_pointer(extended->response);
	if (command->code & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
		reply.core_size = header->out_words * sizeof(uint64_t);
		reply.driver_size = extended->provider_out_words * sizeof(uint64_t);
	} else {
		const size_t size = header->out_words * sizeof(uint32_t);

		reply.core_size = min_size(size, command->response_size);
		reply.driver_size = size - reply.core_size;
	}
	return reply;
}

static int run(const struct command *command, struct file *file, const char *bytes, size_t size)
{
	uint64_t request[STRUCT_MAX / 8] = { 0 }, response[STRUCT_MAX / 8] = { 0 };
	uint64_t driver_response[STRUCT_MAX / 8] = { 0 };
	const struct call call = { file, request, response, driver_response };
	size_t headers = sizeof(struct ib_uverbs_cmd_hdr);
	struct reply reply;
	int err;

	if (command->code & IB_USER_VERBS_CMD_FLAG_EXTENDED)
		headers += sizeof(struct ib_uverbs_ex_cmd_hdr);
	if (size < headers + (command->response_size ? sizeof(uint64_t) : 0))
		return -EINVAL;
	memcpy(request, bytes + headers, min_size(size - headers, STRUCT_MAX));
	reply = locate_reply(command, (const void *)bytes);
	pthread_mutex_lock(&lock);
	if (!file->async && command->run != get_context)
		err = -EINVAL;
	else
		err = command->run ? command->run(&call) : destroy(&call, command->kind);
	pthread_mutex_unlock(&lock);
	if (!err && reply.to) {
		memcpy(reply.to, response, min_size(reply.core_size, STRUCT_MAX));
		memcpy(reply.to + reply.core_size, driver_response,
		       min_size(reply.driver_size, STRUCT_MAX));
	}
	return err;
}

int verbs_command(struct file *file, const void *bytes, size_t size)
{
	const struct ib_uverbs_cmd_hdr *header = bytes;
	const struct ib_uverbs_post_send *doorbell = (const void *)(header + 1);

	if (size < sizeof(*header))
		return -EINVAL;
	if (header->command == PLAIN(POST_SEND) && size >= sizeof(*header) + sizeof(*doorbell)) {
		struct qp *qp = object_find(file, OBJECT_QP, doorbell->qp_handle);

		return qp ? data_path_doorbell(qp) : -EINVAL;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (commands[i].code == header->command)
			return run(&commands[i], file, bytes, size);
	}
	return -EOPNOTSUPP;
}

static const struct ib_uverbs_attr *attribute(const struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	static const struct ib_uverbs_attr absent;

	for (size_t i = 0; i < header->num_attrs; i++) {
		if (header->attrs[i].attr_id == id)
			return &header->attrs[i];
	}
	return &absent;
}

static void put_gid(uint32_t index, void *to, size_t size)
{
	const struct ibv_gid_entry entry = {
		.gid = device_gid(index),
		.gid_index = index,
		.port_num = SIM_PORT,
		.gid_type = IBV_GID_TYPE_ROCE_V2,
		.ndev_ifindex = if_nametoindex("lo"),
	};

	memset(to, 0, size);
	memcpy(to, &entry, min_size(size, sizeof(entry)));
}

static int query_gid(const struct ib_uverbs_ioctl_hdr *header)
{
	const struct ib_uverbs_attr *to = attribute(header, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
	const uint64_t index = attribute(header, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)->data;

	if (attribute(header, UVERBS_ATTR_QUERY_GID_ENTRY_PORT)->data != SIM_PORT ||
	    attribute(header, UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)->data || index >= GID_TABLE_SIZE ||
	    !to->len)
		return -EINVAL;
	if (index >= SIM_GIDS)
		return -ENODATA;
	put_gid((uint32_t)index, user_pointer(to->data), to->len);
	return 0;
}

static int query_gid_table(const struct ib_uverbs_ioctl_hdr *header)
{
	const struct ib_uverbs_attr *to =
		attribute(header, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
	const uint64_t size = attribute(header, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)->data;
	uint64_t *count =
		user_pointer(attribute(header, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)->data);

	if (attribute(header, UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)->data || !count || !size ||
	    to->len / size < SIM_GIDS)
		return -EINVAL;
	for (uint32_t i = 0; i < SIM_GIDS; i++)
		put_gid(i, user_pointer(to->data + i * size), size);
	*count = SIM_GIDS;
	return 0;
}

int verbs_ioctl(void *argument)
{
	const struct ib_uverbs_ioctl_hdr *header = argument;

	switch (header->object_id) {
	case UVERBS_OBJECT_DEVICE:
		if (header->method_id == UVERBS_METHOD_QUERY_GID_ENTRY)
			return query_gid(header);
		if (header->method_id == UVERBS_METHOD_QUERY_GID_TABLE)
			return query_gid_table(header);
		break;
	case UVERBS_OBJECT_MR:
		/* The other methods have no command to fall back on. */
		if (header->method_id == UVERBS_METHOD_REG_DMABUF_MR ||
		    header->method_id == UVERBS_METHOD_QUERY_MR)
			return -EOPNOTSUPP;
		break;
	default:
		break;
	}
	return -EPROTONOSUPPORT;
}

/*
 * Newest first, since an object is newer than its parents. Retries, since an injected fault is
 * transient.
 */
static void destroy_all(struct file *file, bool only_windows)
{
	for (struct list *node = file->contents.prev; node != &file->contents;) {
		struct object *object = container_of(node, struct object, on_context);

		node = node->prev;
		if (only_windows && object->kind != OBJECT_MW)
			continue;
		if (object->kind == OBJECT_QP)
			qp_leave_groups(container_of(object, struct qp, object));
		while (release(object) == -EBUSY)
			;
		object_free(object);
	}
}

void verbs_close(struct file *file)
{
	pthread_mutex_lock(&lock);
	/* A window can be bound to an MR that is newer than itself. */
	destroy_all(file, true);
	destroy_all(file, false);
	file_put(file->async);
	file->async = NULL;
	pthread_mutex_unlock(&lock);
}

void verbs_forget_parent(void)
{
	pthread_mutex_init(&lock, NULL);
	objects_forget_parent();
}
