#include "al/core/process.h"

#include <pthread.h>

#include "al/core/callback.h"
#include "al/core/instance.h"
#include "al/core/pin.h"

static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static int fork_error;
static bool started;
static size_t instances;

static void before_fork(void)
{
	pthread_mutex_lock(&process_lock);
	ibal__frames_each_pass(instance_lock);
	ibal__slots_lock();
	ibal__records_lock();
}

static void after_fork(void)
{
	ibal__records_unlock();
	ibal__slots_unlock();
	ibal__frames_each_pass(instance_unlock);
	pthread_mutex_unlock(&process_lock);
}

/*
 * fork() was called from a callback, so the child may return into a dispatcher pass. Make that pass
 * end without doing anything.
 */
static void disown(struct instance *instance)
{
	instance->phase = INSTANCE_INHERITED;
	poller_disown(&instance->poller);
	list_init(&instance->followers);
	instance->waiters = (struct hash){ 0 };
}

/* The child shares descriptors and device contexts with its parent, so it must touch none. */
static void after_fork_in_child(void)
{
	ibal__slots_forget();
	ibal__records_forget();
	ibal__frames_each_pass(disown);
	instances = 0;
	after_fork();
	ibal__frames_forget();
}

/*
 * Register at load time, not at the first open: a fork already in progress by then would miss the
 * handlers, and copy a lock that the open holds.
 */
__attribute__((constructor(101))) static void on_load(void)
{
	fork_error = -pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

int ibal__process_enter(void)
{
	int err = fork_error;

	pthread_mutex_lock(&process_lock);
	if (!err && !started) {
		err = ibal__records_start();
		started = !err;
	}
	if (!err)
		instances++;
	pthread_mutex_unlock(&process_lock);
	return err;
}

void ibal__process_leave(void)
{
	pthread_mutex_lock(&process_lock);
	instances--;
	pthread_mutex_unlock(&process_lock);
}

/*
 * After dlclose(), a thread's exit must not call into the unmapped library. If an instance is still
 * open, the process must be in exit(), and other threads may still need the key.
 */
__attribute__((destructor)) static void on_unload(void)
{
	pthread_mutex_lock(&process_lock);
	if (started && !instances)
		ibal__records_stop();
	pthread_mutex_unlock(&process_lock);
}

#define STRING(x) #x
#define DOTTED(major, minor, patch) STRING(major) "." STRING(minor) "." STRING(patch)

const char *ibal_version(void)
{
	return DOTTED(IBAL_VERSION_MAJOR, IBAL_VERSION_MINOR, IBAL_VERSION_PATCH);
}
