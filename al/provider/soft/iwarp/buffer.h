/*
 * A private buffer in which frames are built and checked. Its memory is a block from the device's
 * pool.
 */
#ifndef AL_PROVIDER_SOFT_IWARP_BUFFER_H
#define AL_PROVIDER_SOFT_IWARP_BUFFER_H

#include "al/provider/soft/iwarp/mpa.h"
#include "al/provider/soft/soft.h"

#define IWARP_BUFFER_SIZE SOFT_BLOCK_SIZE
_Static_assert(IWARP_BUFFER_SIZE == (size_t)4 * MPA_FRAME_MAX, "a block is four whole frames");

struct iwarp_buffer {
	uint8_t *block;
	size_t start, end; /* the range of valid bytes */
};

static inline size_t iwarp_buffer_count(const struct iwarp_buffer *buffer)
{
	return buffer->end - buffer->start;
}

/* Allocates the buffer's block, unless it has one. Returns false if out of memory. */
static inline bool iwarp_buffer_borrow(struct iwarp_buffer *buffer, struct soft_dev *dev)
{
	if (!buffer->block)
		buffer->block = ibal__soft_block_borrow(&dev->blocks);
	return buffer->block;
}

/* Compacts the buffer if necessary, so that a frame of maximum size fits from "start". */
static inline void iwarp_buffer_make_room(struct iwarp_buffer *buffer)
{
	size_t count = iwarp_buffer_count(buffer);

	if (buffer->start + MPA_FRAME_MAX <= IWARP_BUFFER_SIZE)
		return;
	memmove(buffer->block, buffer->block + buffer->start, count);
	buffer->start = 0;
	buffer->end = count;
}

/* Empties the buffer, and gives back its block if it has one. */
static inline void iwarp_buffer_return(struct iwarp_buffer *buffer, struct soft_dev *dev)
{
	if (buffer->block)
		ibal__soft_block_return(&dev->blocks, buffer->block);
	*buffer = (struct iwarp_buffer){ 0 };
}

#endif
