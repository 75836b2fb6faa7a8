/* What the simulator adds to the soft device, and no program of another project looks at. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/sim/host.h"

static struct address swap_addresses(const struct host *host, int link)
{
	struct address address = address_of(host);

	require_eq(write(link, &address, sizeof(address)), sizeof(address));
	require_eq(read(link, &address, sizeof(address)), sizeof(address));
	link_to(host, &address);
	return address;
}

TEST(one_sided_operations_complete_while_the_target_is_blocked_elsewhere)
{
	struct address peer;
	struct host host;
	int link[2], status;
	char byte;

	require_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link), 0);
	if (!fork()) {
		host_open(&host);
		close(link[0]);
		swap_addresses(&host, link[1]);
		_exit((int)read(link[1], &byte, 1));
	}
	host_open(&host);
	peer = swap_addresses(&host, link[0]);
	strcpy(host.bytes, "written");
	require_eq(post(&host, IBV_WR_RDMA_WRITE, &peer), 0);
	require_eq(next_completion(&host).status, IBV_WC_SUCCESS);
	host.bytes[0] = 0;
	require_eq(post(&host, IBV_WR_RDMA_READ, &peer), 0);
	require_eq(next_completion(&host).status, IBV_WC_SUCCESS);
	require_streq(host.bytes, "written");

	close(link[0]);
	require(wait(&status) > 0 && status == 0);
	require_eq(post(&host, IBV_WR_RDMA_READ, &peer), 0);
	require_eq(next_completion(&host).status, IBV_WC_RETRY_EXC_ERR);
	host_close(&host);
}

TEST(a_reset_qp_keeps_its_number_and_links_again)
{
	struct address of_a, of_b;
	struct host a, b;

	open_linked(&a, &b);
	of_a = address_of(&a);
	of_b = address_of(&b);
	require_eq(post_receive(&b), 0);
	require_eq(move_to(&a, IBV_QPS_RESET), 0);
	require_eq(move_to(&b, IBV_QPS_RESET), 0);
	require_eq(post_receive(&b), EINVAL);
	link_to(&a, &of_b);
	link_to(&b, &of_a);
	require_eq(post(&a, IBV_WR_SEND, NULL), 0);
	require_eq(ibv_poll_cq(b.cq, 1, &(struct ibv_wc){ 0 }), 0);
	require_eq(post_receive(&b), 0);
	require_eq(next_completion(&b).qp_num, of_b.qp_num);
	require_eq(next_completion(&a).status, IBV_WC_SUCCESS);
	host_close(&a);
	host_close(&b);
}

TEST(a_qp_that_is_reset_while_its_peer_is_stopped_links_again)
{
	struct address peer;
	struct host host;
	int link[2], status;
	pid_t child;
	char byte;

	require_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link), 0);
	child = fork();
	if (!child) {
		host_open(&host);
		close(link[0]);
		swap_addresses(&host, link[1]);
		raise(SIGSTOP);
		_exit((int)read(link[1], &byte, 1));
	}
	host_open(&host);
	peer = address_of(&host);
	require_eq(write(link[0], &peer, sizeof(peer)), sizeof(peer));
	require_eq(read(link[0], &peer, sizeof(peer)), sizeof(peer));
	require(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	link_to(&host, &peer);
	require_eq(move_to(&host, IBV_QPS_RESET), 0);
	link_to(&host, &peer);
	require_eq(post(&host, IBV_WR_RDMA_WRITE, &peer), 0);
	require_eq(kill(child, SIGCONT), 0);
	require_eq(next_completion(&host).status, IBV_WC_SUCCESS);

	close(link[0]);
	require(wait(&status) > 0 && status == 0);
	host_close(&host);
}

TEST(a_long_chain_is_posted_up_to_the_request_that_does_not_fit)
{
	struct ibv_send_wr chain[40] = { 0 }, *bad;
	struct host a, b;

	open_linked(&a, &b);
	for (size_t i = 0; i < 40; i++)
		chain[i] = (struct ibv_send_wr){ .next = i < 39 ? &chain[i + 1] : NULL,
						 .opcode = IBV_WR_SEND };
	require_eq(ibv_post_send(a.qp, chain, &bad), ENOMEM);
	require(bad == &chain[DEPTH]);
	host_close(&a);
	host_close(&b);
}

static void bind_window(const struct host *host, struct ibv_mw *mw, size_t length)
{
	struct ibv_mw_bind bind = { .bind_info = { host->mr, (uintptr_t)host->bytes, length,
						   IBV_ACCESS_REMOTE_WRITE } };

	require_eq(ibv_bind_mw(host->qp, mw, &bind), 0);
	require_eq(next_completion(host).status, IBV_WC_SUCCESS);
}

TEST(rebinding_a_window_of_type_1_ends_its_old_key)
{
	struct address old, new;
	struct ibv_mw *mw;
	struct host a, b;

	open_linked(&a, &b);
	old = new = address_of(&b);
	require((mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1)));
	bind_window(&b, mw, 8);
	old.rkey = mw->rkey;
	bind_window(&b, mw, 16);
	new.rkey = mw->rkey;
	require_eq(ibv_dereg_mr(b.mr), EINVAL);
	require_eq(post(&a, IBV_WR_RDMA_WRITE, &new), 0);
	require_eq(next_completion(&a).status, IBV_WC_SUCCESS);
	require_eq(post(&a, IBV_WR_RDMA_WRITE, &old), 0);
	require_eq(next_completion(&a).status, IBV_WC_REM_ACCESS_ERR);
	require_eq(next_async_event(&b), IBV_EVENT_QP_ACCESS_ERR);
	require_eq(ibv_dealloc_mw(mw), 0);
	host_close(&a);
	host_close(&b);
}

TEST(what_the_device_lacks_gives_eopnotsupp_and_what_is_in_use_ebusy)
{
	struct ibv_xrcd_init_attr xrcd = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1
	};
	struct ibv_qp_init_attr raw = { .qp_type = IBV_QPT_RAW_PACKET };
	struct host a, b;

	open_linked(&a, &b);
	raw.send_cq = raw.recv_cq = a.cq;
	require(!ibv_create_qp(a.pd, &raw) && errno == EOPNOTSUPP);
	require(!ibv_open_xrcd(a.context, &xrcd) && errno == EOPNOTSUPP);
	require(!ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
	require_eq(move_to(&a, IBV_QPS_SQD), EOPNOTSUPP);
	require_eq(ibv_dealloc_pd(a.pd), EBUSY);
	require_eq(ibv_destroy_cq(a.cq), EBUSY);
	host_close(&a);
	host_close(&b);
}

TEST(a_destroy_takes_the_unread_events_of_its_object_along)
{
	struct ibv_async_event event;
	struct address nowhere = { 0 };
	struct host a, b;

	open_linked(&a, &b);
	require_eq(post(&a, IBV_WR_RDMA_WRITE, &nowhere), 0);
	require_eq(next_completion(&a).status, IBV_WC_REM_ACCESS_ERR);
	require_eq(poll(&(struct pollfd){ b.context->async_fd, POLLIN, 0 }, 1, 0), 1);
	require_eq(move_to(&a, IBV_QPS_RESET), 0);
	require_eq(ibv_destroy_qp(b.qp), 0);
	require_eq(poll(&(struct pollfd){ b.context->async_fd, POLLIN, 0 }, 1, 0), 0);
	require_eq(fcntl(b.context->async_fd, F_SETFL, O_NONBLOCK), 0);
	require(ibv_get_async_event(b.context, &event) && errno == EAGAIN);
	b.qp = NULL;
	host_close(&a);
	host_close(&b);
}

static void *wait_for_cq_event(void *arg)
{
	const struct host *host = arg;
	struct ibv_cq *cq;
	void *context;

	require_eq(ibv_get_cq_event(host->channel, &cq, &context), 0);
	ibv_ack_cq_events(cq, 1);
	return cq;
}

TEST(a_thread_that_is_cancelled_in_a_wait_leaves_the_channel_working)
{
	pthread_t thread;
	struct host a, b;
	void *result;

	if (test_mode_is("asan"))
		test_skip("AddressSanitizer leaves the stack of a cancelled thread poisoned");
	open_linked(&a, &b);
	require_eq(pthread_create(&thread, NULL, wait_for_cq_event, &b), 0);
	require_eq(pthread_cancel(thread), 0);
	require_eq(pthread_join(thread, &result), 0);
	require(result == PTHREAD_CANCELED);
	require_eq(ibv_req_notify_cq(b.cq, 0), 0);
	require_eq(post_receive(&b), 0);
	require_eq(post(&a, IBV_WR_SEND, NULL), 0);
	require(wait_for_cq_event(&b) == b.cq);
	host_close(&a);
	host_close(&b);
}

TEST(a_forked_child_cannot_use_or_harm_its_parents_objects)
{
	struct host a, b;
	int status;

	open_linked(&a, &b);
	if (!fork()) {
		const bool refused = post_receive(&b) && ibv_destroy_qp(a.qp) == EACCES;

		close(a.context->cmd_fd);
		_exit(!refused);
	}
	require(wait(&status) > 0 && status == 0);
	require_eq(post_receive(&b), 0);
	require_eq(post(&a, IBV_WR_SEND, NULL), 0);
	require_eq(next_completion(&b).status, IBV_WC_SUCCESS);
	host_close(&a);
	host_close(&b);
}

TEST(a_descriptor_that_dup2_has_replaced_is_the_programs_again)
{
	struct ibv_context *context = open_device();
	int ends[2];
	char byte;

	require_eq(pipe(ends), 0);
	require_eq(dup2(ends[1], context->cmd_fd), context->cmd_fd);
	require_eq(write(context->cmd_fd, "x", 1), 1);
	require_eq(read(ends[0], &byte, 1), 1);
	require_eq(ibv_close_device(context), 0);
}

/* With soft:doubled,negative-errno,no-resize. */
TEST(quirks_reach_the_program)
{
	struct ibv_wc wc[4];
	struct host a, b;

	open_linked(&a, &b);
	require_eq(ibv_resize_cq(a.cq, 100), EOPNOTSUPP);
	for (int i = 0; i < DEPTH; i++)
		require_eq(post_receive(&a), 0);
	require_eq(post_receive(&a), -ENOMEM);
	require_eq(post(&b, IBV_WR_RDMA_READ, &(struct address){ 0 }), 0);
	require_eq(next_completion(&b).status, IBV_WC_REM_ACCESS_ERR);
	require_eq(post(&b, IBV_WR_SEND, NULL), 0);
	require_eq(ibv_poll_cq(b.cq, 4, wc), 2);
	host_close(&a);
	host_close(&b);
}

/* With soft:faults=20. */
TEST(faults_fail_some_calls_and_a_refused_destroy_can_be_repeated)
{
	struct ibv_context *context = open_device();
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC };
	int refused_creates = 0, refused_destroys = 0, err;
	struct ibv_pd *pd;

	while (!(pd = ibv_alloc_pd(context)))
		;
	while (!(attr.send_cq = attr.recv_cq = ibv_create_cq(context, 1, NULL, NULL, 0)))
		;
	for (int i = 0; i < 200; i++) {
		struct ibv_qp *qp = ibv_create_qp(pd, &attr);

		refused_creates += !qp;
		require(qp || errno == ENOMEM);
		while (qp && (err = ibv_destroy_qp(qp))) {
			require_eq(err, EBUSY);
			refused_destroys++;
		}
	}
	require(refused_creates > 0 && refused_creates < 50);
	require(refused_destroys > 0 && refused_destroys < 50);
	while (ibv_destroy_cq(attr.send_cq))
		;
	while (ibv_dealloc_pd(pd))
		;
	require_eq(ibv_close_device(context), 0);
}
