/*
 * A soft QP's connection: iWARP over one TCP socket.
 *
 * Each file calls only those after it:
 *
 *	provider.c	connecting and accepting
 *	port.c		listening, and requests until they are answered
 *	drive.c		the socket's I/O, the deadlines, and who drives them
 *	receive.c	frames into memory and completions
 *	handshake.c	the reply, and the first frame
 *	transmit.c	requests and responses into frames
 *	end.c		Terminate in both directions, and closing
 *	egress.c	frames into the socket, and the completions of their requests
 *
 * The QP's lock guards all of it, and is held unless a function says otherwise. Ending the
 * connection also flushes the QP, so check the phase after any call that can end it.
 */
#ifndef AL_PROVIDER_SOFT_IWARP_CONN_H
#define AL_PROVIDER_SOFT_IWARP_CONN_H

#include "al/provider/cm_provider.h"
#include "al/provider/soft/iwarp/buffer.h"
#include "al/provider/soft/iwarp/rdmap.h"

/*
 * Verbs has 32 bits of immediate data, which fill the first half of an Immediate message. iWARP has
 * no Send with immediate data, so this value in the second half marks the data as belonging to the
 * Send that follows.
 */
#define IWARP_IMMEDIATE_FOR_SEND UINT32_C(0x53454e44)

enum iwarp_phase {
	IWARP_AWAIT_REPLY, /* TCP may still be connecting */
	IWARP_AWAIT_RTR,
	/* established, but MPA forbids the responder to send before it receives a frame */
	IWARP_AWAIT_FIRST,
	IWARP_OPEN,
	IWARP_ENDED,
};

/* A Read or an atomic from the peer whose response has not been fully framed. */
struct iwarp_response {
	bool atomic;
	union {
		struct rdmap_read read; /* the part that has yet to be sent */
		struct rdmap_atomic_response result;
	};
};

/* Which side has a partly framed message. Peers do not expect messages to be interleaved. */
enum iwarp_turn {
	IWARP_ANYONE,
	IWARP_REQUESTER,
	IWARP_RESPONDER,
};

/* sq.head <= taken <= framed <= sq.tail, all of them indices into the send queue. */
struct iwarp_tx {
	struct iwarp_buffer buffer;
	struct rdmap_sequence sequence;
	uint32_t taken;	  /* the requests before this one have been written to the socket */
	uint32_t framed;  /* the next request to frame */
	uint32_t offset;  /* how many of that request's bytes have been framed */
	uint32_t fetches; /* Reads and atomics that are framed and unanswered */
	/* messages completed on each queue, to match a Terminate's MSN to a request */
	uint32_t retired[RDMAP_QUEUE_REQUEST + 1];
	enum iwarp_turn turn;
	bool responded;	 /* the last message was a response, so a request goes next */
	bool unfinished; /* there is more to do as soon as the socket is writable */
	int error;	 /* send() has failed; the connection ends once all input is read */
};

struct iwarp_rx {
	struct iwarp_buffer buffer;
	struct rdmap_sequence sequence;
	uint64_t fetched; /* bytes received for the oldest Read */
	uint32_t written; /* bytes of the latest Write, for an Immediate that follows it */
	bool writing;
	bool has_immediate; /* for the next Send */
	__be32 immediate;
};

/*
 * Stalls are measured in timer ticks, so that the data path neither reads the clock nor resets a
 * timer. The peer may be served by the same event loop, so a tick that the loop reaches late counts
 * as only a quarter.
 */
#define IWARP_TICKS_PER_STALL 4
#define IWARP_LATE_TICKS_PER_TICK 4

struct iwarp_stall {
	uint64_t late_at; /* the next tick is late if it comes after this */
	uint8_t tx, rx;	  /* time since each direction last made progress, in quarter ticks */
	bool ticking;
};

struct iwarp_conn {
	struct cm_conn *cm;
	struct soft_qp *qp;
	int fd;
	enum iwarp_phase phase;
	struct mpa_terms terms;
	unsigned watching;
	struct iwarp_stall stall;
	bool peer_silent; /* nothing has been received since the MPA reply */
	bool fin_sent;

	struct iwarp_tx tx;
	struct iwarp_rx rx;

	uint32_t response_head, response_tail, response_mask;
	struct iwarp_response responses[];
};

/* The provider's state for a struct cm_request. */
struct iwarp_request {
	struct mpa_hello hello;
	size_t have;
	uint8_t bytes[MPA_HELLO_MAX];
};

/* port.c, with no lock. See struct cm_provider. */
int ibal__iwarp_listen(struct cm_port *port, int backlog);
int ibal__iwarp_take(struct cm_port *port, struct cm_request *request);
void ibal__iwarp_unlisten(struct cm_port *port);
int ibal__iwarp_read_request(struct cm_request *request);
void ibal__iwarp_reject(struct cm_request *request, const struct cm_data *data);
void ibal__iwarp_drop(struct cm_request *request);

