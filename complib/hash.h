/*
 * An intrusive hash table with 64-bit keys. Adding cannot fail: without memory to grow, the chains
 * just get longer. Zero is empty, and an empty table holds no memory.
 */
#ifndef COMPLIB_HASH_H
#define COMPLIB_HASH_H

#include <stddef.h>
#include <stdint.h>

struct hash_node {
	struct hash_node *next;
	uint64_t key;
};

struct hash {
	struct hash_node **buckets; /* NULL while "only" is the single bucket */
	struct hash_node *only;
	size_t mask, count;
};

/* Spreads keys that differ in any bits over the low bits of the result. */
static inline size_t hash_mix(uint64_t key)
{
	return (size_t)((key * UINT64_C(0x9e3779b97f4a7c15)) >> 32);
}

/* Any one node with that key, or NULL. */
static inline struct hash_node *hash_find(const struct hash *hash, uint64_t key)
{
	struct hash_node *node =
		hash->buckets ? hash->buckets[hash_mix(key) & hash->mask] : hash->only;

	while (node && node->key != key)
		node = node->next;
	return node;
}

void ibal__hash_add(struct hash *hash, struct hash_node *node, uint64_t key);
/* Harmless on a node that is not in the table. */
void ibal__hash_remove(struct hash *hash, struct hash_node *node);

#endif
