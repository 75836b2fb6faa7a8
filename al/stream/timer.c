/* What a stream does when one of its timers expires. */
#include "al/stream/stream.h"

#define FIRST_GREETING_MS 250

/*
 * siw overlooks a message that comes just as it accepts, until another follows. So the greeting is
 * repeated a few times, unless the peer has been heard.
 */
void ibal__stream_greet(struct stream *stream)
{
	stream->protocol.update_due = true;
	stream->timers[TIMER_GREETING] = 0;
	if (++stream->greetings < WIRE_MAX_GREETINGS)
		stream_start_timer(stream, TIMER_GREETING,
				   FIRST_GREETING_MS << (stream->greetings - 1));
}

static void expire(struct stream *stream, enum timer timer)
{
	if (timer != TIMER_GREETING)
		ibal__stream_end(
			stream, -ETIMEDOUT,
			"the peer did not answer a %s within %d ms (close_timeout_ms sets the limit)",
			timer == TIMER_CLOSE ? "close" : "cancel", stream->attr.close_timeout_ms);
	else if (stream->accepted)
		ibal__stream_end(stream, -ETIMEDOUT,
				 "the peer connected, but sent no greeting within %d ms",
				 stream->attr.conn.timeout_ms);
	else
		ibal__stream_greet(stream);
}

int ibal__stream_tick(struct stream *stream)
{
	uint64_t now = clock_now();

	for (enum timer timer = 0; timer < TIMER_KINDS; timer++) {
		if (stream->timers[timer] && stream->timers[timer] <= now)
			expire(stream, timer);
	}
	return stream_next_timer(stream);
}
