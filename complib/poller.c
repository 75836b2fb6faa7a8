#include "complib/poller.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "complib/clock.h"

/* fd is the result of the call that created the descriptor, and may be -1. */
static int add_own(const struct poller *poller, int fd)
{
	if (fd < 0)
		return -errno;
	return ibal__poller_control(poller, EPOLL_CTL_ADD, fd, EPOLLIN, POLLER_OWN_TAG);
}

int ibal__poller_open(struct poller *poller)
{
	int err;

	*poller = (struct poller){ .flag_fd = -1, .alarm_fd = -1, .alarm = NEVER };
	poller->fd = epoll_create1(EPOLL_CLOEXEC);
	if (poller->fd < 0)
		return -errno;
	poller->flag_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	err = add_own(poller, poller->flag_fd);
	if (!err) {
		poller->alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
		err = add_own(poller, poller->alarm_fd);
	}
	if (err)
		ibal__poller_close(poller);
	return err;
}

void ibal__poller_close(struct poller *poller)
{
	int *const fds[] = { &poller->alarm_fd, &poller->flag_fd, &poller->fd };

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++) {
		if (*fds[i] >= 0)
			close(*fds[i]);
		*fds[i] = -1;
	}
}

void ibal__poller_set_flag(struct poller *poller, bool raised)
{
	eventfd_t count;

	if (raised == poller->flag)
		return;
	poller->flag = raised;
	if (raised)
		eventfd_write(poller->flag_fd, 1);
	else
		eventfd_read(poller->flag_fd, &count);
}

void ibal__poller_set_alarm(struct poller *poller, uint64_t deadline)
{
	struct itimerspec setting = { 0 };

	if (deadline == poller->alarm)
		return;
	poller->alarm = deadline;
	if (deadline != NEVER)
		setting.it_value = clock_timespec(deadline);
	/* Setting the timer also clears an expiry, so the descriptor never needs reading. */
	timerfd_settime(poller->alarm_fd, TFD_TIMER_ABSTIME, &setting, NULL);
}

int ibal__poller_control(const struct poller *poller, int op, int fd, uint32_t events, uint64_t tag)
{
	struct epoll_event event = { .events = events, .data.u64 = tag };

	return epoll_ctl(poller->fd, op, fd, &event) ? -errno : 0;
}

int ibal__poller_wait(const struct poller *poller, struct epoll_event *events, int room,
		      int timeout_ms)
{
	int count = epoll_wait(poller->fd, events, room, timeout_ms);

	return count < 0 ? -errno : count;
}
