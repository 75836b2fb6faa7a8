/*
 * Receive pools: registered buffers that circulate between a receive queue, the user and a free
 * list.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ibal/class.h>
#include <ibal/pool.h>

#include "al/verbs/supplier.h"
#include "complib/hook.h"
#include "complib/lock.h"

#define DEFAULT_BUFFER_SIZE 4096
#define DEFAULT_BUFFERS 256
/*
 * 2^64 divided by the golden ratio. Multiplying by it maps consecutive handles to distant values.
 */
#define SCATTER UINT64_C(0x9e3779b97f4a7c15)
#define MAX_CHAIN 32
#define MAX_DEFAULT_BATCH 16
#define RETRY_MS 5
#define POST_PATIENCE_NS NS_PER_S

/*
 * The low bits of a buffer's id (its wr_id) are its index. The high bits count how often it has
 * been posted, starting from a different value in each pool, so a stale or foreign id matches
 * nothing.
 */
#define POOL_ID_STEP ((uint64_t)IBAL_POOL_MAX_BUFFERS)

enum buffer_state {
	POOL_FREE,
	/* set before the post, because the receive can complete before the post returns */
	POOL_POSTED,
	POOL_HELD,
};

/*
 * Stored separately from the buffers, so that an overrun by a peer or a handler cannot corrupt it.
 */
struct pool_entry {
	uint64_t id;
	uint32_t next_free;
	enum buffer_state state;
};

struct pool_queue {
	ibal_obj_t obj; /* 0: none */
	bool shared;
	uint32_t depth, batch;
};

struct pool {
	ibal_obj_t handle;
	ibal_pd_t pd;
	/*
	 * The pool owns the MR and keeps a reference to it, so that the user can send from held
	 * buffers until the pool is gone.
	 */
	ibal_mr_t mr;
	uint32_t lkey, buffer_size, header_size, buffers, batch, min_posted;
	/* The memory contains the data of all buffers, followed by all their headers. */
	size_t stride, header_stride;
	char *memory, *headers;
	bool owns_memory;
	void (*on_dry)(ibal_pool_t pool, void *context);
	struct ibal_task dry_task, retry_task;
	_Atomic uint64_t accepted, refills;

	struct lock lock; /* guards the rest, and is never held across a post */
	struct pool_entry *entries;
	struct pool_queue queue;
	uint32_t first_free;
	uint32_t free, posted;
	uint32_t held;	  /* while it is above 0, the pool has one reference to itself */
	bool dry;	  /* on_dry has been scheduled, and no buffer has come back since */
	uint64_t offered; /* "accepted", plus the buffers of posts in progress */
	uint64_t refused, taken, times_dry;
};

static const struct ibal_class pool_class;

static uint32_t pool_index(uint64_t id)
{
	return (uint32_t)(id % POOL_ID_STEP);
}

static char *pool_data(const struct pool *pool, uint64_t id)
{
	return pool->memory + pool_index(id) * pool->stride;
}

static char *pool_header(const struct pool *pool, uint64_t id)
{
	return pool->header_size ? pool->headers + pool_index(id) * pool->header_stride : NULL;
}

/*
 * The caller holds the lock. The list is LIFO, because the buffer freed last is the likeliest to be
 * in cache.
 */
static void pool_add_free(struct pool *pool, uint64_t id)
{
	struct pool_entry *entry = &pool->entries[pool_index(id)];

	entry->state = POOL_FREE;
	entry->next_free = pool->first_free;
	pool->first_free = pool_index(id);
	pool->free++;
}

static int pool_pin(ibal_pool_t handle, struct pool **pool)
{
	void *state = NULL;
	int err = ibal_pin_as(handle.obj, &pool_class, &state);

	*pool = state;
	return err;
}

/* A cleanup handler for calls that post or log, because on_log may throw. */
static void unpin(struct pool *const *pool)
{
	ibal_unpin((*pool)->handle);
}

