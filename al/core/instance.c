/* Opening an instance, driving it, and ending it. */
#include "al/core/instance.h"

#include <stdlib.h>

#include "al/core/error.h"
#include "al/core/pin.h"
#include "al/core/process.h"
#include "complib/clock.h"
#include "complib/thread.h"

const struct ibal_class ibal__instance_class = { .name = "instance" };

/*
 * Uses a pin rather than the slot table's lock, on which the ibal_progress() calls of all instances
 * would contend.
 */
static struct object *enter_unshared(ibal_obj_t handle)
{
	struct instance *instance;
	struct slot *slot;

	if (gate_pin(handle, PIN_CALLBACK, &slot))
		return ibal__object_enter(handle);
	instance = ibal__instance_keep(slot);
	gate_unpin(handle);
	return ibal__object_enter_kept(instance, handle);
}

static int enter_instance(ibal_t al, struct instance **instance)
{
	struct object *object = enter_unshared(al.obj);
	int err;

	if (!object)
		return ibal__fail_handle(al.obj);
	*instance = object->instance;
	if (object == object->instance->root)
		return 0;
	err = ibal__fail_class(object_state(object), &ibal__instance_class);
	ibal__instance_leave(object->instance);
	return err;
}

void ibal__instance_reap(struct instance *instance)
{
	if (instance->phase != INSTANCE_FINISHED) {
		while (instance->phase != INSTANCE_GONE)
			pthread_cond_wait(&instance->phase_moved, &instance->mutex);
		return;
	}
	instance->phase = INSTANCE_REAPING;
	while (instance->dispatching)
		pthread_cond_wait(&instance->phase_moved, &instance->mutex);
	instance_unlock(instance);
	for (unsigned i = 0; i < instance->thread_count; i++)
		pthread_join(instance->threads[i], NULL);
	ibal__process_leave();
	instance_lock(instance);
	ibal__poller_close(&instance->poller);
	if (instance->root)
		ibal__slot_free(instance->root->slot);
	free(instance->root);
	instance->phase = INSTANCE_GONE;
	pthread_cond_broadcast(&instance->phase_moved);
	atomic_fetch_sub(&instance->keep, 1); /* never the last reference: the caller has one */
}

static void call_thread_hook(struct instance *instance, unsigned index)
{
	/*
	 * Counts as part of a pass, so that if the hook forks, the child does not start
	 * dispatching.
	 */
	struct callback_frame frame ON_EXIT(ibal__frame_leave) = ibal__frame_enter(instance, true);
	UNLOCKED(instance);

	instance->on_thread_start(index, instance->context);
}

static void *dispatcher_thread(void *arg)
{
	struct instance *instance = arg;

	pthread_setname_np(pthread_self(), "ibal");
	instance_lock(instance);
	if (instance->on_thread_start && instance->phase == INSTANCE_OPEN) {
		call_thread_hook(instance, instance->hooks_begun++);
		instance->hooks_unfinished--;
		ibal__object_kick(instance->root);
	}
	while (instance->phase == INSTANCE_OPEN)
		ibal__dispatch_pass(instance, NEVER, 0);
	instance_unlock(instance);
	return NULL;
}

static int start_threads(struct instance *instance, unsigned count)
{
	int err = 0;

	while (!err && instance->thread_count < count) {
		err = thread_start(&instance->threads[instance->thread_count], dispatcher_thread,
				   instance);
		instance->thread_count += !err;
	}
	if (err)
		ibal_set_error(err, "cannot start dispatcher thread %u of %u: %s (ask for fewer)",
			       instance->thread_count + 1, count, ibal__strerror(err));
	return err;
}

/* Well below the size from which malloc() maps memory, so that freeing a chunk unmaps nothing. */
#define SLAB_CHUNK_LIMIT 65536

/* Returns the instance locked. End with ibal__instance_leave(). */
static struct instance *allocate(const struct ibal_attr *attr)
{
	struct instance *instance =
		calloc(1, sizeof(*instance) + attr->threads * sizeof(pthread_t));

	if (!instance)
		return NULL;
	pthread_cond_init(&instance->phase_moved, NULL);
	pthread_mutex_init(&instance->mutex, NULL);
	/* A sanitizer must see each block freed. */
	instance->slabs.chunk_limit = SANITIZING ? 0 : SLAB_CHUNK_LIMIT;
	list_init(&instance->index);
	list_init(&instance->index_followers);
	list_init(&instance->log_followers);
	list_init(&instance->due);
	list_init(&instance->followers);
	list_init(&instance->fencing.waiting);
	list_init(&instance->fencing.batch);
	for (size_t i = 0; i < LANES; i++)
		list_init(&instance->lanes.queues[i]);
	/* Before any thread starts: registering for membarrier() is slow once there are some. */
	instance->pin_mode =
		attr->counted_pins || !ibal__records_enable() ? PIN_FENCED : PIN_ASYMMETRIC;
	atomic_init(&instance->log_level, attr->log_level);
	instance->on_log = attr->on_log;
	instance->on_thread_start = attr->on_thread_start;
	instance->hooks_unfinished = attr->on_thread_start ? attr->threads : 0;
	instance->context = attr->obj.context;
	atomic_init(&instance->keep, 2);
	instance_lock(instance);
	return instance;
}

