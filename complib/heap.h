/* An intrusive min-heap (a pairing heap), so that adding never allocates. Zero is empty. */
#ifndef COMPLIB_HEAP_H
#define COMPLIB_HEAP_H

#include <stdbool.h>
#include <stdint.h>

struct heap_node {
	uint64_t key;
	struct heap_node *child, *next;
	/* the previous sibling, else the parent; NULL at the top, or if not in a heap */
	struct heap_node *prev;
};

struct heap {
	struct heap_node *top; /* the least key */
};

static inline bool heap_has(const struct heap *heap, const struct heap_node *node)
{
	return heap->top == node || node->prev;
}

void ibal__heap_add(struct heap *heap, struct heap_node *node, uint64_t key);
/* Harmless on a node that is zeroed or already removed. */
void ibal__heap_remove(struct heap *heap, struct heap_node *node);

#endif
