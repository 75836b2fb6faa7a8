/*
 * Runs the user's callbacks. Only one thread at a time delivers them, and it dequeues an operation
 * before its callback runs. So even if that thread stalls, no operation is reported twice or lost.
 */
#include "al/stream/stream.h"

/* Reads the stream without the lock: those fields do not change once the event is due. */
static void raise_event(struct stream *stream, const struct ibal_event *event)
{
	stream_unlock(stream);
	if (event->status) {
		ibal_log(stream, event->status == -EPROTO ? IBAL_LOG_ERROR : IBAL_LOG_INFO, "%s",
			 stream->why);
		ibal_set_error(event->status, "%s", stream->why);
	}
	if (stream->attr.on_event)
		stream->attr.on_event(stream->handle.obj, event, ibal_obj_context(stream));
}

static void return_op(struct stream *stream)
{
	struct ibal_io io = { 0 };
	bool explained;

	ibal__op_take(&stream->ops, &io);
	stream->end_reported |= !io.is_write && !io.bytes && io.status != -ECANCELED;
	explained = io.status && io.status == stream->ending.status;
	stream_unlock(stream);
	if (explained)
		ibal_set_error(io.status, "%s", stream->why);
	if (stream->attr.on_io)
		stream->attr.on_io(stream->handle, &io, ibal_obj_context(stream));
}

/* Runs one callback, and returns unlocked. Returns true for an operation, false for an event. */
static bool call_user(struct stream *stream)
{
	if (stream->connected_due) {
		stream->connected_due = false;
		raise_event(stream, &(struct ibal_event){
					    .type = IBAL_EVENT_CONNECTED,
					    .private_data = stream->peer.user_data,
					    .private_data_len = stream->peer.user_length,
				    });
		return false;
	}
	if (stream_disconnected_is_next(stream)) {
		stream->disconnected_due = false;
		raise_event(stream, &stream->ending);
		return false;
	}
	return_op(stream);
	return true;
}

struct delivery ibal__stream_begin_delivery(struct stream *stream)
{
	if (stream->delivering)
		return (struct delivery){ .stream = NULL };
	stream->delivering = true;
	stream->deliverer = pthread_self();
	return (struct delivery){ .stream = stream };
}

static void end_delivery(struct stream *stream)
{
	stream->delivering = false;
	/* Flush the writes that were coalesced while the callbacks ran. */
	stream->protocol.out.push = true;
}

/* An exception is unwinding the callers, so schedule tasks to do the work that they will skip. */
COLD void ibal__stream_abandon_delivery(const struct delivery *delivery)
{
	struct stream *stream = delivery->stream;

	if (delivery->in_callback)
		ibal_callback_end(stream->handle.obj);
	stream_lock(stream);
	end_delivery(stream);
	ibal_task_defer(&stream->delivery_task);
	ibal_task_defer(&stream->timer_task);
	stream_unlock(stream);
}

int ibal__stream_deliver(struct delivery *delivery, int budget)
{
	struct stream *stream = delivery->stream;
	int count = 0;

	if (!stream)
		return 0;
	while (count < budget && stream_callback_due(stream) &&
	       ibal_callback_begin(stream->handle.obj)) {
		delivery->in_callback = true;
		count += call_user(stream);
		delivery->in_callback = false;
		ibal_callback_end(stream->handle.obj);
		stream_lock(stream);
	}
	end_delivery(stream);
	delivery->stream = NULL;
	return count;
}

void ibal__stream_leave(struct stream *stream)
{
	ibal__stream_pump(stream);
	/* Schedule before unlocking: after the unlock, another thread may free the stream. */
	stream_schedule_delivery(stream);
	stream_unlock(stream);
}

void ibal__stream_deliver_and_leave(struct stream *stream)
{
	struct delivery delivery ON_EXIT(delivery_unwind) = ibal__stream_begin_delivery(stream);

	stream->protocol.out.push = true;
	ibal__stream_pump(stream);
	ibal__stream_deliver(&delivery, STREAM_DELIVERY_BUDGET);
	ibal__stream_leave(stream);
}
