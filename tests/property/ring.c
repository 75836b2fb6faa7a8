/*
 * The ring of al/request alone, against a model that keeps every request in an array. Two rings get
 * the same moves: one enters each completion singly, and the other in runs, as a CQ does.
 */
#include "al/request/ring.h"
#include "tests/property/game.h"

#define MOVES 120
#define MOST_DEPTH 48
#define MOST_REQUESTS (MOVES * MOST_DEPTH)
#define MOST_COMPLETIONS 8
#define SEQ_WRAP (UINT64_C(1) << (64 - RING_SEQ_SHIFT))
#define QP_NUM 77
#define SEND_LENGTH 5

enum {
	SINGLY,
	IN_RUNS,
	RINGS
};

struct request {
	bool silent, finished;
	bool vouched_for; /* the device has reported its success, or that of a later send */
	enum ibv_wc_status status;
	uint32_t vendor_err, byte_len;
};

/* The model counts requests from 0, and the rings from first. */
static struct model {
	bool is_receive, ordered, selective, traced;
	uint32_t depth, index, mishaps;
	uint64_t first, head, tail, errors;
} model;
static struct request requests[MOST_REQUESTS];
static struct ring rings[RINGS];
static struct slabs slabs;

/* What a callback may still be reading. */
static struct {
	const struct ibv_wc *wc[RINGS];
	uint64_t from;
	int count;
} in_place;

static uint64_t first_unfinished(void)
{
	uint64_t n = model.head;

	while (n < model.tail && requests[n].finished)
		n++;
	return n;
}

static bool is_reported(uint64_t n)
{
	return !requests[n].silent || requests[n].status != IBV_WC_SUCCESS;
}

static void fail_request(uint64_t n, enum ibv_wc_status status, uint32_t vendor_err)
{
	requests[n] =
		(struct request){ .finished = true, .status = status, .vendor_err = vendor_err };
	model.errors++;
}

static void expect_result(const struct ibv_wc *wc, uint64_t n)
{
	expect_eq(wc->wr_id, ~n);
	expect_eq(wc->status, requests[n].status);
	expect(wc->status != IBV_WC_SUCCESS || requests[n].vouched_for);
	expect_eq(wc->opcode, model.is_receive ? IBV_WC_RECV : IBV_WC_SEND);
	expect_eq(wc->qp_num, QP_NUM);
	expect_eq(wc->vendor_err, requests[n].vendor_err);
	expect_eq(wc->byte_len, requests[n].byte_len);
}

static void expect_agreement(void)
{
	for (int i = 0; i < RINGS; i++) {
		const struct ring *ring = &rings[i];

		expect_eq(ring->head - model.first, model.head);
		expect_eq(ring->done - model.first, first_unfinished());
		expect_eq(ring->errors, model.errors);
		expect_eq(ring_room(ring, ring->tail), model.depth - (model.tail - model.head));
		expect_eq(ring_is_pending(ring), first_unfinished() != model.tail);
		for (int j = 0; j < in_place.count; j++)
			expect_result(&in_place.wc[i][j], in_place.from + (uint64_t)j);
	}
}

/* As the library does, this finds the record of a single request in another way than a chain's. */
static struct ibv_wc *claim(struct ring *ring, uint64_t seq, bool single)
{
	struct ibv_wc *record =
		single ? ring_claim(ring, seq, !model.is_receive) : ring_place(ring, seq);

	require(record);
	return record;
}

static void post_one(bool single)
{
	const uint64_t n = model.tail++, seq = model.first + n;

	requests[n] = (struct request){ .silent = model.selective && roll(4),
					.byte_len = model.is_receive ? 0 : SEND_LENGTH };
	for (struct ring *ring = rings; ring < rings + RINGS; ring++) {
		struct ibv_wc *record = claim(ring, seq, single);

		record->wr_id = ~n;
		if (!model.is_receive)
			record_success(record, requests[n].silent ? RECORD_SILENT : IBV_WC_SUCCESS,
				       IBV_WC_SEND, SEND_LENGTH);
		if (model.traced)
			ibal__ring_note(ring, seq, n);
		ring->tail = seq + 1;
	}
}

static void post(void)
{
	const unsigned room = (unsigned)(model.depth - (model.tail - model.head));
	const bool singly = roll(2);

	for (unsigned count = roll(3) ? roll(room + 1) : room; count; count--)
		post_one(singly);
	if (model.tail - model.head == model.depth)
		expect(!ring_claim(rings, rings->tail, !model.is_receive));
}

/* The device refuses a single request. */
static void post_and_retract(void)
{
	if (model.tail - model.head == model.depth)
		return;
	post_one(true);
	model.tail--;
	for (int i = 0; i < RINGS; i++)
		ibal__ring_retract(&rings[i], model.first + model.tail);
}

/* The callback returns. */
static void retire(void)
{
	in_place.count = 0;
	for (int i = 0; i < RINGS; i++)
		ring_retire(&rings[i]);
}

