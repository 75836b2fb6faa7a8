/* The word "slow", and what a dispatcher does between native calls that take time. */
#include <time.h>

#include "tests/support/rig.h"

#include <ibal/class.h>

#define SLOW_US 1000
#define SLOW_DEVICE "soft:slow=1000"

static atomic_uint slow_calls;

/* The linker sends the library's calls here: see local.mk. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __real_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left);
int __wrap_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left);

int __wrap_clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
			   struct timespec *left)
{
	slow_calls++;
	return __real_clock_nanosleep(clock, flags, time, left);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void require_one_slow_destroy(struct watch *watch)
{
	const unsigned before = slow_calls;
	const uint64_t start = ibal_now();

	rig_destroy(watch);
	require_eq(slow_calls, before + 1);
	require_ge(ibal_now() - start, SLOW_US * 1000);
}

TEST(slow_makes_each_destroy_and_modify_take_its_time_and_no_other_call)
{
	struct rig *rig = rig_open_device(SLOW_DEVICE, NULL);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *a, *b;
	unsigned before;

	require_eq(slow_calls, 0);
	a = rig_qp(rig, NULL);
	require_eq(slow_calls, 1);
	b = rig_qp(rig, NULL);
	rig->connects = false;
	rig_join(a, b);
	rig_exchange(a, b);
	require_eq(slow_calls, 2 * 3);
	before = slow_calls;
	rig_destroy(&a->watch);
	require_gt(slow_calls, before);
	rig_destroy(&b->watch);
	require_one_slow_destroy(&shared->watch);
	require_one_slow_destroy(&rig->mem->watch);
	require_one_slow_destroy(&rig->queue->watch);
	require_one_slow_destroy(rig->pd_watch);
	rig_close(rig);
}

TEST(no_call_is_slow_unasked)
{
	struct rig *rig = rig_open_device("soft", NULL);

	rig_pair(rig, NULL);
	rig_close(rig);
	require_eq(slow_calls, 0);
}
