#include "tests/support/rig_bytes.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

#include "complib/crc32c.h"

#define CELL_SIZE 8
#define MAX_SPANS 16

/* What requests have done to CELL_SIZE bytes of a buffer. */
struct cell {
	uint32_t writers; /* that are in flight */
	uint32_t serial;  /* of the last request that was to write it */
};

/* Where a request reads or writes. */
struct extent {
	bool known; /* all of it is in the rig's memory */
	unsigned count;
	struct span {
		uint8_t *bytes;
		size_t length;
		struct cell *cells, *cells_end;
	} spans[MAX_SPANS];
};

enum kind {
	KIND_RECV,
	KIND_SEND,
	KIND_WRITE,
	KIND_READ,
	KIND_ATOMIC,
	KIND_OTHER,
};

struct transfer {
	struct list of_all;
	struct list unconfirmed; /* in its end's list, until the peer is known to have it */
	struct rig *rig;
	struct end *end;
	struct shared *shared;
	enum kind kind;
	uint64_t id;
	uint32_t serial;
	size_t length;
	bool is_message; /* it takes a receive */
	bool has_immediate, returned;
	bool ambiguous; /* its bytes have no one right value */
	__be32 immediate;
	uint32_t crc;		/* of the source, at the post */
	uint64_t before, after; /* an atomic's target */
	struct extent from, to; /* an atomic writes both, and "from" is its target */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list transfers = { &transfers, &transfers };
static uint32_t last_serial;

size_t transfer_cells_size(size_t buffer_length)
{
	return (buffer_length / CELL_SIZE + 1) * sizeof(struct cell);
}

static void extent_add(struct extent *extent, const struct rig *rig, uint64_t addr, size_t length)
{
	if (!length)
		return;
	for (const struct buffer *each = rig->buffers; each; each = each->next) {
		const uint64_t offset = addr - (uintptr_t)each->bytes;

		if (offset < each->length && length <= each->length - offset) {
			extent->spans[extent->count++] = (struct span){
				.bytes = each->bytes + offset,
				.length = length,
				.cells = each->cells + offset / CELL_SIZE,
				.cells_end = each->cells + (offset + length - 1) / CELL_SIZE + 1,
			};
			return;
		}
	}
	extent->known = false;
}

/* Returns the length. A list that the post will refuse is not read. */
static size_t extent_of_list(struct extent *extent, const struct rig *rig,
			     const struct ibv_sge *list, int count, uint32_t max_sge)
{
	size_t length = 0;

	if ((count && !list) || (uint32_t)count > min_u32(max_sge, MAX_SPANS))
		return 0;
	extent->known = true;
	for (int i = 0; i < count; i++) {
		extent_add(extent, rig, list[i].addr, list[i].length);
		length += list[i].length;
	}
	return length;
}

static uint32_t extent_crc(const struct extent *extent, size_t length)
{
	uint32_t crc = 0;

	for (const struct span *span = extent->spans; span < extent->spans + extent->count;
	     span++) {
		const size_t part = min_size(span->length, length);

		crc = ibal__crc32c(crc, span->bytes, part);
		length -= part;
	}
	return crc;
}

/* Whether any request but the owner's own writers may have written there since it was posted. */
static bool is_disturbed(const struct extent *extent, uint32_t serial, uint32_t own_writers)
{
	for (const struct span *span = extent->spans; span < extent->spans + extent->count; span++)
		for (const struct cell *cell = span->cells; cell < span->cells_end; cell++)
			if (cell->writers > own_writers || cell->serial > serial)
				return true;
	return !extent->known;
}

static void count_writer(const struct extent *extent, uint32_t serial, int change)
{
	for (const struct span *span = extent->spans; span < extent->spans + extent->count; span++)
		for (struct cell *cell = span->cells; cell < span->cells_end; cell++) {
			cell->writers += (uint32_t)change;
			cell->serial = max_u32(cell->serial, serial);
		}
}

static void start_writing(struct transfer *transfer, const struct extent *extent)
{
	transfer->ambiguous |= is_disturbed(extent, transfer->serial, 0);
	count_writer(extent, transfer->serial, 1);
}

static struct transfer *transfer_new(struct rig *rig, enum kind kind, uint64_t id)
{
	struct transfer *transfer = calloc(1, sizeof(*transfer));

