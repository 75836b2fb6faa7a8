/* The cm_provider table for soft QPs, and the setup of a connection. */
#include <stdlib.h>

#include "al/core/class_ext.h"
#include "al/provider/soft/iwarp/conn.h"
#include "al/provider/soft/iwarp/tcp.h"

static size_t max_private_data(const struct adapter *adapter, enum cm_message message)
{
	(void)adapter;
	(void)message;
	return MPA_PRIVATE_MAX;
}

/*
 * MPA_DEPTH_UNSAID needs no special case: it is above the device's limit, like any excessive depth.
 */
static struct cm_depths read_depths(const struct cm_request *request, const struct adapter *adapter)
{
	const struct iwarp_request *state = request->private;

	(void)adapter;
	return (struct cm_depths){ state->hello.ird, state->hello.ord };
}

static void free_conn(struct iwarp_conn *conn)
{
	iwarp_buffer_return(&conn->tx.buffer, conn->qp->dev);
	free(conn);
}

/* Also allocates the transmit buffer, for the hello. */
static struct iwarp_conn *new_conn(struct cm_conn *cm)
{
	uint32_t ird = min_u32(cm->path.responder_resources, SOFT_MAX_RD_ATOMIC);
	/* siw rounds the depth that it is offered up to a power of two, and then uses it all. */
	uint32_t slots = round_up_pow2(ird);
	struct iwarp_conn *conn = calloc(1, sizeof(*conn) + slots * sizeof(conn->responses[0]));

	if (!conn)
		return NULL;
	conn->cm = cm;
	conn->qp = soft_qp_of(cm->qp);
	conn->terms.ird = (uint16_t)ird;
	conn->terms.ord = (uint16_t)min_u32(cm->path.initiator_depth, SOFT_MAX_RD_ATOMIC);
	conn->response_mask = slots - 1;
	if (!iwarp_buffer_borrow(&conn->tx.buffer, conn->qp->dev)) {
		free(conn);
		return NULL;
	}
	return conn;
}

static void frame_hello(struct iwarp_conn *conn, struct mpa_hello hello)
{
	hello.private_data = conn->cm->data.bytes;
	hello.private_data_len = conn->cm->data.length;
	conn->tx.buffer.end = ibal__mpa_hello_build(conn->tx.buffer.block, &hello);
}

/* Once this returns, any thread that polls the QP's CQ also drives the connection. */
static int attach(struct iwarp_conn *conn)
{
	struct cm_conn *cm = conn->cm;

	ibal_task_init(&cm->task, cm->object, 0, ibal__iwarp_run, conn);
	if (ibal__soft_qp_attach(conn->qp, &ibal__iwarp_transport, conn))
		return conn->qp->dev->gone ? -ENODEV : -ENOTCONN;
	cm->private = conn;
	return 0;
}

/*
 * Returns only local errors. An immediate error from the peer or the route goes in conn->tx.error.
 */
static int dial(struct iwarp_conn *conn)
{
	const struct cm_conn *cm = conn->cm;
	int err = 0;

	conn->fd = ibal__tcp_open(cm->peer.any.sa_family, &cm->local);
	if (conn->fd < 0)
		return conn->fd;
	ibal__tcp_tune(conn->fd, cm->path.traffic_class);
	if (connect(conn->fd, &cm->peer.any, cm_address_size(&cm->peer)) && errno != EINPROGRESS)
		err = -errno;
	if (err == -EADDRNOTAVAIL || err == -EADDRINUSE || err == -ENOBUFS || err == -ENOMEM) {
		ibal__tcp_reset(conn->fd);
		return err;
	}
	conn->tx.error = err;
	return 0;
}

static int cannot_connect(const struct cm_conn *cm, int err)
{
	if (cm->local.any.sa_family == AF_UNSPEC)
		return ibal_set_error(err, "cannot connect to %s: %s",
				      ibal__address_text(&cm->peer).text, ibal__strerror(err));
	return ibal_set_error(err, "cannot connect to %s from %s: %s",
			      ibal__address_text(&cm->peer).text,
			      ibal__address_text(&cm->local).text, ibal__strerror(err));
}

/*
 * A socket that is still connecting gives EAGAIN, like a full one, so that needs no phase of its
 * own.
 */
static int start_connect(struct cm_conn *cm)
{
	struct iwarp_conn *conn = new_conn(cm);
	int err;

	if (!conn)
		return cannot_connect(cm, -ENOMEM);
	frame_hello(conn, ibal__iwarp_request(conn));
	err = dial(conn);
	if (err)
		goto free;
	err = attach(conn);
	if (err)
		goto reset;

	soft_qp_lock(conn->qp);
	if (conn->phase != IWARP_ENDED && conn->tx.error)
		ibal__iwarp_lost(conn, conn->tx.error);
	ibal__iwarp_push(conn);
	soft_qp_unlock(conn->qp);
	return 0;

reset:
	ibal__tcp_reset(conn->fd);
free:
	free_conn(conn);
	return cannot_connect(cm, err);
}

static int start_accept(struct cm_conn *cm, struct cm_request *request)
{
	struct iwarp_request *state = request->private;
	struct iwarp_conn *conn = new_conn(cm);
	int err;

	if (!conn)
		return -ENOMEM;
	conn->fd = request->fd;
	conn->phase = IWARP_AWAIT_RTR;
	conn->terms.rtr = MPA_RTR_SEND | MPA_RTR_WRITE | MPA_RTR_READ;
	frame_hello(conn, ibal__mpa_answer(&state->hello, &conn->terms));
	err = attach(conn);
	if (err) {
		free_conn(conn);
		return err;
	}
	free(state);

	soft_qp_lock(conn->qp);
	if (conn->phase != IWARP_ENDED)
		ibal__tcp_tune(conn->fd, cm->path.traffic_class);
	if (conn->phase == IWARP_AWAIT_RTR && !conn->terms.rtr) {
		conn->phase = IWARP_AWAIT_FIRST;
		ibal__iwarp_establish(conn, NULL, 0);
	}
	ibal__iwarp_push(conn);
	soft_qp_unlock(conn->qp);
	return 0;
}

static bool has_input(struct cm_conn *cm)
{
	const struct iwarp_conn *conn = cm->private;
	bool readable;

	soft_qp_lock(conn->qp);
	readable = conn->phase != IWARP_ENDED && cm_fd_is_readable(conn->fd);
	soft_qp_unlock(conn->qp);
	return readable;
}

const struct cm_provider ibal__iwarp_provider = {
	.max_private_data = max_private_data,
	.listen = ibal__iwarp_listen,
	.take = ibal__iwarp_take,
	.unlisten = ibal__iwarp_unlisten,
	.read_request = ibal__iwarp_read_request,
	.read_depths = read_depths,
	.reject = ibal__iwarp_reject,
	.drop = ibal__iwarp_drop,
	.connect = start_connect,
	.accept = start_accept,
	.hang_up = ibal__iwarp_hang_up,
	.close = ibal__iwarp_close,
	.has_input = has_input,
};
