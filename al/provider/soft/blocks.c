#include "al/provider/soft/blocks.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define IDLE_MS 1000
/* Freeing a block takes tens of microseconds, and the dispatcher has other work. */
#define FREED_PER_RUN 16

/* free() alone keeps the pages resident, unless the block has its own mapping or ends the heap. */
static void free_block(void *block)
{
	const size_t page = (size_t)sysconf(_SC_PAGESIZE);
	const size_t lead = page - (uintptr_t)block % page;

	madvise((char *)block + lead, (SOFT_BLOCK_SIZE - lead) / page * page, MADV_DONTNEED);
	free(block);
}

static void free_all(struct list *list)
{
	for (struct list *block = list_pop(list); block; block = list_pop(list))
		free_block(block);
}

static void free_unneeded(void *arg, unsigned reasons)
{
	struct soft_blocks *blocks = arg;
	struct list freed;
	int delay_ms = 0;

	(void)reasons;
	list_init(&freed);
	lock_acquire(&blocks->lock);
	for (int i = 0; i < FREED_PER_RUN && blocks->unneeded; i++) {
		struct list *coldest = blocks->spare.prev;

		list_remove(coldest);
		list_append(&freed, coldest);
		blocks->unneeded--;
		blocks->count--;
	}
	if (!blocks->unneeded) {
		blocks->unneeded = blocks->count;
		delay_ms = blocks->count ? IDLE_MS : -1;
	}
	blocks->timer_set = delay_ms >= 0;
	lock_release(&blocks->lock);
	if (delay_ms >= 0)
		ibal_task_set_timer(&blocks->timer, delay_ms);
	free_all(&freed);
}

void ibal__soft_blocks_init(struct soft_blocks *blocks, void *object)
{
	list_init(&blocks->spare);
	ibal_task_init(&blocks->timer, object, IBAL_TASK_WHILE_CLOSING, free_unneeded, blocks);
}

void ibal__soft_blocks_destroy(struct soft_blocks *blocks)
{
	free_all(&blocks->spare);
}

void *ibal__soft_block_borrow(struct soft_blocks *blocks)
{
	struct list *block;

	lock_acquire(&blocks->lock);
	block = list_pop(&blocks->spare);
	blocks->count -= block != NULL;
	blocks->unneeded = min_u32(blocks->unneeded, blocks->count);
	lock_release(&blocks->lock);
	return likely(block) ? block : malloc(SOFT_BLOCK_SIZE);
}

void ibal__soft_block_return(struct soft_blocks *blocks, void *block)
{
	bool timer_was_set;

	lock_acquire(&blocks->lock);
	list_prepend(&blocks->spare, block);
	blocks->count++;
	timer_was_set = blocks->timer_set;
	blocks->timer_set = true;
	lock_release(&blocks->lock);
	if (unlikely(!timer_was_set))
		ibal_task_set_timer(&blocks->timer, IDLE_MS);
}
