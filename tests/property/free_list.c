/* The records of an SRQ alone: a wr_id finds its record while the device has it, and never again.
 */
#include "al/request/free_list.h"
#include "tests/property/game.h"

#define MOVES 200
#define MOST_GROWTH 8
#define SEQ_WRAP (UINT64_C(1) << (64 - FREE_LIST_INDEX_BITS - WR_ID_KIND_BITS))

/* Every buffer that the game has posted. */
static struct buffer {
	struct shared_record *record; /* NULL once it is back */
	uint64_t wr_id;
} buffers[MOVES];

static struct free_list list;
static struct model {
	uint32_t max_sge, records, out, posted;
	uint64_t first;
} model;

static void grow(void)
{
	const uint32_t count = 1 + roll(MOST_GROWTH);

	expect_eq(ibal__free_list_grow(&list, count), 0);
	model.records += count;
}

static void grow_too_far(void)
{
	expect_eq(ibal__free_list_grow(&list,
				       roll(2) ? FREE_LIST_MAX - model.records + 1 : UINT32_MAX),
		  -ENOMEM);
}

static void post(void)
{
	struct buffer *buffer = &buffers[model.posted];
	struct ibv_wc *result;

	if (model.out == model.records)
		return;
	buffer->record = shared_record_at(list_pop(&list.free));
	result = shared_record_begin(buffer->record);
	expect_eq(result->opcode, IBV_WC_RECV);
	expect_eq(buffer->record->key_count, 0);
	result->wr_id = model.posted;
	while (buffer->record->key_count < model.max_sge)
		buffer->record->keys[buffer->record->key_count++] = buffer;
	buffer->wr_id = shared_record_issue(buffer->record, model.first + model.posted++);
	expect_eq(buffer->wr_id & WR_ID_KIND_MASK, WR_ID_SHARED);
	model.out++;
}

static void complete(void)
{
	struct buffer *buffer = &buffers[roll(model.posted)];

	if (!model.posted || !buffer->record)
		return;
	if (roll(2))
		record_fail(&buffer->record->record, IBV_WC_LOC_LEN_ERR, 1);
	buffer->record->wr_id = 0;
	list_append(&list.free, &buffer->record->link);
	buffer->record = NULL;
	model.out--;
}

/* Buffers that are out differ in both index and number, so a wr_id that is one bit off is nobody's.
 */
static void complete_with_junk(void)
{
	const struct buffer *buffer = &buffers[roll(model.posted)];

	if (model.posted && buffer->record)
		expect(!free_list_find(&list, buffer->wr_id ^ UINT64_C(2) << roll(63)));
}

static void expect_agreement(void)
{
	expect_eq(list.count, model.records);
	expect_eq(list_empty(&list.free), model.out == model.records);
	for (uint32_t n = 0; n < model.posted; n++) {
		const struct shared_record *record = buffers[n].record;

		expect(free_list_find(&list, buffers[n].wr_id) == record);
		expect(!record || record->record.wr_id == n);
		for (uint32_t i = 0; record && i < model.max_sge; i++)
			expect(record->keys[i] == &buffers[n]);
	}
}

static void game(void)
{
	static const struct move moves[] = {
		MOVE(post, 30),	       MOVE(complete, 60),	     MOVE(grow, 3),
		MOVE(grow_too_far, 1), MOVE(complete_with_junk, 10),
	};

	model = (struct model){ .max_sge = roll(5) };
	model.first = roll(2) ? SEQ_WRAP - roll(20) : 0;
	ibal__free_list_init(&list, model.max_sge);
	for (unsigned i = 0; i < MOVES; i++) {
		make_move(moves, ARRAY_SIZE(moves));
		expect_agreement();
	}
	ibal__free_list_free(&list);
}

TEST_WITH_TIMEOUT(a_free_list_finds_each_buffer_until_it_is_back, 60)
{
	play(game, 1000);
}
