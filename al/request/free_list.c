#include "al/request/free_list.h"

#include <errno.h>
#include <stdlib.h>

void ibal__free_list_init(struct free_list *list, uint32_t max_sge)
{
	*list = (struct free_list){
		.record_size = sizeof(struct shared_record) + max_sge * sizeof(void *),
	};
	list_init(&list->free);
}

static int widen_index(struct free_list *list, uint32_t needed)
{
	const uint32_t capacity = max_u32(needed, 2 * list->capacity);
	struct shared_record **wider = realloc(list->by_index, capacity * sizeof(*wider));

	if (!wider)
		return -ENOMEM;
	list->by_index = wider;
	list->capacity = capacity;
	return 0;
}

int ibal__free_list_grow(struct free_list *list, uint32_t count)
{
	struct shared_record *record;

	if (!count || count > FREE_LIST_MAX - list->count)
		return -ENOMEM;
	if (list->count + count > list->capacity && widen_index(list, list->count + count))
		return -ENOMEM;
	record = calloc(count, list->record_size);
	if (!record)
		return -ENOMEM;
	record->starts_block = true;
	while (count--) {
		record->record.opcode = IBV_WC_RECV;
		record->index = list->count;
		list->by_index[list->count++] = record;
		list_append(&list->free, &record->link);
		record = (void *)((char *)record + list->record_size);
	}
	return 0;
}

void ibal__free_list_free(struct free_list *list)
{
	/* Backwards, so that a block goes only after its other records have been read. */
	while (list->count) {
		struct shared_record *record = list->by_index[--list->count];

		if (record->starts_block)
			free(record);
	}
	free(list->by_index);
}
