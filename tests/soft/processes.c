/* Links between real processes, on the public API. */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/process.h"
#include "tests/support/rig.h"

#define NOBODY 65534
/* More than a socket holds, and no multiple of a frame. */
#define LARGE ((size_t)1000003)
#define MANY_QPS 32

/* The test's own channel between its two processes. */
static int channel;

struct region {
	uint64_t addr, rkey;
};

static void tell(const void *bytes, size_t size)
{
	require_eq(write(channel, bytes, size), size);
}

/* Blocks, so this process makes no progress meanwhile. */
static void hear(void *bytes, size_t size)
{
	require_eq(recv(channel, bytes, size, MSG_WAITALL), size);
}

static void meet(void)
{
	char byte = 0;

	tell(&byte, 1);
	hear(&byte, 1);
}

static bool is_awaited(void)
{
	char byte;

	return recv(channel, &byte, 1, MSG_PEEK | MSG_DONTWAIT) >= 0;
}

static void serve_and_meet(void)
{
	while (!is_awaited())
		rig_step();
	meet();
}

static pid_t start(void (*peer)(void))
{
	int fds[2];
	pid_t child;

	require_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), 0);
	child = fork();
	require_ge(child, 0);
	channel = fds[!child];
	close(fds[!!child]);
	if (child)
		return child;
	peer();
	exit(EXIT_SUCCESS);
}

static void finish(pid_t child, int wanted)
{
	int status;

	require_eq(waitpid(child, &status, 0), child);
	require_eq(status, wanted);
	close(channel);
}

static struct rig *open_rig(void)
{
	return rig_open_device("soft", NULL);
}

static struct ibal_qp_addr swap_addresses(const struct end *end)
{
	struct ibal_qp_addr addr;

	require_ok(ibal_qp_get_addr(end->qp, &addr));
	tell(&addr, sizeof(addr));
	hear(&addr, sizeof(addr));
	return addr;
}

static struct end *linked_end(struct rig *rig, const struct ibal_qp_attr *attr)
{
	struct end *end = rig_qp(rig, attr);
	const struct ibal_qp_addr peer = swap_addresses(end);

	require_ok(ibal_qp_link(end->qp, &peer));
	meet();
	return end;
}

static struct buffer *offer(struct rig *rig, size_t length)
{
	struct buffer *buffer = rig_buffer_in(
		rig, rig->pd,
		&(struct ibal_mr_attr){ .length = length,
					.access = RIG_ACCESS | IBV_ACCESS_REMOTE_ATOMIC });
	const struct region region = { (uintptr_t)buffer->bytes, buffer->rkey };

	tell(&region, sizeof(region));
	return buffer;
}

static void paint(uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = (uint8_t)(seed + i % 251);
}

static void require_painted(const uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		require_eq(bytes[i], (uint8_t)(seed + i % 251));
}

static struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *sge,
				  struct region region)
{
	struct ibv_send_wr wr = {
		.sg_list = sge,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = 0x1000 + opcode,
	};

	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = region.addr;
		wr.wr.atomic.rkey = (uint32_t)region.rkey;
	} else {
		wr.wr.rdma.remote_addr = region.addr;
		wr.wr.rdma.rkey = (uint32_t)region.rkey;
	}
	return wr;
}

/* The rig can check only transfers within a process, so this posts past it. */
static void post(struct end *end, struct ibv_send_wr wr)
{
	end->unchecked = true;
	require_ok(ibal_qp_post_send(end->qp, &wr));
}

static void perform(struct end *end, struct ibv_send_wr wr)
{
	const size_t index = end->sends.returned;

	post(end, wr);
	require_eq(await_send(end, index)->wc.status, IBV_WC_SUCCESS);
}

static bool use_srq;

