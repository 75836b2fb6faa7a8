/* A stream's deadlines: in a loop that comes round late, and against peers that never greet. */
#include "tests/contract/stream_puppet.h"

#include <unistd.h>

static int limit_ms(void)
{
	return test_slowdown() > 1 ? 1500 : 300;
}

/* The rig has no threads, so neither end runs meanwhile. */
static void stall_past_the_limit(void)
{
	usleep((unsigned)(limit_ms() + 50) * 1000);
}

static struct pipes impatient_pipes(struct rig *rig)
{
	struct ibal_stream_attr attr = eager_zero_copy;

	attr.close_timeout_ms = limit_ms();
	return pipes_open(rig, &attr);
}

TEST(a_cancelled_write_outlasts_a_stall_of_the_loop_that_both_ends_share)
{
	struct rig *rig = rig_open(NULL);
	const struct pipes pipes = impatient_pipes(rig);
	const struct job *write = pipe_write(pipes.a, 64 * KIB);

	step_for(20);
	require_ok(ibal_stream_cancel(pipes.a->stream, write->id));
	stall_past_the_limit();
	require_job(write, -ECANCELED, 0);
	pipes.a->queued = 0;
	pipe_pass(pipes.a, pipes.b, 100);
	rig_close(rig);
}

TEST(a_cancelled_read_outlasts_a_stall_of_the_loop_that_both_ends_share)
{
	struct rig *rig = rig_open(NULL);
	const struct pipes pipes = impatient_pipes(rig);
	const size_t length = test_slowdown() > 1 ? 64 * KIB : 1024 * KIB;
	const struct job *write = pipe_write(pipes.a, length), *read;

	step_for(20);
	read = pipe_read(pipes.b, length);
	require_ok(ibal_stream_cancel(pipes.b->stream, read->id));
	stall_past_the_limit();
	require_ne(await_job(read)->status, -ETIMEDOUT);
	pipe_drain(pipes.b, length - read->io.bytes, length);
	require_job(write, 0, length);
	rig_close(rig);
}

TEST(a_shutdown_outlasts_a_stall_of_the_loop_that_both_ends_share)
{
	struct rig *rig = rig_open(NULL);
	const struct pipes pipes = impatient_pipes(rig);

	require_ok(ibal_stream_shutdown(pipes.a->stream));
	require_job(pipe_read(pipes.b, 1), 0, 0);
	require_ok(ibal_stream_shutdown(pipes.b->stream));
	stall_past_the_limit();
	require_eq(pipe_await_end(pipes.b), 0);
	require_eq(pipe_await_end(pipes.a), 0);
	rig_close(rig);
}

TEST(a_destroyed_stream_closes_in_order_after_a_stall_of_the_loop_that_both_ends_share)
{
	struct rig *rig = rig_open(NULL);
	const struct pipes pipes = impatient_pipes(rig);

	require_job(pipe_write(pipes.a, 100), 0, 100);
	require_ok(ibal_destroy(pipes.a->stream.obj));
	while (!pipes.a->watch.closing)
		rig_step();
	stall_past_the_limit();
	pipe_drain(pipes.b, 100, 100);
	require_eq(pipe_await_end(pipes.b), 0);
	rig_close(rig);
}

static struct puppet dial_as_puppet(struct rig *rig, const struct host *host)
{
	struct puppet puppet = puppet_new(rig);

	require_ok(ibal_qp_connect(puppet.end->qp, &host->address.any,
				   &(struct ibal_conn_attr){ puppet.hello, HELLO, NULL, 0 }));
	return puppet;
}

TEST(a_greeting_that_a_stall_has_kept_back_still_opens_the_stream)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct puppet puppet = dial_as_puppet(rig, host);
	struct ibal_stream_attr attr = small_window;
	struct pipe *pipe;

	attr.conn.timeout_ms = limit_ms();
	pipe = pipe_accept(rig, await_request(host, 0), &attr);
	await_event(&puppet.end->watch, IBAL_EVENT_CONNECTED);
	step_for(20);
	stall_past_the_limit();
	rig_settle();
	puppet_say(&puppet, (struct message){ .type = UPDATE });
	while (!pipe->watch.event_count)
		rig_step();
	require_eq(pipe->watch.counts[IBAL_EVENT_CONNECTED], 1);
	rig_close(rig);
}

TEST(peers_that_never_greet_take_no_room_in_the_backlog_and_time_out)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, &(struct ibal_listener_attr){ .backlog = 1 });
	struct ibal_stream_attr attr = small_window;
	struct pipe *silent[4];
	struct pipes honest;

	attr.conn.timeout_ms = limit_ms();
	for (unsigned i = 0; i < ARRAY_SIZE(silent); i++) {
		dial_as_puppet(rig, host);
		silent[i] = pipe_accept(rig, await_request(host, i), &attr);
	}
	honest.a = pipe_dial(rig, host, &small_window);
	honest.b = pipe_accept(rig, await_request(host, ARRAY_SIZE(silent)), &small_window);
	pipe_pass(honest.a, honest.b, 100);
	for (unsigned i = 0; i < ARRAY_SIZE(silent); i++)
		require_eq(pipe_await_end(silent[i]), -ETIMEDOUT);
	rig_close(rig);
}
