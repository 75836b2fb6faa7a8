/* Deadlines of connections, in a host whose loop comes round late. */
#include "tests/contract/cm_rig.h"

#include <unistd.h>

/* Far more than one pass of the dispatcher reads. */
#define CROWD 200

/* A crowd must fit in a CQ that cannot grow. */
static const struct ibal_qp_attr tiny = { .cap = { .max_send_wr = 1, .max_recv_wr = 1 } };

/* The rigs have no threads, so nothing runs meanwhile. */
static void stall_until(uint64_t time)
{
	while (ibal_now() < time)
		usleep(1000);
}

static void stall(int ms)
{
	stall_until(ibal_now() + (uint64_t)ms * NS_PER_MS);
}

/* Enough for a handshake in a loop that runs. */
static int limit_ms(void)
{
	return test_slowdown() > 1 ? 2000 : 400;
}

static void accept_with_limit(struct host *host, ibal_connreq_t request)
{
	require_ok(ibal_qp_accept(rig_qp(host->watch.rig, &tiny)->qp, request, host->watch.user));
}

static struct host *accepting_host(struct rig *rig, struct ibal_conn_attr *attr)
{
	struct host *host = host_open(rig, &(struct ibal_listener_attr){ .backlog = CROWD });

	host->watch.user = attr;
	host->on_request = accept_with_limit;
	return host;
}

static bool has_outcome(const struct end *end)
{
	return end->watch.counts[IBAL_EVENT_CONNECTED] ||
	       end->watch.counts[IBAL_EVENT_DISCONNECTED];
}

static void require_connects(struct end *end)
{
	while (!has_outcome(end))
		rig_step();
	require_msg(!end->watch.counts[IBAL_EVENT_DISCONNECTED], "a healthy connect ended with %d",
		    await_end(end));
}

/* The callers' loop is punctual but for its last step, so only the unread answers save them. */
TEST(connects_whose_answers_wait_unread_at_their_deadline_succeed)
{
	struct rig *callers = rig_open(NULL), *server = rig_open(NULL);
	const struct ibal_conn_attr attr = { .timeout_ms = 1000 };
	struct end *ends[CROWD];
	struct host *host;
	uint64_t first, last;
	bool in_time;

	if (!is_soft(callers) || test_slowdown() > 1) {
		rig_close(server);
		need_that(callers, false, "a device and a build that answer 200 peers in 200 ms");
	}
	host = accepting_host(server, NULL);
	for (size_t i = 0; i < CROWD; i++)
		ends[i] = rig_qp(callers, &tiny);
	first = ibal_now();
	for (size_t i = 0; i < CROWD; i++)
		require_ok(ibal_qp_connect(ends[i]->qp, &host->address.any, &attr));
	last = ibal_now();
	while (ibal_now() < first + 850 * NS_PER_MS)
		require_ge(ibal_progress(callers->al, 1), 0);
	in_time = ibal_now() < first + NS_PER_S;
	while (in_time && host->count < CROWD)
		require_ge(ibal_progress(server->al, 1), 0);
	stall_until(last + NS_PER_S);
	for (size_t i = 0; in_time && i < CROWD; i++)
		require_connects(ends[i]);
	rig_close(server);
	need_that(callers, in_time, "a machine that does not pause for 150 ms");
	rig_close(callers);
}

TEST(connects_to_a_listener_in_the_same_loop_outlast_its_stall)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_conn_attr attr = { .timeout_ms = test_slowdown() > 1 ? 2000 : 1000 };
	struct host *host = accepting_host(rig, &attr);
	const size_t count = test_slowdown() > 1 ? 2 : CROWD / 2;
	struct end *ends[CROWD];

	for (size_t i = 0; i < count; i++) {
		ends[i] = rig_qp(rig, &tiny);
		require_ok(ibal_qp_connect(ends[i]->qp, &host->address.any, &attr));
	}
	stall(attr.timeout_ms + 50);
	for (size_t i = 0; i < count; i++)
		require_connects(ends[i]);
	rig_close(rig);
}

TEST(an_accept_outlasts_a_stall_of_the_loop_that_its_peer_shares)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct end *caller = dial(rig, host, NULL), *callee = rig_qp(rig, NULL);

	require_ok(ibal_qp_accept(callee->qp, await_request(host, 0),
				  &(struct ibal_conn_attr){ .timeout_ms = limit_ms() }));
	stall(limit_ms() + 50);
	require_connects(callee);
	require_connects(caller);
	rig_close(rig);
}

TEST(a_loop_that_is_late_on_every_pass_connects_and_still_times_out)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_conn_attr attr = { .timeout_ms = 20 };
	struct end *answered, *ignored;
	unsigned passes = 0;

	need_that(rig, is_soft(rig), "the soft device, whose handshake needs only passes");
	answered = dial(rig, accepting_host(rig, &attr), &attr);
	ignored = dial(rig, host_open(rig, NULL), &attr);
	while (!has_outcome(answered) || !has_outcome(ignored)) {
		stall(2 * attr.timeout_ms);
		require_ge(ibal_progress(rig->al, 0), 0);
		require_lt(++passes, 32);
	}
	require_connects(answered);
	require_eq(await_end(ignored), -ETIMEDOUT);
	rig_close(rig);
}

TEST(a_request_can_be_answered_straight_after_a_stall_past_its_deadline)
{
	struct rig *rig = rig_open(NULL);
	struct host *host =
		host_open(rig, &(struct ibal_listener_attr){ .timeout_ms = limit_ms() });
	struct end *caller = dial(rig, host, NULL);
	const ibal_connreq_t request = await_request(host, 0);

	stall(limit_ms() + 50);
	rig_settle();
	pick_up(rig, request, caller);
	rig_close(rig);
}

TEST(an_orderly_close_outlasts_a_stall_of_the_loop_that_its_reader_shares)
{
	struct rig *rig = rig_open(NULL), *reader;
	struct buffer *near, *far;
	struct end *caller, *callee;
	struct ibv_sge sge;
	struct host *host;

	need_that(rig, is_soft(rig), "the soft device: elsewhere the kernel closes");
	reader = rig_open(NULL);
	host = host_open(reader, NULL);
	caller = dial(rig, host, NULL);
	callee = pick_up(reader, await_request(host, 0), caller);
	near = rig_buffer(rig, 1 << 20);
	far = rig_buffer(reader, 1 << 20);
	sge = buffer_sge(near, 0, near->length);
	/* More than the sockets take, so the close finds a frame half written. */
	for (uint64_t id = 0; id < 64; id++)
		require_ok(end_post_send(
			caller,
			&(struct ibv_send_wr){ .wr_id = id,
					       .sg_list = &sge,
					       .num_sge = 1,
					       .opcode = IBV_WR_RDMA_WRITE,
					       .wr.rdma = { (uintptr_t)far->bytes, far->rkey } }));
	while (ibal_progress(rig->al, 20) > 0)
		;
	require_ok(ibal_destroy(caller->qp.obj));
	for (int i = 0; i < 8; i++)
		require_ge(ibal_progress(rig->al, 1), 0);
	stall(2050);
	require_ge(ibal_progress(rig->al, 0), 0);
	require(!caller->watch.destroyed);
	require_eq(await_end(callee), 0);
	rig_close(rig);
	rig_close(reader);
}
