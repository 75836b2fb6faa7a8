/* The device is on a bond, and IBAL_TEST_FAIL_OVER is a command that makes the bond change ports.
 */
#include "tests/contract/cm_rig.h"
#include "tests/contract/common.h"

TEST(a_failover_is_told_to_listeners_and_to_the_qps_that_ask_and_ends_nothing)
{
	const struct ibal_listener_attr bound = { .on_event = rig_on_event };
	const union address any = address_of("0.0.0.0", 0);
	const char *command = getenv("IBAL_TEST_FAIL_OVER");
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO });
	struct host *host, *deaf, *wildcard;
	struct end *asking, *other;

	need_that(rig, command, "a bond, and IBAL_TEST_FAIL_OVER");
	host = host_open(rig, &bound);
	deaf = host_open(rig, NULL);
	wildcard = host_open(
		rig, &(struct ibal_listener_attr){ .address = &any.any, .on_event = rig_on_event });
	asking = rig_qp(rig, &(struct ibal_qp_attr){ .addr_change_events = true });
	require_ok(ibal_qp_connect(asking->qp, &host->address.any, NULL));
	other = pick_up(rig, await_request(host, 0), asking);

	require_eq(system(command), 0); /* NOLINT(cert-env33-c): the job's own command */
	await_event(&host->watch, IBAL_EVENT_ADDR_CHANGE);
	require_eq(await_event(&asking->watch, IBAL_EVENT_ADDR_CHANGE)->event.port, 1);
	while (count_logged(rig, "has moved to another port") < 4)
		rig_step();
	rig_settle();
	require_eq(asking->watch.event_count, 2);
	require_eq(other->watch.event_count, 1);
	require_eq(wildcard->watch.event_count, 0);
	/* On RoCE the kernel replaces the bond's GIDs, which breaks the QPs that use them. */
	if (rig_is_kernel_iwarp(rig)) {
		const struct ibal_listener_attr again = { .address = &host->address.any };

		rig_exchange(asking, other);
		connect_to(rig, deaf);
		rig_destroy(&host->watch);
		connect_to(rig, host_open(rig, &again));
	}
	rig_close(rig);
}
