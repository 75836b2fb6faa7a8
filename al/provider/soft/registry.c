/* The soft devices of the process: finding a QP's peer by GID, and unplugging. */
#include <errno.h>
#include <string.h>

#include "al/provider/soft/parts.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list devices = { &devices, &devices };
static bool unplugged[IBAL_SOFT_MAX_UNIT + 1];
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int atfork_error;

/* The parent's devices are dead in the child, and so is whichever thread held the lock. */
static void start_afresh(void)
{
	pthread_mutex_init(&lock, NULL);
	list_init(&devices);
	memset(unplugged, 0, sizeof(unplugged));
}

static void watch_forks(void)
{
	atfork_error = pthread_atfork(NULL, NULL, start_afresh);
}

int ibal__soft_register(struct soft_dev *dev)
{
	int err;

	pthread_once(&once, watch_forks);
	if (atfork_error)
		return -atfork_error;
	pthread_mutex_lock(&lock);
	err = unplugged[dev->config.unit] ? -ENODEV : 0;
	if (!err)
		list_append(&devices, &dev->registered);
	pthread_mutex_unlock(&lock);
	return err;
}

void ibal__soft_unregister(struct soft_dev *dev)
{
	pthread_mutex_lock(&lock);
	list_remove(&dev->registered);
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
	for (struct list *node = devices.next; node != &devices; node = node->next) {
		struct soft_dev *dev = container_of(node, struct soft_dev, registered);

		if (!memcmp(dev->gid.raw, gid->raw, sizeof(gid->raw)))
			return dev;
	}
	return NULL;
}

void ibal__soft_dev_die(struct soft_dev *dev)
{
	/* The layer hears first, so that it knows why its calls and requests then fail. */
	adapter_lost(dev->adapter);
	pthread_mutex_lock(&dev->lock);
	dev->gone = true;
	dev->troubled = true;
	for (struct list *node = dev->qps.next; node != &dev->qps; node = node->next) {
		struct soft_qp *qp = container_of(node, struct soft_qp, on_dev);

		soft_qp_lock(qp);
		ibal__soft_qp_fail(qp);
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
}

static bool has_connection(struct soft_dev *dev)
{
	bool found = false;

	pthread_mutex_lock(&dev->lock);
	for (struct list *node = dev->qps.next; node != &dev->qps && !found; node = node->next) {
		struct soft_qp *qp = container_of(node, struct soft_qp, on_dev);

		soft_qp_lock(qp);
		found = qp->transport != &ibal__soft_link_transport;
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
	return found;
}

void ibal__soft_unplug(struct soft_dev *dev)
{
	uint64_t unit = dev->config.unit;

	pthread_mutex_lock(&lock);
	unplugged[unit] = unit != 0;
	for (struct list *node = devices.next; node != &devices; node = node->next) {
		struct soft_dev *other = container_of(node, struct soft_dev, registered);

		if (unit ? other->config.unit != unit : other != dev)
			continue;
		if (!soft_has(other, IBAL_SOFT_SILENT_UNPLUG) || has_connection(other))
			ibal__soft_dev_die(other);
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
	unplugged[unit] = false;
	pthread_mutex_unlock(&lock);
	return 0;
}
