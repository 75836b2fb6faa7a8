/*
 * A stream's state, and its internal interfaces. Each file calls only those above it here:
 *
 *	wire.c, protocol.c	the messages, and which may be sent next
 *	op.c			the queues of reads and writes
 *	memory.c		the rings' pages
 *	copy.c, zero_copy.c	moving an operation's bytes: through the rings, or by RDMA read
 *	pump.c			posting what is due, and ending the stream
 *	deliver.c		calling the user
 *	timer.c			deadlines
 *	link.c			the CQ, the MRs and the QP, and their handlers
 *	stream.c, calls.c	the class, and the public calls
 *
 * The CQ, the QP and the MRs do not depend on the stream, because they must outlive its destroy to
 * send what is left. They all depend on the CQ, and the stream's teardown waits for that.
 *
 * The functions below are called with the lock held. Those that say "drops the lock" release and
 * retake it, because on_log can run inside any call that reaches the device.
 */
#ifndef AL_STREAM_STREAM_H
#define AL_STREAM_STREAM_H

#include <errno.h>
#include <pthread.h>

#include <ibal/class.h>

#include "al/stream/op.h"
#include "al/stream/protocol.h"
#include "complib/deadline.h"

#define STREAM_RECVS (WIRE_DATA_CREDITS + WIRE_RESERVE)
#define STREAM_SENDS 128
#define STREAM_FETCHES 4
#define STREAM_WHY_SIZE 384
#define STREAM_DELIVERY_BUDGET 256

enum phase {
	PHASE_CONNECTING,
	/*
	 * accepted, and waiting for the peer's first message: on iWARP, the side that accepts must
	 * not send first
	 */
	PHASE_GREETING,
	PHASE_OPEN,
	PHASE_ENDED,
};

/* What a timer is for. From TIMER_GREETING on, they are deadlines for the peer's answer. */
enum timer {
	TIMER_IDLE,
	TIMER_GREET_AGAIN,
	TIMER_GREETING,
	TIMER_WRITE_CANCEL,
	TIMER_READ_CANCEL,
	TIMER_CLOSE,
	TIMER_KINDS,
};

/* The registered memory that the peer cannot access. */
struct outbox {
	uint8_t sends[STREAM_SENDS][WIRE_MESSAGE_SIZE];
	uint8_t recvs[STREAM_RECVS][WIRE_MESSAGE_SIZE];
	uint8_t ring[];
};

/* An operation's buffer, registered for one zero-copy transfer: an offer or an RDMA read. */
struct transfer {
	struct op *op;
	ibal_mr_t mr;
	int piece; /* index into op->iov; offset and length are within that buffer */
	size_t offset;
	uint32_t length;
	uint32_t lkey, rkey; /* rkey and source, for a fetch, name the peer's buffer */
	uint64_t source;
};

struct stream {
	/* Fixed at creation. The pointers in attr are not kept valid. */
	ibal_stream_t handle;
	struct ibal_stream_attr attr;
	bool accepted;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_qp_t qp;
	ibal_mr_t outbox_mr, inbox_mr;
	struct outbox *outbox;
	uint8_t *inbox; /* the ring that the peer writes */
	uint32_t outbox_key, inbox_key;
	unsigned source_access, sink_access, message_flags;
	bool unpinned;		/* its device's MRs pin no pages */
	bool sends_after_dereg; /* its device may send from a buffer that is no longer registered */
	struct ibal_task delivery_task, timer_task;

