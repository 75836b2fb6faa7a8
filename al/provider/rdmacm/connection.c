/*
 * One connection's handshake, driven by the events of its id.
 *
 *   InfiniBand, RoCE   active:   address, route, connect, RESPONSE, QP to RTS, establish
 *                      passive:  QP to RTS, accept, ESTABLISHED
 *   iWARP              active:   address, route, connect (on a helper thread), ESTABLISHED
 *                      passive:  accept, ESTABLISHED
 *
 * After a disconnect, close waits for DISCONNECTED on iWARP, and elsewhere leaves that to linger.c.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "al/core/class_ext.h"
#include "al/provider/rdmacm/rdmacm.h"
#include "complib/clock.h"
#include "complib/thread.h"
#include "complib/util.h"

/* The timeout for resolving the address, and again for the route. */
#define RESOLVE_MS 5000
#define EVENTS_PER_TURN 8
#define WHY_SIZE 160
/*
 * Data often overtakes the ready-to-use (RTU) message, so treat that as lost only after this long.
 */
#define READY_TO_USE_MS 20
/* librdmacm picks a source port without checking that it is free in TCP, which siw also needs. */
#define PORT_ATTEMPTS 32
/* With ADAPTER_DESTROY_AWAITS_CLOSE, the driver resets a connection that has not closed in 60 s. */
#define SLOWEST_CLOSE_MS 65000

enum phase {
	PHASE_RESOLVING,
	PHASE_REQUESTED, /* a request that is still to be accepted */
	/* On iWARP, a disconnect or destroy would sleep in the kernel until this phase is over. */
	PHASE_HANDSHAKE,
	PHASE_ESTABLISHED,
	PHASE_OVER,
};

/*
 * rdma_notify() leaves it to a kernel worker to cancel the retransmissions of the accept. If a
 * disconnect comes first, nothing cancels them, and destroying the id blocks for over a minute.
 */
enum notice {
	NOTICE_NONE,
	NOTICE_GIVEN,  /* rdma_notify() was called, so do not disconnect until the next event */
	NOTICE_BARRED, /* hang_up came first, so do not call rdma_notify() */
};

struct connection {
	struct cm_conn *conn;
	struct rdma_cm_id *id;
	int channel_fd; /* it stays the same when the task replaces the id */
	bool iwarp, passive;
	_Atomic enum phase phase; /* hang_up reads it; only the task and close change it */
	_Atomic enum notice notice;
	uint64_t close_deadline; /* of an orderly close on iWARP */

	pthread_t helper;
	bool has_helper;
	_Atomic bool helper_done;
	int helper_error;
	unsigned ports_tried;
};

/* The kernel only reports that the peer is unreachable, so add a note if our own port is down. */
static void report_end(const struct connection *c, struct cm_end end)
{
	struct adapter *adapter = c->conn->adapter;
	struct ibv_port_attr port;
	char why[WHY_SIZE];

	if (end.cause == -EHOSTUNREACH &&
	    !adapter->provider->query_port(adapter, c->conn->port, &port) &&
	    port.state != IBV_PORT_ACTIVE) {
		snprintf(why, sizeof(why), "port %u of %s is %s; %s", c->conn->port,
			 adapter->info.name, ibv_port_state_str(port.state), end.why);
		end.why = why;
	}
	cm_ended(c->conn, &end);
}

static const char *reason_for(int err)
{
	if (err == -EXDEV)
		return "the route is in another partition than path.pkey_index names";
	return err == -EACCES ? RDMACM_DENIED : ibal__strerror(err);
}

/* Ends the connection because a call failed with err. */
static void fail(struct connection *c, const char *call, int err)
{
	char why[WHY_SIZE];
	int cause;

	switch (err) {
	case -ECONNREFUSED:
	case -ETIMEDOUT:
		cause = err;
		break;
	case -ENETUNREACH:
	case -ENETDOWN:
	case -EHOSTDOWN:
	case -EXDEV:
		cause = -EHOSTUNREACH;
		break;
	default:
		cause = c->phase == PHASE_RESOLVING || err == -EHOSTUNREACH ? -EHOSTUNREACH
									    : -ECONNRESET;
	}
	snprintf(why, sizeof(why), "%s: %s", call, reason_for(err));
	report_end(c, (struct cm_end){ .cause = cause, .why = why });
}

