/* The checks of a post that are inlined, since they are all that most work requests need. */
#ifndef AL_VERBS_PLAIN_H
#define AL_VERBS_PLAIN_H

#include "al/verbs/dev.h"
#include "al/verbs/queue.h"

#define PLAIN_FLAGS ((unsigned)(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED))

/* Both kinds of work request begin with the four fields of a receive. */
struct __attribute__((may_alias)) any_wr {
	uint64_t wr_id;
	struct any_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

static ALWAYS_INLINE const struct ibv_send_wr *as_send(const struct any_wr *wr)
{
	return (const struct ibv_send_wr *)wr;
}

/*
 * What the inline checks find out about a "plain" request: one that passes them, and has one
 * non-empty SGE, with a key that the queue has seen before.
 */
struct plain {
	unsigned opcode, flags; /* of a send */
	uint32_t length, lkey;
	uint32_t longest;    /* the most bytes that such a request can have */
	struct key_use *use; /* NULL for an inline send */
};

/* Returns whether a request is plain. It changes nothing in the queue. */
static ALWAYS_INLINE bool check_plain(enum wr_id_kind kind, struct poster *poster,
				      const struct any_wr *wr, struct plain *plain)
{
	plain->opcode = kind == WR_ID_SEND ? as_send(wr)->opcode : 0;
	plain->flags = kind == WR_ID_SEND ? as_send(wr)->send_flags : 0;
	/* The four flags that we know are the low bits, so one test bounds them and the opcode. */
	if (unlikely((plain->opcode | plain->flags) > (PLAIN_FLAGS | IBV_SEND_INLINE)))
		return false;
	if (unlikely(!(load_acquire(&poster->plain_opcodes) >> plain->opcode & 1)))
		return false;
	if (unlikely(wr->num_sge != 1))
		return false;
	if (unlikely(!wr->sg_list))
		return false;
	plain->length = wr->sg_list->length;
	plain->lkey = wr->sg_list->lkey;
	/* A length of 0 wraps round. */
	if (unlikely(plain->flags & IBV_SEND_INLINE)) {
		plain->longest = poster->max_inline;
		plain->use = NULL;
		return likely(plain->length - 1 < plain->longest) &&
		       likely(plain->opcode != IBV_WR_RDMA_READ);
	}
	plain->longest = kind == WR_ID_SEND ? poster->max_message : UINT32_MAX;
	if (unlikely(plain->length - 1 >= plain->longest))
		return false;
	plain->use = keys_find(&poster->recent, plain->lkey);
	return likely(plain->use);
}

/* Two neighbouring fields as one number, which the compiler reads with one load. */
static ALWAYS_INLINE uint64_t pair_of(uint32_t low, uint32_t high)
{
	return low | (uint64_t)high << 32;
}

/* check_plain(), for a request that differs from the previous one only in its buffers. */
static ALWAYS_INLINE bool check_alike(enum wr_id_kind kind, const struct any_wr *wr,
				      struct plain *plain)
{
	const unsigned opcode = kind == WR_ID_SEND ? as_send(wr)->opcode : 0;
	uint64_t sge;

	if (unlikely(pair_of((uint32_t)wr->num_sge, opcode) != pair_of(1, plain->opcode)))
		return false;
	if ((kind == WR_ID_SEND && unlikely(as_send(wr)->send_flags != plain->flags)) ||
	    unlikely(!wr->sg_list))
		return false;
	sge = pair_of(wr->sg_list->length, wr->sg_list->lkey);
	plain->length = (uint32_t)sge;
	/* The same key, and a length from 1 to the longest. */
	return likely(sge - pair_of(1, plain->lkey) < plain->longest);
}

/* The status that a send's record starts with. */
static ALWAYS_INLINE enum ibv_wc_status status_of(const struct poster *poster, unsigned flags)
{
	return flags & IBV_SEND_SIGNALED ? IBV_WC_SUCCESS : (enum ibv_wc_status)poster->unsignaled;
}

static ALWAYS_INLINE void record_plain(enum wr_id_kind kind, struct ibv_wc *record,
				       const struct any_wr *wr, const struct plain *plain,
				       enum ibv_wc_status status)
{
	record->wr_id = wr->wr_id;
	if (kind == WR_ID_SEND)
		record_success(record, status, (enum ibv_wc_opcode)wc_opcodes[plain->opcode],
			       plain->length);
}

#endif
