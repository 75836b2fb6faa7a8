/* A connection, from the start of its handshake to its close. It connects a QP to a cm_provider. */
#include "al/cm/conn.h"

#include <stdlib.h>
#include <string.h>

#include "al/core/class_ext.h"

#define LINGER_MS 2000
#define MOST_DELAY_MS 50

/* The state of the connection's object. */
struct transport {
	struct conn *conn; /* NULL if the handshake could not start */
};

static struct conn *conn_of(struct cm_conn *cm)
{
	return container_of(cm, struct conn, cm);
}

static void established(struct cm_conn *cm, const union cm_address *local, const void *data,
			size_t length)
{
	struct conn *conn = conn_of(cm);

	lock_acquire(&conn->lock);
	conn->established = true;
	conn->local = *local;
	lock_release(&conn->lock);
	ibal_task_set_timer(&conn->task, -1);
	ibal__qp_connected(conn->qp, cm->path.initiator_depth, data, length);
}

static void end_qp(struct conn *conn, const struct cm_end *end, bool even_if_established)
{
	bool counts;

	lock_acquire(&conn->lock);
	counts = !conn->ended && (even_if_established || !conn->established);
	conn->ended |= counts;
	if (counts && end->why)
		(void)snprintf(conn->why, sizeof(conn->why), "%s", end->why);
	lock_release(&conn->lock);
	if (counts)
		ibal__qp_end(conn->qp, &(struct qp_end){ .source = QP_END_REPORT,
							 .status = end->cause,
							 .reject_reason = end->reject_reason,
							 .data = end->data,
							 .length = end->length });
}

static void ended(struct cm_conn *cm, const struct cm_end *end)
{
	end_qp(conn_of(cm), end, true);
}

static void addr_changed(struct cm_conn *cm)
{
	ibal__qp_addr_changed(conn_of(cm)->qp);
}

static int modify_qp(struct cm_conn *cm, const struct ibv_qp_attr *attr, int mask)
{
	return ibal__qp_modify_native(conn_of(cm)->qp, attr, mask);
}

static const struct cm_upcalls upcalls = { established, ended, addr_changed, modify_qp };

union cm_address ibal__conn_local(struct conn *conn)
{
	union cm_address local;

	lock_acquire(&conn->lock);
	local = conn->local;
	lock_release(&conn->lock);
	return local;
}

static bool is_hung_up(struct conn *conn)
{
	bool hung_up;

	lock_acquire(&conn->lock);
	hung_up = conn->hung_up;
	lock_release(&conn->lock);
	return hung_up;
}

static bool hang_up(struct qp_connection *hooks, int cause)
{
	struct conn *conn = container_of(hooks, struct conn, hooks);

	conn->provider->hang_up(&conn->cm, cause);
	/*
	 * Do all this under the lock: once the teardown hook sees the flag, the object can be
	 * freed.
	 */
	lock_acquire(&conn->lock);
	conn->hung_up = true;
	ibal_task_defer(&conn->task);
	ibal_obj_resume(conn->cm.object);
	lock_release(&conn->lock);
	return conn->cm.close_needs_qp;
}

static void heard_peer(struct qp_connection *hooks)
{
	struct conn *conn = container_of(hooks, struct conn, hooks);

	if (conn->provider->heard_peer)
		conn->provider->heard_peer(&conn->cm);
}

static void release(struct qp_connection *hooks)
{
	free(container_of(hooks, struct conn, hooks));
}

static bool is_in_handshake(struct conn *conn)
{
	bool in_handshake;

	lock_acquire(&conn->lock);
	in_handshake = !conn->established && !conn->ended;
	lock_release(&conn->lock);
	return in_handshake;
}

/*
 * Unread input postpones the timeout, but only until the provider has read it. A handshake has
 * little input, so this is bounded.
 */
static void check_handshake_deadline(struct conn *conn)
{
	static const struct cm_end late = { .cause = -ETIMEDOUT,
					    .why = "the handshake has passed its deadline" };

	if (!deadline_expired(&conn->deadline))
		ibal_task_set_timer(&conn->task, deadline_next_ms(&conn->deadline));
	else if (conn->provider->has_input(&conn->cm))
		ibal_task_set_timer(&conn->task, 1);
	else
		end_qp(conn, &late, false);
}

static void run(void *arg, unsigned reasons)
{
	struct conn *conn = arg;

	if (is_hung_up(conn))
		ibal_destroy(ibal_obj_handle(conn->cm.object));
	else if ((reasons & IBAL_TASK_TIMER) && is_in_handshake(conn))
		check_handshake_deadline(conn);
}

static void log_why(struct conn *conn)
{
	char why[sizeof(conn->why)];

	lock_acquire(&conn->lock);
	memcpy(why, conn->why, sizeof(why));
	lock_release(&conn->lock);
	if (*why)
		ibal_log(conn->qp, IBAL_LOG_INFO, "its connection with %s is over: %s",
			 ibal__address_text(&conn->cm.peer).text, why);
}

