/* A pool serves one queue until that queue ends, also while you hold every buffer. */
#include "tests/contract/common.h"
#include "tests/support/stock.h"

#include <ibal/cm.h>

#define BUFFERS 4

static struct stock *open_dry(bool shared)
{
	struct stock *stock =
		stock_open(&(struct ibal_pool_attr){ .buffers = BUFFERS }, BUFFERS, shared);

	stock->keep = true;
	stock_deliver(stock, BUFFERS);
	stock_require(stock, 0, 0, BUFFERS);
	return stock;
}

static void release_all(const struct stock *stock)
{
	for (size_t i = 0; i < BUFFERS; i++)
		require_ok(ibal_pool_release(stock->pool, stock->kept[i].id));
}

TEST(a_dry_pool_stays_with_its_live_queue)
{
	for (int shared = 0; shared < 2; shared++) {
		struct stock *stock = open_dry(shared);
		struct rig *rig = stock->watch.rig;

		require_fails(ibal_pool_attach_qp(stock->pool, rig_qp(rig, NULL)->qp), EBUSY);
		require_fails(ibal_pool_attach_srq(stock->pool, rig_srq(rig, NULL)->srq), EBUSY);
		release_all(stock);
		stock_require(stock, 0, BUFFERS, 0);
		stock->keep = false;
		stock_deliver(stock, BUFFERS);
		rig_close(rig);
	}
}

TEST(a_dry_pool_moves_on_once_its_qp_has_ended_or_is_destroyed)
{
	for (int destroy = 0; destroy < 2; destroy++) {
		struct stock *stock = open_dry(false);
		struct rig *rig = stock->watch.rig;
		struct end *next = rig_qp(rig, NULL);

		if (destroy) {
			require_ok(ibal_destroy(stock->receiver->qp.obj));
		} else {
			require_ok(ibal_qp_disconnect(stock->receiver->qp));
			await_event(&stock->receiver->watch, IBAL_EVENT_DISCONNECTED);
		}
		next->unchecked = true;
		require_ok(ibal_pool_attach_qp(stock->pool, next->qp));
		release_all(stock);
		require_eq(stock_info(stock).queue, next->qp.obj);
		require_eq(stock_info(stock).posted, BUFFERS);
		rig_close(rig);
	}
}

TEST(an_attach_to_a_qp_that_has_ended_changes_nothing)
{
	struct stock *stock = stock_create(rig_open(NULL), NULL);
	struct end *end = rig_qp(stock->watch.rig, NULL);

	require_ok(ibal_qp_disconnect(end->qp));
	require_fails(ibal_pool_attach_qp(stock->pool, end->qp), ENOTCONN);
	require_eq(stock_info(stock).queue, 0);
	require_eq(stock_info(stock).depth, 0);
	require_eq(stock_info(stock).batch, 0);
	rig_close(stock->watch.rig);
}

#define MOST_POOLS 4

/* A queue with no on_reclaim, which is deep enough for every pool's one buffer. */
struct crowd {
	struct rig *rig;
	ibal_cq_t cq;
	struct end *sender;
	ibal_srq_t srq;
	ibal_qp_t qp;
};

static struct crowd open_crowd(bool shared)
{
	struct crowd crowd = { .rig = rig_open(NULL) };
	struct ibal_qp_attr attr = { .cap.max_recv_wr = shared ? 0 : MOST_POOLS };
	struct ibal_qp_addr addr;

	need_linking(crowd.rig);
	if (shared)
		require_ok(ibal_srq_create(crowd.rig->pd,
					   &(struct ibal_srq_attr){ .cap.max_wr = MOST_POOLS },
					   &crowd.srq));
	require_ok(ibal_cq_create(crowd.rig->dev, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL },
				  &crowd.cq));
	attr.send_cq = crowd.cq;
	attr.srq = crowd.srq;
	require_ok(ibal_qp_create(crowd.rig->pd, &attr, &crowd.qp));
	crowd.sender = rig_qp(crowd.rig, NULL);
	require_ok(ibal_qp_get_addr(crowd.sender->qp, &addr));
	require_ok(ibal_qp_link(crowd.qp, &addr));
	require_ok(ibal_qp_get_addr(crowd.qp, &addr));
	require_ok(ibal_qp_link(crowd.sender->qp, &addr));
	return crowd;
}

/* Attaches a new pool, and takes its only buffer. */
static struct stock *add_dry_pool(const struct crowd *crowd)
{
	struct stock *stock = stock_create(crowd->rig, &(struct ibal_pool_attr){ .buffers = 1 });
	struct ibv_wc wc;
	int count;

	require_ok(crowd->srq.obj ? ibal_pool_attach_srq(stock->pool, crowd->srq)
				  : ibal_pool_attach_qp(stock->pool, crowd->qp));
	require_ok(end_send(crowd->sender, 8));
	while (!(count = ibal_cq_poll(crowd->cq, 1, &wc)))
		rig_settle();
	require_eq(count, 1);
	require_ok(ibal_pool_take(stock->pool, &wc, &stock->kept[0]));
	return stock;
}

TEST(pools_that_share_a_queue_each_get_their_buffers_back_however_many_have_come_and_gone)
{
	for (int shared = 0; shared < 2; shared++) {
		const struct crowd crowd = open_crowd(shared);
		struct stock *stocks[MOST_POOLS];

		for (size_t i = 0; i < MOST_POOLS; i++) {
			struct stock *passing = add_dry_pool(&crowd);

			require_ok(ibal_destroy(passing->pool.obj));
			require_ok(ibal_pool_release(passing->pool, passing->kept[0].id));
			stocks[i] = add_dry_pool(&crowd);
		}
		for (size_t i = 0; i < MOST_POOLS; i++) {
			require_ok(ibal_pool_release(stocks[i]->pool, stocks[i]->kept[0].id));
			require_eq(stock_info(stocks[i]).posted, 1);
		}
		require_ok(ibal_destroy_wait(shared ? crowd.srq.obj : crowd.qp.obj, -1));
		for (size_t i = 0; i < MOST_POOLS; i++)
			require_eq(stock_info(stocks[i]).free, 1);
		rig_close(crowd.rig);
	}
}
