/*
 * A whole iWARP connection over a socket pair, with no layer above it: handshake, placement,
 * answers and the end. The input is a script (see connection.h) for both the peer and the user.
 * Memory that the peer has no right to is poisoned or read-only, so reaching it is a crash.
 */
#include "tests/fuzz/connection.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <unistd.h>

#include "al/provider/soft/iwarp/conn.h"
#include "tests/fuzz/fuzz.h"
#include "tests/soft/bare.h"
#include "tests/support/fpdu.h"

#define RECV_ID (UINT64_C(1) << 32)
#define MAX_STEPS 64

static const struct cm_provider *const iwarp = &ibal__iwarp_provider;

static _Alignas(uint64_t) uint8_t open_bytes[OPEN_SIZE], forbidden[2][SMALL_SIZE];
static _Alignas(uint64_t) const uint8_t read_only[SMALL_SIZE] = "constant";
uint8_t *const region_bytes[REGIONS] = { open_bytes, (uint8_t *)read_only, forbidden[0],
					 forbidden[1] };

static struct bare *bare;
static struct ibv_mr *mrs[REGIONS];

static struct run {
	struct cm_conn cm;
	struct cm_request request;
	struct ibv_srq *srq;
	int ours, peer;
	bool requested, started, hung_up, established, ended;
	uint64_t sends, sent, recvs, received;
	/* What the peer has read. */
	bool greeted, terminated;
	struct rdmap_sequence sequence;
	size_t have;
} run;
static uint8_t heard[2 * MPA_FRAME_MAX];

/* These two hand a connect its end of the pair. */
int socket(int domain, int type, int protocol)
{
	(void)domain;
	(void)type;
	(void)protocol;
	return run.ours;
}

int connect(int fd, __CONST_SOCKADDR_ARG addr, socklen_t len)
{
	(void)fd;
	(void)addr;
	(void)len;
	return 0;
}

static void established(struct cm_conn *cm, const union cm_address *local, const void *data,
			size_t length)
{
	(void)local;
	require(!run.established && !run.ended && !run.hung_up);
	require_le(length, sizeof(cm->data.bytes));
	if (length)
		memcpy(cm->data.bytes, data, length);
	run.established = true;
}

static void ended(struct cm_conn *cm, const struct cm_end *end)
{
	require(!run.ended && !run.hung_up && end->cause <= 0);
	require_le(end->length, sizeof(cm->data.bytes));
	if (end->length)
		memcpy(cm->data.bytes, end->data, end->length);
	run.ended = true;
}

static const struct cm_upcalls upcalls = { .established = established, .ended = ended };

static void register_region(struct ibv_pd *pd, enum region region, size_t size, unsigned access)
{
	bare->dev->freed_key = region_key(region);
	require_eq(soft->reg_mr(pd, region_bytes[region], size, (uintptr_t)region_bytes[region],
				access, &mrs[region]),
		   0);
	require_eq(mrs[region]->rkey, region_key(region));
}

static void open_device(void)
{
	static struct ibv_pd *other_pd;

	bare = bare_open("soft:reused-keys", BARE_UNLINKED);
	require_eq(soft->alloc_pd(&bare->adapter, &other_pd), 0);
	register_region(bare->pd, REGION_READ_ONLY, SMALL_SIZE, IBV_ACCESS_REMOTE_READ);
	register_region(bare->pd, REGION_NO_RIGHTS, SMALL_SIZE, IBV_ACCESS_LOCAL_WRITE);
	register_region(other_pd, REGION_OTHER_PD, SMALL_SIZE, BARE_ACCESS);
	ASAN_POISON_MEMORY_REGION(forbidden, sizeof(forbidden));
}

