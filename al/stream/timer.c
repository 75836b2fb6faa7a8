/* What a stream does when one of its timers expires. */
#include "al/stream/stream.h"

#define FIRST_GREETING_MS 250
/*
 * The peer's answer can be queued behind RDMA writes, which give no completion, and each poll of
 * the soft device reads a limited amount. So poll several times.
 */
#define POLLS_PER_DEADLINE_STEP 8

/*
 * siw overlooks a message that comes just as it accepts, until another follows. So the greeting is
 * repeated a few times, unless the peer has been heard.
 */
void ibal__stream_greet(struct stream *stream)
{
	stream->protocol.update_due = true;
	stream_stop_timer(stream, TIMER_GREET_AGAIN);
	if (++stream->greetings < WIRE_MAX_GREETINGS)
		stream_start_timer(stream, TIMER_GREET_AGAIN,
				   FIRST_GREETING_MS << (stream->greetings - 1));
}

static void expire(struct stream *stream, enum timer timer)
{
	if (timer == TIMER_IDLE)
		ibal__stream_trim_if_idle(stream);
	else if (timer == TIMER_GREET_AGAIN)
		ibal__stream_greet(stream);
	else if (timer == TIMER_GREETING)
		ibal__stream_end(stream, -ETIMEDOUT,
				 "the peer connected, but sent no greeting within %d ms",
				 stream->attr.conn.timeout_ms);
	/* The peer has answered, and it is only the QP that is slow to end. */
	else if (timer == TIMER_CLOSE && stream->protocol.bye_received)
		ibal__stream_end(stream, 0, "closed");
	else
		ibal__stream_end(
			stream, -ETIMEDOUT,
			"the peer did not answer a %s within %d ms (close_timeout_ms sets the limit)",
			timer == TIMER_CLOSE ? "close" : "cancel", stream->attr.close_timeout_ms);
}

static bool is_due(const struct stream *stream, enum timer timer)
{
	const uint64_t due = stream->timers[timer].due;

	return stream->phase != PHASE_ENDED && due && due <= clock_now();
}

/*
 * Polls the CQ, in case the answer that stops this timer has already arrived. The user's callbacks
 * are left to the dispatcher.
 */
static void look_for_answer(struct stream *stream, enum timer timer)
{
	struct delivery delivery ON_EXIT(delivery_unwind) = ibal__stream_begin_delivery(stream);

	for (int i = 0; i < POLLS_PER_DEADLINE_STEP && is_due(stream, timer); i++) {
		stream_unlock(stream);
		ibal_cq_process(stream->cq, STREAM_SENDS + STREAM_RECVS);
		stream_lock(stream);
	}
	ibal__stream_deliver(&delivery, 0);
}

int ibal__stream_tick(struct stream *stream)
{
	for (enum timer timer = 0; timer < TIMER_KINDS; timer++) {
		if (timer >= TIMER_GREETING && is_due(stream, timer))
			look_for_answer(stream, timer);
		if (is_due(stream, timer) && deadline_expired(&stream->timers[timer]))
			expire(stream, timer);
	}
	return stream_next_timer(stream);
}
