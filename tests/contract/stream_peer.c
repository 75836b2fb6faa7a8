/* Streams against peers that lie, fall silent or are no streams. */
#include <string.h>

#include "tests/contract/stream_puppet.h"

#define DEADLINE_MS 50

TEST(a_peer_written_from_the_documented_format_can_talk_to_a_stream)
{
	struct rig *rig = rig_open(NULL);
	struct said theirs;
	struct puppet puppet = puppet_open(rig, 0, &theirs);
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE };
	uint8_t *ring = puppet.memory->bytes + RING_AT;
	struct message data;

	require_eq(theirs.bytes[5], TAKES_OFFERS | (rig_is_kernel_iwarp(rig) ? WANTS_PROBES : 0));
	theirs.bytes[5] = TAKES_OFFERS;
	require(!memcmp(theirs.bytes, puppet.hello, 8));
	pipe_write(puppet.pipe, 100);
	data = puppet_hear(&puppet, DATA);
	require(data.position == 0 && data.length == 100 && ring[99] == pattern_at(99));

	memcpy(&write.wr.rdma.rkey, theirs.bytes + 8, 4);
	memcpy(&write.wr.rdma.remote_addr, theirs.bytes + 12, 8);
	write.wr.rdma.rkey = be32toh(write.wr.rdma.rkey);
	write.wr.rdma.remote_addr = be64toh(write.wr.rdma.remote_addr);
	puppet_post(&puppet, write, RING_AT, 60);
	puppet_say(&puppet, (struct message){ DATA, 1, 100, .position = 0, .length = 60 });
	puppet_say(&puppet, (struct message){ END, 1, 100, .position = 60 });
	require_job(pipe_read(puppet.pipe, 100), 0, 60);
	require_ok(ibal_stream_shutdown(puppet.pipe->stream));
	require_eq(puppet_hear(&puppet, END).position, 100);
	require_eq(puppet_hear(&puppet, BYE).consumed, 60);
	puppet_say(&puppet, (struct message){ BYE, 1, .consumed = 100 });
	require_eq(pipe_await_end(puppet.pipe), 0);
	rig_close(rig);
}

static const struct lie {
	const char *complaint;
	struct message messages[2];
	size_t size;
} lies[] = {
	{ "credit for 1 messages", { { UPDATE, .acked = 1 } }, MESSAGE },
	{ "credit for 4294967295 messages", { { UPDATE, .acked = UINT32_MAX } }, MESSAGE },
	{ "credit for 1 bytes", { { UPDATE, .consumed = 1 } }, MESSAGE },
	{ "at offset 7, not 0", { { DATA, .position = 7, .length = 1 } }, MESSAGE },
	{ "data of length 0", { { DATA, .length = 0 } }, MESSAGE },
	{ "length 4097, with credit for 4096", { { DATA, .length = 4097 } }, MESSAGE },
	{ "length 97, with credit for 96",
	  { { DATA, .length = 4000 }, { DATA, .position = 4000, .length = 97 } },
	  MESSAGE },
	{ "offer of length 4294967295", { { OFFER, .length = UINT32_MAX } }, MESSAGE },
	{ "offer of length 9", { { OFFER, .position = UINT64_MAX - 5, .length = 9 } }, MESSAGE },
	{ "before its offer", { { OFFER, .length = 9 }, { DATA, .length = 1 } }, MESSAGE },
	{ "offer that was not made", { { ANSWER, .length = 0 } }, MESSAGE },
	{ "ended its data at offset 5", { { END, .position = 5 } }, MESSAGE },
	{ "after the end", { { .type = END }, { DATA, .length = 1 } }, MESSAGE },
	{ "before both directions", { { .type = BYE } }, MESSAGE },
	{ "unknown type 99", { { .type = 99 } }, MESSAGE },
	{ "message of 31 bytes", { { .type = UPDATE } }, MESSAGE - 1 },
};

static void require_complaint(struct pipe *pipe, int error, const char *complaint)
{
	int status = pipe_await_end(pipe);

	require_contains(pipe->why, complaint);
	require_eq(status, -error);
}

