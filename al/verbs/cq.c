#include "al/verbs/cq.h"

#include <stdlib.h>

#include "al/core/class_ext.h"
#include "complib/hook.h"

#define DEFAULT_SIZE 4096

static const char *const mode_names[] = {
	[IBAL_CQ_DISPATCH] = "IBAL_CQ_DISPATCH",
	[IBAL_CQ_MANUAL] = "IBAL_CQ_MANUAL",
	[IBAL_CQ_POLL] = "IBAL_CQ_POLL",
};

COLD int ibal__cq_refuse(const struct cq *cq, const char *call, int count)
{
	if (count < 0)
		return ibal_set_error(-EINVAL, "%s cannot take %d completions", call, count);
	return ibal_set_error(-EINVAL, "%s is not for %s, whose mode is %s: use %s", call,
			      ibal_obj_name(cq), mode_names[cq->mode],
			      cq->mode == IBAL_CQ_POLL ? "ibal_cq_poll" : "ibal_cq_process");
}

void ibal__adapter_cq_event(struct ibv_cq *cq)
{
	struct cq *state = cq->cq_context;

	test_hook(HOOK_CQ_EVENT, ibal_obj_handle(state));
	atomic_fetch_add_explicit(&state->notifications, 1, memory_order_relaxed);
	store_release(&state->armed, false);
	ibal_task_defer(&state->task);
}

static void raise_event(void *state, enum ibv_event_type type)
{
	struct cq *cq = state;

	if (type != IBV_EVENT_CQ_ERR)
		return;
	cq->broken = true;
	ibal__inbox_add(&cq->inbox, type, 0);
	ibal_task_defer(&cq->task);
}

static int teardown(void *state)
{
	struct cq *cq = state;
	int err = cq->native ? dev_provider(cq->dev)->destroy_cq(cq->native) : 0;

	err = ibal__dev_destroyed(cq->dev, err, "destroy the CQ");
	if (!err)
		ibal__target_remove(cq->dev, &cq->target);
	return err;
}

static void release(void *state)
{
	struct cq *cq = state;

	pthread_mutex_destroy(&cq->control);
	free(cq->places);
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct cq *cq = state;

	ibal_dump_string(dumper, "mode", mode_names[cq->mode]);
	ibal_dump_number(dumper, "size", cq->size);
	ibal_dump_number(dumper, "reserved", cq->reserved);
	ibal_dump_number(dumper, "delivered", cq->delivered);
}

const struct ibal_class ibal__cq_class = {
	.name = "cq",
	.size = sizeof(struct cq),
	.teardown = teardown,
	.release = release,
	.dump = dump,
};

static int configure(struct cq *cq, const struct ibal_cq_attr *attr)
{
	const struct dev *dev = cq->dev;
	int vectors = dev->adapter.context->num_comp_vectors, err;
	uint32_t size = attr->size;

	if ((size_t)attr->mode >= ARRAY_SIZE(mode_names))
		return ibal_set_error(-EINVAL, "cannot create the CQ: %d is no enum ibal_cq_mode",
				      (int)attr->mode);
	if (attr->comp_vector < 0 || (attr->comp_vector && attr->comp_vector >= vectors))
		return ibal_set_error(-EINVAL,
				      "cannot create the CQ on completion vector %d: %s has %d",
				      attr->comp_vector, dev_name(dev), vectors);
	err = ibal__dev_fit(dev, &size, DEFAULT_SIZE, dev->limits.max_cqe, "the CQ's size");
	cq->size = size;
	cq->mode = attr->mode;
	cq->comp_vector = attr->comp_vector;
	cq->overcommit = attr->overcommit;
	cq->on_notify = attr->on_notify;
	cq->on_event = attr->on_event;
	cq->tracing = ibal_log_enabled(cq, IBAL_LOG_TRACE);
	return err;
}

static int create_native(struct cq *cq)
{
	struct dev *dev = cq->dev;
	int err = ibal__target_add(dev, &cq->target, cq, raise_event);

	if (err)
		return err;
	err = dev_provider(dev)->create_cq(&dev->adapter, ibal__cq_native_size(dev, cq->size),
					   cq->comp_vector, cq->mode != IBAL_CQ_MANUAL, cq,
					   &cq->native);
	if (!err && cq->mode == IBAL_CQ_DISPATCH)
		ibal__cq_arm_device(cq, false);
	return ibal__dev_result(dev, err, "create a CQ");
}

int ibal_cq_create(ibal_dev_t dev, const struct ibal_cq_attr *attr, ibal_cq_t *cq)
{
	static const struct ibal_cq_attr defaults;
	void *state, *parent;
	struct cq *made;
	int err;

	if (!cq)
		return ibal__fail_null("ibal_cq_create", "cq");
	attr = attr ? attr : &defaults;
	err = ibal__child_new(&ibal__cq_class, dev.obj, &ibal__dev_class, &attr->obj, &state,
			      &parent);
	if (err)
		return err;
	made = state;
	made->dev = parent;
	pthread_mutex_init(&made->control, NULL);
	list_init(&made->ready);
	list_init(&made->eventful);
	list_init(&made->shares);
	ibal_task_init(&made->task, made, 0, ibal__cq_run, made);
	err = configure(made, attr);
	return ibal__child_finish(made, err ? err : create_native(made), &cq->obj);
}

static int fill_info(void *state, void *to)
{
	const struct cq *cq = state;

	*(struct ibal_cq_info *)to = (struct ibal_cq_info){
		.dev = { ibal_obj_handle(cq->dev) },
		.mode = cq->mode,
		.size = cq->size,
		.reserved = cq->reserved,
		.comp_vector = cq->comp_vector,
	};
	return 0;
}

int ibal_cq_get_info(ibal_cq_t cq, struct ibal_cq_info *info)
{
	return ibal__get(cq.obj, &ibal__cq_class, fill_info, info, "ibal_cq_get_info", "info");
}

static int fill_counters(void *state, void *to)
{
	const struct cq *cq = state;
	struct ibal_cq_counters *counters = to;

	/* From the last to grow to the first, so that none seems ahead of what it is a part of. */
	counters->delivered = cq->delivered;
	counters->stale_entries = cq->stale_entries;
	counters->entries = cq->entries;
	counters->notifications = cq->notifications;
	return 0;
}

int ibal_cq_get_counters(ibal_cq_t cq, struct ibal_cq_counters *counters)
{
	return ibal__get(cq.obj, &ibal__cq_class, fill_counters, counters, "ibal_cq_get_counters",
			 "counters");
}

struct ibv_cq *ibal_cq_native(ibal_cq_t cq)
{
	return ibal__native(cq.obj, &ibal__cq_class, offsetof(struct cq, native));
}
