/* Each opcode of the table in docs/adapters.md, with each set of flags, by its effect at the peer.
 */
#include "tests/contract/common.h"

#define LENGTH 32
#define IMMEDIATE 0x01020304
#define OLD_WORD 40
#define NEW_WORD 42
#define ALL_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)

/* One request, from a to b. */
struct cell {
	struct rig *rig;
	enum ibv_wr_opcode opcode;
	unsigned flags;
	struct queue *arrivals; /* b's receive CQ, armed for solicited messages */
	struct end *a, *b;
	struct buffer *near, *far; /* a's and b's */
	struct buffer *pattern;	   /* what the request should move */
	struct ibv_sge sge;
	struct ibv_send_wr wr;
	/* The key that the request should invalidate, and the memory that it opens until then. */
	struct buffer *guarded;
	uint32_t rkey;
};

static bool is_send(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
	       opcode == IBV_WR_SEND_WITH_INV;
}

static bool has_payload(enum ibv_wr_opcode opcode)
{
	return is_send(opcode) || opcode == IBV_WR_RDMA_WRITE ||
	       opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool takes_receive(enum ibv_wr_opcode opcode)
{
	return is_send(opcode) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static int expected_refusal(const struct cell *cell)
{
	const bool inlined = cell->flags & IBV_SEND_INLINE;

	if (inlined && (cell->opcode == IBV_WR_RDMA_READ || is_atomic(cell->opcode)))
		return EINVAL;
	if (!rig_is_kernel_iwarp(cell->rig))
		return 0;
	if (cell->opcode == IBV_WR_RDMA_READ && (cell->flags & IBV_SEND_FENCE))
		return EOPNOTSUPP;
	return cell->opcode == IBV_WR_SEND_WITH_INV && inlined ? EOPNOTSUPP : 0;
}

/* When a read has come back, the peer has acted on all that was posted before, on iWARP too. */
static enum ibv_wc_status await_peer(struct end *end)
{
	struct buffer *mem = end->watch.rig->mem;
	struct ibv_sge sge = buffer_sge(mem, 64, 8);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, mem);
	size_t index = end->sends.returned;
	int err;

	read.wr_id = UINT64_MAX;
	err = end_post_send(end, &read);
	if (err == -ENOTCONN)
		return IBV_WC_WR_FLUSH_ERR;
	require_ok(err);
	while (await_send(end, index)->wc.wr_id != read.wr_id)
		index++;
	return await_send(end, index)->wc.status;
}

/* Whether the end that does not own the key can write through it. If not, the QPs end. */
static bool key_works(const struct cell *cell)
{
	struct end *user = cell->opcode == IBV_WR_LOCAL_INV ? cell->b : cell->a;
	struct ibv_sge sge = buffer_sge(cell->pattern, 0, LENGTH);
	struct ibv_send_wr write = make_send(IBV_WR_RDMA_WRITE, &sge, cell->guarded);
	bool works;

	memset(cell->guarded->bytes, 0, LENGTH);
	write.wr.rdma.rkey = cell->rkey;
	require_ok(end_post_send(user, &write));
	works = await_peer(user) == IBV_WC_SUCCESS;
	require_eq(is_zero(cell->guarded->bytes, LENGTH), !works);
	return works;
}

static void bind_window(struct cell *cell, struct end *owner)
{
	struct ibv_send_wr bind = make_send(IBV_WR_BIND_MW, NULL, NULL);
	ibal_mw_t window;

	require_ok(ibal_mw_create(owner->qp, cell->guarded->mr, NULL, &window));
	bind.bind_mw.mw = ibal_mw_native(window);
	bind.bind_mw.rkey = cell->rkey = ibv_inc_rkey(bind.bind_mw.mw->rkey);
	bind.bind_mw.bind_info = (struct ibv_mw_bind_info){ ibal_mr_native(cell->guarded->mr),
							    (uintptr_t)cell->guarded->bytes, LENGTH,
							    IBV_ACCESS_REMOTE_WRITE };
	bind.send_flags = cell->flags;
	require_ok(end_post_send(owner, &bind));
	require_eq(await_peer(owner), IBV_WC_SUCCESS);
}

/* siw has no windows, and lets a peer invalidate an MR. */
static void make_key(struct cell *cell)
{
	const bool windows = cell->rig->info.features & IBAL_DEV_INVALIDATE;
	const struct ibal_mr_attr attr = {
		.length = LENGTH, .access = RIG_ACCESS | (windows ? IBV_ACCESS_MW_BIND : 0)
	};

	cell->guarded = rig_buffer_in(cell->rig, cell->rig->pd, &attr);
	cell->rkey = cell->guarded->rkey;
	if (windows)
		bind_window(cell, cell->opcode == IBV_WR_LOCAL_INV ? cell->a : cell->b);
	require(key_works(cell));
	cell->wr.invalidate_rkey = cell->rkey;
}

static void set_up(struct cell *cell)
{
	const enum ibv_wr_opcode opcode = cell->opcode;
	const uint64_t old_word = OLD_WORD;
	struct rig *rig = cell->rig;

	cell->arrivals = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL, .size = 128 });
	cell->arrivals->by_hand = true;
	cell->a = rig_qp(rig, &(struct ibal_qp_attr){ .selective_signaling = true });
	cell->b = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = rig->queue->cq,
						      .recv_cq = cell->arrivals->cq });
	rig_join(cell->a, cell->b);
	cell->near = rig_buffer(rig, LENGTH);
	cell->far = rig_buffer(rig, LENGTH);
	cell->pattern = rig_buffer(rig, LENGTH);
	fill(cell->pattern->bytes, LENGTH, cell->flags + 1);

	cell->sge = buffer_sge(cell->near, 0, is_atomic(opcode) ? sizeof(old_word) : LENGTH);
	cell->wr = make_send(opcode, opcode == IBV_WR_LOCAL_INV ? NULL : &cell->sge,
			     is_send(opcode) ? NULL : cell->far);
	cell->wr.send_flags = cell->flags;
	cell->wr.imm_data = IMMEDIATE;
	if (opcode == IBV_WR_RDMA_READ)
		memcpy(cell->far->bytes, cell->pattern->bytes, LENGTH);
	if (is_atomic(opcode)) {
		memcpy(cell->far->bytes, &old_word, sizeof(old_word));
		cell->wr.wr.atomic.swap = NEW_WORD;
		cell->wr.wr.atomic.compare_add =
			opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? OLD_WORD : NEW_WORD - OLD_WORD;
	}
	if (opcode == IBV_WR_SEND_WITH_INV || opcode == IBV_WR_LOCAL_INV)
		make_key(cell);
	recv_into(cell->b, cell->far, 0, LENGTH);
	require_ok(ibal_cq_arm(cell->arrivals->cq, true));
}

