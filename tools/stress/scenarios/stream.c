/*
 * Byte streams that any thread writes, reads, cancels, reaps, shuts and destroys. Every stream
 * carries the same pattern, and each buffer is freed the moment that it comes back.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/fabric.h"

#define DEPTH 8
#define MAX_LENGTH 24000

enum direction {
	READS,
	WRITES
};

struct flow {
	uint8_t *buffers[DEPTH]; /* by id; NULL if that entry is free */
	uint64_t posted, bytes;
	unsigned outstanding;
};

struct stream {
	struct node node;
	atomic_bool in_callback, connected, ended;
	pthread_mutex_t lock;
	struct flow flows[2];
	uint64_t queued; /* the pattern's offset for the next write */
	bool cancelling; /* that offset is then unknown until all writes have completed */
	bool at_end;
};

static void finish(struct node *node)
{
	struct stream *stream = (struct stream *)node;

	if (stream->flows[READS].outstanding || stream->flows[WRITES].outstanding)
		fail("a stream was destroyed, and some of its operations never came back");
	pthread_mutex_destroy(&stream->lock);
}

static struct kind streams = {
	.name = "stream",
	.size = sizeof(struct stream),
	.table_size = 12,
	.limit = 24,
	.finish = finish,
};

static struct kind stream_listeners = { .name = "listener", .size = sizeof(struct node) };
static struct sockaddr_storage listen_address;

static ibal_stream_t handle_of(const struct node *node)
{
	return (ibal_stream_t){ node->handle.obj };
}

static uint8_t pattern(uint64_t offset)
{
	return (uint8_t)(offset * UINT64_C(0x9e3779b97f4a7c15) >> 56);
}

static void check_read(struct stream *stream, const uint8_t *buffer, const struct ibal_io *io)
{
	uint64_t offset = stream->flows[READS].bytes;

	for (size_t i = 0; i < io->bytes; i++) {
		if (buffer[i] != pattern(offset + i) || stream->at_end)
			fail("byte %ju of a stream is wrong, or follows its end",
			     (uintmax_t)(offset + i));
	}
	stream->at_end |= !io->bytes && !io->status;
	tally(TALLY_PAYLOADS, io->bytes != 0);
}

static void take_back(struct stream *stream, const struct ibal_io *io)
{
	struct flow *flow = &stream->flows[io->is_write];
	uint8_t **buffer = &flow->buffers[io->id / 2 % DEPTH];

	pthread_mutex_lock(&stream->lock);
	if (!*buffer || io->id % 2 != io->is_write)
		fail("a stream's operation %ju came back twice, or was never posted",
		     (uintmax_t)io->id);
	if (!io->is_write)
		check_read(stream, *buffer, io);
	free(*buffer);
	*buffer = NULL;
	flow->bytes += io->bytes;
	if (--flow->outstanding == 0 && io->is_write) {
		stream->queued = flow->bytes;
		stream->cancelling = false;
	}
	pthread_mutex_unlock(&stream->lock);
	tally(TALLY_REQUESTS, 1);
}

static void submit(struct stream *stream, enum direction direction, uint8_t **buffer)
{
	size_t length = 1 + random_below(one_in(4) ? MAX_LENGTH : 500);
	size_t cut = one_in(2) ? 0 : random_below((unsigned)length);
	uint8_t *bytes = allocate(length);
	const struct iovec iov[] = { { bytes, cut }, { bytes + cut, length - cut } };
	struct flow *flow = &stream->flows[direction];
	int err;

	for (size_t i = 0; direction == WRITES && i < length; i++)
		bytes[i] = pattern(stream->queued + i);
	err = (direction == WRITES ? ibal_stream_write : ibal_stream_read)(
		handle_of(&stream->node), iov, 2, flow->posted * 2 + direction);
	if ((direction == WRITES && (err == -EPIPE || err == -ENOTCONN)) ||
	    !succeeded(err, "posting to a stream")) {
		free(bytes);
		return;
	}
	*buffer = bytes;
	flow->posted++;
	flow->outstanding++;
	stream->queued += direction == WRITES ? length : 0;
}

static void post(struct node *node)
{
	struct stream *stream = (struct stream *)node;
	enum direction direction = random_below(2);
	struct flow *flow = &stream->flows[direction];

	pthread_mutex_lock(&stream->lock);
	if (!flow->buffers[flow->posted % DEPTH] &&
	    !(direction == WRITES ? stream->cancelling : stream->at_end))
		submit(stream, direction, &flow->buffers[flow->posted % DEPTH]);
	pthread_mutex_unlock(&stream->lock);
}

/* Newest first, so that the writes leave no hole in the pattern. */
static void cancel(struct node *node)
{
	struct stream *stream = (struct stream *)node;
	enum direction direction = random_below(2);
	const struct flow *flow = &stream->flows[direction];

	pthread_mutex_lock(&stream->lock);
	stream->cancelling |= direction == WRITES && flow->outstanding;
	for (uint64_t back = 1; back <= DEPTH && back <= flow->posted; back++) {
		int err =
			ibal_stream_cancel(handle_of(node), (flow->posted - back) * 2 + direction);

		/*
		 * If the stream closes midway through this loop, it may still send the uncancelled
		 * writes.
		 */
		if (err != -ENOENT && !succeeded(err, "ibal_stream_cancel"))
			break;
	}
	pthread_mutex_unlock(&stream->lock);
}

