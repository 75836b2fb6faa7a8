/*
 * One polling thread for each core, as in SPDK. Each core has an instance with no thread and an
 * IBAL_CQ_MANUAL queue, so every callback of a QP runs on the core that made it, which is checked.
 * Core 0 listens, and hands the requests to the others. It is also the client of each.
 *
 * On a verbs device the cores adopt one context, PD and MR, and the main thread reads the
 * context's events and feeds them to the cores.
 *
 *	IBAL_DEVICE=soft examples/per-core [IPV4-ADDRESS]
 */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "examples/must.h"

#define CORES 3
#define CONNECTIONS (CORES - 1)
#define BOUNCES 20
#define BUDGET 32
#define EVENT_WAIT_MS 20

struct core {
	pthread_t thread;
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	uint32_t lkey;
	_Atomic ibal_obj_t mailbox; /* a connection request from core 0 */
};

struct conn {
	struct core *core;
	ibal_qp_t qp;
	uint64_t *inbox;
	unsigned outstanding;
};

/* What the host had before it took on the library. On the soft device the natives are NULL. */
static struct {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	uint64_t memory[2 * CONNECTIONS];
} host;

static struct core cores[CORES];
static _Thread_local struct core *this_core;
static struct sockaddr_in own;
static atomic_uint conns_made, conns_freed, conns_finished;

static struct conn *on_own_core(void *context)
{
	struct conn *conn = context;

	if (conn->core != this_core)
		die("a callback ran on another core's thread");
	return conn;
}

static void expect(struct conn *conn)
{
	struct ibv_sge sge = { (uintptr_t)conn->inbox, sizeof(*conn->inbox), conn->core->lkey };

	must(ibal_qp_post_recv(conn->qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	conn->outstanding++;
}

static void say(struct conn *conn, uint64_t number)
{
	struct ibv_sge sge = { (uintptr_t)&number, sizeof(number), 0 };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	wr.send_flags = IBV_SEND_INLINE;
	must(ibal_qp_post_send(conn->qp, &wr));
	conn->outstanding++;
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct conn *conn = on_own_core(context);

	conn->outstanding -= (unsigned)count;
	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS || !(wc[i].opcode & IBV_WC_RECV))
			continue;
		expect(conn);
		if (*conn->inbox < BOUNCES) {
			say(conn, *conn->inbox + 1);
		} else {
			conns_finished++;
			must(ibal_destroy(qp.obj));
		}
	}
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	(void)wc;
	on_own_core(context)->outstanding -= (unsigned)count;
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct conn *conn = on_own_core(context);

	if (event->type == IBAL_EVENT_CONNECTED && conn->core == &cores[0])
		say(conn, 1);
	if (event->type == IBAL_EVENT_DISCONNECTED && !*conn->inbox)
		die(strerror(-event->status));
	if (event->type == IBAL_EVENT_DISCONNECTED)
		must(ibal_destroy(qp));
}

static void on_closing(void *context)
{
	on_own_core(context);
}

static void on_destroyed(void *context)
{
	if (on_own_core(context)->outstanding)
		die("a request did not come back");
	free(context);
	conns_freed++;
}

static struct ibal_qp_attr new_conn(void)
{
	struct conn *conn = calloc(1, sizeof(*conn));

	if (!conn)
		die("out of memory");
	conn->core = this_core;
	conn->inbox = &host.memory[conns_made++];
	return (struct ibal_qp_attr){
		.obj = { .context = conn, .on_closing = on_closing, .on_destroyed = on_destroyed },
		.send_cq = this_core->cq,
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
	};
}

static int prepare(ibal_qp_t qp, void *context)
{
	struct conn *conn = context;

	conn->qp = qp;
	expect(conn);
	return 0;
}

/* A request is only a handle, and stays valid after this returns, so it can go in a message. */
static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	static unsigned requests;

	(void)peer;
	(void)context;
	if (requests < CONNECTIONS)
		cores[++requests].mailbox = request.obj;
	else
		ibal_connreq_reject(request, NULL);
}

static void accept_here(ibal_connreq_t request)
{
	const struct ibal_qp_attr attr = new_conn();

	must(ibal_connreq_accept(request, this_core->pd, &attr, prepare, NULL));
}

static void call(const struct sockaddr *address)
{
	const struct ibal_qp_attr attr = new_conn();
	ibal_qp_t qp;

	must(ibal_qp_create(this_core->pd, &attr, &qp));
	prepare(qp, attr.obj.context);
	must(ibal_qp_connect(qp, address, NULL));
}

