/* A handler reads its results where they lie in the ring, and their room is already free. */
#include "tests/explore/scenarios/fabric.h"

/* One whole batch. The ring then has room for exactly two, so the third lies over the first. */
#define DEPTH 16

static struct end *const near = &fabric.near, *const far = &fabric.far;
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
	struct ibv_send_wr wrs[DEPTH];
	int err;

	for (size_t i = 0; i < DEPTH; i++)
		wrs[i] = (struct ibv_send_wr){ .wr_id = posted + i,
					       .next = i + 1 < DEPTH ? &wrs[i + 1] : NULL,
					       .opcode = IBV_WR_RDMA_WRITE };
	err = ibal_qp_post_send(near->qp, wrs);
	require(!err || err == -EAGAIN);
	posted += err ? 0 : DEPTH;
}

static void process(void)
{
	require_ge(ibal_cq_process(fabric.queue.cq, DEPTH), 0);
}

SCENARIO(results_stay_whole_under_a_handler_while_another_thread_fills_the_queue, .preemptions = 2)
{
	struct ibal_qp_attr attr = { .cap = { DEPTH, 1, 1, 1, 0 },
				     .on_completion = on_completion,
				     .on_reclaim = read_results };

	fabric_open(0, "soft", IBAL_CQ_MANUAL);
	attr.send_cq = fabric.queue.cq;
	require_ok(ibal_qp_create(fabric.pd, &attr, &near->qp));
	end_create(far, &fabric.far_queue, 1);
	ends_link(near, far);
	fill();
	process();
	fill();
	require_eq(posted, 2 * DEPTH);
	explore_race(process, fill);
	fabric_close();
	require_eq(returned, posted);
}
