/* Listeners and their requests. */
#include "tests/contract/cm_rig.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void never_called(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	(void)request;
	(void)peer;
	(void)context;
	test_fail("a listener that was never made had a request");
}

static int try_to_listen(ibal_obj_t parent, const struct sockaddr *address, int backlog)
{
	const struct ibal_listener_attr attr = { .address = address,
						 .backlog = backlog,
						 .on_request = never_called };
	ibal_listener_t listener;

	return ibal_listener_create(parent, &attr, &listener);
}

TEST(a_listener_with_bad_arguments_is_refused)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	const union address own = own_address(rig), foreign = address_of("203.0.113.1", 0);
	const struct ibal_listener_attr no_handler = { .address = &own.any };
	const struct sockaddr local = { .sa_family = AF_UNIX };
	ibal_listener_t listener;
	ibal_t empty;

	require_fails(try_to_listen(0, &own.any, 0), EBADF);
	require_fails(try_to_listen(rig->pd.obj, &own.any, 0), EBADF);
	require_fails(ibal_listener_create(rig->dev.obj, NULL, &listener), EINVAL);
	require_fails(ibal_listener_create(rig->dev.obj, &no_handler, &listener), EINVAL);
	require_fails(try_to_listen(rig->dev.obj, NULL, 0), EINVAL);
	require_fails(try_to_listen(rig->dev.obj, &own.any, -1), EINVAL);
	require_fails(try_to_listen(rig->dev.obj, &local, 0), EAFNOSUPPORT);
	require_fails(try_to_listen(rig->dev.obj, &foreign.any, 0), EADDRNOTAVAIL);
	require_contains(ibal_last_error(), "203.0.113.1");
	require_fails(try_to_listen(rig->dev.obj, &host->address.any, 0), EADDRINUSE);
	require_fails(ibal_listener_get_addr(host->listener, NULL), EINVAL);

	require_ok(ibal_open(NULL, &empty));
	require_fails(try_to_listen(empty.obj, &own.any, 0), ENODEV);
	require_ok(ibal_close(empty, -1));
	rig_close(rig);
}

TEST(a_destroyed_listener_refuses_peers_and_frees_its_port)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL), *again;
	struct sockaddr_storage address;

	require_ne(port_of(&host->address), 0);
	rig_destroy(&host->watch);
	require_fails(ibal_listener_get_addr(host->listener, &address), ESTALE);
	require_eq(await_end(dial(rig, host, NULL)), -ECONNREFUSED);
	again = host_open(rig, &(struct ibal_listener_attr){ .address = &host->address.any });
	require_same_address(&again->address.storage, &host->address.storage);
	connect_to(rig, again);
	rig_close(rig);
}

TEST(a_new_listener_reuses_the_address_while_old_connections_live_or_have_just_closed)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	const struct ibal_listener_attr same = { .address = &host->address.any };
	const struct pair living = connect_to(rig, host), closed = connect_to(rig, host);

	/* On iWARP, whoever closes first keeps the port in TIME-WAIT. */
	rig_destroy(&closed.b->watch);
	await_end(closed.a);
	rig_destroy(&closed.a->watch);
	require_ok(ibal_destroy(host->listener.obj));
	while (!host->watch.closing)
		rig_step();
	connect_to(rig, host_open(rig, &same));
	rig_exchange(living.a, living.b);
	require_fails(try_to_listen(rig->dev.obj, same.address, 0), EADDRINUSE);
	rig_close(rig);
}

static void connect_through_wildcard(struct rig *rig, ibal_obj_t parent, const char *text,
				     union address own)
{
	const union address wildcard = address_of(text, 0);
	struct host *host =
		host_open_in(rig, parent, &(struct ibal_listener_attr){ .address = &wildcard.any });
	const uint16_t port = port_of(&host->address);

	host->address = own;
	set_port(&host->address, port);
	connect_to(rig, host);
	require_same_address(&host->peer.local, &host->address.storage);
	require_eq(host->peer.dev.obj, rig->dev.obj);
}

TEST(a_wildcard_listener_on_a_device_or_an_instance_says_where_a_request_came)
{
	struct rig *rig = rig_open(NULL);

	connect_through_wildcard(rig, rig->dev.obj, "0.0.0.0", own_address(rig));
	connect_through_wildcard(rig, rig->al.obj, "0.0.0.0", own_address(rig));
	rig_close(rig);
}

TEST(the_ipv6_wildcard_takes_both_families_and_shows_an_ipv4_peer_as_ipv4)
{
	struct rig *rig = rig_open(NULL);

	connect_through_wildcard(rig, rig->dev.obj, "::", own_address6(rig));
	connect_through_wildcard(rig, rig->dev.obj, "::", own_address(rig));
	rig_close(rig);
}

