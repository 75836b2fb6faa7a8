/* The kernel's side of a context: opening and closing it, its commands, and the device's removal.
 */
#include "tests/mlx5/model/model.h"

#include <limits.h>
#include <time.h>

#define GUID 0x0002c90300000001ULL /* as in tests/mlx5/sys */

enum {
	MAX_WR = 1 << 15
};

static atomic_bool device_removed;
static atomic_uint command_us;

static int get_context(const struct call *call)
{
	struct ib_uverbs_get_context_resp *out = call->out;
	struct mlx5_ib_alloc_ucontext_resp *driver = call->driver_out;
	struct event_file *async = event_file_create(call->context, false);

	if (!async)
		return errno;
	call->context->async = object_use(&call->context->obj, async);
	out->async_fd = (uint32_t)async->fd;
	out->num_comp_vectors = 4;
	driver->qp_tab_size = MAX_OBJECTS;
	driver->cache_line_size = 64;
	driver->max_sq_desc_sz = driver->max_rq_desc_sz = 512;
	driver->max_send_wqebb = driver->max_recv_wr = driver->max_srq_recv_wr = MAX_WR;
	driver->num_ports = 1;
	driver->cqe_version = 1; /* entries name their QP by libmlx5's own index */
	/* With tot_bfregs 0, libmlx5 would ask for its doorbell pages by ioctl. */
	driver->tot_bfregs = 16;
	driver->num_dyn_bfregs = 1024; /* for thread domains */
	driver->bf_reg_size = 512;
	driver->log_uar_size = 12;
	driver->num_uars_per_page = 1;
	driver->response_length = sizeof(*driver);
	adapter_start();
	return 0;
}

static int query_device(const struct call *call)
{
	struct ib_uverbs_query_device_resp *out = call->out;

	out->node_guid = out->sys_image_guid = htobe64(GUID);
	out->vendor_id = 0x02c9;
	out->vendor_part_id = 0x101b;
	out->device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID |
				IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
				IBV_DEVICE_MEM_MGT_EXTENSIONS;
	out->atomic_cap = IBV_ATOMIC_HCA;
	out->max_mr_size = UINT64_MAX;
	out->page_size_cap = ~0xfffULL;
	out->max_qp = out->max_cq = out->max_srq = out->max_pd = MAX_OBJECTS / 8;
	out->max_mr = out->max_mw = MAX_OBJECTS / 8;
	out->max_qp_wr = MAX_WR;
	out->max_srq_wr = MAX_WR - 1;
	out->max_cqe = (1 << 22) - 1;
	out->max_sge = out->max_sge_rd = out->max_srq_sge = 30;
	out->max_qp_rd_atom = out->max_qp_init_rd_atom = MAX_READS;
	out->max_res_rd_atom = MAX_READS * out->max_qp;
	out->max_pkeys = out->phys_port_cnt = 1;
	return 0;
}

static int query_port(const struct call *call)
{
	const struct ib_uverbs_query_port *in = call->in;
	struct ib_uverbs_query_port_resp *out = call->out;

	out->state = IBV_PORT_ACTIVE;
	out->link_layer = IBV_LINK_LAYER_INFINIBAND;
	out->max_mtu = out->active_mtu = IBV_MTU_4096;
	out->max_msg_sz = 1 << 30;
	out->gid_tbl_len = out->lid = out->sm_lid = out->pkey_tbl_len = out->max_vl_num = 1;
	out->phys_state = 5;	/* link up */
	out->active_width = 2;	/* four lanes */
	out->active_speed = 32; /* of 25 Gb/s */
	return in->port_num == 1 ? 0 : EINVAL;
}

#define SILENT(name) name, sizeof(struct ib_uverbs_##name), 0
#define ANSWERED(name) name, sizeof(struct ib_uverbs_##name), sizeof(struct ib_uverbs_##name##_resp)

