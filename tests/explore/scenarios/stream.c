/* Two streams with the smallest window, so that each must wait for the other's credits. */
#include "tests/explore/scenarios/fabric.h"

#include <ibal/stream.h>

#define TOTAL ((size_t)IBAL_STREAM_MIN_WINDOW * 2 + 1)
/* A teardown polls for its flush on a timer, but never waits for a deadline of the protocol. */
#define FLUSH_MS 1000

enum {
	READ_ID,
	WRITE_ID
};

static struct party {
	union {
		struct actor actor;
		ibal_stream_t stream;
	};
	char *outgoing, *incoming; /* each is freed when its last operation is back */
	size_t received, written;
	unsigned connected, outstanding, finished, handlers;
} parties[2];
static size_t zero_copy_threshold;
static uint32_t window = IBAL_STREAM_MIN_WINDOW;

static bool is_accepted(int err)
{
	require_msg(!err || err == -ESTALE || err == -EPIPE || err == -ENOTCONN || err == -ENOENT,
		    "a call gave %d: %s", err, ibal_last_error());
	return !err;
}

static void read_on(struct party *party)
{
	struct iovec rest = { party->incoming + party->received, TOTAL - party->received };

	party->outstanding++;
	if (!is_accepted(ibal_stream_read(party->stream, &rest, 1, READ_ID)))
		party->outstanding--;
}

static void on_reclaim(const struct ibal_io *io, void *context)
{
	struct party *party = context;

	require_gt(party->outstanding--, 0);
	if (io->is_write) {
		party->written = io->bytes;
		free(party->outgoing);
		party->outgoing = NULL;
	}
}

static void on_io(ibal_stream_t stream, const struct ibal_io *io, void *context)
{
	struct party *party = context;

	require(stream.obj == party->stream.obj && !party->handlers++);
	actor_enter(&party->actor);
	on_reclaim(io, party);
	if (!io->is_write) {
		explore_read(party->incoming + party->received, io->bytes);
		for (size_t end = party->received + io->bytes; party->received < end;
		     party->received++)
			require_eq(party->incoming[party->received], (char)(party->received % 101));
	}
	if (!io->is_write && !io->status && io->bytes && party->received < TOTAL)
		read_on(party);
	else
		explore_post(&party->finished);
	actor_leave(&party->actor);
	party->handlers--;
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct party *party = context;

	require(obj == party->stream.obj && !party->handlers);
	if (event->type == IBAL_EVENT_CONNECTED)
		explore_post(&party->connected);
}

static struct ibal_stream_attr attr_of(struct party *party)
{
	party->incoming = party->actor.memory = malloc(TOTAL);
	return (struct ibal_stream_attr){ .obj = actor_attr(&party->actor, NULL),
					  .on_io = on_io,
					  .on_reclaim = on_reclaim,
					  .on_event = on_event,
					  .window = window,
					  .zero_copy_threshold = zero_copy_threshold };
}

static void accept_stream(ibal_connreq_t request)
{
	struct ibal_stream_attr attr = attr_of(&parties[1]);

	require_ok(ibal_stream_accept(fabric.pd, request, &attr, &parties[1].stream));
}

static void set_up(unsigned threads)
{
	struct ibal_stream_attr attr;

	zero_copy_threshold = window == IBAL_STREAM_MIN_WINDOW && explore_choose(2)
				      ? window
				      : IBAL_STREAM_ALWAYS_COPY;
	attr = attr_of(&parties[0]);
	fabric_open(threads, "soft", IBAL_CQ_DISPATCH);
	fabric_listen(accept_stream);
	require_ok(ibal_stream_connect(fabric.pd, (struct sockaddr *)&fabric.address, &attr,
				       &parties[0].stream));
	explore_await(&parties[0].connected, 1);
	explore_await(&parties[1].connected, 1);
}