/* A fenced payload is still to be read when it is posted. An inline one is wiped just after. */
static void post(struct cell *cell)
{
	const bool inlined = cell->flags & IBV_SEND_INLINE;
	struct ibv_sge all = buffer_sge(cell->near, 0, LENGTH);
	struct ibv_send_wr fetch = make_send(IBV_WR_RDMA_READ, &all, cell->pattern);

	if (has_payload(cell->opcode) && (cell->flags & IBV_SEND_FENCE) && !inlined) {
		fetch.wr_id = cell->wr.wr_id + 1;
		fetch.send_flags = 0;
		fetch.next = &cell->wr;
		require_ok(end_post_send(cell->a, &fetch));
		return;
	}
	if (has_payload(cell->opcode))
		memcpy(cell->near->bytes, cell->pattern->bytes, LENGTH);
	if (inlined)
		cell->sge.lkey = 0;
	require_ok(end_post_send(cell->a, &cell->wr));
	if (inlined)
		memset(cell->near->bytes, 0, LENGTH);
}

static void check_memory(const struct cell *cell)
{
	uint64_t near, far;

	if (has_payload(cell->opcode))
		require(!memcmp(cell->far->bytes, cell->pattern->bytes, LENGTH));
	if (cell->opcode == IBV_WR_RDMA_READ)
		require(!memcmp(cell->near->bytes, cell->pattern->bytes, LENGTH));
	if (!is_atomic(cell->opcode))
		return;
	memcpy(&near, cell->near->bytes, sizeof(near));
	memcpy(&far, cell->far->bytes, sizeof(far));
	require_eq(near, OLD_WORD);
	require_eq(far, NEW_WORD);
}

