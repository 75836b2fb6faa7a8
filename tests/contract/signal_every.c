/* ibal_qp_attr.signal_every: silent tails across posts, and the probes that push them out. */
#include "tests/contract/common.h"

#define DEPTH 16
#define EVERY 16
/* No send is signaled for its number alone. */
#define NEVER 100000
#define RUN 64
/* The byte of an address that says whether its QP takes writes. The first release left it 0. */
#define ADDRESS_FLAGS 16

/* The sender has the rig's CQ to itself, so that the CQ's entries are those of its sends. */
struct scene {
	struct rig *rig;
	struct end *sender, *peer;
	struct buffer *source, *target;
};

static struct scene make_scene(struct rig *rig, struct ibal_qp_attr attr)
{
	struct scene scene = { rig, rig_qp(rig, &attr), NULL, rig_buffer(rig, 64),
			       rig_buffer(rig, 64) };

	scene.peer = rig_qp(rig, &(struct ibal_qp_attr){ .send_cq = rig_cq(rig, NULL)->cq });
	fill(scene.source->bytes, 64, 1);
	return scene;
}

static struct ibal_qp_attr lazy(uint32_t depth, uint32_t every)
{
	return (struct ibal_qp_attr){ .cap.max_send_wr = depth,
				      .selective_signaling = true,
				      .signal_every = every };
}

static struct scene join_scene(struct rig *rig, struct ibal_qp_attr attr)
{
	struct scene scene = make_scene(rig, attr);

	rig_join(scene.sender, scene.peer);
	return scene;
}

/* One post of silent writes, of which the last has these flags. */
static int post_writes(const struct scene *scene, size_t count, unsigned last_flags)
{
	struct ibv_sge sge = buffer_sge(scene->source, 0, 8);
	struct ibv_send_wr wrs[RUN];

	for (size_t i = 0; i < count; i++) {
		wrs[i] = make_send(IBV_WR_RDMA_WRITE, &sge, scene->target);
		wrs[i].wr_id = scene->sender->sends.posted + i;
		wrs[i].send_flags = i + 1 < count ? 0 : last_flags;
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
	}
	return end_post_send(scene->sender, wrs);
}

/* Posts RUN writes, of which only the last is signaled, and counts the device's completions. */
static uint64_t entries_for_run(const struct scene *scene, size_t chain)
{
	const uint64_t before = cq_counters(scene->rig->queue).entries;
	const size_t index = scene->sender->sends.returned;

	for (size_t left = RUN; left; left -= chain)
		require_ok(post_writes(scene, chain, left == chain ? IBV_SEND_SIGNALED : 0));
	require_eq(await_send(scene->sender, index)->wc.status, IBV_WC_SUCCESS);
	require_eq(scene->sender->sends.returned, index + 1);
	return cq_counters(scene->rig->queue).entries - before;
}

/* The library signals every send on a device that finishes them out of order, as siw does. */
static bool signals_all(const struct rig *rig)
{
	return rig_is_kernel_iwarp(rig) || (rig->quirks & IBAL_SOFT_REORDERED);
}

static void require_entries(const struct scene *scene, size_t chain, uint64_t expected)
{
	require_eq(entries_for_run(scene, chain), signals_all(scene->rig) ? RUN : expected);
}

static void check_one_in_n(struct rig *rig)
{
	const struct scene scene = join_scene(rig, lazy(2 * RUN, EVERY));

	require_entries(&scene, 1, RUN / EVERY);
	require_entries(&scene, 4, RUN / EVERY);
	require_entries(&scene, RUN, RUN / EVERY);
}

TEST(signal_every_gives_one_completion_in_n_across_posts)
{
	in_every_cq_mode(check_one_in_n);
}

TEST(a_signal_every_of_zero_ends_each_post_signaled)
{
	const struct scene scene = join_scene(rig_open(NULL), lazy(2 * RUN, 0));

	require_entries(&scene, 1, RUN);
	require_entries(&scene, 4, RUN / 4);
	require_entries(&scene, RUN, RUN / 32);
	rig_close(scene.rig);
}

TEST(signal_every_is_ignored_without_selective_signaling)
{
	const struct scene scene =
		join_scene(rig_open(NULL), (struct ibal_qp_attr){ .signal_every = EVERY });

	for (size_t i = 0; i < 3; i++) {
		require_ok(post_writes(&scene, 1, 0));
		require_eq(await_send(scene.sender, i)->wc.status, IBV_WC_SUCCESS);
	}
	rig_close(scene.rig);
}

static struct scene unlinked_scene(void)
{
	struct rig *rig = rig_open(NULL);

	need_linking(rig);
	return make_scene(rig, lazy(2 * RUN, EVERY));
}