/* The receive is posted only once the peer's request has had to wait for it. */
static void receive(struct end *end, struct ibv_sge sge, enum ibv_wr_opcode opcode, size_t length)
{
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	const size_t index = end->recvs.returned;
	const struct ibv_wc *wc;

	serve_and_meet();
	rig_settle();
	end->unchecked = true;
	require_ok(use_srq ? ibal_srq_post_recv(end->srq, &wr) : ibal_qp_post_recv(end->qp, &wr));
	wc = &await_recv(end, index)->wc;
	require_eq(wc->status, IBV_WC_SUCCESS);
	require_eq(wc->byte_len, length);
	require_eq(wc->opcode,
		   opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
	require_eq(wc->wc_flags & IBV_WC_WITH_IMM ? wc->imm_data : 0,
		   opcode == IBV_WR_SEND ? 0 : 0x1000 + opcode);
}

static void deliver(struct end *end, struct ibv_send_wr wr)
{
	const size_t index = end->sends.returned;

	post(end, wr);
	meet();
	require_eq(await_send(end, index)->wc.status, IBV_WC_SUCCESS);
}

static void take_every_opcode(void)
{
	struct rig *rig = open_rig();
	const struct ibal_qp_attr attr = { .srq.obj = use_srq ? rig_srq(rig, NULL)->srq.obj : 0 };
	struct end *end = linked_end(rig, &attr);
	const struct buffer *target = offer(rig, LARGE), *inbox = rig_buffer(rig, LARGE);
	const struct ibv_sge sge = buffer_sge(inbox, 0, LARGE);

	receive(end, sge, IBV_WR_SEND, LARGE);
	require_painted(inbox->bytes, LARGE, 1);
	receive(end, sge, IBV_WR_SEND_WITH_IMM, 40);
	require_painted(inbox->bytes, 40, 2);
	receive(end, sge, IBV_WR_RDMA_WRITE_WITH_IMM, LARGE);
	require_painted(target->bytes, LARGE, 3);
	/* The peer reads the target, and sends what it has read behind a fence. */
	receive(end, sge, IBV_WR_SEND, LARGE);
	require_painted(inbox->bytes, LARGE, 3);
	serve_and_meet();
	require_eq(*(const uint64_t *)target->bytes, 99);
	rig_close(rig);
}

static void use_atomics(struct end *end, const struct buffer *own, struct region region)
{
	struct ibv_sge sge = buffer_sge(own, 0, sizeof(uint64_t));
	uint64_t *word = (uint64_t *)own->bytes;
	struct ibv_send_wr wr;

	*word = 40;
	perform(end, request(IBV_WR_RDMA_WRITE, &sge, region));
	*word = 0;
	wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, region);
	wr.wr.atomic.compare_add = 2;
	perform(end, wr);
	require_eq(*word, 40);
	wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
	wr.wr.atomic.compare_add = 42;
	wr.wr.atomic.swap = 99;
	perform(end, wr);
	require_eq(*word, 42);
}

static void use_every_opcode(void)
{
	const pid_t child = start(take_every_opcode);
	struct rig *rig = open_rig();
	struct end *end = linked_end(rig, &(struct ibal_qp_attr){ .cap.max_inline_data = 64 });
	const struct buffer *own = rig_buffer(rig, LARGE);
	struct ibv_sge sge = buffer_sge(own, 0, LARGE);
	uint8_t text[40];
	struct ibv_sge unregistered = { (uintptr_t)text, sizeof(text), 0 };
	struct ibv_send_wr wr;
	struct region region;

	hear(&region, sizeof(region));
	paint(own->bytes, LARGE, 1);
	deliver(end, request(IBV_WR_SEND, &sge, region));
	paint(text, sizeof(text), 2);
	wr = request(IBV_WR_SEND_WITH_IMM, &unregistered, region);
	wr.send_flags |= IBV_SEND_INLINE;
	deliver(end, wr);
	paint(own->bytes, LARGE, 3);
	deliver(end, request(IBV_WR_RDMA_WRITE_WITH_IMM, &sge, region));

	memset(own->bytes, 0, LARGE);
	post(end, request(IBV_WR_RDMA_READ, &sge, region));
	wr = request(IBV_WR_SEND, &sge, region);
	wr.send_flags |= IBV_SEND_FENCE;
	post(end, wr);
	meet();
	require_eq(await_send(end, 4)->wc.status, IBV_WC_SUCCESS);

	use_atomics(end, own, region);
	meet();
	rig_close(rig);
	finish(child, 0);
}

