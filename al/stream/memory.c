/*
 * A stream's memory. On a device whose MRs do not pin pages, an idle stream returns the pages of
 * its rings to the kernel ("trims" them). The peer may write to the inbox at any moment, so the
 * stream first asks it to pause.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "al/stream/stream.h"

/* A stream is idle if it moves fewer bytes than this in IDLE_MS. */
#define IDLE_MS 1000
#define IDLE_BYTES (32 << 10)
/* What an idle stream may keep: bytes in each ring, and spare struct ops. */
#define KEPT_BYTES (16 << 10)
#define KEPT_SPARES 32

static size_t page_size(void)
{
	return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t round_up_to_page(size_t size)
{
	return (size + page_size() - 1) / page_size() * page_size();
}

/* The inbox follows the outbox's ring. */
static size_t mapping_size(const struct stream *stream)
{
	return sizeof(struct outbox) + 2 * (size_t)stream->attr.window;
}

int ibal__stream_map(struct stream *stream)
{
	void *memory = mmap(NULL, mapping_size(stream), PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		return ibal_set_error(
			-ENOMEM, "cannot create the stream: no memory for two rings of %u bytes",
			stream->attr.window);
	/* One huge page would make the rings of several streams resident, and keep them so. */
	if (stream->unpinned)
		madvise(memory, mapping_size(stream), MADV_NOHUGEPAGE);
	stream->outbox = memory;
	stream->inbox = stream->outbox->ring + stream->attr.window;
	return 0;
}

void ibal__stream_unmap(const struct stream *stream)
{
	if (stream->outbox)
		munmap(stream->outbox, mapping_size(stream));
}

/* Discards the pages that lie wholly within the range. Fails harmlessly under mlockall(). */
static void discard_pages(uint8_t *bytes, size_t length)
{
	const size_t lead = round_up_to_page((uintptr_t)bytes) - (uintptr_t)bytes;

	if (length >= lead + page_size())
		madvise(bytes + lead, (length - lead) / page_size() * page_size(), MADV_DONTNEED);
}

static void trim_outbox(struct stream *stream)
{
	discard_pages(stream->outbox->ring, stream->protocol.window);
	stream->trimmed_out = stream->protocol.out.written;
}

/* Keeps the pages that contain unread bytes. */
static void trim_inbox(struct stream *stream)
{
	const struct protocol *protocol = &stream->protocol;
	const size_t vacant = protocol->window - protocol_unread(protocol);
	const size_t run = protocol_run(protocol, protocol->in.arrived, vacant);

	if (protocol_unread(protocol)) {
		discard_pages(stream->inbox + protocol_index(protocol, protocol->in.arrived), run);
		discard_pages(stream->inbox, vacant - run);
	} else {
		discard_pages(stream->inbox, protocol->window);
	}
	stream->trimmed_in = protocol->in.consumed;
}

static bool is_worth_trimming(const struct stream *stream, uint64_t used)
{
	return used > KEPT_BYTES && stream->unpinned && stream->protocol.window > KEPT_BYTES;
}

static bool outbox_is_worth_trimming(const struct stream *stream)
{
	return is_worth_trimming(stream, stream->protocol.out.written - stream->trimmed_out);
}

static bool inbox_is_worth_trimming(const struct stream *stream)
{
	return is_worth_trimming(stream, stream->protocol.in.consumed - stream->trimmed_in);
}

static uint64_t bytes_moved(const struct stream *stream)
{
	return stream->counters.written + stream->counters.read;
}

void ibal__stream_check_memory(struct stream *stream)
{
	if (stream->protocol.in.pause == PAUSE_GRANTED) {
		trim_inbox(stream);
		stream->protocol.in.pause = PAUSE_OVER;
	}
	if (stream->timers[TIMER_IDLE].due ||
	    !(outbox_is_worth_trimming(stream) || inbox_is_worth_trimming(stream) ||
	      stream->ops.spares > KEPT_SPARES))
		return;
	stream->moved_before_idle = bytes_moved(stream);
	stream_start_timer(stream, TIMER_IDLE, IDLE_MS);
}

void ibal__stream_trim_if_idle(struct stream *stream)
{
	struct protocol *protocol = &stream->protocol;

	stream_stop_timer(stream, TIMER_IDLE);
	if (bytes_moved(stream) - stream->moved_before_idle >= IDLE_BYTES)
		return;
	ibal__ops_free_spares(&stream->ops, KEPT_SPARES);
	/* The device reads the ring until the last write from it has completed. */
	if (outbox_is_worth_trimming(stream) && protocol->out.announced == protocol->out.written &&
	    stream->sends_returned == stream->sends_posted)
		trim_outbox(stream);
	if (!inbox_is_worth_trimming(stream))
		return;
	if (protocol->in.ended)
		trim_inbox(stream);
	else if (protocol->in.pause == PAUSE_NONE)
		protocol->in.pause = PAUSE_WANTED;
	/* Do this even if the peer never pauses, so that these bytes do not restart the timer. */
	stream->trimmed_in = protocol->in.consumed;
}

void ibal__stream_trim_ended(struct stream *stream)
{
	ibal__ops_free_spares(&stream->ops, KEPT_SPARES);
	if (outbox_is_worth_trimming(stream))
		trim_outbox(stream);
	if (is_worth_trimming(stream, stream->protocol.in.consumed))
		trim_inbox(stream);
}