static int pool_fail_null(const char *call, const char *argument)
{
	ibal_set_error(-EINVAL, "%s needs \"%s\", which is NULL", call, argument);
	return -EINVAL;
}

/*
 * ---- Refilling the queue ----
 *
 * A thread that changes the pool also checks, under the same lock, whether a refill is now due. If
 * so, it claims the queue space and the buffers, and posts them itself. No refill is left to
 * another thread, so none is missed or counted twice.
 */

/*
 * Work requests are built on the posting thread's stack. Once the device has a buffer, another
 * thread may take it and modify its pool_entry.
 */
struct chain {
	struct pool_queue queue;
	uint32_t length;
	struct ibv_recv_wr wr[MAX_CHAIN];
	struct ibv_sge sge[MAX_CHAIN][2]; /* the header, if there is one, and the data */
};

static bool is_due(const struct pool *pool, uint32_t least_room)
{
	return pool->queue.obj && pool->free && pool->queue.depth - pool->posted >= least_room;
}

static void claim(struct pool *pool, struct chain *chain)
{
	uint32_t length = min_u32(min_u32(pool->queue.depth - pool->posted, pool->free), MAX_CHAIN);
	const int last = pool->header_size != 0;

	for (uint32_t i = 0; i < length; i++) {
		struct pool_entry *entry = &pool->entries[pool->first_free];

		pool->first_free = entry->next_free;
		entry->state = POOL_POSTED;
		entry->id += POOL_ID_STEP;
		if (last)
			chain->sge[i][0] = (struct ibv_sge){
				.addr = (uintptr_t)pool_header(pool, entry->id),
				.length = pool->header_size,
				.lkey = pool->lkey,
			};
		chain->sge[i][last] = (struct ibv_sge){
			.addr = (uintptr_t)pool_data(pool, entry->id),
			.length = pool->buffer_size,
			.lkey = pool->lkey,
		};
		chain->wr[i] = (struct ibv_recv_wr){
			.wr_id = entry->id,
			.next = i + 1 < length ? &chain->wr[i + 1] : NULL,
			.sg_list = chain->sge[i],
			.num_sge = last + 1,
		};
	}
	chain->queue = pool->queue;
	chain->length = length;
	pool->free -= length;
	pool->posted += length;
	pool->offered += length;
}

/* Every change to the pool ends here, so that no way of running dry goes unnoticed. */
static void check_dry_and_unlock(struct pool *pool)
{
	/* While buffers are free, a shortfall only means that a refill is in progress. */
	const bool is_short = !pool->posted || (!pool->free && pool->posted < pool->min_posted);
	const bool ran_dry = is_short && pool->queue.obj && !pool->dry;

	pool->dry |= ran_dry;
	pool->times_dry += ran_dry;
	lock_release(&pool->lock);
	if (ran_dry)
		ibal_task_defer(&pool->dry_task);
}

/* Frees a chain that was not posted, and returns how many refusals there have been. */
static COLD uint64_t take_back(struct pool *pool, const struct chain *chain, bool ended)
{
	uint64_t refused;

	lock_acquire(&pool->lock);
	for (uint32_t i = chain->length; i--;)
		pool_add_free(pool, chain->wr[i].wr_id);
	pool->posted -= chain->length;
	pool->offered -= chain->length;
	/* The chain counted as posted, so no attach can have changed the queue. */
	if (ended)
		pool->queue.obj = 0;
	else
		pool->refused++;
	refused = pool->refused;
	check_dry_and_unlock(pool);
	if (!ended)
		ibal_task_set_timer(&pool->retry_task, RETRY_MS);
	return refused;
}

static COLD int handle_refusal(struct pool *pool, const struct chain *chain, int err)
{
	const bool ended = err == -ESTALE || err == -ENOTCONN || err == -ENODEV;
	const uint64_t refused = take_back(pool, chain, ended);

	if (ended)
		return err;
	/* Log the 1st, 2nd, 4th, 8th... refusal. */
	if (!(refused & (refused - 1)))
		ibal_log(pool, IBAL_LOG_ERROR, "refill will be retried after refusal %ju: %s",
			 (uintmax_t)refused, ibal_last_error());
	return 0;
}

