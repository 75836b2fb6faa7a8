/* How dispatcher threads and waiters sleep, and how they are woken. */
#include "al/core/instance.h"
#include "complib/clock.h"

/*
 * Lives on the sleeping thread's stack. That is safe because it is linked only during the sleep,
 * when no callback can unwind the stack.
 */
struct sleeper {
	pthread_cond_t woken;
	struct list link;      /* among the followers */
	struct hash_node node; /* among the waiters */
};

/*
 * Whether updates of the poller can be deferred, at most to the end of this thread's pass. By then
 * their system calls are often unnecessary.
 */
static bool poller_can_wait(const struct instance *instance)
{
	return !poller_has_waiter(instance) || (!instance->polling && ibal__in_pass_of(instance));
}

static uint64_t next_alarm(const struct instance *instance)
{
	const struct fencing *fencing = &instance->fencing;
	const struct expiry *expiry = &instance->expiry;
	uint64_t alarm = instance->timers.top ? instance->timers.top->key : NEVER;

	if (alarm <= expiry->cutoff && expiry->wait_until && instance->tasks_running)
		alarm = expiry->wait_until;
	if (fencing->not_before && !list_empty(&fencing->waiting) && list_empty(&fencing->batch))
		alarm = clock_earlier(alarm, fencing->not_before);
	if (instance->lanes.slow && slow_work_is_at_its_limit(instance))
		alarm = clock_earlier(alarm, instance->lanes.stuck_at);
	return alarm;
}

void ibal__dispatch_set_alarm(struct instance *instance)
{
	ibal__poller_set_alarm(&instance->poller, next_alarm(instance));
}

void ibal__dispatch_retime(struct instance *instance)
{
	if (!poller_can_wait(instance))
		ibal__dispatch_set_alarm(instance);
}

bool ibal__dispatch_wake_follower(struct instance *instance)
{
	struct list *first = list_pop(&instance->followers);

	if (first)
		pthread_cond_signal(&container_of(first, struct sleeper, link)->woken);
	return first != NULL;
}

void ibal__dispatch_wake(struct instance *instance)
{
	if (!ibal__dispatch_wake_follower(instance) && !poller_can_wait(instance))
		ibal__poller_set_flag(&instance->poller, true);
}

void ibal__dispatch_wake_waiters(const struct object *object)
{
	struct instance *instance = object->instance;
	bool ends_all = object == instance->root;
	struct hash_node *node;

	while ((node = hash_find(&instance->waiters, object->handle))) {
		ibal__hash_remove(&instance->waiters, node);
		pthread_cond_signal(&container_of(node, struct sleeper, node)->woken);
	}
	while (ends_all && ibal__dispatch_wake_follower(instance))
		continue;
	/* With no dispatcher thread, the leader may be a waiter. */
	if (instance->polling && (ends_all || !instance->thread_count))
		ibal__poller_set_flag(&instance->poller, true);
}

void ibal__instance_sleep(struct instance *instance, uint64_t deadline, ibal_obj_t awaited,
			  bool follows)
{
	struct timespec until = clock_timespec(deadline);
	pthread_condattr_t monotonic;
	struct sleeper sleeper;

	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&sleeper.woken, &monotonic);
	pthread_condattr_destroy(&monotonic);
	list_init(&sleeper.link);
	if (follows)
		list_prepend(&instance->followers, &sleeper.link);
	if (awaited)
		ibal__hash_add(&instance->waiters, &sleeper.node, awaited);
	if (deadline == NEVER)
		pthread_cond_wait(&sleeper.woken, &instance->mutex);
	else
		pthread_cond_timedwait(&sleeper.woken, &instance->mutex, &until);
	if (awaited)
		ibal__hash_remove(&instance->waiters, &sleeper.node);
	list_remove(&sleeper.link);
	pthread_cond_destroy(&sleeper.woken);
}

/* The lane that has hooks of this class, else an empty one, else the last. */
static struct list *lane_for_hook(struct lanes *lanes, const struct ibal_class *cls)
{
	struct list *spare = &lanes->queues[LANES - 1];

	for (size_t i = LANES; i-- > LANE_FIRST_HOOKS;) {
		struct list *lane = &lanes->queues[i];

		if (list_empty(lane))
			spare = lane;
		else if (container_of(lane->next, struct object, queue)->slot->cls == cls)
			return lane;
	}
	return spare;
}

void ibal__object_enqueue(struct object *object)
{
	struct lanes *lanes = &object->instance->lanes;
	bool slow = hook_is_next(object);

	list_append(slow ? lane_for_hook(lanes, object->slot->cls) : &lanes->queues[LANE_READY],
		    &object->queue);
	lanes->hooks += slow;
	lanes->slow += slow;
	ibal__dispatch_wake(object->instance);
}

void ibal__object_kick(struct object *object)
{
	/*
	 * If it is busy, the thread that is advancing it rechecks under the mutex before it stops.
	 */
	if (object->step > STEP_LIVE && object->step != STEP_DEAD && !object->busy &&
	    !list_linked(&object->queue))
		ibal__object_enqueue(object);
}

COLD void ibal__wake(ibal_obj_t handle)
{
	struct object *object = ibal__object_enter(handle);

	if (!object)
		return;
	if (object->step <= STEP_HOLDERS)
		ibal__object_kick(object);
	ibal__instance_leave(object->instance);
}
