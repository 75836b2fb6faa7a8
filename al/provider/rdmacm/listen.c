/* The passive side, up to the answer. */
#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/provider/rdmacm/rdmacm.h"

/*
 * The kernel does not tell a wildcard listener when a device is removed, and on rxe and siw no
 * other event reports it. So the listener binds an idle id to each device, on its own channel, just
 * to get that event.
 */
struct removal_watch {
	struct rdma_cm_id *id;
	struct removal_watch *next;
};

struct listening {
	struct rdma_cm_id *id;
	struct rdma_cm_id *twin; /* for IPv4, beside the IPv6 wildcard */
	struct removal_watch *removal_watches;
	/*
	 * The channel for the next request. It is opened first, so that if descriptors run out, the
	 * request waits in the kernel.
	 */
	struct rdma_event_channel *spare;
};

static bool has_removal_watch(const struct listening *listening, const struct ibv_context *device)
{
	for (const struct removal_watch *each = listening->removal_watches; each; each = each->next)
		if (each->id->verbs == device)
			return true;
	return false;
}

static void add_removal_watch(struct listening *listening, union cm_address address)
{
	struct removal_watch *removal_watch = NULL;
	struct rdma_cm_id *id;

	if (address.any.sa_family == AF_UNSPEC ||
	    rdma_create_id(listening->id->channel, &id, NULL, RDMA_PS_TCP))
		return;
	if (!rdma_bind_addr(id, &address.any) && id->verbs &&
	    !has_removal_watch(listening, id->verbs))
		removal_watch = malloc(sizeof(*removal_watch));
	if (!removal_watch) {
		ibal__rdmacm_destroy_id(id);
		return;
	}
	*removal_watch = (struct removal_watch){ id, listening->removal_watches };
	listening->removal_watches = removal_watch;
}

/* Listening works without them, so a failure here is no error. */
static void add_removal_watches(struct listening *listening)
{
	struct ifaddrs *list;

	if (getifaddrs(&list))
		return;
	for (const struct ifaddrs *each = list; each; each = each->ifa_next)
		if (each->ifa_addr)
			add_removal_watch(listening, ibal__address_of(each->ifa_addr));
	freeifaddrs(list);
}

/* Destroys the one with this id, or all if id is NULL. */
static void drop_removal_watches(struct listening *listening, const struct rdma_cm_id *id)
{
	for (struct removal_watch **link = &listening->removal_watches; *link;) {
		struct removal_watch *removal_watch = *link;

		if (id && removal_watch->id != id) {
			link = &removal_watch->next;
			continue;
		}
		*link = removal_watch->next;
		ibal__rdmacm_destroy_id(removal_watch->id);
		free(removal_watch);
	}
}

/* One id for both families will not do: iWARP finds no device for an IPv4 address in IPv6 form. */
static bool listen_for_ipv4(struct listening *listening, int backlog)
{
	struct sockaddr_in any = { .sin_family = AF_INET,
				   .sin_port = rdma_get_src_port(listening->id) };

	return !rdma_create_id(listening->id->channel, &listening->twin, NULL, RDMA_PS_TCP) &&
	       !rdma_bind_addr(listening->twin, (struct sockaddr *)&any) &&
	       !rdma_listen(listening->twin, backlog);
}

/*
 * RDMA_OPTION_ID_REUSEADDR would add nothing. Accepted ids hold no port, so the address is free as
 * soon as the last listener has gone, and rdma_listen() refuses a shared port even with the option.
 */
static int bind_and_listen(struct listening *listening, struct cm_port *port, int backlog)
{
	const bool both = port->address.any.sa_family == AF_INET6 &&
			  ibal__address_is_wildcard(&port->address);
	struct rdma_cm_id *id = listening->id;
	int one_family = 1, err;

	if (both)
		rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family,
				sizeof(one_family));
	if (!rdma_bind_addr(id, &port->address.any) && !rdma_listen(id, backlog) &&
	    (!both || listen_for_ipv4(listening, backlog)))
		return 0;
	err = errno;
	if (err == ENODEV || err == EADDRNOTAVAIL)
		return ibal_set_error(-EADDRNOTAVAIL,
				      "cannot listen on %s: no verbs device has that address",
				      ibal__address_text(&port->address).text);
	return ibal_set_error(-err, "cannot listen on %s: %s",
			      ibal__address_text(&port->address).text, ibal__strerror(-err));
}