static bool on_own_device(const struct connection *c)
{
	return !strcmp(ibal__rdmacm_device_name(c->id), c->conn->adapter->info.name);
}

static int call_connect(struct connection *c)
{
	struct rdma_conn_param param = ibal__rdmacm_conn_param(c->conn);

	return rdma_connect(c->id, &param) ? -errno : 0;
}

static void connect_failed(struct connection *c, int err)
{
	c->phase = PHASE_OVER;
	fail(c, "rdma_connect", err);
}

/* siw makes its TCP connection inside rdma_connect(), for as long as TCP keeps trying. */
static void *run_helper(void *arg)
{
	struct connection *c = arg;

	c->helper_error = call_connect(c);
	store_release(&c->helper_done, true);
	ibal_task_defer(&c->conn->task);
	ibal_obj_resume(c->conn->object);
	return NULL;
}

static int start_helper(struct connection *c)
{
	const int err = thread_start(&c->helper, run_helper, c);

	c->has_helper = !err;
	return err;
}

/* Returns the result of rdma_connect() once, when the thread has finished; otherwise 0. */
static int join_helper_if_done(struct connection *c)
{
	if (!c->has_helper || !load_acquire(&c->helper_done))
		return 0;
	pthread_join(c->helper, NULL);
	c->has_helper = false;
	c->helper_done = false;
	return c->helper_error;
}

static int bind_source(const struct cm_conn *conn, struct rdma_cm_id *id)
{
	union cm_address source = conn->local;
	const char *device = conn->adapter->info.name;

	if (source.any.sa_family == AF_UNSPEC)
		source = ibal__rdmacm_gid_address(conn);
	if (source.any.sa_family != conn->peer.any.sa_family)
		return 0;
	if (rdma_bind_addr(id, &source.any)) {
		const int err = errno == ENODEV ? EADDRNOTAVAIL : errno;

		return ibal_set_error(-err, "cannot connect from %s on %s: %s",
				      ibal__address_text(&source).text, device,
				      ibal__strerror(-err));
	}
	if (id->verbs && strcmp(ibal__rdmacm_device_name(id), device) != 0)
		return ibal_set_error(-EADDRNOTAVAIL,
				      "cannot connect from %s: it belongs to %s, and the QP to %s",
				      ibal__address_text(&source).text,
				      ibal__rdmacm_device_name(id), device);
	return 0;
}

static void resolve_address(struct connection *c)
{
	if (rdma_resolve_addr(c->id, NULL, &c->conn->peer.any, RESOLVE_MS))
		fail(c, "rdma_resolve_addr", -errno);
}

/* An id cannot change its port, so create a new id. Nothing has reached the peer or the QP yet. */
static bool try_another_port(struct connection *c, int err)
{
	struct rdma_cm_id *id;

	if ((err != -EADDRINUSE && err != -EADDRNOTAVAIL) || cm_address_port(&c->conn->local) ||
	    ++c->ports_tried == PORT_ATTEMPTS ||
	    rdma_create_id(c->id->channel, &id, NULL, RDMA_PS_TCP))
		return false;
	if (bind_source(c->conn, id)) {
		ibal__rdmacm_destroy_id(id);
		return false;
	}
	ibal__rdmacm_destroy_id(c->id);
	c->id = id;
	c->phase = PHASE_RESOLVING;
	resolve_address(c);
	return true;
}

static void check_helper(struct connection *c)
{
	const int err = join_helper_if_done(c);

	if (err && !try_another_port(c, err))
		connect_failed(c, err);
}

