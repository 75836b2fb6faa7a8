/* What only a link through a socket can meet: full buffers, half messages and a peer's nonsense. */
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/soft/puppet.h"

#define NOBODY 65534
/* More than a socket and a batch hold. */
#define LARGE ((uint32_t)1 << 20)

static struct ibv_mr *large_region(struct bare *bare)
{
	uint8_t *bytes = calloc(2, LARGE);
	struct ibv_mr *mr;

	require(bytes);
	require_eq(soft->reg_mr(bare->pd, bytes, (size_t)2 * LARGE, (uintptr_t)bytes, BARE_ACCESS,
				&mr),
		   0);
	return mr;
}

static void free_region(struct ibv_mr *mr)
{
	void *bytes = mr->addr;

	require_eq(soft->dereg_mr(mr), 0);
	free(bytes);
}

/* Between the start of the first half and that of the second. Nothing drives the peer. */
static void post_in(struct bare *bare, struct ibv_qp *qp, const struct ibv_mr *mr,
		    enum ibv_wr_opcode opcode, uint32_t length, uint64_t id)
{
	struct request request;
	struct ibv_send_wr *bad;

	bare_request(&request, bare, opcode, id);
	request.sge[0] = (struct ibv_sge){ (uintptr_t)mr->addr, length, mr->lkey };
	request.wr.wr.rdma.remote_addr = (uintptr_t)mr->addr + mr->length / 2;
	request.wr.wr.rdma.rkey = mr->rkey;
	require_eq(ibv_post_send(qp, &request.wr, &bad), 0);
}

static void drive_once(struct ibv_qp *native)
{
	struct soft_qp *qp = soft_qp_of(native);

	soft_qp_lock(qp);
	qp->transport->progress(qp);
	soft_qp_unlock(qp);
}

TEST(requests_behind_a_long_read_are_carried_out_after_it_and_once)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS);
	struct ibv_mr *mr = large_region(bare);
	uint8_t *own = mr->addr;
	struct request add;

	memset(own + LARGE, 7, LARGE);
	bare_request(&add, bare, IBV_WR_ATOMIC_FETCH_AND_ADD, 2);
	add.wr.wr.atomic.compare_add = 5;
	post_in(bare, bare->a, mr, IBV_WR_RDMA_READ, LARGE, 1);
	require_eq(bare_post(bare->a, &add), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	expect(bare->cq_a, 2, IBV_WC_SUCCESS);
	require(memcmp(own, own + LARGE, LARGE) == 0);
	require_eq(*(uint64_t *)(bare->bytes + BARE_SIZE / 2), 5);
	free_region(mr);
	bare_close(bare);
}

TEST(a_fenced_write_carries_what_the_read_before_it_fetched)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS);
	uint64_t *target = (uint64_t *)(bare->bytes + BARE_SIZE / 2);
	struct request read, write;

	target[0] = 42;
	bare_request(&read, bare, IBV_WR_RDMA_READ, 1);
	bare_request(&write, bare, IBV_WR_RDMA_WRITE, 2);
	write.wr.wr.rdma.remote_addr += sizeof(*target);
	write.wr.send_flags |= IBV_SEND_FENCE;
	read.wr.next = &write.wr;
	require_eq(bare_post(bare->a, &read), 0);
	require_eq(target[1], 42);
	bare_close(bare);
}

TEST(a_responder_whose_socket_is_full_still_says_what_it_took_and_what_it_refused)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS);
	struct ibv_mr *mr = large_region(bare), unknown = *mr;

	unknown.rkey++;
	post_in(bare, bare->b, mr, IBV_WR_RDMA_WRITE, LARGE, 9);
	post_in(bare, bare->a, mr, IBV_WR_RDMA_WRITE, 8, 1);
	post_in(bare, bare->a, &unknown, IBV_WR_RDMA_WRITE, 8, 2);
	drive_once(bare->b);
	require_eq(bare_state(bare->b), IBV_QPS_ERR);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	expect(bare->cq_a, 2, IBV_WC_REM_ACCESS_ERR);
	free_region(mr);
	bare_close(bare);
}

TEST(a_region_that_is_deregistered_amid_a_transfer_is_touched_no_more)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };

	for (size_t i = 0; i < ARRAY_SIZE(opcodes); i++) {
		struct bare *bare = bare_open("soft", BARE_SOCKETS);
		struct ibv_mr *own = large_region(bare), both = *own, *target;

		require_eq(soft->reg_mr(bare->pd, own->addr, own->length, (uintptr_t)own->addr,
					BARE_ACCESS, &target),
			   0);
		both.rkey = target->rkey;
		post_in(bare, bare->a, &both, opcodes[i], LARGE, 1);
		drive_once(bare->b);
		require_eq(soft->dereg_mr(target), 0);
		expect(bare->cq_a, 1, IBV_WC_REM_ACCESS_ERR);
		require_eq(bare->events[IBV_EVENT_QP_ACCESS_ERR], 1);
		free_region(own);
		bare_close(bare);
	}
}

