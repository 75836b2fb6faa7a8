/*
 * The transport that links a QP to one in another process, over a Unix socket of their own.
 *
 *	drive.c		the socket's I/O, and who drives it
 *	requester.c	this QP's requests, and the peer's responses
 *	responder.c	the peer's requests
 *	wire.c		the frames
 *	socket.c	finding the peer
 *
 * The responder carries out one request at a time, in order, by the rules of request.h. It never
 * stops reading, since acknowledgements come on the same socket, and it stores no request. So it
 * skips one that it cannot take yet, and all that follow, and later asks for them again.
 *
 * The QP's lock guards all of it. Failing the QP also closes the socket, gives back the
 * buffers and flushes the requests.
 */
#ifndef AL_PROVIDER_SOFT_REMOTE_REMOTE_H
#define AL_PROVIDER_SOFT_REMOTE_REMOTE_H

#include "al/provider/soft/iwarp/buffer.h"
#include "al/provider/soft/parts.h"
#include "al/provider/soft/remote/socket.h"
#include "al/provider/soft/remote/wire.h"

/*
 * The most bytes framed for one write. shutdown_link() can make a full socket take this much more.
 */
#define REMOTE_BATCH_SIZE ((size_t)4 * (REMOTE_PAYLOAD_MAX + 2 * REMOTE_OVERHEAD_MAX))

struct remote_requester {
	uint32_t next;	  /* the index in the send queue of the next request to frame */
	uint32_t offset;  /* and how many of its bytes have been framed */
	uint32_t window;  /* how many requests may be outstanding at once */
	uint32_t fetches; /* outstanding reads and atomics */
	uint32_t fetched; /* bytes received for the oldest of those */
	bool paused;	  /* the peer has no receive posted (RNR) */
	uint8_t rnr_timer;
	bool owes_restart;
};

enum remote_intake {
	REMOTE_TAKING,
	REMOTE_STARVED,	   /* skipping until a receive is posted */
	REMOTE_BUSY,	   /* skipping until all that is owed has been framed */
	REMOTE_RESTARTING, /* skipping until REMOTE_RESTART */
	REMOTE_REFUSING,   /* skipping for good */
};

struct remote_responder {
	enum remote_intake intake;
	bool unfinished; /* more bytes of the request are to be received, or sent in response */
	uint32_t offset; /* bytes received or sent so far */
	uint32_t owed_acks;
	enum ibv_wc_status owed_status; /* of the request after those, unless IBV_WC_SUCCESS */
	struct soft_send request;
};

struct remote {
	struct soft_qp *qp;
	struct remote_socket socket;
	struct iwarp_buffer in, out;
	bool out_full; /* something could not be framed for want of room */
	struct remote_requester requester;
	struct remote_responder responder;
};

/*
 * The requester and the responder each have one function that frames what is due and fits, and one
 * that handles a frame from the peer. The second returns false if the frame breaks the protocol.
 */
void ibal__remote_frame_requests(struct remote *remote);
bool ibal__remote_take_response(struct remote *remote, const struct remote_frame *frame);
/* Goes back to the oldest incomplete request, so that it and all later ones are sent again. */
void ibal__remote_rewind(struct remote *remote);

void ibal__remote_frame_responses(struct remote *remote);
bool ibal__remote_take_request(struct remote *remote, const struct remote_frame *frame,
			       const struct soft_send *request);
/* Frames the pending acknowledgements and status. The output buffer must have a block. */
void ibal__remote_frame_owed(struct remote *remote);

/* Whether that much payload and a few frames without any can be appended. It can fail the QP. */
static inline bool remote_has_room(struct remote *remote, size_t length)
{
	if (remote->socket.fd < 0)
		return false;
	if (unlikely(!iwarp_buffer_borrow(&remote->out, remote->qp->dev))) {
		ibal__soft_link_cut(remote->qp);
		return false;
	}
	if (remote->out.end + length <= REMOTE_BATCH_SIZE)
		return true;
	remote->out_full = true;
	return false;
}

static inline void remote_append(struct remote *remote, const struct remote_frame *frame,
				 const struct soft_send *request, const struct soft_span *payload)
{
	remote->out.end +=
		ibal__remote_build(remote->out.block + remote->out.end, frame, request, payload);
}

static inline void remote_append_control(struct remote *remote, enum remote_kind kind,
					 uint32_t value)
{
	remote_append(remote, &(struct remote_frame){ .kind = kind, .value = value }, NULL, NULL);
}

/* Narrows a span to a part of itself. */
static inline void remote_narrow(struct soft_span *span, size_t offset, size_t length)
{
	const unsigned count = span->count;

	span->count = 0;
	for (unsigned i = 0; i < count && length; i++) {
		const struct iovec whole = span->iov[i];
		const size_t skipped = min_size(offset, whole.iov_len);
		const size_t size = min_size(whole.iov_len - skipped, length);

		if (size)
			span->iov[span->count++] =
				(struct iovec){ (char *)whole.iov_base + skipped, size };
		offset -= skipped;
		length -= size;
	}
}

#endif
