/* A listener: listener.c makes and ends it, and lobby.c is its task. */
#ifndef AL_CM_LISTENER_H
#define AL_CM_LISTENER_H

#include "al/provider/cm_provider.h"
#include "complib/list.h"

/* The verbs devices share one port, and the soft ones another. */
#define MAX_DOORS 2
/* Of an instance's devices, the oldest that are served: listing them must not need memory. */
#define MAX_DEVICES 256

struct door {
	const struct cm_provider *provider; /* NULL once it is shut */
	struct cm_port port;
};

struct listener {
	ibal_obj_t parent;
	bool on_one_device;
	union cm_address address;
	void (*on_request)(ibal_connreq_t request, const struct ibal_peer *peer, void *context);
	int timeout_ms;
	unsigned backlog;
	atomic_uint unanswered;
	atomic_uint silent; /* peers that have turned up and not yet said what they want */
	_Atomic uint64_t requests, turned_away;

	/*
	 * One task serves the doors and the silent peers, through an epoll set of its own, so the
	 * rest needs no lock and on_request never overlaps itself.
	 */
	struct ibal_task task;
	int epoll_fd;
	bool watching; /* the epoll set */
	bool inviting; /* the doors are enabled in it */
	struct door doors[MAX_DOORS];
	unsigned door_count;
	struct list arrivals; /* the silent peers, oldest first */
	uint64_t rest_until;  /* after an error at a door */
	bool complained;
};

/* listener.c */
/* The handles of the devices that it serves; returns how many. */
int ibal__listener_devices(const struct listener *listener, ibal_obj_t devices[MAX_DEVICES]);
/* The oldest of them that works, has this table and has this name, unless that is empty; or 0. */
ibal_obj_t ibal__listener_find_device(const struct listener *listener,
				      const struct cm_provider *provider, const char *name);

/* lobby.c */
/* Starts to serve the doors. It sets error text. */
int ibal__lobby_open(struct listener *listener);
/* Shuts the doors and drops the silent peers, also after a failed or missing open. */
void ibal__lobby_close(struct listener *listener);

#endif
