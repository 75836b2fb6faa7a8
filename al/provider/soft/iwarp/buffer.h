/*
 * The private memory in which frames are built and checked. A connection borrows a block from its
 * device only while it has bytes in hand, so an idle one holds none and a busy one allocates none.
 */
#ifndef AL_PROVIDER_SOFT_IWARP_BUFFER_H
#define AL_PROVIDER_SOFT_IWARP_BUFFER_H

#include "al/provider/soft/iwarp/mpa.h"
#include "al/provider/soft/soft.h"

/* Four of the longest frames: few system calls, and still in the processor's cache. */
#define IWARP_BUFFER_SIZE ((size_t)4 * MPA_FRAME_MAX)

struct iwarp_buffer {
	uint8_t *block;
	size_t start, end; /* of the bytes in hand */
};

static inline size_t iwarp_buffer_count(const struct iwarp_buffer *buffer)
{
	return buffer->end - buffer->start;
}

/* Gives the buffer a block unless it has one. false: out of memory. */
bool ibal__iwarp_buffer_borrow(struct iwarp_buffer *buffer, struct soft_dev *dev);
/* Empties the buffer, and gives back its block if it has one. */
void ibal__iwarp_buffer_return(struct iwarp_buffer *buffer, struct soft_dev *dev);

#endif
