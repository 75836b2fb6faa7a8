/*
 * The descriptor of ibal_cq_fd(). It is an epoll set of the CQ's own completion channel, and of an
 * eventfd for all other work: results that have left the device already, QPs' events, and
 * completion events that reach us by an upcall. Nothing here takes the CQ's lock.
 */
#ifndef AL_VERBS_CQ_FD_H
#define AL_VERBS_CQ_FD_H

#include "al/verbs/dev.h"

struct cq_fd {
	struct ibv_comp_channel *channel; /* NULL if the CQ has none of its own */
	int epoll_fd, event_fd;		  /* once it is open */
	atomic_bool signaled;
};

/* Before the native CQ is made, since it cannot change its channel. It may get none. */
void ibal__cq_fd_prepare(struct cq_fd *fd, struct dev *dev);
/* -errno, with text. */
int ibal__cq_fd_open(struct cq_fd *fd);
/* Makes it readable. It is safe under any lock. */
void ibal__cq_fd_signal(struct cq_fd *fd);
/* Makes it unreadable, so look for work afterwards. Returns whether the CQ had raised an event. */
bool ibal__cq_fd_clear(struct cq_fd *fd, struct dev *dev);
/* Once the native CQ has gone. */
void ibal__cq_fd_close(struct cq_fd *fd, struct dev *dev, bool is_open);

#endif
