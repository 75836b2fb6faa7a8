/*
 * A device's pool of large buffers. A connection takes a block only while it has bytes to send or
 * parse, so an idle connection has none, and a busy one makes no allocations. Blocks that have been
 * unused for a second are returned to the system.
 */
#ifndef AL_PROVIDER_SOFT_BLOCKS_H
#define AL_PROVIDER_SOFT_BLOCKS_H

#include <ibal/class.h>

#include "complib/list.h"
#include "complib/lock.h"

/* Four of iWARP's longest frames: few system calls, and still in the processor's cache. */
#define SOFT_BLOCK_SIZE ((size_t)4 * 65544)

struct soft_blocks {
	struct lock lock;  /* innermost */
	struct list spare; /* LIFO, so that the block reused is the likeliest to be in cache */
	uint32_t count;
	uint32_t unneeded; /* the lowest that count has been since the timer was set */
	bool timer_set;
	struct ibal_task timer;
};

/* blocks is all zeros. object is the state of the object that the timer belongs to. */
void ibal__soft_blocks_init(struct soft_blocks *blocks, void *object);
void ibal__soft_blocks_destroy(struct soft_blocks *blocks);

/* NULL: out of memory. */
void *ibal__soft_block_borrow(struct soft_blocks *blocks);
void ibal__soft_block_return(struct soft_blocks *blocks, void *block);

#endif
