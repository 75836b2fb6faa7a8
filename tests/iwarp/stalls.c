/* Peers that fall silent, stop reading or ask too much meet a deadline or a limit. */
#include <malloc.h>

#include "tests/iwarp/peer.h"

#define IMPATIENT "soft:stall=40"
#define MEBIBYTE ((size_t)1 << 20)
/* Requests of a mebibyte: far more than the kernel will hold for a peer that does not read. */
#define PLENTY 100

/* A sanitizer's allocator reports nothing here, so only the plain run checks the bounds. */
static size_t allocated(void)
{
	const struct mallinfo2 info = mallinfo2();

	return info.uordblks + info.hblkhd;
}

static void require_times_out(struct peer *peer, const char *why)
{
	struct rig *rig = peer->end->watch.rig;

	require_eq(await_end(peer->end), -ETIMEDOUT);
	require_logged(rig, why);
	peer_close(peer);
	rig_close(rig);
}

static void post_plenty(struct end *end, const struct buffer *source)
{
	for (int i = 0; i < PLENTY; i++)
		post(end, IBV_WR_RDMA_WRITE, buffer_sge(source, 0, MEBIBYTE), source);
}

TEST(a_frame_that_stops_halfway_meets_the_deadline)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));

	require(peer_write(peer, peer->frame, peer_build(peer, a_write(rig->mem, 0, 64)) - 1));
	require_eq(peer_expect_end(peer), ECONNRESET);
	require_untouched(rig->mem);
	require_times_out(peer, "the rest of a frame never came");
}

TEST(dripping_bytes_do_not_put_off_the_deadline_of_a_frame)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	size_t size = peer_build(peer, a_write(rig->mem, 0, 1000));

	for (size_t i = 0; i < size && peer_write(peer, peer->frame + i, 1); i++)
		step_for(2);
	require_untouched(rig->mem);
	require_times_out(peer, "the rest of a frame never came");
}

TEST(a_send_that_stops_between_frames_meets_the_deadline_and_gives_back_its_receive)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_segment opening = a_send(8);

	opening.ddp.last = false;
	post_recv(peer->end, buffer_sge(rig->mem, 0, 64));
	peer_send(peer, opening);
	require_eq(await_recv(peer->end, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_times_out(peer, "a frame is due");
}

TEST(a_write_that_stops_between_frames_meets_the_deadline)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_segment opening = a_write(rig->mem, 0, 8);

	opening.ddp.last = false;
	peer_send(peer, opening);
	require_times_out(peer, "a frame is due");
}

TEST(a_read_that_is_never_answered_meets_the_deadline)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct peer *peer = peer_as_responder(rig_qp(rig, NULL));

	post(peer->end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	require_eq(await_send(peer->end, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_times_out(peer, "a frame is due");
}

TEST(sends_that_wait_for_the_first_frame_of_revision_1_meet_the_deadline)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct host *host = host_open(rig, NULL);
	struct peer *peer = peer_dial(host);

	peer_request(peer, host, rig_qp(rig, NULL), plain_hello(MPA_REQUEST));
	await_event(&peer->end->watch, IBAL_EVENT_CONNECTED);
	require_ok(end_send(peer->end, 8));
	require_times_out(peer, "a frame is due");
}

TEST(a_peer_that_owes_nothing_may_stay_silent_and_so_may_any_without_a_deadline)
{
	struct rig *strict = soft_rig(IMPATIENT), *lenient = soft_rig("soft:stall=0");
	struct peer *idle = peer_as_initiator(rig_qp(strict, NULL));
	struct peer *slow = peer_as_initiator(rig_qp(lenient, NULL));
	size_t size = peer_build(slow, a_write(lenient->mem, 0, 8));

	peer_sync(idle);
	require(peer_write(slow, slow->frame, 1));
	step_for(150);
	require(peer_write(slow, slow->frame + 1, size - 1));
	peer_sync(idle);
	peer_sync(slow);
	peer_close(idle);
	peer_close(slow);
	rig_close(strict);
	rig_close(lenient);
}

TEST(a_peer_that_never_reads_costs_one_buffer_holds_up_nobody_and_meets_the_deadline)
{
	struct rig *rig = soft_rig("soft:stall=200");
	struct buffer *source = rig_buffer(rig, MEBIBYTE);
	struct pair bystanders = rig_pair(rig, NULL);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	size_t before = allocated();

	post_plenty(peer->end, source);
	rig_exchange(bystanders.a, bystanders.b);
	require_lt(allocated(), before + MEBIBYTE);
	require_eq(await_send(peer->end, PLENTY - 1)->wc.status, IBV_WC_WR_FLUSH_ERR);
	require_times_out(peer, "the peer has stopped reading");
}

TEST(sending_resumes_when_a_peer_reads_again)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, MEBIBYTE);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	size_t stuck;

	post_plenty(peer->end, source);
	rig_settle();
	stuck = peer->end->sends.returned;
	require_lt(stuck, PLENTY);
	while (peer->end->sends.returned <= stuck + 1)
		peer_expect(peer, RDMAP_WRITE);
	require_eq(await_send(peer->end, stuck + 1)->wc.status, IBV_WC_SUCCESS);
	peer_close(peer);
	rig_close(rig);
}

