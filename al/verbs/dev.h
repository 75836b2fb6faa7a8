/* Devices, and the routing of their events to the objects that they are about. */
#ifndef AL_VERBS_DEV_H
#define AL_VERBS_DEV_H

#include <pthread.h>

#include "al/core/class_ext.h"
#include "al/provider/provider.h"
#include "al/verbs/event.h"
#include "al/verbs/object.h"
#include "complib/hash.h"
#include "complib/list.h"

/*
 * At most this many of an instance's devices are listed, the oldest first, so that listing needs no
 * allocation.
 */
#define MAX_LISTED_DEVICES 256
#define DEV_REMOVAL_WAIT "the kernel to finish removing the device"

/* A CQ, QP or SRQ, as a target of its device's events. A CQ's state begins with this. */
struct target {
	struct hash_node node;
	struct list link;
	void *state;
	/* Records an event, under the device's lock. A lost device is IBV_EVENT_DEVICE_FATAL. */
	void (*raise)(void *state, enum ibv_event_type type);
	/* For a CQ: records a completion event. */
	void (*notify)(void *state);
};

struct dev {
	struct adapter adapter;
	atomic_uint channels; /* completion channels that belong to a single CQ */
	struct ibv_device_attr limits;
	uint32_t max_message;
	atomic_bool lost;    /* it accepts no more work, but may still be executing requests */
	atomic_bool removed; /* IBV_EVENT_DEVICE_FATAL has come, so it touches no memory */
	atomic_bool leaked;  /* it failed to destroy some native object after it was lost */

	pthread_mutex_t lock; /* for the next two; no provider is called under it */
	struct hash by_state;
	struct list targets;

	struct ibal_task task;
	struct inbox inbox;
	ibal_event_fn *on_event;
	bool loss_told;
	struct index_entry index_entry; /* by which listeners and watches find it */
};

extern const struct ibal_class ibal__dev_class;

static inline const struct provider *dev_provider(const struct dev *dev)
{
	return dev->adapter.provider;
}

static inline const char *dev_name(const struct dev *dev)
{
	return dev->adapter.info.name;
}

/* -ENODEV, with error text, if the device is lost. */
int ibal__dev_check(const struct dev *dev);
/* The same, and -EOPNOTSUPP on iWARP, which has only RC. what names the thing that it lacks. */
int ibal__dev_check_unreliable(const struct dev *dev, const char *what);
/* Whether a native call's error means that the device has gone. If so, it is now marked lost. */
bool ibal__dev_has_gone(struct dev *dev, int err);
/* Turns a native call's result into ours: 0, or an error with the text "cannot <action> on ...". */
int ibal__dev_result(struct dev *dev, int err, const char *action);
/* The same for a call that pins memory. It names the locked-memory limit, if that may be why. */
int ibal__dev_pinned(struct dev *dev, int err, const char *action);
/* The same for a native destroy. If the device has gone it gives 0, and must not be repeated. */
int ibal__dev_destroyed(struct dev *dev, int err, const char *action);
/*
 * For the teardown hook of a QP or MR whose native destroy failed because the device is going, so
 * that the device may still access memory through it. Returns 0 once it cannot, and otherwise the
 * value for the hook to return.
 */
int ibal__dev_await_removal(const struct dev *dev, void *state);

/* "64 MiB", by value so that it can be an argument. */
struct size_text {
	char text[32];
};
struct size_text ibal__size_text(uint64_t size);

/* Before the native object is made, with the state as its context. -ENODEV if it is too late. */
int ibal__target_add(struct dev *dev, struct target *target, void *state,
		     void (*raise)(void *state, enum ibv_event_type type));
/* After the native object has gone. Harmless on a zeroed target. */
void ibal__target_remove(struct dev *dev, struct target *target);
/* Whether a native object's context pointer is the state of one of the device's objects. */
bool ibal__target_exists(struct dev *dev, const void *state);

/*
 * Replaces a size of 0 by the default, capped at the device's limit. Refuses a size above the
 * limit.
 */
int ibal__dev_fit(const struct dev *dev, uint32_t *size, uint32_t fallback, int limit,
		  const char *what);
int ibal__dev_check_port(const struct dev *dev, uint8_t port);
int ibal__dev_query_port(struct dev *dev, uint8_t port, struct ibv_port_attr *attr);

#endif
