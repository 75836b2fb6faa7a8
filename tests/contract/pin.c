/* ibal_pin() as users get it, with its inline part, which the unit tests' hooks turn off. */
#include "tests/unit/core_kit.h"

#define INDEX_MASK ((UINT64_C(1) << 25) - 1)

static void require_pins(ibal_obj_t obj, const void *wanted)
{
	void *context = NULL;

	require_ok(ibal_pin(obj, &context));
	require(context == wanted);
	require_ok(ibal_unpin(obj));
	require_eq(ibal_unpin(obj), -EINVAL);
}

/* Such values are what the gate of the slot that was pinned last can hold. */
static void require_near_misses_fail(ibal_obj_t obj)
{
	const ibal_obj_t misses[] = { 0, 1, ~obj, obj & INDEX_MASK, (obj & INDEX_MASK) ^ 1 };

	for (size_t i = 0; i < ARRAY_SIZE(misses); i++) {
		require_lt(ibal_pin(misses[i], NULL), 0);
		require_lt(ibal_unpin(misses[i]), 0);
	}
}

TEST(a_repeated_pin_holds_its_object_and_admits_no_other_value)
{
	for (int counted = 0; counted < 2; counted++) {
		ibal_t al = kit_open_attr(&(struct ibal_attr){ .counted_pins = counted });
		struct probe probe = { 0 };

		require_near_misses_fail(probe_create(&probe, al.obj));
		require_pins(probe.obj, &probe);
		require_pins(probe.obj, &probe);
		require_near_misses_fail(probe.obj);
		require_ok(ibal_pin(probe.obj, NULL));
		require_ok(ibal_destroy(probe.obj));
		kit_settle(al);
		require_eq(probe.closing, 0);
		require_ok(ibal_unpin(probe.obj));
		kit_await(al, &probe.destroyed, 1);
		require_eq(ibal_pin(probe.obj, NULL), -ESTALE);
		require_near_misses_fail(probe.obj);
		kit_close(al);
	}
}