struct posting {
	struct pool *pool;
	const struct chain *unfinished; /* until the post has returned */
};

/* A post logs only before the device has the chain, so if on_log throws, none of it is posted. */
static void end_post(const struct posting *posting)
{
	note_refilling(false);
	if (posting->unfinished)
		take_back(posting->pool, posting->unfinished, false);
}

static int post(struct pool *pool, const struct chain *chain)
{
	struct posting posting ON_EXIT(end_post) = { pool, chain };
	int err;

	note_refilling(!chain->queue.shared);
	err = chain->queue.shared ? ibal_srq_post_recv((ibal_srq_t){ chain->queue.obj }, chain->wr)
				  : ibal_qp_post_recv((ibal_qp_t){ chain->queue.obj }, chain->wr);
	posting.unfinished = NULL;
	return err;
}

/*
 * Posts at most one queue depth of buffers. Otherwise threads that keep releasing buffers could
 * keep the caller here for ever.
 */
static int post_and_unlock(struct pool *pool)
{
	uint32_t allowance = pool->queue.depth;
	struct chain chain;
	bool more;

	do {
		int err;

		claim(pool, &chain);
		allowance -= min_u32(allowance, chain.length);
		more = is_due(pool, 1);
		check_dry_and_unlock(pool);
		err = post(pool, &chain);
		if (unlikely(err))
			return handle_refusal(pool, &chain, err);
		pool->accepted += chain.length;
		pool->refills++;
		if (more && !allowance)
			ibal_task_defer(&pool->retry_task);
		if (!more || !allowance)
			return 0;
		lock_acquire(&pool->lock);
	} while (is_due(pool, 1));
	check_dry_and_unlock(pool);
	return 0;
}

/*
 * Call after any change, with the pool pinned and locked. Posts the buffers that are due, and
 * unlocks. Fails only if it finds that the queue has ended.
 */
static int refill_and_unlock(struct pool *pool)
{
	if (is_due(pool, pool->queue.batch))
		return post_and_unlock(pool);
	check_dry_and_unlock(pool);
	return 0;
}

static void retry_refill(void *arg, unsigned reasons)
{
	struct pool *pool = arg;

	(void)reasons;
	lock_acquire(&pool->lock);
	refill_and_unlock(pool);
}

static void end_callback(const ibal_pool_t *pool)
{
	ibal_callback_end(pool->obj);
}

static void report_dry(void *arg, unsigned reasons)
{
	const struct pool *pool = arg;

	(void)reasons;
	ibal_log(pool, IBAL_LOG_INFO,
		 "ran dry: release buffers sooner, or create the pool with more than %u",
		 pool->buffers);
	if (!pool->on_dry || !ibal_callback_begin(ibal_obj_handle(pool)))
		return;
	const ibal_pool_t pinned ON_EXIT(end_callback) = { ibal_obj_handle(pool) };

	pool->on_dry(pinned, ibal_obj_context(pool));
}

/*
 * Waits for posts in progress to be refused. The caller holds the lock, which is dropped while
 * waiting.
 *
 * If a pool was dry when its queue ended, it finds out only when its next post is refused, and
 * until then that post's buffers count as posted. Posts never block, but the wait needs a time
 * limit because the caller may itself be inside that post, in on_log.
 */
static void await_refusals(struct pool *pool)
{
	const uint64_t deadline = ibal_now() + POST_PATIENCE_NS;

	for (unsigned tries = 0; pool->posted && pool->posted <= pool->offered - pool->accepted &&
				 ibal_now() < deadline;
	     tries++) {
		lock_release(&pool->lock);
		ibal__give_way(tries);
		lock_acquire(&pool->lock);
	}
}

static bool is_in_error_state(ibal_qp_t qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_UNKNOWN };

	return !ibal_qp_query(qp, &attr) && attr.qp_state == IBV_QPS_ERR;
}

