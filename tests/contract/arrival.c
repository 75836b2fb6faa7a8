/* Devices that come and go. tests/host/removal.c does the same to real ones. */
#include "tests/contract/cm_rig.h"
#include "tests/contract/common.h"
#include "tests/contract/news.h"

#include <poll.h>

#define UNIT 7
#define NAME "soft:unit=7"

static struct watch *open_device(struct rig *rig, const char *name)
{
	struct ibal_dev_attr attr = { .on_event = rig_on_event };
	struct watch *watch = rig_watch(rig, sizeof(*watch), &attr.obj);
	ibal_dev_t dev;

	require_ok(ibal_dev_open(rig->al, name, &attr, &dev));
	watch->obj = dev.obj;
	return watch;
}

static void unplug(const struct watch *device)
{
	require_ok(ibal_soft_unplug((ibal_dev_t){ device->obj }));
}

static struct news *quiet_news(struct rig *rig)
{
	struct news *news = news_open(rig);

	require_news(news, NULL);
	return news;
}

TEST(a_watch_first_hears_of_every_listed_device_and_then_leaves_the_instance_idle)
{
	struct rig *rig = rig_open(NULL);
	struct news *news = news_open(rig);
	struct ibal_dev_info list[32];
	const int count = ibal_dev_list(list, ARRAY_SIZE(list));
	char text[sizeof(news->text)] = "", *dump;

	require(count > 0 && count <= (int)ARRAY_SIZE(list));
	for (int i = 0; i < count; i++)
		sprintf(text + strlen(text), "+%s ", list[i].name);
	require(!news->text[0]);
	require_news(news, text);
	require_eq(poll(&(struct pollfd){ .fd = ibal_fd(rig->al), .events = POLLIN }, 1, 0), 0);
	require(!rig->dev_watch->event_count);
	dump = rig_dump(news->watch.obj, IBAL_DUMP_TEXT);
	require_contains(dump, "arrivals");
	free(dump);
	rig_close(rig);
}

TEST(each_instances_watch_hears_a_unit_come_and_go_and_come_again)
{
	struct rig *rig = rig_open(NULL), *other = rig_open(NULL);
	struct news *news = quiet_news(rig), *others = quiet_news(other);

	for (int round = 0; round < 2; round++) {
		struct watch *device;

		require_ok(ibal_soft_replug(UNIT));
		require_news(news, "+" NAME " ");
		require_news(others, "+" NAME " ");
		device = open_device(rig, NAME);
		require_ok(ibal_soft_replug(UNIT));
		require_news(news, "");
		unplug(device);
		require_news(news, "-" NAME " ");
		require_news(others, "-" NAME " ");
	}
	require(!rig->dev_watch->event_count);
	rig_close(other);
	rig_close(rig);
}

TEST(a_device_that_is_back_before_the_watch_looks_leaves_and_then_arrives)
{
	struct rig *rig = rig_open(NULL);
	struct news *news = quiet_news(rig);
	struct watch *old = open_device(rig, NAME), *fresh;

	require_news(news, "+" NAME " ");
	unplug(old);
	require_ok(ibal_soft_replug(UNIT));
	fresh = open_device(rig, NAME);
	require_news(news, "-" NAME " +" NAME " ");
	require_eq(old->counts[IBAL_EVENT_DEVICE_LOST], 1);
	require_eq(fresh->event_count, 0);
	rig_close(rig);
}

TEST(a_watch_reveals_a_removal_that_the_device_keeps_quiet_about)
{
	struct rig *rig = rig_open(NULL);
	struct watch *device = open_device(rig, NAME ",silent-unplug");
	ibal_pd_t pd;

	unplug(device);
	rig_settle();
	require_eq(device->event_count, 0);
	quiet_news(rig);
	await_event(device, IBAL_EVENT_DEVICE_LOST);
	require_fails(ibal_pd_create((ibal_dev_t){ device->obj }, NULL, &pd), ENODEV);
	rig_close(rig);
}

static void destroy_the_watch(struct news *news, const char *name, bool present)
{
	(void)name;
	(void)present;
	require_ok(ibal_destroy(news->watch.obj));
}

TEST(a_watch_that_its_callback_destroys_hears_no_more)
{
	struct rig *rig = rig_open(NULL);
	struct news *news = quiet_news(rig);

	news->on_change = destroy_the_watch;
	require_ok(ibal_soft_replug(UNIT));
	require_ok(ibal_soft_replug(UNIT + 1));
	await_destroyed(&news->watch);
	require_ok(ibal_soft_replug(UNIT + 2));
	require_news(news, "+" NAME " ");
	rig_close(rig);
}

TEST(a_watch_needs_an_instance_a_callback_and_a_place_for_its_handle)
{
	const struct ibal_dev_watch_attr attr = { .on_change = note_change };
	struct rig *rig = rig_open(NULL);
	ibal_obj_t watch;

	require_fails(ibal_dev_watch(rig->al, NULL, &watch), EINVAL);
	require_fails(ibal_dev_watch(rig->al, &(struct ibal_dev_watch_attr){ 0 }, &watch), EINVAL);
	require_fails(ibal_dev_watch(rig->al, &attr, NULL), EINVAL);
	require_fails(ibal_dev_watch((ibal_t){ rig->dev.obj }, &attr, &watch), EBADF);
	rig_close(rig);
}

static void open_what_arrives(struct news *news, const char *name, bool present)
{
	if (present)
		news->watch.user = open_device(news->watch.rig, name);
}

TEST(a_listener_serves_a_device_that_the_watch_opens_when_it_is_back)
{
	struct rig *rig = rig_open_device(NAME, NULL), *callers = rig_open_device("soft", NULL);
	const union address address = address_of("127.0.0.1", 0);
	struct host *host = host_open_in(rig, rig->al.obj,
					 &(struct ibal_listener_attr){ .address = &address.any });
	struct news *news = quiet_news(rig);

	news->on_change = open_what_arrives;
	unplug(rig->dev_watch);
	require_eq(await_end(dial(callers, host, NULL)), -ECONNREFUSED);
	require_ok(ibal_soft_replug(UNIT));
	require_news(news, "-" NAME " +" NAME " ");
	dial(callers, host, NULL);
	await_request(host, 0);
	require_eq(host->peer.dev.obj, ((struct watch *)news->watch.user)->obj);
	rig_close(rig);
	rig_close(callers);
}

TEST(a_listener_on_an_instance_serves_a_kind_of_device_that_is_opened_later)
{
	struct rig *real = rig_open(NULL), *soft;
	const union address address = own_address(real);

	need_that(real, is_roce(real), "a RoCE device beside the soft one");
	soft = rig_open_device("soft", NULL);
	for (int round = 0; round < 2; round++) {
		struct rig *rig = round ? real : soft, *callers = round ? soft : real;
		struct host *host = host_open_in(
			rig, rig->al.obj, &(struct ibal_listener_attr){ .address = &address.any });
		const struct watch *later = open_device(rig, callers->info.name);

		rig_settle();
		dial(callers, host, NULL);
		await_request(host, 0);
		require_eq(host->peer.dev.obj, later->obj);
	}
	rig_close(soft);
	rig_close(real);
}
