/* Tasks: deferred calls, timers and watched descriptors. The instance's mutex guards them. */
#ifndef AL_CORE_TASK_H
#define AL_CORE_TASK_H

#include <sys/epoll.h>

#include <ibal/class.h>

#include "complib/hash.h"
#include "complib/heap.h"
#include "complib/list.h"

struct instance;
struct object;

/* What a struct ibal_task holds. */
struct __attribute__((may_alias)) task {
	struct object *object;
	ibal_task_fn *fn; /* NULL for the timer of a teardown hook */
	void *arg;
	_Atomic unsigned reasons; /* for its next run */
	int fd;
	uint8_t watching; /* the reasons that fd is watched for */
	bool muted;	  /* fd is left out of the poll until the task can run again */
	bool while_closing, slow, running;
	struct list link;  /* among its object's tasks, from its first use */
	struct list queue; /* among those that are due */
	struct heap_node timer;
	/*
	 * An epoll event carries the watch's number, not a pointer to the task, which might be
	 * freed by then.
	 */
	struct hash_node watch;
};

/* task.c: the mutex is held. */

void ibal__task_defer(struct task *task);
void ibal__task_set_timer(struct task *task, int delay_ms);
/* Fires the timers that had expired by the cutoff. */
void ibal__tasks_expire(struct instance *instance, uint64_t cutoff);
/* Runs the first task of a queue. It drops the mutex for a time. */
void ibal__tasks_run_one(const struct list *queue);
void ibal__tasks_start(struct object *object);
/* Stops the tasks that the object's step does not allow. */
void ibal__tasks_stop(struct object *object);
void ibal__watch_fired(struct instance *instance, const struct epoll_event *event);

#endif
