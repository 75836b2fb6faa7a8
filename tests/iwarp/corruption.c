/* The CRC catches every change on the wire, and none that an application makes to its memory. */
#include "tests/iwarp/relay.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

/* As many as a length has: only the first group needs the deadline. */
#define BITS_AT_ONCE 16
#define SCRIBBLED_SIZE 200003

struct flip {
	struct relay relay;
	enum rdmap_opcode opcode;
	size_t bit;
	struct end *victim; /* once the bit is flipped */
};

static void flip_bit(struct relay *relay, enum side from, uint8_t *bytes, size_t size)
{
	struct flip *flip = relay->user;
	struct rdmap_segment segment;

	require(!ibal__rdmap_parse(bytes + MPA_LENGTH_SIZE, fpdu_segment_len(bytes), &segment));
	if (segment.opcode != flip->opcode || (segment.ddp.tagged && !segment.payload_len))
		return;
	require_lt(flip->bit / 8, size);
	bytes[flip->bit / 8] ^= (uint8_t)(1 << flip->bit % 8);
	flip->victim = from == INITIATOR ? relay->pair.b : relay->pair.a;
}

/* Whichever way the request moves data, target is where it would go. */
static void start(struct flip *flip, struct host *host, enum ibv_wr_opcode opcode, size_t length,
		  const struct buffer *target)
{
	struct rig *rig = host->watch.rig;
	struct relay *relay = &flip->relay;
	bool fetches = opcode == IBV_WR_RDMA_READ || flip->opcode == RDMAP_ATOMIC_RESPONSE;

	relay_open(relay, rig, host);
	relay->tap = flip_bit;
	relay->user = flip;
	post_recv(relay->pair.b, buffer_sge(target, 0, length));
	post(relay->pair.a, opcode, buffer_sge(fetches ? target : rig->mem, 0, length),
	     fetches || flip->opcode == RDMAP_IMMEDIATE ? rig->mem : target);
	while (!flip->victim)
		relay_step(relay);
}

