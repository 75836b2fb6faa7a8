/* Finding, opening, adopting and describing verbs devices. */
#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "al/core/class_ext.h"
#include "al/provider/dlopen/dlopen.h"
#include "al/provider/ibverbs/ibverbs.h"

#define NAMES_SIZE 200
#define SOFT_ADVICE "the name \"soft\", or IBAL_DEVICE=soft, chooses the soft device"

static bool is_shortage(int error)
{
	return error == ENOMEM || error == EMFILE || error == ENFILE;
}

/* Returns the number of devices. *devices is NULL on a machine that has no RDMA support. */
static int get_devices(struct ibv_device ***devices)
{
	int count = 0;

	errno = 0;
	*devices = ibv_get_device_list(&count);
	if (*devices)
		return count;
	return is_shortage(errno) ? -errno : 0;
}

static void put_devices(struct ibv_device **devices)
{
	if (devices)
		ibv_free_device_list(devices);
}

/* A device that is on no bus, such as rxe, has no such file. */
static int numa_node_of(const struct ibv_device *device)
{
	char path[sizeof(device->ibdev_path) + sizeof("/device/numa_node")], text[16] = "";
	ssize_t length;
	int fd;

	snprintf(path, sizeof(path), "%s/device/numa_node", device->ibdev_path);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;
	length = read(fd, text, sizeof(text) - 1);
	close(fd);
	return length > 0 ? (int)strtol(text, NULL, 10) : -1;
}

static void describe(struct ibv_device *device, struct ibal_dev_info *info)
{
	*info = (struct ibal_dev_info){
		.guid = be64toh(ibv_get_device_guid(device)),
		.transport = device->transport_type,
		.features = device->transport_type == IBV_TRANSPORT_IB ? IBAL_DEV_LINK : 0,
		.numa_node = numa_node_of(device),
	};
	snprintf(info->name, sizeof(info->name), "%s", ibv_get_device_name(device));
}

static int list_devices(struct ibal_dev_info *list, int room)
{
	struct ibv_device **devices;
	int count = get_devices(&devices);

	for (int i = 0; i < count && i < room; i++)
		describe(devices[i], &list[i]);
	put_devices(devices);
	return count;
}

/* The kernel does not soon reuse an index. Without RDMA netlink there is only the GUID. */
static uint64_t id_of(struct ibv_device *device)
{
	const int index = ibv_get_device_index(device);

	return index >= 0 ? (uint64_t)index : be64toh(ibv_get_device_guid(device));
}

static uint64_t identify(const struct adapter *adapter)
{
	return id_of(adapter->context->device);
}

static int scan(present_device_fn *see, void *arg)
{
	struct ibv_device **devices;
	const int count = get_devices(&devices);
	/*
	 * If libibverbs runs out of memory or descriptors for a device, it omits it and still
	 * succeeds.
	 */
	int err = is_shortage(errno) ? -errno : 0;

	for (int i = 0; i < count && !err; i++) {
		struct present_device present_device = { .id = id_of(devices[i]) };

		describe(devices[i], &present_device.info);
		err = see(arg, &present_device);
	}
	put_devices(devices);
	return err;
}

static int query_device(struct adapter *adapter, struct ibv_device_attr *attr)
{
	return verbs_status(ibv_query_device(adapter->context, attr));
}

static void allow_for(struct adapter *adapter, const struct vendor *vendor)
{
	struct verbs_dev *dev = adapter->private;

	dev->vendor = vendor;
	adapter->traits = vendor->traits;
	adapter->info.features &= ~vendor->false_features;
	adapter->max_send_sge = vendor->max_send_sge;
	adapter->max_recv_sge = vendor->max_recv_sge;
	if (vendor->spacer_cq_size)
		dev->spacer =
			ibv_create_cq(adapter->context, vendor->spacer_cq_size, NULL, NULL, 0);
}

