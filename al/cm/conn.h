/* A QP's connection. connect.c has the calls that create one, and conn.c the rest of its life. */
#ifndef AL_CM_CONN_H
#define AL_CM_CONN_H

#include "al/provider/cm_provider.h"
#include "al/verbs/qp_cm.h"
#include "complib/deadline.h"
#include "complib/lock.h"

/*
 * The QP owns this struct, so the addresses stay valid as long as the QP. The provider's state
 * belongs to a separate object, which is a dependent of the QP. That object is destroyed as soon as
 * the QP ends, and keeps the native QP alive until the connection has closed.
 */
struct conn {
	struct cm_conn cm;
	struct qp_connection hooks;
	struct qp *qp;
	const struct cm_provider *provider;
	bool passive;
	struct ibal_task task;
	struct deadline deadline; /* of the handshake, and later of the close */
	uint64_t closing_since;

	struct lock lock; /* guards the fields below */
	bool established, ended, hung_up;
	union cm_address local;
	char why[160]; /* the provider's description of why it ended, for the log */
};

/* The caller then fills in cm.local, cm.peer, cm.data and cm.timeout_ms. Sets the error text. */
int ibal__conn_new(struct qp *qp, struct conn **made);
/*
 * Connects a pinned QP, or accepts the request on it. On success the QP owns the connection;
 * otherwise the caller must free() it. Sets the error text.
 */
int ibal__conn_start(struct conn *conn, struct cm_request *request);
union cm_address ibal__conn_local(struct conn *conn);

#endif
