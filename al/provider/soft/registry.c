/*
 * The soft devices of the process: finding a QP's peer by GID, plugging and unplugging. Their GIDs
 * share the first half, so a GID shows whether its device is, or was, in this process.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "al/provider/soft/parts.h"

#define UNIQUE_LOCAL_PREFIX 0xfd
#define NO_UNIT_ID 1
#define GID_SUFFIX_AT (sizeof(union ibv_gid) - sizeof(uint32_t))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct soft_table devices; /* by gid_suffix */
static __be64 local_prefix;	  /* from the first device's random GID */
static struct unit {
	struct list devices; /* all zeros until the first is opened */
	uint64_t id; /* 0 until it is first opened or replugged, and while it is unplugged */
	bool unplugged;
} units[IBAL_SOFT_MAX_UNIT + 1];
static uint64_t last_id = NO_UNIT_ID;
static struct list watches = { .next = &watches, .prev = &watches };
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int atfork_error;

/* The parent's devices are dead in the child, and so is whichever thread held the lock. */
static void reset_in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	free(atomic_exchange(&devices.slots, NULL));
	devices.count = 0;
	local_prefix = 0;
	memset(units, 0, sizeof(units));
	list_init(&watches);
}

static void watch_forks(void)
{
	atfork_error = pthread_atfork(NULL, NULL, reset_in_child);
}

static void set_plugged(struct unit *unit, bool plugged)
{
	unit->unplugged = !plugged;
	if (plugged == (unit->id != 0))
		return;
	unit->id = plugged ? ++last_id : 0;
	for (struct list *node = watches.next; node != &watches; node = node->next)
		ibal_task_defer(container_of(node, struct provider_watch, link)->changed);
}

static int add(struct soft_dev *dev)
{
	struct unit *unit = &units[dev->config.unit];
	struct soft_slots *outgrown;

	if (unit->unplugged)
		return -ENODEV;
	if (ibal__soft_table_reserve(&devices, &outgrown))
		return -ENOMEM;
	free(outgrown);
	dev->gid.raw[0] = UNIQUE_LOCAL_PREFIX;
	if (!local_prefix)
		local_prefix = dev->gid.global.subnet_prefix;
	dev->gid.global.subnet_prefix = dev->local_prefix = local_prefix;
	while (!soft_table_insert(&devices, &dev->gid_suffix))
		dev->gid_suffix++;
	memcpy(dev->gid.raw + GID_SUFFIX_AT, &dev->gid_suffix, sizeof(dev->gid_suffix));
	if (!unit->devices.next)
		list_init(&unit->devices);
	list_append(&unit->devices, &dev->on_unit);
	if (dev->config.unit)
		set_plugged(unit, true);
	dev->id = dev->config.unit ? unit->id : NO_UNIT_ID;
	return 0;
}

static uint32_t suffix_of(const union ibv_gid *gid)
{
	uint32_t suffix;

	memcpy(&suffix, gid->raw + GID_SUFFIX_AT, sizeof(suffix));
	return suffix;
}

int ibal__soft_register(struct soft_dev *dev)
{
	int err;

	pthread_once(&once, watch_forks);
	if (atfork_error)
		return -atfork_error;
	dev->gid_suffix = suffix_of(&dev->gid);
	pthread_mutex_lock(&lock);
	err = add(dev);
	pthread_mutex_unlock(&lock);
	return err;
}

void ibal__soft_unregister(struct soft_dev *dev)
{
	pthread_mutex_lock(&lock);
	if (soft_table_find(&devices, dev->gid_suffix) == &dev->gid_suffix)
		soft_table_remove(&devices, &dev->gid_suffix);
	list_remove(&dev->on_unit);
	if (!devices.count)
		free(atomic_exchange(&devices.slots, NULL));
	pthread_mutex_unlock(&lock);
}

void ibal__soft_registry_lock(void)
{
	pthread_mutex_lock(&lock);
}

void ibal__soft_registry_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

struct soft_dev *ibal__soft_registry_find(const union ibv_gid *gid)
{
	const uint32_t *found = soft_table_find(&devices, suffix_of(gid));
	struct soft_dev *dev = found ? container_of(found, struct soft_dev, gid_suffix) : NULL;

	return dev && !memcmp(dev->gid.raw, gid->raw, sizeof(gid->raw)) ? dev : NULL;
}

bool ibal__soft_is_remote(const struct soft_dev *dev, const union ibv_gid *gid)
{
	return gid->raw[0] == UNIQUE_LOCAL_PREFIX && gid->global.subnet_prefix != dev->local_prefix;
}

void ibal__soft_dev_lose(struct soft_dev *dev)
{
	/* Tell al/verbs first, so that it knows why its calls and requests then fail. */
	adapter_removed(dev->adapter);
	pthread_mutex_lock(&dev->lock);
	dev->gone = true;
	dev->injecting = true;
	for (struct list *node = dev->qps.next; node != &dev->qps; node = node->next) {
		struct soft_qp *qp = container_of(node, struct soft_qp, on_dev);

		soft_qp_lock(qp);
		ibal__soft_qp_fail(qp);
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
}

static void unplug_one(struct soft_dev *dev)
{
	if (!soft_has(dev, IBAL_SOFT_SILENT_UNPLUG) || dev->connections)
		ibal__soft_dev_lose(dev);
}

void ibal__soft_unplug(struct soft_dev *dev)
{
	struct unit *unit = &units[dev->config.unit];

	pthread_mutex_lock(&lock);
	if (dev->config.unit) {
		set_plugged(unit, false);
		for (struct list *node = unit->devices.next; node != &unit->devices;
		     node = node->next)
			unplug_one(container_of(node, struct soft_dev, on_unit));
	} else {
		unplug_one(dev);
	}
	pthread_mutex_unlock(&lock);
}

int ibal_soft_replug(unsigned unit)
{
	if (!unit || unit > IBAL_SOFT_MAX_UNIT)
		return ibal_set_error(-EINVAL, "cannot replug unit %u: soft units run from 1 to %d",
				      unit, IBAL_SOFT_MAX_UNIT);
	pthread_once(&once, watch_forks);
	pthread_mutex_lock(&lock);
	set_plugged(&units[unit], true);
	pthread_mutex_unlock(&lock);
	return 0;
}

void ibal__soft_list_units(uint64_t ids[IBAL_SOFT_MAX_UNIT + 1])
{
	ids[0] = NO_UNIT_ID;
	pthread_mutex_lock(&lock);
	for (size_t i = 1; i < ARRAY_SIZE(units); i++)
		ids[i] = units[i].id;
	pthread_mutex_unlock(&lock);
}

int ibal__soft_watch(struct provider_watch *watch)
{
	pthread_once(&once, watch_forks);
	if (atfork_error)
		return ibal_set_error(-atfork_error, "cannot register a fork handler: %s",
				      strerror(atfork_error));
	pthread_mutex_lock(&lock);
	list_append(&watches, &watch->link);
	pthread_mutex_unlock(&lock);
	return 0;
}

void ibal__soft_unwatch(struct provider_watch *watch)
{
	pthread_mutex_lock(&lock);
	list_remove(&watch->link);
	pthread_mutex_unlock(&lock);
}
