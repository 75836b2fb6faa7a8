/* What a listener on an instance costs, beside objects that have nothing to do with it. */
#include <errno.h>
#include <netinet/in.h>

#include <ibal/cm.h>

#include "tests/bench/bench.h"

struct server {
	bench_loop_fn *loop;
	size_t bystanders;
	ibal_t al;
	ibal_pd_t pd;
	ibal_cq_t cq;
	struct sockaddr_storage address;
	bool refused;
};

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	(void)peer;
	(void)context;
	bench_check(ibal_connreq_reject(request, NULL));
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	(void)qp;
	if (event->status != -ECONNREFUSED)
		bench_die("a connect gave event %d with status %d", event->type, event->status);
	((struct server *)context)->refused = true;
}

static ibal_listener_t listen_on_loopback(const struct server *server)
{
	const struct sockaddr_in loopback = { .sin_family = AF_INET,
					      .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	const struct ibal_listener_attr attr = { .address = (const struct sockaddr *)&loopback,
						 .on_request = on_request };
	ibal_listener_t listener;

	bench_check(ibal_listener_create(server->al.obj, &attr, &listener));
	return listener;
}

static void create(void *server, size_t count)
{
	while (count--)
		bench_check(ibal_destroy_wait(listen_on_loopback(server).obj, -1));
}

static void request(void *arg, size_t count)
{
	struct server *server = arg;
	const struct ibal_qp_attr attr = { .obj.context = server,
					   .send_cq = server->cq,
					   .on_event = on_event };

	while (count--) {
		ibal_qp_t qp;

		server->refused = false;
		bench_check(ibal_qp_create(server->pd, &attr, &qp));
		bench_check(ibal_qp_connect(qp, (const struct sockaddr *)&server->address, NULL));
		while (!server->refused)
			bench_check(ibal_progress(server->al, -1));
		bench_check(ibal_destroy_wait(qp.obj, -1));
	}
}

static double measure(void *arg)
{
	struct server *server = arg;
	ibal_dev_t dev;
	ibal_obj_t obj;
	double cost;

	bench_check(ibal_open(NULL, &server->al));
	for (size_t i = 0; i < server->bystanders; i++)
		bench_check(ibal_obj_create(server->al.obj, NULL, &obj));
	bench_check(ibal_dev_open(server->al, "soft", NULL, &dev));
	bench_check(ibal_pd_create(dev, NULL, &server->pd));
	bench_check(ibal_cq_create(dev, NULL, &server->cq));
	bench_check(ibal_listener_get_addr(listen_on_loopback(server), &server->address));
	cost = bench_time_busy_loop(server->loop, server) / 1000;
	bench_check(ibal_close(server->al, -1));
	return cost;
}

static void run_row(const char *name, bench_loop_fn *loop)
{
	struct server many = { .loop = loop, .bystanders = 200000 };
	struct server few = { .loop = loop, .bystanders = 20000 };

	bench_run(&(struct bench_row){
		.name = name,
		.unit = "us",
		.rounds = 7,
		.sides = {
			{ "200,000 other objects", measure, &many, 0 },
			{ "20,000 other objects", measure, &few, 0.8 },
		},
	});
}

BENCH_GROUP(listeners)
{
	run_row("listener/create", create);
	run_row("listener/request", request);
}