TEST(every_opcode_reaches_another_process)
{
	use_every_opcode();
}

TEST(every_opcode_reaches_an_srq_in_another_process)
{
	use_srq = true;
	use_every_opcode();
}

/* It never runs the dispatcher. */
static void only_poll(void)
{
	struct rig *rig = open_rig();
	const ibal_cq_t cq = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL })->cq;
	struct ibv_wc wc;

	for (int i = 0; i < MANY_QPS; i++) {
		struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = cq });
		const struct ibal_qp_addr peer = swap_addresses(end);

		/* Some of these wait for the peer, some find it waiting, and some race with it. */
		if (i % 3 == 0)
			meet();
		require_ok(ibal_qp_link(end->qp, &peer));
		require_eq(ibal_cq_poll(cq, 1, &wc), 0);
		if (i % 3 == 1)
			meet();
	}
	paint(offer(rig, LARGE)->bytes, LARGE, 7);
	while (!is_awaited())
		require_eq(ibal_cq_poll(cq, 1, &wc), 0);
	meet();
	rig_close(rig);
}

TEST(a_process_that_only_polls_serves_reads_whichever_end_links_first)
{
	const pid_t child = start(only_poll);
	struct rig *rig = open_rig();
	const struct buffer *own = rig_buffer(rig, LARGE);
	struct end *ends[MANY_QPS];
	struct region region;

	for (int i = 0; i < MANY_QPS; i++) {
		struct ibal_qp_addr peer;

		ends[i] = rig_qp(rig, NULL);
		peer = swap_addresses(ends[i]);
		if (i % 3 == 1)
			meet();
		require_ok(ibal_qp_link(ends[i]->qp, &peer));
		if (i % 3 == 0)
			meet();
	}
	hear(&region, sizeof(region));
	for (int i = 0; i < MANY_QPS; i++) {
		struct ibv_sge sge = buffer_sge(own, 0, i ? 100 : LARGE);

		memset(own->bytes, 0, sge.length);
		perform(ends[i], request(IBV_WR_RDMA_READ, &sge, region));
		require_painted(own->bytes, sge.length, 7);
	}
	meet();
	rig_close(rig);
	finish(child, 0);
}

static void stand_still_and_then_serve(void)
{
	struct rig *rig = open_rig();

	linked_end(rig, NULL);
	offer(rig, 8);
	meet();
	serve_and_meet();
	rig_close(rig);
}

TEST(a_request_outwaits_its_timeout_for_a_busy_peer_and_not_for_a_missing_receive)
{
	const struct ibal_path hasty = {
		.set = IBAL_PATH_TIMEOUT | IBAL_PATH_RETRY_COUNT | IBAL_PATH_RNR_RETRY,
		.timeout = 1,
		.rnr_retry = 2,
	};
	const pid_t child = start(stand_still_and_then_serve);
	struct rig *rig = open_rig();
	struct end *end = linked_end(rig, &(struct ibal_qp_attr){ .path = hasty });
	struct ibv_sge sge = buffer_sge(rig->mem, 0, 8);
	struct region region;

	hear(&region, sizeof(region));
	post(end, request(IBV_WR_RDMA_WRITE, &sge, region));
	post(end, request(IBV_WR_SEND, &sge, region));
	for (int i = 0; i < 5; i++)
		rig_step();
	require_eq(end->sends.returned, 0);
	meet();
	require_eq(await_send(end, 0)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(end, 1)->wc.status, IBV_WC_RNR_RETRY_EXC_ERR);
	meet();
	rig_close(rig);
	finish(child, 0);
}

/* Its own child outlives it, until the test closes the channel. */
static void fork_and_wait_to_be_killed(void)
{
	struct rig *rig = open_rig();
	char byte = 0;

	linked_end(rig, NULL);
	linked_end(rig, NULL);
	if (!fork())
		tell(&byte, 1);
	(void)!read(channel, &byte, 1);
	raise(SIGKILL);
}