static bool has_ended(struct pool_queue queue)
{
	bool ended;

	if (ibal_tryget(queue.obj, NULL))
		return true;
	ended = !queue.shared && is_in_error_state((ibal_qp_t){ queue.obj });
	ibal_put(queue.obj);
	return ended;
}

/* A dry pool makes no post that could tell it that its queue has ended, so query the queue. */
static ibal_obj_t queue_if_ended(struct pool *pool)
{
	struct pool_queue queue;

	lock_acquire(&pool->lock);
	queue = pool->queue;
	lock_release(&pool->lock);
	return queue.obj && has_ended(queue) ? queue.obj : 0;
}

static void take_reclaimed(ibal_obj_t pool, const struct ibv_wc *wc, int count)
{
	ibal_pool_reclaim((ibal_pool_t){ pool }, wc, count);
}

/*
 * The caller holds the lock, which this releases. If the new queue turns out to have ended, the
 * pool is left unchanged.
 */
static int switch_queue(struct pool *pool, struct pool_queue queue)
{
	const struct pool_queue last = pool->queue;
	int err;

	if (queue.shared)
		ibal__srq_set_supplier((ibal_srq_t){ queue.obj }, pool->handle, take_reclaimed);
	else
		ibal__qp_set_supplier((ibal_qp_t){ queue.obj }, pool->handle, take_reclaimed);
	pool->queue = queue;
	pool->dry = false;
	err = refill_and_unlock(pool);
	if (!err)
		return 0;
	lock_acquire(&pool->lock);
	if (!pool->queue.obj)
		pool->queue = (struct pool_queue){ .depth = last.depth, .batch = last.batch };
	lock_release(&pool->lock);
	return err;
}

static int start_stocking(struct pool *pool, struct pool_queue queue)
{
	const ibal_obj_t ended = queue_if_ended(pool);
	uint32_t batch = pool->batch ? pool->batch : min_u32(queue.depth / 4, MAX_DEFAULT_BATCH);
	uint32_t posted;

	/* Limit the batch, so that a refill is due as soon as the queue falls below min_posted. */
	queue.batch = max_u32(min_u32(batch, queue.depth + 1 - max_u32(pool->min_posted, 1)), 1);
	lock_acquire(&pool->lock);
	await_refusals(pool);
	posted = pool->posted;
	if (!posted && (!pool->queue.obj || pool->queue.obj == ended))
		return switch_queue(pool, queue);
	lock_release(&pool->lock);
	if (!posted)
		return ibal_set_error(
			-EBUSY,
			"cannot attach %s: it has no buffers posted, but its last queue has not ended (end or destroy that queue first)",
			ibal_obj_name(pool));
	return ibal_set_error(
		-EBUSY,
		"cannot attach %s: its last queue still has %u buffers (end that queue; if it has an on_reclaim, call ibal_pool_reclaim there)",
		ibal_obj_name(pool), posted);
}

static int attach(ibal_pool_t handle, struct pool_queue queue, ibal_pd_t pd, uint32_t max_sge,
		  uint64_t outstanding)
{
	struct pool *self;
	int err = pool_pin(handle, &self);

	if (err)
		return err;
	struct pool *const pool ON_EXIT(unpin) = self;

	if (pd.obj != pool->pd.obj)
		err = ibal_set_error(-EXDEV, "cannot attach %s to a queue of another PD",
				     ibal_obj_name(pool));
	else if (queue.depth < pool->min_posted)
		err = ibal_set_error(
			-EINVAL,
			"cannot attach %s to a queue of depth %u: its min_posted is %u, so make the queue deeper",
			ibal_obj_name(pool), queue.depth, pool->min_posted);
	else if (pool->header_size && max_sge < 2)
		err = ibal_set_error(
			-EINVAL,
			"cannot attach %s to a queue whose receives have one SGE: a header needs a second",
			ibal_obj_name(pool));
	else if (outstanding)
		err = ibal_set_error(
			-EBUSY,
			"cannot attach %s to a queue that has %ju receives: it must be the only one to post",
			ibal_obj_name(pool), (uintmax_t)outstanding);
	else if (!queue.shared && is_in_error_state((ibal_qp_t){ queue.obj }))
		err = ibal_set_error(-ENOTCONN, "cannot attach %s to a QP that has ended",
				     ibal_obj_name(pool));
	else
		err = start_stocking(pool, queue);
	return err;
}

