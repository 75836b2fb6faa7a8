/* The stream as an object: its class, and the calls that create one. */
#include "al/stream/stream.h"

#define DEFAULT_WINDOW (UINT32_C(256) << 10)
#define DEFAULT_THRESHOLD ((size_t)512 << 10)
#define DEFAULT_CLOSE_TIMEOUT_MS 10000
#define DEFAULT_CONNECT_TIMEOUT_MS 20000

static void closing(void *state)
{
	struct stream *stream = state;

	stream_lock(stream);
	stream->closing = true;
	stream->shut = true;
	stream->protocol.in.quitting = true;
	ibal__stream_stop_all(stream, &stream->ops.writes, -ECANCELED);
	ibal__stream_stop_all(stream, &stream->ops.reads, -ECANCELED);
	if (stream->phase == PHASE_OPEN)
		stream_start_timer(stream, TIMER_CLOSE, stream->attr.close_timeout_ms);
	else
		ibal__stream_end(stream, -ECONNABORTED, "destroyed before it was connected");
	ibal__stream_leave(stream);
}

/* Tasks no longer run during teardown, so this hook also services the stream's timers. */
static int teardown(void *state)
{
	struct stream *stream = state;
	struct ibal_io io;
	bool lingers;
	int delay_ms;

	stream_lock(stream);
	delay_ms = ibal__stream_tick(stream);
	ibal__stream_pump(stream);
	while (ibal__op_take(&stream->ops, &io)) {
		stream_unlock(stream);
		if (stream->attr.on_reclaim)
			stream->attr.on_reclaim(&io, ibal_obj_context(stream));
		stream_lock(stream);
	}
	lingers = stream->has_cq;
	stream_unlock(stream);
	if (lingers)
		return ibal_obj_wait(stream, delay_ms, "its connection to close");
	/* If on_log throws, this hook runs again. */
	if (stream->ending.status && !stream->close_logged) {
		stream->close_logged = true;
		ibal_log(stream, IBAL_LOG_INFO,
			 "closed before the peer confirmed that it had all the data: %s",
			 stream->why);
	}
	return 0;
}

static void release(void *state)
{
	struct stream *stream = state;

	ibal__ops_free_spares(&stream->ops, 0);
	ibal__stream_unmap(stream);
	pthread_mutex_destroy(&stream->lock);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	static const char *const phases[] = { "connecting", "greeting", "open", "ended" };
	struct stream *stream = state;
	const struct protocol *protocol = &stream->protocol;

	stream_lock(stream);
	ibal_dump_string(dumper, "phase", phases[stream->phase]);
	if (stream->ending.status)
		ibal_dump_string(dumper, "cause", stream->why);
	ibal_dump_number(dumper, "operations", stream->ops.outstanding);
	ibal_dump_number(dumper, "written", stream->counters.written);
	ibal_dump_number(dumper, "read", stream->counters.read);
	ibal_dump_number(dumper, "credit", protocol_room(protocol));
	ibal_dump_number(dumper, "unread", protocol_unread(protocol));
	ibal_dump_number(dumper, "offers", protocol_open_offers(protocol));
	ibal_dump_number(dumper, "end_sent", protocol->out.ended);
	ibal_dump_number(dumper, "end_received", protocol->in.ended);
	stream_unlock(stream);
}

const struct ibal_class ibal__stream_class = {
	.name = "stream",
	.size = sizeof(struct stream),
	.closing = closing,
	.teardown = teardown,
	.release = release,
	.dump = dump,
};

static void run_delivery(void *arg, unsigned reasons)
{
	(void)reasons;
	stream_lock(arg);
	ibal__stream_deliver_and_leave(arg);
}

static void run_timers(void *arg, unsigned reasons)
{
	struct stream *stream = arg;

	(void)reasons;
	stream_lock(stream);
	ibal_task_set_timer(&stream->timer_task, ibal__stream_tick(stream));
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
	stream->recvs_posted = STREAM_RECVS;
	pthread_mutex_init(&stream->lock, NULL);
	ibal__ops_init(&stream->ops);
	ibal_task_init(&stream->delivery_task, stream, 0, run_delivery, stream);
	ibal_task_init(&stream->timer_task, stream, IBAL_TASK_WHILE_CLOSING, run_timers, stream);
	*made = stream;
	return 0;
}

/* Creates the QP and posts its receives. Writes the hello to bytes, and points conn at it. */
static int prepare(struct stream *stream, struct ibal_conn_attr *conn, uint8_t *bytes)
{
	int err = ibal__stream_link_open(stream);
	const struct wire_hello hello = {
		.window = stream->attr.window,
		.takes_offers = stream->attr.zero_copy_threshold != IBAL_STREAM_ALWAYS_COPY,
		.wants_probes = stream->sends_after_dereg,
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
	return 0;
}

static void abort_uncommitted(struct stream *const *stream)
{
	if (!*stream)
		return;
	ibal__stream_link_discard(*stream);
	ibal_obj_abort(*stream);
}

static int commit(struct stream **made, ibal_stream_t *handle)
{
	struct stream *stream = *made;

	*made = NULL;
	return ibal_obj_commit(stream, &handle->obj);
}

int ibal_stream_connect(ibal_pd_t pd, const struct sockaddr *peer,
			const struct ibal_stream_attr *attr, ibal_stream_t *stream)
{
	uint8_t hello[IBAL_PORTABLE_PRIVATE_DATA];
	struct ibal_conn_attr conn;
	struct stream *made ON_EXIT(abort_uncommitted) = NULL;
	int err = make(pd, attr, stream, &made);

	if (err)
		return err;
	err = prepare(made, &conn, hello);
	if (!err)
		err = ibal_qp_connect(made->qp, peer, &conn);
	return err ? err : commit(&made, stream);
}

/* A rejection carries our hello, so that a peer with another protocol version can report why. */
static int check_request(struct stream *stream, ibal_connreq_t request)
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
	err = ibal__stream_parse_hello(stream, peer.private_data_len, why);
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
	struct stream *made ON_EXIT(abort_uncommitted) = NULL;
	int err = make(pd, attr, stream, &made);

	if (err)
		return err;
	made->accepted = true;
	err = check_request(made, request);
	if (!err)
		err = prepare(made, &conn, hello);
	if (!err)
		err = ibal_qp_accept(made->qp, request, &conn);
	return err ? err : commit(&made, stream);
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
