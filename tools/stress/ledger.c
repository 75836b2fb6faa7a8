/*
 * Checks that each request completes once and in order, and that its buffer is not touched
 * afterwards.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/ledger.h"

/* A wr_id is the record's address, plus a use count in the low bits that alignment leaves free. */
#define LAP_MASK ((uint64_t) _Alignof(struct request) - 1)
#define POISON 0xdb
#define POISONED_BYTES 64

static _Noreturn void fail_request(const struct request *request, const char *what)
{
	const struct node *owner = request->lane->queue->owner;

	fail("%s %#llx: request %p (completion opcode %d) %s", owner->kind->name,
	     (unsigned long long)owner->handle.obj, (const void *)request, request->opcode, what);
}

static void check_poison(const struct request *request)
{
	for (unsigned i = 0; request->slot_poisoned && i < POISONED_BYTES; i++)
		if (request->slot[i] != POISON)
			fail_request(request, "had its buffer written after it came back");
}

void queue_init(struct queue *queue, struct node *owner, uint8_t *memory, bool ordered)
{
	queue->owner = owner;
	queue->ordered = ordered;
	for (struct lane *lane = queue->lanes; lane < queue->lanes + LANES; lane++) {
		lane->queue = queue;
		for (unsigned i = 0; i < LANE_DEPTH; i++, memory += SLOT_SIZE) {
			lane->requests[i].lane = lane;
			lane->requests[i].slot = memory;
		}
	}
}

void queue_finish(struct queue *queue)
{
	for (struct lane *lane = queue->lanes; lane < queue->lanes + LANES; lane++) {
		for (unsigned i = 0; i < LANE_DEPTH; i++) {
			struct request *request = &lane->requests[i];

			check_poison(request);
			if (request->id && !request->silent)
				fail_request(request, "never came back");
			free(request->work);
		}
	}
}

struct lane *lane_take(struct queue *queue)
{
	for (unsigned i = random_below(LANES);; i++) {
		struct lane *lane = &queue->lanes[i % LANES];

		if (!atomic_exchange(&lane->taken, true))
			return lane;
		if (i >= 2 * LANES)
			yield_or_sleep();
	}
}

void lane_give(struct lane *lane)
{
	lane->taken = false;
}

unsigned lane_room(struct lane *lane)
{
	unsigned room = 0;

	/* An SRQ's buffers come back in any order, so step over those that are still out. */
	for (unsigned i = 0; !lane->queue->ordered && i < LANE_DEPTH; i++)
		if (lane->requests[lane->posted % LANE_DEPTH].id)
			lane->posted++;
	while (room < LANE_DEPTH && !lane->requests[(lane->posted + room) % LANE_DEPTH].id)
		room++;
	return room;
}

struct request *lane_book(struct lane *lane)
{
	struct request *request = &lane->requests[lane->posted % LANE_DEPTH];
	uint64_t lap = (lane->posted++ / LANE_DEPTH) & LAP_MASK;

	check_poison(request);
	request->slot_poisoned = false;
	request->silent = false;
	request->buffer = request->slot;
	request->work = allocate(sizeof(*request->work));
	atomic_store_explicit(&request->id, (uintptr_t)request | lap, memory_order_relaxed);
	atomic_fetch_add_explicit(&lane->queue->outstanding, 1, memory_order_relaxed);
	return request;
}

void lane_unbook(struct request *request)
{
	if (!request->id)
		fail_request(request, "was refused, yet came back");
	request->lane->posted--;
	request_release(request);
}

struct request *request_find(const struct ibv_wc *wc)
{
	struct request *request = (struct request *)(uintptr_t)(wc->wr_id & ~LAP_MASK);

	if (!request || atomic_load_explicit(&request->id, memory_order_relaxed) != wc->wr_id)
		fail("wr_id %#llx came back (%s), but is not out: it was returned or refused before",
		     (unsigned long long)wc->wr_id, ibv_wc_status_str(wc->status));
	node_check(request->lane->queue->owner);
	return request;
}

static void check_turn(struct request *request)
{
	struct lane *lane = request->lane;

	for (;;) {
		struct request *oldest = &lane->requests[lane->returned++ % LANE_DEPTH];

		if (oldest == request)
			return;
		if (!oldest->id || !oldest->silent)
			fail_request(request, "came back before one that was posted earlier");
		request_release(oldest);
	}
}

void request_returned(struct request *request, const struct ibv_wc *wc)
{
	bool success = wc->status == IBV_WC_SUCCESS;

	if (request->lane->queue->ordered)
		check_turn(request);
	if (wc->opcode != request->opcode)
		fail_request(request, "came back with another opcode");
	if (success && request->silent)
		fail_request(request, "was unsignaled and succeeded, yet came back");
	tally(TALLY_REQUESTS, 1);
}

void request_release(struct request *request)
{
	/*
	 * If the device were still reading the buffer, it would send this, and the receiver would
	 * notice.
	 */
	memset(request->slot, POISON, POISONED_BYTES);
	request->slot_poisoned = true;
	if (request->region) {
		node_check(request->region);
		if (!atomic_exchange(&request->region->in_use, false))
			fail_request(request, "outlived its MR");
		request->region = NULL;
	}
	explicit_bzero(request->work, sizeof(*request->work));
	free(request->work);
	request->work = NULL;
	atomic_fetch_sub_explicit(&request->lane->queue->outstanding, 1, memory_order_relaxed);
	if (!atomic_exchange(&request->id, 0))
		fail_request(request, "came back on two threads at once");
}