	require(transfer);
	transfer->rig = rig;
	transfer->kind = kind;
	transfer->id = id;
	transfer->serial = ++last_serial;
	list_init(&transfer->unconfirmed);
	list_append(&transfers, &transfer->of_all);
	return transfer;
}

static void transfer_free(struct transfer *transfer)
{
	count_writer(&transfer->to, 0, -1);
	if (transfer->kind == KIND_ATOMIC)
		count_writer(&transfer->from, 0, -1);
	list_remove(&transfer->unconfirmed);
	list_remove(&transfer->of_all);
	free(transfer);
}

static enum kind kind_of(enum ibv_wr_opcode opcode)
{
	switch (opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM:
	case IBV_WR_SEND_WITH_INV:
		return KIND_SEND;
	case IBV_WR_RDMA_WRITE:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return KIND_WRITE;
	case IBV_WR_RDMA_READ:
		return KIND_READ;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return KIND_ATOMIC;
	default:
		return KIND_OTHER;
	}
}

static void expect_atomic(struct transfer *transfer, const struct ibv_send_wr *wr)
{
	const uint64_t operand = wr->wr.atomic.compare_add;

	start_writing(transfer, &transfer->from);
	transfer->ambiguous |= transfer->length != sizeof(transfer->before);
	if (transfer->ambiguous)
		return;
	memcpy(&transfer->before, transfer->from.spans[0].bytes, sizeof(transfer->before));
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		transfer->after = transfer->before + operand;
	else
		transfer->after =
			transfer->before == operand ? wr->wr.atomic.swap : transfer->before;
}

static void describe_send(struct transfer *transfer, const struct ibv_send_wr *wr)
{
	const struct end *end = transfer->end;
	const bool fetches = transfer->kind == KIND_READ || transfer->kind == KIND_ATOMIC;
	struct extent *remote = fetches ? &transfer->from : &transfer->to;

	transfer->length = extent_of_list(fetches ? &transfer->to : &transfer->from, transfer->rig,
					  wr->sg_list, wr->num_sge, end->max_send_sge);
	transfer->has_immediate =
		wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	transfer->immediate = transfer->has_immediate ? wr->imm_data : 0;
	transfer->is_message = transfer->kind == KIND_SEND || transfer->has_immediate;
	remote->known = true;
	if (transfer->kind != KIND_SEND && transfer->kind != KIND_OTHER)
		extent_add(remote, end->peer->watch.rig,
			   transfer->kind == KIND_ATOMIC ? wr->wr.atomic.remote_addr
							 : wr->wr.rdma.remote_addr,
			   transfer->length);
	start_writing(transfer, &transfer->to);
	if (transfer->kind == KIND_ATOMIC) {
		expect_atomic(transfer, wr);
		return;
	}
	transfer->ambiguous |= is_disturbed(&transfer->from, transfer->serial, 0);
	if (!transfer->ambiguous)
		transfer->crc = extent_crc(&transfer->from, transfer->length);
	/* The device has its own copy of inline data. */
	if (!fetches && (wr->send_flags & IBV_SEND_INLINE))
		transfer->from.count = 0;
}

struct transfer *transfer_of_send(struct end *end, const struct ibv_send_wr *wr)
{
	struct transfer *transfer = NULL;

	if (test_mode_is("tsan"))
		return NULL;
	pthread_mutex_lock(&lock);
	if (end->peer) {
		transfer = transfer_new(end->watch.rig, kind_of(wr->opcode), wr->wr_id);
		transfer->end = end;
		describe_send(transfer, wr);
		if (transfer->kind == KIND_SEND || transfer->kind == KIND_WRITE)
			list_append(&end->unconfirmed, &transfer->unconfirmed);
	}
	pthread_mutex_unlock(&lock);
	return transfer;
}

static struct transfer *new_recv(struct rig *rig, const struct ibv_recv_wr *wr, uint32_t max_sge)
{
	struct transfer *transfer = transfer_new(rig, KIND_RECV, wr->wr_id);

	extent_of_list(&transfer->to, rig, wr->sg_list, wr->num_sge, max_sge);
	start_writing(transfer, &transfer->to);
	return transfer;
}

struct transfer *transfer_of_recv(struct end *end, const struct ibv_recv_wr *wr)
{
	struct transfer *transfer;

