/*
 * Reads a device's completion channel and its async_fd.
 *
 * A native destroy blocks until every event that was read for the object has been acknowledged. So
 * the object is valid between the read and the acknowledgement, and that is when the upcall is
 * made. The acknowledgement follows at once, which keeps such a destroy from blocking for long.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "al/core/class_ext.h"
#include "al/provider/ibverbs/ibverbs.h"
#include "complib/util.h"

/* Descriptors are level-triggered, so the task runs again for the rest. */
#define EVENTS_PER_RUN 32

/*
 * If one of these is set, libibverbs frees the objects of a removed device without waiting for
 * acknowledgements, so a lock must keep destroys apart from event handling. The setting is
 * process-wide, and so is the lock.
 */
static const char *const unacked_variables[] = {
	"RDMAV_ALLOW_DISASSOC_DESTROY",
	"MLX4_DEVICE_FATAL_CLEANUP",
};
static pthread_mutex_t destroy_lock = PTHREAD_MUTEX_INITIALIZER;
static bool frees_unacked;

/*
 * The devices that read an async_fd. Two on one context would steal each other's events, and the
 * first to close would leave the other with a blocking descriptor.
 */
static pthread_mutex_t readers_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list readers = { &readers, &readers };

static pthread_once_t once = PTHREAD_ONCE_INIT;
static int atfork_error;

/* The child has none of its parent's devices or threads, but may open devices of its own. */
static void reset_in_child(void)
{
	pthread_mutex_init(&destroy_lock, NULL);
	pthread_mutex_init(&readers_lock, NULL);
	list_init(&readers);
}

static void set_up_process(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(unacked_variables); i++)
		frees_unacked = frees_unacked || getenv(unacked_variables[i]);
	atfork_error = -pthread_atfork(NULL, NULL, reset_in_child);
}

static bool become_reader(struct verbs_dev *dev, const struct ibv_context *context)
{
	bool taken = false;

	pthread_mutex_lock(&readers_lock);
	for (struct list *at = readers.next; at != &readers && !taken; at = at->next)
		taken = container_of(at, struct verbs_dev, reader)->read_context == context;
	if (!taken) {
		dev->read_context = context;
		list_append(&readers, &dev->reader);
	}
	pthread_mutex_unlock(&readers_lock);
	return !taken;
}

bool ibal__ibverbs_guard(void)
{
	if (frees_unacked)
		pthread_mutex_lock(&destroy_lock);
	return frees_unacked;
}

void ibal__ibverbs_unguard(bool guarded)
{
	if (guarded)
		pthread_mutex_unlock(&destroy_lock);
}

/*
 * Even when libibverbs hides an error, it leaves errno set. So query the device only if errno is
 * set.
 */
int ibal__ibverbs_unmask(struct ibv_context *context, int err)
{
	struct ibv_device_attr attr;

	if (err || !frees_unacked || !errno)
		return err;
	return ibv_query_device(context, &attr) == EIO ? -EIO : 0;
}

static int pass_completion_event(struct adapter *adapter)
{
	const struct verbs_dev *dev = adapter->private;
	struct ibv_cq *cq;
	void *unused;

	if (ibv_get_cq_event(dev->channel, &cq, &unused))
		return verbs_errno();
	adapter_queued_cq_event(adapter, cq);
	ibv_ack_cq_events(cq, 1);
	return 0;
}

static int pass_async_event(struct adapter *adapter)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(adapter->context, &event))
		return verbs_errno();
	/* With take_events, the application loses the events of its own objects. */
	(void)adapter_async_event(adapter, &event);
	ibv_ack_async_event(&event);
	return 0;
}

static void pass_events(struct adapter *adapter, struct ibal_task *task,
			int (*pass_one)(struct adapter *adapter))
{
	bool guarded = ibal__ibverbs_guard();
	int err = 0;

	for (int i = 0; i < EVENTS_PER_RUN && !err; i++) {
		errno = 0;
		err = pass_one(adapter);
	}
	ibal__ibverbs_unguard(guarded);
	/* A destroy discards unread events, so a readable descriptor can prove empty. */
	if (!err || err == -EAGAIN || err == -EINTR)
		return;
	/*
	 * The descriptor of a removed device stays readable, and gives EIO for ever. The kernel
	 * destroys a context's objects newest first, so by then our QPs and MRs have gone.
	 */
	ibal_task_watch(task, -1, 0);
	if (err == -EIO)
		adapter_removed(adapter);
	else
		adapter_lost(adapter);
}

