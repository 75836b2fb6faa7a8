/*
 * The records of an SRQ. Its buffers come back in any order, so the records come from a free list,
 * and the device's wr_id has the record's index. Records never move. There is no lock here.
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
	struct list link; /* it is always on one list, of the free list's user or the one below */
	/* The device's, or 0 if the device does not have the buffer. */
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

/* A free record may have the result of its last request, which a success does not overwrite. */
static ALWAYS_INLINE struct ibv_wc *shared_record_begin(struct shared_record *record)
{
	record->key_count = 0;
	record->addr = 0;
	record->record.status = IBV_WC_SUCCESS;
	record->record.vendor_err = record->record.qp_num = 0;
	return &record->record;
}

/* Gives the record its number, and returns the wr_id under which free_list_find() finds it. */
static ALWAYS_INLINE uint64_t shared_record_issue(struct shared_record *record, uint64_t seq)
{
	const uint64_t wr_id =
		(seq << FREE_LIST_INDEX_BITS | record->index) << WR_ID_KIND_BITS | WR_ID_SHARED;

	record->seq = seq;
	store_relaxed(&record->wr_id, wr_id);
	return wr_id;
}

/* The record that a completion is for, or NULL if the completion is doubled or late. */
static ALWAYS_INLINE struct shared_record *free_list_find(const struct free_list *list,
							  uint64_t wr_id)
{
	const uint32_t index = (uint32_t)(wr_id >> WR_ID_KIND_BITS) % FREE_LIST_MAX;
	struct shared_record *record = likely(index < list->count) ? list->by_index[index] : NULL;

	return likely(record && load_relaxed(&record->wr_id) == wr_id) ? record : NULL;
}

void ibal__free_list_init(struct free_list *list, uint32_t max_sge);
/* Adds count free records. -ENOMEM, also past FREE_LIST_MAX. */
int ibal__free_list_grow(struct free_list *list, uint32_t count);
void ibal__free_list_free(struct free_list *list);

#endif
