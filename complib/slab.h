/*
 * A slab allocator: it keeps blocks of one size and kind side by side, in chunks from malloc().
 * Each block starts a cache line, and their spacing is an odd number of lines, so that the same
 * field of many blocks spreads over all the sets of a cache. A chunk is freed with its last block.
 */
#ifndef COMPLIB_SLAB_H
#define COMPLIB_SLAB_H

#include <stddef.h>

#include "complib/hash.h"
#include "complib/lock.h"

/* Zero is empty, and an empty one holds no memory. Any thread may use it. */
struct slabs {
	struct lock lock;
	struct hash by_kind;
	/* A chunk has no more blocks than fit in so many bytes, but at least one. */
	size_t chunk_limit;
};

/* Zeroed memory, or NULL. Only blocks of the same kind, which is below 64, share a chunk. */
void *ibal__slab_alloc(struct slabs *slabs, unsigned kind, size_t size);
/* Harmless on NULL. */
void ibal__slab_free(void *block);

#endif
