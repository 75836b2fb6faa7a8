#include "al/stream/op.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include <ibal/class.h>

/* Operations with at most this many buffers are allocated at one size, and reused. */
#define SMALL_IOV 4
#define MAX_SPARES 1024

static struct op_queue *queue_of(struct ops *ops, const struct op *op)
{
	return op->io.is_write ? &ops->writes : &ops->reads;
}

void ibal__ops_init(struct ops *ops)
{
	list_init(&ops->reads.waiting);
	list_init(&ops->reads.finished);
	list_init(&ops->writes.waiting);
	list_init(&ops->writes.finished);
	list_init(&ops->done);
	list_init(&ops->spare);
}

void ibal__ops_free_spares(struct ops *ops, unsigned keep)
{
	for (; ops->spares > keep; ops->spares--)
		free(container_of(list_pop(&ops->spare), struct op, link));
}

/* Returns how many of the buffers are not empty. */
static int measure(const struct iovec *iov, int count, const char *verb, size_t *length)
{
	int used = 0;

	if (count < 0 || count > IBAL_STREAM_MAX_IOV)
		return ibal_set_error(-EINVAL, "cannot %s %d buffers: give at most %d", verb, count,
				      IBAL_STREAM_MAX_IOV);
	if (count && !iov)
		return ibal_set_error(-EINVAL, "cannot %s %d buffers: iov is NULL", verb, count);
	for (int i = 0; i < count; i++) {
		if (iov[i].iov_len > SSIZE_MAX - *length)
			return ibal_set_error(
				-EINVAL,
				"cannot %s: with buffer %d, the lengths sum past %zd bytes", verb,
				i, (ssize_t)SSIZE_MAX);
		if (iov[i].iov_len && !iov[i].iov_base)
			return ibal_set_error(-EINVAL, "cannot %s: buffer %d has %zu bytes at NULL",
					      verb, i, iov[i].iov_len);
		*length += iov[i].iov_len;
		used += iov[i].iov_len != 0;
	}
	return used;
}

static struct op *allocate(struct ops *ops, int count)
{
	if (count <= SMALL_IOV && ops->spares) {
		ops->spares--;
		return container_of(list_pop(&ops->spare), struct op, link);
	}
	return malloc(sizeof(struct op) +
		      sizeof(struct iovec) * max_u32((uint32_t)count, SMALL_IOV));
}

int ibal__op_add(struct ops *ops, struct stream *stream, const struct iovec *iov, int count,
		 const struct ibal_io *io)
{
	const char *verb = io->is_write ? "write" : "read";
	size_t length = 0;
	int used = measure(iov, count, verb, &length);
	struct op *op;

	if (used < 0)
		return used;
	if (!length && !io->is_write)
		return ibal_set_error(
			-EINVAL,
			"cannot read 0 bytes, which would look like the end of the stream");
	op = allocate(ops, used);
	if (!op)
		return ibal_set_error(-ENOMEM, "cannot %s: out of memory, with %zu outstanding",
				      verb, ops->outstanding);
	*op = (struct op){ .stream = stream, .io = *io, .length = length, .late = ops->ended };
	for (int i = 0; op->count < used; i++) {
		if (iov[i].iov_len)
			op->iov[op->count++] = iov[i];
	}
	list_append(&queue_of(ops, op)->waiting, &op->link);
	ops->outstanding++;
	ops->late += op->late;
	return 0;
}

static void enter_hash(struct ops *ops, struct op *op)
{
	ibal__hash_add(&ops->by_id, &op->node, op->io.id);
	op->in_hash = true;
}

/* Walks backwards, because the operations that are not yet indexed are the newest. */
static void index_queue(struct ops *ops, const struct op_queue *queue)
{
	for (struct list *at = queue->waiting.prev; at != &queue->waiting; at = at->prev) {
		struct op *op = container_of(at, struct op, link);
		struct hash_node *node;

		if (op->indexed)
			return;
		op->indexed = true;
		list_init(&op->same_id);
		node = hash_find(&ops->by_id, op->io.id);
		if (node)
			list_append(&container_of(node, struct op, node)->same_id, &op->same_id);
		else
			enter_hash(ops, op);
	}
}

static void unindex(struct ops *ops, struct op *op)
{
	if (op->in_hash) {
		ibal__hash_remove(&ops->by_id, &op->node);
		op->in_hash = false;
		if (list_linked(&op->same_id))
			enter_hash(ops, container_of(op->same_id.next, struct op, same_id));
	}
	list_remove(&op->same_id);
}

struct op *ibal__op_claim(struct ops *ops, uint64_t id)
{
	struct hash_node *node;
	struct op *op;

	index_queue(ops, &ops->reads);
	index_queue(ops, &ops->writes);
	node = hash_find(&ops->by_id, id);
	if (!node)
		return NULL;
	op = container_of(node, struct op, node);
	unindex(ops, op);
	return op;
}

static void move_to_done(struct ops *ops, struct op_queue *queue)
{
	for (struct op *op; (op = op_first(&queue->finished)) && !op->refs;) {
		list_remove(&op->link);
		list_append(&ops->done, &op->link);
	}
}

void ibal__op_finish(struct ops *ops, struct op *op, int status)
{
	struct op_queue *queue = queue_of(ops, op);

	if (op->indexed)
		unindex(ops, op);
	op->io.status = status;
	list_remove(&op->link);
	list_append(&queue->finished, &op->link);
	move_to_done(ops, queue);
}

void ibal__op_put(struct ops *ops, struct op *op)
{
	op->refs--;
	move_to_done(ops, queue_of(ops, op));
}

bool ibal__op_take(struct ops *ops, struct ibal_io *io)
{
	struct op *op = op_first(&ops->done);

	if (!op)
		return false;
	*io = op->io;
	list_remove(&op->link);
	ops->outstanding--;
	ops->late -= op->late;
	if (op->count <= SMALL_IOV && ops->spares < MAX_SPARES) {
		list_prepend(&ops->spare, &op->link);
		ops->spares++;
	} else {
		free(op);
	}
	return true;
}
