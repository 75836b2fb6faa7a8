#include "al/core/slot.h"

#include <pthread.h>
#include <sys/mman.h>

struct slot *_Atomic ibal__slot_chunks[SLOT_CHUNKS];

/*
 * A chunk can never be unmapped, since any thread may be testing a stale handle against it. The
 * first is static, so that most plug-ins leave nothing behind when they are unloaded.
 */
static struct slot first_chunk[SLOT_CHUNK_SIZE];

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot *free_slots;
static uint32_t slots_made;

static uint64_t make_word(uint64_t generation, unsigned tag)
{
	return generation << 36 | (uint64_t)tag << 32;
}

static ibal_obj_t make_handle(const struct slot *slot, uint64_t word)
{
	return word >> 36 << SLOT_INDEX_BITS | slot->index;
}

int ibal__slot_get_closing(struct slot *slot, ibal_obj_t handle, bool pinned)
{
	uint64_t word = load_relaxed(&slot->word);

	do {
		if (word_state(word, handle) != SLOT_CLOSING || !(pinned || (uint32_t)word))
			return -ESTALE;
		if ((uint32_t)word == SLOT_MAX_REFS)
			return -EOVERFLOW;
	} while (!atomic_compare_exchange_weak(&slot->word, &word, word + 1));
	return 0;
}

ibal_obj_t ibal__slot_closing_handle(const struct slot *slot)
{
	uint64_t word = atomic_load(&slot->word);

	return (word >> 32 & SLOT_STATE_MASK) == SLOT_CLOSING ? make_handle(slot, word) : 0;
}

bool ibal__slot_outlived(ibal_obj_t handle)
{
	const struct slot *slot = slot_of(handle);
	uint64_t generation = handle >> SLOT_INDEX_BITS, word;

	if (!slot || !generation)
		return false;
	word = atomic_load(&slot->word);
	return generation < word >> 36 || (generation == word >> 36 && !word_state(word, handle));
}

/*
 * A value that matches no gate_key() of this slot: neither its handles nor their complements have
 * these low bits.
 */
static uint64_t closed_gate(uint32_t index)
{
	return index ^ 1;
}

static int make_slot(void)
{
	struct slot *chunk;

	if (slots_made == SLOT_LIMIT)
		return -ENOSPC;
	if (slots_made % SLOT_CHUNK_SIZE == 0) {
		chunk = !slots_made ? first_chunk
				    : mmap(NULL, sizeof(first_chunk), PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		if (chunk == MAP_FAILED)
			return -ENOMEM;
		/* A gate of zero is closed too, except in the table's first and last slots. */
		if (!slots_made)
			store_relaxed(&chunk->gate, closed_gate(0));
		if (slots_made + SLOT_CHUNK_SIZE == SLOT_LIMIT)
			store_relaxed(&chunk[SLOT_CHUNK_SIZE - 1].gate,
				      closed_gate(SLOT_LIMIT - 1));
		store_release(&ibal__slot_chunks[slots_made / SLOT_CHUNK_SIZE], chunk);
	}
	free_slots = slot_of(slots_made);
	free_slots->index = slots_made++;
	return 0;
}

/* A free slot's word keeps the last generation that was issued. */
int ibal__slot_take(struct instance *instance, struct slot **slot, ibal_obj_t *handle)
{
	int err;

	ibal__slots_lock();
	err = free_slots ? 0 : make_slot();
	if (!err) {
		uint64_t word = make_word((load_relaxed(&free_slots->word) >> 36) + 1, SLOT_NEW);

		*slot = free_slots;
		*handle = make_handle(free_slots, word);
		store_relaxed(&free_slots->instance, instance);
		store_release(&free_slots->word, word);
		free_slots = free_slots->next_free;
	}
	ibal__slots_unlock();
	return err;
}

/* Sequentially consistent: a counted pin raises its count and then reads this word. */
static void change_state(struct slot *slot, enum slot_state from, enum slot_state to)
{
	atomic_fetch_add(&slot->word, (uint64_t)(to - from) << 32);
}

void ibal__slot_open(struct slot *slot, ibal_obj_t handle, enum pin_mode mode)
{
	change_state(slot, SLOT_NEW, SLOT_LIVE);
	store_release(&slot->gate, gate_key(handle, mode));
}

void ibal__slot_advance(struct slot *slot, enum slot_state from, enum slot_state to)
{
	/* Sequentially consistent: a fenced pin writes its entry and then reads the gate. */
	if (from == SLOT_LIVE)
		atomic_store(&slot->gate, closed_gate(slot->index));
	change_state(slot, from, to);
}

bool ibal__slot_begin_teardown(struct slot *slot)
{
	uint64_t unreferenced = load_relaxed(&slot->word) >> 32 << 32;

	return atomic_compare_exchange_strong(&slot->word, &unreferenced,
					      unreferenced +
						      make_word(0, SLOT_TEARDOWN - SLOT_CLOSING));
}

void ibal__slot_free(struct slot *slot)
{
	uint64_t generation = load_relaxed(&slot->word) >> 36;

	ibal__slots_lock();
	store_release(&slot->word, make_word(generation, SLOT_FREE));
	store_relaxed(&slot->instance, NULL);
	slot->state = NULL;
	slot->context = NULL;
	/* A slot that has run out of generations is retired, so that no handle is issued twice. */
	if (generation < SLOT_LAST_GENERATION) {
		slot->next_free = free_slots;
		free_slots = slot;
	}
	ibal__slots_unlock();
}

void ibal__slots_lock(void)
{
	pthread_mutex_lock(&table_lock);
}

void ibal__slots_unlock(void)
{
	pthread_mutex_unlock(&table_lock);
}

void ibal__slots_forget(void)
{
	uint32_t chunks = (slots_made + SLOT_CHUNK_SIZE - 1) / SLOT_CHUNK_SIZE;

	for (uint32_t i = 0; i < chunks; i++)
		store_relaxed(&ibal__slot_chunks[i], NULL);
	slots_made = chunks * SLOT_CHUNK_SIZE;
	free_slots = NULL;
}

#ifdef IBAL_TEST_HOOKS
void ibal__slot_age_next(uint32_t generation)
{
	ibal__slots_lock();
	if (free_slots || !make_slot())
		store_release(&free_slots->word, make_word(generation, SLOT_FREE));
	ibal__slots_unlock();
}
#endif
