/* An idle stream gives the pages of its rings back, and loses no byte by that. */
#include "tests/contract/stream_puppet.h"

#include <sys/mman.h>
#include <unistd.h>

#define WINDOW (256 * KIB)
/* The keys of an UPDATE. */
#define PAUSE 1
#define PAUSED 2
#define RESUME 3

struct ring {
	uint64_t address;
	uint32_t key;
};

static struct rig *open_unpinned_rig(void)
{
	struct rig *rig = rig_open(NULL);

	rig_need(rig, IBAL_DEV_UNPINNED, "MRs that pin no pages");
	return rig;
}

static struct ring ring_in(const struct said *hello)
{
	struct ring ring;

	memcpy(&ring.key, hello->bytes + 8, sizeof(ring.key));
	memcpy(&ring.address, hello->bytes + 12, sizeof(ring.address));
	return (struct ring){ be64toh(ring.address), be32toh(ring.key) };
}

static size_t page_size(void)
{
	return (size_t)sysconf(_SC_PAGESIZE);
}

/* Of the ring that the hello names, and of the other, which lies just below it. */
static size_t resident_bytes(struct ring ring)
{
	unsigned char pages[2 * WINDOW / 4096];
	const uintptr_t first = (ring.address - WINDOW) / page_size() * page_size();
	size_t count = 0;

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	require_eq(mincore((void *)first, 2 * WINDOW, pages), 0);
	for (size_t i = 0; i < 2 * WINDOW / page_size(); i++)
		count += pages[i] & 1;
	return count * page_size();
}

static void await_resident(struct ring ring, size_t most)
{
	for (unsigned i = 0; resident_bytes(ring) > most + 4 * page_size(); i++) {
		require_msg(i < 500, "an idle stream keeps %zu bytes", resident_bytes(ring));
		step_for(20);
	}
}

/* The ring is that of the end that connects. */
static struct pipes open_and_use(struct rig *rig, struct ring *ring)
{
	struct host *host = host_open(rig, NULL);
	struct pipes pipes = { .a = pipe_dial(rig, host, NULL) };

	pipes.b = pipe_accept(rig, await_request(host, 0), NULL);
	*ring = ring_in(&host->said);
	require_le(resident_bytes(*ring), page_size());
	pipe_pass(pipes.a, pipes.b, WINDOW + 1000);
	pipe_pass(pipes.b, pipes.a, WINDOW + 1000);
	return pipes;
}

TEST(an_idle_stream_gives_back_its_rings_but_for_unread_bytes_and_works_on)
{
	struct rig *rig = open_unpinned_rig();
	struct ring ring;
	const struct pipes pipes = open_and_use(rig, &ring);

	/* These wrap round the end of the ring. */
	pipe_pass(pipes.b, pipes.a, WINDOW - 20 * KIB);
	require_job(pipe_write(pipes.b, 40 * KIB), 0, 40 * KIB);
	await_resident(ring, 40 * KIB);
	pipe_drain(pipes.a, 40 * KIB, WINDOW);
	pipe_pass(pipes.a, pipes.b, WINDOW + 1);
	pipe_pass(pipes.b, pipes.a, WINDOW + 1);
	await_resident(ring, 0);
	pipes_close(pipes);
	rig_close(rig);
}

TEST(a_half_closed_stream_and_one_that_has_ended_give_back_their_rings)
{
	struct rig *rig = open_unpinned_rig();
	struct ring half_closed, ended;
	const struct pipes first = open_and_use(rig, &half_closed);
	const struct pipes second = open_and_use(rig, &ended);

	require_ok(ibal_stream_shutdown(first.b->stream));
	require_job(pipe_write(second.b, 100), 0, 100);
	pipe_drain(second.a, 1, 1);
	require_ok(ibal_stream_abort(second.a->stream));
	await_resident(half_closed, 0);
	await_resident(ended, 0);
	pipe_drain(second.a, 99, 99);
	rig_close(rig);
}

static void write_to_ring(struct puppet *puppet, struct ring ring, uint64_t position)
{
	for (size_t i = 0; i < SMALL_WINDOW; i++)
		puppet->memory->bytes[RING_AT + i] = pattern_at(position + i);
	puppet_post(puppet,
		    (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_WRITE,
					  .wr.rdma = { ring.address + position, ring.key } },
		    RING_AT, SMALL_WINDOW);
	await_send(puppet->end, puppet->sent - 1);
}

static void announce_and_read(struct puppet *puppet, uint64_t position)
{
	puppet_say(puppet, (struct message){ DATA, .position = position, .length = SMALL_WINDOW });
	pipe_drain(puppet->pipe, SMALL_WINDOW, SMALL_WINDOW);
}

/* The released library is such a peer. */
TEST(a_peer_that_ignores_a_pause_loses_no_bytes_that_it_has_yet_to_announce)
{
	struct rig *rig = open_unpinned_rig();
	struct puppet puppet = puppet_new(rig);
	uint64_t position = 0;
	struct said theirs;

	puppet.hello[6] = 18; /* the stream writes nothing, so the puppet needs no such ring */
	puppet_answer(&puppet, NULL, HELLO, &theirs);
	puppet_hear(&puppet, UPDATE);
	for (; position < 32 * KIB; position += SMALL_WINDOW) {
		write_to_ring(&puppet, ring_in(&theirs), position);
		announce_and_read(&puppet, position);
	}
	write_to_ring(&puppet, ring_in(&theirs), position);
	while (puppet_hear(&puppet, UPDATE).key != PAUSE)
		;
	announce_and_read(&puppet, position);
	rig_close(rig);
}

TEST(a_paused_writer_completes_writes_and_sends_them_only_when_it_is_resumed)
{
	struct rig *rig = rig_open(NULL);
	struct puppet puppet = puppet_open(rig, 0, NULL);

	puppet_say(&puppet, (struct message){ UPDATE, .key = PAUSE });
	while (puppet_hear(&puppet, UPDATE).key != PAUSED)
		;
	require_job(pipe_write(puppet.pipe, 100), 0, 100);
	require_ok(ibal_stream_shutdown(puppet.pipe->stream));
	rig_settle();
	require_eq(pipe_counters(puppet.pipe).data_messages, 0);
	puppet_say(&puppet, (struct message){ UPDATE, .key = RESUME });
	require_eq(puppet_hear(&puppet, DATA).length, 100);
	require_eq(puppet_hear(&puppet, END).position, 100);
	rig_close(rig);
}