TEST(writes_that_have_completed_reach_a_peer_that_reads_only_after_the_qp_is_gone)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, MEBIBYTE);
	struct end *end = rig_qp(rig, NULL);
	struct peer *peer = peer_as_initiator(end);
	struct rdmap_segment segment;
	size_t completed, arrived = 0;

	post_plenty(end, source);
	rig_settle();
	completed = end->sends.returned;
	rig_destroy(&end->watch);
	while (peer_read(peer, &segment))
		arrived += segment.ddp.last;
	require_ge(arrived, completed);
	require_eq(peer->error, 0);
	peer_close(peer);
	rig_close(rig);
}

static void require_answers_then_terminate(struct peer *peer, enum iwarp_fault fault)
{
	struct rdmap_segment segment;

	do
		require(peer_read(peer, &segment));
	while (segment.opcode == RDMAP_READ_RESPONSE);
	require_eq(segment.opcode, RDMAP_TERMINATE);
	require_eq(segment.terminate.fault, fault);
	require_eq(await_end(peer->end), -ECONNRESET);
	peer_close(peer);
}

TEST(a_flood_of_reads_is_terminated_at_the_depth_that_was_offered)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, MEBIBYTE);
	struct pair bystanders = rig_pair(rig, NULL);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	size_t before = allocated();

	for (int i = 0; i < 1000; i++)
		peer_send(peer, a_read(source, 0, MEBIBYTE));
	require_answers_then_terminate(peer, DDP_FAULT_NO_BUFFER);
	require_lt(allocated(), before + MEBIBYTE);
	rig_exchange(bystanders.a, bystanders.b);
	rig_close(rig);
}

TEST(a_peer_that_asks_for_its_full_depth_and_never_reads_meets_the_deadline)
{
	struct rig *rig = soft_rig(IMPATIENT);
	struct buffer *source = rig_buffer(rig, 8 * MEBIBYTE);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));

	for (int i = 0; i < PEER_DEPTH; i++)
		peer_send(peer, a_read(source, 0, source->length));
	require_times_out(peer, "the peer has stopped reading");
}

TEST(a_qp_that_offers_no_depth_serves_no_read)
{
	const struct ibal_qp_attr attr = { .path.set = IBAL_PATH_RESPONDER_RESOURCES };
	struct rig *rig = soft_rig("soft");
	struct peer *peer = peer_as_initiator(rig_qp(rig, &attr));

	peer_send(peer, a_read(rig->mem, 0, 1));
	peer_expect_terminate(peer, DDP_FAULT_NO_BUFFER, -ECONNRESET);
	rig_close(rig);
}

TEST(a_region_that_a_stalled_peer_is_reading_can_be_destroyed_and_is_read_no_further)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, 8 * MEBIBYTE);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_segment segment;

	for (int i = 0; i < PEER_DEPTH; i++)
		peer_send(peer, a_read(source, 0, source->length));
	peer_expect(peer, RDMAP_READ_RESPONSE);
	rig_destroy(&source->watch);
	memset(source->bytes, 1, source->length);
	while (peer_read(peer, &segment) && segment.opcode == RDMAP_READ_RESPONSE)
		require(is_all(segment.payload, segment.payload_len, 0));
	require_eq(segment.opcode, RDMAP_TERMINATE);
	require_eq(segment.terminate.fault, RDMAP_FAULT_STAG);
	peer_close(peer);
	rig_close(rig);
}

TEST(idle_connections_hold_no_buffers)
{
	struct rig *rig = soft_rig("soft");
	struct pair pairs[32];
	size_t before;

	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		pairs[i] = (struct pair){ rig_qp(rig, NULL), rig_qp(rig, NULL) };
	before = allocated();
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
		rig_join(pairs[i].a, pairs[i].b);
		rig_exchange(pairs[i].a, pairs[i].b);
	}
	require_lt(allocated(), before + 2 * MEBIBYTE);
	rig_close(rig);
}
