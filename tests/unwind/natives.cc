// A hook that creates a native object throws. It needs a verbs device.
#include "tests/unwind/unwind.h"

#include <ibal/ibal.h>

static uint64_t population(ibal_t al)
{
	ibal_counters counters;

	require_ok(ibal_get_counters(al, &counters));
	return counters.created - counters.destroyed;
}

TEST(an_exception_from_create_native_leaves_nothing_behind)
{
	ibal_cq_attr cq_attr = {};
	ibal_qp_attr qp_attr = {};
	ibal_cq_info info;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_qp_t qp;
	ibal_t al;

	require_ok(ibal_open(nullptr, &al));
	require_ok(ibal_dev_open(al, nullptr, nullptr, &dev));
	require_ok(ibal_pd_create(dev, nullptr, &pd));
	cq_attr.single_threaded = true;
	require_ok(ibal_cq_create(dev, &cq_attr, &qp_attr.send_cq));
	const uint64_t objects = population(al);

	cq_attr.obj.on_destroyed = [](void *) { test_fail("it was never created"); };
	qp_attr.obj = cq_attr.obj;
	cq_attr.create_native = [](ibv_context *, ibv_cq_init_attr_ex *, void *) -> ibv_cq_ex * {
		throw thrown();
	};
	qp_attr.create_native = [](ibv_context *, ibv_qp_init_attr_ex *, void *) -> ibv_qp * {
		throw thrown();
	};
	require_eq(catches([&] { require_ok(ibal_cq_create(dev, &cq_attr, &cq)); }), 1);
	require_eq(catches([&] { require_ok(ibal_qp_create(pd, &qp_attr, &qp)); }), 1);
	require_eq(population(al), objects);
	require_ok(ibal_cq_get_info(qp_attr.send_cq, &info));
	require_eq(info.reserved, 0);
	require_ok(ibal_close(al, 5000));
}
