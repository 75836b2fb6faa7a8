/*
 * A single_threaded CQ on libmlx5: the library builds plain sends with ibv_wr_start(),
 * and polls with ibv_start_poll(). The adapter runs only when a test steps it, so each poll finds
 * what the test intends.
 */
#include "tests/mlx5/fixture.h"

#include <arpa/inet.h>
#include <ibal/cm.h>

#define LENGTH 24
#define DEPTH 100

static struct rig *rig;
static struct queue *queue;
static struct buffer *target;
static unsigned plain_posts;
static bool refuse_next_post;
static int (*real_post_send)(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);

static int count_post(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	plain_posts++;
	if (refuse_next_post) {
		refuse_next_post = false;
		*bad = wr;
		return ENOMEM;
	}
	return real_post_send(qp, wr, bad);
}

static void set_up(void)
{
	const struct ibal_cq_attr attr = { .mode = IBAL_CQ_MANUAL, .single_threaded = true };
	struct ibv_context *context;

	setenv("MODEL_STEPPED", "1", 1);
	rig = model_rig();
	queue = rig_cq(rig, &attr);
	queue->by_hand = true;
	target = rig_buffer(rig, (size_t)DEPTH * LENGTH);
	context = ibal_dev_native(rig->dev);
	real_post_send = context->ops.post_send;
	context->ops.post_send = count_post;
}

static int step_and_process(void)
{
	MODEL(model_step)();
	return ibal_cq_process(queue->cq, 4 * DEPTH);
}

struct chain {
	struct ibv_send_wr wr[DEPTH];
	struct ibv_sge sge[DEPTH];
};

/* Signaled writes, each to a place of its own. */
static struct ibv_send_wr *writes(struct chain *chain, const struct end *end, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		chain->sge[i] = buffer_sge(rig->mem, i, LENGTH);
		chain->wr[i] = (struct ibv_send_wr){
			.wr_id = end->sends.posted + i,
			.next = i + 1 < count ? &chain->wr[i + 1] : NULL,
			.sg_list = &chain->sge[i],
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED,
			.wr.rdma = { (uintptr_t)target->bytes + i * LENGTH, target->rkey },
		};
	}
	return chain->wr;
}

/*
 * A queue's first request with a key takes the slow path, so this gets that over. If the next post
 * is a single send, it finds no memo, and so is copied too.
 */
static struct pair warm_pair(struct ibal_qp_attr attr)
{
	struct chain chain;
	struct pair pair;

	attr.send_cq = attr.recv_cq = queue->cq;
	attr.cap = (struct ibv_qp_cap){ DEPTH, DEPTH, 2, 1, LENGTH };
	pair = rig_pair(rig, &attr);
	require_ok(end_post_send(pair.a, writes(&chain, pair.a, 1)));
	require_eq(step_and_process(), 1);
	plain_posts = 0;
	return pair;
}

