/* Telling the dispatcher that there is work. */
#include "al/core/instance.h"
#include "complib/clock.h"

/* Its system calls can also wait for the end of this thread's pass, and often prove needless. */
static bool poller_can_wait(const struct instance *instance)
{
	return !poller_is_heeded(instance) || (!instance->polling && ibal__in_pass_of(instance));
}

void ibal__dispatch_set_alarm(struct instance *instance)
{
	uint64_t alarm = instance->timers.top ? instance->timers.top->key : NEVER;

	if (instance->fence_retry && instance->fence_retry < alarm)
		alarm = instance->fence_retry;
	ibal__poller_set_alarm(&instance->poller, alarm);
}

void ibal__dispatch_wake(struct instance *instance)
{
	if (instance->followers)
		pthread_cond_signal(&instance->turn);
	else if (!poller_can_wait(instance))
		ibal__poller_set_flag(&instance->poller, true);
}

void ibal__dispatch_retime(struct instance *instance)
{
	if (!poller_can_wait(instance))
		ibal__dispatch_set_alarm(instance);
}

void ibal__dispatch_wake_all(struct instance *instance)
{
	pthread_cond_broadcast(&instance->gone);
	pthread_cond_broadcast(&instance->turn);
	if (instance->polling)
		ibal__poller_set_flag(&instance->poller, true);
}

void ibal__instance_sleep(struct instance *instance, pthread_cond_t *cond, uint64_t deadline)
{
	struct timespec until = clock_timespec(deadline);

	if (deadline == NEVER)
		pthread_cond_wait(cond, &instance->mutex);
	else
		pthread_cond_timedwait(cond, &instance->mutex, &until);
}

void ibal__object_kick(struct object *object)
{
	/* A busy object's thread looks again, under the mutex, before it leaves the object. */
	if (object->step <= STEP_LIVE || object->step == STEP_DEAD || object->busy ||
	    list_linked(&object->queue))
		return;
	list_append(&object->instance->ready, &object->queue);
	ibal__dispatch_wake(object->instance);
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