static struct stream *enter(void *context, ibal_obj_t obj)
{
	struct stream *stream = callback_enter(context, obj);

	if (atomic_exchange(&stream->in_callback, true))
		fail("two callbacks of one stream overlap");
	return stream;
}

static void leave(struct stream *stream)
{
	inject_action();
	stream->in_callback = false;
	callback_leave(&stream->node);
}

static void on_io(ibal_stream_t handle, const struct ibal_io *io, void *context)
{
	struct stream *stream = enter(context, handle.obj);

	take_back(stream, io);
	if (!io->status && !world.over && !one_in(4))
		post(&stream->node);
	leave(stream);
}

static void on_reclaim(const struct ibal_io *io, void *context)
{
	struct stream *stream = teardown_enter(context);

	take_back(stream, io);
	tally(TALLY_RECLAIMED, 1);
	teardown_leave(&stream->node);
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct stream *stream = enter(context, obj);

	/* An injected length error looks just like a message that is too long. */
	if (event->status == -EPROTO && !(options.faults && event->wc_status))
		fail("a stream accused an honest peer: %s", ibal_last_error());
	if (stream->ended || (event->type == IBAL_EVENT_CONNECTED && stream->connected))
		fail("a stream's event came twice, or after its end");
	stream->connected |= event->type == IBAL_EVENT_CONNECTED;
	stream->ended = event->type == IBAL_EVENT_DISCONNECTED;
	tally(TALLY_CONNECTIONS, !stream->ended);
	if (stream->ended && !one_in(4))
		node_destroy(&stream->node);
	leave(stream);
}

/* Accepts the request, or connects if it is 0. */
static bool create(ibal_connreq_t request, uint8_t port)
{
	struct ibal_stream_attr attr = {
		.on_io = on_io,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
		.window = IBAL_STREAM_MIN_WINDOW << random_below(3),
		.zero_copy_threshold = random_below(2) * 6000,
		.close_timeout_ms = 1000,
		.conn.timeout_ms = 2000,
		.port = port,
		.path = chosen_path(),
	};
	struct stream *stream = node_new(&streams, &attr.obj);
	/* The library must store the handle here, before any callback. */
	ibal_stream_t *handle = &stream->node.handle.stream;
	ibal_pd_t pd = { pd_pick() };
	int err = -ESTALE;

	pthread_mutex_init(&stream->lock, NULL);
	if (node_needs(&stream->node, pd.obj))
		err = request.obj ? ibal_stream_accept(pd, request, &attr, handle)
				  : ibal_stream_connect(pd, (struct sockaddr *)&listen_address,
							&attr, handle);
	/*
	 * Another program's stray connect, or a QP that an injected fault ended as it was created.
	 */
	if (err == -ESTALE || err == -EPROTO || (options.faults && err == -ENOTCONN)) {
		node_abandon(&stream->node);
		return false;
	}
	if (node_born(&stream->node, err, "creating a stream")) {
		table_add(&stream->node);
		node_put(&stream->node);
	}
	return !err;
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct node *node = context_enter(context);

	if (world.over || !create(request, peer->port))
		ibal_destroy(request.obj);
	context_leave(node);
}

static void begin(void)
{
	struct ibal_listener_attr attr = { .address = options.address->ai_addr,
					   .on_request = on_request };
	struct node *node = node_new(&stream_listeners, &attr.obj);

	listen_address.ss_family = AF_UNSPEC;
	if (!node_born(node, ibal_listener_create(world.dev.obj, &attr, &node->handle.listener),
		       "ibal_listener_create"))
		return;
	succeeded(ibal_listener_get_addr(node->handle.listener, &listen_address),
		  "ibal_listener_get_addr");
	node_put(node);
}

static void dial(void)
{
	if (listen_address.ss_family == AF_UNSPEC || streams.population >= streams.table_size - 2 ||
	    !table_reserve(&streams))
		return;
	create((ibal_connreq_t){ 0 }, (uint8_t)options.port);
	table_unreserve(&streams);
}

static void use(struct node *node)
{
	unsigned choice = random_below(2000);

	if (choice < 1400)
		post(node);
	else if (choice < 1900)
		succeeded(ibal_stream_process(handle_of(node), (int)random_below(4)),
			  "ibal_stream_process");
	else if (choice < 1995)
		cancel(node);
	else if (choice < 1997)
		succeeded(ibal_stream_shutdown(handle_of(node)), "ibal_stream_shutdown");
	else if (choice < 1998)
		succeeded(ibal_stream_abort(handle_of(node)), "ibal_stream_abort");
	else
		(one_in(8) ? node_destroy_ancestor : node_destroy)(node);
}

static void use_a_stream(void)
{
	table_with(&streams, use);
}

static const struct action actions[] = {
	{ 2000, use_a_stream },
	{ 100, dial },
	{ 1, dump_the_tree },
	{ 0, NULL },
};

SCENARIO(.name = "stream",
	 .summary = "byte streams written, read, cancelled and closed by any thread",
	 .flags = NEEDS_ADDRESS, .actions = actions, .begin = begin);