static int learn_abilities(struct adapter *adapter)
{
	struct ibal_dev_info *info = &adapter->info;
	struct ibv_device_attr attr;
	int err = query_device(adapter, &attr);

	if (err)
		return ibal_set_error(err, "cannot query %s: %s", info->name, ibal__strerror(err));
	if (info->transport == IBV_TRANSPORT_IB)
		info->features |= IBAL_DEV_IMMEDIATE;
	/* The peer does the invalidating, so this device needs no memory windows for it. */
	info->features |= IBAL_DEV_SEND_WITH_INV;
	if (attr.atomic_cap != IBV_ATOMIC_NONE)
		info->features |= IBAL_DEV_ATOMICS;
	/* Type 2 windows are all that user space can invalidate. */
	if (attr.device_cap_flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B))
		info->features |= IBAL_DEV_INVALIDATE;
	allow_for(adapter, ibal__ibverbs_vendor(attr.vendor_id));
	return 0;
}

/* Describes the device, and allocates the state that close frees. */
static int prepare(struct adapter *adapter, struct ibv_device *device, bool adopted)
{
	struct verbs_dev *dev = calloc(1, sizeof(*dev));

	describe(device, &adapter->info);
	if (!dev)
		return ibal_set_error(-ENOMEM, "cannot open %s: out of memory", adapter->info.name);
	dev->adopted = adopted;
	adapter->private = dev;
	return 0;
}

static int start(struct adapter *adapter, bool take_events)
{
	int err = learn_abilities(adapter);

	return err ? err : ibal__ibverbs_events_start(adapter, take_events);
}

static int open_found(struct adapter *adapter, struct ibv_device *device)
{
	int err = prepare(adapter, device, false);

	if (err)
		return err;
	errno = 0;
	adapter->context = ibv_open_device(device);
	if (adapter->context)
		return start(adapter, true);
	err = verbs_errno();
	return ibal_set_error(err, "cannot open %s (/dev/infiniband/%s): %s", adapter->info.name,
			      device->dev_name, ibal__strerror(err));
}

static int fail_to_find(const char *name, struct ibv_device **devices, int count)
{
	char names[NAMES_SIZE] = "none";
	size_t used = 0;

	if (!name)
		return ibal_set_error(-ENODEV, "there is no verbs device to open; " SOFT_ADVICE);
	for (int i = 0; i < count && used < sizeof(names); i++)
		used += (size_t)snprintf(names + used, sizeof(names) - used, "%s%s", i ? ", " : "",
					 ibv_get_device_name(devices[i]));
	return ibal_set_error(-ENODEV,
			      "no device is named \"%.64s\" (verbs devices: %s%s); " SOFT_ADVICE,
			      name, names, used < sizeof(names) ? "" : "...");
}

static int require_library(void)
{
	const char *reason = WHY_MISSING(ibverbs);

	if (reason)
		return ibal_set_error(-ENODEV,
				      "there is no verbs device, because libibverbs cannot be "
				      "loaded: %s " LOAD_ADVICE "; " SOFT_ADVICE,
				      reason);
	return 0;
}

static int open_device(struct adapter *adapter, const char *name)
{
	struct ibv_device **devices;
	int count, at = 0, err = require_library();

	if (err)
		return err;
	count = get_devices(&devices);
	if (count < 0)
		return ibal_set_error(count, "cannot list the verbs devices: %s",
				      ibal__strerror(count));
	while (name && at < count && strcmp(name, ibv_get_device_name(devices[at])) != 0)
		at++;
	err = at < count ? open_found(adapter, devices[at]) : fail_to_find(name, devices, count);
	put_devices(devices);
	return err;
}

static int adopt_device(struct adapter *adapter, struct ibv_context *context, bool take_events)
{
	int err = require_library();

	if (!err)
		err = prepare(adapter, context->device, true);
	if (err)
		return err;
	adapter->context = context;
	return start(adapter, take_events);
}

static int close_device(struct adapter *adapter)
{
	struct adapter_cm_state *cm_state = adapter->cm_state;
	struct verbs_dev *dev = adapter->private;

	if (!dev)
		return 0;
	if (cm_state)
		cm_state->release(cm_state);
	ibal__ibverbs_events_stop(adapter);
	if (dev->spacer)
		ibv_destroy_cq(dev->spacer);
	/*
	 * ibv_close_device() frees the context whatever it returns, so there is nothing to retry.
	 */
	if (adapter->context && !dev->adopted)
		ibv_close_device(adapter->context);
	free(dev);
	adapter->private = NULL;
	adapter->context = NULL;
	return 0;
}

