/* What a QP's own requests look like on the wire, and what a peer's Terminate does to them. */
#include "al/provider/soft/iwarp/conn.h"
#include "tests/iwarp/peer.h"

static void answer(struct peer *peer, struct rdmap_read read)
{
	peer_send(peer, a_tagged(RDMAP_READ_RESPONSE, read.sink_stag, read.sink_offset, read.size));
}

static void terminate(struct peer *peer, enum iwarp_fault fault, const uint8_t *culprit)
{
	require(peer_write(peer, peer->frame,
			   ibal__rdmap_build_terminate(peer->frame, fault, culprit)));
}

TEST(a_long_message_leaves_in_contiguous_segments_that_mpa_allows)
{
	struct rig *rig = soft_rig("soft");
	struct buffer *source = rig_buffer(rig, 1000001);
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));

	for (size_t i = 0; i < source->length; i++)
		source->bytes[i] = (uint8_t)(i % 251);
	post(peer->end, IBV_WR_SEND, buffer_sge(source, 0, source->length), NULL);
	post(peer->end, IBV_WR_RDMA_WRITE, buffer_sge(source, 0, source->length), source);
	for (int write = 0; write <= 1; write++) {
		for (size_t at = 0; at < source->length;) {
			struct rdmap_segment got =
				peer_expect(peer, write ? RDMAP_WRITE : RDMAP_SEND);

			require_le(fpdu_segment_len(peer->input), MPA_SEGMENT_MAX);
			require_eq(got.ddp.offset, (write ? (uintptr_t)source->bytes : 0) + at);
			require(!memcmp(got.payload, source->bytes + at, got.payload_len));
			at += got.payload_len;
			require_eq(got.ddp.last, at == source->length);
		}
	}
	require_eq(await_send(peer->end, 1)->wc.status, IBV_WC_SUCCESS);
	peer_close(peer);
	rig_close(rig);
}

TEST(immediate_data_follows_its_write_and_precedes_its_send)
{
	struct rig *rig = soft_rig("soft");
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));

	post(peer->end, IBV_WR_RDMA_WRITE_WITH_IMM, buffer_sge(rig->mem, 0, 8), rig->mem);
	post(peer->end, IBV_WR_SEND_WITH_IMM, buffer_sge(rig->mem, 0, 8), NULL);
	peer_expect(peer, RDMAP_WRITE);
	require_eq(peer_expect(peer, RDMAP_IMMEDIATE).immediate, 0x0102030400000000);
	require_eq(peer_expect(peer, RDMAP_IMMEDIATE).immediate,
		   0x0102030400000000 | IWARP_IMMEDIATE_FOR_SEND);
	peer_expect(peer, RDMAP_SEND);
	peer_close(peer);
	rig_close(rig);
}

