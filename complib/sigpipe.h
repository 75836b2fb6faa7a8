/*
 * Keeps SIGPIPE from reaching the application. siw writes to TCP on the calling thread and without
 * MSG_NOSIGNAL, so a peer that resets at the wrong moment would kill the process. Neither call
 * changes errno.
 */
#ifndef COMPLIB_SIGPIPE_H
#define COMPLIB_SIGPIPE_H

#include <stdbool.h>

struct sigpipe_shield {
	bool unblock; /* the thread had not blocked it */
	bool discard; /* none was pending, so one that is pending afterwards is ours */
};

/* Does nothing unless it is needed. */
struct sigpipe_shield ibal__sigpipe_raise_shield(bool needed);
void ibal__sigpipe_lower_shield(struct sigpipe_shield shield);

#endif