static void address_resolved(struct connection *c)
{
	uint8_t tos = c->conn->path.traffic_class;

	if (!on_own_device(c)) {
		char why[WHY_SIZE];

		snprintf(why, sizeof(why), "the route leaves by another device than the QP's: %s",
			 ibal__rdmacm_device_name(c->id));
		report_end(c, (struct cm_end){ .cause = -EHOSTUNREACH, .why = why });
		return;
	}
	if (c->conn->path.set & IBAL_PATH_TRAFFIC_CLASS)
		rdma_set_option(c->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos));
	if (rdma_resolve_route(c->id, RESOLVE_MS))
		fail(c, "rdma_resolve_route", -errno);
}

static void route_resolved(struct connection *c)
{
	int err;

	c->phase = PHASE_HANDSHAKE;
	err = c->iwarp ? start_helper(c) : call_connect(c);
	if (err)
		connect_failed(c, err);
}

static void established(struct connection *c, const struct rdmacm_event *event)
{
	const union cm_address local = ibal__address_of(rdma_get_local_addr(c->id));

	if (c->iwarp)
		ibal__rdmacm_learn_read_depth(c->conn, event);
	c->phase = PHASE_ESTABLISHED;
	cm_established(c->conn, &local, event->data.bytes, c->passive ? 0 : event->data.length);
}

static void response_came(struct connection *c, const struct rdmacm_event *event)
{
	int err = ibal__rdmacm_ready_qp(c->conn, c->id);

	if (err)
		fail(c, "ibv_modify_qp", err);
	else if (rdma_establish(c->id))
		fail(c, "rdma_establish", -errno);
	else
		established(c, event);
}

static int call_accept(struct connection *c)
{
	struct rdma_conn_param param = ibal__rdmacm_conn_param(c->conn);
	const struct sigpipe_shield shield = ibal__sigpipe_raise_shield(c->iwarp);
	const int err = rdma_accept(c->id, &param) ? -errno : 0;

	ibal__sigpipe_lower_shield(shield);
	return err;
}

static void answer_request(struct connection *c)
{
	int err = c->iwarp ? 0 : ibal__rdmacm_ready_qp(c->conn, c->id);

	if (!err)
		err = call_accept(c);
	c->phase = err ? PHASE_OVER : PHASE_HANDSHAKE;
	if (err)
		fail(c, "rdma_accept", err);
}

static struct cm_end explain(const struct connection *c, const struct rdmacm_event *event)
{
	struct cm_end end = { .cause = -ECONNRESET, .why = rdma_event_str(event->type) };
	const bool connecting = !c->passive && c->phase != PHASE_ESTABLISHED;

	if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
		end.cause = -ENODEV;
	} else if (c->phase == PHASE_RESOLVING) {
		end.cause = -EHOSTUNREACH;
	} else if (event->type == RDMA_CM_EVENT_DISCONNECTED) {
		if (!event->status && c->phase == PHASE_ESTABLISHED)
			end.cause = 0;
	} else if (event->type == RDMA_CM_EVENT_UNREACHABLE) {
		end.cause = event->status == -ETIMEDOUT ? -ETIMEDOUT : -EHOSTUNREACH;
	} else if (event->type == RDMA_CM_EVENT_REJECTED && connecting) {
		end.cause = -ECONNREFUSED;
		end.reject_reason = event->status;
		end.data = event->data.bytes;
		end.length = event->data.length;
	}
	return end;
}

static bool is_harmless(const struct rdmacm_event *event)
{
	return event->type == RDMA_CM_EVENT_ADDR_CHANGE ||
	       event->type == RDMA_CM_EVENT_TIMEWAIT_EXIT;
}

static void connection_over(struct connection *c, const struct rdmacm_event *event)
{
	struct cm_end end;

	/* Only a connected peer can ask to disconnect, so its ready-to-use message was lost. */
	if (event->type == RDMA_CM_EVENT_DISCONNECTED && c->passive && !c->iwarp &&
	    c->phase == PHASE_HANDSHAKE)
		established(c, event);
	end = explain(c, event);
	c->phase = PHASE_OVER;
	report_end(c, end);
}

