/* ibal_connreq_accept(), which creates the QP, has it prepared, and accepts. */
#include "tests/contract/cm_rig.h"

/* The context of the QP that the call makes. */
struct server {
	struct rig *rig;
	ibal_connreq_t request;
	struct end *caller;
	ibal_cq_t cq;
	int (*mishap)(struct server *server); /* the end of prepare */
	char reply[8];

	ibal_qp_t qp;
	unsigned received, flushed, connected, disconnected, destroyed;
	int status;
};

static void count_requests(const struct ibv_wc *wc, int count, void *context)
{
	struct server *server = context;

	for (int i = 0; i < count; i++) {
		server->received += wc[i].status == IBV_WC_SUCCESS;
		server->flushed += wc[i].status == IBV_WC_WR_FLUSH_ERR;
	}
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	count_requests(wc, count, context);
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct server *server = context;

	server->connected += event->type == IBAL_EVENT_CONNECTED;
	if (event->type != IBAL_EVENT_DISCONNECTED)
		return;
	server->disconnected++;
	server->status = event->status;
	require_ok(ibal_destroy(qp));
}

static void on_destroyed(void *context)
{
	((struct server *)context)->destroyed++;
}

static int prepare(ibal_qp_t qp, void *context)
{
	struct server *server = context;
	struct ibv_sge sge = buffer_sge(server->rig->mem, RIG_MEM_SIZE / 2, 64);

	server->qp = qp;
	strcpy(server->reply, "ready");
	require_ok(ibal_qp_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	return server->mishap ? server->mishap(server) : 0;
}

static struct ibal_qp_attr qp_attr(struct server *server)
{
	return (struct ibal_qp_attr){
		.obj = { .context = server, .on_destroyed = on_destroyed },
		.send_cq = server->cq,
		.on_completion = on_completion,
		.on_reclaim = count_requests,
		.on_event = on_event,
	};
}

static struct server with_a_request(void)
{
	struct server server = { .rig = rig_open(NULL) };
	struct host *host = host_open(server.rig, NULL);

	server.cq = rig_cq(server.rig, NULL)->cq;
	server.caller = dial(server.rig, host, NULL);
	server.request = await_request(host, 0);
	return server;
}

static void close_after_the_qp(struct server *server)
{
	while (!server->destroyed)
		rig_step();
	rig_close(server->rig);
	require_eq(server->destroyed, 1);
}

TEST(an_accept_with_a_new_qp_has_the_receives_and_private_data_of_prepare)
{
	struct server server = with_a_request();
	const struct ibal_qp_attr attr = qp_attr(&server);
	const struct ibal_conn_attr reply = { .private_data = server.reply, .private_data_len = 6 };
	struct ibv_sge sge = buffer_sge(server.rig->mem, 0, 64);
	const struct ibv_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct said said;

	keep_private_data(server.caller, &said);
	require_ok(ibal_connreq_accept(server.request, server.rig->pd, &attr, prepare, &reply));
	require_fails(ibal_connreq_reject(server.request, NULL), ESTALE);
	await_event(&server.caller->watch, IBAL_EVENT_CONNECTED);
	require_said(&said, "ready", 6);
	server.caller->unchecked = true;
	require_ok(ibal_qp_post_send(server.caller->qp, &send));
	while (!server.received)
		rig_step();
	require_eq(server.connected, 1);
	require_ok(ibal_qp_disconnect(server.caller->qp));
	close_after_the_qp(&server);
	require_eq(server.status, 0);
}

TEST(an_accept_with_a_new_qp_that_returns_an_error_changes_nothing)
{
	static const char too_much[IBAL_MAX_PRIVATE_DATA + 1];
	const struct ibal_conn_attr long_reply = { .private_data = too_much,
						   .private_data_len = sizeof(too_much) };
	struct server server = with_a_request();
	const struct ibal_qp_attr attr = qp_attr(&server);
	struct ibal_qp_attr too_deep = attr, elsewhere = attr;
	const ibal_connreq_t request = server.request;
	const ibal_pd_t pd = server.rig->pd;

	too_deep.cap.max_send_wr = UINT32_MAX;
	elsewhere.port = 99;
	require_fails(ibal_connreq_accept(request, pd, NULL, prepare, NULL), EINVAL);
	require_fails(ibal_connreq_accept(request, pd, &too_deep, prepare, NULL), EINVAL);
	require_fails(ibal_connreq_accept(request, pd, &elsewhere, prepare, NULL), EXDEV);
	require_fails(ibal_connreq_accept(request, pd, &attr, prepare, &long_reply), EMSGSIZE);
	require_fails(ibal_connreq_accept(request, (ibal_pd_t){ 0 }, &attr, prepare, NULL), EBADF);
	require_fails(ibal_connreq_accept((ibal_connreq_t){ 0 }, pd, &attr, prepare, NULL), EBADF);

	require_ok(ibal_connreq_accept(request, pd, &attr, NULL, NULL));
	require_fails(ibal_connreq_accept(request, pd, &attr, prepare, NULL), ESTALE);
	while (!server.connected)
		rig_step();
	rig_close(server.rig);
	require_eq(server.qp.obj, 0);
	require_eq(server.destroyed, 1);
}

/* The call returns 0, the peer is refused, and the receive comes back. */
static struct server fail_late(int (*mishap)(struct server *server))
{
	struct server server = with_a_request();
	const struct ibal_qp_attr attr = qp_attr(&server);

	server.mishap = mishap;
	require_ok(ibal_connreq_accept(server.request, server.rig->pd, &attr, prepare, NULL));
	require_fails(ibal_connreq_reject(server.request, NULL), ESTALE);
	require_eq(await_end(server.caller), -ECONNREFUSED);
	close_after_the_qp(&server);
	require_eq(server.connected, 0);
	require_eq(server.flushed, 1);
	return server;
}

static int run_out_of_memory(struct server *server)
{
	(void)server;
	return -ENOMEM;
}

TEST(a_prepare_that_fails_ends_the_qp_with_its_error)
{
	const struct server server = fail_late(run_out_of_memory);

	require_eq(server.disconnected, 1);
	require_eq(server.status, -ENOMEM);
}

static int lose_the_request(struct server *server)
{
	return ibal_destroy(server->request.obj);
}

TEST(a_request_that_goes_during_prepare_ends_the_qp_as_stale)
{
	const struct server server = fail_late(lose_the_request);

	require_eq(server.disconnected, 1);
	require_eq(server.status, -ESTALE);
}

static int lose_the_cq(struct server *server)
{
	require_ok(ibal_destroy(server->cq.obj));
	rig_settle();
	require_eq(server->destroyed, 0);
	return 0;
}

TEST(a_qp_that_is_destroyed_during_prepare_stays_whole_until_it_returns)
{
	struct server server = with_a_request();
	const struct ibal_qp_attr attr = qp_attr(&server);

	server.mishap = lose_the_cq;
	require_ok(ibal_connreq_accept(server.request, server.rig->pd, &attr, prepare, NULL));
	require_eq(await_end(server.caller), -ECONNREFUSED);
	close_after_the_qp(&server);
	require_eq(server.flushed, 1);
	require_eq(server.disconnected, 0);
}
