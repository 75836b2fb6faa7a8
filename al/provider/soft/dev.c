/* Opening and describing a soft device. Each open makes an adapter of its own. */
#include <endian.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/parts.h"

/* Locally administered, and "soft" in ASCII. */
#define GUID UINT64_C(0x02000000736f6674)
#define PHYS_STATE_LINK_UP 5

static const struct ibal_dev_info listing = {
	.name = "soft",
	.guid = GUID,
	.transport = IBV_TRANSPORT_IB,
	.features = IBAL_DEV_LINK | IBAL_DEV_SOFT,
	.numa_node = -1,
};

static int list_devices(struct ibal_dev_info *list, int room)
{
	if (room > 0)
		list[0] = listing;
	return 1;
}

static int scan(present_device_fn *see, void *arg)
{
	uint64_t ids[IBAL_SOFT_MAX_UNIT + 1];
	int err = 0;

	ibal__soft_list_units(ids);
	for (unsigned unit = 0; unit < ARRAY_SIZE(ids) && !err; unit++) {
		struct present_device present_device;

		if (!ids[unit])
			continue;
		present_device = (struct present_device){ ids[unit], listing };
		if (unit)
			snprintf(present_device.info.name, sizeof(present_device.info.name),
				 "soft:unit=%u", unit);
		err = see(arg, &present_device);
	}
	return err;
}

static uint64_t identify(const struct adapter *adapter)
{
	return soft_dev_of(adapter->context)->id;
}

static void init_context(struct soft_dev *dev)
{
	dev->device.node_type = IBV_NODE_CA;
	dev->device.transport_type = listing.transport;
	memcpy(dev->device.name, listing.name, sizeof(dev->device.name));
	dev->context.device = &dev->device;
	dev->context.cmd_fd = -1;
	dev->context.async_fd = -1;
	dev->context.num_comp_vectors = SOFT_COMP_VECTORS;
	dev->context.ops.post_send = ibal__soft_post_send;
	dev->context.ops.post_recv = ibal__soft_post_recv;
	dev->context.ops.post_srq_recv = ibal__soft_post_srq_recv;
	dev->context.ops.poll_cq = ibal__soft_poll_cq;
	dev->context.ops.req_notify_cq = ibal__soft_req_notify_cq;
}

static void describe(struct adapter *adapter, const struct soft_dev *dev, const char *name)
{
	adapter->info = listing;
	if (strlen(name) < sizeof(adapter->info.name))
		memcpy(adapter->info.name, name, strlen(name) + 1);
	if (!soft_has(dev, IBAL_SOFT_FEW_OPCODES))
		adapter->info.features |= IBAL_DEV_IMMEDIATE | IBAL_DEV_ATOMICS |
					  IBAL_DEV_INVALIDATE | IBAL_DEV_SEND_WITH_INV;
	adapter->info.features |= IBAL_DEV_UNPINNED;
	adapter->own_fabric = true;
	adapter->traits = ADAPTER_SRQ_IN_ORDER;
	if (soft_has(dev, IBAL_SOFT_REORDERED))
		adapter->traits |= ADAPTER_UNORDERED;
	if (soft_has(dev, IBAL_SOFT_DOUBLED))
		adapter->traits |= ADAPTER_DOUBLES;
	if (soft_has(dev, IBAL_SOFT_NO_LAST_WQE))
		adapter->traits |= ADAPTER_NO_LAST_WQE;
}

static struct soft_dev *new_device(struct adapter *adapter, const struct soft_config *config)
{
	struct soft_dev *dev = ibal__soft_alloc(sizeof(*dev));

	if (!dev)
		return NULL;
	dev->adapter = adapter;
	dev->config = *config;
	dev->injecting = config->quirks || config->one_in;
	dev->faults.rng = config->seed;
	dev->faults.one_in = (uint32_t)config->one_in;
	pthread_mutex_init(&dev->faults.lock, NULL);
	pthread_mutex_init(&dev->lock, NULL);
	list_init(&dev->on_unit);
	list_init(&dev->qps);
	ibal__soft_qp_list_init(&dev->readers);
	ibal__soft_qp_list_init(&dev->deferred);
	ibal_task_init(&dev->deferred_task, adapter->object, IBAL_TASK_WHILE_CLOSING,
		       ibal__soft_run_deferred, dev);
	ibal__soft_blocks_init(&dev->blocks, adapter->object);
	init_context(dev);
	return dev;
}

static int open_device(struct adapter *adapter, const char *name)
{
	struct soft_config config;
	struct soft_dev *dev;
	int err = ibal__soft_parse_name(name, &config);

	if (err)
		return err;
	dev = new_device(adapter, &config);
	if (!dev)
		return ibal_set_error(-ENOMEM, "cannot open %s: out of memory", name);
	adapter->context = &dev->context;
	describe(adapter, dev, name);

	/* Random, so that an address from another process never names a QP of this one. */
	err = ibal__soft_random(dev->gid.raw, sizeof(dev->gid.raw));
	if (err)
		return ibal_set_error(err, "cannot open %s: getrandom: %s", name, strerror(-err));
	err = ibal__soft_register(dev);
	if (err == -ENODEV)
		return ibal_set_error(err,
				      "cannot open %s: it is unplugged until ibal_soft_replug(%u)",
				      name, (unsigned)config.unit);
	if (err)
		return ibal_set_error(err, "cannot open %s: %s", name, strerror(-err));
	return 0;
}

