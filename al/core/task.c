/* Tasks: deferred calls, timers and watched descriptors. */
#include <stdlib.h>
#include <string.h>

#include "al/core/gate.h"
#include "al/core/instance.h"
#include "complib/clock.h"

_Static_assert(sizeof(struct task) <= sizeof(struct ibal_task), "struct ibal_task is too small");

static bool allowed(const struct task *task)
{
	const struct object *object = task->object;

	if (task->while_closing && !object->aborted)
		return object->step <= STEP_HOLDERS;
	return object->step <= STEP_LIVE;
}

/* Whether the task may still be asked to run. If so, its object knows of it from here on. */
static bool enlist(struct task *task)
{
	if (!allowed(task))
		return false;
	if (!list_linked(&task->link))
		list_append(&task->object->tasks, &task->link);
	return true;
}

/* Queues it, if it has a reason and can run. */
static void schedule(struct task *task)
{
	struct instance *instance = task->object->instance;

	if (task->running || task->object->step == STEP_NEW || list_linked(&task->queue) ||
	    !load_relaxed(&task->reasons))
		return;
	list_append(&instance->due, &task->queue);
	instance->due_count++;
	ibal__dispatch_wake(instance);
}

static void dequeue(struct task *task)
{
	if (list_linked(&task->queue))
		task->object->instance->due_count--;
	list_remove(&task->queue);
}

void ibal__task_set_timer(struct task *task, int delay_ms)
{
	struct instance *instance = task->object->instance;

	ibal__heap_remove(&instance->timers, &task->timer);
	/* An expiry that has not been acted on belongs to the timer that this one replaces. */
	atomic_fetch_and(&task->reasons, ~(unsigned)IBAL_TASK_TIMER);
	if (delay_ms >= 0)
		ibal__heap_add(&instance->timers, &task->timer, clock_after(delay_ms));
	ibal__dispatch_retime(instance);
}

void ibal__tasks_expire(struct instance *instance)
{
	uint64_t now = instance->timers.top ? clock_now() : 0;

	while (instance->timers.top && instance->timers.top->key <= now) {
		struct task *task = container_of(instance->timers.top, struct task, timer);

		ibal__heap_remove(&instance->timers, &task->timer);
		if (task->fn) {
			atomic_fetch_or(&task->reasons, IBAL_TASK_TIMER);
			schedule(task);
		} else {
			ibal__object_kick(task->object);
		}
	}
}

#define WATCHABLE ((unsigned)(IBAL_TASK_READABLE | IBAL_TASK_WRITABLE))

static int control(const struct task *task, int op)
{
	uint32_t events = (task->watching & IBAL_TASK_READABLE ? (uint32_t)EPOLLIN : 0) |
			  (task->watching & IBAL_TASK_WRITABLE ? (uint32_t)EPOLLOUT : 0);

	/* Errors and hang-ups cannot be masked, but they can be limited to one report. */
	return ibal__poller_control(&task->object->instance->poller, op, task->fd,
				    task->muted ? (uint32_t)EPOLLONESHOT : events,
				    (uint64_t)task->watch_id << 32 | (uint32_t)task->fd);
}

static unsigned reasons_of(uint32_t events)
{
	if (events & (EPOLLERR | EPOLLHUP))
		return WATCHABLE;
	return (events & EPOLLIN ? IBAL_TASK_READABLE : 0U) |
	       (events & EPOLLOUT ? IBAL_TASK_WRITABLE : 0U);
}

void ibal__watch_fired(struct instance *instance, const struct epoll_event *event)
{
	const struct watch_table *table = &instance->watches;
	uint32_t fd = (uint32_t)event->data.u64;
	struct task *task = fd < table->size ? table->by_fd[fd] : NULL;

	if (!task || task->watch_id != event->data.u64 >> 32 || task->muted)
		return;
	if (task->running || task->object->step == STEP_NEW) {
		/* It cannot run now, and the descriptor would keep the poller spinning. */
		task->muted = true;
		control(task, EPOLL_CTL_MOD);
		return;
	}
	atomic_fetch_or(&task->reasons, reasons_of(event->events) & task->watching);
	schedule(task);
}

static void unmute(struct task *task)
{
	if (task->muted) {
		task->muted = false;
		control(task, EPOLL_CTL_MOD);
	}
}

static void end_watch(struct task *task)
{
	struct watch_table *table = &task->object->instance->watches;

	if (!task->watching)
		return;
	/* Closing the descriptor would not do: a forked child may keep it open. */
	control(task, EPOLL_CTL_DEL);
	table->by_fd[task->fd] = NULL;
	table->count--;
	task->watching = 0;
	task->muted = false;
	atomic_fetch_and(&task->reasons, ~WATCHABLE);
}

static void stop(struct task *task)
{
	end_watch(task);
	ibal__task_set_timer(task, -1);
	dequeue(task);
	list_remove(&task->link);
}

/* Returns false if the call had to be put off. */
static bool call(const struct task *task, unsigned reasons)
{
	ibal_obj_t handle = task->object->handle;
	struct slot *slot;
	int err;

	test_hook(HOOK_TASK_TAKEN, handle);
	err = gate_pin(handle, PIN_CALLBACK, &slot);
	if (!err || (err == -ESTALE && task->while_closing))
		task->fn(task->arg, reasons);
	if (!err)
		gate_unpin(handle);
	return err != -ENOMEM;
}

