/*
 * Posting, to send queues, receive queues and SRQs alike. One pass over the chain checks each work
 * request, records it, notes its keys and copies it under a wr_id of ours. Then the device gets the
 * copies in one call. A post never looks again at a request that the device has.
 *
 * The kind of queue is a constant wherever this is inlined, so each kind pays only for its own.
 */
#ifndef AL_VERBS_POST_H
#define AL_VERBS_POST_H

#include <string.h>

#include "al/verbs/cq.h"
#include "al/verbs/shared_queue.h"

#define STACK_COPIES 32
#define PLAIN_FLAGS ((unsigned)(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED))
/* The chain did not fit, and something has changed since: post it again. */
#define POST_AGAIN 1

/* Both kinds of work request begin with the four fields of a receive. */
struct __attribute__((may_alias)) any_wr {
	uint64_t wr_id;
	struct any_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

/* For a poster whose dev, depth and max_sge are set. object is the state of the QP or SRQ. */
void ibal__poster_init(struct poster *poster, const void *object, bool single_threaded);
/* After that, for a send queue. */
void ibal__poster_init_sends(struct poster *poster);
/* Whether the QP's read depth is more than 0. */
void ibal__poster_allow_reads(struct poster *poster, bool allowed);
void ibal__poster_free(struct poster *poster);

/* Posts a probe, if queue_needs_probe(). */
void ibal__post_probe(struct queue *queue);
/*
 * For a queue whose gate has been closed: waits for the posts that found it open, and follows a
 * silent tail with a probe, so that the device's flush has a completion to give.
 */
void ibal__post_finish(struct queue *queue);

/* The rest is for post() alone. */

int ibal__post_carefully(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain);
/* As describe(), for any request. index is its place in the chain. */
int ibal__post_describe(enum wr_id_kind kind, struct poster *poster, const struct any_wr *wr,
			struct record *record, struct any_wr *copy, uint32_t index);
int ibal__post_refuse_closed(const struct poster *poster);
/* The ring, or the room for copies, has run out after that many requests. */
int ibal__post_refuse_full(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
			   uint32_t recorded);
/* Forgets the first count requests, and returns err. -ENOMEM gets its text here. */
int ibal__post_undo(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
		    uint32_t count, int err);
/* The device has not taken all of the copies. result and bad are what it said. */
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

/* Returns false if there is no memory. */
static ALWAYS_INLINE bool note_key(enum wr_id_kind kind, struct poster *poster, uint32_t lkey,
				   struct record *record, uint64_t first, uint64_t seq)
{
	struct key_use *use = keys_get(&poster->keys, lkey);

	if (unlikely(!use))
		return false;
	if (kind == WR_ID_SHARED) {
		struct shared_record *shared = container_of(record, struct shared_record, record);

		shared->keys[shared->key_count++] = use;
		counter_add(&use->last, 1);
	} else {
		key_use_note(use, first, seq);
	}
	return true;
}

/* Whether a send with one SGE of that length is sound, by the checks that most sends need. */
static ALWAYS_INLINE bool is_plain_send(const struct poster *poster, const struct ibv_send_wr *wr,
					uint32_t length, bool is_inline)
{
	const unsigned opcode = wr->opcode;
	const uint32_t opcodes =
		is_inline ? poster->plain_inline_opcodes : load_relaxed(&poster->plain_opcodes);

	/* A length of 0 wraps round, and so is not plain. */
	return likely(opcode < 32) && likely(opcodes >> opcode & 1) &&
	       likely(!(wr->send_flags & ~(PLAIN_FLAGS | (is_inline ? IBV_SEND_INLINE : 0U)))) &&
	       likely(length - 1 < (is_inline ? poster->max_inline : poster->max_message));
}

/* Checks a request, and completes its record and its copy. Returns 0, or an error. */
static ALWAYS_INLINE int describe(enum wr_id_kind kind, struct poster *poster, uint64_t first,
				  uint64_t seq, const struct any_wr *wr, struct record *record,
				  struct any_wr *copy)
{
	const struct ibv_send_wr *send = (const struct ibv_send_wr *)wr;
	const struct ibv_sge *sge = wr->sg_list;

