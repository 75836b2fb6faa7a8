/* Ids, their channels and their events. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/provider/ibverbs/ibverbs.h"
#include "al/provider/rdmacm/rdmacm.h"

/*
 * librdmacm keeps its own context open on each device, and the kernel's removal waits for that. It
 * closes the context with the device's last id, but only if the devices have been listed since the
 * removal.
 */
static void notice_removal(void)
{
	struct ibv_context **list = rdma_get_devices(NULL);

	if (list)
		rdma_free_devices(list);
}

int ibal__rdmacm_open_channel(struct rdma_event_channel **channel)
{
	struct rdma_event_channel *opened = rdma_create_event_channel();
	int err;

	if (!opened)
		return errno ? -errno : -ENODEV;
	if (fcntl(opened->fd, F_SETFL, O_NONBLOCK)) {
		err = -errno;
		rdma_destroy_event_channel(opened);
		return err;
	}
	/*
	 * librdmacm's context outlives the ids, and without an id it would not learn of a removal.
	 */
	ibal__after_removal = notice_removal;
	*channel = opened;
	return 0;
}

int ibal__rdmacm_open_id(struct rdma_cm_id **id)
{
	struct rdma_event_channel *channel = NULL;
	int err = ibal__rdmacm_open_channel(&channel);

	if (err == -ENODEV || err == -ENOENT)
		return ibal_set_error(-ENODEV,
				      "cannot open the RDMA connection manager: it needs a "
				      "verbs device and the kernel module rdma_ucm");
	if (err)
		return ibal_set_error(err, "cannot open the RDMA connection manager: %s",
				      ibal__strerror(err));
	if (rdma_create_id(channel, id, NULL, RDMA_PS_TCP)) {
		err = -errno;
		rdma_destroy_event_channel(channel);
		return ibal_set_error(err, "cannot create an rdma_cm id: %s", ibal__strerror(err));
	}
	return 0;
}

/* Destroying a listening id also rejects the requests that have not been read. */
void ibal__rdmacm_destroy_id(struct rdma_cm_id *id)
{
	const struct sigpipe_shield shield = ibal__sigpipe_raise_shield(true);

	rdma_destroy_id(id);
	ibal__sigpipe_lower_shield(shield);
}

/* It fails only if the peer or the device has gone, and then there is nobody to tell. */
void ibal__rdmacm_refuse(struct rdma_cm_id *id, const struct cm_data *data)
{
	const struct sigpipe_shield shield = ibal__sigpipe_raise_shield(true);

	rdma_reject(id, data ? data->bytes : NULL, data ? (uint8_t)data->length : 0);
	ibal__sigpipe_lower_shield(shield);
}

void ibal__rdmacm_close_id(struct rdma_cm_id *id)
{
	struct rdma_event_channel *channel = id->channel;

	ibal__rdmacm_destroy_id(id);
	rdma_destroy_event_channel(channel);
}

int ibal__rdmacm_next_event(struct rdma_event_channel *channel, struct rdmacm_event *event)
{
	const struct rdma_conn_param *param;
	struct rdma_cm_event *native;

	if (rdma_get_cm_event(channel, &native))
		return errno ? -errno : -EIO;
	param = &native->param.conn;
	event->type = native->event;
	event->status = native->status;
	event->id = native->id;
	event->initiator_depth = param->initiator_depth;
	event->responder_resources = param->responder_resources;
	event->data.length = param->private_data ? param->private_data_len : 0;
	if (event->data.length)
		memcpy(event->data.bytes, param->private_data, event->data.length);
	rdma_ack_cm_event(native);

	if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		notice_removal();
	return 0;
}

const char *ibal__rdmacm_device_name(const struct rdma_cm_id *id)
{
	return id->verbs ? ibv_get_device_name(id->verbs->device) : "";
}

int ibal__rdmacm_device_at(const union cm_address *local, char name[IBAL_DEV_NAME_MAX],
			   uint8_t *port)
{
	union cm_address address = *local;
	struct rdma_cm_id *id = NULL;
	int err = ibal__rdmacm_open_id(&id);

	if (!id)
		return err;
	if (rdma_bind_addr(id, &address.any) || !id->verbs) {
		err = ibal_set_error(-ENODEV, "no verbs device has the local address %s",
				     ibal__address_text(local).text);
	} else {
		snprintf(name, IBAL_DEV_NAME_MAX, "%s", ibal__rdmacm_device_name(id));
		*port = id->port_num;
	}
	ibal__rdmacm_close_id(id);
	return err;
}
