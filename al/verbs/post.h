/*
 * Posting, to send queues, receive queues and SRQs alike. A post first checks each work request,
 * records it and notes its keys. Then the device gets the whole chain at once, as handover.h
 * describes. A post never rereads a request that the device has.
 *
 * The kind of queue and the form of the post are constants wherever it is inlined, so a post pays
 * only for what it uses.
 */
#ifndef AL_VERBS_POST_H
#define AL_VERBS_POST_H

#include <limits.h>

#include "al/verbs/cq.h"
#include "al/verbs/handover.h"
#include "al/verbs/shared_queue.h"
#include "al/verbs/shortcut.h"
#include "complib/usdt.h"

#define STACK_COPIES 32
/* Nothing has been posted: try the chain again, by the next slower path. */
#define POST_AGAIN 1

/* The poster's lock, dev, type, depth and max_sge are set. object is the QP's or SRQ's state. */
void ibal__poster_init(struct poster *poster, const void *object, bool single_threaded);
/* After that, for a send queue. */
void ibal__poster_init_sends(struct poster *poster);
/* Any thread may call these four, under any lock or none. */
void ibal__poster_set_gate(struct poster *poster, enum post_gate gate);
/* Whether the QP's read depth is more than 0. */
void ibal__poster_allow_reads(struct poster *poster, bool allowed);
void ibal__poster_trace(struct poster *poster, enum trace_reason reason, bool on);
/* While it is set, every post takes the slow path, ibal__post(). */
void ibal__poster_set_suspect(struct poster *poster, bool suspect);
void ibal__poster_free(struct poster *poster);

/* Lets posts name a window whose handle, native and mr are set. */
void ibal__poster_add_window(struct poster *poster, struct window *window);
/* After this, window->use.last is final. Harmless twice. */
void ibal__poster_remove_window(struct poster *poster, struct window *window);

/* Posts the whole chain or none of it, for a caller that has the poster's object pinned. */
int ibal__post(enum wr_id_kind kind, struct poster *poster, const void *chain);

/* Posts a probe, if queue_needs_probe(). */
void ibal__post_probe(struct queue *queue);
/*
 * Call after closing the queue to posts. Waits for the posts in progress, and if the last sends
 * were unsignaled, posts a probe, so that the device's flush produces a completion.
 */
void ibal__post_finish(struct queue *queue);

/* The rest is for the inline functions below. */

/* Checks any request, and completes its record and its copy. index is its place in the chain. */
int ibal__post_describe(enum wr_id_kind kind, struct poster *poster, const struct any_wr *wr,
			struct ibv_wc *record, struct any_wr *copy, uint32_t index);
/* Handles a post that ran out of room, in the ring or for copies, after "recorded" requests. */
int ibal__post_refuse_full(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
			   uint32_t recorded);
/* Undoes the first count requests, and returns err. It sets the error text for -ENOMEM. */
int ibal__post_undo(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
		    uint32_t count, int err);
/*
 * Handles a post in which the device did not take all the copies. result and bad are what it
 * returned.
 */
int ibal__post_recover(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
		       const struct any_wr *copies, int result, const struct any_wr *bad);

static ALWAYS_INLINE struct queue *queue_of(struct poster *poster)
{
	return container_of(poster, struct queue, poster);
}

static ALWAYS_INLINE struct shared_queue *shared_of(struct poster *poster)
{
	return container_of(poster, struct shared_queue, poster);
}

/* Records that request seq uses the key. first and once are as for key_use_begin(). */
static ALWAYS_INLINE void note_key(enum wr_id_kind kind, struct key_use *use, struct ibv_wc *record,
				   uint64_t first, uint64_t seq, const bool once)
{
	if (kind == WR_ID_SHARED) {
		struct shared_record *shared = shared_record_of(record);

		shared->keys[shared->key_count++] = use;
		counter_add(&use->last, 1);
	} else {
		key_use_begin(use, first, once);
		store_release(&use->last, seq + 1);
	}
}

/* The number that the next request will have. */
static ALWAYS_INLINE uint64_t next_seq(enum wr_id_kind kind, struct poster *poster)
{
	return load_relaxed(kind == WR_ID_SHARED ? &shared_of(poster)->published
						 : &queue_of(poster)->ring.tail);
}

static ALWAYS_INLINE uint64_t issue_wr_id(enum wr_id_kind kind, struct poster *poster,
					  struct ibv_wc *record, uint64_t seq)
{
	return kind == WR_ID_SHARED ? shared_record_issue(shared_record_of(record), seq)
				    : ring_wr_id(&queue_of(poster)->ring, seq);
}