int ibal_pool_attach_qp(ibal_pool_t pool, ibal_qp_t qp)
{
	struct ibal_qp_counters counters;
	struct ibal_qp_info info;
	int err = ibal_qp_get_info(qp, &info);

	if (!err)
		err = ibal_qp_get_counters(qp, &counters);
	if (err)
		return err;
	if (info.srq.obj)
		return ibal_set_error(
			-EINVAL,
			"cannot attach a pool to a QP that receives from an SRQ: use ibal_pool_attach_srq");
	return attach(pool, (struct pool_queue){ .obj = qp.obj, .depth = info.cap.max_recv_wr },
		      info.pd, info.cap.max_recv_sge,
		      counters.recvs_posted - counters.recvs_returned);
}

int ibal_pool_attach_srq(ibal_pool_t pool, ibal_srq_t srq)
{
	struct pool_queue queue = { .obj = srq.obj, .shared = true };
	struct ibal_srq_info info;
	int err = ibal_srq_get_info(srq, &info);

	if (err)
		return err;
	queue.depth = info.cap.max_wr;
	return attach(pool, queue, info.pd, info.cap.max_sge, info.outstanding);
}

/* ---- Taking and releasing buffers ---- */

static struct pool_entry *find(const struct pool *pool, uint64_t id, enum buffer_state state)
{
	struct pool_entry *entry;

	if (pool_index(id) >= pool->buffers)
		return NULL;
	entry = &pool->entries[pool_index(id)];
	return entry->id == id && entry->state == state ? entry : NULL;
}

static struct pool_entry *find_posted(const struct pool *pool, const struct ibv_wc *wc)
{
	return (wc->opcode & IBV_WC_RECV) ? find(pool, wc->wr_id, POOL_POSTED) : NULL;
}

static int reclaim(struct pool *pool, const struct ibv_wc *wc, int count)
{
	int found = 0;

	lock_acquire(&pool->lock);
	for (int i = 0; i < count; i++) {
		if (!find_posted(pool, &wc[i]))
			continue;
		pool->posted--;
		pool->dry = false;
		pool_add_free(pool, wc[i].wr_id);
		found++;
	}
	refill_and_unlock(pool);
	return found;
}

static COLD int fail_unknown(const struct pool *pool, const struct ibv_wc *wc)
{
	return ibal_set_error(
		-ENOENT,
		"%s is not waiting for request %#jx: it is a send, another pool's, or taken already",
		ibal_obj_name(pool), (uintmax_t)wc->wr_id);
}

static COLD int take_failed(struct pool *pool, const struct ibv_wc *wc)
{
	if (!reclaim(pool, wc, 1))
		return fail_unknown(pool, wc);
	return ibal_set_error(-EIO, "a receive into a %u-byte buffer of %s failed: %s",
			      pool->buffer_size, ibal_obj_name(pool),
			      ibv_wc_status_str(wc->status));
}

static int take(struct pool *pool, const struct ibv_wc *wc, struct ibal_buffer *buffer)
{
	struct pool_entry *entry;
	void *self;
	int err = 0;

	lock_acquire(&pool->lock);
	entry = find_posted(pool, wc);
	if (entry && !pool->held)
		err = ibal_hold_as(ibal_obj_handle(pool), &pool_class, &self);
	if (unlikely(!entry || err)) {
		lock_release(&pool->lock);
		return err ? err : fail_unknown(pool, wc);
	}
	entry->state = POOL_HELD;
	pool->posted--;
	pool->dry = false;
	pool->held++;
	pool->taken++;
	*buffer = (struct ibal_buffer){
		.id = wc->wr_id,
		.data = pool_data(pool, wc->wr_id),
		/* For an RDMA write, byte_len counts bytes that went elsewhere. */
		.length = wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM ? 0 : wc->byte_len,
		.lkey = pool->lkey,
		.header = pool_header(pool, wc->wr_id),
	};
	refill_and_unlock(pool);
	return 0;
}

