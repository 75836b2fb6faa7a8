/* Creates a stream's CQ, MRs and QP, and handles their completions and events. */
#include <string.h>

#include "al/stream/stream.h"

int ibal__stream_parse_hello(struct stream *stream, size_t size, char *why)
{
	int err = ibal__wire_get_hello(stream->private_data, size, &stream->peer, why);

	if (!err)
		stream->protocol.window = min_u32(stream->attr.window, stream->peer.window);
	return err;
}

static size_t keep_private_data(struct stream *stream, const struct ibal_event *event)
{
	size_t size = min_size(event->private_data_len, sizeof(stream->private_data));

	if (size)
		memcpy(stream->private_data, event->private_data, size);
	return size;
}

static void handle_connected(struct stream *stream, const struct ibal_event *event)
{
	char why[WIRE_WHY_SIZE];
	int err;

	if (stream->accepted) {
		stream->phase = PHASE_GREETING;
		stream_start_timer(stream, TIMER_GREETING, stream->attr.conn.timeout_ms);
		return;
	}
	err = ibal__stream_parse_hello(stream, keep_private_data(stream, event), why);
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

	if (ibal__stream_parse_hello(stream, size, why) == -EPROTONOSUPPORT) {
		ibal__stream_end(stream, -EPROTONOSUPPORT, "%s", why);
		return;
	}
	stream->ending.private_data = size ? stream->private_data : NULL;
	stream->ending.private_data_len = size;
	stream->ending.reject_reason = event->reject_reason;
	ibal__stream_end(stream, event->status, "cannot connect: %s",
			 strerror_r(-event->status, why, sizeof(why)));
}

/* However the QP ended, the stream's close is orderly only if the peer has sent BYE. */
static void handle_disconnected(struct stream *stream, const struct ibal_event *event)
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

static void take_message(struct stream *stream, const struct ibv_wc *wc)
{
	char why[WIRE_WHY_SIZE];
	int err;

	if (wc->opcode == IBV_WC_RECV)
		err = ibal__protocol_receive(&stream->protocol, stream->outbox->recvs[wc->wr_id],
					     wc->byte_len, why);
	else
		err = ibal__wire_refuse(why, "the peer sent immediate data, which no stream does");
	if (err) {
		ibal__stream_end(stream, err, "%s", why);
		return;
	}
	stream_stop_timer(stream, TIMER_GREET_AGAIN);
	stream_stop_timer(stream, TIMER_GREETING);
	if (stream->phase == PHASE_GREETING) {
		stream->phase = PHASE_OPEN;
		stream->connected_due = true;
		stream->protocol.update_due = true;
	}
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct stream *stream = context;

	(void)qp;
	stream_lock(stream);
	for (int i = 0; i < count && stream->phase != PHASE_ENDED; i++) {
		/* IBAL_EVENT_DISCONNECTED will follow, and give the cause. */
		if (wc[i].status != IBV_WC_SUCCESS)
			continue;
		if (wc[i].opcode & IBV_WC_RECV) {
			take_message(stream, &wc[i]);
			continue;
		}
		stream->sends_returned = wc[i].wr_id;
		if (wc[i].opcode == IBV_WC_RDMA_READ)
			ibal__stream_fetched(stream, wc[i].wr_id);
	}
	ibal__stream_deliver_and_leave(stream);
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct stream *stream = context;

	(void)qp;
	stream_lock(stream);
	if (event->type == IBAL_EVENT_CONNECTED && stream->phase != PHASE_ENDED)
		handle_connected(stream, event);
	if (event->type == IBAL_EVENT_DISCONNECTED && stream->phase != PHASE_ENDED)
		handle_disconnected(stream, event);
	ibal__stream_deliver_and_leave(stream);
}

static void on_qp_closing(void *context)
{
	struct stream *stream = context;

	stream_lock(stream);
	ibal__stream_end(stream, -ECONNABORTED, "the stream's QP was destroyed");
	ibal__stream_leave(stream);
}

static void on_qp_destroyed(void *context)
{
	struct stream *stream = context;

	stream_lock(stream);
	ibal__stream_abandon_offers(stream);
	ibal__stream_leave(stream);
}

static void on_cq_destroyed(void *context)
{
	struct stream *stream = context;

	stream_lock(stream);
	stream->has_cq = false;
	if (!stream->closing)
		ibal__stream_trim_ended(stream);
	/*
	 * Resume under the lock: the stream can be freed as soon as its teardown hook sees !has_cq.
	 */
	ibal_obj_resume(stream);
	stream_unlock(stream);
}

static void choose_access(struct stream *stream, const struct ibal_dev_info *info)
{
	const bool unpinned = info->features & IBAL_DEV_UNPINNED;
	/* Without ON_DEMAND such a device checks each page, which costs as much as a copy. */
	const unsigned paging = unpinned ? IBV_ACCESS_ON_DEMAND : 0;

	stream->unpinned = unpinned;
	stream->source_access = paging | IBV_ACCESS_REMOTE_READ;
	stream->sink_access = paging | IBV_ACCESS_LOCAL_WRITE;
	/* On iWARP an RDMA read's response is placed like a remote write, and needs that access. */
	if (info->transport == IBV_TRANSPORT_IWARP)
		stream->sink_access |= IBV_ACCESS_REMOTE_WRITE;
	/* TCP can keep a pinned page, and send from it, after the MR has gone. */
	stream->sends_after_dereg = info->transport == IBV_TRANSPORT_IWARP && !unpinned;
}