/*
 * If the QP is closing too, it hangs up by itself, once the calls that have it pinned have
 * returned.
 */
static void transport_closing(void *state)
{
	struct conn *conn = ((struct transport *)state)->conn;

	if (!conn)
		return;
	if (!is_hung_up(conn) && gate_is_open(ibal_obj_handle(conn->qp)))
		ibal__qp_disconnect(conn->qp);
	log_why(conn);
}

static int transport_teardown(void *state)
{
	struct conn *conn = ((struct transport *)state)->conn;
	uint64_t spent_ms;
	bool force;

	if (!conn)
		return 0;
	if (!is_hung_up(conn))
		return ibal_obj_wait(state, -1, "the pins on its QP");
	if (!conn->closing_since) {
		conn->closing_since = ibal_now();
		conn->deadline = deadline_after(LINGER_MS);
	}
	force = deadline_expired(&conn->deadline);
	if (!conn->provider->close(&conn->cm, force)) {
		ibal__qp_connection_closed(conn->qp);
		return 0;
	}
	spent_ms = (ibal_now() - conn->closing_since) / NS_PER_MS;
	return ibal_obj_wait(state, (int)min_size(spent_ms / 2 + 1, MOST_DELAY_MS),
			     force ? "the kernel to give up its handshake or its close"
				   : "the peer, or the kernel, to finish with it");
}

static const char *phase_of(const struct conn *conn)
{
	if (conn->ended || conn->hung_up)
		return "ended";
	if (conn->established)
		return "established";
	return conn->passive ? "accepting" : "connecting";
}

static void transport_dump(void *state, struct ibal_dumper *dumper)
{
	struct conn *conn = ((struct transport *)state)->conn;
	const char *phase;

	lock_acquire(&conn->lock);
	phase = phase_of(conn);
	lock_release(&conn->lock);
	ibal_dump_string(dumper, "phase", phase);
	ibal_dump_string(dumper, "peer", ibal__address_text(&conn->cm.peer).text);
}

static const struct ibal_class transport_class = {
	.name = "connection",
	.size = sizeof(struct transport),
	.closing = transport_closing,
	.teardown = transport_teardown,
	.dump = transport_dump,
};

int ibal__conn_new(struct qp *qp, struct conn **made)
{
	const struct cm_provider *provider;
	struct qp_description description;
	struct conn *conn;
	int err;

	ibal__qp_describe(qp, &description);
	err = ibal__cm_provider_for(&description.dev->adapter, &provider);
	if (err)
		return err;
	conn = calloc(1, sizeof(*conn));
	if (!conn) {
		ibal_set_error(-ENOMEM, "cannot connect %s: out of memory", ibal_obj_name(qp));
		return -ENOMEM;
	}
	conn->cm.upcalls = &upcalls;
	conn->cm.adapter = &description.dev->adapter;
	conn->cm.qp = description.native;
	conn->cm.port = description.port;
	conn->cm.path = description.path;
	conn->hooks = (struct qp_connection){ hang_up, heard_peer, release };
	conn->qp = qp;
	conn->provider = provider;
	*made = conn;
	return 0;
}

static int begin_handshake(struct conn *conn, struct cm_request *request)
{
	int err;

	conn->deadline = deadline_after(conn->cm.timeout_ms);
	ibal_task_set_timer(&conn->task, deadline_next_ms(&conn->deadline));
	if (!request)
		return conn->provider->connect(&conn->cm);
	conn->passive = true;
	conn->local = conn->cm.local;
	err = conn->provider->accept(&conn->cm, request);
	if (err)
		return ibal_set_error(err, "cannot accept %s: %s",
				      ibal__address_text(&conn->cm.peer).text, ibal__strerror(err));
	return 0;
}

static int attach_and_begin(struct conn *conn, struct cm_request *request)
{
	int err = ibal__qp_attach(conn->qp, &conn->hooks, ibal__address_text(&conn->cm.peer).text);

	if (err)
		return err;
	err = begin_handshake(conn, request);
	if (err)
		ibal__qp_detach(conn->qp);
	else
		ibal__qp_attached(conn->qp);
	return err;
}

int ibal__conn_start(struct conn *conn, struct cm_request *request)
{
	const ibal_obj_t parent = ibal_obj_handle(conn->qp);
	struct transport *transport;
	ibal_obj_t handle;
	int err = ibal_obj_new(&transport_class, &parent, 1, NULL, &conn->cm.object);

	if (err)
		return err;
	transport = conn->cm.object;
	ibal_task_init(&conn->task, transport, 0, run, conn);
	err = attach_and_begin(conn, request);
	if (err) {
		ibal_obj_abort(transport);
		return err;
	}
	transport->conn = conn;
	/*
	 * This fails only if the QP is being destroyed. Behave as if that destroy came after this
	 * call.
	 */
	(void)!ibal_obj_commit(transport, &handle);
	return 0;
}
