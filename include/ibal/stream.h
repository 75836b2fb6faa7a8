/*
 * An asynchronous byte stream over one reliable connection, on any device. It is an object of
 * <ibal/obj.h>. ibal_destroy() passes unfinished operations to on_reclaim, sends the remaining data
 * of completed writes, and then closes the connection gracefully. Destroying the stream's PD,
 * device or instance cuts that short, so wait for the stream first. Include this header outside
 * extern "C".
 */
#ifndef IBAL_STREAM_H
#define IBAL_STREAM_H

#include <sys/uio.h>

#include <ibal/cm.h>

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef struct { ibal_obj_t obj; } ibal_stream_t;
/* clang-format on */

#define IBAL_STREAM_MAX_IOV 1024
#define IBAL_STREAM_MAX_PRIVATE_DATA 36
#define IBAL_STREAM_MIN_WINDOW 4096
#define IBAL_STREAM_MAX_WINDOW (64 << 20)
#define IBAL_STREAM_ALWAYS_COPY SIZE_MAX

struct ibal_io {
	uint64_t id;
	size_t bytes; /* moved, also when status is an error; a read of 0 is end of stream */
	int status;   /* 0, -ECANCELED, -EPIPE (the peer reads no more) or why the stream ended */
	bool is_write;
};

/* One stream's on_io and on_event never overlap. */
struct ibal_stream_attr {
	struct ibal_obj_attr obj;
	struct ibal_conn_attr conn;
	/* Reads complete in order, and so do writes, except that a cancelled one may overtake. */
	void (*on_io)(ibal_stream_t stream, const struct ibal_io *io, void *context);
	/* Returns the operations of a closing stream. One that had finished keeps its result. */
	void (*on_reclaim)(const struct ibal_io *io, void *context);
	/*
	 * Gets IBAL_EVENT_CONNECTED, and IBAL_EVENT_DISCONNECTED once all operations have been
	 * returned. Besides a QP's statuses there are -EPROTO, -EPROTONOSUPPORT (the peer has
	 * another version) and -ECONNABORTED. If the status is not 0, ibal_last_error() says why.
	 */
	ibal_event_fn *on_event;
	/*
	 * How many unread bytes block the writer: a power of two; 0: 256 KiB. The stream uses the
	 * smaller of the two ends' values.
	 */
	uint32_t window;
	/* A buffer of this length or more moves by RDMA read, if both ends agree; 0: 512 KiB. */
	size_t zero_copy_threshold;
	/* How long the peer has to answer a close or a cancel; 0: 10 s; negative: no limit. */
	int close_timeout_ms;
	uint8_t port; /* these two as in struct ibal_qp_attr */
	struct ibal_path path;
};

IBAL_MUST_CHECK int ibal_stream_connect(ibal_pd_t pd, const struct sockaddr *peer,
					const struct ibal_stream_attr *attr, ibal_stream_t *stream);
/*
 * A request that is not from a stream (-EPROTO), or is from another version (-EPROTONOSUPPORT), is
 * rejected. After any other error it is still the caller's to answer.
 */
IBAL_MUST_CHECK int ibal_stream_accept(ibal_pd_t pd, ibal_connreq_t request,
				       const struct ibal_stream_attr *attr, ibal_stream_t *stream);
/*
 * For on_request: finds the connecting stream's conn.private_data within peer->private_data, and
 * returns its exact length, or fails as ibal_stream_accept() would. data may be NULL.
 */
IBAL_MUST_CHECK int ibal_stream_get_private_data(const struct ibal_peer *peer, const void **data);

/*
 * Reads and writes take any memory, registered or not. Any number may be outstanding, even before
 * the connection is up. The iovec array is copied. An accepted operation is returned exactly once,
 * when neither the device nor the peer can access its memory. Lengths that sum past SSIZE_MAX give
 * -EINVAL.
 *
 * A write completes when the stream has taken all its bytes, and an empty one when those before it
 * have completed. -EPIPE: after a shutdown, or the peer reads no more. -ENOTCONN: the stream has
 * ended.
 */
IBAL_MUST_CHECK int ibal_stream_write(ibal_stream_t stream, const struct iovec *iov, int count,
				      uint64_t id);
/*
 * A read completes as soon as it has some bytes, and an empty one gives -EINVAL. Once the stream
 * has ended, reads get the remaining bytes, then end of stream if the peer sent it, else the cause.
 */
IBAL_MUST_CHECK int ibal_stream_read(ibal_stream_t stream, const struct iovec *iov, int count,
				     uint64_t id);
/*
 * Stops every unfinished operation with that id, or gives -ENOENT. Each still comes back through
 * on_io, with -ECANCELED unless it finishes first. The peer gets exactly the bytes of a write that
 * on_io reports, and the stream stays usable.
 */
int ibal_stream_cancel(ibal_stream_t stream, uint64_t id);
/* Half-close, after the queued writes. It has no deadline, and repeating it does nothing. */
int ibal_stream_shutdown(ibal_stream_t stream);
/* Ends the stream at once with -ECONNABORTED. The peer gets an error, and may lose bytes. */
int ibal_stream_abort(ibal_stream_t stream);
/*
 * Moves data, runs on_io for up to budget operations and returns how many; 0 if another thread is
 * delivering. Connecting, zero-copy and closing need the instance's dispatcher as well.
 */
int ibal_stream_process(ibal_stream_t stream, int budget);

struct ibal_stream_info {
	ibal_qp_t qp;	 /* for queries, such as ibal_qp_get_endpoints(), until the stream ends */
	uint32_t window; /* once connected, as agreed */
	size_t zero_copy_threshold;
};
IBAL_MUST_CHECK int ibal_stream_get_info(ibal_stream_t stream, struct ibal_stream_info *info);

struct ibal_stream_counters {
	uint64_t written, read;			    /* bytes */
	uint64_t zero_copy_written, zero_copy_read; /* of those */
	uint64_t data_messages, control_messages;   /* sent */
	uint64_t failed_registrations;		    /* each caused a buffer to be copied instead */
};
IBAL_MUST_CHECK int ibal_stream_get_counters(ibal_stream_t stream,
					     struct ibal_stream_counters *counters);

#ifdef __cplusplus
}
#endif

#endif