static void on_completion_channel(void *arg, unsigned reasons)
{
	struct adapter *adapter = arg;
	struct verbs_dev *dev = adapter->private;

	(void)reasons;
	pass_events(adapter, &dev->completions, pass_completion_event);
}

static void on_async_fd(void *arg, unsigned reasons)
{
	struct adapter *adapter = arg;
	struct verbs_dev *dev = adapter->private;

	(void)reasons;
	pass_events(adapter, &dev->async, pass_async_event);
}

/* Returns 1 if the descriptor's mode changed, 0 if not, or -errno. */
static int set_blocking(int fd, bool blocking)
{
	int flags = fcntl(fd, F_GETFL);
	int wanted = blocking ? flags & ~O_NONBLOCK : flags | O_NONBLOCK;

	if (flags < 0 || fcntl(fd, F_SETFL, wanted))
		return -errno;
	return wanted != flags;
}

static int fail(const struct adapter *adapter, int err, const char *step)
{
	return ibal_set_error(err, "cannot %s for %s: %s", step, adapter->info.name,
			      ibal__strerror(err));
}

/*
 * The CQs of a removed device cannot be destroyed, so libibverbs never frees them or their channel.
 * In that case, at least close the channel's descriptor.
 */
void ibal__ibverbs_close_channel(struct ibv_comp_channel *channel)
{
	if (ibv_destroy_comp_channel(channel))
		close(channel->fd);
}

int ibal__ibverbs_open_channel(struct adapter *adapter, struct ibv_comp_channel **channel)
{
	struct ibv_comp_channel *made;
	int changed;

	errno = 0;
	made = ibv_create_comp_channel(adapter->context);
	if (!made)
		return verbs_errno();
	changed = set_blocking(made->fd, false);
	if (changed < 0) {
		ibal__ibverbs_close_channel(made);
		return changed;
	}
	*channel = made;
	return 0;
}

/* The channel's only CQ is pinned, so no destroy can be in progress. */
int ibal__ibverbs_read_channel(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *unused;

	errno = 0;
	if (ibv_get_cq_event(channel, &cq, &unused))
		return errno == EAGAIN || errno == EINTR ? 0 : verbs_errno();
	ibv_ack_cq_events(cq, 1);
	return 1;
}

static int start_completions(struct adapter *adapter, struct verbs_dev *dev)
{
	const int err = ibal__ibverbs_open_channel(adapter, &dev->channel);

	if (err)
		return fail(adapter, err, "create a completion channel");
	ibal_task_init(&dev->completions, adapter->object, IBAL_TASK_WHILE_CLOSING,
		       on_completion_channel, adapter);
	return ibal_task_watch(&dev->completions, dev->channel->fd, IBAL_TASK_READABLE);
}

static int start_async(struct adapter *adapter, struct verbs_dev *dev)
{
	int changed;

	if (!become_reader(dev, adapter->context))
		return ibal_set_error(
			-EBUSY,
			"cannot take the events of %s: another device takes this context's; read them yourself, and feed each device",
			adapter->info.name);
	changed = set_blocking(adapter->context->async_fd, false);
	if (changed < 0)
		return fail(adapter, changed, "set up the event descriptor");
	dev->async_was_blocking = changed && dev->adopted;
	/*
	 * Keep running while the device closes, because a closing QP on an SRQ waits for its
	 * last-WQE event.
	 */
	ibal_task_init(&dev->async, adapter->object, IBAL_TASK_WHILE_CLOSING, on_async_fd, adapter);
	return ibal_task_watch(&dev->async, adapter->context->async_fd, IBAL_TASK_READABLE);
}

int ibal__ibverbs_events_start(struct adapter *adapter, bool take_async)
{
	int err;

	pthread_once(&once, set_up_process);
	if (atfork_error)
		return fail(adapter, atfork_error, "register a fork handler");
	err = start_completions(adapter, adapter->private);
	if (err || !take_async)
		return err;
	return start_async(adapter, adapter->private);
}

void ibal__ibverbs_events_stop(struct adapter *adapter)
{
	struct verbs_dev *dev = adapter->private;

	if (dev->async_was_blocking)
		set_blocking(adapter->context->async_fd, true);
	if (dev->read_context) {
		pthread_mutex_lock(&readers_lock);
		list_remove(&dev->reader);
		pthread_mutex_unlock(&readers_lock);
	}
	if (dev->channel)
		ibal__ibverbs_close_channel(dev->channel);
}