TEST(no_more_reads_are_in_flight_than_the_peer_has_offered_to_serve)
{
	struct rig *rig = soft_rig("soft");
	struct peer *peer = peer_as_initiator(rig_qp(rig, NULL));
	struct rdmap_read reads[PEER_DEPTH];

	for (int i = 0; i <= PEER_DEPTH; i++)
		post(peer->end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	for (int i = 0; i < PEER_DEPTH; i++) {
		reads[i] = peer_expect(peer, RDMAP_READ_REQUEST).read;
		require_ne(reads[i].sink_stag, rig->mem->lkey);
	}
	peer_sync(peer);
	answer(peer, reads[0]);
	peer_expect(peer, RDMAP_READ_REQUEST);
	require_eq(await_send(peer->end, 0)->wc.status, IBV_WC_SUCCESS);
	peer_close(peer);
	rig_close(rig);
}

TEST(a_send_completes_after_the_read_before_it_and_with_a_fence_leaves_after_it)
{
	const struct ibv_send_wr fenced = { .wr_id = 2,
					    .opcode = IBV_WR_SEND,
					    .send_flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE };
	struct rig *rig = soft_rig("soft");
	struct end *end = rig_qp(rig, NULL);
	struct peer *peer = peer_as_initiator(end);
	struct rdmap_read read;

	post(end, IBV_WR_RDMA_READ, buffer_sge(rig->mem, 0, 8), rig->mem);
	require_ok(end_send(end, 8));
	require_ok(end_post_send(end, &fenced));
	read = peer_expect(peer, RDMAP_READ_REQUEST).read;
	peer_expect(peer, RDMAP_SEND);
	peer_sync(peer);
	rig_settle();
	require_eq(end->sends.returned, 0);

	answer(peer, read);
	peer_expect(peer, RDMAP_SEND);
	require_eq(await_send(end, 2)->wc.status, IBV_WC_SUCCESS);
	peer_close(peer);
	rig_close(rig);
}

/* The unanswered Read at the head keeps the others from completing. */
TEST(a_terminate_fails_the_request_that_it_quotes_and_flushes_the_others)
{
	static const struct {
		enum ibv_wr_opcode opcode;
		enum iwarp_fault fault;
		enum ibv_wc_status status;
	} requests[] = {
		{ IBV_WR_RDMA_READ, RDMAP_FAULT_STAG, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_SEND, DDP_FAULT_NO_BUFFER, IBV_WC_RNR_RETRY_EXC_ERR },
		{ IBV_WR_RDMA_WRITE, DDP_FAULT_BOUNDS, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_SEND, DDP_FAULT_TOO_LONG, IBV_WC_REM_INV_REQ_ERR },
		{ IBV_WR_ATOMIC_FETCH_AND_ADD, RDMAP_FAULT_OPCODE, IBV_WC_REM_INV_REQ_ERR },
	};
	struct rig *rig = soft_rig("soft");

	for (size_t blamed = 0; blamed < ARRAY_SIZE(requests); blamed++) {
		struct end *end = rig_qp(rig, NULL);
		struct peer *peer = peer_as_initiator(end);
		struct rdmap_segment segment;

		for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
			post(end, requests[i].opcode, buffer_sge(rig->mem, 0, 8), rig->mem);
		for (size_t i = 0; i <= blamed; i++)
			require(peer_read(peer, &segment));
		terminate(peer, requests[blamed].fault, peer->input);
		require_eq(await_end(end), -EIO);
		require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
			   requests[blamed].status);
		for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
			require_eq(await_send(end, i)->wc.status,
				   i == blamed ? requests[i].status : IBV_WC_WR_FLUSH_ERR);
		peer_close(peer);
	}
	rig_close(rig);
}

TEST(a_terminate_for_a_completed_request_is_a_reset_whose_cause_is_logged)
{
	struct rig *rig = soft_rig("soft");
	struct end *end = rig_qp(rig, NULL);
	struct peer *peer = peer_as_initiator(end);

	require_ok(end_send(end, 8));
	peer_expect(peer, RDMAP_SEND);
	terminate(peer, DDP_FAULT_NO_BUFFER, peer->input);
	require_eq(await_end(end), -ECONNRESET);
	require_eq(await_send(end, 0)->wc.status, IBV_WC_SUCCESS);
	require_logged(rig, "no receive is posted");
	peer_expect_end(peer);
	peer_close(peer);
	rig_close(rig);
}

TEST(a_request_with_a_bad_local_key_sends_nothing_but_a_terminate)
{
	struct rig *rig = soft_rig("soft");
	struct end *end = rig_qp(rig, NULL);
	struct peer *peer = peer_as_initiator(end);

	require_ok(end_send(end, 8));
	post(end, IBV_WR_SEND, buffer_sge(rig->mem, 1, RIG_MEM_SIZE), NULL);
	require_eq(peer_expect(peer, RDMAP_SEND).payload_len, 8);
	peer_expect_terminate(peer, RDMAP_FAULT_LOCAL, -EIO);
	require_eq(await_send(end, 0)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(end, 1)->wc.status, IBV_WC_LOC_PROT_ERR);
	rig_close(rig);
}