	if (test_mode_is("tsan"))
		return NULL;
	pthread_mutex_lock(&lock);
	transfer = new_recv(end->watch.rig, wr, end->max_recv_sge);
	transfer->end = end;
	pthread_mutex_unlock(&lock);
	return transfer;
}

/* One that is refused or reclaimed stays until the rig closes, which only hides its bytes. */
void transfer_of_shared_recv(struct shared *shared, const struct ibv_recv_wr *wr)
{
	if (test_mode_is("tsan"))
		return;
	pthread_mutex_lock(&lock);
	new_recv(shared->watch.rig, wr, MAX_SPANS)->shared = shared;
	pthread_mutex_unlock(&lock);
}

void transfer_cancel(struct transfer *transfer)
{
	if (!transfer)
		return;
	pthread_mutex_lock(&lock);
	transfer_free(transfer);
	pthread_mutex_unlock(&lock);
}

/* Once a request is back its source may be reused, so this is the last look at it. */
static void check_source_is_unchanged(struct transfer *transfer)
{
	struct extent *from = &transfer->from;

	if (!transfer->ambiguous && from->count)
		transfer->ambiguous = is_disturbed(from, transfer->serial, 0) ||
				      extent_crc(from, transfer->length) != transfer->crc;
	from->count = 0;
}

/* writer is the request that names the destination: the same one, or a send's receive. */
static void require_bytes(struct transfer *transfer, const struct transfer *writer,
			  const char *what)
{
	check_source_is_unchanged(transfer);
	if (transfer->ambiguous || writer->ambiguous ||
	    is_disturbed(&writer->to, writer->serial, 1))
		return;
	require_msg(extent_crc(&writer->to, transfer->length) == transfer->crc,
		    "%s %#" PRIx64 " is called a success, but its %zu bytes have not arrived", what,
		    writer->id, transfer->length);
	writer->rig->transfers_checked++;
}

static void require_atomic(const struct transfer *transfer)
{
	const uint64_t swapped = be64toh(transfer->before); /* as some adapters return it */
	const uint32_t crc = extent_crc(&transfer->to, transfer->length);

	if (transfer->ambiguous || is_disturbed(&transfer->to, transfer->serial, 1) ||
	    is_disturbed(&transfer->from, transfer->serial, 1))
		return;
	require_msg(crc == ibal__crc32c(0, &transfer->before, sizeof(transfer->before)) ||
			    crc == ibal__crc32c(0, &swapped, sizeof(swapped)),
		    "atomic %#" PRIx64 " is called a success, but has not fetched the old value",
		    transfer->id);
	require_msg(!memcmp(transfer->from.spans[0].bytes, &transfer->after, transfer->length),
		    "atomic %#" PRIx64 " is called a success, but its target is wrong",
		    transfer->id);
	transfer->rig->transfers_checked++;
}

static void confirm(struct transfer *transfer)
{
	if (transfer->kind == KIND_WRITE)
		require_bytes(transfer, transfer, "write");
	list_remove(&transfer->unconfirmed);
	if (transfer->returned)
		transfer_free(transfer);
}

/* The peer has acted on a request, and so has all the plain writes that were posted before it. */
static void confirm_writes(struct end *end, uint32_t serial)
{
	for (struct list *node = end->unconfirmed.next, *next; node != &end->unconfirmed;
	     node = next) {
		struct transfer *transfer = container_of(node, struct transfer, unconfirmed);

		next = node->next;
		if (transfer->serial > serial)
			return;
		if (!transfer->is_message)
			confirm(transfer);
	}
}

static struct transfer *oldest_message(const struct end *end)
{
	for (struct list *node = end->unconfirmed.next; node != &end->unconfirmed;
	     node = node->next)
		if (container_of(node, struct transfer, unconfirmed)->is_message)
			return container_of(node, struct transfer, unconfirmed);
	return NULL;
}

/* The receive that a message has filled, and that has yet to come back. NULL: there is none. */
static const struct transfer *receive_of(const struct transfer *message)
{
	const struct end *end = message->end;
	size_t ahead = 0;

	for (struct list *node = end->unconfirmed.next; node != &message->unconfirmed;
	     node = node->next)
		ahead += container_of(node, struct transfer, unconfirmed)->is_message;
	for (struct list *node = transfers.next; node != &transfers; node = node->next) {
		const struct transfer *each = container_of(node, struct transfer, of_all);

		if (each->kind == KIND_RECV && each->end == end->peer && !ahead--)
			return each;
	}
	return NULL;
}

static bool messages_are_matched(const struct end *sender)
{
	return sender && sender->peer && !sender->unchecked && !sender->peer->unchecked &&
	       !sender->peer->receive_failed;
}

static void check_acknowledged_send(struct transfer *send)
{
	const struct transfer *recv;

	if (!list_linked(&send->unconfirmed) || !messages_are_matched(send->end) ||
	    send->end->peer->has_srq)
		return;
	recv = receive_of(send);
	require_msg(recv, "send %#" PRIx64 " is called a success, but the peer has no receive",
		    send->id);
	require_bytes(send, recv, "the send to receive");
}

static void check_success(struct transfer *transfer)
{
	struct end *end = transfer->end;

	if (transfer->kind == KIND_READ)
		require_bytes(transfer, transfer, "read");
	else if (transfer->kind == KIND_ATOMIC)
		require_atomic(transfer);
	else if (transfer->kind == KIND_SEND && end->success_is_arrival)
		check_acknowledged_send(transfer);
	else if (transfer->kind == KIND_WRITE && end->success_is_arrival && transfer->is_message)
		require_bytes(transfer, transfer, "write");

	if (transfer->kind == KIND_READ || transfer->kind == KIND_ATOMIC || end->success_is_arrival)
		confirm_writes(end, transfer->serial);
}

void transfer_send_returned(struct transfer *transfer, const struct ibv_wc *wc)
{
	if (!transfer)
		return;
	pthread_mutex_lock(&lock);
	if (transfer->end->peer && (!wc || wc->status == IBV_WC_SUCCESS))
		check_success(transfer);
	/* Even one that has failed can have reached the peer, whose receive then succeeds. */
	transfer->returned = true;
	if (list_linked(&transfer->unconfirmed))
		check_source_is_unchanged(transfer);
	else
		transfer_free(transfer);
	pthread_mutex_unlock(&lock);
}

static struct transfer *find_shared_recv(const struct end *end, uint64_t id)
{
	for (struct list *node = transfers.next; node != &transfers; node = node->next) {
		struct transfer *each = container_of(node, struct transfer, of_all);

		if (each->shared && each->shared->srq.obj == end->srq.obj && each->id == id)
			return each;
	}
	return NULL;
}

static void check_message(struct end *sender, const struct transfer *recv, const struct ibv_wc *wc)
{
	struct transfer *message = oldest_message(sender);

	require_msg(message, "receive %#" PRIx64 " is called a success, but nothing was sent",
		    (uint64_t)wc->wr_id);
	if (message->from.known)
		require_eq(wc->byte_len, message->length);
	require_eq(!!(wc->wc_flags & IBV_WC_WITH_IMM), message->has_immediate);
	if (message->has_immediate)
		require_eq(wc->imm_data, message->immediate);
	confirm_writes(sender, message->serial);
	if (recv && message->kind == KIND_SEND)
		require_bytes(message, recv, "receive");
	confirm(message);
}

void transfer_recv_returned(struct end *end, struct transfer *transfer, const struct ibv_wc *wc)
{
	if (test_mode_is("tsan"))
		return;
	pthread_mutex_lock(&lock);
	if (end->has_srq)
		transfer = find_shared_recv(end, wc->wr_id);
	/* It may have used up a message, so later ones can no longer be told apart. */
	end->receive_failed |= wc->status != IBV_WC_SUCCESS;
	if (messages_are_matched(end->peer))
		check_message(end->peer, transfer, wc);
	if (transfer)
		transfer_free(transfer);
	pthread_mutex_unlock(&lock);
}

/*
 * Only between linked soft QPs are the bytes there for all to see when a send or write succeeds.
 * iWARP has merely queued them, and mlx5 copies a short message out when the receiver polls.
 */
static bool success_is_arrival(const struct rig *rig)
{
	return (rig->info.features & IBAL_DEV_SOFT) && rig_reports_refusals(rig) &&
	       rig_sends_wait(rig);
}

void transfers_join(struct end *a, struct end *b)
{
	pthread_mutex_lock(&lock);
	a->peer = b;
	b->peer = a;
	a->success_is_arrival = b->success_is_arrival =
		success_is_arrival(a->watch.rig) && success_is_arrival(b->watch.rig);
	pthread_mutex_unlock(&lock);
}

void transfers_forget(struct rig *rig)
{
	pthread_mutex_lock(&lock);
	for (struct list *node = transfers.next, *next; node != &transfers; node = next) {
		struct transfer *each = container_of(node, struct transfer, of_all);
		const struct end *peer = each->end ? each->end->peer : NULL;

		next = node->next;
		if (each->rig == rig) {
			transfer_free(each);
		} else if (peer && peer->watch.rig == rig && each->kind != KIND_RECV) {
			/* It must forget the memory that is about to go. */
			count_writer(&each->to, 0, -1);
			each->from.count = each->to.count = 0;
			each->ambiguous = true;
		}
	}
	for (struct end *end = rig->ends; end; end = end->next)
		if (end->peer)
			end->peer->peer = NULL;
	pthread_mutex_unlock(&lock);
}
