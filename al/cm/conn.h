/* A QP's connection: connect.c has the calls that make one, and conn.c its life from there. */
#ifndef AL_CM_CONN_H
#define AL_CM_CONN_H

#include "al/provider/cm_provider.h"
#include "al/verbs/qp_cm.h"
#include "complib/deadline.h"
#include "complib/lock.h"

/*
 * The QP owns this memory, so the addresses last as long. The transport hangs on an object that is
 * made from the QP: it goes as soon as the QP ends, and keeps the native QP until it has closed.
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

	struct lock lock; /* for the rest */
	bool established, ended, hung_up;
	union cm_address local;
	char why[160]; /* the transport's account of the end, until it is logged */
};

/* For the caller to fill in cm.local, cm.peer, cm.data and cm.timeout_ms. It sets error text. */
int ibal__conn_new(struct qp *qp, struct conn **made);
/*
 * Connects, or accepts a request, on a pinned QP. After 0 the QP owns the connection; else free()
 * it. It sets error text.
 */
int ibal__conn_start(struct conn *conn, struct cm_request *request);
union cm_address ibal__conn_local(struct conn *conn);

#endif