TEST(a_request_that_is_out_of_sequence_fails_and_leaves_the_peer_as_it_was)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_UNLINKED);
	struct ibv_qp_attr path = bare_path(bare->b);

	path.sq_psn = 1;
	bare_start(bare->a, path);
	bare_start(bare->b, bare_path(bare->a));
	require_eq(bare_recv(bare, 2), 0);
	require_eq(bare_do(bare, IBV_WR_SEND, 1), 0);
	expect(bare->cq_a, 1, IBV_WC_RETRY_EXC_ERR);
	expect_none(bare->cq_b);
	require_eq(bare_state(bare->b), IBV_QPS_RTS);
	bare_close(bare);
}

TEST(a_cut_reaches_the_other_process)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS);
	struct soft_qp *qp = soft_qp_of(bare->a);

	require_eq(bare_recv(bare, 1), 0);
	soft_qp_lock(qp);
	ibal__soft_link_cut(qp);
	soft_qp_unlock(qp);
	expect(bare->cq_b, 1, IBV_WC_WR_FLUSH_ERR);
	require_eq(bare->events[IBV_EVENT_QP_FATAL], 2);
	bare_close(bare);
}

static void say(const struct remote_socket *puppet, struct remote_frame frame,
		const struct soft_send *request, uint8_t damage)
{
	uint8_t bytes[BARE_SIZE + REMOTE_OVERHEAD_MAX];
	const size_t size = puppet_frame(bytes, frame, request);

	bytes[size - 1] ^= damage;
	require_eq(write(puppet->fd, bytes, size), size);
}

TEST(an_srqs_buffer_comes_back_if_the_peer_goes_amid_a_message)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_SRQ | BARE_UNLINKED);
	struct remote_socket puppet;

	puppet_link(&puppet, bare->b);
	require_eq(bare_recv(bare, 1), 0);
	say(&puppet, (struct remote_frame){ .kind = REMOTE_REQUEST, .length = 8 },
	    &(struct soft_send){ .opcode = IBV_WR_SEND, .length = 9 }, 0);
	ibal__remote_close(&puppet);
	expect(bare->cq_b, 1, IBV_WC_WR_FLUSH_ERR);
	bare_close(bare);
}

TEST(a_frame_that_breaks_the_protocol_ends_that_link_alone)
{
	static const struct {
		enum ibv_wr_opcode outstanding;
		struct remote_frame frame;
		enum ibv_wr_opcode opcode;
		uint32_t length;
		uint8_t damage;
	} cases[] = {
		{ .frame = { .kind = REMOTE_ACK, .value = 1 }, .damage = 1 },
		{ .frame = { .kind = REMOTE_KINDS } },
		{ .frame = { .kind = REMOTE_ACK, .value = 2 } },
		{ .frame = { .kind = REMOTE_ACK, .value = 1, .length = 1 } },
		{ .outstanding = IBV_WR_RDMA_READ, .frame = { .kind = REMOTE_ACK, .value = 1 } },
		{ .outstanding = IBV_WR_RDMA_READ,
		  .frame = { .kind = REMOTE_ANSWER, .length = 9 } },
		{ .outstanding = IBV_WR_RDMA_READ,
		  .frame = { .kind = REMOTE_NOT_READY, .value = 1 } },
		{ .frame = { .kind = REMOTE_ANSWER, .length = 8 } },
		{ .frame = { .kind = REMOTE_NOT_READY, .value = SOFT_MAX_TIMER_CODE + 1 } },
		{ .frame = { .kind = REMOTE_NAK, .value = IBV_WC_SUCCESS } },
		{ .frame = { .kind = REMOTE_MORE, .length = 1 } },
		{ .frame = { .kind = REMOTE_RESTART } },
		{ .frame = { .kind = REMOTE_REQUEST }, .opcode = IBV_WR_TSO },
		{ .frame = { .kind = REMOTE_REQUEST, .length = 9 },
		  .opcode = IBV_WR_SEND,
		  .length = 8 },
		{ .frame = { .kind = REMOTE_REQUEST },
		  .opcode = IBV_WR_SEND,
		  .length = UINT32_MAX },
		{ .frame = { .kind = REMOTE_REQUEST }, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD },
	};
	struct bare *bare = bare_open("soft", BARE_SOCKETS);
	struct ibv_cq *cq = bare_cq(bare, BARE_DEPTH);

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct ibv_qp *qp = bare_qp(bare, cq, NULL);
		struct remote_socket puppet;

		puppet_link(&puppet, qp);
		post_in(bare, qp, bare->mr, cases[i].outstanding, 8, i);
		say(&puppet, cases[i].frame,
		    &(struct soft_send){ .opcode = cases[i].opcode, .length = cases[i].length },
		    cases[i].damage);
		bare_settle(bare->dev);
		require_msg(bare->events[IBV_EVENT_QP_FATAL] == i + 1, "case %zu was let pass", i);
		expect(cq, i, IBV_WC_WR_FLUSH_ERR);
		ibal__remote_close(&puppet);
	}
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	bare_close(bare);
}

