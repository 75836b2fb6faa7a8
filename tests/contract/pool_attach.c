/* A pool serves one queue until that queue ends, also while you hold every buffer. */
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