static ALWAYS_INLINE ibal_obj_t handle_of(enum wr_id_kind kind, struct poster *poster)
{
	return kind == WR_ID_SHARED ? shared_of(poster)->cold.handle : queue_of(poster)->handle;
}

/* The device is about to get the requests below end. last is the record of the last of them. */
static ALWAYS_INLINE void publish(enum wr_id_kind kind, struct poster *poster,
				  const struct any_wr *chain, struct ibv_wc *last, uint64_t end)
{
	if (kind == WR_ID_SHARED)
		shared_publish(shared_of(poster), &shared_record_of(last)->link, end);
	else
		store_release(&queue_of(poster)->ring.tail, end);
	(void)chain;
	USDT(post, handle_of(kind, poster), kind, chain);
	test_hook(HOOK_POST_RECORDED, handle_of(kind, poster));
}

static ALWAYS_INLINE int submit_copies(enum wr_id_kind kind, struct poster *poster, void *native,
				       const struct any_wr *chain, struct any_wr *copies)
{
	void *bad = NULL;
	int err = post_to_device(kind, native, copies, &bad);

	if (unlikely(err) || unlikely(bad)) {
		err = ibal__post_recover(kind, poster, chain, copies, err, bad);
		assume(err != POST_AGAIN);
		return err;
	}
	test_hook(HOOK_POST_DONE, handle_of(kind, poster));
	return 0;
}

/*
 * Ends an ibv_wr_start(). The device takes the whole chain or none of it. libmlx5 does not refuse
 * an overflow cleanly, but overwrites the last WQE; the ring's depth rules that out.
 */
static ALWAYS_INLINE int submit_built(struct poster *poster, struct ibv_qp_ex *qp,
				      const struct any_wr *chain)
{
	const int err = ibv_wr_complete(qp);

	if (unlikely(err))
		return ibal__post_recover(WR_ID_SEND, poster, chain, chain, err, chain);
	test_hook(HOOK_POST_DONE, handle_of(WR_ID_SEND, poster));
	return 0;
}

/* Gives the device a single plain request, with this wr_id, and if it is a send, these flags. */
static ALWAYS_INLINE int submit_one(enum wr_id_kind kind, struct poster *poster, void *native,
				    const struct any_wr *wr, uint64_t wr_id, unsigned flags,
				    const bool may_build)
{
	struct ibv_send_wr copy;

	if (kind == WR_ID_SEND && may_build && likely(poster->builds)) {
		struct ibv_qp_ex *qp = native;

		qp->wr_id = wr_id;
		qp->wr_flags = flags;
		ibv_wr_start(qp);
		build_send(qp, as_send(wr));
		return submit_built(poster, qp, wr);
	}
	copy.wr_id = wr_id;
	copy.next = NULL;
	copy_request(kind, (struct any_wr *)&copy, wr);
	if (kind == WR_ID_SEND)
		copy.send_flags = flags;
	return submit_copies(kind, poster, native, (struct any_wr *)&copy, (struct any_wr *)&copy);
}

/* The flags that the device is to get for a single send. */
static ALWAYS_INLINE unsigned signal_one(struct poster *poster, unsigned flags, uint64_t seq)
{
	if (unlikely(!(flags & IBV_SEND_SIGNALED))) {
		uint64_t unsignaled = seq - load_relaxed(&poster->signaled);

		flags = device_flags(poster, flags, &unsignaled, true,
				     ring_room(&queue_of(poster)->ring, seq) == 1);
		if (unsignaled)
			return flags;
	}
	store_relaxed(&poster->signaled, seq + 1);
	return flags;
}

/*
 * post_chain() for a single plain request, which has nothing to undo. It returns POST_AGAIN for any
 * other request, or if the queue is full. native is the poster's, from the caller's memo.
 */
static ALWAYS_INLINE int post_one(const enum wr_id_kind kind, struct poster *poster, void *native,
				  const struct any_wr *wr, const bool may_build)
{
	struct plain plain;
	struct ibv_wc *record;
	uint64_t seq, wr_id;

	if (!check_plain(kind, poster, wr, &plain))
		return POST_AGAIN;
	seq = next_seq(kind, poster);
	record = kind == WR_ID_SHARED
			 ? shared_claim(shared_of(poster))
			 : ring_claim(&queue_of(poster)->ring, seq, kind == WR_ID_SEND);
	if (unlikely(!record))
		return POST_AGAIN;
	if (likely(plain.use))
		note_key(kind, plain.use, record, seq, seq, true);
	record_plain(kind, record, wr, &plain, status_of(poster, plain.flags));
	if (kind == WR_ID_SEND)
		plain.flags = signal_one(poster, plain.flags, seq);
	wr_id = issue_wr_id(kind, poster, record, seq);
	publish(kind, poster, wr, record, seq + 1);
	return submit_one(kind, poster, native, wr, wr_id, plain.flags, may_build);
}