static int query_port(struct adapter *adapter, uint8_t port, struct ibv_port_attr *attr)
{
	return verbs_status(ibv_query_port(adapter->context, port, attr));
}

static int query_gid(struct adapter *adapter, uint8_t port, uint32_t index,
		     struct ibv_gid_entry *entry)
{
	return verbs_status(ibv_query_gid_ex(adapter->context, port, index, entry, 0));
}

static uint8_t active_port_of(struct ibv_context *context, uint8_t other_than)
{
	struct ibv_device_attr device;
	struct ibv_port_attr port;

	if (ibv_query_device(context, &device))
		return 0;
	for (unsigned i = 1; i <= device.phys_port_cnt; i++)
		if (i != other_than && !ibv_query_port(context, (uint8_t)i, &port) &&
		    port.state == IBV_PORT_ACTIVE)
			return (uint8_t)i;
	return 0;
}

static uint8_t find_active_port(struct adapter *adapter, uint8_t other_than,
				char name[IBAL_DEV_NAME_MAX])
{
	uint8_t port = active_port_of(adapter->context, other_than);
	struct ibv_device **devices;
	const int count = get_devices(&devices);

	snprintf(name, IBAL_DEV_NAME_MAX, "%s", adapter->info.name);
	for (int i = 0; i < count && !port; i++) {
		struct ibv_context *context;

		snprintf(name, IBAL_DEV_NAME_MAX, "%s", ibv_get_device_name(devices[i]));
		if (devices[i]->transport_type != adapter->info.transport ||
		    !strcmp(name, adapter->info.name))
			continue;
		context = ibv_open_device(devices[i]);
		if (!context)
			continue;
		port = active_port_of(context, 0);
		ibv_close_device(context);
	}
	put_devices(devices);
	return port;
}

const struct provider ibal__ibverbs_provider = {
	.list = list_devices,
	.scan = scan,
	.identify = identify,
	.watch = ibal__ibverbs_watch,
	.unwatch = ibal__ibverbs_unwatch,
	.open = open_device,
	.adopt = adopt_device,
	.close = close_device,
	.query_device = query_device,
	.query_port = query_port,
	.query_gid = query_gid,
	.find_active_port = find_active_port,
	.alloc_pd = ibal__ibverbs_alloc_pd,
	.dealloc_pd = ibal__ibverbs_dealloc_pd,
	.reg_mr = ibal__ibverbs_reg_mr,
	.reg_dmabuf_mr = ibal__ibverbs_reg_dmabuf_mr,
	.dereg_mr = ibal__ibverbs_dereg_mr,
	.alloc_mw = ibal__ibverbs_alloc_mw,
	.dealloc_mw = ibal__ibverbs_dealloc_mw,
	.open_channel = ibal__ibverbs_open_channel,
	.read_channel = ibal__ibverbs_read_channel,
	.close_channel = ibal__ibverbs_close_channel,
	.create_cq = ibal__ibverbs_create_cq,
	.resize_cq = ibal__ibverbs_resize_cq,
	.destroy_cq = ibal__ibverbs_destroy_cq,
	.moderate_cq = ibal__ibverbs_moderate_cq,
	.prepare_cq = ibal__ibverbs_prepare_cq,
	.create_srq = ibal__ibverbs_create_srq,
	.arm_srq = ibal__ibverbs_arm_srq,
	.destroy_srq = ibal__ibverbs_destroy_srq,
	.create_qp = ibal__ibverbs_create_qp,
	.modify_qp = ibal__ibverbs_modify_qp,
	.query_qp = ibal__ibverbs_query_qp,
	.destroy_qp = ibal__ibverbs_destroy_qp,
	.create_ah = ibal__ibverbs_create_ah,
	.destroy_ah = ibal__ibverbs_destroy_ah,
	.attach_mcast = ibal__ibverbs_attach_mcast,
	.detach_mcast = ibal__ibverbs_detach_mcast,
	.create_unlocked_cq = ibal__ibverbs_create_unlocked_cq,
	.alloc_parent_domain = ibal__ibverbs_alloc_parent_domain,
	.create_building_qp = ibal__ibverbs_create_building_qp,
	.dealloc_td = ibal__ibverbs_dealloc_td,
};