static void write_all(struct party *party)
{
	struct iovec all = { malloc(TOTAL), TOTAL };

	party->outgoing = all.iov_base;
	for (size_t i = 0; i < TOTAL; i++)
		party->outgoing[i] = (char)(i % 101);
	party->outstanding++;
	if (!is_accepted(ibal_stream_write(party->stream, &all, 1, WRITE_ID)))
		on_reclaim(&(struct ibal_io){ .is_write = true }, party);
}

static void first_writes_and_reads(void)
{
	write_all(&parties[0]);
	read_on(&parties[0]);
}

static void second_writes_and_reads(void)
{
	write_all(&parties[1]);
	read_on(&parties[1]);
}

static void finish(void)
{
	fabric_close();
	require_eq(parties[0].outstanding + parties[1].outstanding, 0);
}

SCENARIO(two_streams_that_have_spent_their_credits_both_finish, .preemptions = 0)
{
	set_up(1);
	explore_race(first_writes_and_reads, second_writes_and_reads);
	for (size_t i = 0; i < ARRAY_SIZE(parties); i++) {
		explore_await(&parties[i].finished, 2);
		require_eq(parties[i].received, TOTAL);
	}
	finish();
}

/* An idle stream trims its rings after this long. */
#define IDLE_MS 1000

static unsigned rounds;

static void pass_once_more(void)
{
	parties[1].received = 0;
	read_on(&parties[1]);
	write_all(&parties[0]);
	rounds++;
	explore_await(&parties[0].finished, rounds);
	explore_await(&parties[1].finished, rounds);
	require_eq(parties[1].received, TOTAL);
}

static void pass_as_it_goes_idle(void)
{
	explore_sleep(IDLE_MS);
	pass_once_more();
}

SCENARIO(a_write_that_meets_the_trimming_of_an_idle_stream_arrives_whole, .only_random = true,
	 .idle_ms = IDLE_MS)
{
	window = 8 * IBAL_STREAM_MIN_WINDOW;
	set_up(2);
	pass_once_more();
	pass_once_more();
	explore_race(pass_as_it_goes_idle);
	finish();
}

static void process_first(void)
{
	int count = ibal_stream_process(parties[0].stream, 2);

	require(count >= 0 || count == -ESTALE);
}

static void destroy_first(void)
{
	actor_destroy(&parties[0].actor);
}

SCENARIO(each_operation_comes_back_once_against_a_streams_destroy, .preemptions = 0)
{
	set_up(1);
	read_on(&parties[1]);
	explore_race(first_writes_and_reads, process_first, destroy_first);
	explore_await(&parties[0].actor.destroyed, 1);
	explore_await(&parties[1].finished, 1);
	finish();
}

/* A writer that is cut off cannot know how much of an offered buffer the peer has fetched. */
static bool broken_off;

static void interfere(void)
{
	struct party *party = &parties[explore_choose(2)];

	switch (explore_choose(6)) {
	case 0:
		is_accepted(ibal_stream_cancel(party->stream, READ_ID));
		break;
	case 1:
		is_accepted(ibal_stream_cancel(party->stream, WRITE_ID));
		break;
	case 2:
		is_accepted(ibal_stream_shutdown(party->stream));
		break;
	case 3:
		broken_off = true;
		is_accepted(ibal_stream_abort(party->stream));
		break;
	case 4:
		process_first();
		break;
	default:
		broken_off = true;
		actor_destroy(&party->actor);
	}
}

static void interfere_twice(void)
{
	interfere();
	interfere();
}

SCENARIO(a_peer_gets_no_more_than_a_write_reports_whatever_cuts_it_short, .only_random = true,
	 .idle_ms = FLUSH_MS)
{
	set_up(1 + explore_choose(2));
	explore_race(first_writes_and_reads, second_writes_and_reads, interfere_twice);
	explore_settle();
	require_ok(ibal_close(stage.al, -1));
	require_eq(parties[0].outstanding + parties[1].outstanding, 0);
	if (broken_off && zero_copy_threshold != IBAL_STREAM_ALWAYS_COPY)
		return;
	require_le(parties[0].received, parties[1].written);
	require_le(parties[1].received, parties[0].written);
}