/* Gives the device a chain of plain sends, which are the requests from first to end. */
static ALWAYS_INLINE int build_chain(struct poster *poster, const struct any_wr *chain,
				     uint64_t first, uint64_t end, bool fills)
{
	struct ibv_qp_ex *const qp = poster->native;
	uint64_t unsignaled = first - load_relaxed(&poster->signaled);
	uint64_t wr_id = ring_wr_id(&queue_of(poster)->ring, first);
	const struct ibv_send_wr *wr = as_send(chain);

	ibv_wr_start(qp);
	do {
		qp->wr_id = wr_id;
		qp->wr_flags = device_flags(poster, wr->send_flags, &unsignaled, !wr->next, fills);
		build_send(qp, wr);
		wr_id += RING_WR_ID_STEP;
	} while ((wr = wr->next));
	store_relaxed(&poster->signaled, end - unsignaled);
	return submit_built(poster, qp, chain);
}

/*
 * How post_chain() is compiled. In the plain forms it calls nothing but the device, and returns
 * POST_AGAIN for a request that is not plain, or if the queue is full.
 */
enum chain_form {
	BUILD_PLAIN, /* for a poster that builds */
	COPY_PLAIN,
	COPY_ANY,
};

/* A place in a chain: a request, and where its record and its copy go. */
struct cursor {
	const struct any_wr *wr;
	struct ibv_wc *record;
	struct any_wr *copy;
};

static ALWAYS_INLINE void take_plain(const enum wr_id_kind kind, const enum chain_form form,
				     const struct cursor *at, const struct plain *plain,
				     enum ibv_wc_status status, uint64_t wr_id)
{
	record_plain(kind, at->record, at->wr, plain, status);
	if (form != BUILD_PLAIN)
		copy_in_chain(kind, at->copy, at->wr, wr_id);
}

/*
 * Takes plain request seq, and as many of those after it as are alike, below limit. Most chains are
 * one such run, perhaps with another request at the end. It leaves the cursor at the last of them,
 * and returns how many.
 */
static ALWAYS_INLINE uint64_t take_run(const enum wr_id_kind kind, const enum chain_form form,
				       struct poster *poster, struct cursor *at,
				       struct plain *plain, uint64_t seq, uint64_t limit)
{
	const enum ibv_wc_status status = status_of(poster, plain->flags);
	const uint64_t first = issue_wr_id(kind, poster, at->record, seq);
	const struct any_wr *next = at->wr->next;
	uint64_t wr_id = first + RING_WR_ID_STEP, end;

	take_plain(kind, form, at, plain, status, first);
	if (kind == WR_ID_SHARED || !next || !check_alike(kind, next, plain))
		return 1;
	/* A run ends where the ring wraps. */
	end = first + min_size(limit - seq, ring_until_wrap(&queue_of(poster)->ring, seq)) *
			      RING_WR_ID_STEP;
	while (likely(wr_id != end)) {
		*at = (struct cursor){ next, at->record + 1,
				       form == BUILD_PLAIN ? NULL : copy_after(kind, at->copy) };
		next = next->next;
		take_plain(kind, form, at, plain, status, wr_id);
		wr_id += RING_WR_ID_STEP;
		if (unlikely(!next) || !check_alike(kind, next, plain))
			break;
	}
	return (wr_id - first) / RING_WR_ID_STEP;
}

/* Posts a chain, under the post lock. */
static ALWAYS_INLINE int post_chain(const enum wr_id_kind kind, const enum chain_form form,
				    struct poster *poster, const struct any_wr *chain)
{
	struct ibv_send_wr stack[STACK_COPIES];
	struct any_wr *const copies = unlikely(poster->copies) ? poster->copies : (void *)stack;
	struct shared_queue *const shared = shared_of(poster);
	const struct ring *const ring = &queue_of(poster)->ring;
	const uint64_t first = next_seq(kind, poster);
	const uint64_t room = kind == WR_ID_SHARED ? shared_room(shared) : ring_room(ring, first);
	const uint64_t limit = first + (form == BUILD_PLAIN || unlikely(poster->copies)
						? room
						: min_size(room, STACK_COPIES));
	struct list *place = kind == WR_ID_SHARED ? &shared->stash : NULL;
	struct cursor at = { .wr = chain, .copy = copies };
	unsigned common_flags = UINT_MAX;
	uint64_t seq = first;
	int err = POST_AGAIN;

