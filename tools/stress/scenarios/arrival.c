/* Watches come and go, while the workers unplug and replug a unit of the soft device. */
#include <ibal/soft.h>
#include <string.h>

#include "tools/stress/node.h"

#define UNIT 254
#define NAME "soft:unit=254"

struct watcher {
	struct node node;
	atomic_bool in_callback, sees_unit;
};

static struct kind watchers = {
	.name = "dev_watch",
	.size = sizeof(struct watcher),
	.table_size = 4,
	.limit = 16,
};

static void on_change(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
		      void *context)
{
	struct watcher *watcher = callback_enter(context, watch);

	if (atomic_exchange(&watcher->in_callback, true))
		fail("two calls of one watch's on_change overlap");
	if (!strcmp(info->name, NAME) && atomic_exchange(&watcher->sees_unit, present) == present)
		fail("a watch heard twice in a row that a device had %s",
		     present ? "come" : "gone");
	if (one_in(64))
		node_destroy(&watcher->node);
	watcher->in_callback = false;
	callback_leave(&watcher->node);
}

static void create(void)
{
	struct ibal_dev_watch_attr attr = { .on_change = on_change };
	struct node *node;

	if (!table_has_room(&watchers))
		return;
	node = node_new(&watchers, &attr.obj);
	if (!node_born(node, ibal_dev_watch(world.al, &attr, &node->handle.obj), "ibal_dev_watch"))
		return;
	table_add(node);
	node_put(node);
}

static void unplug(void)
{
	ibal_dev_t dev;
	const int err = ibal_dev_open(world.al, NAME, NULL, &dev);

	if (err == -ENODEV || !succeeded(err, "ibal_dev_open"))
		return;
	succeeded(ibal_soft_unplug(dev), "ibal_soft_unplug");
	destroy_handle(dev.obj);
}

static void replug(void)
{
	expect(ibal_soft_replug(UNIT), 0, "ibal_soft_replug");
}

static void destroy(void)
{
	table_with(&watchers, node_destroy);
}

static const struct action actions[] = {
	{ 2, create }, { 4, unplug }, { 4, replug }, { 1, destroy }, { 8, idle }, { 0, NULL },
};

SCENARIO(.name = "arrival", .summary = "watches for devices, while a soft one comes and goes",
	 .flags = UNDISTURBED, .actions = actions);
