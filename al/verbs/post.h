/*
 * Posting, to send queues, receive queues and SRQs alike. One pass over the chain checks each work
 * request, records it, notes its keys and copies it under a wr_id of ours. Then the device gets the
 * copies in one call. A post never rereads a request that the device has.
 *
 * The kind of queue and the form of the loop are constants wherever it is inlined, so a post pays
 * only for what it uses.
 */
#ifndef AL_VERBS_POST_H
#define AL_VERBS_POST_H

#include <string.h>

#include "al/verbs/cq.h"
#include "al/verbs/shared_queue.h"
#include "al/verbs/shortcut.h"
#include "complib/usdt.h"

#define STACK_COPIES 32
#define PLAIN_FLAGS ((unsigned)(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED))
/* Nothing has been posted: try the chain again with POST_ANY. */
#define POST_AGAIN 1

/*
 * A plain request has one non-empty SGE, with a key that the queue has seen before, and passes the
 * inline checks. The first two forms call nothing but the device, and return POST_AGAIN for any
 * other request or for a full queue.
 */
enum post_form {
	POST_ONE_PLAIN,
	POST_PLAIN,
	POST_ANY,
};

/* Both kinds of work request begin with the four fields of a receive. */
struct __attribute__((may_alias)) any_wr {
	uint64_t wr_id;
	struct any_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

/* For a poster whose dev, type, depth and max_sge are set. object is the state of the QP or SRQ. */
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

/* post_chain() with POST_PLAIN. */
int ibal__post_plain(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain);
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

static ALWAYS_INLINE size_t wr_size(enum wr_id_kind kind)
{
	return kind == WR_ID_SEND ? sizeof(struct ibv_send_wr) : sizeof(struct ibv_recv_wr);
}

/* ibal__post_undo(), with no call where there is nothing to do. */
static ALWAYS_INLINE int undo(enum wr_id_kind kind, struct poster *poster,
			      const struct any_wr *chain, uint64_t count, int err)
{
	return count || err < 0 ? ibal__post_undo(kind, poster, chain, (uint32_t)count, err) : err;
}

/*
 * The fields that the inline checks use. They are read once, since the compiler cannot rule out
 * aliasing.
 */
struct plain_wr {
	uint32_t length, lkey;
	unsigned opcode, flags;
};

/* The checks that most requests need. */
static ALWAYS_INLINE bool read_plain(enum wr_id_kind kind, const struct poster *poster,
				     const struct any_wr *wr, uint32_t opcodes,
				     struct plain_wr *plain)
{
	const struct ibv_send_wr *send = (const struct ibv_send_wr *)wr;
	const struct ibv_sge *sge = wr->sg_list;