/* A socket has the user that it was connected as, or began to listen as. */
static int socket_as_nobody(const struct ibv_qp *listener, const struct ibv_qp *caller,
			    bool listens)
{
	const union ibv_gid gid = soft_dev_of(listener->context)->gid;
	const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	struct sockaddr_un address;
	const socklen_t size =
		ibal__remote_address(&(struct remote_end){ gid, listener->qp_num },
				     &(struct remote_end){ gid, caller->qp_num }, &address);

	if (geteuid() != 0)
		test_skip("only root can act as another user");
	require_eq(seteuid(NOBODY), 0);
	if (listens)
		require(!bind(fd, (struct sockaddr *)&address, size) && !listen(fd, 1));
	else
		require_eq(connect(fd, (struct sockaddr *)&address, size), 0);
	require_eq(seteuid(0), 0);
	return fd;
}

static void require_turned_away(int fd)
{
	char byte;

	require_eq(read(fd, &byte, 1), 0);
	close(fd);
}

TEST(another_user_who_connects_is_turned_away_and_the_peer_still_gets_in)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_UNLINKED);
	int fd;

	bare_start(bare->a, bare_path(bare->b));
	fd = socket_as_nobody(bare->a, bare->b, false);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	require_turned_away(fd);
	bare_start(bare->b, bare_path(bare->a));
	expect(bare->cq_a, 1, IBV_WC_SUCCESS);
	bare_close(bare);
}

TEST(another_user_who_listens_in_the_peers_place_is_sent_nothing)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_UNLINKED);
	const int fd = socket_as_nobody(bare->b, bare->a, true);

	bare_start(bare->a, bare_path(bare->b));
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	require_turned_away(accept4(fd, NULL, NULL, SOCK_NONBLOCK));
	close(fd);
	bare_close(bare);
}

__typeof__(listen) __real_listen, __wrap_listen;
static bool calls_back;
static int caller;

/* Lets a test call a QP between the QP's listen and its own call. */
int __wrap_listen(int fd, int backlog)
{
	const int result = __real_listen(fd, backlog);
	struct sockaddr_un address;
	socklen_t size = sizeof(address);

	if (calls_back) {
		calls_back = false;
		require_eq(getsockname(fd, (struct sockaddr *)&address, &size), 0);
		require_eq(connect(caller, (struct sockaddr *)&address, size), 0);
	}
	return result;
}

static void call_at_once(uint32_t peer_qp_num)
{
	struct bare *bare = bare_open("soft", BARE_SOCKETS | BARE_UNLINKED);
	const struct remote_end theirs = { bare->dev->gid, bare->a->qp_num };
	const struct remote_end own = { bare->dev->gid, peer_qp_num };
	const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	struct ibv_qp_attr path = bare_path(bare->a);
	struct sockaddr_un address;
	socklen_t size = ibal__remote_address(&own, &theirs, &address);
	int called, kept;
	char byte;

	require(!bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 1));
	caller = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	calls_back = true;
	path.dest_qp_num = peer_qp_num;
	bare_start(bare->a, path);
	require_eq(bare_do(bare, IBV_WR_RDMA_WRITE, 1), 0);
	called = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
	kept = peer_qp_num < theirs.qp_num ? caller : called;
	require_eq(read(kept, &byte, 1), 1);
	close(called);
	close(caller);
	close(listener);
	bare_close(bare);
}

TEST(when_both_ends_call_at_once_the_lesser_ends_connection_is_kept)
{
	call_at_once(1);
	call_at_once(SOFT_24_BITS);
}

/* The user whose ID a user namespace also gives to strangers. */
TEST(nobody_gets_a_datagram_from_a_process_that_has_exited)
{
	const uint64_t name = (uint64_t)getpid() << 32 | NOBODY;
	struct remote_socket receiver = { .fd = -1, .listener = -1 }, sender = receiver;
	char map[64] = "", byte = 'x';
	FILE *file = fopen("/proc/self/uid_map", "re");
	pid_t child;
	int status;

	require(file && fgets(map, sizeof(map), file));
	fclose(file);
	if (geteuid() != 0 || !strstr(map, "4294967295"))
		test_skip("it needs root, outside a user namespace, to change users");
	require_eq(setuid(NOBODY), 0);
	/* Or LeakSanitizer cannot attach. */
	require_eq(prctl(PR_SET_DUMPABLE, 1), 0);
	require_eq(ibal__remote_bind(&receiver, name), 0);
	fflush(NULL);
	child = fork();
	if (!child)
		exit(ibal__remote_bind(&sender, name + 1) ||
		     ibal__remote_send(&sender, name, &byte, 1));
	require_eq(waitpid(child, &status, 0), child);
	require_eq(status, 0);
	require_eq(ibal__remote_receive(&receiver, &byte, 1), 1);
	ibal__remote_close(&receiver);
}
