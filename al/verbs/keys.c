#include "al/verbs/keys.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <ibal/class.h>

#include "complib/lock.h"

/* A cache grows to this many uses before it recycles one. */
#define KEPT_USES 64
#define SHARD_BITS 6

/* The table is sharded, so that threads seldom contend for a lock. */
static struct shard {
	_Alignas(CACHE_LINE) struct lock lock;
	struct hash uses;
} shards[1 << SHARD_BITS];

static int atfork_error;

void ibal__waiters_wake(struct heap *waiters, uint64_t count)
{
	while (waiters->top && waiters->top->key <= count) {
		struct waiter *waiter = container_of(waiters->top, struct waiter, node);

		ibal__heap_remove(waiters, &waiter->node);
		waiter->wake(waiter);
	}
}

/* A child has none of its parent's queues, and none of the threads that may hold a lock. */
static void empty_in_child(void)
{
	memset(shards, 0, sizeof(shards));
}

static void register_atfork(void)
{
	atfork_error = -pthread_atfork(NULL, NULL, empty_in_child);
}

int ibal__keys_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, register_atfork);
	return atfork_error;
}

static uint64_t table_key(const struct ibv_context *context, uint64_t lkey)
{
	return (uint64_t)(uintptr_t)context << 32 ^ lkey;
}

static struct shard *lock_shard(uint64_t key)
{
	struct shard *shard = &shards[hash_mix(key) >> (32 - SHARD_BITS)];

	lock_acquire(&shard->lock);
	return shard;
}

/* The table's key has only half of the context's address, so compare the context too. */
static struct key_use *find_in(const struct shard *shard, const struct ibv_context *context,
			       uint64_t key)
{
	for (struct hash_node *node = hash_find(&shard->uses, key); node; node = node->next) {
		struct key_use *use = container_of(node, struct key_use, in_table);

		if (node->key == key && use->cache->context == context)
			return use;
	}
	return NULL;
}

static struct key_use *next_of_key(const struct key_use *use)
{
	return container_of(use->same_key.next, struct key_use, same_key);
}

static void replace_in(struct shard *shard, struct key_use *old, struct key_use *with)
{
	if (with != old)
		ibal__hash_add(&shard->uses, &with->in_table, old->in_table.key);
	ibal__hash_remove(&shard->uses, &old->in_table);
}

static void enter(struct key_use *use, uint64_t lkey)
{
	const struct ibv_context *context = use->cache->context;
	const uint64_t key = table_key(context, lkey);
	struct shard *shard = lock_shard(key);
	struct key_use *listed = find_in(shard, context, key);

	list_init(&use->same_key);
	if (listed)
		list_append(&listed->same_key, &use->same_key);
	else
		ibal__hash_add(&shard->uses, &use->in_table, key);
	lock_release(&shard->lock);
	ibal__hash_add(&use->cache->by_key, &use->in_cache, lkey);
}

static void leave(struct key_use *use)
{
	const struct ibv_context *context = use->cache->context;
	const uint64_t key = table_key(context, use->in_cache.key);
	struct shard *shard = lock_shard(key);

	if (find_in(shard, context, key) == use)
		replace_in(shard, use, next_of_key(use));
	list_remove(&use->same_key);
	lock_release(&shard->lock);
	ibal__hash_remove(&use->cache->by_key, &use->in_cache);
}

void ibal__keys_init(struct key_cache *cache, struct recent_keys *recent, size_t most_named)
{
	recent->first.in_cache.key = NO_KEY;
	recent->first.cache = cache;
	for (size_t i = 0; i < RECENT_KEYS; i++)
		recent->uses[i] = &recent->first;
	cache->recent = recent;
	cache->limit = KEPT_USES + 2 * most_named;
	list_init(&cache->by_age);
}

static struct key_use *pop_oldest(struct key_cache *cache)
{
	return container_of(list_pop(&cache->by_age), struct key_use, by_age);
}

void ibal__keys_clear(struct key_cache *cache)
{
	for (; cache->count; cache->count--) {
		struct key_use *use = pop_oldest(cache);

		leave(use);
		if (use != &cache->recent->first)
			free(use);
	}
}

/*
 * Searches the oldest uses for one with no outstanding request, and moves the others to the back.
 */
static struct key_use *recycle(struct key_cache *cache, size_t tries)
{
	while (tries--) {
		struct key_use *use = pop_oldest(cache);

		if (load_relaxed(&use->last) <=
		    load_acquire(cache->retired ? cache->retired : &use->returned)) {
			leave(use);
			return use;
		}
		list_append(&cache->by_age, &use->by_age);
	}
	return NULL;
}

static struct key_use *new_use(struct key_cache *cache)
{
	struct key_use *use = cache->count ? calloc(1, sizeof(*use)) : &cache->recent->first;

	if (use) {
		use->cache = cache;
		cache->count++;
	}
	return use;
}

struct key_use *ibal__keys_add(struct key_cache *cache, uint64_t lkey)
{
	struct key_use *use = NULL;

	/*
	 * Below the limit, try only two and then grow. At the limit, at least half of the uses are
	 * idle.
	 */
	if (cache->count >= KEPT_USES)
		use = recycle(cache, cache->count < cache->limit ? 2 : cache->count);
	if (!use)
		use = new_use(cache);
	if (!use)
		use = recycle(cache, cache->count);
	if (!use)
		return NULL;
	list_append(&cache->by_age, &use->by_age);
	enter(use, lkey);
	return use;
}

/*
 * Queues the waiter on one queue that has a request with that key, and stores that queue's name.
 * Returns false if there is none.
 */
static bool await_a_queue(const struct ibv_context *context, uint64_t lkey, struct waiter *waiter,
			  char *name, size_t size)
{
	const uint64_t key = table_key(context, lkey);
	struct shard *shard = lock_shard(key);
	struct key_use *const listed = find_in(shard, context, key), *use = listed;

	while (use && !use->cache->await(use, waiter))
		use = next_of_key(use) != listed ? next_of_key(use) : NULL;
	if (use) {
		snprintf(name, size, "%s", ibal_obj_name(use->cache->object));
		/* The next search starts here, so that waiting for each queue in turn is linear. */
		if (use != listed)
			replace_in(shard, listed, use);
	}
	lock_release(&shard->lock);
	return use != NULL;
}

static void wake(struct waiter *waiter)
{
	struct key_wait *wait = container_of(waiter, struct key_wait, waiter);

	lock_acquire(&wait->lock);
	wait->waiting = false;
	ibal_obj_resume(wait->object);
	lock_release(&wait->lock);
}

int ibal__keys_wait(struct key_wait *wait, void *object, const struct ibv_context *context,
		    uint64_t lkey)
{
	char holder[KEY_HOLDER_SIZE];
	bool queued;

	lock_acquire(&wait->lock);
	queued = wait->waiting;
	wait->waiting = true;
	lock_release(&wait->lock);
	if (queued)
		return ibal_obj_wait(object, -1, wait->reason);
	wait->object = object;
	wait->waiter.wake = wake;
	if (!await_a_queue(context, lkey, &wait->waiter, holder, sizeof(holder))) {
		wait->waiting = false;
		return 0;
	}
	/*
	 * A dump may be reading wait->reason, so give the core another string before overwriting
	 * it.
	 */
	ibal_obj_wait(object, -1, "a request that names it");
	snprintf(wait->reason, sizeof(wait->reason), "a request of %s that names it", holder);
	return ibal_obj_wait(object, -1, wait->reason);
}