static int open_cq(struct stream *stream)
{
	const struct ibal_cq_attr attr = {
		.obj = { .context = stream, .name = "stream", .on_destroyed = on_cq_destroyed },
		.size = STREAM_SENDS + STREAM_RECVS,
	};
	struct ibal_dev_info info;
	ibal_dev_t dev;
	int err = ibal_pd_get_dev(stream->pd, &dev);

	if (!err)
		err = ibal_dev_get_info(dev, &info);
	if (err)
		return err;
	choose_access(stream, &info);
	stream->has_cq = true;
	err = ibal_cq_create(dev, &attr, &stream->cq);
	if (err)
		stream->has_cq = false;
	return err;
}

static int register_ring(const struct stream *stream, const char *name, void *memory, size_t length,
			 unsigned access, ibal_mr_t *mr)
{
	const struct ibal_mr_attr attr = {
		.obj = { .name = name, .owner = stream->cq.obj },
		.addr = memory,
		.length = length,
		/* On demand, so that a ring's pages are resident only once they have been used. */
		.access = IBV_ACCESS_LOCAL_WRITE | access |
			  (stream->unpinned ? IBV_ACCESS_ON_DEMAND : 0),
	};

	return ibal_mr_create(stream->pd, &attr, mr);
}

static int open_memory(struct stream *stream)
{
	const size_t window = stream->attr.window;
	int err = ibal__stream_map(stream);

	if (!err)
		err = register_ring(stream, "stream outbox", stream->outbox,
				    sizeof(struct outbox) + window, 0, &stream->outbox_mr);
	if (!err)
		err = ibal_mr_keys(stream->outbox_mr, &stream->outbox_key, NULL);
	if (!err)
		err = register_ring(stream, "stream inbox", stream->inbox, window,
				    IBV_ACCESS_REMOTE_WRITE, &stream->inbox_mr);
	return err ? err : ibal_mr_keys(stream->inbox_mr, NULL, &stream->inbox_key);
}

/*
 * The read queue must have room for all of a stream's RDMA reads. If it fills up at both ends of a
 * siw connection, they deadlock.
 */
static struct ibal_path with_room_for_fetches(struct ibal_path path)
{
	if (path.initiator_depth < STREAM_FETCHES)
		path.set &= ~(unsigned)IBAL_PATH_INITIATOR_DEPTH;
	if (path.responder_resources < STREAM_FETCHES)
		path.set &= ~(unsigned)IBAL_PATH_RESPONDER_RESOURCES;
	return path;
}

static int open_qp(struct stream *stream)
{
	const struct ibal_qp_attr attr = {
		.obj = { .context = stream,
			 .name = "stream",
			 .on_closing = on_qp_closing,
			 .on_destroyed = on_qp_destroyed },
		.send_cq = stream->cq,
		.cap = { .max_send_wr = STREAM_SENDS,
			 .max_recv_wr = STREAM_RECVS,
			 .max_send_sge = 1,
			 .max_recv_sge = 1 },
		.port = stream->attr.port,
		.path = with_room_for_fetches(stream->attr.path),
		.selective_signaling = true,
		.on_completion = on_completion,
		.on_event = on_event,
	};
	struct ibal_qp_info info;
	int err = ibal_qp_create(stream->pd, &attr, &stream->qp);

	if (!err)
		err = ibal_qp_get_info(stream->qp, &info);
	if (!err)
		stream->message_flags =
			IBV_SEND_SIGNALED |
			(info.cap.max_inline_data >= WIRE_MESSAGE_SIZE ? IBV_SEND_INLINE : 0);
	return err;
}

static int post_first_recvs(const struct stream *stream)
{
	const int err = ibal__stream_post_recvs(stream, 0, STREAM_RECVS);

	if (!err || err == -ENODEV || err == -ESTALE)
		return err;
	return ibal_set_error(-EIO, "cannot create the stream: %s", ibal_last_error());
}

int ibal__stream_link_open(struct stream *stream)
{
	int err = open_cq(stream);

	if (!err)
		err = open_memory(stream);
	if (!err)
		err = open_qp(stream);
	return err ? err : post_first_recvs(stream);
}

void ibal__stream_link_discard(struct stream *stream)
{
	/*
	 * End the stream first. Otherwise the QP's on_closing would end it and destroy the CQ,
	 * whose teardown would then be left to the dispatcher.
	 */
	stream_lock(stream);
	stream->phase = PHASE_ENDED;
	stream_unlock(stream);
	ibal_obj_discard(stream->qp.obj);
	ibal_obj_discard(stream->inbox_mr.obj);
	ibal_obj_discard(stream->outbox_mr.obj);
	ibal_obj_discard(stream->cq.obj);
}
