/*
 * Connection requests. Each is answered exactly once: by the user, or else rejected when it closes.
 */
#include "al/cm/connreq.h"

#include <errno.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/dev.h"

static const struct cm_data no_data;

static void connreq_closing(void *state)
{
	struct connreq *request = state;
	struct backlog *backlog = request->backlog;

	if (!request->answered)
		request->provider->reject(&request->native, &no_data);
	if (atomic_fetch_sub(&backlog->pending, 1) >= backlog->limit)
		ibal_task_defer(backlog->task);
}

static void connreq_release(void *state)
{
	struct connreq *request = state;

	pthread_mutex_destroy(&request->lock);
}

static struct address_text peer_text(const struct connreq *request)
{
	const union cm_address peer =
		ibal__address_of((const struct sockaddr *)&request->peer.address);

	return ibal__address_text(&peer);
}

static void connreq_dump(void *state, struct ibal_dumper *dumper)
{
	ibal_dump_string(dumper, "peer", peer_text(state).text);
}

static const struct ibal_class connreq_class = {
	.name = "connreq",
	.size = sizeof(struct connreq),
	.closing = connreq_closing,
	.release = connreq_release,
	.dump = connreq_dump,
};

static void check_deadline(void *arg, unsigned reasons)
{
	struct connreq *request = arg;

	(void)reasons;
	if (!deadline_expired(&request->deadline))
		ibal_task_set_timer(&request->timer, deadline_next_ms(&request->deadline));
	else if (!ibal_destroy(ibal_obj_handle(request)))
		ibal_log(request, IBAL_LOG_INFO, "rejects %s: nobody answered within %d ms",
			 peer_text(request).text, request->backlog->timeout_ms);
}

static uint8_t within_limit(uint32_t depth, int limit)
{
	return (uint8_t)min_u32(min_u32(depth, (uint32_t)limit), UINT8_MAX);
}

static void describe_depths(struct connreq *request)
{
	const struct dev *dev = container_of(request->adapter, struct dev, adapter);
	const struct cm_depths depths =
		request->provider->read_depths(&request->native, request->adapter);

	request->peer.initiator_depth =
		within_limit(depths.initiator_depth, dev->limits.max_qp_init_rd_atom);
	request->peer.responder_resources =
		within_limit(depths.responder_resources, dev->limits.max_qp_rd_atom);
}

static void describe(struct connreq *request, ibal_obj_t dev)
{
	const union cm_address peer = ibal__address_of(&request->native.peer.any);
	const union cm_address local = ibal__address_of(&request->native.local.any);

	request->data = request->native.data;
	ibal__address_export(&peer, &request->peer.address);
	ibal__address_export(&local, &request->peer.local);
	request->peer.dev.obj = dev;
	request->peer.port = request->native.port;
	request->peer.private_data = request->data.length ? request->data.bytes : NULL;
	request->peer.private_data_len = request->data.length;
}

static int connreq_new(ibal_obj_t listener, ibal_obj_t device, struct connreq **request)
{
	const ibal_obj_t parents[] = { listener, device };
	struct dev *dev;
	int err = ibal_pin_as(device, &ibal__dev_class, (void **)&dev);

	if (err)
		return err;
	err = ibal_obj_new(&connreq_class, parents, ARRAY_SIZE(parents), NULL, (void **)request);
	if (!err)
		(*request)->adapter = &dev->adapter;
	ibal_unpin(device);
	return err;
}

int ibal__connreq_create(struct backlog *backlog, ibal_obj_t device,
			 const struct cm_provider *provider, const struct cm_request *native,
			 ibal_obj_t *handle, const struct ibal_peer **peer)
{
	struct connreq *request;
	const int err = connreq_new(backlog->listener, device, &request);

	if (err)
		return err;
	request->backlog = backlog;
	request->provider = provider;
	request->native = *native;
	describe(request, device);
	describe_depths(request);
	pthread_mutex_init(&request->lock, NULL);
	request->deadline = deadline_after(backlog->timeout_ms);
	ibal_task_init(&request->timer, request, 0, check_deadline, request);
	ibal_task_set_timer(&request->timer, deadline_next_ms(&request->deadline));
	backlog->pending++;
	*peer = &request->peer;
	*handle = ibal_obj_handle(request);
	/* If it fails, the closing hook rejects the request, and the handle is stale. */
	(void)!ibal_obj_commit(request, handle);
	return 0;
}

int ibal__connreq_claim(ibal_connreq_t handle, struct connreq **request)
{
	int err = ibal_pin_as(handle.obj, &connreq_class, (void **)request);

	if (err)
		return err;
	pthread_mutex_lock(&(*request)->lock);
	if (!(*request)->answered)
		return 0;
	err = ibal_set_error(-ESTALE, "%s has been answered", ibal_obj_name(*request));
	ibal__connreq_release(*request, false);
	return err;
}

void ibal__connreq_release(struct connreq *request, bool answered)
{
	const ibal_obj_t handle = ibal_obj_handle(request);

	request->answered |= answered;
	pthread_mutex_unlock(&request->lock);
	if (answered)
		ibal_destroy(handle);
	ibal_unpin(handle);
}

int ibal__cm_import_data(const struct ibal_conn_attr *attr, const struct cm_provider *provider,
			 const struct adapter *adapter, enum cm_message message,
			 struct cm_data *data)
{
	static const char *const names[] = {
		[CM_CONNECT] = "a connect",
		[CM_ACCEPT] = "an accept",
		[CM_REJECT] = "a reject",
	};
	const size_t limit = provider->max_private_data(adapter, message);

	data->length = attr ? attr->private_data_len : 0;
	if (!data->length)
		return 0;
	if (data->length > limit)
		return ibal_set_error(-EMSGSIZE,
				      "cannot send %zu bytes of private data: %s on %s carries %zu",
				      data->length, names[message], adapter->info.name, limit);
	if (!attr->private_data)
		return ibal_set_error(-EINVAL, "private_data is NULL, but private_data_len is %zu",
				      data->length);
	memcpy(data->bytes, attr->private_data, data->length);
	return 0;
}

int ibal_connreq_reject(ibal_connreq_t request, const struct ibal_conn_attr *attr)
{
	struct connreq *state;
	struct cm_data data;
	int err = ibal__connreq_claim(request, &state);

	if (err)
		return err;
	err = ibal__cm_import_data(attr, state->provider, state->adapter, CM_REJECT, &data);
	if (!err)
		state->provider->reject(&state->native, &data);
	ibal__connreq_release(state, !err);
	return err;
}

static int copy_peer(const struct connreq *request, struct ibal_peer *peer, void *buffer,
		     size_t room)
{
	const size_t length = min_size(room, request->data.length);

	if (!peer || (room && !buffer))
		return ibal__fail_null("ibal_connreq_get_peer", peer ? "buffer" : "peer");
	*peer = request->peer;
	peer->private_data = length ? memcpy(buffer, request->data.bytes, length) : NULL;
	peer->private_data_len = length;
	return 0;
}

int ibal_connreq_get_peer(ibal_connreq_t request, struct ibal_peer *peer, void *buffer, size_t room)
{
	struct connreq *state;
	int err = ibal_pin_as(request.obj, &connreq_class, (void **)&state);

	if (err)
		return err;
	err = copy_peer(state, peer, buffer, room);
	ibal_unpin(request.obj);
	return err;
}
