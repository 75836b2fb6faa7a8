/*
 * Hearing of devices that come and go. A provider says only that something may have changed. The
 * watch then lists the devices, and reports how the list differs from what its user has been told.
 */
#include <stdlib.h>

#include "al/verbs/dev.h"

/* After a listing has failed for want of memory or descriptors. */
#define RETRY_MS 100

struct device {
	struct list link;
	struct present_device present_device;
	bool present; /* in the last listing */
	bool told;    /* its arrival has been reported */
};

struct source {
	const struct provider *provider; /* NULL unless it is being watched */
	struct provider_watch watch;
	struct list devices;
};

struct dev_watch {
	struct source sources[PROVIDER_COUNT];
	struct ibal_task task;
	void (*on_change)(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
			  void *context);
	bool failing;
	_Atomic uint64_t arrivals, departures;
};

static struct device *device_at(struct list *link)
{
	return container_of(link, struct device, link);
}

static struct device *find(const struct source *source, uint64_t id)
{
	for (struct list *at = source->devices.next; at != &source->devices; at = at->next)
		if (device_at(at)->present_device.id == id)
			return device_at(at);
	return NULL;
}

static int see(void *arg, const struct present_device *present_device)
{
	struct source *source = arg;
	struct device *device = find(source, present_device->id);

	if (!device) {
		device = calloc(1, sizeof(*device));
		if (!device)
			return -ENOMEM;
		device->present_device = *present_device;
		list_append(&source->devices, &device->link);
	}
	device->present = true;
	return 0;
}

/* rxe and siw send a context no event when they are removed, but wait until it is closed. */
static void lose_if_absent(const struct source *source, ibal_obj_t handle)
{
	const struct device *device;
	struct dev *dev;

	if (ibal_pin_as(handle, &ibal__dev_class, (void **)&dev))
		return;
	if (dev_provider(dev) == source->provider) {
		device = find(source, source->provider->identify(&dev->adapter));
		if (!device || !device->present)
			adapter_lost(&dev->adapter);
	}
	ibal_unpin(handle);
}

/*
 * List the open devices before the scan, so that one which the scan lacks has gone, and is not just
 * new.
 */
static int survey(const struct dev_watch *watch, struct source *source)
{
	ibal_obj_t open[MAX_LISTED_DEVICES];
	const int count = ibal__index_list(watch, &ibal__dev_class, open, MAX_LISTED_DEVICES);
	int err;

	for (struct list *at = source->devices.next; at != &source->devices; at = at->next)
		device_at(at)->present = false;
	err = source->provider->scan(see, source);
	for (int i = 0; i < count && !err; i++)
		lose_if_absent(source, open[i]);
	return err;
}

/* If the user throws, the next run reports the rest. */
static void tell(struct dev_watch *watch, const struct ibal_dev_info *info, bool present)
{
	const ibal_obj_t handle = ibal_obj_handle(watch);

	ibal_task_defer(&watch->task);
	++*(present ? &watch->arrivals : &watch->departures);
	if (gate_admit(handle)) {
		const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = handle;

		watch->on_change(pinned, info, present, ibal_obj_context(watch));
	}
}

/* The list is in the order of arrival, so a device leaves before another takes its name. */
static void report(struct dev_watch *watch, struct source *source)
{
	for (struct list *at = source->devices.next; at != &source->devices;) {
		struct device *device = device_at(at);
		const struct device was = *device;

		at = at->next;
		device->told = was.present;
		if (!was.present) {
			list_remove(&device->link);
			free(device);
		}
		if (was.told != was.present)
			tell(watch, &was.present_device.info, was.present);
	}
}

static void run(void *arg, unsigned reasons)
{
	struct dev_watch *watch = arg;
	const bool was_failing = watch->failing;
	int failure = 0;

	(void)reasons;
	for (size_t i = 0; i < PROVIDER_COUNT; i++) {
		const int err = survey(watch, &watch->sources[i]);

		if (err)
			failure = err;
		else
			report(watch, &watch->sources[i]);
	}
	watch->failing = failure;
	ibal_task_set_timer(&watch->task, failure ? RETRY_MS : -1);
	if (failure && !was_failing)
		ibal_log(watch, IBAL_LOG_ERROR, "cannot list the devices, and will keep trying: %s",
			 ibal__strerror(failure));
}

static void closing(void *state)
{
	struct dev_watch *watch = state;

	for (size_t i = 0; i < PROVIDER_COUNT && watch->sources[i].provider; i++) {
		struct source *source = &watch->sources[i];

		source->provider->unwatch(&source->watch);
		for (struct list *link; (link = list_pop(&source->devices));)
			free(device_at(link));
	}
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct dev_watch *watch = state;

	ibal_dump_number(dumper, "arrivals", watch->arrivals);
	ibal_dump_number(dumper, "departures", watch->departures);
}

static const struct ibal_class watch_class = {
	.name = "dev_watch",
	.size = sizeof(struct dev_watch),
	.closing = closing,
	.dump = dump,
};

static int start(struct dev_watch *watch)
{
	ibal_task_init(&watch->task, watch, TASK_SLOW, run, watch);
	ibal_task_defer(&watch->task);
	for (size_t i = 0; i < PROVIDER_COUNT; i++) {
		struct source *source = &watch->sources[i];
		int err;

		list_init(&source->devices);
		source->watch.object = watch;
		source->watch.changed = &watch->task;
		err = ibal__providers[i]->watch(&source->watch);
		if (err)
			return err;
		source->provider = ibal__providers[i];
	}
	return 0;
}

int ibal_dev_watch(ibal_t al, const struct ibal_dev_watch_attr *attr, ibal_obj_t *watch)
{
	void *state, *root;
	int err;

	if (!attr || !attr->on_change)
		return ibal__fail_null("ibal_dev_watch", attr ? "attr->on_change" : "attr");
	if (!watch)
		return ibal__fail_null("ibal_dev_watch", "watch");
	err = ibal__child_new(&watch_class, al.obj, &ibal__instance_class, &attr->obj, &state,
			      &root);
	if (err)
		return err;
	((struct dev_watch *)state)->on_change = attr->on_change;
	return ibal__child_finish(state, start(state), watch);
}
