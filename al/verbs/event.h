/* Calling the user: events that wait for the dispatcher, and the log lines of a trace. */
#ifndef AL_VERBS_EVENT_H
#define AL_VERBS_EVENT_H

#include <ibal/class.h>
#include <ibal/verbs.h>

#include "complib/lock.h"

#define INBOX_SIZE 32

/* Undelivered asynchronous events, oldest first. A repeat replaces the earlier one. */
struct inbox {
	struct lock lock;
	_Atomic uint8_t count;
	struct inbox_event {
		uint8_t type, port;
	} events[INBOX_SIZE];
};

void ibal__inbox_add(struct inbox *inbox, enum ibv_event_type type, uint8_t port);

/* For ON_EXIT in a task, so that a throw leaves no work behind. Clear *task once none is left. */
static inline void defer_on_exit(struct ibal_task *const *task)
{
	if (*task)
		ibal_task_defer(*task);
}

/* For the rest, the caller holds no lock. */

/* Delivers up to that many events. The object is pinned. */
void ibal__inbox_deliver(struct inbox *inbox, unsigned most, void *state, ibal_event_fn *on_event);
/* The event is dropped if the object is closing. */
void ibal__event_deliver(void *state, ibal_event_fn *on_event, const struct ibal_event *event);
/* addrs has the address of each request's first SGE. */
void ibal__trace_completions(const void *state, const struct ibv_wc *wc, const uint64_t *addrs,
			     int count);

#endif
