/*
 * One level-triggered descriptor that covers watched descriptors, a flag and an alarm. The caller
 * serializes all calls but ibal__poller_wait().
 */
#ifndef COMPLIB_POLLER_H
#define COMPLIB_POLLER_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

/* The tag of events that come from the flag or the alarm. */
#define POLLER_OWN_TAG UINT64_MAX

struct poller {
	int fd, flag_fd, alarm_fd;
	bool flag;
	uint64_t alarm;
};

/* 0 or -errno; after a failure nothing is open. */
int ibal__poller_open(struct poller *poller);
void ibal__poller_close(struct poller *poller);

/* In a forked child: makes the calls below do nothing, since the parent shares the descriptors. */
static inline void poller_disown(struct poller *poller)
{
	poller->fd = -1;
	poller->flag_fd = -1;
	poller->alarm_fd = -1;
}

/* Each of these makes a system call only if the value changes. */
void ibal__poller_set_flag(struct poller *poller, bool raised);
void ibal__poller_set_alarm(struct poller *poller, uint64_t deadline);

/* epoll_ctl(), returning 0 or -errno. */
int ibal__poller_control(const struct poller *poller, int op, int fd, uint32_t events,
			 uint64_t tag);
/* epoll_wait(), returning a count or -errno. */
int ibal__poller_wait(const struct poller *poller, struct epoll_event *events, int room,
		      int timeout_ms);

#endif
