/*
 * The descriptor of ibal_cq_fd(). It is an epoll set of the CQ's own completion channel, and of an
 * eventfd for all other work: completions that are already reaped, QPs' events, and completion
 * events that arrive by upcall. Nothing here takes the CQ's lock.
 */
#ifndef AL_VERBS_CQ_FD_H
#define AL_VERBS_CQ_FD_H

#include "al/verbs/dev.h"

struct cq_fd {
	struct ibv_comp_channel *channel; /* NULL if the CQ has none of its own */
	int epoll_fd, event_fd;		  /* once it is open */
	atomic_bool signaled;
};

/* Tries to open a channel. Call it before creating the native CQ, whose channel cannot change. */
void ibal__cq_fd_prepare(struct cq_fd *fd, struct dev *dev);
/* Returns 0, or -errno with error text. */
int ibal__cq_fd_open(struct cq_fd *fd);
/* Makes it readable. It is safe under any lock. */
void ibal__cq_fd_signal(struct cq_fd *fd);
/* Makes it unreadable, so check for work afterwards. Returns whether the CQ had raised an event. */
bool ibal__cq_fd_clear(struct cq_fd *fd, struct dev *dev);
/* Once the native CQ has gone. */
void ibal__cq_fd_close(struct cq_fd *fd, struct dev *dev, bool is_open);

#endif