static const struct command {
	command_fn *run;
	size_t in_size, out_size; /* of the core parts: the driver's follow them */
	bool slow;		  /* it creates, modifies or destroys an object of the firmware's */
} commands[IB_USER_VERBS_CMD_COMMAND_MASK + 1] = {
	[IB_USER_VERBS_CMD_GET_CONTEXT] = { ANSWERED(get_context), false },
	[IB_USER_VERBS_CMD_QUERY_DEVICE] = { ANSWERED(query_device), false },
	[IB_USER_VERBS_CMD_QUERY_PORT] = { ANSWERED(query_port), false },
	[IB_USER_VERBS_CMD_QUERY_QP] = { ANSWERED(query_qp), false },
	[IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL] = { ANSWERED(create_comp_channel), false },
	[IB_USER_VERBS_CMD_ALLOC_PD] = { ANSWERED(alloc_pd), true },
	[IB_USER_VERBS_CMD_DEALLOC_PD] = { SILENT(dealloc_pd), true },
	[IB_USER_VERBS_CMD_REG_MR] = { ANSWERED(reg_mr), true },
	[IB_USER_VERBS_CMD_DEREG_MR] = { SILENT(dereg_mr), true },
	[IB_USER_VERBS_CMD_ALLOC_MW] = { ANSWERED(alloc_mw), true },
	[IB_USER_VERBS_CMD_DEALLOC_MW] = { SILENT(dealloc_mw), true },
	[IB_USER_VERBS_CMD_CREATE_CQ] = { ANSWERED(create_cq), true },
	[IB_USER_VERBS_EX_CMD_MODIFY_CQ] = { modify_cq, sizeof(struct ib_uverbs_ex_modify_cq), 0,
					     true },
	[IB_USER_VERBS_CMD_RESIZE_CQ] = { ANSWERED(resize_cq), true },
	[IB_USER_VERBS_CMD_DESTROY_CQ] = { ANSWERED(destroy_cq), true },
	[IB_USER_VERBS_CMD_CREATE_SRQ] = { ANSWERED(create_srq), true },
	[IB_USER_VERBS_CMD_MODIFY_SRQ] = { SILENT(modify_srq), true },
	[IB_USER_VERBS_CMD_DESTROY_SRQ] = { ANSWERED(destroy_srq), true },
	[IB_USER_VERBS_CMD_CREATE_QP] = { ANSWERED(create_qp), true },
	[IB_USER_VERBS_CMD_MODIFY_QP] = { SILENT(modify_qp), true },
	[IB_USER_VERBS_CMD_DESTROY_QP] = { ANSWERED(destroy_qp), true },
};

/*
 * An extended command starts with the fields of the plain one, less the response's address, and its
 * response is the plain one followed by a mask and a length. So one handler serves both.
 */
static struct call unpack(const struct command *command, const struct ib_uverbs_cmd_hdr *header)
{
	const struct ib_uverbs_ex_cmd_hdr *ex = (const void *)(header + 1);
	struct call call = { .in = header + 1 };

	if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
		const char *core = (const char *)(ex + 1);
		const uint32_t tail[2] = { 0, (uint32_t)(command->out_size + sizeof(tail)) };

		call.in = command->out_size ? core - sizeof(ex->response) : core;
		call.driver_in = core + header->in_words * 8;
		call.out = POINTER(ex->response);
		call.driver_out = (char *)call.out + header->out_words * 8;
		if (call.out)
			memset(call.out, 0, (header->out_words + ex->provider_out_words) * 8);
		if (header->out_words * 8U >= tail[1])
			memcpy((char *)call.out + command->out_size, tail, sizeof(tail));
	} else if (command->out_size) {
		call.driver_in = (const char *)call.in + command->in_size;
		call.out = POINTER(*(const uint64_t *)call.in);
		call.driver_out = (char *)call.out + command->out_size;
		memset(call.out, 0, header->out_words * 4);
	}
	return call;
}

void model_set_command_time(unsigned microseconds)
{
	command_us = microseconds;
}

static void wait_for_firmware(void)
{
	unsigned us = command_us;
	struct timespec left = { us / 1000000, us % 1000000 * 1000 };

	while (us && nanosleep(&left, &left) != 0 && errno == EINTR)
		continue;
}