static void listen_and_call(void)
{
	struct ibal_listener_attr attr = { .address = (const struct sockaddr *)&own,
					   .on_request = on_request };
	struct sockaddr_storage address;
	ibal_listener_t listener;

	must(ibal_listener_create(this_core->dev.obj, &attr, &listener));
	must(ibal_listener_get_addr(listener, &address));
	for (int i = 0; i < CONNECTIONS; i++)
		call((const struct sockaddr *)&address);
}

static void *run_core(void *arg)
{
	struct core *core = arg;

	this_core = core;
	if (core == &cores[0])
		listen_and_call();
	while (conns_freed < 2 * CONNECTIONS) {
		ibal_connreq_t request = { atomic_exchange(&core->mailbox, 0) };
		int work = must(ibal_cq_process(core->cq, BUDGET));

		work += must(ibal_progress(core->al, 0));
		if (request.obj)
			accept_here(request);
		/* A thread that really has a core to itself would spin. */
		if (!work)
			sched_yield();
	}
	must(ibal_close(core->al, -1));
	return NULL;
}

static void set_up_core(struct core *core)
{
	struct ibal_mr_attr attr = { .addr = host.memory,
				     .length = sizeof(host.memory),
				     .access = IBV_ACCESS_LOCAL_WRITE };
	ibal_mr_t mr;

	/* With counted pins, one core's destroy never interrupts the others. */
	must(ibal_open(&(struct ibal_attr){ .counted_pins = true }, &core->al));
	if (host.context) {
		must(ibal_dev_adopt(core->al, host.context, NULL, &core->dev));
		must(ibal_pd_adopt(core->dev, host.pd, NULL, &core->pd));
		must(ibal_mr_adopt(core->pd, host.mr, NULL, &mr));
	} else {
		must(ibal_dev_open(core->al, NULL, NULL, &core->dev));
		must(ibal_pd_create(core->dev, NULL, &core->pd));
		must(ibal_mr_create(core->pd, &attr, &mr));
	}
	must(ibal_mr_keys(mr, &core->lkey, NULL));
	must(ibal_cq_create(core->dev, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL },
			    &core->cq));
}

/* If no verbs device has that name, the cores open it by name, or say what is wrong with it. */
static void open_host(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	for (int i = 0; devices && devices[i] && !host.context; i++) {
		if (name && strcmp(name, ibv_get_device_name(devices[i])) != 0)
			continue;
		host.context = ibv_open_device(devices[i]);
		host.pd = host.context ? ibv_alloc_pd(host.context) : NULL;
		if (host.pd)
			host.mr = ibv_reg_mr(host.pd, host.memory, sizeof(host.memory),
					     IBV_ACCESS_LOCAL_WRITE);
		if (!host.mr)
			die("cannot open the verbs device and register memory");
	}
	if (devices)
		ibv_free_device_list(devices);
}

/* Feed before acknowledging: until then, the object that the event names cannot be freed. */
static void feed_events(void)
{
	struct pollfd ready = { .fd = host.context->async_fd, .events = POLLIN };
	struct ibv_async_event event;

	if (fcntl(ready.fd, F_SETFL, O_NONBLOCK))
		die("cannot make the event descriptor non-blocking");
	while (conns_freed < 2 * CONNECTIONS) {
		if (poll(&ready, 1, EVENT_WAIT_MS) <= 0 ||
		    ibv_get_async_event(host.context, &event))
			continue;
		/* A core whose object it is not says -ENOENT, and one that has closed, -ESTALE. */
		for (int i = 0; i < CORES; i++)
			ibal_dev_feed_event(cores[i].dev, &event);
		ibv_ack_async_event(&event);
	}
}

int main(int argc, char **argv)
{
	own = own_address(argc, argv);
	open_host(getenv("IBAL_DEVICE"));
	for (int i = 0; i < CORES; i++)
		set_up_core(&cores[i]);
	for (int i = 0; i < CORES; i++) {
		if (pthread_create(&cores[i].thread, NULL, run_core, &cores[i]))
			die("cannot start a thread");
	}
	if (host.context)
		feed_events();
	for (int i = 0; i < CORES; i++)
		pthread_join(cores[i].thread, NULL);
	if (host.context &&
	    (ibv_dereg_mr(host.mr) || ibv_dealloc_pd(host.pd) || ibv_close_device(host.context)))
		die("the host's objects are still in use");
	printf("%u of %d connections finished, on %s natives\n", conns_finished, CONNECTIONS,
	       host.context ? "adopted" : "the library's own");
	return conns_finished == CONNECTIONS ? EXIT_SUCCESS : EXIT_FAILURE;
}