	pthread_mutex_t lock;
	enum phase phase;
	struct protocol protocol;
	struct wire_hello peer;
	struct ops ops;
	struct transfer offered[WIRE_MAX_OFFERS]; /* indexed like protocol.out.offers */
	struct transfer fetches[STREAM_FETCHES];
	/* each is at least the next */
	uint32_t fetches_posted, fetches_arrived, fetches_probed, fetches_done;
	uint64_t probe_id; /* wr_id of the outstanding probe, or 0 */
	uint64_t sends_posted, sends_returned, recvs_posted;
	struct deadline timers[TIMER_KINDS]; /* due is 0 if it is not running */
	uint64_t trimmed_out, trimmed_in;    /* each ring's offset when it was last trimmed */
	uint64_t moved_before_idle;	     /* the bytes moved when TIMER_IDLE started */
	unsigned greetings;
	struct ibal_stream_counters counters;
	bool shut, closing, hung_up, has_cq, close_logged;
	bool pumping, delivering;
	pthread_t deliverer;

	bool connected_due, disconnected_due;
	bool end_reported; /* a read has already reported the end of the stream, or its failure */
	struct ibal_event ending;
	char why[STREAM_WHY_SIZE];
	uint8_t private_data[IBAL_MAX_PRIVATE_DATA]; /* the peer's hello or rejection */
};

extern const struct ibal_class ibal__stream_class;

static inline int stream_fail_null(const char *call, const char *argument)
{
	return ibal_set_error(-EINVAL, "%s needs \"%s\", which is NULL", call, argument);
}

static inline void stream_lock(struct stream *stream)
{
	pthread_mutex_lock(&stream->lock);
}

static inline void stream_unlock(struct stream *stream)
{
	pthread_mutex_unlock(&stream->lock);
}

/*
 * DISCONNECTED waits for all outstanding operations, so a loop of reads first gets all the data.
 * Once a read has reported the end, it no longer waits for operations that were submitted after the
 * stream ended. Otherwise a loop that ignores the end would delay it for ever.
 */
static inline bool stream_disconnected_is_next(const struct stream *stream)
{
	return stream->disconnected_due &&
	       stream->ops.outstanding == (stream->end_reported ? stream->ops.late : 0);
}

static inline bool stream_callback_due(const struct stream *stream)
{
	return stream->connected_due || !list_empty(&stream->ops.done) ||
	       stream_disconnected_is_next(stream);
}

/* Has the dispatcher run the callbacks that are due, unless a thread is delivering already. */
static inline void stream_schedule_delivery(struct stream *stream)
{
	if (!stream->delivering && stream_callback_due(stream))
		ibal_task_defer(&stream->delivery_task);
}

/* Whether that buffer of a write is to be offered to the peer instead of copied. */
static inline bool stream_would_offer(const struct stream *stream, const struct op *write,
				      int piece)
{
	return piece < write->count &&
	       write->iov[piece].iov_len >= stream->attr.zero_copy_threshold &&
	       stream->peer.takes_offers && !write->copy_only;
}

/* The milliseconds until the next timer expires, or -1. */
static inline int stream_next_timer(const struct stream *stream)
{
	uint64_t next = NEVER;

	for (int i = 0; i < TIMER_KINDS; i++) {
		if (stream->timers[i].due && stream->timers[i].due < next)
			next = stream->timers[i].due;
	}
	return stream->phase == PHASE_ENDED ? -1 : clock_ms_until(next);
}

/* Starting a timer that is running does nothing. */
static inline void stream_start_timer(struct stream *stream, enum timer timer, int delay_ms)
{
	if (stream->timers[timer].due)
		return;
	if (timer >= TIMER_GREETING)
		stream->timers[timer] = deadline_after(delay_ms);
	else
		stream->timers[timer] = (struct deadline){ .due = clock_after(delay_ms) };
	ibal_task_set_timer(&stream->timer_task, stream_next_timer(stream));
}

static inline void stream_stop_timer(struct stream *stream, enum timer timer)
{
	stream->timers[timer].due = 0;
}

/* ---- memory.c ---- */

