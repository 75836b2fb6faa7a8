/*
 * Ids that outlive their connections.
 *
 * On InfiniBand and RoCE, the kernel repeats an unanswered disconnect request about every 4 s, but
 * only while its id exists. If the id went with the QP and that one packet was lost, the peer would
 * never be told. So the device keeps such ids, all on one event channel, until the peer answers, a
 * deadline passes or the device is closed. No destroy waits for them.
 */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "al/provider/rdmacm/rdmacm.h"
#include "complib/clock.h"
#include "complib/list.h"

#define LINGER_MS 30000
#define IDS_PER_TURN 32

/* id->context */
struct lingering_id {
	struct list link;
	struct rdma_cm_id *id;
	uint64_t deadline;
};

struct lingering_ids {
	struct adapter_cm_state base;
	struct ibal_task task;
	pthread_mutex_t lock; /* for the rest; only innermost locks are taken under it */
	struct list ids;      /* by deadline */
	struct rdma_event_channel *channel; /* open while there are ids */
};

static struct lingering_id *oldest(const struct lingering_ids *all)
{
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that list_remove unlinks */
	return list_empty(&all->ids) ? NULL
				     : container_of(all->ids.next, struct lingering_id, link);
}

static void drop(struct lingering_id *lingering)
{
	list_remove(&lingering->link);
	/* After a change of credentials the destroy fails, and the id can raise another event. */
	lingering->id->context = NULL;
	ibal__rdmacm_destroy_id(lingering->id);
	free(lingering);
}

/* Sets the timer for the oldest id, or closes the channel if there is none. */
static void schedule(struct lingering_ids *all)
{
	const struct lingering_id *first = oldest(all);

	ibal_task_set_timer(&all->task, first ? clock_ms_until(first->deadline) : -1);
	if (first || !all->channel)
		return;
	ibal_task_watch(&all->task, -1, 0);
	rdma_destroy_event_channel(all->channel);
	all->channel = NULL;
}

static void run(void *arg, unsigned reasons)
{
	struct lingering_ids *all = arg;

	(void)reasons;
	pthread_mutex_lock(&all->lock);
	for (int i = 0; i < IDS_PER_TURN && oldest(all); i++) {
		struct rdmacm_event event;
		const int err = ibal__rdmacm_next_event(all->channel, &event);

		if (!err) {
			if (event.type != RDMA_CM_EVENT_ADDR_CHANGE && event.id->context)
				drop(event.id->context);
		} else if (err != -EAGAIN || !clock_ms_until(oldest(all)->deadline)) {
			drop(oldest(all));
		} else {
			break;
		}
	}
	schedule(all);
	pthread_mutex_unlock(&all->lock);
}

static void release(struct adapter_cm_state *base)
{
	struct lingering_ids *all = container_of(base, struct lingering_ids, base);

	for (struct list *at = all->ids.next; at != &all->ids;) {
		struct lingering_id *lingering = container_of(at, struct lingering_id, link);

		at = at->next;
		drop(lingering);
	}
	if (all->channel)
		rdma_destroy_event_channel(all->channel);
	pthread_mutex_destroy(&all->lock);
	free(all);
}

/* Created on first use, for which two threads can race. NULL if out of memory. */
static struct lingering_ids *lingering_ids_of(struct adapter *adapter)
{
	struct adapter_cm_state *found = adapter->cm_state;
	struct lingering_ids *all;

	if (found)
		return container_of(found, struct lingering_ids, base);
	all = calloc(1, sizeof(*all));
	if (!all)
		return NULL;
	all->base.release = release;
	ibal_task_init(&all->task, adapter->object, 0, run, all);
	pthread_mutex_init(&all->lock, NULL);
	list_init(&all->ids);
	if (atomic_compare_exchange_strong(&adapter->cm_state, &found, &all->base))
		return all;
	release(&all->base);
	return container_of(found, struct lingering_ids, base);
}

/* Under the lock. */
static bool add(struct lingering_ids *all, struct rdma_cm_id *id)
{
	struct lingering_id *lingering;

	if (!all->channel && (ibal__rdmacm_open_channel(&all->channel) ||
			      ibal_task_watch(&all->task, all->channel->fd, IBAL_TASK_READABLE)))
		return false;
	lingering = malloc(sizeof(*lingering));
	if (!lingering || rdma_migrate_id(id, all->channel)) {
		free(lingering);
		return false;
	}
	lingering->id = id;
	lingering->deadline = clock_after(LINGER_MS);
	id->context = lingering;
	list_append(&all->ids, &lingering->link);
	return true;
}

void ibal__rdmacm_linger(struct adapter *adapter, struct rdma_cm_id *id)
{
	struct lingering_ids *all = lingering_ids_of(adapter);
	struct rdma_event_channel *own_channel = id->channel;
	bool added = false;

	if (all) {
		pthread_mutex_lock(&all->lock);
		added = add(all, id);
		schedule(all);
		pthread_mutex_unlock(&all->lock);
	}
	if (!added)
		ibal__rdmacm_destroy_id(id);
	rdma_destroy_event_channel(own_channel);
}