TEST(a_killed_peer_gives_retry_exc_err_and_no_signal_though_its_child_lives)
{
	const pid_t child = start(fork_and_wait_to_be_killed);
	const struct ibal_qp_attr patient = { .path.set = IBAL_PATH_TIMEOUT };
	struct rig *rig = open_rig();
	struct end *busy = linked_end(rig, &patient), *idle = linked_end(rig, &patient);
	char byte;

	require_ne(signal(SIGPIPE, SIG_DFL), SIG_ERR);
	hear(&byte, 1);
	require_ok(end_send(busy, 8));
	require_ok(end_send(busy, 8));
	rig_settle();
	require_eq(kill(child, SIGKILL), 0);
	require_eq(waitpid(child, NULL, 0), child);

	require_ok(end_send(idle, 8));
	require_eq(await_send(idle, 0)->wc.status, IBV_WC_RETRY_EXC_ERR);
	require_eq(await_send(busy, 0)->wc.status, IBV_WC_RETRY_EXC_ERR);
	require_eq(await_send(busy, 1)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_eq(await_event(&busy->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
		   IBV_WC_RETRY_EXC_ERR);
	rig_close(rig);
	close(channel);
}

/* Each end has a receive, and sends. */
static void try_to_talk(bool first, enum ibv_wc_status status)
{
	const struct ibal_path hasty = { .set = IBAL_PATH_TIMEOUT, .timeout = 6 };
	struct rig *rig = open_rig();
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .path = hasty });
	const struct ibal_qp_addr peer = swap_addresses(end);

	require_ok(end_recv(end, 8));
	if (!first)
		meet();
	require_ok(ibal_qp_link(end->qp, &peer));
	if (first)
		meet();
	meet();
	require_ok(end_send(end, 8));
	require_eq(await_send(end, 0)->wc.status, status);
	require_eq(await_recv(end, 0)->wc.status, status ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
	meet();
	rig_close(rig);
}

static void become_nobody(void)
{
	require_eq(setuid(NOBODY), 0);
	/* Or /proc/self/fd, which the rig reads, would belong to root. */
	require_eq(prctl(PR_SET_DUMPABLE, 1), 0);
}

static void talk_as_nobody(void)
{
	become_nobody();
	try_to_talk(true, IBV_WC_RETRY_EXC_ERR);
	try_to_talk(false, IBV_WC_RETRY_EXC_ERR);
	meet();
	try_to_talk(true, IBV_WC_SUCCESS);
}

TEST(processes_link_only_while_they_have_the_same_user)
{
	pid_t child;

	if (geteuid() != 0)
		test_skip("only root can start a process of another user");
	child = start(talk_as_nobody);
	try_to_talk(false, IBV_WC_RETRY_EXC_ERR);
	try_to_talk(true, IBV_WC_RETRY_EXC_ERR);
	become_nobody();
	meet();
	try_to_talk(false, IBV_WC_SUCCESS);
	finish(child, 0);
}

static void link_and_receive(void)
{
	struct rig *rig = open_rig();
	struct end *end = linked_end(rig, NULL);

	require_ok(end_recv(end, 8));
	require_eq(await_recv(end, 0)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

TEST(only_a_link_to_another_process_needs_a_descriptor_and_can_be_retried_without_one)
{
	const pid_t child = start(link_and_receive);
	struct rig *rig = open_rig();
	const unsigned before = process_descriptors();
	struct end *end = rig_qp(rig, NULL);
	const struct ibal_qp_addr peer = swap_addresses(end);
	const struct pair pair = rig_pair(rig, NULL);
	struct rlimit limit;

	rig_exchange(pair.a, pair.b);
	require_eq(process_descriptors(), before);

	require_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
	require_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, limit.rlim_max }), 0);
	require_fails(ibal_qp_link(end->qp, &peer), EMFILE);
	require_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
	require_ok(ibal_qp_link(end->qp, &peer));
	meet();
	require_ok(end_send(end, 8));
	require_eq(await_send(end, 0)->wc.status, IBV_WC_SUCCESS);
	require_eq(process_descriptors(), before + 1);
	rig_close(rig);
	finish(child, 0);
}

/* ---- UD and UC ---- */

/* More datagrams than a socket holds, on any system. */
#define BURST 600