static void link_scene(const struct scene *scene, bool as_first_release)
{
	struct ibal_qp_addr of_sender, of_peer;

	require_ok(ibal_qp_get_addr(scene->sender->qp, &of_sender));
	require_ok(ibal_qp_get_addr(scene->peer->qp, &of_peer));
	if (as_first_release)
		of_peer.bytes[ADDRESS_FLAGS] = 0;
	require_ok(ibal_qp_link(scene->sender->qp, &of_peer));
	require_ok(ibal_qp_link(scene->peer->qp, &of_sender));
}

TEST(each_post_ends_signaled_towards_a_peer_of_the_first_release)
{
	const struct scene scene = unlinked_scene();

	link_scene(&scene, true);
	require_entries(&scene, 4, RUN / 4);
	rig_close(scene.rig);
}

TEST(each_post_ends_signaled_towards_a_peer_that_refuses_writes)
{
	const struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT,
					  .qp_access_flags = IBV_ACCESS_REMOTE_READ };
	const struct scene scene = unlinked_scene();
	struct ibv_sge sge = buffer_sge(scene.source, 0, 8);
	struct ibv_send_wr read = make_send(IBV_WR_RDMA_READ, &sge, scene.target);

	require_ok(ibal_qp_modify(scene.peer->qp, &attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
	link_scene(&scene, false);
	read.send_flags = 0;
	for (read.wr_id = 0; read.wr_id < 3; read.wr_id++)
		require_ok(end_post_send(scene.sender, &read));
	/* A probe would be a fourth completion, and would end the QP. */
	rig_destroy(&scene.source->watch);
	require_eq(cq_counters(scene.rig->queue).entries, 3);
	rig_exchange(scene.sender, scene.peer);
	rig_close(scene.rig);
}

static void modify_towards(const struct end *end, const struct end *peer, struct ibv_qp_attr attr)
{
	attr.dest_qp_num = peer->qp_num;
	attr.sq_psn = attr.rq_psn = 1;
	attr.qp_state = IBV_QPS_RTR;
	require_ok(ibal_qp_modify(end->qp, &attr,
				  IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
					  IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	require_ok(ibal_qp_modify(end->qp, &attr,
				  IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					  IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					  IBV_QP_MAX_QP_RD_ATOMIC));
}

TEST(each_post_ends_signaled_on_a_qp_that_was_joined_by_modifying_it)
{
	const struct scene scene = unlinked_scene();
	struct ibv_qp_attr attr;

	require_ok(ibal_qp_query(rig_pair(scene.rig, NULL).a->qp, &attr));
	modify_towards(scene.sender, scene.peer, attr);
	modify_towards(scene.peer, scene.sender, attr);
	require_entries(&scene, 4, RUN / 4);
	rig_close(scene.rig);
}

/* Posts, and after each refusal waits for the event, running the dispatcher or only the CQ. */
static void post_patiently(const struct scene *scene, size_t count, bool dispatches)
{
	const atomic_uint *events = &scene->sender->watch.counts[IBAL_EVENT_WRITABLE];

	for (;;) {
		const unsigned before = *events;
		const int err = post_writes(scene, count, 0);

		if (err != -EAGAIN) {
			require_ok(err);
			return;
		}
		while (*events == before) {
			if (dispatches)
				rig_step();
			else
				require_eq(ibal_cq_process(scene->rig->queue->cq, DEPTH), 0);
		}
	}
}

static void post_past_the_depth(const struct scene *scene, bool dispatches)
{
	for (size_t i = 0; i < (size_t)3 * DEPTH; i++)
		post_patiently(scene, 1, dispatches);
	/* Each of these chains is one request too long for the room behind the last. */
	for (size_t length = 1; length < DEPTH; length++) {
		post_patiently(scene, length, dispatches);
		post_patiently(scene, DEPTH + 1 - length, dispatches);
	}
	require_eq(scene->sender->sends.returned, 0);
	require_eq(qp_counters(scene->sender).errors, 0);
}

static void check_never_clogs(struct rig *rig)
{
	const struct scene scene = join_scene(rig, lazy(DEPTH, NEVER));

	post_past_the_depth(&scene, true);
}

TEST(neither_a_full_ring_nor_a_chain_behind_a_silent_tail_clogs)
{
	in_every_cq_mode(check_never_clogs);
}

TEST(silent_sends_do_not_clog_while_the_dispatcher_stands_still)
{
	struct rig *rig = rig_open(NULL);
	struct scene scene;

	/* The soft device's TCP connections are driven by the dispatcher. */
	if (rig->info.features & IBAL_DEV_LINK)
		rig->connects = false;
	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	scene = join_scene(rig, lazy(DEPTH, NEVER));
	post_past_the_depth(&scene, false);
	rig_close(rig);
}

TEST(a_probe_neither_takes_from_the_depth_nor_adds_to_it)
{
	struct rig *rig = rig_open(NULL);
	struct scene scene;
	struct ibv_send_wr stuck = make_send(IBV_WR_SEND, NULL, NULL);

	need_waiting_sends(rig);
	scene = join_scene(rig, lazy(DEPTH, NEVER));
	/* The peer has no receive for this send, so nothing behind it can finish. */
	stuck.send_flags = 0;
	require_ok(end_post_send(scene.sender, &stuck));
	require_fails(post_writes(&scene, DEPTH, 0), EAGAIN);
	for (size_t i = 1; i < DEPTH; i++) {
		require_fails(post_writes(&scene, DEPTH + 1 - i, 0), EAGAIN);
		require_ok(post_writes(&scene, 1, 0));
		rig_settle();
	}
	require_fails(post_writes(&scene, 1, 0), EAGAIN);

	post_recvs(scene.peer, 1);
	await_event(&scene.sender->watch, IBAL_EVENT_WRITABLE);
	while (qp_counters(scene.sender).sends_returned < DEPTH)
		rig_step();
	/* One probe, and the send that filled the ring. */
	require_eq(cq_counters(rig->queue).entries, signals_all(rig) ? DEPTH : 2);
	require_eq(scene.sender->sends.returned, 0);
	rig_close(rig);
}

static void check_closing_mr(struct rig *rig)
{
	struct scene scene = join_scene(rig, lazy(DEPTH, NEVER));

	/* A silent send gives its poster no reason to poll. */
	rig->queue->by_hand = true;
	for (int round = 0; round < 3; round++) {
		require_ok(post_writes(&scene, 3, 0));
		rig_destroy(&scene.source->watch);
		require_eq(qp_counters(scene.sender).sends_returned, scene.sender->sends.posted);
		scene.source = rig_buffer(rig, 64);
	}
	require_eq(scene.sender->sends.returned, 0);
	require_eq(scene.sender->watch.counts[IBAL_EVENT_DISCONNECTED], 0);
}

TEST(a_closing_mr_gets_its_answer_from_a_silent_tail)
{
	in_every_cq_mode(check_closing_mr);
}

/* The rig's ledger sees to "at most once". */
static void require_only_flushes(struct end *end)
{
	for (size_t i = 0; i < end->sends.returned; i++)
		require_eq(await_send(end, i)->wc.status, IBV_WC_WR_FLUSH_ERR);
}

static void check_tail_at_the_end(struct rig *rig)
{
	for (int destroys = 0; destroys < 2; destroys++) {
		const struct scene scene = join_scene(rig, lazy(DEPTH, NEVER));
		const uint64_t before = cq_counters(rig->queue).entries;

		require_ok(post_writes(&scene, 3, 0));
		if (!destroys) {
			fail_qp(scene.sender);
			await_event(&scene.sender->watch, IBAL_EVENT_DISCONNECTED);
		}
		rig_destroy(&scene.sender->watch);
		require_only_flushes(scene.sender);
		/* It was the device that settled the tail, and not the deadline for a flush. */
		require_gt(cq_counters(rig->queue).entries, before);
	}
}

TEST(a_silent_tail_at_the_end_is_settled_by_the_device)
{
	in_every_cq_mode(check_tail_at_the_end);
}

TEST(a_silent_tail_that_never_ran_comes_back_flushed)
{
	struct rig *rig = rig_open(NULL);

	need_waiting_sends(rig);
	for (int destroys = 0; destroys < 2; destroys++) {
		const struct scene scene = join_scene(rig, lazy(DEPTH, NEVER));
		struct ibv_send_wr stuck = make_send(IBV_WR_SEND, NULL, NULL);

		stuck.send_flags = 0;
		require_ok(end_post_send(scene.sender, &stuck));
		require_ok(post_writes(&scene, 3, 0));
		if (destroys) {
			rig_destroy(&scene.sender->watch);
		} else {
			fail_qp(scene.sender);
			await_event(&scene.sender->watch, IBAL_EVENT_DISCONNECTED);
		}
		require_eq(scene.sender->sends.returned, 4);
		require_only_flushes(scene.sender);
	}
	rig_close(rig);
}

TEST(no_probe_vouches_for_a_chain_of_which_the_device_may_have_only_a_part)
{
	const struct scene scene =
		join_scene(rig_open_device("soft:queued-refusal", NULL), lazy(DEPTH, NEVER));

	/* The device queues the first write, drops the others, and names none of them. */
	require_ok(ibal_soft_fail(scene.rig->dev, IBAL_SOFT_POST_SEND, 1, 1, -EPERM));
	require_ok(post_writes(&scene, 3, 0));
	rig_destroy(&scene.sender->watch);
	require_eq(scene.sender->sends.returned, 3);
	require_only_flushes(scene.sender);
	rig_close(scene.rig);
}