	plain->flags = kind == WR_ID_SEND ? send->send_flags : 0;
	if (unlikely(wr->num_sge != 1) || unlikely(!sge))
		return false;
	plain->length = sge->length;
	plain->lkey = sge->lkey;
	if (kind != WR_ID_SEND)
		return likely(opcodes & 1) && likely(plain->length);
	plain->opcode = send->opcode;
	/* The four flags that we know are the low bits, so one test bounds them and the opcode. */
	if (unlikely((plain->opcode | plain->flags) > (PLAIN_FLAGS | IBV_SEND_INLINE)) ||
	    unlikely(!(opcodes >> plain->opcode & 1)))
		return false;
	/* A length of 0 wraps round. */
	if (plain->flags & IBV_SEND_INLINE)
		return likely(plain->opcode != IBV_WR_RDMA_READ) &&
		       likely(plain->length - 1 < poster->max_inline);
	return likely(plain->length - 1 < poster->max_message);
}

/* Records that request seq uses the key. */
static ALWAYS_INLINE void note_key(enum wr_id_kind kind, struct key_use *use, struct ibv_wc *record,
				   uint64_t seq)
{
	if (kind == WR_ID_SHARED) {
		struct shared_record *shared = container_of(record, struct shared_record, record);

		shared->keys[shared->key_count++] = use;
		counter_add(&use->last, 1);
	} else {
		store_release(&use->last, seq + 1);
	}
}

/* The last key that this post looked up, so that a chain with one key searches only once. */
struct last_key {
	uint64_t lkey;
	struct key_use *use;
};

/* Checks a plain request, notes its key and completes its record. Returns false for any other. */
static ALWAYS_INLINE bool describe_plain(enum wr_id_kind kind, struct poster *poster,
					 const struct any_wr *wr, uint32_t opcodes,
					 struct plain_wr *plain, struct last_key *last,
					 struct ibv_wc *record, uint64_t first, uint64_t seq,
					 const bool one)
{
	if (unlikely(!read_plain(kind, poster, wr, opcodes, plain)))
		return false;
	if (likely(!(plain->flags & IBV_SEND_INLINE))) {
		if (plain->lkey != last->lkey) {
			last->use = keys_find(&poster->keys, plain->lkey);
			if (unlikely(!last->use))
				return false;
			last->lkey = plain->lkey;
			if (kind != WR_ID_SHARED)
				key_use_begin(last->use, first, one);
		}
		note_key(kind, last->use, record, seq);
	}
	if (kind == WR_ID_SEND) {
		record->opcode = (enum ibv_wc_opcode)wc_opcodes[plain->opcode];
		record->byte_len = plain->length;
	}
	return true;
}

/* Skips the end of a send, which is only for atomics and binds: ibal__post_describe() copies it. */
static ALWAYS_INLINE void copy_request(enum wr_id_kind kind, struct any_wr *copy,
				       const struct any_wr *wr)
{
	const size_t end = kind == WR_ID_SEND ? offsetof(struct ibv_send_wr, wr.atomic.rkey)
					      : sizeof(struct ibv_recv_wr);

	memcpy(&copy->sg_list, &wr->sg_list, end - offsetof(struct any_wr, sg_list));
}

static ALWAYS_INLINE int post_to_device(enum wr_id_kind kind, void *native, void *copies,
					void **bad)
{
	if (kind == WR_ID_SEND)
		return ibv_post_send(native, copies, (struct ibv_send_wr **)bad);
	if (kind == WR_ID_RECV)
		return ibv_post_recv(native, copies, (struct ibv_recv_wr **)bad);
	return ibv_post_srq_recv(native, copies, (struct ibv_recv_wr **)bad);
}

/*
 * Under the post lock. copies has room for poster->capacity requests, or with POST_ONE_PLAIN for
 * one. selective is poster->selective.
 */
static ALWAYS_INLINE int post_chain(const enum wr_id_kind kind, const enum post_form form,
				    const bool selective, struct poster *poster,
				    const struct any_wr *chain, struct any_wr *copies)
{
	const bool one = form == POST_ONE_PLAIN, is_shared = kind == WR_ID_SHARED;
	struct shared_queue *const shared = shared_of(poster);
	struct ring *const ring = &queue_of(poster)->ring;
	const uint32_t opcodes = load_acquire(&poster->plain_opcodes);
	const uint64_t first = is_shared ? shared->next_seq : load_relaxed(&ring->tail);
	const uint64_t full =
		is_shared ? first + shared_room(shared) : load_acquire(&ring->head) + ring->depth;
	const uint64_t limit = one ? full : first + min_size(full - first, poster->capacity);
	uint64_t seq = first, signaled = selective ? load_relaxed(&poster->signaled) : 0;
	struct list *place = is_shared ? &shared->stash : NULL;
	struct last_key last = { .lkey = NO_KEY };
	struct ibv_wc *record = is_shared ? NULL : ring_record(ring, first);
	uint64_t wr_id = is_shared ? 0 : ring_wr_id(ring, first);
	struct any_wr *copy = copies;
	void *bad = NULL;
	int err = POST_AGAIN;

	for (const struct any_wr *wr = chain;; copy = copy->next) {
		struct plain_wr plain;

		if (unlikely(seq == limit) && form == POST_ANY)
			return ibal__post_refuse_full(kind, poster, chain, (uint32_t)(seq - first));
		if (unlikely(seq == limit))
			return undo(kind, poster, chain, seq - first, POST_AGAIN);
		if (is_shared) {
			if (unlikely(place->next == &shared->stash) &&
			    (form != POST_ANY || (err = ibal__shared_restock(shared))))
				return undo(kind, poster, chain, seq - first, err);
			place = place->next;
			record = shared_record_begin(shared_record_at(place));
		}

		if (likely(describe_plain(kind, poster, wr, opcodes, &plain, &last, record, first,
					  seq, one))) {
			copy_request(kind, copy, wr);
		} else if (form == POST_ANY) {
			last.lkey = NO_KEY;
			copy_request(kind, copy, wr);
			err = ibal__post_describe(kind, poster, wr, record, copy,
						  (uint32_t)(seq - first));
			if (err)
				return undo(kind, poster, chain, seq - first + 1, err);
		} else {
			return undo(kind, poster, chain, seq - first, POST_AGAIN);
		}
		record->wr_id = wr->wr_id;
		if (kind != WR_ID_SEND)
			record->opcode = IBV_WC_RECV;
		copy->wr_id = is_shared ? shared_record_issue(shared_record_at(place), seq) : wr_id;
		wr = one ? NULL : wr->next;
		seq++;

		if (kind == WR_ID_SEND) {
			const bool silent = selective && !(plain.flags & IBV_SEND_SIGNALED);

			if (selective)
				record->status = silent ? RECORD_SILENT : IBV_WC_SUCCESS;
			/* A post may end unsignaled only if a probe can follow it, and fits. */
			if (!silent || seq - signaled >= poster->signal_every ||
			    (!wr && (!poster->can_probe || seq == full))) {
				((struct ibv_send_wr *)copy)->send_flags =
					plain.flags | IBV_SEND_SIGNALED;
				signaled = seq;
			}
		}
		if (!wr)
			break;
		copy->next = (struct any_wr *)((char *)copy + wr_size(kind));
		wr_id += RING_WR_ID_STEP;
		if (!is_shared)
			record = likely(seq & ring->mask) ? record + 1 : ring->records;
	}
	copy->next = NULL;

	if (selective)
		store_relaxed(&poster->signaled, signaled);
	if (is_shared)
		ibal__shared_publish(shared, place, (uint32_t)(seq - first));
	else
		store_release(&ring->tail, seq);
	USDT(post, poster->handle, kind, chain);
	test_hook(HOOK_POST_RECORDED, poster->handle);
	err = post_to_device(kind, poster->native, copies, &bad);
	if (unlikely(err) || unlikely(bad))
		return ibal__post_recover(kind, poster, chain, copies, err, bad);
	test_hook(HOOK_POST_DONE, poster->handle);
	return 0;
}

static ALWAYS_INLINE int post_locked(const enum wr_id_kind kind, const enum post_form form,
				     struct poster *poster, const void *chain, void *copies)
{
	if (kind == WR_ID_SEND && poster->selective)
		return post_chain(kind, form, true, poster, chain, copies);
	return post_chain(kind, form, false, poster, chain, copies);
}

static inline struct biased_lock *lock_of_poster(void *poster)
{
	return ((struct poster *)poster)->lock;
}

#define POST_CALL(class, type, member)                                                \
	.cls = &(class), .offset = offsetof(type, member), .lock_of = lock_of_poster, \
	.entry = ENTRY_FOR_LEAF

/* The fast path of a public post call, for plain requests. It may return POST_AGAIN. */
static ALWAYS_INLINE int post_by_shortcut(const enum wr_id_kind kind, const struct call *call,
					  ibal_obj_t handle, const struct any_wr *chain)
{
	const struct pin_ctx ctx = pin_ctx_for(handle);
	const struct pin_memo *memo = likely(chain) ? shortcut_enter(call, ctx) : NULL;
	struct cq *occupied = NULL;
	struct poster *poster;
	int result;

	if (unlikely(!memo))
		return POST_AGAIN;
	poster = memo->part;
	if (SANITIZING && kind != WR_ID_SHARED && !cq_try_enter(queue_of(poster)->cq, &occupied)) {
		result = POST_AGAIN;
	} else if (likely(!chain->next)) {
		struct ibv_send_wr copy;

		result = post_locked(kind, POST_ONE_PLAIN, poster, chain, &copy);
	} else {
		result = ibal__post_plain(kind, poster, chain);
	}
	cq_leave(&occupied);
	biased_unlock(memo->guard);
	reserved_unpin(ctx, ENTRY_FOR_LEAF, memo->slot);
	return result;
}

#endif