static void send_every_plain_opcode(struct pair pair, bool chained, unsigned flags)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_WRITE, IBV_WR_SEND,
						      IBV_WR_RDMA_WRITE_WITH_IMM,
						      IBV_WR_SEND_WITH_IMM };
	const size_t sent = pair.a->sends.returned, received = pair.b->recvs.returned;
	struct chain chain;

	post_recvs(pair.b, 3);
	writes(&chain, pair.a, ARRAY_SIZE(opcodes));
	for (size_t i = 0; i < ARRAY_SIZE(opcodes); i++) {
		chain.wr[i].opcode = opcodes[i];
		chain.wr[i].send_flags |= flags;
		chain.wr[i].imm_data = htonl((uint32_t)i);
		chain.wr[i].next = chained ? chain.wr[i].next : NULL;
	}
	for (size_t i = 0; i < (chained ? 1 : ARRAY_SIZE(opcodes)); i++)
		require_ok(end_post_send(pair.a, &chain.wr[i]));
	require_eq(step_and_process(), 7);
	for (size_t i = 0; i < ARRAY_SIZE(opcodes); i++) {
		require_eq(await_send(pair.a, sent + i)->wc.status, IBV_WC_SUCCESS);
		require_eq(await_send(pair.a, sent + i)->wc.opcode,
			   i % 2 ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
	}
	require_eq(await_recv(pair.b, received)->wc.wc_flags, 0);
	require_eq(await_recv(pair.b, received + 1)->wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	require_eq(await_recv(pair.b, received + 1)->wc.imm_data, htonl(2));
	require_eq(await_recv(pair.b, received + 2)->wc.opcode, IBV_WC_RECV);
	require_eq(await_recv(pair.b, received + 2)->wc.imm_data, htonl(3));
}

TEST(plain_sends_are_built_singly_and_in_chains_with_their_data_and_immediates)
{
	struct pair pair;

	set_up();
	pair = warm_pair((struct ibal_qp_attr){ 0 });
	for (int i = 0; i < 4; i++)
		send_every_plain_opcode(pair, i & 1, i & 2 ? IBV_SEND_INLINE | IBV_SEND_FENCE : 0);
	require_eq(plain_posts, 1);
	rig_close(rig);
}

TEST(a_built_read_brings_its_bytes_and_a_built_send_invalidates_a_window)
{
	const struct ibal_mr_attr bindable = { .length = LENGTH,
					       .access = RIG_ACCESS | IBV_ACCESS_MW_BIND };
	struct buffer *behind;
	struct ibv_send_wr *wr, bind;
	struct chain chain;
	struct pair pair;
	ibal_mw_t mw;

	set_up();
	pair = warm_pair((struct ibal_qp_attr){ 0 });
	behind = rig_buffer_in(rig, rig->pd, &bindable);
	require_ok(ibal_mw_create(pair.b->qp, behind->mr, NULL, &mw));
	bind = (struct ibv_send_wr){
		.opcode = IBV_WR_BIND_MW,
		.send_flags = IBV_SEND_SIGNALED,
		.bind_mw = { ibal_mw_native(mw),
			     ibv_inc_rkey(ibal_mw_native(mw)->rkey),
			     { ibal_mr_native(behind->mr), (uintptr_t)behind->bytes, LENGTH,
			       IBV_ACCESS_REMOTE_READ } },
	};
	require_ok(end_post_send(pair.b, &bind));
	require_eq(step_and_process(), 1);
	require_eq(plain_posts, 1);

	memset(behind->bytes, 'w', LENGTH);
	wr = writes(&chain, pair.a, 2);
	chain.sge[0] = buffer_sge(rig->mem, RIG_MEM_SIZE - LENGTH, LENGTH);
	wr[0].opcode = IBV_WR_RDMA_READ;
	wr[0].wr.rdma.remote_addr = (uintptr_t)behind->bytes;
	wr[0].wr.rdma.rkey = bind.bind_mw.rkey;
	wr[1].opcode = IBV_WR_SEND_WITH_INV;
	wr[1].invalidate_rkey = bind.bind_mw.rkey;
	post_recvs(pair.b, 1);
	require_ok(end_post_send(pair.a, wr));
	require_eq(step_and_process(), 3);
	require_eq(plain_posts, 1);
	require(!memcmp(rig->mem->bytes + RIG_MEM_SIZE - LENGTH, behind->bytes, LENGTH));
	require(await_recv(pair.b, 0)->wc.wc_flags & IBV_WC_WITH_INV);
	require_eq(await_recv(pair.b, 0)->wc.invalidated_rkey, bind.bind_mw.rkey);
	rig_close(rig);
}

TEST(a_chain_with_one_request_that_cannot_be_built_is_posted_whole_and_in_its_turn)
{
	struct ibv_send_wr *wr;
	struct chain chain;
	struct pair pair;

	set_up();
	pair = warm_pair((struct ibal_qp_attr){ 0 });
	require_ok(end_post_send(pair.a, writes(&chain, pair.a, 2)));
	wr = writes(&chain, pair.a, 5);
	wr[3].num_sge = 2;
	wr[3].wr.rdma.remote_addr += (uint64_t)10 * LENGTH;
	require_ok(end_post_send(pair.a, wr));
	require_ok(end_post_send(pair.a, writes(&chain, pair.a, 2)));
	require_eq(plain_posts, 1);
	require_eq(step_and_process(), 9);
	require_eq(await_send(pair.a, 6)->wc.byte_len, 2 * LENGTH);
	rig_close(rig);
}

TEST(copied_and_built_sends_get_a_signal_every_so_many_and_when_they_fill_the_queue)
{
	const struct ibal_qp_attr attr = { .selective_signaling = true, .signal_every = 8 };
	struct chain chain;

	set_up();
	for (int chained = 0; chained < 2; chained++) {
		struct end *end = warm_pair(attr).a;
		const uint64_t before = cq_counters(queue).entries;

		writes(&chain, end, DEPTH);
		for (size_t i = 0; i < DEPTH; i++) {
			chain.wr[i].send_flags = 0;
			chain.wr[i].next = chained ? chain.wr[i].next : NULL;
		}
		for (size_t i = 0; i < (chained ? 1 : DEPTH); i++)
			require_ok(end_post_send(end, &chain.wr[i]));
		require_eq(step_and_process(), 0);
		require_eq(cq_counters(queue).entries - before, DEPTH / 8 + 1);
		require_eq(qp_counters(end).sends_returned, 1 + DEPTH);
		require_eq(plain_posts, chained ? 0 : 1);
	}
	rig_close(rig);
}

/* Each bit of a pattern signals one send. The library's own signals come between them. */
static void send_every_pattern(uint32_t signal_every)
{
	const struct ibal_qp_attr attr = { .selective_signaling = true,
					   .signal_every = signal_every };
	struct end *end = warm_pair(attr).a;
	struct chain chain;

	for (unsigned pattern = 1 << 6; pattern < 1 << 7; pattern++) {
		for (size_t i = 0; i < 7; i++) {
			writes(&chain, end, 1)->send_flags =
				pattern >> i & 1 ? IBV_SEND_SIGNALED : 0;
			require_ok(end_post_send(end, chain.wr));
		}
		require_eq(step_and_process(), __builtin_popcount(pattern));
		require_eq(qp_counters(end).sends_returned, end->sends.posted);
	}
	require_eq(cq_counters(queue).stale_entries, 0);
}

TEST(only_signaled_sends_come_back_whatever_their_pattern_and_the_kind_of_poll)
{
	set_up();
	send_every_pattern(0);
	send_every_pattern(3);
	queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	queue->by_hand = true;
	send_every_pattern(0);
	send_every_pattern(3);
	rig_close(rig);
}

/* Two QPs take turns, so each poll has receives of both, between the completions of sends. */
TEST(a_mixed_poll_gives_each_receive_its_own_fields_with_or_without_an_srq)
{
	struct chain chain;

	set_up();
	for (int on_srq = 0; on_srq < 2; on_srq++) {
		struct shared *shared = rig_srq(rig, NULL);
		const struct ibal_qp_attr attr = { .srq.obj = on_srq ? shared->srq.obj : 0,
						   .selective_signaling = true };
		const struct pair pairs[] = { warm_pair(attr), warm_pair(attr) };

		for (size_t i = 0; i < 12; i++) {
			if (on_srq)
				require_ok(shared_recv(shared, i, LENGTH));
			else
				post_recvs(pairs[i % 2].b, 1);
		}
		for (uint32_t sent = 0, each = 1; each <= 3; sent += each++) {
			for (uint32_t i = 2 * sent; i < 2 * (sent + each); i++) {
				writes(&chain, pairs[i % 2].a, 2)->send_flags = 0;
				chain.wr[1].opcode = i % 3 ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM;
				chain.wr[1].imm_data = htonl(i + 1);
				chain.sge[1].length = i + 1;
				require_ok(end_post_send(pairs[i % 2].a, chain.wr));
				MODEL(model_step)();
			}
			require_eq(step_and_process(), 4 * each);
		}
		for (uint32_t i = 0; i < 12; i++) {
			const struct ibv_wc *wc = &await_recv(pairs[i % 2].b, i / 2)->wc;

			require_eq(wc->status, IBV_WC_SUCCESS);
			require_eq(wc->qp_num, ibal_qp_native(pairs[i % 2].b->qp)->qp_num);
			require_eq(wc->byte_len, i + 1);
			require_eq(wc->imm_data, i % 3 ? 0 : htonl(i + 1));
		}
	}
	rig_close(rig);
}

/* A poll gives 32 completions at most, and the ring has 128 records. */
TEST(a_run_of_any_length_comes_back_in_one_call_alone_or_before_another_queues)
{
	struct end *a, *b;
	struct chain chain;

	set_up();
	a = warm_pair((struct ibal_qp_attr){ 0 }).a;
	b = warm_pair((struct ibal_qp_attr){ 0 }).a;
	for (int length = 1; length <= 66; length++) {
		for (int others = 0; others < 2; others++) {
			const struct ibal_cq_counters before = cq_counters(queue);

			require_ok(end_post_send(a, writes(&chain, a, (size_t)length)));
			MODEL(model_step)();
			if (others)
				require_ok(end_post_send(b, writes(&chain, b, 1)));
			require_eq(step_and_process(), length + others);
			require_eq(cq_counters(queue).entries - before.entries, length + others);
			require_eq(cq_counters(queue).delivered - before.delivered,
				   length + others);
		}
	}
	require_eq(a->sends.returned, a->sends.posted);
	require_eq(b->sends.returned, b->sends.posted);
	rig_close(rig);
}

TEST(a_failure_anywhere_in_a_run_has_its_own_status_and_flushes_the_rest)
{
	struct chain chain;

	set_up();
	for (size_t bad = 0; bad < 4; bad++) {
		struct end *end = warm_pair((struct ibal_qp_attr){ 0 }).a;

		writes(&chain, end, 4)[bad].wr.rdma.rkey ^= 0x5a5a5a00;
		require_ok(end_post_send(end, chain.wr));
		require_eq(step_and_process(), 4);
		for (size_t i = 0; i < 4; i++) {
			const enum ibv_wc_status failure =
				i == bad ? IBV_WC_REM_ACCESS_ERR : IBV_WC_WR_FLUSH_ERR;

			require_eq(await_send(end, 1 + i)->wc.status,
				   i < bad ? IBV_WC_SUCCESS : failure);
		}
	}
	rig_close(rig);
}

static void (*real_start)(struct ibv_qp_ex *qp);
static int (*real_complete)(struct ibv_qp_ex *qp);

static int refuse_once(struct ibv_qp_ex *qp)
{
	qp->wr_start = real_start;
	qp->wr_complete = real_complete;
	ibv_wr_abort(qp);
	return ENOMEM;
}

/* Under ThreadSanitizer, the model replaces wr_complete in wr_start. */
static void start_doomed(struct ibv_qp_ex *qp)
{
	real_start(qp);
	real_complete = qp->wr_complete;
	qp->wr_complete = refuse_once;
}

TEST(what_the_driver_refuses_is_not_posted_and_the_qp_goes_on)
{
	struct ibv_qp_ex *native;
	struct chain chain;
	struct end *end;

	set_up();
	end = warm_pair((struct ibal_qp_attr){ 0 }).a;
	native = ibv_qp_to_qp_ex(ibal_qp_native(end->qp));
	real_start = native->wr_start;
	for (size_t round = 0; round < 3; round++) {
		const size_t next = end->sends.posted, count = round < 2 ? 1 : 3;

		if (!round)
			refuse_next_post = true;
		else
			native->wr_start = start_doomed;
		writes(&chain, end, count)->sg_list->length = 1;
		require_fails(end_post_send(end, chain.wr), ENOMEM);
		require_ok(end_post_send(end, writes(&chain, end, 2)));
		require_eq(step_and_process(), 2);
		require_eq(await_send(end, next)->wc.byte_len, LENGTH);
	}
	require_eq(end->sends.returned, 7);
	rig_close(rig);
}

static struct end *failed_end;

static void expect_the_event_before(struct end *end, const struct ibv_wc *wc, int count)
{
	(void)end;
	(void)wc;
	(void)count;
	require_eq(failed_end->watch.event_count, 1);
}

/* Otherwise a handler that throws each time would starve the events. */
TEST(an_event_that_is_due_comes_before_the_completions_of_a_turn)
{
	struct chain chain;
	struct pair pair;

	set_up();
	pair = warm_pair((struct ibal_qp_attr){ 0 });
	failed_end =
		rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq, .recv_cq = queue->cq });
	require_ok(ibal_qp_disconnect(failed_end->qp));
	rig_settle();
	require_eq(failed_end->watch.event_count, 0);
	pair.a->on_completion = expect_the_event_before;
	require_ok(end_post_send(pair.a, writes(&chain, pair.a, 1)));
	require_eq(step_and_process(), 1);
	rig_close(rig);
}
