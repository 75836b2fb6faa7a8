/* The calls on a stream's handle. */
#include <inttypes.h>

#include "al/stream/stream.h"

#define COMPLETIONS_PER_PROCESS 64

static void unpin(struct stream *const *stream)
{
	ibal_unpin((*stream)->handle.obj);
}

static int enter(ibal_stream_t handle, struct stream **stream)
{
	void *state;
	int err = ibal_pin_as(handle.obj, &ibal__stream_class, &state);

	if (err)
		return err;
	*stream = state;
	stream_lock(*stream);
	return 0;
}

/*
 * Unlocks and unpins. A failed call skips the pump: it has changed nothing, and pumping could
 * overwrite its error text.
 */
static int leave(struct stream *stream, int result)
{
	struct stream *const pinned ON_EXIT(unpin) = stream;

	if (result < 0)
		stream_unlock(pinned);
	else
		ibal__stream_leave(pinned);
	return result;
}

static int check_writable(const struct stream *stream)
{
	if (stream->shut)
		return ibal_set_error(-EPIPE, "cannot write to %s after its shutdown",
				      ibal_obj_name(stream));
	if (stream->protocol.out.unwanted)
		return ibal_set_error(-EPIPE, "cannot write to %s: the peer has closed it",
				      ibal_obj_name(stream));
	if (stream->phase == PHASE_ENDED)
		return ibal_set_error(-ENOTCONN, "cannot write to %s, which has ended: %s",
				      ibal_obj_name(stream), stream->why);
	return 0;
}

/*
 * Small writes are coalesced only while a completion or the end of a callback is certain to flush
 * them soon, so no timer is needed.
 */
static bool push_will_follow(const struct stream *stream)
{
	return stream->sends_posted != stream->sends_returned ||
	       (stream->delivering && pthread_equal(stream->deliverer, pthread_self()));
}

int ibal_stream_write(ibal_stream_t stream, const struct iovec *iov, int count, uint64_t id)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	err = check_writable(self);
	if (!err)
		err = ibal__op_add(&self->ops, self, iov, count,
				   &(struct ibal_io){ .id = id, .is_write = true });
	if (!err && !push_will_follow(self))
		self->protocol.out.push = true;
	return leave(self, err);
}

int ibal_stream_read(ibal_stream_t stream, const struct iovec *iov, int count, uint64_t id)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	return leave(self,
		     ibal__op_add(&self->ops, self, iov, count, &(struct ibal_io){ .id = id }));
}

int ibal_stream_cancel(ibal_stream_t stream, uint64_t id)
{
	struct stream *self;
	struct op *op;
	int err = enter(stream, &self);

	if (err)
		return err;
	op = ibal__op_claim(&self->ops, id);
	if (!op)
		err = ibal_set_error(-ENOENT,
				     "%s has no operation %" PRIu64
				     " to cancel: it has finished, or is being cancelled",
				     ibal_obj_name(self), id);
	for (; op; op = ibal__op_claim(&self->ops, id))
		ibal__stream_stop(self, op, -ECANCELED);
	return leave(self, err);
}

int ibal_stream_shutdown(ibal_stream_t stream)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	self->shut = true;
	return leave(self, 0);
}

int ibal_stream_abort(ibal_stream_t stream)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	ibal__stream_end(self, -ECONNABORTED, "the stream was aborted");
	return leave(self, 0);
}

static int process(struct stream *stream, int budget)
{
	int count;

	if (budget < 0)
		return ibal_set_error(-EINVAL, "cannot process %s with a budget of %d",
				      ibal_obj_name(stream), budget);
	stream_lock(stream);
	/*
	 * Become the delivering thread first, so that the QP's handlers leave the user's callbacks
	 * to this call, which enforces the budget.
	 */
	struct delivery delivery ON_EXIT(delivery_unwind) = ibal__stream_begin_delivery(stream);

	stream->protocol.out.push = true;
	if (stream->phase != PHASE_ENDED) {
		stream_unlock(stream);
		ibal_cq_process(stream->cq, COMPLETIONS_PER_PROCESS);
		stream_lock(stream);
	}
	count = ibal__stream_deliver(&delivery, budget);
	ibal__stream_leave(stream);
	return count;
}

int ibal_stream_process(ibal_stream_t stream, int budget)
{
	void *state;
	const int err = ibal_pin_as(stream.obj, &ibal__stream_class, &state);

	if (err)
		return err;
	struct stream *const pinned ON_EXIT(unpin) = state;

	return process(pinned, budget);
}

int ibal_stream_get_info(ibal_stream_t stream, struct ibal_stream_info *info)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	if (!info)
		return leave(self, stream_fail_null(__func__, "info"));
	*info = (struct ibal_stream_info){
		.qp = self->qp,
		.window = self->protocol.window,
		.zero_copy_threshold = self->attr.zero_copy_threshold,
	};
	return leave(self, 0);
}

int ibal_stream_get_counters(ibal_stream_t stream, struct ibal_stream_counters *counters)
{
	struct stream *self;
	int err = enter(stream, &self);

	if (err)
		return err;
	if (!counters)
		return leave(self, stream_fail_null(__func__, "counters"));
	*counters = self->counters;
	return leave(self, 0);
}
