/* All of posting that is not inlined: the full checks, the refusals, and probes. */
#include "al/verbs/post.h"

#include <inttypes.h>
#include <stdlib.h>

#include "al/verbs/ah.h"
#include "complib/sigpipe.h"

#define BIT(opcode) (1U << (opcode))
#define ATOMICS (BIT(IBV_WR_ATOMIC_CMP_AND_SWP) | BIT(IBV_WR_ATOMIC_FETCH_AND_ADD))
#define FETCHES (ATOMICS | BIT(IBV_WR_RDMA_READ))
#define UD_OPCODES (BIT(IBV_WR_SEND) | BIT(IBV_WR_SEND_WITH_IMM))
#define UC_OPCODES (UD_OPCODES | BIT(IBV_WR_RDMA_WRITE) | BIT(IBV_WR_RDMA_WRITE_WITH_IMM))
#define NAME_WINDOWS (BIT(IBV_WR_BIND_MW) | BIT(IBV_WR_LOCAL_INV))
#define WINDOW_ACCESS                                                                             \
	((unsigned)(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC | \
		    IBV_ACCESS_ZERO_BASED))
/* IBV_WR_ATOMIC_WRITE, which older headers lack. */
#define LAST_OPCODE 15U
#define OPCODE_BITS (BIT(LAST_OPCODE + 1) - 1)
/* Some iWARP adapters refuse the key 0, even for no bytes. */
#define PROBE_RKEY 1

static const char *name_of(const struct poster *poster)
{
	return ibal_obj_name(poster->cold->keys.object);
}

static bool has_trait(const struct poster *poster, enum adapter_trait trait)
{
	return poster->cold->dev->adapter.traits & trait;
}

void ibal__poster_init(struct poster *poster, const void *object, bool single_threaded)
{
	poster->cold->handle = ibal_obj_handle(object);
	ibal__biased_lock_init(poster->lock, object, single_threaded);
	poster->cold->keys.object = object;
	poster->cold->keys.context = poster->cold->dev->adapter.context;
	ibal__keys_init(&poster->cold->keys, &poster->recent,
			((size_t)poster->cold->depth + BATCH) *
				(poster->cold->max_sge + (poster->cold->type == IBV_QPT_UD)));
}

void ibal__poster_init_sends(struct poster *poster)
{
	const unsigned features = poster->cold->dev->adapter.info.features;
	const int read_sges = poster->cold->dev->limits.max_sge_rd;
	uint32_t opcodes = BIT(IBV_WR_SEND) | BIT(IBV_WR_RDMA_WRITE) | BIT(IBV_WR_RDMA_READ);

	if (features & IBAL_DEV_IMMEDIATE)
		opcodes |= BIT(IBV_WR_SEND_WITH_IMM) | BIT(IBV_WR_RDMA_WRITE_WITH_IMM);
	if (features & IBAL_DEV_ATOMICS)
		opcodes |= ATOMICS;
	if (features & IBAL_DEV_INVALIDATE)
		opcodes |= NAME_WINDOWS;
	if (features & IBAL_DEV_SEND_WITH_INV)
		opcodes |= BIT(IBV_WR_SEND_WITH_INV);
	if (poster->cold->type != IBV_QPT_RC)
		opcodes &= poster->cold->type == IBV_QPT_UD ? UD_OPCODES : UC_OPCODES;
	poster->cold->opcodes = opcodes;
	poster->max_message = poster->cold->dev->max_message;
	poster->cold->max_read_sge = read_sges > 0
					     ? min_u32(poster->cold->max_sge, (uint32_t)read_sges)
					     : poster->cold->max_sge;
}

static bool needs_shield(const struct poster *poster)
{
	return poster->cold->opcodes && has_trait(poster, ADAPTER_SIGPIPE);
}