static void handle(struct connection *c, const struct rdmacm_event *event)
{
	if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED)
		address_resolved(c);
	else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED)
		route_resolved(c);
	else if (event->type == RDMA_CM_EVENT_CONNECT_RESPONSE)
		response_came(c, event);
	else if (event->type == RDMA_CM_EVENT_ESTABLISHED)
		established(c, event);
	else if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
		cm_addr_changed(c->conn);
	else if (!is_harmless(event))
		connection_over(c, event);
}

static int next_event(struct connection *c, struct rdmacm_event *event)
{
	const int err = ibal__rdmacm_next_event(c->id->channel, event);

	if (!err && event->type == RDMA_CM_EVENT_DEVICE_REMOVAL && on_own_device(c))
		adapter_lost(c->conn->adapter);
	return err;
}

/* The task and hang_up can race here; the first one decides. */
static bool decide_notice(struct connection *c, enum notice notice)
{
	enum notice none = NOTICE_NONE;

	return atomic_compare_exchange_strong(&c->notice, &none, notice);
}

static void run(void *arg, unsigned reasons)
{
	struct connection *c = arg;
	struct rdmacm_event event;
	int err = 0;

	check_helper(c);
	for (int i = 0; i < EVENTS_PER_TURN && !err; i++) {
		err = next_event(c, &event);
		if (!err)
			handle(c, &event);
	}
	if (err && err != -EAGAIN)
		fail(c, "rdma_get_cm_event", err);
	/* Accept only after reading the events, which may say that the peer has given up. */
	else if (c->phase == PHASE_REQUESTED)
		answer_request(c);
	else if ((reasons & IBAL_TASK_TIMER) && c->phase == PHASE_HANDSHAKE &&
		 decide_notice(c, NOTICE_GIVEN))
		rdma_notify(c->id, IBV_EVENT_COMM_EST);
}

static int open_connection(struct cm_conn *conn, struct rdma_cm_id *id, bool passive)
{
	struct connection *c = calloc(1, sizeof(*c));
	int err;

	if (!c)
		return -ENOMEM;
	c->conn = conn;
	c->channel_fd = id->channel->fd;
	c->id = id;
	c->iwarp = conn->adapter->info.transport == IBV_TRANSPORT_IWARP;
	c->passive = passive;
	c->phase = passive ? PHASE_REQUESTED : PHASE_RESOLVING;
	ibal_task_init(&c->conn->task, conn->object, 0, run, c);
	err = ibal_task_watch(&c->conn->task, id->channel->fd, IBAL_TASK_READABLE);
	if (err) {
		free(c);
		return err;
	}
	conn->private = c;
	return 0;
}

int ibal__rdmacm_connect(struct cm_conn *conn)
{
	struct rdma_cm_id *id;
	int err = ibal__rdmacm_open_id(&id);

	if (err)
		return err;
	err = bind_source(conn, id);
	if (err)
		goto close_id;
	err = open_connection(conn, id, false);
	if (err) {
		ibal_set_error(err, "cannot start a connection: %s", ibal__strerror(err));
		goto close_id;
	}
	resolve_address(conn->private);
	return 0;

close_id:
	ibal__rdmacm_close_id(id);
	return err;
}

int ibal__rdmacm_accept(struct cm_conn *conn, struct cm_request *request)
{
	struct rdmacm_request *native = request->private;
	struct ibal_path *path = &conn->path;
	struct connection *c;
	int err = open_connection(conn, native->id, true);

	if (err)
		return err;
	c = conn->private;
	/*
	 * iWARP drivers negotiate these themselves, and disagree on which end's view the event
	 * gives.
	 */
	if (!c->iwarp) {
		path->initiator_depth =
			(uint8_t)min_u32(path->initiator_depth, native->initiator_depth);
		path->responder_resources =
			(uint8_t)min_u32(path->responder_resources, native->responder_resources);
	}
	free(native);
	ibal_task_defer(&conn->task);
	return 0;
}