TEST(a_listener_on_an_instance_goes_on_with_a_device_that_is_opened_again)
{
	struct rig *rig = rig_open(NULL), *callers = rig_open(NULL);
	struct host *host = host_open_in(rig, rig->al.obj, NULL);
	struct ibal_peer peer;
	ibal_dev_t again;

	rig_destroy(rig->dev_watch);
	require_eq(await_end(dial(callers, host, NULL)), -ECONNREFUSED);
	require_eq(host->count, 0);
	require_ok(ibal_dev_open(rig->al, rig_device_name(), NULL, &again));
	dial(callers, host, NULL);
	require_ok(ibal_connreq_get_peer(await_request(host, 0), &peer, NULL, 0));
	require_eq(peer.dev.obj, again.obj);
	rig_close(rig);
	rig_close(callers);
}

TEST(a_request_can_be_read_after_on_request)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct ibal_peer peer;
	ibal_connreq_t request;
	struct said said;

	dial(rig, host, &(struct ibal_conn_attr){ "greetings", 9, NULL, 0 });
	request = await_request(host, 0);
	require_ok(ibal_connreq_get_peer(request, &peer, said.bytes, sizeof(said.bytes)));
	require(peer.private_data == said.bytes);
	said.length = peer.private_data_len;
	require_said(&said, "greetings", 9);
	require_same_address(&peer.address, &host->peer.address);

	memset(said.bytes, '-', 9);
	require_ok(ibal_connreq_get_peer(request, &peer, said.bytes, 4));
	require_eq(peer.private_data_len, 4);
	require(!memcmp(said.bytes, "gree-", 5));
	require_fails(ibal_connreq_get_peer(request, NULL, NULL, 0), EINVAL);
	require_fails(ibal_connreq_get_peer(request, &peer, NULL, 4), EINVAL);
	rig_close(rig);
}

TEST(an_answer_destroys_the_request)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct end *spare = rig_qp(rig, NULL);
	struct ibal_peer peer;

	connect_to(rig, host);
	dial(rig, host, NULL);
	require_ok(ibal_connreq_reject(await_request(host, 1), NULL));
	for (int i = 0; i < 2; i++) {
		require_fails(ibal_qp_accept(spare->qp, host->requests[i], NULL), ESTALE);
		require_fails(ibal_connreq_reject(host->requests[i], NULL), ESTALE);
		require_fails(ibal_connreq_get_peer(host->requests[i], &peer, NULL, 0), ESTALE);
		require_fails(ibal_destroy(host->requests[i].obj), ESTALE);
	}
	require_fails(ibal_qp_accept(spare->qp, (ibal_connreq_t){ rig->pd.obj }, NULL), EBADF);
	rig_close(rig);
}

static void answer_twice(struct host *host, ibal_connreq_t request)
{
	struct end *spare = host->watch.user;

	require_ok(ibal_connreq_reject(request, NULL));
	require_fails(ibal_connreq_reject(request, NULL), ESTALE);
	require_fails(ibal_qp_accept(spare->qp, request, NULL), ESTALE);
}

TEST(a_second_answer_inside_on_request_is_stale)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);

	host->watch.user = rig_qp(rig, NULL);
	host->on_request = answer_twice;
	require_eq(await_end(dial(rig, host, NULL)), -ECONNREFUSED);
	require_eq(host->count, 1);
	rig_close(rig);
}

TEST(a_qp_of_another_instance_accepts_a_request_and_outlives_the_listeners_instance)
{
	struct rig *rig = rig_open(NULL), *front = rig_open(NULL), *back = rig_open(NULL);
	struct host *host = host_open(front, NULL);
	struct end *caller = dial(rig, host, NULL), *callee = rig_qp(back, NULL);

	require_ok(ibal_qp_accept(callee->qp, await_request(host, 0), NULL));
	rig_close(front);
	await_event(&caller->watch, IBAL_EVENT_CONNECTED);
	await_event(&callee->watch, IBAL_EVENT_CONNECTED);
	rig_exchange(caller, callee);
	rig_close(back);
	require_eq(await_end(caller), 0);
	rig_close(rig);
}

TEST(a_qp_of_another_device_cannot_accept_and_the_request_stays)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_qp_attr attr = { 0 };
	struct host *host;
	struct end *caller;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_qp_t qp;

	need_that(rig, !is_soft(rig), "a verbs device beside the soft one");
	host = host_open(rig, NULL);
	caller = dial(rig, host, NULL);
	require_ok(ibal_dev_open(rig->al, "soft", NULL, &dev));
	require_ok(ibal_pd_create(dev, NULL, &pd));
	require_ok(ibal_cq_create(dev, NULL, &attr.send_cq));
	require_ok(ibal_qp_create(pd, &attr, &qp));
	require_fails(ibal_qp_accept(qp, await_request(host, 0), NULL), EXDEV);
	pick_up(rig, host->requests[0], caller);
	rig_close(rig);
}

