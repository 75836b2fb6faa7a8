/*
 * The dispatcher. Any number of threads take work from the queues; only polling is exclusive. One
 * thread leads and sleeps in the poller, and the others follow and sleep on a condition.
 */
#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"
#include "complib/clock.h"

#define EVENTS_PER_PASS 64
#define TASKS_PER_PASS 64
#define OBJECTS_PER_PASS 256
#define FENCE_RETRY_MS 1000

static bool fence_is_due(const struct instance *instance)
{
	return !list_empty(&instance->unfenced) &&
	       (!instance->fence_retry || instance->fence_retry <= clock_now());
}

static bool has_work(const struct instance *instance)
{
	return instance->due_count || !list_empty(&instance->ready) || fence_is_due(instance);
}

/* Returns false if a signal cut the sleep short. */
static bool lead(struct instance *instance, int timeout_ms)
{
	struct epoll_event events[EVENTS_PER_PASS];
	int count;

	if (!timeout_ms && !instance->watches.count)
		return true;
	if (timeout_ms) {
		/* These may have been put off. */
		ibal__dispatch_set_alarm(instance);
		ibal__poller_set_flag(&instance->poller, false);
	}
	instance->polling = true;
	instance_unlock(instance);
	count = ibal__poller_wait(&instance->poller, events, EVENTS_PER_PASS, timeout_ms);
	instance_lock(instance);
	instance->polling = false;
	instance->counters.wakeups += timeout_ms != 0;
	for (int i = 0; i < count; i++) {
		if (events[i].data.u64 != POLLER_OWN_TAG)
			ibal__watch_fired(instance, &events[i]);
	}
	return count != -EINTR;
}

static void follow(struct instance *instance, uint64_t deadline)
{
	instance->followers++;
	ibal__instance_sleep(instance, &instance->turn, deadline);
	instance->followers--;
	instance->counters.wakeups++;
}

/* Before this thread runs a callback, which may take long, a sleeping one takes over. */
static void hand_over(struct instance *instance, bool more_work)
{
	if (instance->followers && (more_work || !instance->polling))
		pthread_cond_signal(&instance->turn);
	else if (more_work && instance->polling)
		ibal__poller_set_flag(&instance->poller, true);
}

/* One barrier serves all the objects that were marked before it began, and no later one. */
static void fence(struct instance *instance)
{
	struct list batch;
	int result;

	list_init(&batch);
	list_splice(&batch, &instance->unfenced);
	instance_unlock(instance);
	result = ibal__records_fence();
	/* No object of the batch can move meanwhile, so the root is whole. */
	if (result < 0)
		ibal_log(
			object_state(instance->root), IBAL_LOG_ERROR,
			"teardown is held up because membarrier() fails: %s (allow it, or open with counted_pins)",
			ibal__strerror(result));
	instance_lock(instance);
	instance->counters.barriers += result > 0;
	instance->fence_retry = result < 0 ? clock_after(FENCE_RETRY_MS) : 0;
	list_splice(result < 0 ? &instance->unfenced : &instance->ready, &batch);
}

/* Runs the tasks that are due now, and none that they make due. */
static int run_tasks(struct instance *instance, int most)
{
	int done = 0, count = (int)min_size(instance->due_count, (size_t)most);

	for (; done < count && instance->due_count; done++) {
		hand_over(instance, instance->due_count > 1 || !list_empty(&instance->ready) ||
					    fence_is_due(instance));
		ibal__tasks_run_one(instance);
	}
	return done;
}

static int work(struct instance *instance)
{
	int done;

	ibal__tasks_expire(instance);
	done = run_tasks(instance, TASKS_PER_PASS);
	/*
	 * A descriptor's task often leaves a CQ's, which a further pass would reach three system
	 * calls later. What comes due after that waits for the next pass, behind a fresh poll.
	 */
	done += run_tasks(instance, TASKS_PER_PASS - done);
	if (fence_is_due(instance))
		fence(instance);
	for (int i = 0; i < OBJECTS_PER_PASS && !list_empty(&instance->ready); i++, done++) {
		struct list *first = list_pop(&instance->ready);

		hand_over(instance, has_work(instance));
		ibal__object_advance(container_of(first, struct object, queue));
	}
	return done;
}

/* Leaves the descriptor telling the truth. */
static void update_poller(struct instance *instance)
{
	bool more_work = has_work(instance);

	ibal__dispatch_set_alarm(instance);
	/* A flag that was raised to wake the leader is for the leader to lower. */
	if (more_work || !instance->polling)
		ibal__poller_set_flag(&instance->poller, more_work);
}

int ibal__dispatch_fd(struct instance *instance)
{
	if (!instance->fd_is_out)
		update_poller(instance);
	instance->fd_is_out = true;
	return instance->poller.fd;
}

int ibal__dispatch_pass(struct instance *instance, uint64_t deadline)
{
	bool idle = deadline && !has_work(instance), interrupted = false;
	struct callback_frame frame;
	int done;

	instance->dispatching++;
	ibal__frame_push(&frame, instance, true);
	if (!instance->polling)
		interrupted = !lead(instance, idle ? clock_ms_until(deadline) : 0);
	else if (idle)
		follow(instance, deadline);
	done = work(instance);
	ibal__frame_pop(&frame);
	if (poller_is_heeded(instance))
		update_poller(instance);
	hand_over(instance, has_work(instance));
	instance->counters.work += (uint64_t)done;
	if (--instance->dispatching == 0 && instance->phase != INSTANCE_OPEN)
		pthread_cond_broadcast(&instance->gone);
	return interrupted && !done ? -EINTR : done;
}