TEST_WITH_TIMEOUT(a_peer_that_lies_about_credits_lengths_or_offsets_ends_that_stream_alone, 60)
{
	struct rig *rig = rig_open(NULL);
	struct pipes honest = pipes_open(rig, &small_window);

	for (const struct lie *lie = lies; lie < lies + ARRAY_SIZE(lies); lie++) {
		struct puppet puppet = puppet_open(rig, 0, NULL);

		for (size_t i = 0; i < ARRAY_SIZE(lie->messages) && lie->messages[i].type; i++)
			puppet_say_sized(&puppet, lie->messages[i], lie->size);
		require_complaint(puppet.pipe, EPROTO, lie->complaint);
		if (lie->messages[0].length != 4000 && lie->messages[0].type != END)
			require_job(pipe_read(puppet.pipe, 10), -EPROTO, 0);
		pipe_pass(honest.a, honest.b, 100);
		rig_destroy(&puppet.pipe->watch);
	}
	pipes_close(honest);
	rig_close(rig);
}

TEST(a_message_that_is_too_long_or_an_offer_of_no_memory_ends_the_stream)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);
	const struct job *read = pipe_read(puppet.pipe, 10 * KIB);

	puppet_say_sized(&puppet, (struct message){ .type = UPDATE }, 2 * MESSAGE);
	require_lt(await_job(read)->status, 0);

	puppet = puppet_open(rig, 0, NULL);
	read = pipe_read(puppet.pipe, 10 * KIB);
	puppet_say(&puppet,
		   (struct message){ OFFER, .position = (uintptr_t)puppet.memory->bytes + RING_AT,
				     .length = 9 * KIB, .key = puppet.memory->rkey });
	require_lt(await_job(read)->status, 0);
	require_eq(read->io.bytes, 0);
	rig_close(rig);
}

TEST(a_peer_cannot_take_back_credit_or_claim_more_than_was_offered)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);
	const struct job *write = pipe_write(puppet.pipe, 10 * KIB);

	require_eq(puppet_hear(&puppet, OFFER).length, 10 * KIB);
	puppet_say(&puppet, (struct message){ ANSWER, .length = 10 * KIB + 1 });
	require_complaint(puppet.pipe, EPROTO, "claims 10241 bytes");
	require_job(write, -EPROTO, 0);

	puppet = puppet_open(rig, 0, NULL);
	pipe_write(puppet.pipe, 100);
	puppet_hear(&puppet, DATA);
	puppet_say(&puppet, (struct message){ UPDATE, .consumed = 100 });
	puppet_say(&puppet, (struct message){ UPDATE, .consumed = 99 });
	require_complaint(puppet.pipe, EPROTO, "99 bytes, but the valid range is 100 to");
	rig_close(rig);
}

TEST(a_peer_cannot_skip_offered_bytes_or_make_too_many_offers)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);

	for (int i = 0; i < 3; i++)
		pipe_write(puppet.pipe, 10 * KIB);
	puppet_say(&puppet,
		   (struct message){ ANSWER, .length = puppet_hear(&puppet, OFFER).length });
	puppet_hear(&puppet, SEQUEL);
	puppet_say(&puppet, (struct message){ ANSWER, .length = 1 });
	puppet_say(&puppet, (struct message){ ANSWER, .length = 2 });
	require_complaint(puppet.pipe, EPROTO, "claims 2 bytes of an offer that had 0");
	require_eq(puppet.pipe->written, 10 * KIB + 1);

	puppet = puppet_open(rig, 0, NULL);
	for (int i = 0; i < 5; i++)
		puppet_say(&puppet, (struct message){ i ? SEQUEL : OFFER, .length = 1 });
	require_complaint(puppet.pipe, EPROTO, "before its offers were answered");
	rig_close(rig);
}

