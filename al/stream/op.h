/* A stream's reads and writes, from their call until they come back. The caller holds its lock. */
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
	unsigned transfers; /* offers that are not answered, or a fetch that has not finished */
	int stop;	    /* the status to finish with, as soon as the peer lets go of it */
	bool late;	    /* posted after the stream had ended */
	bool copy_only;

	bool indexed, in_hash; /* of those that share an id, one is in the hash */
	struct hash_node node;
	struct list same_id;

	int count, at; /* iov has no empty entry; iov[at] has had offset bytes moved */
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
	size_t outstanding, late; /* the second counts some of the first */
	bool ended;
	struct hash by_id; /* filled by cancelling, so that nothing else pays for it */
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

/* bytes is no more than the piece. */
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
/* Forgets the oldest operation that is done, and gives its result. */
bool ibal__op_take(struct ops *ops, struct ibal_io *io);
/* Takes an unfinished operation with that id out of the index, never to be found again. */
struct op *ibal__op_claim(struct ops *ops, uint64_t id);

#endif