static uint32_t plain_opcodes_of(const struct poster *poster)
{
	uint32_t plain = poster->cold->opcodes & ~(ATOMICS | NAME_WINDOWS);

	if (poster->cold->gate != POSTS_OPEN || poster->traced || needs_shield(poster))
		return 0;
	if (!poster->cold->opcodes)
		return 1;
	if (poster->cold->type == IBV_QPT_UD || poster->cold->suspect)
		return 0;
	if (poster->cold->no_read_depth || has_trait(poster, ADAPTER_NO_FENCED_READ))
		plain &= ~FETCHES;
	if (has_trait(poster, ADAPTER_INV_KEY_IN_RKEY))
		plain &= ~BIT(IBV_WR_SEND_WITH_INV);
	return plain;
}

/* The update count in the upper half keeps a slow thread from overwriting a newer value. */
static void update_plain_opcodes(struct poster *poster)
{
	uint32_t old = poster->plain_opcodes;

	while (!atomic_compare_exchange_weak(&poster->plain_opcodes, &old,
					     (old | OPCODE_BITS) + 1 + plain_opcodes_of(poster)))
		;
}

void ibal__poster_set_gate(struct poster *poster, enum post_gate gate)
{
	poster->cold->gate = (uint8_t)gate;
	update_plain_opcodes(poster);
}

void ibal__poster_allow_reads(struct poster *poster, bool allowed)
{
	poster->cold->no_read_depth = !allowed;
	update_plain_opcodes(poster);
}

void ibal__poster_trace(struct poster *poster, enum trace_reason reason, bool on)
{
	if (on)
		poster->traced |= (uint8_t)reason;
	else
		poster->traced &= (uint8_t)~reason;
	update_plain_opcodes(poster);
}

void ibal__poster_set_suspect(struct poster *poster, bool suspect)
{
	poster->cold->suspect = suspect;
	update_plain_opcodes(poster);
}

void ibal__poster_free(struct poster *poster)
{
	free(poster->cold->ahs);
	free(poster->copies);
	free(poster->cold->spare_sges);
}

/* ---- Windows ---- */

/* A bind chooses the low byte of a key, and the rest is the window's for life. */
static uint32_t index_of(uint32_t rkey)
{
	return rkey >> 8;
}

void ibal__poster_add_window(struct poster *poster, struct window *window)
{
	lock_guard guard = ibal__biased_lock_briefly(poster->lock);

	window->rkey = window->native->rkey;
	ibal__hash_add(&poster->cold->windows, &window->by_native, (uintptr_t)window->native);
	ibal__hash_add(&poster->cold->window_indexes, &window->by_index, index_of(window->rkey));
	poster->cold->had_windows = true;
	biased_unlock(guard);
}

void ibal__poster_remove_window(struct poster *poster, struct window *window)
{
	lock_guard guard = ibal__biased_lock_briefly(poster->lock);

	ibal__hash_remove(&poster->cold->windows, &window->by_native);
	ibal__hash_remove(&poster->cold->window_indexes, &window->by_index);
	biased_unlock(guard);
}

/* The queue's window that a send names, or NULL. It never follows the request's pointer. */
static struct window *window_of(const struct poster *poster, const struct ibv_send_wr *wr)
{
	struct hash_node *node;

	if (wr->opcode == IBV_WR_BIND_MW) {
		node = hash_find(&poster->cold->windows, (uintptr_t)wr->bind_mw.mw);
		return node ? container_of(node, struct window, by_native) : NULL;
	}
	if (wr->opcode != IBV_WR_LOCAL_INV)
		return NULL;
	node = hash_find(&poster->cold->window_indexes, index_of(wr->invalidate_rkey));
	return node ? container_of(node, struct window, by_index) : NULL;
}

