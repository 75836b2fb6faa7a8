/* What a connection manager needs of a QP. The caller must keep the QP from being freed. */
#ifndef AL_VERBS_QP_CM_H
#define AL_VERBS_QP_CM_H

#include "al/verbs/dev.h"

#define QP_PRIVATE_DATA_MAX 512

struct qp;

extern const struct ibal_class ibal__qp_class;

/* A QP's connection, as the QP knows it. It must last until its release. */
struct qp_connection {
	/*
	 * Called once, with the first cause, before the QP is moved to the error state: when the QP
	 * has ended, or is closing. It runs under the QP's control mutex, so of the
	 * calls below it may make only ibal__qp_end() and ibal__qp_connected(). If it returns true,
	 * the QP stays out of the error state until ibal__qp_connection_closed().
	 */
	bool (*hang_up)(struct qp_connection *connection, int cause);
	/* Data has arrived during the handshake. It runs under the same mutex, before hang_up. */
	void (*heard_peer)(struct qp_connection *connection);
	/* Called once, just before the QP's on_destroyed. It may be NULL. */
	void (*release)(struct qp_connection *connection);
};

struct qp_description {
	struct dev *dev;
	struct ibv_qp *native;
	uint8_t port;
	struct ibal_path path; /* with the defaults, except those of the GID index and the MTU */
};

void ibal__qp_describe(const struct qp *qp, struct qp_description *description);

/*
 * Claims a QP that has never been linked, connected or moved past INIT; else returns -EISCONN,
 * -ENOTCONN or -ENODEV, with error text. On success the caller holds the QP's control mutex, so
 * that hang_up cannot run while the handshake starts. It must release that with one of the next two
 * functions, and must not call the user meanwhile. peer names the other end in the log.
 */
int ibal__qp_attach(struct qp *qp, struct qp_connection *connection, const char *peer);
/* The handshake has started. Completions are delayed until IBAL_EVENT_CONNECTED or the end. */
void ibal__qp_attached(struct qp *qp);
/* It could not start. The QP is as it was, and neither of the connection's functions is called. */
void ibal__qp_detach(struct qp *qp);
/* The attached connection, also after the end, or NULL. It takes the control mutex. */
struct qp_connection *ibal__qp_connection(struct qp *qp);

/*
 * ibv_modify_qp(), under the control mutex. -ENOTCONN once the QP is being stopped. Sets no error
 * text.
 */
int ibal__qp_modify_native(struct qp *qp, const struct ibv_qp_attr *attr, int mask);

/*
 * These only record the news and defer the work, so they are safe under any lock. They copy up to
 * QP_PRIVATE_DATA_MAX bytes of data, which may be NULL.
 */

/*
 * Enables sends, and raises IBAL_EVENT_CONNECTED. It does nothing once hang_up is due. read_depth
 * is how many reads the peer lets the QP have under way.
 */
void ibal__qp_connected(struct qp *qp, uint8_t read_depth, const void *data, size_t length);

/*
 * What reported that a QP has ended. The first report counts, unless a later one gives a better
 * cause.
 */
enum qp_end_source {
	QP_END_FLUSH,	/* a flushed completion, which says nothing of the cause */
	QP_END_REPORT,	/* an event of the device or the connection, or a deadline */
	QP_END_FAILURE, /* a failed request, or the loss of the device */
	QP_END_USER,
};

struct qp_end {
	enum qp_end_source source;
	bool by_destroy; /* with QP_END_USER: not by a disconnect */
	int status;
	enum ibv_wc_status wc_status;
	int reject_reason;
	const void *data;
	size_t length;
};

void ibal__qp_end(struct qp *qp, const struct qp_end *end);
void ibal__qp_connection_closed(struct qp *qp);
void ibal__qp_addr_changed(struct qp *qp);

/*
 * Ends the QP with status 0 unless it has ended, hangs up, and starts to stop it at once. It takes
 * the control mutex, and calls the provider.
 */
void ibal__qp_disconnect(struct qp *qp);

#endif
