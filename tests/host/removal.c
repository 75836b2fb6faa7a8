/*
 * Removing a real device under traffic. Since that takes it from everyone, the test runs only if
 * IBAL_TEST_REMOVE and IBAL_TEST_RESTORE hold the shell commands for it.
 */
#include "tests/contract/cm_rig.h"
#include "tests/contract/news.h"
#include "tests/host/lost.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t start(const char *variable)
{
	char *argv[] = { "sh", "-c", getenv(variable), NULL };
	pid_t child;

	require_eq(posix_spawn(&child, "/bin/sh", NULL, NULL, argv, environ), 0);
	return child;
}

static void finish(pid_t child)
{
	int status;

	require_eq(waitpid(child, &status, 0), child);
	require_eq(status, 0);
}

static struct pair get_busy(struct rig *rig)
{
	struct pair pair;

	/* rxe and siw tell only rdma_cm ids of a removal. */
	rig->connects = true;
	pair = rig_pair(rig, NULL);
	keep_busy(pair);
	return pair;
}

/* siw breaks its connections first, and then that is the cause. */
static void require_ended_by_removal(struct end *end)
{
	if (end->watch.rig->info.transport == IBV_TRANSPORT_IWARP)
		require_ended(end);
	else
		require_ended_by_loss(end);
	require_fails(end_send(end, 8), ENODEV);
}

static void reopen(struct rig *rig)
{
	struct ibal_dev_attr attr = { .on_event = rig_on_event };

	rig->dev_watch = rig_watch(rig, sizeof(struct watch), &attr.obj);
	require_ok(ibal_dev_open(rig->al, rig_device_name(), &attr, &rig->dev));
	rig->dev_watch->obj = rig->dev.obj;
	require_ok(ibal_pd_create(rig->dev, NULL, &rig->pd));
	rig->pd_watch = rig->dev_watch;
	rig->queue = rig_cq(rig, NULL);
	rig->mem = rig_buffer(rig, RIG_MEM_SIZE);
}

static struct rig *open_removable(void)
{
	if (!getenv("IBAL_TEST_REMOVE") || !getenv("IBAL_TEST_RESTORE"))
		test_skip("IBAL_TEST_REMOVE and IBAL_TEST_RESTORE are not set");
	return rig_open(NULL);
}

TEST_WITH_TIMEOUT(a_device_that_is_removed_under_traffic_and_added_again_reconnects, 3)
{
	struct rig *rig;
	struct pair pair;
	ibal_dev_t dev;

	rig = open_removable();
	pair = get_busy(rig);
	for (int round = 0; round < 2; round++) {
		pid_t remover = start("IBAL_TEST_REMOVE");

		require_lost(rig);
		require_ended_by_removal(pair.a);
		require_ended_by_removal(pair.b);
		/* The removal finishes only when the process has let go of the device. */
		rig_destroy(rig->dev_watch);
		finish(remover);
		require_fails(ibal_dev_open(rig->al, rig_device_name(), NULL, &dev), ENODEV);

		finish(start("IBAL_TEST_RESTORE"));
		reopen(rig);
		pair = get_busy(rig);
	}
	rig_close(rig);
}

static void require_change(struct news *news, char sign)
{
	char text[IBAL_DEV_NAME_MAX + 3];

	snprintf(text, sizeof(text), "%c%s ", sign, rig_device_name());
	require_news(news, text);
}

/* news may be NULL. */
static void remove_and_restore(struct rig *rig, struct news *news)
{
	const pid_t remover = start("IBAL_TEST_REMOVE");

	if (news)
		require_change(news, '-');
	require_lost(rig);
	rig_destroy(rig->dev_watch);
	rig_settle();
	finish(remover);
	finish(start("IBAL_TEST_RESTORE"));
	if (news)
		require_change(news, '+');
	reopen(rig);
	rig_settle();
}

static void connect_once(struct rig *rig, struct host *host)
{
	const unsigned index = host->count;
	struct end *caller = dial(rig, host, NULL);
	struct end *callee = pick_up(rig, await_request(host, index), caller);

	rig_exchange(caller, callee);
	rig_destroy(&caller->watch);
	rig_destroy(&callee->watch);
}

/* With no id to hear of the removal, it also has to get librdmacm to close its context. */
TEST_WITH_TIMEOUT(a_watch_sees_an_idle_device_leave_and_return, 3)
{
	struct rig *rig = open_removable();
	struct news *news = news_open(rig);

	require_news(news, NULL);
	for (int round = 0; round < 2; round++) {
		connect_once(rig, host_open(rig, NULL));
		rig_destroy(rig->dev_watch);
		reopen(rig);
		remove_and_restore(rig, news);
	}
	connect_once(rig, host_open(rig, NULL));
	rig_close(rig);
}

/* There is no watch, so only the listener can notice the second removal. */
static void listen_through_removals(bool wildcard)
{
	struct rig *rig = open_removable();
	union address own = own_address(rig), any = address_of("0.0.0.0", 0);
	struct host *host = host_open_in(
		rig, rig->al.obj,
		&(struct ibal_listener_attr){ .address = wildcard ? &any.any : &own.any });

	set_port(&own, port_of(&host->address));
	host->address = own;
	remove_and_restore(rig, NULL);
	remove_and_restore(rig, NULL);
	connect_once(rig, host);
	rig_close(rig);
}

TEST_WITH_TIMEOUT(a_listener_on_the_instance_serves_its_address_when_the_device_is_back, 3)
{
	listen_through_removals(false);
}

TEST_WITH_TIMEOUT(a_wildcard_listener_serves_a_device_that_is_back_and_sees_it_leave_again, 3)
{
	listen_through_removals(true);
}