/* Returns what ibal__ring_complete() must. n may be any number. */
static int enter_in_model(uint64_t n, const struct ibv_wc *wc)
{
	const bool succeeded = wc->status == IBV_WC_SUCCESS;
	bool lost_a_message = false;

	if (n >= model.tail || requests[n].finished)
		return RING_STALE;
	for (uint64_t earlier = model.head; model.ordered && earlier < n; earlier++) {
		if (requests[earlier].finished)
			continue;
		if (succeeded && !model.is_receive)
			requests[earlier].finished = requests[earlier].vouched_for = true;
		else
			fail_request(earlier, IBV_WC_WR_FLUSH_ERR, 0);
		lost_a_message = model.is_receive;
	}
	if (!succeeded) {
		fail_request(n, wc->status, wc->vendor_err);
		return (int)wc->status;
	}
	requests[n].finished = requests[n].vouched_for = true;
	if (model.is_receive)
		requests[n].byte_len = wc->byte_len;
	return lost_a_message ? IBV_WC_GENERAL_ERR : IBV_WC_SUCCESS;
}

static bool mishap(void)
{
	return roll(100) < model.mishaps;
}

/* The next request, or one further on; or by a mishap one that is over, or was never posted. */
static uint64_t choose_request(void)
{
	const uint64_t next = first_unfinished();

	if (mishap())
		return roll(2) ? next - 1 - roll(4 * MOST_DEPTH)
			       : model.tail + roll(4 * MOST_DEPTH);
	if (model.selective || !model.ordered || mishap())
		return next + roll((unsigned)min_size(model.tail - next, 6));
	return next;
}

static int make_completion(struct ibv_wc *wc)
{
	const uint64_t n = choose_request();

	*wc = (struct ibv_wc){ .wr_id = ring_wr_id(rings, model.first + n),
			       .opcode = model.is_receive ? IBV_WC_RECV : IBV_WC_RDMA_WRITE,
			       .byte_len = 100 + roll(100) };
	if (mishap()) {
		wc->status = roll(2) ? IBV_WC_WR_FLUSH_ERR : IBV_WC_REM_ACCESS_ERR;
		wc->vendor_err = roll(256);
		wc->opcode = IBV_WC_BIND_MW; /* it is undefined */
	}
	if (!mishap())
		return enter_in_model(n, wc);
	/* That of another queue, or of another kind. */
	wc->wr_id ^= UINT64_C(1) << roll(RING_SEQ_SHIFT);
	return RING_STALE;
}

static void complete(void)
{
	struct ibv_wc wc[MOST_COMPLETIONS];
	int outcomes[MOST_COMPLETIONS];
	const struct ibv_wc *const end = wc + 1 + roll(MOST_COMPLETIONS);

	for (int i = 0; wc + i != end; i++) {
		outcomes[i] = make_completion(&wc[i]);
		expect_eq(ibal__ring_complete(&rings[SINGLY], &wc[i]), outcomes[i]);
	}
	for (const struct ibv_wc *at = wc; at != end;) {
		const bool is_next =
			at->status == IBV_WC_SUCCESS && ring_is_next(&rings[IN_RUNS], at->wr_id);
		const struct ibv_wc *const next =
			ring_complete_run(&rings[IN_RUNS], at, end, at->wr_id & WR_ID_RECV);

		expect(!is_next || next != at);
		if (next == at) {
			expect_eq(ibal__ring_complete(&rings[IN_RUNS], at), outcomes[at - wc]);
			at++;
		}
		for (; at < next; at++)
			expect_eq(outcomes[at - wc], IBV_WC_SUCCESS);
	}
}

/* The success of one send, as the first completion of a poll. */
static void skip_to(void)
{
	const uint64_t n = choose_request(), wr_id = ring_wr_id(rings, model.first + n);
	const uint64_t to_wrap = ring_until_wrap(rings, model.first + model.head);
	const struct ibv_wc wc = { .wr_id = wr_id };
	bool fits = model.ordered && n >= model.head && n < model.tail &&
		    n - model.head < to_wrap && !requests[n].silent;

	if (!model.selective)
		return;
	for (uint64_t i = model.head; i < model.tail; i++)
		fits &= !requests[i].finished && (i >= n || requests[i].silent);
	for (int i = 0; i < RINGS; i++) {
		const bool skips = fits && !ring_is_in_callback(&rings[i]);

		expect_eq(ring_skip_to(&rings[i], wr_id), skips);
		if (!skips)
			continue;
		expect(ring_is_next(&rings[i], wr_id));
		expect_eq(rings[i].retired - model.first, n);
		rings[i].done++;
	}
	if (fits && rings->done != rings->head) {
		enter_in_model(n, &wc);
		model.head = n;
	}
}