static void check_arrival(const struct cell *cell)
{
	const bool siw = rig_is_kernel_iwarp(cell->rig);
	const bool arrives = takes_receive(cell->opcode);
	const bool notifies = arrives && (siw || (cell->flags & IBV_SEND_SOLICITED));
	const bool immediate =
		cell->opcode == IBV_WR_SEND_WITH_IMM || cell->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	struct ibv_wc wc;

	while (notifies && !cell->arrivals->notified)
		rig_step();
	rig_settle();
	require_eq(cell->arrivals->notified, notifies);
	require_eq(ibal_cq_poll(cell->arrivals->cq, 1, &wc), arrives);
	if (!arrives)
		return;
	rig_note_polled(cell->rig, &wc, 1);
	require_eq(wc.status, IBV_WC_SUCCESS);
	require_eq(wc.byte_len, LENGTH);
	require_eq(!!(wc.wc_flags & IBV_WC_WITH_IMM), immediate);
	if (immediate)
		require_eq(wc.imm_data, IMMEDIATE);
	/* siw tells only the kernel's own users which key it has invalidated. */
	if (cell->opcode == IBV_WR_SEND_WITH_INV && !siw) {
		/* rxe sets the kernel's value of the first flag, which is the second. */
		require(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK));
		require_eq(wc.invalidated_rkey, cell->rkey);
	}
}

static void check_cell(struct cell *cell)
{
	const int refusal = expected_refusal(cell);
	size_t before;

	set_up(cell);
	before = cell->a->sends.returned;
	if (refusal)
		require_fails(end_post_send(cell->a, &cell->wr), refusal);
	else
		post(cell);
	require_eq(await_peer(cell->a), IBV_WC_SUCCESS);
	require_eq(cell->a->sends.returned - before,
		   1 + (!refusal && (cell->flags & IBV_SEND_SIGNALED)));
	require_eq(await_send(cell->a, before)->wc.status, IBV_WC_SUCCESS);
	if (!refusal) {
		/* In this order, since libmlx5 copies a small message as it polls. */
		check_arrival(cell);
		check_memory(cell);
	}
	if (cell->guarded)
		require_eq(key_works(cell), refusal != 0);
	rig_destroy(&cell->a->watch);
	rig_destroy(&cell->arrivals->watch);
}

static void check_row(enum ibv_wr_opcode opcode, enum ibal_dev_feature feature)
{
	struct rig *rig = rig_open(NULL);

	if (feature)
		rig_need(rig, feature, "such opcode");
	_Static_assert(!(ALL_FLAGS & (ALL_FLAGS + 1)), "the flags are the lowest bits");
	for (unsigned flags = 0; flags <= ALL_FLAGS; flags++)
		check_cell(&(struct cell){ .rig = rig, .opcode = opcode, .flags = flags });
	rig_close(rig);
}

TEST(a_send_works_with_every_flag)
{
	check_row(IBV_WR_SEND, 0);
}

TEST(a_write_works_with_every_flag)
{
	check_row(IBV_WR_RDMA_WRITE, 0);
}

TEST(a_read_works_with_every_flag_that_is_not_refused)
{
	check_row(IBV_WR_RDMA_READ, 0);
}

TEST(immediate_data_works_with_every_flag)
{
	check_row(IBV_WR_SEND_WITH_IMM, IBAL_DEV_IMMEDIATE);
	check_row(IBV_WR_RDMA_WRITE_WITH_IMM, IBAL_DEV_IMMEDIATE);
}

TEST(atomics_work_with_every_flag_that_is_not_refused)
{
	check_row(IBV_WR_ATOMIC_CMP_AND_SWP, IBAL_DEV_ATOMICS);
	check_row(IBV_WR_ATOMIC_FETCH_AND_ADD, IBAL_DEV_ATOMICS);
}

TEST(a_send_invalidates_the_peers_key_with_every_flag_that_is_not_refused)
{
	check_row(IBV_WR_SEND_WITH_INV, IBAL_DEV_SEND_WITH_INV);
}

TEST(a_local_invalidation_shuts_out_the_peer_with_every_flag_that_is_not_refused)
{
	check_row(IBV_WR_LOCAL_INV, IBAL_DEV_INVALIDATE);
}