static const char *flaw_of_bind(const struct window *window, const struct ibv_send_wr *wr)
{
	const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;

	if (!window)
		return "bind_mw.mw is no window of this QP (see ibal_mw_create)";
	if (info->mr != window->mr)
		return "bind_info.mr is not the MR that the window was made from";
	if (index_of(wr->bind_mw.rkey) != index_of(window->rkey))
		return "bind_mw.rkey must differ from the window's key only in its low byte";
	if (info->mw_access_flags & ~WINDOW_ACCESS)
		return "mw_access_flags can have only remote rights and IBV_ACCESS_ZERO_BASED";
	if (!info->length)
		return "its length is 0 (IBV_WR_LOCAL_INV frees a window)";
	return wr->num_sge ? "a bind has no SGE" : NULL;
}

static int check_bind(const struct poster *poster, const struct ibv_send_wr *wr)
{
	const struct window *window = window_of(poster, wr);
	const char *flaw = flaw_of_bind(window, wr);
	int err;

	if (flaw)
		return ibal_set_error(-EINVAL, "cannot post a bind to %s: %s", name_of(poster),
				      flaw);
	err = ibal_pin(window->handle, NULL);
	return err ? err : ibal_unpin(window->handle);
}

/*
 * Drivers read a window's previous key from its native struct, but never update it there, so do
 * that here.
 */
static void note_window(const struct poster *poster, const struct ibv_send_wr *wr,
			struct ibv_send_wr *copy, uint64_t first, uint32_t index)
{
	struct window *window = window_of(poster, wr);

	if (!window)
		return;
	if (load_relaxed(&window->use.last) <= first)
		window->native->rkey = window->rkey;
	note_key(WR_ID_SEND, &window->use, NULL, first, first + index, false);
	if (wr->opcode == IBV_WR_BIND_MW) {
		window->rkey = wr->bind_mw.rkey;
		copy->bind_mw = wr->bind_mw;
		/* rxe refuses a bind in which this unused field is set. */
		copy->imm_data = 0;
	}
}

static void forget_window(const struct poster *poster, const struct ibv_send_wr *wr, uint64_t first)
{
	struct window *window = window_of(poster, wr);

	if (window && load_relaxed(&window->use.last) > first) {
		window->rkey = window->native->rkey;
		key_use_undo(&window->use, first);
	}
}

/* ---- Checking and describing any request ---- */

static bool sges_are_sound(const struct any_wr *wr, uint32_t limit)
{
	return (uint32_t)wr->num_sge <= limit && (wr->sg_list || !wr->num_sge);
}

static uint64_t length_of(const struct any_wr *wr)
{
	uint64_t length = 0;

	for (int i = 0; i < wr->num_sge; i++)
		length += wr->sg_list[i].length;
	return length;
}

static COLD int refuse_sges(const struct poster *poster, const struct any_wr *wr, uint32_t limit)
{
	if (wr->num_sge < 0 || !wr->sg_list)
		return ibal_set_error(-EINVAL, "cannot post to %s: num_sge is %d%s",
				      name_of(poster), wr->num_sge,
				      wr->num_sge < 0 ? "" : ", and sg_list is NULL");
	return ibal_set_error(-EMSGSIZE,
			      "cannot post %d SGEs to %s: such a request can have %u (see cap)",
			      wr->num_sge, name_of(poster), limit);
}

static COLD int refuse_opcode(const struct poster *poster, const struct ibv_send_wr *wr)
{
	if ((unsigned)wr->opcode > LAST_OPCODE)
		return ibal_set_error(-EINVAL,
				      "cannot post to %s: %d is not a valid enum ibv_wr_opcode",
				      name_of(poster), (int)wr->opcode);
	if (poster->cold->type != IBV_QPT_RC)
		return ibal_set_error(-EOPNOTSUPP, "cannot post opcode %d to %s: %s",
				      (int)wr->opcode, name_of(poster),
				      poster->cold->type == IBV_QPT_UD
					      ? "UD has only sends"
					      : "UC has only sends and writes");
	return ibal_set_error(-EOPNOTSUPP,
			      "cannot post opcode %d on %s: see the features in ibal_dev_get_info",
			      (int)wr->opcode, dev_name(poster->cold->dev));
}

