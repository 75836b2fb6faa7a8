/*
 * Promise 16 on libmlx5, whose kernel driver takes the device away without waiting for anyone.
 * Every destroy then gives EIO, unless RDMAV_ALLOW_DISASSOC_DESTROY is set: "runs" has it both
 * ways.
 */
#include "tests/host/lost.h"
#include "tests/mlx5/fixture.h"

static void remove_under_traffic(struct rig *rig)
{
	struct pair pair = rig_pair(rig, NULL);

	keep_busy(pair);
	MODEL(model_finish_removal)();
	require_lost(rig);
	require_ended_by_loss(pair.a);
	require_ended_by_loss(pair.b);
	MODEL(model_restore)();
}

TEST(a_removal_under_traffic_returns_every_request)
{
	need_model();
	in_both_handler_modes(remove_under_traffic);
}

TEST(a_removal_returns_the_buffers_of_an_srq)
{
	struct shared *shared;
	struct pair pair;
	struct rig *rig;

	rig = model_rig();
	shared = rig_srq(rig, NULL);
	pair = rig_pair(rig, &(struct ibal_qp_attr){ .srq = shared->srq });
	for (uint64_t id = 0; id < 8; id++)
		require_ok(shared_recv(shared, id, 64));
	MODEL(model_finish_removal)();
	require_lost(rig);
	require_ended_by_loss(pair.a);
	require_ended_by_loss(pair.b);
	rig_destroy(&shared->watch);
	require_eq(shared->reclaims.returned, 8);
	rig_close(rig);
}

TEST(a_device_that_comes_back_can_be_opened_beside_the_lost_one)
{
	struct rig *lost, *found;
	struct pair pair;
	ibal_dev_t dev;

	lost = model_rig();
	MODEL(model_finish_removal)();
	require_lost(lost);
	require_fails(ibal_dev_open(lost->al, MODEL_DEVICE, NULL, &dev), ENODEV);

	MODEL(model_restore)();
	found = rig_open(NULL);
	pair = rig_pair(found, NULL);
	rig_exchange(pair.a, pair.b);
	require_lost(lost);
	rig_close(lost);
	rig_exchange(pair.b, pair.a);
	rig_close(found);
}
