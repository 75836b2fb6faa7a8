/*
 * Tracks which queues have outstanding requests with an lkey, so that a closing MR can wait for
 * exactly those. An AH waits in the same way, under a key that is too large to be an lkey.
 *
 * Each queue keeps a struct key_use for each key that it has posted lately, and a post only updates
 * that. One process-wide table maps a native context and a key to all of the key's uses. It knows
 * nothing of MRs or PDs, so it also works for a key that is reused, for a native that is adopted
 * twice, and for an MR that is adopted after the post.
 */
#ifndef AL_VERBS_KEYS_H
#define AL_VERBS_KEYS_H

#include <ibal/verbs.h>

#include "complib/hash.h"
#include "complib/heap.h"
#include "complib/list.h"
#include "complib/lock.h"

#define NO_KEY UINT64_MAX
#define RECENT_KEYS 8
#define KEY_HOLDER_SIZE 128

/* A one-shot callback for when a counter reaches a value. It runs under the queue's lock. */
struct waiter {
	struct heap_node node;
	void (*wake)(struct waiter *waiter);
};

/* Wakes those that wait for no more than count. */
void ibal__waiters_wake(struct heap *waiters, uint64_t count);

/* One queue's use of one key. The queue has requests that name it while last > *retired. */
struct key_use {
	struct hash_node in_cache; /* its key is the lkey */
	/*
	 * In a ring: the sequence number after the last request with the key. In an SRQ: how many
	 * requests have had it.
	 */
	_Atomic uint64_t last;
	union {
		/* a ring: "last" as it was before the post in progress */
		_Atomic uint64_t before;
		_Atomic uint64_t returned; /* an SRQ: how many of those requests have retired */
	};
	struct heap waiters; /* an SRQ: those who wait for a value of "returned" */
	struct key_cache *cache;
	struct list by_age;

	/*
	 * Under the table's lock. A key's uses form a circular list, and one of them is in the
	 * table.
	 */
	struct list same_key;
	struct hash_node in_table;
};

/* Returns false if no request of the queue names the key. Otherwise it has queued the waiter. */
typedef bool key_await_fn(struct key_use *use, struct waiter *waiter);

/* The part of a key_cache that each post reads. */
struct recent_keys {
	struct key_use *uses[RECENT_KEYS]; /* see recent_for() */
	struct key_use first;		   /* so that a queue with one MR needs no allocation */
};

/* One queue's uses, under its post lock. */
struct key_cache {
	struct recent_keys *recent;
	struct hash by_key;
	struct list by_age;
	size_t count, limit;
	const _Atomic uint64_t *retired; /* the ring's; NULL for an SRQ */
	const struct ibv_context *context;
	const void *object;
	key_await_fn *await;
};

/* Once before the table is used. -ENOMEM. */
int ibal__keys_start(void);
/* The caller has set the last four fields. most_named bounds the keys that are in use at once. */
void ibal__keys_init(struct key_cache *cache, struct recent_keys *recent, size_t most_named);
/* For a queue that has no request left. Harmless twice, and on a zeroed cache. */
void ibal__keys_clear(struct key_cache *cache);
/* A use for a key that the cache lacks, or NULL if there is no memory. */
struct key_use *ibal__keys_add(struct key_cache *cache, uint64_t lkey);

/* Embedded in an object that requests refer to by key. It starts zeroed. */
struct key_wait {
	struct waiter waiter;
	void *object;
	struct lock lock; /* keeps the object from being freed until wake() has finished */
	bool waiting;
	char reason[KEY_HOLDER_SIZE + sizeof("a request of  that names it")];
};

/* For a teardown hook: 0 if no request uses the key, else the value for the hook to return. */
int ibal__keys_wait(struct key_wait *wait, void *object, const struct ibv_context *context,
		    uint64_t lkey);

/* A direct-mapped cache of recent lookups. Most drivers keep a key's index above its low 8 bits. */
static ALWAYS_INLINE struct key_use **recent_for(struct recent_keys *recent, uint32_t lkey)
{
	return &recent->uses[(lkey >> 8) % RECENT_KEYS];
}

/* NULL if the cache lacks the key. The node is the first member, so NULL stays NULL. */
static ALWAYS_INLINE struct key_use *keys_search(const struct key_cache *cache, uint64_t key)
{
	return (struct key_use *)(void *)hash_find(&cache->by_key, key);
}

/* The same for an lkey, by way of the recent uses. */
static ALWAYS_INLINE struct key_use *keys_find(struct recent_keys *recent, uint32_t lkey)
{
	struct key_use *use = *recent_for(recent, lkey);

	if (likely(use->in_cache.key == lkey))
		return use;
	use = keys_search(use->cache, lkey);
	if (likely(use))
		*recent_for(recent, lkey) = use;
	return use;
}

/*
 * For a ring: saves "last" before a post changes it. "first" is the post's first sequence number. A
 * post may call this repeatedly for one use, unless "once" is set.
 */
static ALWAYS_INLINE void key_use_begin(struct key_use *use, uint64_t first, bool once)
{
	const uint64_t last = load_relaxed(&use->last);

	if (once || likely(last <= first))
		store_relaxed(&use->before, last);
}

/* Restores "last" after the post that began at "first" has been refused. */
static inline void key_use_undo(struct key_use *use, uint64_t first)
{
	if (load_relaxed(&use->last) > first)
		store_release(&use->last, load_relaxed(&use->before));
}

/*
 * "last", ignoring a post that is in progress and may yet be refused. Read the ring's tail first.
 */
static inline uint64_t key_use_last_posted(const struct key_use *use, uint64_t tail)
{
	const uint64_t last = load_acquire(&use->last);

	return last <= tail ? last : load_relaxed(&use->before);
}

#endif