TEST(a_written_buffer_is_out_of_the_peers_reach_when_it_comes_back)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);
	const struct job *write = pipe_write(puppet.pipe, 10 * KIB);
	struct message offer = puppet_hear(&puppet, OFFER);
	struct ibv_send_wr read = { .opcode = IBV_WR_RDMA_READ,
				    .wr.rdma = { offer.position, offer.key } };

	puppet_post(&puppet, read, RING_AT, 10);
	require_eq(await_send(puppet.end, 0)->wc.status, IBV_WC_SUCCESS);
	require_ok(ibal_stream_cancel(puppet.pipe->stream, write->id));
	puppet_hear(&puppet, WITHDRAW);
	require(!write->back);
	puppet_say(&puppet, (struct message){ ANSWER, .length = 10 });
	require_job(write, -ECANCELED, 10);
	puppet_post(&puppet, read, RING_AT, 10);
	require_ne(await_send(puppet.end, 2)->wc.status, IBV_WC_SUCCESS);
	rig_close(rig);
}

static const struct job *offer_to_a_read(struct puppet *puppet, const struct buffer *source,
					 size_t offset, size_t length)
{
	const struct job *read = pipe_read(puppet->pipe, length);

	puppet_say(puppet, (struct message){ OFFER, .position = (uintptr_t)source->bytes + offset,
					     .length = (uint32_t)length, .key = source->rkey });
	return read;
}

TEST(bytes_fetched_from_a_peer_that_wants_probes_count_only_if_it_is_there_afterwards)
{
	struct rig *rig = rig_open(NULL);
	struct buffer *source = rig_buffer(rig, 20 * KIB);
	struct puppet puppet = puppet_new(rig);

	need_that(rig, is_soft(rig), "the soft device, to fail one request");
	for (size_t i = 0; i < source->length; i++)
		source->bytes[i] = pattern_at(i);
	puppet.hello[5] |= WANTS_PROBES;
	puppet_answer(&puppet, &eager_zero_copy, HELLO, NULL);
	puppet_hear(&puppet, UPDATE);
	/* Once it has been heard, the stream repeats no greeting. */
	require_job(offer_to_a_read(&puppet, source, 0, 10 * KIB), 0, 10 * KIB);
	require_eq(puppet_hear(&puppet, ANSWER).length, 10 * KIB);
	rig_settle();

	require_ok(ibal_soft_fail_send(pipe_qp(puppet.pipe), 2, IBV_WC_RETRY_EXC_ERR));
	require_job(offer_to_a_read(&puppet, source, 10 * KIB, 10 * KIB), -EIO, 0);
	rig_close(rig);
}

TEST(on_siw_an_unanswered_offer_comes_back_only_after_the_qp_has_gone)
{
	struct rig *rig = rig_open(NULL);
	const struct job *write;
	struct puppet puppet;
	ibal_qp_t qp;

	need_that(rig, rig_is_kernel_iwarp(rig), "an iWARP verbs device");
	puppet = puppet_open(rig, 0, NULL);
	qp = pipe_qp(puppet.pipe);
	require_ok(ibal_tryget(qp.obj, NULL));
	write = pipe_write(puppet.pipe, 10 * KIB);
	puppet_hear(&puppet, OFFER);
	require_ok(ibal_stream_abort(puppet.pipe->stream));
	rig_settle();
	require(!write->back);
	require_ok(ibal_put(qp.obj));
	require_job(write, -ECONNABORTED, 0);
	rig_close(rig);
}

/* Or the writer would go on by copying, and count bytes that nobody will read. */
TEST(a_destroyed_reader_says_so_before_it_declines_an_offer)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, -1, NULL);

	puppet_say(&puppet, (struct message){ OFFER, .length = 10 * KIB });
	await_send(puppet.end, 0);
	rig_settle();
	require_ok(ibal_destroy(puppet.pipe->stream.obj));
	puppet_hear(&puppet, QUIT);
	require_eq(puppet_hear(&puppet, ANSWER).length, 0);
	rig_close(rig);
}

TEST(a_peer_that_never_answers_a_cancel_is_cut_off)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, DEADLINE_MS, NULL);
	const struct job *write = pipe_write(puppet.pipe, 10 * KIB);

	puppet_hear(&puppet, OFFER);
	step_for(2 * DEADLINE_MS);
	require_ok(ibal_stream_cancel(puppet.pipe->stream, write->id));
	require_job(write, -ETIMEDOUT, 0);
	require_complaint(puppet.pipe, ETIMEDOUT, "did not answer a cancel within 50 ms");
	rig_close(rig);
}

