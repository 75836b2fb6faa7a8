#include "al/verbs/dev.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "al/verbs/keys.h"

#define MAX_MESSAGE (UINT32_C(1) << 31)
#define REMOVAL_POLL_MS 50

int ibal__dev_check(const struct dev *dev)
{
	if (!load_relaxed(&dev->lost))
		return 0;
	return ibal_set_error(
		-ENODEV, "the device %s has gone: destroy it, and open it again when it returns",
		dev_name(dev));
}

int ibal__target_add(struct dev *dev, struct target *target, void *state,
		     void (*raise)(void *state, enum ibv_event_type type))
{
	int err;

	pthread_mutex_lock(&dev->lock);
	err = ibal__dev_check(dev);
	if (!err) {
		target->state = state;
		target->raise = raise;
		ibal__hash_add(&dev->by_state, &target->node, (uintptr_t)state);
		list_append(&dev->targets, &target->link);
	}
	pthread_mutex_unlock(&dev->lock);
	return err;
}

void ibal__target_remove(struct dev *dev, struct target *target)
{
	if (!target->state)
		return;
	pthread_mutex_lock(&dev->lock);
	ibal__hash_remove(&dev->by_state, &target->node);
	list_remove(&target->link);
	target->state = NULL;
	pthread_mutex_unlock(&dev->lock);
}

bool ibal__target_exists(struct dev *dev, const void *state)
{
	bool exists;

	pthread_mutex_lock(&dev->lock);
	exists = hash_find(&dev->by_state, (uintptr_t)state) != NULL;
	pthread_mutex_unlock(&dev->lock);
	return exists;
}

static void lose_device(struct adapter *adapter)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);

	pthread_mutex_lock(&dev->lock);
	if (!atomic_exchange(&dev->lost, true)) {
		ibal_task_defer(&dev->task);
		for (const struct list *at = dev->targets.next; at != &dev->targets;
		     at = at->next) {
			const struct target *target = container_of(at, struct target, link);

			target->raise(target->state, IBV_EVENT_DEVICE_FATAL);
		}
	}
	pthread_mutex_unlock(&dev->lock);
}

static void on_cq_event(struct ibv_cq *cq)
{
	const struct target *target = cq->cq_context;

	target->notify(target->state);
}

static void on_queued_cq_event(struct adapter *adapter, struct ibv_cq *cq)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);

	/*
	 * A lost device gets no new targets, so no other object can have reused the state's
	 * address.
	 */
	pthread_mutex_lock(&dev->lock);
	if (!dev->lost || hash_find(&dev->by_state, (uintptr_t)cq->cq_context))
		on_cq_event(cq);
	pthread_mutex_unlock(&dev->lock);
}

/* The application's own objects can have any context value, so look it up before trusting it. */
static int raise_on(struct dev *dev, const void *context, enum ibv_event_type type)
{
	const struct hash_node *node;

	pthread_mutex_lock(&dev->lock);
	node = hash_find(&dev->by_state, (uintptr_t)context);
	if (node) {
		const struct target *target = container_of(node, struct target, node);

		target->raise(target->state, type);
	}
	pthread_mutex_unlock(&dev->lock);
	return node ? 0 : -ENOENT;
}

static int on_async_event(struct adapter *adapter, const struct ibv_async_event *event)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);
	enum ibv_event_type type = event->event_type;

	switch (type) {
	case IBV_EVENT_CQ_ERR:
		return raise_on(dev, event->element.cq ? event->element.cq->cq_context : NULL,
				type);
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_PATH_MIG:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return raise_on(dev, event->element.qp ? event->element.qp->qp_context : NULL,
				type);
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return raise_on(dev, event->element.srq ? event->element.srq->srq_context : NULL,
				type);
	case IBV_EVENT_WQ_FATAL:
		return -ENOENT;
	case IBV_EVENT_DEVICE_FATAL:
		dev->removed = true;
		lose_device(adapter);
		return 0;
	default:
		ibal__inbox_add(&dev->inbox, type, (uint8_t)event->element.port_num);
		ibal_task_defer(&dev->task);
		return 0;
	}
}

static bool may_mean_gone(int err)
{
	return err == -EIO || err == -ENODEV || err == -ENXIO;
}

bool ibal__dev_has_gone(struct dev *dev, int err)
{
	struct ibv_device_attr attr;

	if (!may_mean_gone(err))
		return false;
	/* Ask the device: its fatal event may still be unread, or be the application's to read. */
	if (!dev->lost && may_mean_gone(dev_provider(dev)->query_device(&dev->adapter, &attr)))
		lose_device(&dev->adapter);
	return dev->lost;
}

int ibal__dev_check_unreliable(const struct dev *dev, const char *what)
{
	if (dev->adapter.info.transport == IBV_TRANSPORT_IWARP)
		return ibal_set_error(-EOPNOTSUPP, "%s is an iWARP device, and has no %s",
				      dev_name(dev), what);
	return ibal__dev_check(dev);
}

int ibal__dev_result(struct dev *dev, int err, const char *action)
{
	if (!err)
		return 0;
	if (ibal__dev_has_gone(dev, err))
		return ibal__dev_check(dev);
	return ibal_set_error(err, "cannot %s on %s: %s", action, dev_name(dev),
			      ibal__strerror(err));
}