int driver_write(int fd, const struct ib_uverbs_cmd_hdr *header)
{
	const struct command *command = &commands[header->command & IB_USER_VERBS_CMD_COMMAND_MASK];
	struct context *context;
	int err;

	if (command->slow)
		wait_for_firmware();
	model_lock();
	context = (struct context *)file_find(fd);
	if (!context || context->obj.kind != CONTEXT) {
		err = EBADF;
	} else if (context->state != ATTACHED) {
		err = EIO;
	} else if (!command->run) {
		err = EOPNOTSUPP;
	} else {
		struct call call = unpack(command, header);

		call.context = context;
		err = command->run(&call);
	}
	model_unlock();
	return err;
}

/* ENOTTY makes libibverbs send every other command by write(). */
int driver_ioctl(int fd, struct ib_uverbs_ioctl_hdr *header)
{
	struct context *context;
	int err;

	if (header->object_id != UVERBS_OBJECT_MR ||
	    header->method_id != UVERBS_METHOD_REG_DMABUF_MR)
		return ENOTTY;
	wait_for_firmware();
	model_lock();
	context = (struct context *)file_find(fd);
	if (!context || context->obj.kind != CONTEXT)
		err = EBADF;
	else
		err = context->state == ATTACHED ? reg_dmabuf_mr(context, header) : EIO;
	model_unlock();
	return err;
}

bool driver_has_device(void)
{
	return !device_removed;
}

static void read_command_time(void)
{
	const char *text = getenv("MODEL_COMMAND_US");
	unsigned long us;
	char *end;

	if (!text)
		return;
	us = strtoul(text, &end, 10);
	if (end == text || *end || us > UINT_MAX)
		die("MODEL_COMMAND_US must be a number of microseconds");
	model_set_command_time((unsigned)us);
}

int driver_open(int fd)
{
	int err = 0;

	read_command_time();
	model_lock();
	if (device_removed)
		err = EIO;
	else
		file_set(fd, object_create(CONTEXT, sizeof(struct context), NULL, 0));
	model_unlock();
	return err;
}

/* Destroys whatever the program has left in a context. Its descriptors stay open. */
static void empty_context(const struct context *context)
{
	for (enum kind kind = 0; kind < CONTEXT; kind++) {
		for (struct object *obj = object_first(kind), *next; obj; obj = next) {
			next = LIST_NEXT(obj, link);
			if (obj->context == context)
				object_destroy(obj);
		}
	}
	for (struct object *obj = object_first(EVENT_FILE); obj; obj = LIST_NEXT(obj, link)) {
		struct event_file *file = (struct event_file *)obj;

		if (obj->context != context)
			continue;
		obj->context = NULL;
		if (file->completions)
			event_shut(file);
	}
}

void driver_close(int fd)
{
	struct object *obj;

	model_lock();
	obj = file_find(fd);
	file_set(fd, NULL);
	if (obj && obj->kind == CONTEXT)
		empty_context((struct context *)obj);
	else if (obj)
		((struct event_file *)obj)->fd = -1;
	if (obj && !obj->users)
		object_destroy(obj);
	model_unlock();
	adapter_stop_if_unused();
}

/* Moves each context as far as a state of removal. See ib_uverbs_free_hw_resources(). */
static void remove_device(enum context_state state)
{
	model_lock();
	device_removed = true;
	for (struct object *obj = object_first(CONTEXT); obj; obj = LIST_NEXT(obj, link)) {
		struct context *context = (struct context *)obj;

		if (context->state >= state)
			continue;
		context->state = state;
		if (state == REMOVED && context->async) {
			empty_context(context);
			event_raise(context->async, NULL, IBV_EVENT_DEVICE_FATAL);
		}
	}
	model_unlock();
}

void model_begin_removal(void)
{
	remove_device(REMOVING);
}

void model_finish_removal(void)
{
	remove_device(REMOVED);
}

void model_restore(void)
{
	device_removed = false;
}