static int check_log_level(enum ibal_log_level level)
{
	if ((unsigned)level > IBAL_LOG_TRACE)
		return ibal_set_error(-EINVAL, "log level %d is unknown: use an IBAL_LOG_ value",
				      (int)level);
	return 0;
}

static int check_attr(const struct ibal_attr *attr)
{
	if (attr->threads > IBAL_MAX_THREADS)
		return ibal_set_error(-EINVAL,
				      "cannot open an instance with %u threads: the limit is %d",
				      attr->threads, IBAL_MAX_THREADS);
	if (attr->obj.owner)
		return ibal_set_error(-EINVAL, "an instance can have no owner: leave obj.owner 0");
	return check_log_level(attr->log_level);
}

static int fail_open(int err)
{
	return ibal_set_error(err, "cannot open an instance: %s", ibal__strerror(err));
}

int ibal_open(const struct ibal_attr *attr, ibal_t *al)
{
	static const struct ibal_attr defaults;
	struct instance *instance;
	int err;

	if (!al)
		return ibal__fail_null("ibal_open", "al");
	attr = attr ? attr : &defaults;
	err = check_attr(attr);
	if (err)
		return err;
	err = ibal__process_enter();
	if (err)
		return fail_open(err);
	instance = allocate(attr);
	if (!instance) {
		ibal__process_leave();
		return fail_open(-ENOMEM);
	}
	err = ibal__poller_open(&instance->poller);
	if (err)
		fail_open(err);
	if (!err)
		err = ibal__object_make(instance, &ibal__instance_class, NULL, 0, &attr->obj, false,
					&instance->root);
	/*
	 * The threads first wait for the mutex, so they find the instance either ready or finished.
	 */
	if (!err)
		err = start_threads(instance, attr->threads);
	if (err) {
		instance->phase = INSTANCE_FINISHED;
		ibal__instance_reap(instance);
	} else {
		ibal__object_publish(instance->root, &al->obj);
	}
	ibal__instance_leave(instance);
	return err;
}

/* Ends with ibal__instance_leave(). */
static int progress(struct instance *entered, int timeout_ms)
{
	struct instance *instance ON_EXIT(instance_leave_at_exit) = entered;
	uint64_t deadline = timeout_ms ? clock_after(timeout_ms) : 0;
	int done;

	if (ibal__called_from(instance))
		return ibal_set_error(
			-EDEADLK,
			"cannot call ibal_progress from a callback of the same instance: return first (" CALLBACK_LEFT_OPEN
			")");
	/* Do not sleep once the instance has finished: nothing would wake this thread. */
	while (instance->phase == INSTANCE_OPEN) {
		done = ibal__dispatch_pass(instance, deadline, 0);
		if (done || !deadline || clock_now() >= deadline)
			return done > 0 ? done : 0;
	}
	return ibal_set_error(-ESTALE, "the instance is destroyed: end it with ibal_close");
}

int ibal_progress(ibal_t al, int timeout_ms)
{
	struct instance *instance;
	int result = enter_instance(al, &instance);

	return result ? result : progress(instance, timeout_ms);
}

int ibal_fd(ibal_t al)
{
	struct instance *instance;
	int result = enter_instance(al, &instance);

	if (result)
		return result;
	result = ibal__dispatch_fd(instance);
	ibal__instance_leave(instance);
	return result;
}

int ibal_get_counters(ibal_t al, struct ibal_counters *counters)
{
	struct instance *instance;
	int err;

	if (!counters)
		return ibal__fail_null("ibal_get_counters", "counters");
	err = enter_instance(al, &instance);
	if (err)
		return err;
	*counters = instance->counters;
	ibal__instance_leave(instance);
	return 0;
}

int ibal_set_log_level(ibal_t al, enum ibal_log_level level)
{
	struct instance *instance;
	int err = check_log_level(level);

	if (!err)
		err = enter_instance(al, &instance);
	if (err)
		return err;
	store_relaxed(&instance->log_level, level);
	for (const struct list *at = instance->log_followers.next; at != &instance->log_followers;
	     at = at->next) {
		const struct log_follower *follower = container_of(at, struct log_follower, link);

		follower->fn(follower->state);
	}
	ibal__instance_leave(instance);
	return 0;
}

void ibal__log_follow(struct log_follower *follower, void *state, void (*fn)(void *state))
{
	struct instance *instance = object_of(state)->instance;

	follower->state = state;
	follower->fn = fn;
	instance_lock(instance);
	list_append(&instance->log_followers, &follower->link);
	fn(state);
	instance_unlock(instance);
}

void ibal__log_unfollow(struct log_follower *follower)
{
	struct instance *instance;

	if (!follower->state)
		return;
	instance = object_of(follower->state)->instance;
	instance_lock(instance);
	list_remove(&follower->link);
	instance_unlock(instance);
}

bool ibal__fences_are_asymmetric(const void *state)
{
	return object_of(state)->instance->pin_mode == PIN_ASYMMETRIC;
}

int ibal__fence_all_threads(const void *state)
{
	atomic_thread_fence(memory_order_seq_cst);
	return ibal__fences_are_asymmetric(state) ? ibal__records_fence() : 0;
}
