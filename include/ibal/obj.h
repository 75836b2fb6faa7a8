/*
 * The object core: instances, handles, references, pins and destroy. It needs no verbs header or
 * library.
 *
 * Calls return 0 (or a count) on success and -errno on failure, and are legal from any thread and
 * any callback unless they say otherwise. An object is "closing" from its ibal_destroy() until it
 * is gone. Any handle value is safe to pass: a closing or dead object gives -ESTALE, and zero or a
 * handle of the wrong type gives -EBADF.
 *
 * Zero each struct and set its fields by name, because later versions add fields. An attr may be
 * NULL if it has no required field.
 */
#ifndef IBAL_OBJ_H
#define IBAL_OBJ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <ibal/version.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A handle: a table index and a generation. No value is issued twice, and 0 is "none". */
typedef uint64_t ibal_obj_t;

/* An instance: the root of a graph of objects, and their dispatcher. */
typedef struct {
	ibal_obj_t obj;
} ibal_t;

/* The first member of every creation attribute. */
struct ibal_obj_attr {
	void *context;	  /* passed to every callback */
	const char *name; /* copied; shown in dumps, logs and errors */
	/* An optional extra parent, in the same instance: destroying it destroys this object. */
	ibal_obj_t owner;
	/* Runs once, after the last pin and callback have ended. Put your references here. */
	void (*on_closing)(void *context);
	/* The last callback, after that of every dependent. Free the context here. */
	void (*on_destroyed)(void *context);
};

enum ibal_log_level {
	IBAL_LOG_ERROR, /* errors that no call can return */
	IBAL_LOG_INFO,	/* connections, events and slow teardown */
	IBAL_LOG_TRACE, /* every post and completion */
};

#define IBAL_MAX_THREADS 256

struct ibal_attr {
	struct ibal_obj_attr obj;
	unsigned threads;  /* dispatcher threads; 0: you call ibal_progress() */
	bool counted_pins; /* slower pins, but destroy never interrupts another core */
	enum ibal_log_level log_level;
	/* One line of text, with no newline. It may run on any thread, inside any call. */
	void (*on_log)(enum ibal_log_level level, const char *line, void *context);
	/*
	 * Runs on each dispatcher thread before any other callback, to set its name and affinity.
	 */
	void (*on_thread_start)(unsigned index, void *context);
};

IBAL_MUST_CHECK int ibal_open(const struct ibal_attr *attr, ibal_t *al);

/*
 * Destroys the instance and all its objects, and waits as ibal_destroy_wait() does. After it
 * returns 0, no thread, descriptor or callback of the instance remains. Call it even after
 * ibal_destroy(al.obj), which does not end the threads or close the descriptors.
 */
int ibal_close(ibal_t al, int timeout_ms);

/* A descriptor that is readable while ibal_progress() has work. It is valid until the close. */
int ibal_fd(ibal_t al);

/*
 * Runs a bounded amount of the instance's work, and returns the number of work items done. If there
 * is none, it waits up to timeout_ms for some: 0 never sleeps, and a negative value has no limit. A
 * signal can end the wait early. It gives -EDEADLK from a callback that the same instance
 * dispatched, and -ESTALE after the instance's own on_destroyed.
 */
int ibal_progress(ibal_t al, int timeout_ms);

/* Changes the log_level given to ibal_open(). Works until the instance is closed. */
int ibal_set_log_level(ibal_t al, enum ibal_log_level level);

/* A plain object, to give a struct of your own the same lifetime rules. */
IBAL_MUST_CHECK int ibal_obj_create(ibal_obj_t parent, const struct ibal_obj_attr *attr,
				    ibal_obj_t *obj);
IBAL_MUST_CHECK int ibal_obj_get_instance(ibal_obj_t obj, ibal_t *al);

/*
 * Takes a reference, unless the object is closing. Until ibal_put(), which any thread may call, the
 * object, its context and all that it was made from stay valid. context may be NULL.
 */
IBAL_MUST_CHECK int ibal_tryget(ibal_obj_t obj, void **context);
int ibal_put(ibal_obj_t obj);

/*
 * Like a reference, but cheaper, and for a short time on one thread: it is a hazard pointer. Pins
 * nest. Under a pin, calls on the handle keep working even if it is destroyed meanwhile, except
 * try-get, destroy and creating a dependent. context may be NULL.
 */
IBAL_MUST_CHECK int ibal_pin(ibal_obj_t obj, void **context);
int ibal_unpin(ibal_obj_t obj);

/*
 * Starts the teardown of an object and of all that depends on it. It never waits and never calls
 * back. One caller gets 0, and the others -ESTALE.
 */
int ibal_destroy(ibal_obj_t obj);

/*
 * Destroys the object if nobody has, and returns 0 once its on_destroyed has returned. On
 * -ETIMEDOUT nothing is freed, ibal_last_error() says what the object is waiting for, and the call
 * can be repeated. A negative timeout has no limit. From a callback or under a pin it gives
 * -EDEADLK and does nothing.
 */
int ibal_destroy_wait(ibal_obj_t obj, int timeout_ms);

/* context is the object's. Return the milliseconds until the next call, or -1 for none. */
typedef int ibal_timer_fn(ibal_obj_t obj, void *context);

/*
 * Calls fn after delay_ms, as a callback of obj, unless obj is closing by then. To cancel it,
 * destroy *timer. timer may be NULL.
 */
IBAL_MUST_CHECK int ibal_timer_start(ibal_obj_t obj, int delay_ms, ibal_timer_fn *fn,
				     ibal_obj_t *timer);

/* The monotonic clock that timers use, in nanoseconds. */
uint64_t ibal_now(void);

enum ibal_dump_format {
	IBAL_DUMP_TEXT,
	IBAL_DUMP_JSON,
	IBAL_DUMP_DOT,
};

/* Writes out root and all that depends on it, with what each closing object waits for. */
int ibal_dump(ibal_obj_t root, enum ibal_dump_format format, FILE *to);

struct ibal_counters {
	uint64_t created; /* objects, including the instance */
	/* Objects that are now between ibal_destroy() and the end of on_destroyed. */
	uint64_t closing;
	uint64_t destroyed; /* objects that are gone */
	uint64_t work;	    /* work items that the dispatcher has done */
	uint64_t wakeups;   /* times that the dispatcher came out of a sleep */
	uint64_t barriers; /* membarrier calls, each of which interrupts the process's busy cores */
};

/* Works until the instance is closed. */
IBAL_MUST_CHECK int ibal_get_counters(ibal_t al, struct ibal_counters *counters);

/* Describes this thread's last failed call. The string is valid until the thread's next call. */
const char *ibal_last_error(void);

#ifdef __GNUC__
#include <ibal/internal/pin.h>
#include <ibal/internal/unwind.h>
#endif

#ifdef __cplusplus
}
#endif

#endif