static void begin(unsigned options, unsigned depths)
{
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = BARE_DEPTH, .max_sge = 2 } };
	int pair[2];

	if (!bare)
		open_device();
	if (!mrs[REGION_OPEN]) {
		ASAN_UNPOISON_MEMORY_REGION(open_bytes, OPEN_SIZE);
		register_region(bare->pd, REGION_OPEN, OPEN_SIZE, BARE_ACCESS);
	}
	require_eq(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
	run = (struct run){ .ours = pair[0], .peer = pair[1] };
	if (options & SCRIPT_SRQ)
		require_eq(soft->create_srq(bare->pd, &srq, &run.srq), 0);
	bare->dev->config.mpa = options & SCRIPT_REVISION_1 ? 1 : 2;
	run.cm.upcalls = &upcalls;
	run.cm.adapter = &bare->adapter;
	run.cm.qp = bare_qp(bare, bare->cq_a, run.srq);
	run.cm.object = run.cm.qp->qp_context;
	run.cm.path.initiator_depth = depths >> 4;
	run.cm.path.responder_resources = depths & 0xf;
	run.cm.peer.any.sa_family = AF_INET;
	if (options & SCRIPT_INITIATOR) {
		require_eq(iwarp->connect(&run.cm), 0);
		run.started = true;
		return;
	}
	run.request.fd = run.ours;
	run.request.private = calloc(1, sizeof(struct iwarp_request));
	run.requested = true;
}

static void read_request(void)
{
	int err = iwarp->read_request(&run.request);

	if (err == -EAGAIN)
		return;
	run.requested = false;
	run.started = !err;
	if (err)
		iwarp->drop(&run.request);
	else
		require_eq(iwarp->accept(&run.cm, &run.request), 0);
}

/* A poll of an empty CQ drives the connection. Requests must come back once each, in order. */
static void advance(void)
{
	struct ibv_wc wc;

	if (run.requested)
		read_request();
	while (ibv_poll_cq(bare->cq_a, 1, &wc) > 0) {
		if (wc.wr_id & RECV_ID)
			require_eq(wc.wr_id, RECV_ID | run.received++);
		else
			require_eq(wc.wr_id, run.sent++);
		require(wc.status == IBV_WC_SUCCESS ? run.established : run.ended || run.hung_up);
	}
}

static void peer_sends(const uint8_t *bytes, size_t size)
{
	send(run.peer, bytes, size, MSG_NOSIGNAL);
	advance();
}

static void peer_sends_bytes(struct fuzz_input *input)
{
	size_t size = fuzz_take_number(input, 2);
	const uint8_t *bytes = fuzz_take(input, &size);

	peer_sends(bytes, size);
}

static void peer_sends_segment(struct fuzz_input *input)
{
	static uint8_t frame[MPA_FRAME_MAX];
	size_t len = fuzz_take_number(input, 2);
	const uint8_t *bytes = fuzz_take(input, &len);
	size_t zeros = min_size(fuzz_take_number(input, 2), UINT16_MAX - len), size, cut;

	memcpy(frame + MPA_LENGTH_SIZE, bytes, len);
	memset(frame + MPA_LENGTH_SIZE + len, 0, zeros);
	size = fpdu_reseal(frame, len + zeros);
	cut = fuzz_take_number(input, 1) % size;
	if (cut)
		peer_sends(frame, cut);
	peer_sends(frame + cut, size - cut);
}

/* Returns the size of the hello or the frame that starts there, or 0 if it is not whole. */
static size_t check_output(const uint8_t *bytes, size_t have)
{
	enum mpa_kind kind = run.request.private ? MPA_REPLY : MPA_REQUEST;
	struct rdmap_segment segment;
	struct mpa_hello hello;
	size_t size;

	if (!run.greeted) {
		require_eq(ibal__mpa_hello_parse(bytes, have, kind, &hello, &size), IWARP_OK);
		run.greeted = !size;
		return size ? 0 : (size_t)((const uint8_t *)hello.private_data - bytes);
	}
	size = ibal__mpa_frame_needs(bytes, have);
	if (size > have)
		return 0;
	require(!run.terminated);
	require_eq(ibal__rdmap_receive(&run.sequence, bytes, &segment), IWARP_OK);
	run.terminated = segment.opcode == RDMAP_TERMINATE;
	return size;
}

/* Whatever we were sent, what we send is well-formed, and nothing follows a Terminate. */
static void peer_reads(void)
{
	ssize_t got;

	while ((got = recv(run.peer, heard + run.have, sizeof(heard) - run.have, 0)) > 0) {
		size_t at = 0, size;

		run.have += (size_t)got;
		while ((size = check_output(heard + at, run.have - at)))
			at += size;
		run.have -= at;
		memmove(heard, heard + at, run.have);
		advance();
	}
}