static COLD int refuse_length(const struct poster *poster, const char *what, uint64_t length,
			      uint32_t limit)
{
	return ibal_set_error(-EMSGSIZE, "cannot post %s of %ju bytes to %s: the limit is %u", what,
			      (uintmax_t)length, name_of(poster), limit);
}

static int check_fetch(const struct poster *poster, const struct ibv_send_wr *wr, uint64_t length)
{
	if (wr->send_flags & IBV_SEND_INLINE)
		return ibal_set_error(-EINVAL,
				      "cannot post to %s: a read or an atomic cannot be inline",
				      name_of(poster));
	if ((wr->send_flags & IBV_SEND_FENCE) && has_trait(poster, ADAPTER_NO_FENCED_READ))
		return ibal_set_error(-EOPNOTSUPP,
				      "cannot fence a read on %s: fence the next send or write",
				      dev_name(poster->cold->dev));
	if (wr->opcode != IBV_WR_RDMA_READ && (length != sizeof(uint64_t) || wr->num_sge != 1))
		return ibal_set_error(-EINVAL,
				      "cannot post to %s: an atomic needs one SGE of 8 bytes",
				      name_of(poster));
	if ((uint32_t)wr->num_sge > poster->cold->max_read_sge)
		return refuse_sges(poster, (const struct any_wr *)wr, poster->cold->max_read_sge);
	if (poster->cold->no_read_depth)
		return ibal_set_error(
			-EOPNOTSUPP,
			"cannot post a read or an atomic to %s: its initiator_depth, or the peer's responder_resources, is 0",
			name_of(poster));
	return 0;
}

static int check_send(const struct poster *poster, const struct ibv_send_wr *wr, uint64_t length)
{
	const bool is_inline = wr->send_flags & IBV_SEND_INLINE;
	int err;

	if ((size_t)wr->opcode >= ARRAY_SIZE(wc_opcodes) ||
	    !(poster->cold->opcodes & BIT(wr->opcode)))
		return refuse_opcode(poster, wr);
	if (wr->send_flags & ~(PLAIN_FLAGS | IBV_SEND_INLINE))
		return ibal_set_error(-EINVAL, "cannot post to %s: send_flags %#x has unknown bits",
				      name_of(poster), wr->send_flags);
	err = BIT(wr->opcode) & FETCHES ? check_fetch(poster, wr, length) : 0;
	if (err)
		return err;
	if (wr->opcode == IBV_WR_BIND_MW)
		return check_bind(poster, wr);
	if (is_inline && wr->opcode == IBV_WR_SEND_WITH_INV &&
	    has_trait(poster, ADAPTER_INV_KEY_IN_RKEY))
		return ibal_set_error(
			-EOPNOTSUPP,
			"cannot post an inline IBV_WR_SEND_WITH_INV on %s: send it from an MR",
			dev_name(poster->cold->dev));
	if (is_inline && length > poster->max_inline)
		return refuse_length(poster, "inline data", length, poster->max_inline);
	if (length > poster->max_message)
		return refuse_length(poster, poster->cold->ahs ? "a datagram" : "a message", length,
				     poster->max_message);
	return 0;
}

static int check(enum wr_id_kind kind, const struct poster *poster, const struct any_wr *wr)
{
	if (!sges_are_sound(wr, poster->cold->max_sge))
		return refuse_sges(poster, wr, poster->cold->max_sge);
	return kind == WR_ID_SEND ? check_send(poster, (const void *)wr, length_of(wr)) : 0;
}