/* Only a longer length can leave a frame incomplete, and so to the deadline. */
static void finish(struct flip *flip)
{
	int status = await_end(flip->victim);

	require_msg(status == -ECONNRESET || (status == -ETIMEDOUT && flip->bit < BITS_AT_ONCE),
		    "bit %zu: status %d", flip->bit, status);
	if (flip->victim->recvs.posted)
		require_eq(await_recv(flip->victim, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	else
		require_eq(await_send(flip->victim, 0)->wc.status, IBV_WC_WR_FLUSH_ERR);
	if (status == -ECONNRESET) {
		struct peer *peer = flip->relay.facing[flip->victim == flip->relay.pair.b];

		require_eq(peer_expect(peer, RDMAP_TERMINATE).terminate.fault, MPA_FAULT_CRC);
	}
	relay_close(&flip->relay);
}

/* Connections are started in groups, so that those that wait for the deadline wait together. */
static void flip_each_bit(enum ibv_wr_opcode request, enum rdmap_opcode opcode, size_t payload_len)
{
	size_t bits = 8 * ibal__rdmap_frame_size(opcode, payload_len);
	size_t stride = test_slowdown() > 1 ? 11 : 1;

	for (size_t bit = 0; bit < bits;) {
		struct rig *rig = soft_rig(bit ? "soft" : "soft:stall=200");
		struct host *host = host_open(rig, NULL);
		struct buffer *target = rig_buffer(rig, 64);
		struct flip flips[BITS_AT_ONCE];
		size_t count = 0;

		memset(rig->mem->bytes, PEER_BYTE, RIG_MEM_SIZE);
		for (; count < BITS_AT_ONCE && bit < bits; count++, bit += stride) {
			flips[count] = (struct flip){ .opcode = opcode, .bit = bit };
			start(&flips[count], host, request, payload_len ? payload_len : 8, target);
		}
		for (size_t i = 0; i < count; i++)
			finish(&flips[i]);
		require_untouched(target);
		rig_close(rig);
	}
}

TEST(any_bit_flipped_in_a_send_or_an_immediate_ends_the_connection_and_completes_no_receive)
{
	flip_each_bit(IBV_WR_SEND, RDMAP_SEND, 5);
	flip_each_bit(IBV_WR_RDMA_WRITE_WITH_IMM, RDMAP_IMMEDIATE, 0);
}

TEST(any_bit_flipped_in_a_write_ends_the_connection_and_is_never_placed)
{
	flip_each_bit(IBV_WR_RDMA_WRITE, RDMAP_WRITE, 5);
}

TEST(any_bit_flipped_in_a_read_or_its_response_ends_the_connection_and_is_never_placed)
{
	flip_each_bit(IBV_WR_RDMA_READ, RDMAP_READ_REQUEST, 0);
	flip_each_bit(IBV_WR_RDMA_READ, RDMAP_READ_RESPONSE, 5);
}

TEST(any_bit_flipped_in_an_atomic_or_its_response_ends_the_connection_and_is_never_applied)
{
	flip_each_bit(IBV_WR_ATOMIC_FETCH_AND_ADD, RDMAP_ATOMIC_REQUEST, 0);
	flip_each_bit(IBV_WR_ATOMIC_FETCH_AND_ADD, RDMAP_ATOMIC_RESPONSE, 0);
}

struct scribbler {
	const struct buffer *buffers[2];
	atomic_bool stop;
	atomic_size_t passes;
};

/* The race with the device is the point, so ThreadSanitizer is not to see this side of it. */
__attribute__((no_sanitize("thread"), noinline)) static void scribble_on(volatile uint8_t *bytes,
									 size_t size, uint8_t ink)
{
	for (size_t i = 0; i < size; i += 1021)
		bytes[i] = ink;
}

static void *scribble(void *arg)
{
	struct scribbler *scribbler = arg;

	for (uint8_t ink = 0; !scribbler->stop; ink++) {
		for (size_t i = 0; i < ARRAY_SIZE(scribbler->buffers); i++)
			scribble_on(scribbler->buffers[i]->bytes, SCRIBBLED_SIZE, ink);
		scribbler->passes++;
	}
	return NULL;
}

TEST(scribbling_on_the_source_and_the_target_never_breaks_a_connection)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_SEND,
						      IBV_WR_RDMA_READ };
	struct rig *rig = soft_rig("soft");
	struct buffer *near = rig_buffer(rig, SCRIBBLED_SIZE),
		      *far = rig_buffer(rig, SCRIBBLED_SIZE);
	struct scribbler scribbler = { .buffers = { near, far } };
	struct pair pair = rig_pair(rig, NULL);
	pthread_t thread;

	require(!pthread_create(&thread, NULL, scribble, &scribbler));
	/* Only rounds count in which the scribbler has run. */
	for (size_t met = 0, round = 0; met < test_scale(50); round++) {
		size_t passes = scribbler.passes;

		post_recv(pair.b, buffer_sge(far, 0, SCRIBBLED_SIZE));
		for (size_t i = 0; i < ARRAY_SIZE(opcodes); i++)
			post(pair.a, opcodes[i], buffer_sge(near, 0, SCRIBBLED_SIZE), far);
		require_eq(await_send(pair.a, pair.a->sends.posted - 1)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_recv(pair.b, round)->wc.status, IBV_WC_SUCCESS);
		met += scribbler.passes != passes;
	}
	scribbler.stop = true;
	require(!pthread_join(thread, NULL));
	rig_exchange(pair.b, pair.a);
	rig_close(rig);
}

static struct {
	uint8_t *first, *second;
	size_t page;
	volatile sig_atomic_t sprung;
} trap;

static void change_the_first_page(int number)
{
	(void)number;
	trap.first[0]++;
	trap.sprung = !mprotect(trap.second, trap.page, PROT_READ | PROT_WRITE);
}

/* The same with no luck in it: the sender's first look at the second page changes the first. */
TEST(a_source_that_changes_while_it_is_read_never_breaks_a_connection)
{
	const struct sigaction once = { .sa_handler = change_the_first_page,
					.sa_flags = (int)SA_RESETHAND };
	struct rig *rig = soft_rig("soft");
	struct pair pair = rig_pair(rig, NULL);
	struct ibv_sge sge;
	const struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };
	struct buffer *near, *far;

	need_that(rig, !test_mode_is("valgrind"), "to resume after a fault, which valgrind cannot");
	trap.page = (size_t)sysconf(_SC_PAGESIZE);
	near = rig_buffer(rig, 2 * trap.page);
	far = rig_buffer(rig, 2 * trap.page);
	trap.first = near->bytes;
	trap.second = near->bytes + trap.page;
	require(!sigaction(SIGSEGV, &once, NULL) && !mprotect(trap.second, trap.page, PROT_NONE));
	post_recv(pair.b, buffer_sge(far, 0, far->length));
	/* Past the rig, whose check of the bytes would read the source before the sender does. */
	pair.a->unchecked = true;
	sge = buffer_sge(near, 0, near->length);
	require_ok(ibal_qp_post_send(pair.a->qp, &wr));
	require_eq(await_recv(pair.b, 0)->wc.status, IBV_WC_SUCCESS);
	require(trap.sprung);
	rig_close(rig);
}