static void free_listening(struct listening *listening)
{
	drop_removal_watches(listening, NULL);
	if (listening->twin)
		ibal__rdmacm_destroy_id(listening->twin);
	if (listening->id)
		ibal__rdmacm_close_id(listening->id);
	if (listening->spare)
		rdma_destroy_event_channel(listening->spare);
	free(listening);
}

int ibal__rdmacm_listen(struct cm_port *port, int backlog)
{
	struct listening *listening = calloc(1, sizeof(*listening));
	int err;

	if (!listening)
		return ibal_set_error(-ENOMEM, "no memory for a listener");
	err = ibal__rdmacm_open_id(&listening->id);
	if (!err)
		err = bind_and_listen(listening, port, backlog);
	if (err) {
		free_listening(listening);
		return err;
	}
	if (ibal__address_is_wildcard(&port->address))
		add_removal_watches(listening);

	ibal__address_set_port(&port->address, ntohs(rdma_get_src_port(listening->id)));
	snprintf(port->device, sizeof(port->device), "%s", ibal__rdmacm_device_name(listening->id));
	port->fd = listening->id->channel->fd;
	port->private = listening;
	return 0;
}

static int adopt_request(struct listening *listening, const struct rdmacm_event *event,
			 struct cm_request *request)
{
	struct rdmacm_request *native = malloc(sizeof(*native));
	struct rdma_cm_id *id = event->id;

	if (!native || rdma_migrate_id(id, listening->spare)) {
		ibal__rdmacm_refuse(id, NULL);
		ibal__rdmacm_destroy_id(id);
		free(native);
		return -ECONNABORTED;
	}
	listening->spare = NULL;
	*native = (struct rdmacm_request){
		.id = id,
		.initiator_depth = event->initiator_depth,
		.responder_resources = event->responder_resources,
	};
	request->fd = id->channel->fd;
	request->private = native;
	request->local = ibal__address_of(rdma_get_local_addr(id));
	request->peer = ibal__address_of(rdma_get_peer_addr(id));
	snprintf(request->device, sizeof(request->device), "%s", ibal__rdmacm_device_name(id));
	request->port = id->port_num;
	request->data = event->data;
	return 0;
}

int ibal__rdmacm_take(struct cm_port *port, struct cm_request *request)
{
	struct listening *listening = port->private;
	struct sigpipe_shield shield;
	struct rdmacm_event event;
	int err = listening->spare ? 0 : ibal__rdmacm_open_channel(&listening->spare);

	if (err)
		/* to the caller, -ENODEV means a named device */
		return err == -ENODEV ? -ENOENT : err;
	/* librdmacm itself rejects a request that it has no memory for. */
	shield = ibal__sigpipe_raise_shield(true);
	err = ibal__rdmacm_next_event(listening->id->channel, &event);
	ibal__sigpipe_lower_shield(shield);
	port->why = err == -EACCES ? RDMACM_DENIED : NULL;
	if (err)
		return err;
	if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
		return adopt_request(listening, &event, request);
	/* Ignore ADDR_CHANGE on the other ids: a wildcard listens on every device already. */
	if (event.type == RDMA_CM_EVENT_ADDR_CHANGE && event.id == listening->id)
		return -EREMCHG;
	if (event.type != RDMA_CM_EVENT_DEVICE_REMOVAL)
		return -ECONNABORTED;
	snprintf(request->device, sizeof(request->device), "%s",
		 ibal__rdmacm_device_name(event.id));
	request->removed_index =
		event.id->verbs ? ibv_get_device_index(event.id->verbs->device) : -1;
	drop_removal_watches(listening, event.id);
	return -ENODEV;
}

/* The kernel itself extends a wildcard to a new device. */
void ibal__rdmacm_refresh(struct cm_port *port)
{
	if (ibal__address_is_wildcard(&port->address))
		add_removal_watches(port->private);
}

void ibal__rdmacm_unlisten(struct cm_port *port)
{
	free_listening(port->private);
}

void ibal__rdmacm_reject(struct cm_request *request, const struct cm_data *data)
{
	struct rdmacm_request *native = request->private;

	ibal__rdmacm_refuse(native->id, data);
	ibal__rdmacm_close_id(native->id);
	free(native);
}
