/* Tasks: deferred calls, timers and watched descriptors. The instance's mutex guards them. */
#ifndef AL_CORE_TASK_H
#define AL_CORE_TASK_H

#include <sys/epoll.h>

#include <ibal/class.h>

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
	uint32_t watch_id;
	uint8_t watching; /* the reasons that fd is watched for */
	bool muted;	  /* fd is left out of the poll until the task can run again */
	bool while_closing, running;
	struct list link;  /* among its object's tasks, from its first use */
	struct list queue; /* among those that are due */
	struct heap_node timer;
};

/* An event names a descriptor and a watch, never a task, which might be gone by then. */
struct watch_table {
	struct task **by_fd;
	size_t size, count;
	uint32_t last_id;
};

/* task.c: the mutex is held. */

void ibal__task_set_timer(struct task *task, int delay_ms);
void ibal__tasks_expire(struct instance *instance);
/* Runs the first task that is due. It drops the mutex for a time. */
void ibal__tasks_run_one(struct instance *instance);
void ibal__tasks_start(struct object *object);
/* Stops the tasks that the object's step does not allow. */
void ibal__tasks_stop(struct object *object);
void ibal__watch_fired(struct instance *instance, const struct epoll_event *event);

#endif