/* handshake.c */
struct mpa_hello ibal__iwarp_request(const struct iwarp_conn *conn);
/* Moves the QP to RTS, and reports that to al/cm. data is the private data of the reply. */
void ibal__iwarp_establish(struct iwarp_conn *conn, const void *data, size_t length);
void ibal__iwarp_take_reply(struct iwarp_conn *conn);
/*
 * Handles the first valid frame that a responder receives. Returns true if that consumes the frame.
 */
bool ibal__iwarp_take_first(struct iwarp_conn *conn, const struct rdmap_segment *segment);

/* drive.c */
extern const struct soft_transport ibal__iwarp_transport;
ibal_task_fn ibal__iwarp_run;
/* Writes as much as the socket takes, and arranges for the dispatcher to do the rest. */
void ibal__iwarp_push(struct iwarp_conn *conn);

/* transmit.c */
/* Frames as much as is due and fits in the buffer. Returns whether it ran out of room. */
bool ibal__iwarp_frame(struct iwarp_conn *conn);
/* Frames an empty Write, which no peer's application sees. */
void ibal__iwarp_frame_empty(struct iwarp_conn *conn);

/* egress.c */
/*
 * Writes the buffer to the socket. Returns true if it is now empty, as it also is after an error.
 */
bool ibal__iwarp_write(struct iwarp_conn *conn);
/* Completes the oldest request. */
void ibal__iwarp_retire(struct iwarp_conn *conn, enum ibv_wc_status status);
/* Completes the requests written to the socket, up to the first that awaits a response. */
void ibal__iwarp_retire_taken(struct iwarp_conn *conn);

/* receive.c */
/* Acts on the whole frames in the buffer. */
void ibal__iwarp_deliver(struct iwarp_conn *conn);

/* end.c. The first six functions end the connection, which must not have ended already. */
/* An orderly close, after sending what has been framed. */
void ibal__iwarp_finish(struct iwarp_conn *conn, const struct cm_end *end);
void ibal__iwarp_abort(struct iwarp_conn *conn, int cause, const char *why);
/* The socket has given this error, or 0 for the peer's FIN. */
void ibal__iwarp_lost(struct iwarp_conn *conn, int err);
/* Sends a Terminate. culprit is the received frame that caused the fault, or NULL. */
void ibal__iwarp_terminate(struct iwarp_conn *conn, int cause, enum iwarp_fault fault,
			   const uint8_t *culprit);
void ibal__iwarp_terminated(struct iwarp_conn *conn, const struct rdmap_terminate *terminate);
/* Fails a request for a local reason. Earlier requests that are not complete are flushed. */
void ibal__iwarp_fail_request(struct iwarp_conn *conn, uint32_t index, enum ibv_wc_status status);
/* The first is a soft_transport hook. The others are cm_provider hooks, called with no lock. */
void ibal__iwarp_shutdown(struct soft_qp *qp);
void ibal__iwarp_hang_up(struct cm_conn *cm, int cause);
int ibal__iwarp_close(struct cm_conn *cm, bool force);

/* A zero-length access needs neither a valid key nor access rights. */
static inline enum soft_denial iwarp_map(struct soft_qp *qp, uint32_t stag, uint64_t offset,
					 uint64_t length, unsigned access, void **memory)
{
	if (!length)
		return SOFT_GRANTED;
	if (unlikely(!(qp->attr.qp_access_flags & access)))
		return SOFT_NO_RIGHT;
	return ibal__soft_map_remote(qp, stag, offset, length, access, memory);
}

/* Checks and maps the target of a Read Request or an atomic. */
static inline enum iwarp_fault iwarp_map_source(const struct iwarp_conn *conn, uint32_t stag,
						uint64_t offset, uint32_t length, unsigned access,
						void **memory)
{
	static const enum iwarp_fault faults[] = {
		[SOFT_NO_SUCH_KEY] = RDMAP_FAULT_STAG,
		[SOFT_OTHER_PD] = RDMAP_FAULT_WRONG_STREAM,
		[SOFT_OUT_OF_BOUNDS] = RDMAP_FAULT_BOUNDS,
		[SOFT_NO_RIGHT] = RDMAP_FAULT_RIGHTS,
	};

	return faults[iwarp_map(conn->qp, stag, offset, length, access, memory)];
}

/* The STag that a Read gives for its local buffers, so that no real key is sent. Never 0. */
static inline uint32_t iwarp_sink_stag(uint32_t index)
{
	return index << 8 | 1;
}

/* How many messages a request puts on an untagged queue. */
static inline uint32_t iwarp_messages(enum ibv_wr_opcode opcode, enum rdmap_queue queue)
{
	if (queue == RDMAP_QUEUE_REQUEST)
		return soft_fetches(opcode);
	if (opcode == IBV_WR_SEND_WITH_IMM)
		return 2;
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_INV ||
	       opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Where the next frame is to be built. */
static inline uint8_t *iwarp_tx_end(const struct iwarp_conn *conn)
{
	return conn->tx.buffer.block + conn->tx.buffer.end;
}

#endif