/* Devices disagree about an SGE of no bytes: some take it for 2 GiB, and it can crash siw. */
static int drop_empty_sges(enum wr_id_kind kind, struct poster *poster, struct any_wr *copy,
			   uint32_t index)
{
	static struct ibv_sge empty;
	const struct ibv_sge *sges = copy->sg_list;
	const int count = copy->num_sge;
	int kept = 0;

	for (int i = 0; i < count; i++)
		kept += sges[i].length != 0;
	if (!kept) {
		/* Some drivers read sg_list whatever num_sge says. */
		copy->sg_list = &empty;
		copy->num_sge = kind != WR_ID_SEND && has_trait(poster, ADAPTER_NEEDS_SGE);
		return 0;
	}
	if (kept == count)
		return 0;
	if (!poster->cold->spare_sges)
		poster->cold->spare_sges =
			calloc((size_t)poster->cold->depth * poster->cold->max_sge, sizeof(*sges));
	if (!poster->cold->spare_sges)
		return -ENOMEM;
	copy->sg_list = &poster->cold->spare_sges[(size_t)index * poster->cold->max_sge];
	copy->num_sge = 0;
	for (int i = 0; i < count; i++) {
		if (sges[i].length)
			copy->sg_list[copy->num_sge++] = sges[i];
	}
	return 0;
}

/* The device copies inline data at once, so such a send names no MR. */
static bool names_keys(enum wr_id_kind kind, const struct any_wr *wr)
{
	return kind != WR_ID_SEND ||
	       !(((const struct ibv_send_wr *)wr)->send_flags & IBV_SEND_INLINE);
}

static void note_address(enum wr_id_kind kind, struct poster *poster, const struct any_wr *wr,
			 struct ibv_wc *record, uint64_t seq)
{
	const uint64_t addr = wr->num_sge ? wr->sg_list->addr : 0;

	if (kind == WR_ID_SHARED)
		shared_record_of(record)->addr = addr;
	else
		ibal__ring_note(&queue_of(poster)->ring, seq, addr);
}

static COLD int refuse_ah(const struct poster *poster, int err)
{
	if (err == -ESTALE)
		return ibal_set_error(err, "cannot post to %s: wr.ud.ah names a destroyed AH",
				      name_of(poster));
	if (err == -EBADF)
		return ibal_set_error(
			err,
			"cannot post to %s: wr.ud.ah is not from ibal_ah_fill_wr or ibal_ah_native",
			name_of(poster));
	return err;
}

/*
 * Replaces the AH handle in request seq by the native AH. The AH stays pinned until the post is
 * over, because a closing AH waits only for requests that have already been posted.
 */
static int name_ah(struct poster *poster, struct ibv_send_wr *copy, uint64_t first, uint64_t seq)
{
	const ibal_obj_t handle = ah_named_by(copy);
	const struct ah *ah;
	struct key_use *use;
	void *state;
	const int err = ibal_pin_as(handle, &ibal__ah_class, &state);

	if (err)
		return refuse_ah(poster, err);
	poster->cold->ahs[poster->cold->ah_count++] = handle;
	ah = state;
	if (ah->pd->native != poster->cold->pd)
		return ibal_set_error(-EXDEV, "cannot post to %s: %s belongs to another PD",
				      name_of(poster), ibal_obj_name(ah));
	use = keys_search(&poster->cold->keys, ah_key(handle));
	use = use ? use : ibal__keys_add(&poster->cold->keys, ah_key(handle));
	if (!use)
		return -ENOMEM;
	note_key(WR_ID_SEND, use, NULL, first, seq, false);
	copy->wr.ud.ah = ah->info.native;
	return 0;
}

static void unpin_ahs(struct poster *poster)
{
	while (poster->cold->ah_count)
		ibal_unpin(poster->cold->ahs[--poster->cold->ah_count]);
}

int ibal__post_describe(enum wr_id_kind kind, struct poster *poster, const struct any_wr *wr,
			struct ibv_wc *record, struct any_wr *copy, uint32_t index)
{
	const uint64_t first =
		kind == WR_ID_SHARED ? 0 : load_relaxed(&queue_of(poster)->ring.tail);
	int err = check(kind, poster, wr);