static int adopt_device(struct adapter *adapter, struct ibv_context *context, bool take_events)
{
	(void)adapter;
	(void)context;
	(void)take_events;
	return ibal_set_error(-EOPNOTSUPP,
			      "cannot adopt a soft device's context: open the device by name");
}

static int close_device(struct adapter *adapter)
{
	struct soft_dev *dev;

	if (!adapter->context)
		return 0;
	dev = soft_dev_of(adapter->context);
	ibal__soft_unregister(dev);
	ibal__soft_blocks_destroy(&dev->blocks);
	free(dev->keys.slots);
	free(dev->windows.slots);
	free(dev->numbers.slots);
	pthread_mutex_destroy(&dev->lock);
	pthread_mutex_destroy(&dev->readers.lock);
	pthread_mutex_destroy(&dev->deferred.lock);
	pthread_mutex_destroy(&dev->faults.lock);
	free(dev);
	adapter->context = NULL;
	return 0;
}

static int query_device(struct adapter *adapter, struct ibv_device_attr *attr)
{
	bool atomics = adapter->info.features & IBAL_DEV_ATOMICS;
	bool windows = adapter->info.features & IBAL_DEV_INVALIDATE;

	*attr = (struct ibv_device_attr){
		.node_guid = htobe64(GUID),
		.sys_image_guid = htobe64(GUID),
		.max_mr_size = SIZE_MAX,
		.page_size_cap = ~UINT64_C(0xfff),
		.max_qp = SOFT_MAX_QP,
		.max_qp_wr = SOFT_MAX_WR,
		.device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID |
				    (windows ? IBV_DEVICE_MEM_WINDOW_TYPE_2B : 0),
		.max_sge = SOFT_MAX_SGE,
		.max_sge_rd = SOFT_MAX_SGE,
		.max_cq = INT_MAX,
		.max_cqe = SOFT_MAX_CQE,
		.max_mr = SOFT_MAX_MR,
		.max_mw = windows ? SOFT_MAX_MW : 0,
		.max_pd = INT_MAX,
		.max_qp_rd_atom = SOFT_MAX_RD_ATOMIC,
		.max_res_rd_atom = SOFT_MAX_RD_ATOMIC * SOFT_MAX_QP,
		.max_qp_init_rd_atom = SOFT_MAX_RD_ATOMIC,
		.atomic_cap = atomics ? IBV_ATOMIC_GLOB : IBV_ATOMIC_NONE,
		.max_mcast_grp = INT_MAX,
		.max_mcast_qp_attach = SOFT_MAX_MEMBERS,
		.max_total_mcast_qp_attach = INT_MAX,
		.max_ah = INT_MAX,
		.max_srq = INT_MAX,
		.max_srq_wr = SOFT_MAX_WR,
		.max_srq_sge = SOFT_MAX_SGE,
		.max_pkeys = 1,
		.phys_port_cnt = 1,
	};
	return 0;
}

static int query_port(struct adapter *adapter, uint8_t port, struct ibv_port_attr *attr)
{
	if (port != SOFT_PORT)
		return -EINVAL;
	*attr = (struct ibv_port_attr){
		.state = soft_dev_of(adapter->context)->gone ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = IBV_MTU_4096,
		.gid_tbl_len = 1,
		.max_msg_sz = SOFT_MAX_MESSAGE,
		.pkey_tbl_len = 1,
		.max_vl_num = 1,
		.active_width = 1,
		.active_speed = 1,
		.phys_state = PHYS_STATE_LINK_UP,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
		.flags = IBV_QPF_GRH_REQUIRED,
	};
	return 0;
}

static int query_gid(struct adapter *adapter, uint8_t port, uint32_t index,
		     struct ibv_gid_entry *entry)
{
	if (port != SOFT_PORT || index != 0)
		return -EINVAL;
	*entry = (struct ibv_gid_entry){
		.gid = soft_dev_of(adapter->context)->gid,
		.port_num = port,
		.gid_type = IBV_GID_TYPE_ROCE_V2,
	};
	return 0;
}

const struct provider ibal__soft_provider = {
	.list = list_devices,
	.scan = scan,
	.identify = identify,
	.watch = ibal__soft_watch,
	.unwatch = ibal__soft_unwatch,
	.open = open_device,
	.adopt = adopt_device,
	.close = close_device,
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.alloc_pd = ibal__soft_alloc_pd,
	.dealloc_pd = ibal__soft_dealloc_pd,
	.reg_mr = ibal__soft_reg_mr,
	.dereg_mr = ibal__soft_dereg_mr,
	.alloc_mw = ibal__soft_alloc_mw,
	.dealloc_mw = ibal__soft_dealloc_mw,
	.create_cq = ibal__soft_create_cq,
	.resize_cq = ibal__soft_resize_cq,
	.destroy_cq = ibal__soft_destroy_cq,
	.create_srq = ibal__soft_create_srq,
	.arm_srq = ibal__soft_arm_srq,
	.destroy_srq = ibal__soft_destroy_srq,
	.create_qp = ibal__soft_create_qp,
	.modify_qp = ibal__soft_modify_qp,
	.query_qp = ibal__soft_query_qp,
	.destroy_qp = ibal__soft_destroy_qp,
	.create_ah = ibal__soft_create_ah,
	.destroy_ah = ibal__soft_destroy_ah,
	.attach_mcast = ibal__soft_attach_mcast,
	.detach_mcast = ibal__soft_detach_mcast,
};
