/*
 * The request records of an SRQ. Its buffers complete in any order, so the records come from a free
 * list, and the device's wr_id contains the record's index. Records never move in memory. The
 * caller does the locking.
 */
#ifndef AL_REQUEST_FREE_LIST_H
#define AL_REQUEST_FREE_LIST_H

#include "al/request/record.h"
#include "complib/list.h"

#define FREE_LIST_INDEX_BITS 24
#define FREE_LIST_MAX (UINT32_C(1) << FREE_LIST_INDEX_BITS)

struct shared_record {
	struct ibv_wc record;
	uint64_t addr;	  /* of the first SGE, if the queue is traced */
	struct list link; /* for free_list.free, and the SRQ's own lists */
	/* The wr_id given to the device, or 0 if the device does not have the buffer. */
	_Atomic uint64_t wr_id;
	uint64_t seq;
	uint32_t index;
	bool starts_block, in_doubt;
	uint16_t key_count;
	void *keys[]; /* one for each SGE */
};

struct free_list {
	struct shared_record **by_index;
	uint32_t count, capacity;
	size_t record_size;
	struct list free;
};

static inline struct shared_record *shared_record_at(const struct list *link)
{
	return container_of(link, struct shared_record, link);
}

static ALWAYS_INLINE struct shared_record *shared_record_of(struct ibv_wc *record)
{
	return container_of(record, struct shared_record, record);
}

/* Resets what a post does not always write. */
static ALWAYS_INLINE struct ibv_wc *shared_record_begin(struct shared_record *record)
{
	record->key_count = 0;
	record->addr = 0;
	record->record.qp_num = 0;
	return &record->record;
}

/* Sets the record's sequence number, and returns the wr_id by which free_list_find() finds it. */
static ALWAYS_INLINE uint64_t shared_record_issue(struct shared_record *record, uint64_t seq)
{
	const uint64_t wr_id =
		(seq << FREE_LIST_INDEX_BITS | record->index) << WR_ID_KIND_BITS | WR_ID_SHARED;

	record->seq = seq;
	store_release(&record->wr_id, wr_id);
	return wr_id;
}

/* The record that a completion refers to, or NULL if the completion is a duplicate or stale. */
static ALWAYS_INLINE struct shared_record *free_list_find(const struct free_list *list,
							  uint64_t wr_id)
{
	const uint32_t index = (uint32_t)(wr_id >> WR_ID_KIND_BITS) % FREE_LIST_MAX;
	struct shared_record *record = likely(index < list->count) ? list->by_index[index] : NULL;

	return likely(record && load_acquire(&record->wr_id) == wr_id) ? record : NULL;
}

void ibal__free_list_init(struct free_list *list, uint32_t max_sge);
/* Adds count free records. -ENOMEM, also past FREE_LIST_MAX. */
int ibal__free_list_grow(struct free_list *list, uint32_t count);
void ibal__free_list_free(struct free_list *list);

#endif
