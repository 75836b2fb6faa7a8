/* rdma_cm, where a program can tell it from the kernel's on RoCE. */
#include <endian.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/sim/host.h"

TEST(a_request_and_its_rejection_carry_padded_private_data)
{
	struct rdma_cm_id *listener = new_listener(), *passive;
	struct rdma_cm_id *active = request_connection(rdma_get_src_port(listener), 5, "hello");
	struct rdma_cm_event *event = next_cm_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	const char too_long[149] = "";

	passive = event->id;
	require_streq(event->param.conn.private_data, "hello");
	require_eq(event->param.conn.private_data_len, 56);
	require_eq(event->param.conn.responder_resources, 3);
	require_eq(event->param.conn.qp_num, 5);
	require_eq(rdma_get_dst_port(passive), rdma_get_src_port(active));
	rdma_ack_cm_event(event);
	require(rdma_reject(passive, too_long, sizeof(too_long)) && errno == EINVAL);
	require_eq(rdma_reject(passive, "no", 2), 0);

	event = next_cm_event(active, RDMA_CM_EVENT_REJECTED);
	require_eq(event->status, 28);
	require_streq(event->param.conn.private_data, "no");
	require_eq(event->param.conn.private_data_len, 148);
	rdma_ack_cm_event(event);
	free_connection(&(struct connection){ listener, active, passive });
}

TEST(a_port_is_refused_where_the_kernel_would_refuse_it)
{
	struct rdma_cm_id *ids[4] = { new_id(), new_id(), new_id(), new_id() };
	uint16_t port;
	int yes = 1;

	for (int i = 0; i < 2; i++)
		require_eq(rdma_set_option(ids[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes,
					   sizeof(yes)),
			   0);
	port = htobe16(7000);
	require_eq(bind_id(ids[0], "127.0.0.1", port), 0);
	require_eq(bind_id(ids[1], "127.0.0.1", port), 0);
	require(rdma_listen(ids[1], 0) && errno == EADDRINUSE);
	require_eq(bind_id(ids[2], "127.0.0.1", port), EADDRINUSE);
	require_eq(bind_id(ids[2], "0.0.0.0", port), EADDRINUSE);
	require_eq(bind_id(ids[2], "127.0.0.2", port), 0);
	for (int i = 0; i < 3; i++)
		free_id(ids[i]);
	require_eq(bind_id(ids[3], "0.0.0.0", port), 0);
	free_id(ids[3]);
}

TEST(a_request_waits_for_a_bound_port_to_listen)
{
	struct rdma_cm_id *listener = new_id(), *active, *passive;
	struct rdma_cm_event *event;

	require_eq(bind_id(listener, "0.0.0.0", 0), 0);
	active = request_connection(rdma_get_src_port(listener), 5, "");
	require_eq(rdma_listen(listener, 0), 0);
	event = next_cm_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
	passive = event->id;
	rdma_ack_cm_event(event);
	free_connection(&(struct connection){ listener, active, passive });
}

TEST(a_disconnect_reaches_the_peer_and_comes_back_with_its_answer)
{
	const struct connection connection = new_connection(5, 6);

	require_eq(rdma_disconnect(connection.active), 0);
	skip_cm_event(connection.passive, RDMA_CM_EVENT_DISCONNECTED);
	require_eq(rdma_disconnect(connection.passive), 0);
	skip_cm_event(connection.active, RDMA_CM_EVENT_DISCONNECTED);
	skip_cm_event(connection.active, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	free_connection(&connection);
}

/* The process ends with no clean-up, and its child stays until the link is closed. */
static void listen_fork_and_die(int link)
{
	uint16_t port = rdma_get_src_port(new_listener());

	if (!fork() && write(link, &port, sizeof(port)) > 0)
		_exit((int)read(link, &port, sizeof(port)));
	_exit(0);
}

TEST(a_forked_child_does_not_keep_its_dead_parents_port)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	uint16_t port;
	int link[2];

	require_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link), 0);
	if (!fork()) {
		close(link[0]);
		listen_fork_and_die(link[1]);
	}
	require_eq(read(link[0], &port, sizeof(port)), sizeof(port));
	require_gt(wait(NULL), 0);
	id = request_connection(port, 5, "");
	event = next_cm_event(id, RDMA_CM_EVENT_REJECTED);
	require_eq(event->status, 8);
	rdma_ack_cm_event(event);
	free_id(id);
	id = new_id();
	require_eq(bind_id(id, "0.0.0.0", port), 0);
	free_id(id);
}
