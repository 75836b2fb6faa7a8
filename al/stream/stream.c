/* Making a stream, and the exchange of hellos. */
#include <string.h>

#include "al/stream/stream.h"

#define DEFAULT_WINDOW (UINT32_C(256) << 10)
#define DEFAULT_THRESHOLD ((size_t)512 << 10)
#define DEFAULT_CLOSE_TIMEOUT_MS 10000
#define DEFAULT_CONNECT_TIMEOUT_MS 20000

static void run_courier(void *arg, unsigned reasons)
{
	(void)reasons;
	stream_lock(arg);
	ibal__stream_deliver_and_leave(arg);
}

static void run_clock(void *arg, unsigned reasons)
{
	struct stream *stream = arg;

	(void)reasons;
	stream_lock(stream);
	ibal_task_set_timer(&stream->clock, ibal__stream_tick(stream));
	ibal__stream_leave(stream);
}

static int check(const struct ibal_stream_attr *attr, const ibal_stream_t *handle)
{
	uint32_t window = attr->window;

	if (!handle)
		return stream_fail_null("creating a stream", "stream");
	if (window && (window < IBAL_STREAM_MIN_WINDOW || window > IBAL_STREAM_MAX_WINDOW ||
		       (window & (window - 1))))
		return ibal_set_error(
			-EINVAL,
			"cannot create a stream with a window of %u bytes: give a power of two from %d to %d",
			window, IBAL_STREAM_MIN_WINDOW, IBAL_STREAM_MAX_WINDOW);
	if (attr->conn.private_data_len > IBAL_STREAM_MAX_PRIVATE_DATA)
		return ibal_set_error(-EMSGSIZE,
				      "cannot send %zu bytes of private data: a stream carries %d",
				      attr->conn.private_data_len, IBAL_STREAM_MAX_PRIVATE_DATA);
	if (attr->conn.private_data_len && !attr->conn.private_data)
		return ibal_set_error(-EINVAL, "cannot send %zu bytes of private data from NULL",
				      attr->conn.private_data_len);
	return 0;
}

static void fill_defaults(struct ibal_stream_attr *attr)
{
	if (!attr->window)
		attr->window = DEFAULT_WINDOW;
	if (!attr->zero_copy_threshold)
		attr->zero_copy_threshold = DEFAULT_THRESHOLD;
	if (!attr->close_timeout_ms)
		attr->close_timeout_ms = DEFAULT_CLOSE_TIMEOUT_MS;
	if (!attr->conn.timeout_ms)
		attr->conn.timeout_ms = DEFAULT_CONNECT_TIMEOUT_MS;
}

static int make(ibal_pd_t pd, const struct ibal_stream_attr *attr, const ibal_stream_t *handle,
		struct stream **made)
{
	static const struct ibal_stream_attr defaults;
	struct stream *stream;
	void *state;
	int err;

	attr = attr ? attr : &defaults;
	err = check(attr, handle);
	if (!err)
		err = ibal_obj_new(&ibal__stream_class, &pd.obj, 1, &attr->obj, &state);
	if (err)
		return err;
	stream = state;
	stream->handle.obj = ibal_obj_handle(stream);
	stream->pd = pd;
	stream->attr = *attr;
	fill_defaults(&stream->attr);
	stream->protocol.window = stream->attr.window;
	pthread_mutex_init(&stream->lock, NULL);
	ibal__ops_init(&stream->ops);
	ibal_task_init(&stream->courier, stream, 0, run_courier, stream);
	ibal_task_init(&stream->clock, stream, IBAL_TASK_WHILE_CLOSING, run_clock, stream);
	*made = stream;
	return 0;
}

/* Makes the QP and posts its receives. conn then carries the hello, which is put in bytes. */
static int prepare(struct stream *stream, struct ibal_conn_attr *conn, uint8_t *bytes)
{
	int err = ibal__stream_link_open(stream);
	const struct wire_hello hello = {
		.window = stream->attr.window,
		.takes_offers = stream->attr.zero_copy_threshold != IBAL_STREAM_ALWAYS_COPY,
		.wants_probes = stream->lends_loosely,
		.ring_key = stream->inbox_key,
		.ring_address = (uintptr_t)stream->inbox,
		.user_data = stream->attr.conn.private_data,
		.user_length = stream->attr.conn.private_data_len,
	};

	if (err)
		return err;
	*conn = stream->attr.conn;
	conn->private_data = bytes;
	conn->private_data_len = ibal__wire_put_hello(bytes, &hello);
	stream_lock(stream);
	ibal__stream_pump(stream);
	if (stream->phase == PHASE_ENDED)
		err = ibal_set_error(stream->ending.status == -EIO ? -EIO : -ESTALE,
				     "cannot create the stream: %s", stream->why);
	stream_unlock(stream);
	return err;
}

static int conclude(struct stream *stream, int err, ibal_stream_t *handle)
{
	if (!err)
		return ibal_obj_commit(stream, &handle->obj);
	ibal_obj_abort(stream);
	return err;
}

/* size bytes of stream->private_data hold the hello. */
static int meet(struct stream *stream, size_t size, char *why)
{
	int err = ibal__wire_get_hello(stream->private_data, size, &stream->peer, why);

	if (!err)
		stream->protocol.window = min_u32(stream->attr.window, stream->peer.window);
	return err;
}