	if (err)
		return err;
	if (unlikely(poster->traced))
		note_address(kind, poster, wr, record, first + index);
	for (int i = 0; i < wr->num_sge && names_keys(kind, wr); i++) {
		const uint32_t lkey = wr->sg_list[i].lkey;
		struct key_use *use = keys_find(&poster->recent, lkey);

		use = use ? use : ibal__keys_add(&poster->cold->keys, lkey);
		if (!use)
			return -ENOMEM;
		note_key(kind, use, record, first, first + index, false);
	}
	if (kind == WR_ID_SEND) {
		const struct ibv_send_wr *send = (const void *)wr;
		struct ibv_send_wr *send_copy = (void *)copy;

		record_success(record, status_of(poster, send->send_flags),
			       (enum ibv_wc_opcode)wc_opcodes[send->opcode],
			       (uint32_t)length_of(wr));
		send_copy->wr = send->wr;
		if (BIT(send->opcode) & NAME_WINDOWS)
			note_window(poster, send, send_copy, first, index);
		if (send->opcode == IBV_WR_SEND_WITH_INV &&
		    has_trait(poster, ADAPTER_INV_KEY_IN_RKEY))
			send_copy->wr.rdma.rkey = send->invalidate_rkey;
		if (poster->cold->ahs)
			err = name_ah(poster, send_copy, first, first + index);
	}
	return err ? err : drop_empty_sges(kind, poster, copy, index);
}

/* ---- Probes ---- */

/*
 * A probe is a signaled zero-length RDMA write, which needs no key and no receive at the peer. Its
 * completion shows that the unsignaled sends before it have finished. Under the post lock.
 */
static void post_probe(struct queue *queue)
{
	static struct ibv_sge none;
	struct poster *poster = &queue->poster;
	const uint64_t tail = load_relaxed(&queue->ring.tail);
	struct ibv_send_wr *bad = NULL, probe = {
		.wr_id = ring_wr_id(&queue->ring, tail - 1) + WR_ID_PROBE,
		.sg_list = &none,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma.rkey = PROBE_RKEY,
	};

	if (!poster_can_probe(poster) || load_relaxed(&poster->signaled) >= tail ||
	    load_acquire(&queue->ring.head) == tail)
		return;
	store_relaxed(&poster->signaled, tail);
	store_relaxed(&poster->cold->probed, tail);
	if (ibv_post_send(poster->native, &probe, &bad) || bad)
		cold(queue)->ops->failed(queue, IBV_WC_WR_FLUSH_ERR);
}

void ibal__post_probe(struct queue *queue)
{
	lock_guard guard;

	if (!queue_needs_probe(queue))
		return;
	guard = ibal__biased_lock_briefly(queue->poster.lock);
	if (queue_needs_probe(queue))
		post_probe(queue);
	biased_unlock(guard);
}

void ibal__post_finish(struct queue *queue)
{
	lock_guard guard = ibal__biased_lock_briefly(queue->poster.lock);

	post_probe(queue);
	biased_unlock(guard);
}

/* ---- Refusing a chain ---- */

static COLD int refuse_closed(const struct poster *poster)
{
	const int err = ibal__dev_check(poster->cold->dev);

	if (err)
		return err;
	if (load_relaxed(&poster->cold->gate) == POSTS_NOT_YET)
		return ibal_set_error(-ENOTCONN, "cannot send on %s yet: link or connect it first",
				      name_of(poster));
	return ibal_set_error(-ENOTCONN, "%s has ended, and a QP never reconnects: make another",
			      name_of(poster));
}