static void flush_from(uint64_t from)
{
	for (uint64_t n = from; n < model.tail; n++) {
		if (!requests[n].finished)
			fail_request(n, IBV_WC_WR_FLUSH_ERR, 0);
	}
	for (int i = 0; i < RINGS; i++)
		ibal__ring_flush(&rings[i], model.first + from);
}

static void flush(void)
{
	flush_from(model.head + roll((unsigned)(model.tail - model.head) + 1));
}

static void flush_and_void(void)
{
	flush_from(model.head);
	for (uint64_t n = model.head; n < model.tail; n++) {
		if (!requests[n].silent && requests[n].status == IBV_WC_SUCCESS)
			fail_request(n, IBV_WC_WR_FLUSH_ERR, 0);
	}
	for (int i = 0; i < RINGS; i++)
		ibal__ring_void(&rings[i]);
}

/* A silent send leaves without a word only if it has succeeded. */
static void pass_silent(uint64_t end)
{
	for (; model.head < end && !is_reported(model.head); model.head++)
		expect(requests[model.head].vouched_for);
}

static void skip_silent(void)
{
	if (!model.selective)
		return;
	pass_silent(first_unfinished());
	for (int i = 0; i < RINGS; i++)
		ring_skip_silent(&rings[i]);
}

static void lend(void)
{
	const unsigned room = roll(3) ? 1 + roll(2 * BATCH) : 1;
	const uint64_t ready = first_unfinished() - model.head;
	const uint64_t to_wrap = rings->mask + 1 - ((model.first + model.head) & rings->mask);

	if (model.selective || !ready)
		return;
	for (int i = 0; i < RINGS; i++) {
		in_place.count = 1;
		in_place.wc[i] =
			room == 1 ? ring_take_one(&rings[i])
				  : ring_take_in_place(&rings[i], (int)room, &in_place.count);
		expect_eq(in_place.count, min_size(min_size(ready, min_u32(room, BATCH)), to_wrap));
	}
	in_place.from = model.head;
	model.head += (uint64_t)in_place.count;
}

static void take(void)
{
	const unsigned ready = (unsigned)(first_unfinished() - model.head);
	const uint64_t end = model.head + ready;
	const int room = 1 + (int)roll(BATCH);
	uint64_t due[BATCH];
	int count = 0;

	if (!ready)
		return;
	in_place.count = 0;
	while (count < room && model.head < end) {
		pass_silent(end);
		if (model.head < end)
			due[count++] = model.head++;
	}
	for (int i = 0; i < RINGS; i++) {
		struct ibv_wc wc[BATCH];
		uint64_t addrs[BATCH];

		expect_eq(ring_take(&rings[i], wc, model.traced ? addrs : NULL, room), count);
		for (int j = 0; j < count; j++) {
			expect_result(&wc[j], due[j]);
			expect(!model.traced || addrs[j] == due[j]);
		}
	}
}

static void set_up(void)
{
	/* At 16 and 48 the ring is longer than its depth by exactly one batch. */
	static const uint32_t depths[] = { 1, 2, 7, 16, 17, 32, MOST_DEPTH };
	static const uint32_t mishaps[] = { 0, 2, 20 };

	model = (struct model){ 0 };
	model.is_receive = !roll(3);
	model.selective = !model.is_receive && roll(2);
	model.ordered = roll(4);
	model.traced = roll(2);
	model.depth = depths[roll(ARRAY_SIZE(depths))];
	model.mishaps = mishaps[roll(ARRAY_SIZE(mishaps))];
	model.index = roll(2) ? 1 + roll(8) : RING_MAX_QUEUES - 1;
	model.first = roll(3) * SEQ_WRAP;
	model.first -= model.first ? roll(4 * model.depth) : 0;
	in_place.count = 0;
	for (int i = 0; i < RINGS; i++) {
		rings[i] = (struct ring){ 0 };
		expect_eq(ibal__ring_init(&rings[i], model.depth, model.ordered, &slabs), 0);
		ibal__ring_start(&rings[i], model.is_receive ? WR_ID_RECV : WR_ID_SEND, model.index,
				 model.first);
		ibal__ring_label(&rings[i], QP_NUM);
	}
}

static void game(void)
{
	static const struct move moves[] = {
		MOVE(post, 25),		 MOVE(complete, 45), MOVE(lend, 15),
		MOVE(take, 8),		 MOVE(flush, 2),     MOVE(skip_silent, 8),
		MOVE(flush_and_void, 1), MOVE(retire, 15),   MOVE(post_and_retract, 4),
		MOVE(skip_to, 15),
	};

	set_up();
	for (unsigned i = 0; i < MOVES; i++) {
		make_move(moves, ARRAY_SIZE(moves));
		expect_agreement();
	}
	flush_from(model.head);
	while (model.head < model.tail)
		take();
	expect_agreement();
	for (int i = 0; i < RINGS; i++)
		ibal__ring_free(&rings[i]);
}

TEST_WITH_TIMEOUT(a_ring_gives_what_the_model_says_for_any_completions, 60)
{
	play(game, 5000);
}