struct size_text ibal__size_text(uint64_t size)
{
	static const char *const units[] = { "bytes", "KiB", "MiB", "GiB" };
	struct size_text out;
	size_t unit = 0;

	for (; size && size % 1024 == 0 && unit + 1 < ARRAY_SIZE(units); size /= 1024)
		unit++;
	snprintf(out.text, sizeof(out.text), "%ju %s", (uintmax_t)size, units[unit]);
	return out;
}

int ibal__dev_pinned(struct dev *dev, int err, const char *action)
{
	struct rlimit limit;

	if ((err != -ENOMEM && err != -EPERM) || (dev->adapter.info.features & IBAL_DEV_UNPINNED) ||
	    getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur == RLIM_INFINITY)
		return ibal__dev_result(dev, err, action);
	return ibal_set_error(
		err, "cannot %s on %s: the locked-memory limit is %s (raise it with ulimit -l)",
		action, dev_name(dev), ibal__size_text(limit.rlim_cur).text);
}

int ibal__dev_destroyed(struct dev *dev, int err, const char *action)
{
	/* The parents of a leaked native object stay busy until the device is closed. */
	if (err == -EBUSY && dev->leaked)
		return 0;
	if (!ibal__dev_has_gone(dev, err))
		return ibal__dev_result(dev, err, action);
	dev->leaked = true;
	return 0;
}

int ibal__dev_await_removal(const struct dev *dev, void *state)
{
	if (dev->removed)
		return 0;
	return ibal_obj_wait(state, REMOVAL_POLL_MS, DEV_REMOVAL_WAIT);
}

int ibal__dev_fit(const struct dev *dev, uint32_t *size, uint32_t fallback, int limit,
		  const char *what)
{
	uint32_t most = limit > 0 ? (uint32_t)limit : 0;

	if (!*size)
		*size = min_u32(fallback, most);
	if (*size <= most)
		return 0;
	return ibal_set_error(-EINVAL, "%s is %u, and the limit on %s is %u: ask for less", what,
			      *size, dev_name(dev), most);
}

static void run(void *arg, unsigned reasons)
{
	static const struct ibal_event loss = { .type = IBAL_EVENT_DEVICE_LOST,
						.status = -ENODEV,
						.verbs = IBV_EVENT_DEVICE_FATAL };
	struct dev *dev = arg;
	struct ibal_task *unfinished ON_EXIT(defer_on_exit) = &dev->task;

	(void)reasons;
	ibal__inbox_deliver(&dev->inbox, INBOX_SIZE, dev, dev->on_event);
	unfinished = NULL;
	if (!dev->lost || dev->loss_told)
		return;
	dev->loss_told = true;
	/*
	 * Wait for the thread that found the loss to finish ending the QPs: posts must fail from
	 * here on.
	 */
	pthread_mutex_lock(&dev->lock);
	pthread_mutex_unlock(&dev->lock);
	ibal_log(dev, IBAL_LOG_ERROR, "the device %s has gone", dev_name(dev));
	ibal__event_deliver(dev, dev->on_event, &loss);
}

static int teardown(void *state)
{
	struct dev *dev = state;
	int err = dev_provider(dev)->close(&dev->adapter);

	if (!err || dev->lost)
		return 0;
	return ibal_set_error(err, "cannot close %s: %s", dev_name(dev), ibal__strerror(err));
}

static void release(void *state)
{
	struct dev *dev = state;

	ibal__index_remove(&dev->index_entry);
	pthread_mutex_destroy(&dev->lock);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct dev *dev = state;

	ibal_dump_string(dumper, "device", dev_name(dev));
	ibal_dump_number(dumper, "lost", dev->lost);
}

const struct ibal_class ibal__dev_class = {
	.name = "dev",
	.size = sizeof(struct dev),
	.teardown = teardown,
	.release = release,
	.dump = dump,
};

static const struct adapter_upcalls upcalls = {
	.cq_event = on_cq_event,
	.queued_cq_event = on_queued_cq_event,
	.async_event = on_async_event,
	.lost = lose_device,
};

static int dev_new(ibal_t al, const struct provider *provider, const struct ibal_dev_attr *attr,
		   struct dev **made)
{
	void *state, *root;
	struct dev *dev;
	int err = ibal__keys_start();

	if (err) {
		ibal_set_error(err, "cannot register a fork handler: %s", ibal__strerror(err));
		return err;
	}
	err = ibal__child_new(&ibal__dev_class, al.obj, &ibal__instance_class,
			      attr ? &attr->obj : NULL, &state, &root);
	if (err)
		return err;
	dev = state;
	dev->adapter.provider = provider;
	dev->adapter.upcalls = &upcalls;
	dev->adapter.object = dev;
	dev->on_event = attr ? attr->on_event : NULL;
	pthread_mutex_init(&dev->lock, NULL);
	list_init(&dev->targets);
	ibal_task_init(&dev->task, dev, 0, run, dev);
	ibal__index_add(&dev->index_entry, dev);
	*made = dev;
	return 0;
}

