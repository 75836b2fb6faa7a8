/*
 * A QP that is linked to another process, with no layer above it. The input is a script for both
 * that peer and the user. Only one region is registered, so reaching any other memory is a crash.
 */
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "tests/soft/puppet.h"
#include "tests/support/fpdu.h"

#define KEY 0x4b4559
#define RECV_ID (UINT64_C(1) << 32)
#define MAX_STEPS 64

/* A script is a byte that chooses an SRQ or not, and then steps. Each has a 2-byte number. */
enum step {
	STEP_FRAME, /* the peer frames that many of the next bytes */
	STEP_BYTES, /* or sends them as they are */
	STEP_SEND,  /* the number is the opcode, a fence and the length */
	STEP_RECV,
	STEP_READ, /* the peer empties the socket */
	STEP_HANG_UP,
	STEPS
};

/* More than a batch, so that an answer can be left unfinished. */
static _Alignas(uint64_t) uint8_t memory[1 << 18];
static struct bare *bare;

static struct run {
	struct ibv_qp *qp;
	struct remote_socket peer;
	uint64_t sends, sent, recvs, received;
} run;

static void open_device(void)
{
	static struct ibv_mr *mr;

	bare = bare_open("soft:reused-keys", BARE_SOCKETS | BARE_UNLINKED);
	bare->dev->freed_key = KEY;
	require_eq(
		soft->reg_mr(bare->pd, memory, sizeof(memory), (uintptr_t)memory, BARE_ACCESS, &mr),
		0);
	require_eq(mr->rkey, KEY);
}

static void post_send(uint32_t number)
{
	struct ibv_send_wr *bad;
	struct request request;

	bare_request(&request, bare, (number & 7) % (IBV_WR_ATOMIC_FETCH_AND_ADD + 1), run.sends);
	request.wr.send_flags |= number & 8 ? IBV_SEND_FENCE : 0;
	request.sge[0] =
		(struct ibv_sge){ (uintptr_t)memory, 8 * (number >> 4) * (number >> 4 & 7), KEY };
	run.sends += !ibv_post_send(run.qp, &request.wr, &bad);
}

static void post_recv(uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)memory + sizeof(memory) - length, length, KEY };
	struct ibv_recv_wr wr = { RECV_ID + run.recvs, NULL, &sge, 1 }, *bad;

	run.recvs += !(run.qp->srq ? ibv_post_srq_recv(run.qp->srq, &wr, &bad)
				   : ibv_post_recv(run.qp, &wr, &bad));
}

static void take_step(struct fuzz_input *input)
{
	static uint8_t frame[MPA_FRAME_MAX];
	const enum step step = fuzz_take_number(input, 1) % STEPS;
	const uint32_t number = fuzz_take_number(input, 2);
	size_t size = step <= STEP_BYTES ? number : 0;
	const uint8_t *bytes = fuzz_take(input, &size);

	if (step == STEP_FRAME)
		send(run.peer.fd, frame, fpdu_wrap(frame, bytes, size), MSG_NOSIGNAL);
	else if (step == STEP_BYTES)
		send(run.peer.fd, bytes, size, MSG_NOSIGNAL);
	else if (step == STEP_SEND)
		post_send(number);
	else if (step == STEP_RECV)
		post_recv(number);
	else if (step == STEP_HANG_UP)
		ibal__remote_close(&run.peer);
	while (step == STEP_READ && read(run.peer.fd, frame, sizeof(frame)) > 0)
		;
}

/* Each request comes back once, and in order. */
static void collect(void)
{
	struct ibv_wc wc;

	bare_settle(bare->dev);
	while (ibv_poll_cq(bare->cq_a, 1, &wc) == 1)
		require_eq(wc.wr_id, wc.wr_id < RECV_ID ? run.sent++ : RECV_ID + run.received++);
}

void fuzz_run(const uint8_t *bytes, size_t size)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = BARE_DEPTH, .max_sge = 1 } };
	struct fuzz_input input = { bytes, size };
	struct ibv_srq *srq = NULL;

	if (!bare)
		open_device();
	if (fuzz_take_number(&input, 1) & 1)
		require_eq(soft->create_srq(bare->pd, &attr, &srq), 0);
	run = (struct run){ .qp = bare_qp(bare, bare->cq_a, srq) };
	puppet_link(&run.peer, run.qp);
	for (int i = 0; i < MAX_STEPS && input.size; i++) {
		take_step(&input);
		collect();
	}
	bare_fail(run.qp);
	collect();
	require_eq(run.sent, run.sends);
	require(srq || run.received == run.recvs);
	ibal__remote_close(&run.peer);
	require_eq(bare_destroy_qp(run.qp), 0);
	if (srq)
		require_eq(soft->destroy_srq(srq), 0);
}

static struct {
	uint8_t bytes[1024];
	size_t size;
} script;

static void add_step(enum step step, size_t number)
{
	script.bytes[script.size] = (uint8_t)step;
	put_be16(script.bytes + script.size + 1, (uint16_t)number);
	script.size += 3;
}

static void add_frame(enum remote_kind kind, uint32_t value, size_t length,
		      const struct soft_send *request)
{
	uint8_t frame[128];

	puppet_frame(frame, (struct remote_frame){ kind, value, NULL, length }, request);
	add_step(STEP_FRAME, fpdu_segment_len(frame));
	memcpy(script.bytes + script.size, frame + MPA_LENGTH_SIZE, fpdu_segment_len(frame));
	script.size += fpdu_segment_len(frame);
}

/* The peer's request comes before its receive, and again after it; then the user's is answered. */
static void add_seed(enum ibv_wr_opcode opcode, bool srq)
{
	const bool fetches = soft_fetches(opcode);
	const struct soft_send request = {
		.opcode = opcode,
		.length = opcode == IBV_WR_RDMA_READ ? sizeof(memory) : 8,
		.remote_addr = (uintptr_t)memory,
		.rkey = KEY,
	};

	script.bytes[0] = srq;
	script.size = 1;
	for (int round = 0; round < 2; round++) {
		add_frame(REMOTE_REQUEST, 0, fetches ? 0 : 4, &request);
		if (!fetches)
			add_frame(REMOTE_MORE, 0, 4, NULL);
		add_step(STEP_RECV, 8);
		if (!round && !fetches && opcode != IBV_WR_RDMA_WRITE)
			add_frame(REMOTE_RESTART, 0, 0, NULL);
	}
	add_step(STEP_READ, 0);
	add_step(STEP_SEND, 1 << 4 | opcode);
	if (!fetches)
		add_frame(REMOTE_NOT_READY, 1, 0, NULL);
	add_frame(REMOTE_RESEND, 0, 0, NULL);
	add_frame(fetches ? REMOTE_ANSWER : REMOTE_ACK, 1, fetches ? 8 : 0, NULL);
	add_step(STEP_SEND, 1 << 4 | opcode);
	add_frame(REMOTE_NAK, IBV_WC_REM_ACCESS_ERR, 0, NULL);
	fuzz_add_seed(script.bytes, script.size);
}

void fuzz_make_seeds(void)
{
	for (unsigned opcode = 0; opcode <= SOFT_LAST_OPCODE; opcode++) {
		if (soft_is_local(opcode))
			continue;
		add_seed(opcode, false);
		add_seed(opcode, true);
	}
}
