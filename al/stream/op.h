/* A stream's reads and writes, from submission to callback. The caller holds the stream's lock. */
#ifndef AL_STREAM_OP_H
#define AL_STREAM_OP_H

#include <ibal/stream.h>

#include "complib/hash.h"
#include "complib/list.h"

struct stream;

struct op {
	struct list link;
	struct stream *stream;
	struct ibal_io io;
	size_t length;
	unsigned refs;	    /* MRs of its memory, and threads that are registering one */
	unsigned transfers; /* its unanswered offers, or its unfinished fetch */
	/* if not 0, the status to finish with as soon as its transfers have ended */
	int stop;
	bool late; /* posted after the stream had ended */
	bool copy_only;

	bool indexed, in_hash; /* if several share an id, only one of them is in the hash */
	struct hash_node node;
	struct list same_id;

	/* iov has no empty entry. The next byte to move is at "offset" in iov[at]. */
	int count, at;
	size_t offset;
	struct iovec iov[];
};

/* One direction's operations, oldest first. */
struct op_queue {
	struct list waiting;
	struct list finished; /* finished, but still referenced, or behind one that is */
};

struct ops {
	struct op_queue reads, writes;
	struct list done; /* for on_io or on_reclaim */
	struct list spare;
	unsigned spares;
	size_t outstanding, late; /* late operations are included in outstanding */
	bool ended;
	struct hash by_id; /* filled only by a cancel, so that other calls do not pay for it */
};

static inline struct op *op_first(const struct list *list)
{
	return list_empty(list) ? NULL : container_of(list->next, struct op, link);
}

/* The part of the current buffer that has not been moved. */
static inline struct iovec op_piece(const struct op *op)
{
	const struct iovec *iov = &op->iov[op->at];

	return (struct iovec){ (char *)iov->iov_base + op->offset, iov->iov_len - op->offset };
}

/* bytes must not exceed the length of op_piece(). */
static inline void op_advance(struct op *op, size_t bytes)
{
	op->io.bytes += bytes;
	op->offset += bytes;
	if (op->offset == op->iov[op->at].iov_len) {
		op->at++;
		op->offset = 0;
	}
}

void ibal__ops_init(struct ops *ops);
/* Frees the operations that wait for reuse, until only keep are left. */
void ibal__ops_free_spares(struct ops *ops, unsigned keep);

/* Checks the caller's vector and queues an operation. It sets the last error if it fails. */
int ibal__op_add(struct ops *ops, struct stream *stream, const struct iovec *iov, int count,
		 const struct ibal_io *io);
void ibal__op_finish(struct ops *ops, struct op *op, int status);
void ibal__op_put(struct ops *ops, struct op *op);
/* Removes the oldest operation that is done, and stores its result. False if there is none. */
bool ibal__op_take(struct ops *ops, struct ibal_io *io);
/* Returns an unfinished operation with that id, or NULL. No later call returns the same one. */
struct op *ibal__op_claim(struct ops *ops, uint64_t id);

#endif
