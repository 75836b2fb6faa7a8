/*
 * Learning that the verbs devices have changed, from the kernel's uevents. The kernel announces a
 * removal before it waits for contexts to close, and an arrival once the device can be opened. A
 * message only prompts a new listing, so nothing that it says has to be trusted.
 */
#include <linux/netlink.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "al/core/class_ext.h"
#include "al/provider/ibverbs/ibverbs.h"

#define KERNEL_GROUP 1
#define MESSAGE_SIZE 4096
#define MESSAGES_PER_TURN 64
/* It is also the start of "infiniband_verbs". */
#define SUBSYSTEM "SUBSYSTEM=infiniband"
#define REMOVAL "remove@"

void (*_Atomic ibal__after_removal)(void);

static void read_uevents(void *arg, unsigned reasons)
{
	void (*const after_removal)(void) = ibal__after_removal;
	const struct provider_watch *watch = arg;
	bool changed = false, removed = false;
	char message[MESSAGE_SIZE];

	(void)reasons;
	for (int i = 0; i < MESSAGES_PER_TURN; i++) {
		const ssize_t size = recv(watch->fd, message, sizeof(message), 0);

		if (size < 0 && errno != ENOBUFS)
			break;
		/* After an overflow, anything may have happened. */
		if (size < 0 || memmem(message, (size_t)size, SUBSYSTEM, strlen(SUBSYSTEM))) {
			changed = true;
			removed |= size < 0 || !memcmp(message, REMOVAL, strlen(REMOVAL));
		}
	}
	if (removed && after_removal)
		after_removal();
	if (changed)
		ibal_task_defer(watch->changed);
}

int ibal__ibverbs_watch(struct provider_watch *watch)
{
	static const struct sockaddr_nl kernel = { .nl_family = AF_NETLINK,
						   .nl_groups = KERNEL_GROUP };
	int err;

	ibal_task_init(&watch->task, watch->object, TASK_SLOW, read_uevents, watch);
	watch->fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC,
			   NETLINK_KOBJECT_UEVENT);
	if (watch->fd < 0 || bind(watch->fd, (const struct sockaddr *)&kernel, sizeof(kernel)))
		err = -errno;
	else
		err = ibal_task_watch(&watch->task, watch->fd, IBAL_TASK_READABLE);
	if (!err)
		return 0;
	if (watch->fd >= 0)
		close(watch->fd);
	return ibal_set_error(err, "cannot watch a netlink socket for the kernel's uevents: %s",
			      ibal__strerror(err));
}

void ibal__ibverbs_unwatch(struct provider_watch *watch)
{
	close(watch->fd);
}