/* Undoes the key notes of the first count requests. The last may be one that failed its checks. */
static void forget_keys(struct poster *poster, const struct any_wr *wr, uint32_t count,
			uint64_t first)
{
	for (; count && sges_are_sound(wr, poster->cold->max_sge); wr = wr->next, count--) {
		/* Only a send queue has any. */
		if (poster->cold->windows.count)
			forget_window(poster, (const void *)wr, first);
		for (int i = 0; i < wr->num_sge; i++) {
			struct key_use *use = keys_find(&poster->recent, wr->sg_list[i].lkey);

			if (use)
				key_use_undo(use, first);
		}
	}
	for (uint32_t i = 0; i < poster->cold->ah_count; i++) {
		struct key_use *use =
			keys_search(&poster->cold->keys, ah_key(poster->cold->ahs[i]));

		if (use)
			key_use_undo(use, first);
	}
}

int ibal__post_undo(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
		    uint32_t count, int err)
{
	if (kind != WR_ID_SHARED)
		forget_keys(poster, chain, count, load_relaxed(&queue_of(poster)->ring.tail));
	else if (count)
		ibal__shared_undo(shared_of(poster), count);
	if (err == -ENOMEM)
		ibal_set_error(err, "cannot post to %s: out of memory", name_of(poster));
	return err;
}

/*
 * Returns false if there is room for count requests now. Otherwise IBAL_EVENT_WRITABLE will follow.
 */
static bool await_room(struct queue *queue, uint32_t count)
{
	const uint64_t end = load_relaxed(&queue->ring.tail) + count;

	if (ring_room(&queue->ring, end - count) >= count)
		return false;
	/* Poll here, because unsignaled sends give the user no reason to. */
	if (queue->poster.selective)
		ibal__cq_reap_without_waiting(cold(queue)->cq);
	if (!ibal__cq_await_room(queue, end - queue->ring.depth))
		return false;
	if (queue_needs_probe(queue))
		post_probe(queue);
	return true;
}

int ibal__post_refuse_full(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
			   uint32_t recorded)
{
	uint32_t count = 0;

	if (recorded)
		ibal__post_undo(kind, poster, chain, recorded, 0);
	for (const struct any_wr *wr = chain; wr; wr = wr->next, count++) {
		const int err = count < recorded ? 0 : check(kind, poster, wr);

		if (err)
			return err;
		if (count == poster->cold->depth)
			return ibal_set_error(
				-EMSGSIZE,
				"cannot post a chain of more than %u requests to %s: that is its depth",
				poster->cold->depth, name_of(poster));
	}
	if (kind == WR_ID_SHARED ? ibal__shared_await_room(shared_of(poster), count)
				 : await_room(queue_of(poster), count)) {
		counter_add(&poster->cold->refused_full, 1);
		return ibal__fail_with(
			-EAGAIN,
			kind == WR_ID_SHARED
				? "srq %#jx has no room for the chain in its depth of %ju: wait for IBAL_EVENT_WRITABLE"
				: "qp %#jx has no room for the chain in its depth of %ju: wait for IBAL_EVENT_WRITABLE",
			poster->cold->handle, poster->cold->depth);
	}
	if (count > STACK_COPIES && !poster->copies) {
		poster->copies = calloc(poster->cold->depth, wr_size(kind));
		if (!poster->copies)
			return ibal__post_undo(kind, poster, chain, 0, -ENOMEM);
	}
	return POST_AGAIN;
}

/* Drivers return errno, -errno, -1 or even 0. Never pass on -EAGAIN, which promises an event. */
static int error_of(int result)
{
	int err = result == -1 ? -errno : result;

	err = err > 0 ? -err : err;
	return !err || err == -EAGAIN ? -EIO : err;
}

/*
 * An SRQ cannot end as a QP does, so after a refusal midway it lives on, and the rest of the chain
 * goes to on_reclaim. If the device names no request, it may have queued any, and all stay posted.
 */
static int recover_shared(struct poster *poster, const void *copies, const void *bad, int err)
{
	ibal__shared_withdraw(shared_of(poster), bad, bad != copies);
	return bad == copies ? ibal__dev_result(poster->cold->dev, err, "post a receive") : 0;
}