	for (;;) {
		struct plain plain;

		if (unlikely(seq == limit) && form == COPY_ANY)
			return ibal__post_refuse_full(kind, poster, chain, (uint32_t)(seq - first));
		if (unlikely(seq == limit))
			goto undo;
		if (kind == WR_ID_SHARED) {
			if (unlikely(place->next == &shared->stash) &&
			    (form != COPY_ANY || (err = ibal__shared_restock(shared))))
				goto undo;
			place = place->next;
		}
		at.record = kind == WR_ID_SHARED ? shared_record_begin(shared_record_at(place))
						 : ring_place(ring, seq);
		if (likely(check_plain(kind, poster, at.wr, &plain))) {
			seq += take_run(kind, form, poster, &at, &plain, seq, limit);
			if (likely(plain.use))
				note_key(kind, plain.use, at.record, first, seq - 1, false);
		} else if (form == COPY_ANY) {
			at.record->wr_id = at.wr->wr_id;
			copy_in_chain(kind, at.copy, at.wr,
				      issue_wr_id(kind, poster, at.record, seq));
			err = ibal__post_describe(kind, poster, at.wr, at.record, at.copy,
						  (uint32_t)(seq++ - first));
			if (err)
				goto undo;
		} else {
			goto undo;
		}
		common_flags &= plain.flags;
		at.wr = at.wr->next;
		if (!at.wr)
			break;
		if (form != BUILD_PLAIN)
			at.copy = copy_after(kind, at.copy);
	}

	if (form == BUILD_PLAIN) {
		publish(kind, poster, chain, at.record, seq);
		return build_chain(poster, chain, first, seq, seq - first == room);
	}
	at.copy->next = NULL;
	if (kind == WR_ID_SEND)
		store_relaxed(&poster->signaled,
			      common_flags & IBV_SEND_SIGNALED
				      ? seq
				      : seq - signal_copies(poster, (void *)copies, first,
							    seq - first == room));
	publish(kind, poster, chain, at.record, seq);
	return submit_copies(kind, poster, poster->native, chain, copies);

undo:
	return ibal__post_undo(kind, poster, chain, (uint32_t)(seq - first), err);
}

static inline struct biased_lock *lock_of_poster(void *poster)
{
	return ((struct poster *)poster)->lock;
}

static inline void *native_of_poster(const void *poster)
{
	return ((const struct poster *)poster)->native;
}

#define POST_CALL(class, poster_of)                                         \
	.cls = &(class), .part_of = (poster_of), .lock_of = lock_of_poster, \
	.native_of = native_of_poster, .entry = ENTRY_FOR_LEAF

/* Each belongs in a function of its own, so that it saves only the registers that it needs. */
enum post_form {
	ONE_BY_MEMO,   /* a single request, by a handle that the thread has a memo of */
	ONE_BY_SEARCH, /* its QP is probably not in the cache, so a copy is the faster way */
	CHAIN,
};

/* The fast path of a public post call, for plain requests. It may return POST_AGAIN. */
static ALWAYS_INLINE int post_by_shortcut(const enum wr_id_kind kind, const enum post_form form,
					  const struct call *call, ibal_obj_t handle,
					  const struct any_wr *chain)
{
	const struct pin_ctx ctx = pin_ctx_for(handle);
	const struct pin_memo *memo = shortcut_enter(call, ctx, form != ONE_BY_MEMO);
	struct cq *occupied = NULL;
	int result;

	if (unlikely(!memo))
		return POST_AGAIN;
	if (SANITIZING && kind != WR_ID_SHARED &&
	    !cq_try_enter(cold(queue_of(memo->part))->cq, &occupied))
		result = POST_AGAIN;
	else if (form != CHAIN)
		result = post_one(kind, memo->part, memo->native, chain, form == ONE_BY_MEMO);
	else if (kind == WR_ID_SEND && ((struct poster *)memo->part)->builds)
		result = post_chain(kind, BUILD_PLAIN, memo->part, chain);
	else
		result = post_chain(kind, COPY_PLAIN, memo->part, chain);
	cq_leave(&occupied);
	biased_unlock(memo->guard);
	reserved_unpin(ctx, ENTRY_FOR_LEAF, memo->slot);
	return result;
}

#endif
