/*
 * The interface between al/cm ("the layer" below) and a connection manager.
 *
 * A provider moves handshakes along and has no lifetime logic: deadlines, limits and the order of
 * teardown are the layer's. No call blocks. Calls return 0 or -errno and never call a user. Calls
 * on one port, one request or one connection never overlap, but they come from any thread, and a
 * connection's can overlap the provider's own tasks and data path. Only listen and connect set
 * error text. Addresses are AF_INET or AF_INET6, and private data is within the limits.
 *
 *   passive:  listen, take ... unlisten
 *             for each taken:  read_request ..., then reject, drop or accept
 *   active:   connect
 *   after connect or accept:  hang_up, close ...
 */
#ifndef AL_PROVIDER_CM_PROVIDER_H
#define AL_PROVIDER_CM_PROVIDER_H

#include <poll.h>

#include <ibal/cm.h>

#include "al/provider/address.h"
#include "al/provider/provider.h"

struct cm_data {
	size_t length;
	uint8_t bytes[IBAL_MAX_PRIVATE_DATA];
};

enum cm_message {
	CM_CONNECT,
	CM_ACCEPT,
	CM_REJECT,
};

/* A listening endpoint, which serves every device of the provider. It belongs to no adapter. */
struct cm_port {
	union cm_address address; /* what to bind; if its port is 0, listen stores the one chosen */
	int fd;			  /* the layer calls take while this is readable */
	void *private;
	/* Set by listen if the address belongs to one device; else empty. */
	char device[IBAL_DEV_NAME_MAX];
	const char *why; /* for the log: take may explain its error here */
};

/*
 * An incoming connection request. It must not depend on any port, adapter, instance or thread: its
 * listener may be gone before it is, and a QP of another instance may accept it. The layer zeroes
 * it, and may move it in memory between calls.
 */
struct cm_request {
	int fd; /* the layer calls read_request again when this is readable */
	void *private;
	/* The rest must be set by the time that read_request returns 0. */
	union cm_address local, peer;
	char device[IBAL_DEV_NAME_MAX]; /* empty: any device of this provider can accept it */
	uint8_t port;
	struct cm_data data;
	/* After -ENODEV: the kernel's index of the removed device, as identify gives it; or -1. */
	int removed_index;
};

/* The read depths of a request, as struct ibal_peer names them. */
struct cm_depths {
	uint32_t initiator_depth, responder_resources;
};

/* For a depth that the peer or the driver has not stated. It is above every device's limit. */
#define CM_DEPTH_UNSAID UINT32_MAX

struct cm_end {
	/* 0 (orderly), -ECONNREFUSED, -ETIMEDOUT, -EHOSTUNREACH, -ECONNRESET, -ENODEV or -EIO. */
	int cause;
	const char *why; /* for the log; may be NULL */
	int reject_reason;
	const void *data; /* of a reject */
	size_t length;
};

struct cm_conn;

/*
 * Calls from a provider to the layer, allowed from the start of connect or accept to the end of
 * close. All but modify_qp only record the news and defer the work, so they are safe from any
 * thread and under any of the provider's locks. They copy their arguments, and data may be NULL.
 */
struct cm_upcalls {
	/*
	 * The QP is in RTS and may be posted to. data is the peer's reply to a connect. Completions
	 * may arrive before this call: the layer delays their delivery.
	 */
	void (*established)(struct cm_conn *cm, const union cm_address *local, const void *data,
			    size_t length);
	/*
	 * The connection has ended, or was never established. Only the first call counts. Before
	 * it, put the completions of all received messages in the CQ. The layer then calls hang_up
	 * and moves the QP to the error state. The provider may flush the QP sooner, but only after
	 * this call.
	 */
	void (*ended)(struct cm_conn *cm, const struct cm_end *end);
	/* The local address has moved to another port. The connection goes on, if it can. */
	void (*addr_changed)(struct cm_conn *cm);
	/* Modifies the QP, from a task and with no lock held. -ENOTCONN once the QP has ended. */
	int (*modify_qp)(struct cm_conn *cm, const struct ibv_qp_attr *attr, int mask);
};

/* One QP's connection. The layer sets all but the last three fields before connect or accept. */
struct cm_conn {
	const struct cm_upcalls *upcalls;
	/*
	 * The state of the connection's object, for ibal_task_init() and ibal_obj_resume(). Its
	 * tasks start after connect or accept has returned, and stop before the first close. The
	 * adapter and the QP outlast the last close.
	 */
	void *object;
	struct adapter *adapter;
	struct ibv_qp *qp; /* in INIT, perhaps with receives posted */
	uint8_t port;
	/*
	 * Defaults are filled in, except for the GID index and the MTU. The provider lowers the
	 * read depths to the peer's.
	 */
	struct ibal_path path;
	union cm_address local; /* for connect: the source, or AF_UNSPEC */
	union cm_address peer;
	struct cm_data data; /* to send */
	int timeout_ms;	     /* a hint, or negative: the layer enforces it by hang_up */
	void *private;
	/* hang_up may set this, to keep the QP out of the error state until the close. */
	bool close_needs_qp;
	/* For the provider: a task's memory must last until teardown, even if connect fails. */
	struct ibal_task task;
};

