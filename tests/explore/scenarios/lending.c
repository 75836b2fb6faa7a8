/* Results on their way out of a ring, against a thread that posts into the room that they leave. */
#include "tests/explore/scenarios/fabric.h"

/* At these depths a ring is longer by just one batch. */
#define ONE_BATCH 16
#define THREE_BATCHES 48

static struct end *const near = &fabric.near, *const far = &fabric.far;
static uint32_t depth;
static bool selective;
/* Requests that are not silent have these numbers as their ids. */
static uint64_t posted, returned;

static void read_results(const struct ibv_wc *wc, int count, void *context)
{
	(void)context;
	explore_step();
	explore_read(wc, (size_t)count * sizeof(*wc));
	for (int i = 0; i < count; i++)
		require_msg(wc[i].wr_id == returned++, "request %ju comes back out of turn",
			    wc[i].wr_id);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	(void)qp;
	read_results(wc, count, context);
}

static void fill(void)
{
	struct ibv_send_wr wrs[THREE_BATCHES];
	uint64_t id = posted;
	int err;

	for (uint32_t i = 0; i < depth; i++) {
		const bool last = i + 1 == depth, silent = selective && i && !last;

		wrs[i] = (struct ibv_send_wr){ .wr_id = silent ? UINT64_MAX : id++,
					       .next = last ? NULL : &wrs[i + 1],
					       .opcode = IBV_WR_RDMA_WRITE,
					       .send_flags = silent ? 0 : IBV_SEND_SIGNALED };
	}
	err = ibal_qp_post_send(near->qp, wrs);
	require(!err || err == -EAGAIN);
	if (!err)
		posted = id;
}

static void process(void)
{
	require_ge(ibal_cq_process(fabric.queue.cq, ONE_BATCH), 0);
}

static void make_ends(void)
{
	struct ibal_qp_attr attr = { .cap = { depth, 1, 1, 1, 0 },
				     .selective_signaling = selective,
				     .on_completion = on_completion,
				     .on_reclaim = read_results };

	fabric_open(0, "soft", IBAL_CQ_MANUAL);
	attr.send_cq = fabric.queue.cq;
	require_ok(ibal_qp_create(fabric.pd, &attr, &near->qp));
	end_create(far, &fabric.far_queue, 4);
	ends_link(near, far);
}

static void set_up(void)
{
	make_ends();
	fill();
}

static void race_and_finish(void)
{
	require_gt(posted, returned);
	explore_race(process, fill);
	fabric_close();
	require_eq(returned, posted);
}

/* The handler reads the second batch where it lies, and the third lies over the first. */
SCENARIO(results_stay_whole_under_a_handler_while_another_thread_fills_the_queue, .preemptions = 2)
{
	depth = ONE_BATCH;
	set_up();
	process();
	fill();
	race_and_finish();
}

/* With silent sends between them, a batch's results can span more than the ring has to spare. */
SCENARIO(results_among_silent_sends_are_copied_out_before_their_room_is_free, .preemptions = 1)
{
	depth = THREE_BATCHES;
	selective = true;
	set_up();
	race_and_finish();
}

/* A queue's first request with a key takes the slow path, which has no lone record. */
static void send_one(void)
{
	struct ibv_sge sge = { (uintptr_t)fabric.region.bytes, 1, fabric.region.lkey };
	const struct ibv_send_wr wr = { .wr_id = posted,
					.sg_list = &sge,
					.num_sge = 1,
					.opcode = IBV_WR_SEND,
					.send_flags = IBV_SEND_SIGNALED };

	require_ok(ibal_qp_post_send(near->qp, &wr));
	posted++;
}

/* So does a thread's first call. */
static void send_two(void)
{
	struct ibal_qp_info info;

	require_ok(ibal_qp_get_info(near->qp, &info));
	send_one();
	send_one();
}

static void process_twice(void)
{
	process();
	process();
}

/* The handler reads the ring's lone record, which the next send takes once the ring is empty. */
SCENARIO(a_lone_result_stays_whole_under_its_handler_while_another_thread_posts, .preemptions = 2)
{
	depth = ONE_BATCH;
	selective = explore_choose(2);
	make_ends();
	end_stock(far, 4);
	send_one();
	process();
	send_one();
	explore_race(process_twice, send_two);
	fabric_close();
	require_eq(returned, posted);
}