static struct end *ud_end(struct rig *rig)
{
	return rig_qp(rig,
		      &(struct ibal_qp_attr){ .cap = { .max_send_wr = BURST, .max_recv_wr = BURST },
					      .type = IBV_QPT_UD });
}

static void send_datagrams(struct end *end, const struct ibal_qp_addr *to, size_t count)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };
	struct ibal_ah_info info;
	ibal_ah_t ah;

	require_ok(ibal_ah_create_from_addr(end->qp, to, NULL, &ah));
	require_ok(ibal_ah_get_info(ah, &info));
	wr.wr.ud.ah = ibal_ah_native(ah);
	wr.wr.ud.remote_qpn = info.remote_qpn;
	for (size_t i = 0; i < count; i++) {
		wr.wr_id = end->sends.posted;
		require_ok(end_post_send(end, &wr));
	}
}

/* Both processes join the group, and the parent sends to it before the child drives its end. */
static void join_and_receive(pid_t parent, bool sends)
{
	struct ibal_mcast_attr attr = { .gid.raw = { 0xff } };
	struct rig *rig = open_rig();
	struct end *end = ud_end(rig);
	struct ibal_qp_addr group;
	ibal_mcast_t mcast;

	attr.gid.global.interface_id = (__be64)parent;
	require_ok(ibal_mcast_join(end->qp, &attr, &mcast));
	require_ok(ibal_mcast_get_addr(mcast, &group));
	for (size_t i = 0; i < BURST; i++)
		require_ok(end_recv(end, 64));
	meet();
	if (sends)
		send_datagrams(end, &group, BURST);
	meet();
	require_eq(await_recv(end, BURST - 1)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

static void be_a_member(void)
{
	join_and_receive(getppid(), false);
}

TEST(a_burst_of_multicasts_waits_for_a_member_in_another_process)
{
	const pid_t child = start(be_a_member);

	join_and_receive(getpid(), true);
	finish(child, 0);
}

static void be_deaf(void)
{
	struct rig *rig = open_rig();

	swap_addresses(ud_end(rig));
	meet();
	rig_close(rig);
}

TEST(datagrams_to_a_process_that_reads_none_are_lost_and_their_sends_complete)
{
	const pid_t child = start(be_deaf);
	struct rig *rig = open_rig();
	struct end *end = ud_end(rig);
	const struct ibal_qp_addr peer = swap_addresses(end);

	send_datagrams(end, &peer, BURST);
	require_eq(await_send(end, BURST - 1)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
	meet();
	finish(child, 0);
}

#define UC_LENGTH ((size_t)100003)

/* It only polls, so neither its socket nor its timer has a dispatcher. */
static void move_over_uc(bool sends)
{
	struct rig *rig = open_rig();
	struct queue *queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	const struct ibal_qp_attr attr = { .send_cq = queue->cq, .type = IBV_QPT_UC };
	struct end *idle = rig_qp(rig, &attr), *end = linked_end(rig, &attr);
	struct buffer *buffer = rig_buffer(rig, UC_LENGTH);
	struct ibv_sge sge = buffer_sge(buffer, 0, UC_LENGTH);

	if (sends)
		paint(buffer->bytes, UC_LENGTH, 5);
	else
		require_ok(
			end_post_recv(end, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 }));
	/* With two QPs, this parks both in the CQ's epoll set. */
	require_eq(ibal_cq_process(queue->cq, 1), 0);
	meet();
	if (sends)
		require_ok(end_post_send(end, &(struct ibv_send_wr){ .sg_list = &sge,
								     .num_sge = 1,
								     .opcode = IBV_WR_SEND }));
	meet();
	while (!end->sends.returned && !end->recvs.returned)
		require_ge(ibal_cq_process(queue->cq, 1), 0);
	require_painted(buffer->bytes, UC_LENGTH, 5);
	require_eq(idle->recvs.returned, 0);
	rig_close(rig);
}

static void receive_over_uc(void)
{
	move_over_uc(false);
}

TEST(a_long_uc_message_crosses_between_processes_that_only_poll)
{
	const pid_t child = start(receive_over_uc);

	move_over_uc(true);
	finish(child, 0);
}