/* In two pieces, and past the end of the region if it is long enough. */
static void take_buffers(struct fuzz_input *input, struct ibv_sge sge[2])
{
	uint32_t length = fuzz_take_number(input, 3) % (OPEN_SIZE + OPEN_SIZE / 8);
	uint32_t key = region_key(REGION_OPEN);

	sge[0] = (struct ibv_sge){ (uintptr_t)open_bytes, length / 3, key };
	sge[1] = (struct ibv_sge){ sge[0].addr + sge[0].length, length - sge[0].length, key };
}

static void post_send(struct fuzz_input *input)
{
	struct ibv_sge sge[2];
	struct ibv_send_wr wr = { .wr_id = run.sends, .sg_list = sge, .num_sge = 2 }, *bad;

	wr.opcode = fuzz_take_number(input, 1) % (IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
	wr.send_flags = (fuzz_take_number(input, 1) & (IBV_SEND_FENCE | IBV_SEND_SOLICITED)) |
			IBV_SEND_SIGNALED;
	take_buffers(input, sge);
	run.sends += !ibv_post_send(run.cm.qp, &wr, &bad);
}

static void post_recv(struct fuzz_input *input)
{
	struct ibv_sge sge[2];
	struct ibv_recv_wr wr = { RECV_ID | run.recvs, NULL, sge, 2 }, *bad;

	take_buffers(input, sge);
	run.recvs += !(run.srq ? ibv_post_srq_recv(run.srq, &wr, &bad)
			       : ibv_post_recv(run.cm.qp, &wr, &bad));
}

static void deregister(void)
{
	if (mrs[REGION_OPEN])
		require_eq(soft->dereg_mr(mrs[REGION_OPEN]), 0);
	mrs[REGION_OPEN] = NULL;
	ASAN_POISON_MEMORY_REGION(open_bytes, OPEN_SIZE);
}

static void hang_up(int cause)
{
	if (run.started && !run.hung_up)
		iwarp->hang_up(&run.cm, cause);
	run.hung_up = true;
	bare_fail(run.cm.qp);
}

static void mishap(unsigned kind)
{
	if (kind % 4 < 2)
		shutdown(run.peer, kind % 4 ? SHUT_RD : SHUT_WR);
	else if (run.started)
		hang_up(kind % 2 ? -EIO : 0);
}

static void take_step(struct fuzz_input *input)
{
	switch (fuzz_take_number(input, 1) % STEP_KINDS) {
	case STEP_BYTES:
		peer_sends_bytes(input);
		break;
	case STEP_SEGMENT:
		peer_sends_segment(input);
		break;
	case STEP_SEND:
		post_send(input);
		break;
	case STEP_RECV:
		post_recv(input);
		break;
	case STEP_READ:
		peer_reads();
		break;
	case STEP_TICK:
		if (run.started)
			ibal__iwarp_run(run.cm.private, IBAL_TASK_TIMER);
		break;
	case STEP_DEREGISTER:
		deregister();
		break;
	default:
		mishap(fuzz_take_number(input, 1));
		break;
	}
	advance();
}

static void finish(void)
{
	peer_reads();
	if (run.requested)
		iwarp->drop(&run.request);
	run.requested = false;
	hang_up(0);
	if (run.started)
		require_eq(iwarp->close(&run.cm, true), 0);
	advance();
	require_eq(run.sent, run.sends);
	require(run.srq || run.received == run.recvs);
	require_eq(bare_destroy_qp(run.cm.qp), 0);
	if (run.srq)
		require_eq(soft->destroy_srq(run.srq), 0);
	require_msg(close(run.ours) && errno == EBADF, "the socket was left open");
	close(run.peer);
}

void fuzz_run(const uint8_t *bytes, size_t size)
{
	struct fuzz_input input = { bytes, size };
	unsigned options = fuzz_take_number(&input, 1);

	begin(options, fuzz_take_number(&input, 1));
	for (int i = 0; i < MAX_STEPS && input.size; i++)
		take_step(&input);
	finish();
}
