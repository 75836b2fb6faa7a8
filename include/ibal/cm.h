/*
 * Connecting QPs by IPv4 or IPv6 address, on any device. No call waits for a peer: the outcome
 * comes to the QP's on_event. Listeners and requests are objects of <ibal/obj.h>, and they and the
 * QP can be destroyed at any point of a handshake. Include this header outside extern "C".
 */
#ifndef IBAL_CM_H
#define IBAL_CM_H

#include <sys/socket.h>

#include <ibal/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
typedef struct { ibal_obj_t obj; } ibal_listener_t;
typedef struct { ibal_obj_t obj; } ibal_connreq_t;
/* clang-format on */

/* Every device can carry this much private data, in a connect, an accept or a reject. */
#define IBAL_PORTABLE_PRIVATE_DATA 56
/* No device carries more. */
#define IBAL_MAX_PRIVATE_DATA 512

struct ibal_conn_attr {
	const void *private_data;      /* copied */
	size_t private_data_len;       /* past the device's limit: -EMSGSIZE */
	const struct sockaddr *source; /* for a connect; NULL: chosen by the route */
	int timeout_ms; /* for the whole handshake, routes included; 0: 20 s; negative: no limit */
};

/*
 * The verbs device and port that own a local address, or that the route to a remote one leaves
 * by. It sends nothing. -ENODEV if there is none: the soft device is chosen only by name. port may
 * be NULL.
 */
IBAL_MUST_CHECK int ibal_dev_find(const struct sockaddr *address, struct ibal_dev_info *info,
				  uint8_t *port);

/* ---- Listeners and requests ---- */

struct ibal_peer {
	struct sockaddr_storage address, local;
	ibal_dev_t dev; /* the listening instance's device on which the request arrived */
	uint8_t port;
	const void *private_data; /* valid only during the callback; the transport may pad it */
	size_t private_data_len;
	/*
	 * How many RDMA reads the peer will serve at once, and how many it will issue, capped at
	 * the device's limits. As in rdma_cm, each has the name of the field of the accepting QP's
	 * path that should be set to it.
	 */
	uint8_t initiator_depth, responder_resources;
};

struct ibal_listener_attr {
	struct ibal_obj_attr obj;
	const struct sockaddr *address; /* required; it may be a wildcard, and its port 0 */
	/* The limit on unanswered requests, beyond which peers must wait; 0: 128. */
	int backlog;
	/*
	 * Required. The request stays valid after the callback, for any thread and any instance,
	 * until it is answered, is destroyed (alone or with the listener) or times out. The last
	 * two reject it. One listener's calls never overlap.
	 */
	void (*on_request)(ibal_connreq_t request, const struct ibal_peer *peer, void *context);
	int timeout_ms;		 /* for answering a request; 0: 10 s; negative: no limit */
	ibal_event_fn *on_event; /* IBAL_EVENT_ADDR_CHANGE; it never overlaps on_request */
};

/* parent: one device, or the instance for every device that it has open or opens later. */
IBAL_MUST_CHECK int ibal_listener_create(ibal_obj_t parent, const struct ibal_listener_attr *attr,
					 ibal_listener_t *listener);
/* The address with the port that was chosen. */
IBAL_MUST_CHECK int ibal_listener_get_addr(ibal_listener_t listener,
					   struct sockaddr_storage *address);

/*
 * Gets the ibal_peer that on_request was given. Up to room bytes of the private data are copied to
 * buffer. peer->private_data then points to it, and peer->private_data_len is the number copied.
 */
IBAL_MUST_CHECK int ibal_connreq_get_peer(ibal_connreq_t request, struct ibal_peer *peer,
					  void *buffer, size_t room);

/* Prepares a new QP, which is pinned meanwhile: post its receives here. Returns 0 or -errno. */
typedef int ibal_prepare_fn(ibal_qp_t qp, void *context);

/*
 * Creates a QP on the request's port, calls prepare unless it is NULL, and accepts the request with
 * that QP. After an error there is no QP, and the request is unanswered. Once the QP exists the
 * call returns 0: a later failure rejects the request, and ends the QP with
 * IBAL_EVENT_DISCONNECTED, as the failure of any connection does.
 */
IBAL_MUST_CHECK int ibal_connreq_accept(ibal_connreq_t request, ibal_pd_t pd,
					const struct ibal_qp_attr *qp_attr,
					ibal_prepare_fn *prepare,
					const struct ibal_conn_attr *attr);

/* Rejects the request and destroys it. The peer's QP ends with -ECONNREFUSED. */
int ibal_connreq_reject(ibal_connreq_t request, const struct ibal_conn_attr *attr);

/* ---- Connections ---- */

/*
 * Connect and accept need a QP that has never been connected, linked or modified (else -EISCONN, or
 * -ENOTCONN if it has ended). If the call returns 0, the QP gets IBAL_EVENT_CONNECTED if the
 * handshake succeeds, and in any case one IBAL_EVENT_DISCONNECTED when it ends. If the call fails,
 * the QP and the request are unchanged. Post receives first: the peer may send at once.
 */
IBAL_MUST_CHECK int ibal_qp_connect(ibal_qp_t qp, const struct sockaddr *peer,
				    const struct ibal_conn_attr *attr);
/*
 * The QP may be in any instance, but must be on the same adapter and port as the request (else
 * -EXDEV).
 */
IBAL_MUST_CHECK int ibal_qp_accept(ibal_qp_t qp, ibal_connreq_t request,
				   const struct ibal_conn_attr *attr);

/*
 * Ends the QP with status 0, and tells the peer, or abandons a handshake. Sends that have
 * completed still arrive; the others come back flushed. On a QP that has ended it does nothing.
 */
int ibal_qp_disconnect(ibal_qp_t qp);

/*
 * The two ends of a connection, also after it has ended. A connect's local address is AF_UNSPEC
 * until it is known, at the latest at IBAL_EVENT_CONNECTED. -ENOTCONN if there was no connect or
 * accept. Either pointer may be NULL.
 */
IBAL_MUST_CHECK int ibal_qp_get_endpoints(ibal_qp_t qp, struct sockaddr_storage *local,
					  struct sockaddr_storage *peer);

#ifdef __cplusplus
}
#endif

#endif
