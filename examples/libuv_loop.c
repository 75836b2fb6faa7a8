/*
 * A libuv loop drives the library through ibal_fd(), with no other thread. A client and a server
 * in that loop bounce a counter to and fro.
 *
 *	IBAL_DEVICE=soft examples/libuv-loop [IPV4-ADDRESS]
 */
#include <stdlib.h>
#include <uv.h>

#include "examples/must.h"

#define BOUNCES 100

struct end {
	ibal_qp_t qp;
	uint64_t inbox;
	uint32_t lkey;
};

static ibal_t al;
static ibal_pd_t pd;
static ibal_cq_t cq;
static uv_poll_t watcher;
static struct end client, server;
static uint64_t bounces;

static void expect(struct end *end)
{
	struct ibv_sge sge = { (uintptr_t)&end->inbox, sizeof(end->inbox), end->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	must(ibal_qp_post_recv(end->qp, &wr));
}

static void say(const struct end *end, uint64_t number)
{
	struct ibv_sge sge = { (uintptr_t)&number, sizeof(number), 0 };
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE,
	};

	must(ibal_qp_post_send(end->qp, &wr));
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	for (int i = 0; i < count; i++) {
		if (wc[i].status != IBV_WC_SUCCESS || !(wc[i].opcode & IBV_WC_RECV))
			continue;
		bounces = end->inbox;
		if (bounces == BOUNCES) {
			must(ibal_qp_disconnect(qp));
			return;
		}
		expect(end);
		say(end, bounces + 1);
	}
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	(void)qp;
	if (event->type == IBAL_EVENT_CONNECTED && context == &client)
		say(&client, 1);
	if (event->type != IBAL_EVENT_DISCONNECTED)
		return;
	if (bounces != BOUNCES)
		fprintf(stderr, "the connection ended early: %s\n", strerror(-event->status));
	/* It takes everything with it, and never waits: the loop goes on to run the teardown. */
	ibal_destroy(al.obj);
}

static int prepare(ibal_qp_t qp, void *context)
{
	struct end *end = context;
	struct ibal_mr_attr attr = { .addr = &end->inbox,
				     .length = sizeof(end->inbox),
				     .access = IBV_ACCESS_LOCAL_WRITE };
	ibal_mr_t mr;

	end->qp = qp;
	must(ibal_mr_create(pd, &attr, &mr));
	must(ibal_mr_keys(mr, &end->lkey, NULL));
	expect(end);
	return 0;
}

static struct ibal_qp_attr qp_attr(struct end *end)
{
	return (struct ibal_qp_attr){ .obj.context = end,
				      .send_cq = cq,
				      .on_completion = on_completion,
				      .on_event = on_event };
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	const struct ibal_qp_attr attr = qp_attr(&server);

	(void)peer;
	(void)context;
	must(ibal_connreq_accept(request, pd, &attr, prepare, NULL));
}

static void call(const struct sockaddr *address)
{
	const struct ibal_qp_attr attr = qp_attr(&client);

	must(ibal_qp_create(pd, &attr, &client.qp));
	prepare(client.qp, &client);
	must(ibal_qp_connect(client.qp, address, NULL));
}

static void start(const struct sockaddr_in *own)
{
	struct ibal_listener_attr attr = { .address = (const struct sockaddr *)own,
					   .on_request = on_request };
	struct sockaddr_storage address;
	ibal_listener_t listener;
	ibal_dev_t dev;

	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_cq_create(dev, NULL, &cq));
	must(ibal_listener_create(dev.obj, &attr, &listener));
	must(ibal_listener_get_addr(listener, &address));
	call((const struct sockaddr *)&address);
}

/* The descriptor is level-triggered, so one bounded call is enough, and fair to other handles. */
static void on_readable(uv_poll_t *handle, int status, int events)
{
	(void)handle;
	(void)status;
	(void)events;
	must(ibal_progress(al, 0));
}

static void on_instance_destroyed(void *context)
{
	(void)context;
	uv_close((uv_handle_t *)&watcher, NULL);
}

int main(int argc, char **argv)
{
	struct sockaddr_in own = own_address(argc, argv);
	uv_loop_t loop;

	must(ibal_open(&(struct ibal_attr){ .obj.on_destroyed = on_instance_destroyed }, &al));
	if (uv_loop_init(&loop) || uv_poll_init(&loop, &watcher, ibal_fd(al)) ||
	    uv_poll_start(&watcher, UV_READABLE, on_readable))
		die("cannot set up the libuv loop");
	start(&own);
	uv_run(&loop, UV_RUN_DEFAULT);

	/* libuv has let go of the descriptor, and there is nothing left to wait for. */
	must(ibal_close(al, 0));
	uv_loop_close(&loop);
	printf("%ju bounces\n", (uintmax_t)bounces);
	return bounces == BOUNCES ? EXIT_SUCCESS : EXIT_FAILURE;
}