static int learn_limits(struct dev *dev)
{
	int err = dev_provider(dev)->query_device(&dev->adapter, &dev->limits);

	dev->adapter.info.comp_vectors = dev->adapter.context->num_comp_vectors;
	dev->max_message = MAX_MESSAGE;
	for (unsigned port = 1; !err && port <= dev->limits.phys_port_cnt; port++) {
		struct ibv_port_attr attr;

		err = dev_provider(dev)->query_port(&dev->adapter, (uint8_t)port, &attr);
		if (!err && attr.max_msg_sz)
			dev->max_message = min_u32(dev->max_message, attr.max_msg_sz);
	}
	return ibal__dev_result(dev, err, "read the limits");
}

/* err is the result of the provider's open or adopt. */
static int finish(ibal_t al, struct dev *dev, int err, ibal_dev_t *handle)
{
	err = ibal__child_finish(dev, err ? err : learn_limits(dev), &handle->obj);
	if (!err)
		ibal__index_announce(al);
	return err;
}

int ibal_dev_open(ibal_t al, const char *name, const struct ibal_dev_attr *attr, ibal_dev_t *dev)
{
	struct dev *state;
	int err;

	if (!dev)
		return ibal__fail_null("ibal_dev_open", "dev");
	if (!name) {
		name = secure_getenv("IBAL_DEVICE");
		name = name && *name ? name : NULL;
	}
	err = dev_new(al, ibal__provider_for(name), attr, &state);
	if (err)
		return err;
	err = dev_provider(state)->open(&state->adapter, name);
	return finish(al, state, err, dev);
}

int ibal_dev_adopt(ibal_t al, struct ibv_context *native, const struct ibal_dev_attr *attr,
		   ibal_dev_t *dev)
{
	struct dev *state;
	int err;

	if (!native || !dev)
		return ibal__fail_null("ibal_dev_adopt", native ? "dev" : "native");
	err = dev_new(al, ibal__provider_of(native), attr, &state);
	if (err)
		return err;
	err = dev_provider(state)->adopt(&state->adapter, native, attr && attr->take_events);
	return finish(al, state, err, dev);
}

int ibal_dev_feed_event(ibal_dev_t dev, const struct ibv_async_event *event)
{
	int err;
	struct dev *state = gate_enter(dev.obj, &ibal__dev_class, &err);

	if (!state)
		return err;
	if (!event)
		err = ibal__fail_null("ibal_dev_feed_event", "event");
	else if (on_async_event(&state->adapter, event))
		err = ibal_set_error(-ENOENT, "the event (%s) is not about an object of %s",
				     ibv_event_type_str(event->event_type), ibal_obj_name(state));
	gate_unpin(dev.obj);
	return err;
}

int ibal_dev_list(struct ibal_dev_info *list, int room)
{
	if (room < 0)
		return ibal_set_error(-EINVAL, "cannot list devices: room is %d, which is negative",
				      room);
	if (room && !list)
		return ibal__fail_null("ibal_dev_list", "list");
	return ibal__providers_list(list, room);
}

static int fill_info(void *state, void *to)
{
	*(struct ibal_dev_info *)to = ((const struct dev *)state)->adapter.info;
	return 0;
}

int ibal_dev_get_info(ibal_dev_t dev, struct ibal_dev_info *info)
{
	return ibal__get(dev.obj, &ibal__dev_class, fill_info, info, "ibal_dev_get_info", "info");
}

static int query(void *state, void *to)
{
	struct dev *dev = state;

	return ibal__dev_result(dev, dev_provider(dev)->query_device(&dev->adapter, to),
				"read the limits");
}

int ibal_dev_query(ibal_dev_t dev, struct ibv_device_attr *attr)
{
	return ibal__get(dev.obj, &ibal__dev_class, query, attr, "ibal_dev_query", "attr");
}

int ibal__dev_check_port(const struct dev *dev, uint8_t port)
{
	if (port >= 1 && port <= dev->limits.phys_port_cnt)
		return 0;
	return ibal_set_error(-EINVAL, "%s has no port %u: choose one from 1 to %u", dev_name(dev),
			      port, dev->limits.phys_port_cnt);
}

int ibal__dev_query_port(struct dev *dev, uint8_t port, struct ibv_port_attr *attr)
{
	int err = ibal__dev_check_port(dev, port);

	if (err)
		return err;
	err = dev_provider(dev)->query_port(&dev->adapter, port, attr);
	return ibal__dev_result(dev, err, "query the port");
}

int ibal_dev_query_port(ibal_dev_t dev, uint8_t port, struct ibv_port_attr *attr)
{
	void *state;
	int err = ibal_pin_as(dev.obj, &ibal__dev_class, &state);

	if (err)
		return err;
	err = attr ? ibal__dev_query_port(state, port, attr)
		   : ibal__fail_null("ibal_dev_query_port", "attr");
	ibal_unpin(dev.obj);
	return err;
}

struct ibv_context *ibal_dev_native(ibal_dev_t dev)
{
	return ibal__native(dev.obj, &ibal__dev_class, offsetof(struct dev, adapter.context));
}