COLD int ibal__post_recover(enum wr_id_kind kind, struct poster *poster, const struct any_wr *chain,
			    const struct any_wr *copies, int result, const struct any_wr *bad)
{
	const int err = error_of(result);
	/* The connection is going down, and an event will give the cause. */
	const bool closed = err == -ENOTCONN ||
			    (err == -EINVAL && has_trait(poster, ADAPTER_EINVAL_WHEN_CLOSED));
	struct queue *queue;
	uint64_t first, tail;

	if (kind == WR_ID_SHARED)
		return recover_shared(poster, copies, bad, err);
	queue = queue_of(poster);
	tail = first = load_relaxed(&queue->ring.tail);
	for (const struct any_wr *copy = copies; copy; copy = copy->next)
		first--;
	if (bad != copies) {
		/*
		 * The device has taken part of the chain. If bad is NULL, we cannot tell which
		 * part.
		 */
		cold(queue)->ops->failed(queue, closed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_GENERAL_ERR);
		/*
		 * No probe may follow: its success would imply that of sends that were never
		 * queued.
		 */
		store_relaxed(&poster->signaled, tail);
		if (bad)
			ibal__cq_flush(queue,
				       first + (size_t)((const char *)bad - (const char *)copies) /
						       wr_size(kind));
		return 0;
	}
	forget_keys(poster, chain, (uint32_t)(tail - first), first);
	/*
	 * The value from before the post is lost. A lower one only makes the next signal come
	 * sooner.
	 */
	store_relaxed(&poster->signaled, load_acquire(&queue->ring.head));
	ibal__cq_retract(queue, first);
	if (closed && err == -EINVAL)
		cold(queue)->ops->failed(queue, IBV_WC_WR_FLUSH_ERR);
	/* A device that is flushing may report a completion before it frees the queue entry. */
	if (load_acquire(&poster->cold->gate) == POSTS_ENDED)
		return refuse_closed(poster);
	return ibal__dev_result(poster->cold->dev, err, "post the request");
}

/* ---- Posting any chain ---- */

/* The requests are not yet checked, so read no more SGEs than any device accepts. */
static void trace_chain(enum wr_id_kind kind, const struct poster *poster, const struct any_wr *wr)
{
	for (uint32_t left = poster->cold->depth; wr && left; wr = wr->next, left--) {
		const bool has_sges = sges_are_sound(wr, UINT8_MAX) && wr->num_sge;

		ibal__trace(poster->cold->keys.object,
			    "posting %s: id %#" PRIx64 ", address %#" PRIx64 ", length %" PRIu64,
			    kind == WR_ID_SEND ? "send" : "receive", wr->wr_id,
			    has_sges ? (uint64_t)wr->sg_list->addr : 0,
			    has_sges ? length_of(wr) : 0);
	}
}

static NOINLINE int post_any(enum wr_id_kind kind, struct poster *poster,
			     const struct any_wr *chain)
{
	if (unlikely(load_acquire(&poster->cold->gate) != POSTS_OPEN))
		return refuse_closed(poster);
	return kind == WR_ID_SEND ? post_chain(WR_ID_SEND, COPY_ANY, poster, chain)
				  : post_chain(kind, COPY_ANY, poster, chain);
}

int ibal__post(enum wr_id_kind kind, struct poster *poster, const void *chain)
{
	const bool shielded = needs_shield(poster);
	struct sigpipe_shield shield;
	lock_guard guard;
	int result;

	/* Trace first: once the device has a request, another thread may free it. */
	if (unlikely(poster->traced))
		trace_chain(kind, poster, chain);
	if (unlikely(shielded))
		shield = ibal__sigpipe_raise_shield(true);
	guard = biased_lock(poster->lock);
	do {
		result = post_any(kind, poster, chain);
		unpin_ahs(poster);
	} while (unlikely(result == POST_AGAIN));
	biased_unlock(guard);
	if (unlikely(shielded))
		ibal__sigpipe_lower_shield(shield);
	return result;
}