	if (likely(wr->num_sge == 1) && likely(sge)) {
		if (kind != WR_ID_SEND) {
			if (likely(sge->length) && likely(!poster->traced))
				return note_key(kind, poster, sge->lkey, record, first, seq)
					       ? 0
					       : -ENOMEM;
		} else if (send->send_flags & IBV_SEND_INLINE) {
			/* The device copies the data at once, so the request names no MR. */
			if (likely(is_plain_send(poster, send, sge->length, true))) {
				record->wc.opcode = (enum ibv_wc_opcode)wc_opcodes[send->opcode];
				record->wc.byte_len = sge->length;
				return 0;
			}
		} else if (likely(is_plain_send(poster, send, sge->length, false))) {
			record->wc.opcode = (enum ibv_wc_opcode)wc_opcodes[send->opcode];
			record->wc.byte_len = sge->length;
			return note_key(kind, poster, sge->lkey, record, first, seq) ? 0 : -ENOMEM;
		}
	}
	return ibal__post_describe(kind, poster, wr, record, copy, (uint32_t)(seq - first));
}

/* Decides whether the user and the device are to signal a send. */
static ALWAYS_INLINE void choose_signal(const struct poster *poster, struct record *record,
					struct ibv_send_wr *copy, unsigned flags, uint64_t seq,
					uint64_t *signaled)
{
	if (unlikely(poster->selective)) {
		record->silent = !(flags & IBV_SEND_SIGNALED);
		if (record->silent && seq + 1 - *signaled < poster->signal_every)
			return;
		*signaled = seq + 1;
	}
	copy->send_flags = flags | IBV_SEND_SIGNALED;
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

/* Under the post lock. stack has room for STACK_COPIES. It may return POST_AGAIN. */
static ALWAYS_INLINE int post_chain(const enum wr_id_kind kind, struct poster *poster,
				    const struct any_wr *chain, void *stack)
{
	struct shared_queue *const shared = kind == WR_ID_SHARED ? shared_of(poster) : NULL;
	struct ring *const ring = kind == WR_ID_SHARED ? NULL : &queue_of(poster)->ring;
	const uint64_t first = shared ? shared->next_seq : load_relaxed(&ring->tail);
	const uint64_t room = shared ? shared_room(shared) : ring_room(ring, first);
	const uint64_t limit = first + min_size(room, poster->capacity);
	struct any_wr *const copies = unlikely(poster->copies) ? poster->copies : stack;
	struct any_wr *copy = copies;
	struct list *place = shared ? &shared->stash : NULL;
	uint64_t seq = first, signaled;
	void *bad = NULL;
	int result;

	if (unlikely(load_acquire(&poster->gate) != POSTS_OPEN))
		return ibal__post_refuse_closed(poster);
	signaled = kind == WR_ID_SEND ? load_relaxed(&poster->signaled) : 0;
	for (const struct any_wr *wr = chain;; copy = copy->next) {
		const uint32_t count = (uint32_t)(seq - first);
		struct record *record;

		if (unlikely(seq == limit))
			return ibal__post_refuse_full(kind, poster, chain, count);
		/* A send's other bytes are for atomics, and for opcodes that we refuse. */
		memcpy(&copy->sg_list, &wr->sg_list,
		       (kind == WR_ID_SEND ? offsetof(struct ibv_send_wr, wr.atomic.rkey)
					   : sizeof(struct ibv_recv_wr)) -
			       offsetof(struct any_wr, sg_list));
		if (shared) {
			if (unlikely(place->next == &shared->stash) && ibal__shared_restock(shared))
				return ibal__post_undo(kind, poster, chain, count, -ENOMEM);
			place = place->next;
			record = &shared_record_at(place)->record;
			shared_record_at(place)->key_count = 0;
			copy->wr_id = shared_record_issue(shared_record_at(place), seq);
		} else {
			record = ring_record(ring, seq);
			copy->wr_id = ring_wr_id(ring, seq);
		}
		record->wc.wr_id = wr->wr_id;
		if (kind != WR_ID_SEND)
			record->wc.opcode = IBV_WC_RECV;
		result = describe(kind, poster, first, seq, wr, record, copy);
		if (unlikely(result))
			return ibal__post_undo(kind, poster, chain, count + 1, result);
		if (kind == WR_ID_SEND)
			choose_signal(poster, record, (struct ibv_send_wr *)copy,
				      ((const struct ibv_send_wr *)wr)->send_flags, seq, &signaled);
		seq++;
		wr = wr->next;
		if (!wr)
			break;
		copy->next = (struct any_wr *)((char *)copy + wr_size(kind));
	}
	copy->next = NULL;

	if (kind == WR_ID_SEND && unlikely(poster->selective)) {
		/* Leave a silent tail only where a probe can push it out, and never in a full ring.
		 */
		if (!poster->can_probe || seq - first == room) {
			((struct ibv_send_wr *)copy)->send_flags |= IBV_SEND_SIGNALED;
			signaled = seq;
		}
		store_relaxed(&poster->signaled, signaled);
	}
	if (shared)
		ibal__shared_publish(shared, place, (uint32_t)(seq - first));
	else
		store_release(&ring->tail, seq);
	test_hook(HOOK_POST_RECORDED, poster->handle);
	result = post_to_device(kind, poster->native, copies, &bad);
	if (unlikely(result || bad))
		return ibal__post_recover(kind, poster, chain, copies, result, bad);
	test_hook(HOOK_POST_DONE, poster->handle);
	return 0;
}

/* Takes the whole chain or none of it. stack has room for STACK_COPIES of the kind. */
static ALWAYS_INLINE int post(const enum wr_id_kind kind, struct poster *poster, const void *chain,
			      void *stack)
{
	int result = POST_AGAIN;

	if (likely(!poster->careful)) {
		const lock_hold hold = biased_lock(poster->lock);

		result = post_chain(kind, poster, chain, stack);
		biased_unlock(hold);
	}
	return likely(result != POST_AGAIN) ? result : ibal__post_carefully(kind, poster, chain);
}

#endif