int ibal_stream_connect(ibal_pd_t pd, const struct sockaddr *peer,
			const struct ibal_stream_attr *attr, ibal_stream_t *stream)
{
	uint8_t hello[IBAL_PORTABLE_PRIVATE_DATA];
	struct ibal_conn_attr conn;
	struct stream *made;
	int err = make(pd, attr, stream, &made);

	if (err)
		return err;
	err = prepare(made, &conn, hello);
	if (!err)
		err = ibal_qp_connect(made->qp, peer, &conn);
	return conclude(made, err, stream);
}

/* The refusal carries a hello, from which a peer of another version can tell what is wrong. */
static int vet(struct stream *stream, ibal_connreq_t request)
{
	uint8_t hello[IBAL_PORTABLE_PRIVATE_DATA];
	struct ibal_conn_attr refusal = { .private_data = hello };
	char why[WIRE_WHY_SIZE];
	struct ibal_peer peer;
	int err = ibal_connreq_get_peer(request, &peer, stream->private_data,
					sizeof(stream->private_data));

	if (err)
		return err;
	if (!stream->attr.port)
		stream->attr.port = peer.port;
	err = meet(stream, peer.private_data_len, why);
	if (!err)
		return 0;
	refusal.private_data_len =
		ibal__wire_put_hello(hello, &(struct wire_hello){ .window = stream->attr.window });
	ibal_connreq_reject(request, &refusal);
	return ibal_set_error(err, "cannot accept: %s", why);
}

int ibal_stream_accept(ibal_pd_t pd, ibal_connreq_t request, const struct ibal_stream_attr *attr,
		       ibal_stream_t *stream)
{
	uint8_t hello[IBAL_PORTABLE_PRIVATE_DATA];
	struct ibal_conn_attr conn;
	struct stream *made;
	int err = make(pd, attr, stream, &made);

	if (err)
		return err;
	made->accepted = true;
	err = vet(made, request);
	if (!err)
		err = prepare(made, &conn, hello);
	if (!err)
		err = ibal_qp_accept(made->qp, request, &conn);
	return conclude(made, err, stream);
}

int ibal_stream_get_private_data(const struct ibal_peer *peer, const void **data)
{
	char why[WIRE_WHY_SIZE];
	struct wire_hello hello;
	int err;

	if (!peer)
		return stream_fail_null(__func__, "peer");
	err = ibal__wire_get_hello(peer->private_data, peer->private_data_len, &hello, why);
	if (err)
		return ibal_set_error(err, "%s", why);
	if (data)
		*data = hello.user_data;
	return (int)hello.user_length;
}

static size_t keep_private_data(struct stream *stream, const struct ibal_event *event)
{
	size_t size = min_size(event->private_data_len, sizeof(stream->private_data));

	if (size)
		memcpy(stream->private_data, event->private_data, size);
	return size;
}

void ibal__stream_connected(struct stream *stream, const struct ibal_event *event)
{
	char why[WIRE_WHY_SIZE];
	int err;

	if (stream->accepted) {
		stream->phase = PHASE_GREETING;
		ibal__stream_set_alarm(stream, ALARM_GREETING, stream->attr.conn.timeout_ms);
		return;
	}
	err = meet(stream, keep_private_data(stream, event), why);
	if (err) {
		ibal__stream_end(stream, err, "%s", why);
		return;
	}
	stream->phase = PHASE_OPEN;
	stream->connected_due = true;
	ibal__stream_greet(stream);
}

static void connect_failed(struct stream *stream, const struct ibal_event *event)
{
	size_t size = keep_private_data(stream, event);
	char why[WIRE_WHY_SIZE];

	if (meet(stream, size, why) == -EPROTONOSUPPORT) {
		ibal__stream_end(stream, -EPROTONOSUPPORT, "%s", why);
		return;
	}
	stream->ending.private_data = size ? stream->private_data : NULL;
	stream->ending.private_data_len = size;
	stream->ending.reject_reason = event->reject_reason;
	ibal__stream_end(stream, event->status, "cannot connect: %s",
			 strerror_r(-event->status, why, sizeof(why)));
}

/* However the QP has ended, the stream's end is orderly only if the peer has said so. */
void ibal__stream_disconnected(struct stream *stream, const struct ibal_event *event)
{
	char text[WIRE_WHY_SIZE];

	if (stream->protocol.bye_received) {
		ibal__stream_end(stream, 0, "closed");
		return;
	}
	stream->ending.wc_status = event->wc_status;
	if (!event->status) {
		ibal__stream_end(stream, -ECONNRESET,
				 "the peer went away without closing the stream");
	} else if (event->status != -EIO && stream->phase == PHASE_CONNECTING) {
		connect_failed(stream, event);
	} else if (event->status != -EIO) {
		ibal__stream_end(stream, event->status, "the connection was lost: %s",
				 strerror_r(-event->status, text, sizeof(text)));
	} else if (event->wc_status == IBV_WC_LOC_LEN_ERR) {
		ibal__stream_end(stream, -EPROTO, "the peer sent a message of more than %d bytes",
				 WIRE_MESSAGE_SIZE);
	} else {
		ibal__stream_end(stream, -EIO, "the connection failed: %s",
				 ibv_wc_status_str(event->wc_status));
	}
}