int ibal_pool_take(ibal_pool_t pool, const struct ibv_wc *wc, struct ibal_buffer *buffer)
{
	struct pool *self;
	int err;

	if (!wc || !buffer)
		return pool_fail_null(__func__, wc ? "buffer" : "wc");
	err = pool_pin(pool, &self);
	if (err)
		return err;
	struct pool *const pinned ON_EXIT(unpin) = self;

	return wc->status == IBV_WC_SUCCESS ? take(pinned, wc, buffer) : take_failed(pinned, wc);
}

int ibal_pool_reclaim(ibal_pool_t pool, const struct ibv_wc *wc, int count)
{
	struct pool *self;
	int result;

	if (count < 0)
		return ibal_set_error(-EINVAL, "cannot reclaim %d entries: give 0 or more", count);
	if (!wc && count)
		return pool_fail_null(__func__, "wc");
	result = pool_pin(pool, &self);
	if (result)
		return result;
	struct pool *const pinned ON_EXIT(unpin) = self;

	return reclaim(pinned, wc, count);
}

static int release(struct pool *pool, uint64_t id, bool live)
{
	lock_acquire(&pool->lock);
	if (unlikely(!find(pool, id, POOL_HELD))) {
		lock_release(&pool->lock);
		return ibal_set_error(
			-EINVAL,
			"cannot release buffer %#jx to %s: it was released already, or not taken from this pool",
			(uintmax_t)id, ibal_obj_name(pool));
	}
	pool_add_free(pool, id);
	/* The caller's own pin or reference keeps the pool alive after this put. */
	if (--pool->held == 0)
		ibal_put(pool->handle);
	if (live)
		refill_and_unlock(pool);
	else
		lock_release(&pool->lock);
	return 0;
}

/*
 * A closing pool cannot be pinned, but a reference can still be taken while the user has one of its
 * buffers.
 */
static COLD int release_to_closing(ibal_pool_t handle, uint64_t id)
{
	void *pool;
	int err = ibal_hold_as(handle.obj, &pool_class, &pool);

	if (err)
		return err;
	err = release(pool, id, false);
	ibal_put(handle.obj);
	return err;
}

int ibal_pool_release(ibal_pool_t pool, uint64_t id)
{
	struct pool *self;
	int err = pool_pin(pool, &self);

	if (unlikely(err))
		return err == -ESTALE ? release_to_closing(pool, id) : err;
	struct pool *const pinned ON_EXIT(unpin) = self;

	return release(pinned, id, true);
}

/* ---- The object ---- */

/* The limits on the attributes keep this below 2^57. */
static uint64_t memory_size(const struct pool *pool)
{
	return ((uint64_t)pool->stride + pool->header_stride) * pool->buffers;
}

static int teardown(void *state)
{
	const struct pool *pool = state;

	if (pool->mr.obj)
		ibal_put(pool->mr.obj);
	return 0;
}

/* The MR is destroyed by now, so no outstanding request refers to the memory. */
static void free_memory(void *state)
{
	struct pool *pool = state;

	if (pool->owns_memory)
		munmap(pool->memory, (size_t)memory_size(pool));
	free(pool->entries);
}

static void describe(struct pool *pool, struct ibal_pool_info *info)
{
	lock_acquire(&pool->lock);
	*info = (struct ibal_pool_info){
		.pd = pool->pd,
		.queue = pool->queue.obj,
		.buffer_size = pool->buffer_size,
		.buffers = pool->buffers,
		.depth = pool->queue.depth,
		.batch = pool->queue.batch,
		.free = pool->free,
		.posted = pool->posted,
		.held = pool->held,
	};
	lock_release(&pool->lock);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	struct ibal_pool_info info;

	describe(state, &info);
	ibal_dump_number(dumper, "buffer_size", info.buffer_size);
	ibal_dump_number(dumper, "free", info.free);
	ibal_dump_number(dumper, "posted", info.posted);
	ibal_dump_number(dumper, "held", info.held);
}