TEST(a_request_that_nobody_answers_is_rejected_at_its_deadline)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, &(struct ibal_listener_attr){ .timeout_ms = 100 });
	const uint64_t start = ibal_now();

	require_eq(await_end(dial(rig, host, NULL)), -ECONNREFUSED);
	require_ge(ibal_now() - start, 100 * NS_PER_MS);
	require_fails(ibal_connreq_reject(await_request(host, 0), NULL), ESTALE);
	rig_close(rig);
}

TEST(peers_past_the_backlog_wait_their_turn)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, &(struct ibal_listener_attr){ .backlog = 2 });
	struct ibal_counters before, after;
	struct end *callers[5];

	for (unsigned i = 0; i < ARRAY_SIZE(callers); i++)
		callers[i] = dial(rig, host, NULL);
	await_request(host, 1);
	require_ok(ibal_get_counters(rig->al, &before));
	step_for(200);
	require_ok(ibal_get_counters(rig->al, &after));
	require_eq(host->count, 2);
	require_lt(after.work - before.work, 60);

	for (unsigned i = 0; i < ARRAY_SIZE(callers); i++)
		require_ok(ibal_qp_accept(rig_qp(rig, NULL)->qp, await_request(host, i), NULL));
	for (unsigned i = 0; i < ARRAY_SIZE(callers); i++)
		await_event(&callers[i]->watch, IBAL_EVENT_CONNECTED);
	rig_close(rig);
}

TEST(a_listener_without_descriptors_rests_and_then_takes_the_peer)
{
	struct rig *rig = rig_open(NULL);
	struct rig *callers = rig_open(&(struct ibal_attr){ .threads = 1 });
	struct host *host = host_open(rig, NULL);
	struct ibal_counters before, after;
	struct rlimit limit, none;
	struct end *caller;

	need_that(rig, !test_mode_is("valgrind"), "a real limit on descriptors, not valgrind's");
	caller = dial(callers, host, NULL);
	/* The listener's instance does not run until the peer has connected. */
	require_eq(poll(&(struct pollfd){ ibal_fd(rig->al), POLLIN, 0 }, 1, -1), 1);
	require_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
	none = (struct rlimit){ 3, limit.rlim_max };
	require_eq(setrlimit(RLIMIT_NOFILE, &none), 0);

	while (!has_logged(rig, "cannot take an incoming connection"))
		rig_step();
	require_ok(ibal_get_counters(rig->al, &before));
	for (const uint64_t until = ibal_now() + 300 * NS_PER_MS; ibal_now() < until;)
		require_ge(ibal_progress(rig->al, 10), 0);
	require_ok(ibal_get_counters(rig->al, &after));
	require_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
	require_lt(after.work - before.work, 30);
	require_eq(host->count, 0);
	pick_up(rig, await_request(host, 0), caller);
	rig_close(callers);
	rig_close(rig);
}

static int connect_silently(const struct host *host)
{
	const int fd = socket(AF_INET, SOCK_STREAM, 0);

	require_ge(fd, 0);
	require_eq(connect(fd, &host->address.any, sizeof(host->address.v4)), 0);
	return fd;
}

static void await_hang_up(int fd)
{
	char byte;

	while (recv(fd, &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN)
		step_for(1);
	close(fd);
}

TEST(silent_peers_are_dropped_and_keep_nobody_out)
{
	struct rig *rig = rig_open(NULL);
	struct host *host;
	int fds[140];

	need_that(rig, is_soft(rig), "the soft device: elsewhere silent peers are the kernel's");
	host = host_open(rig, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		fds[i] = connect_silently(host);
	connect_to(rig, host);
	/* The newest were not pushed out, so they have met the deadline. */
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		await_hang_up(fds[i]);
	require_eq(host->count, 1);
	rig_close(rig);
}

TEST(a_destroyed_listener_drops_its_silent_peers)
{
	struct rig *rig = rig_open(NULL);
	struct host *host;
	int fd;

	need_that(rig, is_soft(rig), "the soft device: elsewhere silent peers are the kernel's");
	host = host_open(rig, NULL);
	fd = connect_silently(host);
	connect_to(rig, host);
	rig_destroy(&host->watch);
	await_hang_up(fd);
	rig_close(rig);
}

TEST(a_dump_shows_a_listener_its_request_and_the_connection)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	char port[16], *dump;

	dial(rig, host, NULL);
	await_request(host, 0);
	dump = rig_dump(rig->al.obj, IBAL_DUMP_TEXT);
	snprintf(port, sizeof(port), ":%u", port_of(&host->address));
	require_contains(dump, "listener");
	require_contains(dump, port);
	require_contains(dump, "connreq");
	require_contains(dump, "connecting");
	free(dump);
	rig_close(rig);
}