bool ibal__rdmacm_has_input(struct cm_conn *conn)
{
	const struct connection *c = conn->private;

	return cm_fd_is_readable(c->channel_fd);
}

/*
 * Without rdma_notify(), the kernel raises ESTABLISHED only after it has resent the accept, in 4 s.
 */
void ibal__rdmacm_heard_peer(struct cm_conn *conn)
{
	const struct connection *c = conn->private;

	if (c->passive && !c->iwarp)
		ibal_task_set_timer(&conn->task, READY_TO_USE_MS);
}

/*
 * On iWARP, rdma_disconnect() is the graceful close, and moving the QP to the error state is the
 * abrupt one. The InfiniBand CM has only rdma_disconnect(), which also answers a peer's disconnect.
 * In a state where it does not apply it just fails, and destroying the id tells the peer.
 */
void ibal__rdmacm_hang_up(struct cm_conn *conn, int cause)
{
	struct connection *c = conn->private;
	const enum phase earliest =
		decide_notice(c, NOTICE_BARRED) ? PHASE_HANDSHAKE : PHASE_ESTABLISHED;
	const enum phase phase = c->phase;
	const bool applies = c->iwarp ? !cause && phase == PHASE_ESTABLISHED : phase >= earliest;
	const struct sigpipe_shield shield = ibal__sigpipe_raise_shield(c->iwarp);

	if (applies && !rdma_disconnect(c->id) && c->iwarp) {
		conn->close_needs_qp = true;
		c->close_deadline = clock_after(SLOWEST_CLOSE_MS);
	}
	ibal__sigpipe_lower_shield(shield);
}

/* Once the task has stopped, events are read only to track the phase. */
static void follow_events(struct connection *c)
{
	struct rdmacm_event event;
	int err;

	while (!(err = next_event(c, &event))) {
		if (event.type == RDMA_CM_EVENT_ESTABLISHED)
			c->phase = PHASE_ESTABLISHED;
		else if (!is_harmless(&event))
			c->phase = PHASE_OVER;
	}
	if (err != -EAGAIN)
		c->phase = PHASE_OVER;
}

/* Whether destroying the id, or the QP after it, would now block or reset the connection. */
static bool must_wait(const struct connection *c, bool force)
{
	if (!c->iwarp)
		return c->phase == PHASE_HANDSHAKE && c->notice == NOTICE_GIVEN && !force;
	/*
	 * The kernel sends the event that ends a handshake only once a destroy would no longer
	 * block.
	 */
	if (c->phase == PHASE_HANDSHAKE)
		return true;
	if (c->phase != PHASE_ESTABLISHED || !c->conn->close_needs_qp)
		return false;
	if (c->conn->adapter->traits & ADAPTER_DESTROY_AWAITS_CLOSE)
		return clock_now() < c->close_deadline;
	return !force;
}

/* An id keeps its port in use, and a caller who chose the source port may need it again at once. */
static bool may_linger(const struct connection *c)
{
	return !c->iwarp && c->phase == PHASE_ESTABLISHED &&
	       (c->passive || !cm_address_port(&c->conn->local));
}

int ibal__rdmacm_close(struct cm_conn *conn, bool force)
{
	struct connection *c = conn->private;

	if (join_helper_if_done(c))
		c->phase = PHASE_OVER;
	if (c->has_helper)
		return -EAGAIN;
	follow_events(c);
	if (must_wait(c, force))
		return -EAGAIN;
	if (c->phase == PHASE_REQUESTED)
		ibal__rdmacm_refuse(c->id, NULL);
	/* Disconnect again: the call in hang_up did nothing if the handshake finished after it. */
	if (may_linger(c) && !rdma_disconnect(c->id))
		ibal__rdmacm_linger(conn->adapter, c->id);
	else
		ibal__rdmacm_close_id(c->id);
	free(c);
	return 0;
}