static const struct ibal_class pool_class = {
	.name = "pool",
	.size = sizeof(struct pool),
	.teardown = teardown,
	.release = free_memory,
	.dump = dump,
	.reference_hint = "held buffers that need ibal_pool_release, or a missing ibal_put?",
};

static int fail_memory(const struct pool *pool)
{
	return ibal_set_error(-ENOMEM,
			      "cannot create a pool of %u buffers of %u bytes: out of memory",
			      pool->buffers, pool->buffer_size);
}

/* Use mmap() rather than malloc(), because registration pins whole pages. */
static int map_memory(struct pool *pool)
{
	void *memory;

	if (memory_size(pool) > SIZE_MAX)
		return fail_memory(pool);
	memory = mmap(NULL, (size_t)memory_size(pool), PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		return fail_memory(pool);
	pool->memory = memory;
	pool->owns_memory = true;
	return 0;
}

static int allocate(struct pool *pool)
{
	uint64_t first_id = ibal_obj_handle(pool) * SCATTER / POOL_ID_STEP * POOL_ID_STEP;
	const int err = pool->memory ? 0 : map_memory(pool);

	if (err)
		return err;
	pool->headers = pool->memory + pool->stride * pool->buffers;
	pool->entries = calloc(pool->buffers, sizeof(*pool->entries));
	if (!pool->entries)
		return fail_memory(pool);
	for (uint32_t i = pool->buffers; i--;) {
		pool->entries[i].id = first_id + i;
		pool_add_free(pool, first_id + i);
	}
	return 0;
}

static int register_memory(struct pool *pool)
{
	const struct ibal_mr_attr attr = {
		.obj = { .name = "pool buffers", .owner = ibal_obj_handle(pool) },
		.addr = pool->memory,
		.length = (size_t)memory_size(pool),
		.access = IBV_ACCESS_LOCAL_WRITE,
	};
	ibal_mr_t mr;
	int err = ibal_mr_create(pool->pd, &attr, &mr);

	if (!err)
		err = ibal_tryget(mr.obj, NULL);
	if (err)
		return err;
	pool->mr = mr;
	return ibal_mr_keys(mr, &pool->lkey, NULL);
}

static uint32_t buffer_size_of(const struct ibal_pool_attr *attr)
{
	return attr->buffer_size ? attr->buffer_size : DEFAULT_BUFFER_SIZE;
}

static uint32_t alignment_of(const struct ibal_pool_attr *attr)
{
	return max_u32(attr->alignment, CACHE_LINE);
}

static int check_attr(const struct ibal_pool_attr *attr)
{
	const uint64_t size = (uint64_t)buffer_size_of(attr) + attr->header_size;

	if (attr->buffers > IBAL_POOL_MAX_BUFFERS)
		return ibal_set_error(-EINVAL,
				      "cannot create a pool of %u buffers: the limit is %u",
				      attr->buffers, IBAL_POOL_MAX_BUFFERS);
	if (size > IBAL_POOL_MAX_BUFFER_SIZE)
		return ibal_set_error(-EINVAL,
				      "cannot create a pool of %ju-byte buffers: the limit is %u",
				      (uintmax_t)size, IBAL_POOL_MAX_BUFFER_SIZE);
	if (attr->alignment & (attr->alignment - 1))
		return ibal_set_error(-EINVAL,
				      "cannot align a pool's buffers to %u: give a power of two",
				      attr->alignment);
	if (!attr->memory && attr->memory_size)
		return pool_fail_null("ibal_pool_create", "attr->memory");
	if (!attr->memory && attr->alignment > sysconf(_SC_PAGESIZE))
		return ibal_set_error(
			-EINVAL,
			"cannot align a pool's buffers to %u, which is more than a page: give it memory of your own",
			attr->alignment);
	if ((uintptr_t)attr->memory % alignment_of(attr))
		return ibal_set_error(
			-EINVAL, "cannot create a pool at %p: its memory must be aligned to %u",
			attr->memory, alignment_of(attr));
	return 0;
}

static int lay_out(struct pool *pool, const struct ibal_pool_attr *attr)
{
	const size_t alignment = alignment_of(attr);

	pool->memory = attr->memory;
	pool->buffer_size = buffer_size_of(attr);
	pool->header_size = attr->header_size;
	pool->stride = (pool->buffer_size + alignment - 1) / alignment * alignment;
	pool->header_stride = round_up_to_line(attr->header_size);
	pool->buffers = attr->buffers ? attr->buffers : DEFAULT_BUFFERS;
	if (attr->memory && !attr->buffers) {
		const size_t fitting = attr->memory_size / (pool->stride + pool->header_stride);

		pool->buffers = max_u32((uint32_t)min_size(fitting, IBAL_POOL_MAX_BUFFERS), 1);
	}
	if (attr->memory && attr->memory_size < memory_size(pool))
		return ibal_set_error(
			-EINVAL, "cannot create a pool of %u buffers in %zu bytes: they need %ju",
			pool->buffers, attr->memory_size, (uintmax_t)memory_size(pool));
	if (pool->buffers < attr->min_posted)
		return ibal_set_error(
			-EINVAL,
			"cannot keep %u receives posted from a pool of %u buffers: it needs that many, plus those that you hold",
			attr->min_posted, pool->buffers);
	return 0;
}

static int build(struct pool *pool, ibal_pd_t pd, const struct ibal_pool_attr *attr)
{
	int err;

	pool->handle = ibal_obj_handle(pool);
	pool->pd = pd;
	pool->batch = attr->batch;
	pool->min_posted = attr->min_posted;
	pool->on_dry = attr->on_dry;
	ibal_task_init(&pool->dry_task, pool, 0, report_dry, pool);
	ibal_task_init(&pool->retry_task, pool, 0, retry_refill, pool);
	err = lay_out(pool, attr);
	if (!err)
		err = allocate(pool);
	return err ? err : register_memory(pool);
}

int ibal_pool_create(ibal_pd_t pd, const struct ibal_pool_attr *attr, ibal_pool_t *pool)
{
	static const struct ibal_pool_attr defaults;
	ibal_dev_t dev;
	void *state;
	int err;

	if (!pool)
		return pool_fail_null("ibal_pool_create", "pool");
	if (!attr)
		attr = &defaults;
	/* ibal_obj_new() accepts any object as a parent, so check here that this is a PD. */
	err = ibal_pd_get_dev(pd, &dev);
	if (!err)
		err = check_attr(attr);
	if (!err)
		err = ibal_obj_new(&pool_class, &pd.obj, 1, &attr->obj, &state);
	if (err)
		return err;
	err = build(state, pd, attr);
	if (err) {
		ibal_obj_abort(state);
		return err;
	}
	return ibal_obj_commit(state, &pool->obj);
}

int ibal_pool_get_info(ibal_pool_t pool, struct ibal_pool_info *info)
{
	struct pool *self;
	int err = info ? pool_pin(pool, &self) : pool_fail_null(__func__, "info");

	if (err)
		return err;
	describe(self, info);
	ibal_unpin(pool.obj);
	return 0;
}

int ibal_pool_get_counters(ibal_pool_t pool, struct ibal_pool_counters *counters)
{
	struct pool *self;
	int err = counters ? pool_pin(pool, &self) : pool_fail_null(__func__, "counters");

	if (err)
		return err;
	lock_acquire(&self->lock);
	*counters = (struct ibal_pool_counters){
		.posted = self->accepted,
		.refills = self->refills,
		.refused = self->refused,
		.taken = self->taken,
		.dry = self->times_dry,
	};
	lock_release(&self->lock);
	ibal_unpin(pool.obj);
	return 0;
}