struct cm_provider {
	size_t (*max_private_data)(const struct adapter *adapter, enum cm_message message);

	/*
	 * A failure leaves nothing behind. -EADDRNOTAVAIL or -ENODEV: the address is not one of
	 * this provider's. The IPv6 wildcard takes IPv4 peers too.
	 */
	int (*listen)(struct cm_port *port, int backlog);
	/*
	 * Takes one incoming connection, without waiting for its request. -EAGAIN: there is none.
	 * -ECONNABORTED: that one failed, so call again. -ENODEV: request->device has gone.
	 * -EREMCHG: the port's address has moved to another port of a bond. After any other error,
	 * such as -EMFILE, the layer leaves the port alone for a while.
	 */
	int (*take)(struct cm_port *port, struct cm_request *request);
	/*
	 * Optional: a device has been opened, and may have appeared after the port began to listen.
	 */
	void (*refresh)(struct cm_port *port);
	/* Must close the port even if a forked child has the descriptors open. */
	void (*unlisten)(struct cm_port *port);

	/*
	 * Called straight after take, and again after each -EAGAIN, up to a deadline. 0 means that
	 * the request is complete, and the layer stops watching its fd. After an error the layer
	 * calls drop.
	 */
	int (*read_request)(struct cm_request *request);
	/* For a complete request. adapter is the device that it arrived on. */
	struct cm_depths (*read_depths)(const struct cm_request *request,
					const struct adapter *adapter);
	/* These two free the request. drop is for one that was never complete. */
	void (*reject)(struct cm_request *request, const struct cm_data *data);
	void (*drop)(struct cm_request *request);

	/*
	 * These start a handshake, which continues in the provider's tasks and ends with
	 * cm_established() or cm_ended(); either may also be called before they return. The
	 * provider moves the QP to RTS. They return an error only for a local failure (no memory or
	 * descriptor, a source that cannot be bound), and then leave nothing allocated and the QP
	 * and the request unchanged. Any failure that a peer or a route can cause goes to
	 * cm_ended(). On success, the connection owns the request's private state and fd.
	 */
	int (*connect)(struct cm_conn *conn);
	int (*accept)(struct cm_conn *conn, struct cm_request *request);
	/* Optional: data has arrived, and the provider has not called cm_established() yet. */
	void (*heard_peer)(struct cm_conn *conn);
	/*
	 * Called once, in any state, when the QP ends or is destroyed (even after cm_ended()), and
	 * before the layer moves the QP to the error state. If cause is 0, close gracefully: sends
	 * that have completed must still reach the peer. Otherwise the peer should see an error, if
	 * the transport can signal one.
	 */
	void (*hang_up)(struct cm_conn *conn, int cause);
	/*
	 * Frees the connection, soon after hang_up; the QP may live on. Return -EAGAIN to linger
	 * (to write what is left, or to wait for the peer's close): it is then called again every
	 * few milliseconds. No task runs meanwhile, so do that I/O here. After the layer's deadline
	 * "force" is set, and then return -EAGAIN only for a wait that cannot be cut short.
	 */
	int (*close)(struct cm_conn *conn, bool force);
	/*
	 * Whether something has arrived that the provider's task has yet to read. The layer asks
	 * before it lets a handshake time out. It can overlap hang_up, and come after it.
	 */
	bool (*has_input)(struct cm_conn *conn);
};

extern const struct cm_provider ibal__rdmacm_provider;
extern const struct cm_provider ibal__iwarp_provider;

/* The provider that connects an adapter's QPs. -EOPNOTSUPP, with error text, if it is not built. */
int ibal__cm_provider_for(const struct adapter *adapter, const struct cm_provider **provider);
/* The name and port of the verbs device that owns a local address. It sets error text. */
int ibal__cm_device_at(const union cm_address *local, char name[IBAL_DEV_NAME_MAX], uint8_t *port);

static inline bool cm_fd_is_readable(int fd)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 0) > 0;
}

static inline void cm_established(struct cm_conn *cm, const union cm_address *local,
				  const void *data, size_t length)
{
	cm->upcalls->established(cm, local, data, length);
}

static inline void cm_ended(struct cm_conn *cm, const struct cm_end *end)
{
	cm->upcalls->ended(cm, end);
}

static inline void cm_addr_changed(struct cm_conn *cm)
{
	cm->upcalls->addr_changed(cm);
}

static inline int cm_modify_qp(struct cm_conn *cm, const struct ibv_qp_attr *attr, int mask)
{
	return cm->upcalls->modify_qp(cm, attr, mask);
}

#endif
