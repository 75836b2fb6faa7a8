/* Tasks: deferred calls, timers and watched descriptors. */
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

/* Returns whether the task may still be scheduled. If so, adds it to its object's list. */
static bool enlist(struct task *task)
{
	if (!allowed(task))
		return false;
	if (!list_linked(&task->link))
		list_append(&task->object->tasks, &task->link);
	return true;
}

static size_t *queued_like(const struct task *task)
{
	struct instance *instance = task->object->instance;

	return task->slow ? &instance->lanes.slow : &instance->due_count;
}

/* Queues it, if it has a reason and can run. */
static void schedule(struct task *task)
{
	struct instance *instance = task->object->instance;

	if (task->running || task->object->step == STEP_NEW || list_linked(&task->queue) ||
	    !load_relaxed(&task->reasons))
		return;
	list_append(task->slow ? &instance->lanes.queues[LANE_SLOW_TASKS] : &instance->due,
		    &task->queue);
	++*queued_like(task);
	ibal__dispatch_wake(instance);
}

static void dequeue(struct task *task)
{
	if (list_linked(&task->queue))
		--*queued_like(task);
	list_remove(&task->queue);
}

void ibal__task_defer(struct task *task)
{
	atomic_fetch_or(&task->reasons, IBAL_TASK_DEFERRED);
	if (enlist(task))
		schedule(task);
}

void ibal__task_set_timer(struct task *task, int delay_ms)
{
	struct instance *instance = task->object->instance;

	ibal__heap_remove(&instance->timers, &task->timer);
	/* Cancel any expiry of the old timer that the task has not yet seen. */
	atomic_fetch_and(&task->reasons, ~(unsigned)IBAL_TASK_TIMER);
	if (delay_ms >= 0)
		ibal__heap_add(&instance->timers, &task->timer, clock_after(delay_ms));
	ibal__dispatch_retime(instance);
}

void ibal__tasks_expire(struct instance *instance, uint64_t cutoff)
{
	while (instance->timers.top && instance->timers.top->key <= cutoff) {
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
				    task->muted ? (uint32_t)EPOLLONESHOT : events, task->watch.key);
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
	struct hash_node *watch = hash_find(&instance->watches, event->data.u64);
	struct task *task = watch ? container_of(watch, struct task, watch) : NULL;

	if (!task || task->muted)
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
	if (!task->watching)
		return;
	/* Closing the descriptor would not do: a forked child may keep it open. */
	control(task, EPOLL_CTL_DEL);
	ibal__hash_remove(&task->object->instance->watches, &task->watch);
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

struct run {
	struct task *task;
	bool pinned;
};

/* Also runs if the task throws, which is treated as a normal return. */
static void end_run(const struct run *run)
{
	struct task *task = run->task;
	struct object *object = task->object;

	if (run->pinned)
		gate_unpin(object->handle);
	instance_lock(object->instance);
	task->running = false;
	object->instance->tasks_running--;
	if (allowed(task)) {
		unmute(task);
		schedule(task);
	} else {
		stop(task);
	}
	if (--object->running == 0 && object->step == STEP_TASKS)
		ibal__object_kick(object);
}

static void run_task(struct task *task, unsigned reasons)
{
	struct run run ON_EXIT(end_run) = { .task = task };
	struct object *object = task->object;
	struct slot *slot;
	int err;

	task->running = true;
	object->running++;
	object->instance->tasks_running++;
	instance_unlock(object->instance);
	test_hook(HOOK_TASK_TAKEN, object->handle);
	err = gate_pin(object->handle, PIN_CALLBACK, &slot);
	run.pinned = !err;
	if (err == -ENOMEM)
		atomic_fetch_or(&task->reasons, reasons);
	else if (run.pinned || task->while_closing)
		task->fn(task->arg, reasons);
}

void ibal__tasks_run_one(const struct list *queue)
{
	struct task *task = container_of(queue->next, struct task, queue);
	/* Clear the reasons before the run, so that one raised during the run causes another. */
	unsigned reasons = atomic_exchange(&task->reasons, 0);

	dequeue(task);
	if (reasons)
		run_task(task, reasons);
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
		.slow = flags & TASK_SLOW,
	};
	list_init(&self->link);
	list_init(&self->queue);
}

void ibal_task_defer(struct ibal_task *task)
{
	struct task *self = (struct task *)task;
	struct instance *instance = self->object->instance;

	/*
	 * Do the atomic write even if the bit is set, so that the pending run sees the caller's
	 * stores.
	 */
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

/* A failure leaves the task's earlier watch in place. */
static int begin(struct task *task, int fd, unsigned reasons)
{
	struct instance *instance = task->object->instance;
	const struct task next = {
		.object = task->object,
		.fd = fd,
		.watching = (uint8_t)reasons,
		.watch.key = ++instance->last_watch,
	};
	int err = control(&next, EPOLL_CTL_ADD);

	if (err)
		return err;
	end_watch(task);
	task->fd = fd;
	task->watching = next.watching;
	ibal__hash_add(&instance->watches, &task->watch, next.watch.key);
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
	bool was_listed;
	int err = 0;

	if (reasons & ~WATCHABLE)
		return ibal_set_error(
			-EINVAL,
			"cannot watch for reasons %#x: use IBAL_TASK_READABLE and IBAL_TASK_WRITABLE",
			reasons);
	instance_lock(instance);
	was_listed = list_linked(&self->link);
	if (!reasons || !enlist(self))
		end_watch(self);
	else if (self->watching && self->fd == fd)
		err = change(self, reasons);
	else
		err = begin(self, fd, reasons);
	/* A task whose first use has failed is not in use, so its memory may be freed at once. */
	if (err && !was_listed)
		list_remove(&self->link);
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