TEST(an_orderly_close_towards_a_peer_that_never_answers_ends_at_the_deadline)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, DEADLINE_MS, NULL);
	uint64_t began;

	require_ok(ibal_stream_shutdown(puppet.pipe->stream));
	step_for(2 * DEADLINE_MS);
	began = ibal_now();
	puppet_say(&puppet, (struct message){ .type = END });
	require_complaint(puppet.pipe, ETIMEDOUT, "did not answer a close within 50 ms");
	require_ge(ibal_now() - began, DEADLINE_MS * NS_PER_MS);

	puppet = puppet_open(rig, DEADLINE_MS, NULL);
	pipe_write(puppet.pipe, 10 * KIB);
	began = ibal_now();
	rig_destroy(&puppet.pipe->watch);
	require_ge(ibal_now() - began, DEADLINE_MS * NS_PER_MS);
	rig_close(rig);
}

TEST(a_destroy_that_waits_for_the_peer_says_so)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, -1, NULL);

	require_ok(ibal_destroy(puppet.pipe->stream.obj));
	puppet_hear(&puppet, END);
	require_fails(ibal_destroy_wait(puppet.pipe->stream.obj, 10), ETIMEDOUT);
	require_contains(ibal_last_error(), "its connection to close");
	rig_close(rig);
}

static const struct stranger {
	size_t at, size;
	uint8_t byte;
	int error;
	const char *complaint;
} strangers[] = {
	{ 0, 0, 0, EPROTO, "not a libibal stream" },
	{ 0, HELLO, 'G', EPROTO, "not a libibal stream" },
	{ 4, HELLO, 2, EPROTONOSUPPORT,
	  "version 2 of the stream protocol, and this end version 1" },
	{ 6, HELLO, 40, EPROTO, "window of 2^40" },
	{ 7, HELLO, 200, EPROTO, "wrong length" },
};

TEST_WITH_TIMEOUT(another_version_or_something_that_is_no_stream_gets_a_clear_error, 60)
{
	struct rig *rig = rig_open(NULL);

	for (const struct stranger *it = strangers; it < strangers + ARRAY_SIZE(strangers); it++) {
		struct puppet puppet = puppet_new(rig);
		struct host *host = host_open(rig, NULL);
		struct ibal_conn_attr conn = { puppet.hello, it->size, NULL, 0 };
		struct end *caller;
		ibal_stream_t stream;
		struct said refusal;

		puppet.hello[it->at] = it->byte;
		puppet_answer(&puppet, &small_window, it->size, NULL);
		require_complaint(puppet.pipe, it->error, it->complaint);
		require_eq(puppet.pipe->watch.event_count, 1);

		caller = dial(rig, host, &conn);
		keep_private_data(caller, &refusal);
		await_request(host, 0);
		require_eq(ibal_stream_accept(rig->pd, host->requests[0], NULL, &stream),
			   -it->error);
		require_contains(ibal_last_error(), it->complaint);
		require_eq(await_end(caller), -ECONNREFUSED);
		require(refusal.length >= HELLO && !memcmp(refusal.bytes, "IBST\1", 5));
	}
	rig_close(rig);
}

TEST(a_refusal_from_another_version_names_it)
{
	struct rig *rig = rig_open(NULL);
	struct host *host = host_open(rig, NULL);
	struct pipe *pipe = pipe_dial(rig, host, NULL);

	require_ok(ibal_connreq_reject(await_request(host, 0),
				       &(struct ibal_conn_attr){ "IBST\7", 5, NULL, 0 }));
	require_complaint(pipe, EPROTONOSUPPORT, "version 7");
	rig_close(rig);
}

TEST(a_greeting_is_repeated_to_a_silent_peer_and_awaited_for_a_limited_time)
{
	const struct ibal_stream_attr attr = { .conn.timeout_ms = 300 * (int)test_slowdown() };
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);
	struct host *host = host_open(rig, NULL);

	dial(rig, host, &(struct ibal_conn_attr){ puppet.hello, HELLO, NULL, 0 });
	require_eq(pipe_await_end(pipe_accept(rig, await_request(host, 0), &attr)), -ETIMEDOUT);
	puppet_hear(&puppet, UPDATE);
	rig_close(rig);
}
