#include "complib/slab.h"

#include <stdlib.h>
#include <string.h>

#include "complib/list.h"

/* The blocks of one size and kind. */
struct slab {
	struct hash_node by_kind;
	struct slabs *slabs;
	struct list chunks; /* those with a free block come first */
	size_t used;
};

struct chunk {
	struct list link;
	struct slab *slab;
	struct header *free;
	size_t used;
};

/* It lies just before its block. */
struct header {
	union {
		struct chunk *chunk;
		struct header *next_free;
	};
};

/* Each chunk doubles the slab, up to the limit, so a few blocks waste little. */
static struct chunk *add_chunk(struct slab *slab, size_t stride)
{
	const size_t fitting = min_size(slab->used, slab->slabs->chunk_limit / stride);
	size_t count = fitting ? fitting : 1;
	struct chunk *chunk = malloc(sizeof(*chunk) + CACHE_LINE + count * stride);
	char *first;

	if (!chunk)
		return NULL;
	*chunk = (struct chunk){ .slab = slab };
	first = (char *)(chunk + 1) + sizeof(struct header);
	first += -(uintptr_t)first % CACHE_LINE;
	while (count--) {
		struct header *header = (struct header *)(void *)(first + count * stride) - 1;

		header->next_free = chunk->free;
		chunk->free = header;
	}
	list_prepend(&slab->chunks, &chunk->link);
	return chunk;
}

static struct slab *find_or_add(struct slabs *slabs, uint64_t key)
{
	struct hash_node *node = hash_find(&slabs->by_kind, key);
	struct slab *slab = node ? container_of(node, struct slab, by_kind) : malloc(sizeof(*slab));

	if (slab && !node) {
		*slab = (struct slab){ .slabs = slabs };
		list_init(&slab->chunks);
		ibal__hash_add(&slabs->by_kind, &slab->by_kind, key);
	}
	return slab;
}

static void drop_if_unused(struct slab *slab)
{
	if (slab->used)
		return;
	ibal__hash_remove(&slab->slabs->by_kind, &slab->by_kind);
	free(slab);
}

static void *take_block(struct slab *slab, size_t stride)
{
	struct chunk *chunk = container_of(slab->chunks.next, struct chunk, link);
	struct header *header;

	if (list_empty(&slab->chunks) || !chunk->free)
		chunk = add_chunk(slab, stride);
	if (!chunk) {
		drop_if_unused(slab);
		return NULL;
	}
	header = chunk->free;
	chunk->free = header->next_free;
	header->chunk = chunk;
	chunk->used++;
	slab->used++;
	if (!chunk->free) {
		list_remove(&chunk->link);
		list_append(&slab->chunks, &chunk->link);
	}
	return header + 1;
}

void *ibal__slab_alloc(struct slabs *slabs, unsigned kind, size_t size)
{
	const size_t stride = round_up_to_line(size + sizeof(struct header)) | CACHE_LINE;
	struct slab *slab;
	void *block;

	lock_acquire(&slabs->lock);
	slab = find_or_add(slabs, stride + kind);
	block = slab ? take_block(slab, stride) : NULL;
	lock_release(&slabs->lock);
	return block ? memset(block, 0, size) : NULL;
}

static void return_block(struct header *header)
{
	struct chunk *chunk = header->chunk;
	struct slab *slab = chunk->slab;
	struct slabs *slabs = slab->slabs;

	lock_acquire(&slabs->lock);
	header->next_free = chunk->free;
	chunk->free = header;
	list_remove(&chunk->link);
	if (--chunk->used)
		list_prepend(&slab->chunks, &chunk->link);
	else
		free(chunk);
	slab->used--;
	drop_if_unused(slab);
	lock_release(&slabs->lock);
}

void ibal__slab_free(void *block)
{
	if (block)
		return_block((struct header *)block - 1);
}