/* These two are called without the lock. */
int ibal__stream_map(struct stream *stream);
void ibal__stream_unmap(const struct stream *stream);
/* Trims the inbox if the peer has paused, and starts TIMER_IDLE if there is memory to give back. */
void ibal__stream_check_memory(struct stream *stream);
/* For TIMER_IDLE. */
void ibal__stream_trim_if_idle(struct stream *stream);
/* Once the QP and the MRs have gone. */
void ibal__stream_trim_ended(struct stream *stream);

/* ---- copy.c ---- */

void ibal__stream_serve_writes(struct stream *stream);
void ibal__stream_serve_reads(struct stream *stream);
/* Finishes an operation with that status: at once, or when its zero-copy transfers have ended. */
void ibal__stream_stop(struct stream *stream, struct op *op, int status);
void ibal__stream_stop_all(struct stream *stream, struct op_queue *queue, int status);

/* ---- zero_copy.c ---- */

/* For the pumping thread. Each returns true if it did anything; it has then dropped the lock. */
bool ibal__stream_offer(struct stream *stream);
bool ibal__stream_fetch(struct stream *stream, struct ibv_send_wr *wr, struct ibv_sge *sge);
/* Fills in a probe for all the fetches that have arrived, if one is due. The caller posts it. */
bool ibal__stream_probe(struct stream *stream, struct ibv_send_wr *wr, struct ibv_sge *sge);
/* Acts on the answers to this end's offers, and declines the peer's if they are of no use. */
void ibal__stream_handle_offers(struct stream *stream);
/* An RDMA read has succeeded. */
void ibal__stream_fetched(struct stream *stream, uint64_t id);
/* Call when the QP is destroyed, since no answer can arrive after that. */
void ibal__stream_abandon_offers(struct stream *stream);

/* ---- pump.c ---- */

/* Posts count receives, starting at sequence number "first". Does not need the lock. */
int ibal__stream_post_recvs(const struct stream *stream, uint64_t first, unsigned count);
/* Does all the work that is possible now. Drops the lock. */
void ibal__stream_pump(struct stream *stream);
/* Ends the stream. The first call decides the cause. */
void ibal__stream_end(struct stream *stream, int status, const char *format, ...) IBAL_PRINTF(3, 4);

/* ---- deliver.c ---- */

/*
 * A thread's exclusive right to run the stream's callbacks. Keep it in a variable with
 * ON_EXIT(delivery_unwind).
 */
struct delivery {
	/* NULL if another thread is delivering, or this delivery has ended */
	struct stream *stream;
	bool in_callback;
};

struct delivery ibal__stream_begin_delivery(struct stream *stream);
/* Runs callbacks and ends the delivery. Returns the number of operations. Drops the lock. */
int ibal__stream_deliver(struct delivery *delivery, int budget);
/* Ends a delivery that an exception has interrupted. Called without the lock. */
void ibal__stream_abandon_delivery(const struct delivery *delivery);

static inline void delivery_unwind(const struct delivery *delivery)
{
	if (unlikely(delivery->stream))
		ibal__stream_abandon_delivery(delivery);
}

/* Pumps, schedules the callbacks that are due on the dispatcher, and returns unlocked. */
void ibal__stream_leave(struct stream *stream);
/* The same, but delivers on this thread if it can. */
void ibal__stream_deliver_and_leave(struct stream *stream);

/* ---- timer.c ---- */

/* Sends the connecting side's first message, without which the accepting side may not send. */
void ibal__stream_greet(struct stream *stream);
/* Handles expired timers. Returns the milliseconds until the next, or -1. Drops the lock. */
int ibal__stream_tick(struct stream *stream);

/* ---- link.c ---- */

/* Creates the CQ, the MRs and the QP, and posts the receives. Called without the lock. */
int ibal__stream_link_open(struct stream *stream);
/* For a creating call that fails: destroys whichever of them exist. Called without the lock. */
void ibal__stream_link_discard(struct stream *stream);
/* Parses the peer's hello, which is size bytes of stream->private_data, and agrees the window. */
int ibal__stream_parse_hello(struct stream *stream, size_t size, char *why);

#endif
