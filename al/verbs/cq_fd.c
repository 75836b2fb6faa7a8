#include "al/verbs/cq_fd.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Each channel costs a descriptor, even if ibal_cq_fd() is never called. */
#define MOST_CHANNELS 128

void ibal__cq_fd_prepare(struct cq_fd *fd, struct dev *dev)
{
	const struct provider *provider = dev_provider(dev);

	if (!provider->open_channel)
		return;
	if (atomic_fetch_add(&dev->channels, 1) >= MOST_CHANNELS ||
	    provider->open_channel(&dev->adapter, &fd->channel))
		dev->channels--;
}

static int watch(const struct cq_fd *fd, int member)
{
	return epoll_ctl(fd->epoll_fd, EPOLL_CTL_ADD, member,
			 &(struct epoll_event){ .events = EPOLLIN });
}

int ibal__cq_fd_open(struct cq_fd *fd)
{
	int err;

	fd->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	fd->event_fd = fd->epoll_fd < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (fd->event_fd >= 0 && !watch(fd, fd->event_fd) &&
	    (!fd->channel || !watch(fd, fd->channel->fd)))
		return 0;
	err = -errno;
	if (fd->event_fd >= 0)
		close(fd->event_fd);
	if (fd->epoll_fd >= 0)
		close(fd->epoll_fd);
	return ibal_set_error(err, "cannot make a descriptor for the CQ: %s", ibal__strerror(err));
}

void ibal__cq_fd_signal(struct cq_fd *fd)
{
	if (!atomic_exchange(&fd->signaled, true))
		eventfd_write(fd->event_fd, 1);
}

bool ibal__cq_fd_clear(struct cq_fd *fd, struct dev *dev)
{
	eventfd_t count;
	int result;

	/* If the read fails, the signaling thread has yet to write; the next call will clear it. */
	if (atomic_load(&fd->signaled) && !eventfd_read(fd->event_fd, &count))
		atomic_exchange(&fd->signaled, false);
	result = fd->channel ? dev_provider(dev)->read_channel(fd->channel) : 0;
	/* The channel of a removed device stays readable. */
	if (result < 0)
		epoll_ctl(fd->epoll_fd, EPOLL_CTL_DEL, fd->channel->fd, NULL);
	return result > 0;
}

void ibal__cq_fd_close(struct cq_fd *fd, struct dev *dev, bool is_open)
{
	if (is_open) {
		close(fd->epoll_fd);
		close(fd->event_fd);
	}
	if (fd->channel) {
		dev_provider(dev)->close_channel(fd->channel);
		dev->channels--;
	}
}