void ibal__tasks_run_one(struct instance *instance)
{
	struct task *task = container_of(instance->due.next, struct task, queue);
	struct object *object = task->object;
	/* Take the reasons before the run, so that one raised during it brings another. */
	unsigned reasons = atomic_exchange(&task->reasons, 0);

	dequeue(task);
	if (!reasons)
		return;
	task->running = true;
	object->running++;
	instance_unlock(instance);
	if (!call(task, reasons))
		atomic_fetch_or(&task->reasons, reasons);
	instance_lock(instance);
	task->running = false;
	if (allowed(task)) {
		unmute(task);
		schedule(task);
	} else {
		stop(task);
	}
	if (--object->running == 0 && object->step == STEP_TASKS)
		ibal__object_kick(object);
}

void ibal__tasks_start(struct object *object)
{
	for (struct list *at = object->tasks.next; at != &object->tasks; at = at->next) {
		struct task *task = container_of(at, struct task, link);

		unmute(task);
		schedule(task);
	}
}

void ibal__tasks_stop(struct object *object)
{
	for (struct list *at = object->tasks.next; at != &object->tasks;) {
		struct task *task = container_of(at, struct task, link);

		at = at->next;
		if (!allowed(task))
			stop(task);
	}
}

void ibal_task_init(struct ibal_task *task, void *state, unsigned flags, ibal_task_fn *fn,
		    void *arg)
{
	struct task *self = (struct task *)task;

	*self = (struct task){
		.object = object_of(state),
		.fn = fn,
		.arg = arg,
		.while_closing = flags & IBAL_TASK_WHILE_CLOSING,
	};
	list_init(&self->link);
	list_init(&self->queue);
}

void ibal_task_defer(struct ibal_task *task)
{
	struct task *self = (struct task *)task;
	struct instance *instance = self->object->instance;

	/* A write even if the bit is set, so that the coming run sees what the caller has done. */
	if (atomic_fetch_or(&self->reasons, IBAL_TASK_DEFERRED) & IBAL_TASK_DEFERRED)
		return;
	instance_lock(instance);
	if (enlist(self))
		schedule(self);
	instance_unlock(instance);
}

void ibal_task_set_timer(struct ibal_task *task, int delay_ms)
{
	struct task *self = (struct task *)task;
	struct instance *instance = self->object->instance;

	instance_lock(instance);
	if (enlist(self))
		ibal__task_set_timer(self, delay_ms);
	instance_unlock(instance);
}

static int make_room(struct watch_table *table, int fd)
{
	size_t size = 2 * ((size_t)fd + 1);
	struct task **by_fd;

	if ((size_t)fd < table->size)
		return 0;
	by_fd = realloc(table->by_fd, size * sizeof(struct task *));
	if (!by_fd)
		return -ENOMEM;
	memset(by_fd + table->size, 0, (size - table->size) * sizeof(struct task *));
	table->by_fd = by_fd;
	table->size = size;
	return 0;
}

/* A failure leaves the task's earlier watch in place. */
static int begin(struct task *task, int fd, unsigned reasons)
{
	struct watch_table *table = &task->object->instance->watches;
	const struct task next = {
		.object = task->object,
		.fd = fd,
		.watch_id = ++table->last_id,
		.watching = (uint8_t)reasons,
	};
	int err = control(&next, EPOLL_CTL_ADD);

	if (err)
		return err;
	err = make_room(table, fd);
	if (err) {
		control(&next, EPOLL_CTL_DEL);
		return err;
	}
	end_watch(task);
	task->fd = fd;
	task->watch_id = next.watch_id;
	task->watching = next.watching;
	table->by_fd[fd] = task;
	table->count++;
	return 0;
}

static int change(struct task *task, unsigned reasons)
{
	if (task->watching == reasons)
		return 0;
	task->watching = (uint8_t)reasons;
	atomic_fetch_and(&task->reasons, reasons | ~WATCHABLE);
	return task->muted ? 0 : control(task, EPOLL_CTL_MOD);
}

int ibal_task_watch(struct ibal_task *task, int fd, unsigned reasons)
{
	struct task *self = (struct task *)task;
	struct instance *instance = self->object->instance;
	int err = 0;

	if (reasons & ~WATCHABLE)
		return ibal_set_error(
			-EINVAL,
			"cannot watch for reasons %#x: use IBAL_TASK_READABLE and IBAL_TASK_WRITABLE",
			reasons);
	instance_lock(instance);
	if (!reasons || !enlist(self))
		end_watch(self);
	else if (self->watching && self->fd == fd)
		err = change(self, reasons);
	else
		err = begin(self, fd, reasons);
	instance_unlock(instance);
	if (err)
		return ibal_set_error(err, "%s cannot watch descriptor %d: %s",
				      ibal_obj_name(object_state(self->object)), fd,
				      ibal__strerror(err));
	return 0;
}

uint64_t ibal_now(void)
{
	return clock_now();
}
