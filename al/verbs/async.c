#include "al/verbs/async.h"

#include <string.h>

#include "al/core/class_ext.h"
#include "al/verbs/dev.h"

static struct inbox_event inbox_remove(struct inbox *inbox, unsigned index)
{
	struct inbox_event event = inbox->events[index];
	unsigned count = load_relaxed(&inbox->count) - 1U;

	memmove(&inbox->events[index], &inbox->events[index + 1], (count - index) * sizeof(event));
	store_relaxed(&inbox->count, (uint8_t)count);
	return event;
}

void ibal__inbox_add(struct inbox *inbox, enum ibv_event_type type, uint8_t port)
{
	struct inbox_event event = { (uint8_t)type, port };
	unsigned index = 0, count;

	lock_acquire(&inbox->lock);
	count = load_relaxed(&inbox->count);
	while (index < count && memcmp(&inbox->events[index], &event, sizeof(event)) != 0)
		index++;
	if (index < count || count == INBOX_SIZE) {
		inbox_remove(inbox, index % INBOX_SIZE);
		count--;
	}
	inbox->events[count] = event;
	store_relaxed(&inbox->count, (uint8_t)(count + 1));
	lock_release(&inbox->lock);
}

void ibal__inbox_deliver(struct inbox *inbox, void *state, ibal_event_fn *on_event)
{
	/* Whoever adds one meanwhile also asks for another call. */
	for (unsigned left = load_relaxed(&inbox->count); left; left--) {
		struct ibal_event event = { .type = IBAL_EVENT_VERBS };
		struct inbox_event first;

		lock_acquire(&inbox->lock);
		first = inbox_remove(inbox, 0);
		lock_release(&inbox->lock);
		event.verbs = (enum ibv_event_type)first.type;
		event.port = first.port;
		ibal_log(state, IBAL_LOG_INFO, "event: %s", ibv_event_type_str(event.verbs));
		ibal__event_deliver(state, on_event, &event);
	}
}

void ibal__event_deliver(void *state, ibal_event_fn *on_event, const struct ibal_event *event)
{
	ibal_obj_t handle = ibal_obj_handle(state);

	if (!on_event || !gate_admit(handle))
		return;
	on_event(handle, event, ibal_obj_context(state));
	gate_unpin(handle);
}

int ibal__target_add(struct dev *dev, struct target *target, void *state,
		     void (*raise)(void *state, enum ibv_event_type type))
{
	int err;

	pthread_mutex_lock(&dev->lock);
	err = ibal__dev_check(dev);
	if (!err) {
		target->state = state;
		target->raise = raise;
		ibal__hash_add(&dev->by_state, &target->node, (uintptr_t)state);
		list_append(&dev->targets, &target->link);
	}
	pthread_mutex_unlock(&dev->lock);
	return err;
}

void ibal__target_remove(struct dev *dev, struct target *target)
{
	if (!target->state)
		return;
	pthread_mutex_lock(&dev->lock);
	ibal__hash_remove(&dev->by_state, &target->node);
	list_remove(&target->link);
	target->state = NULL;
	pthread_mutex_unlock(&dev->lock);
}

void ibal__adapter_lost(struct adapter *adapter)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);

	pthread_mutex_lock(&dev->lock);
	if (!atomic_exchange(&dev->lost, true)) {
		ibal_task_defer(&dev->task);
		for (const struct list *at = dev->targets.next; at != &dev->targets;
		     at = at->next) {
			const struct target *target = container_of(at, struct target, link);

			target->raise(target->state, IBV_EVENT_DEVICE_FATAL);
		}
	}
	pthread_mutex_unlock(&dev->lock);
}

void ibal__adapter_queued_cq_event(struct adapter *adapter, struct ibv_cq *cq)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);

	/* A lost device gets no new target, so nothing else can have the address of the state. */
	pthread_mutex_lock(&dev->lock);
	if (!dev->lost || hash_find(&dev->by_state, (uintptr_t)cq->cq_context))
		ibal__adapter_cq_event(cq);
	pthread_mutex_unlock(&dev->lock);
}

/* A host's own objects have contexts of any value, so look it up before trusting it. */
static int raise_on(struct dev *dev, const void *context, enum ibv_event_type type)
{
	const struct hash_node *node;

	pthread_mutex_lock(&dev->lock);
	node = hash_find(&dev->by_state, (uintptr_t)context);
	if (node) {
		const struct target *target = container_of(node, struct target, node);

		target->raise(target->state, type);
	}
	pthread_mutex_unlock(&dev->lock);
	return node ? 0 : -ENOENT;
}

int ibal__adapter_async_event(struct adapter *adapter, const struct ibv_async_event *event)
{
	struct dev *dev = container_of(adapter, struct dev, adapter);
	enum ibv_event_type type = event->event_type;

	switch (type) {
	case IBV_EVENT_CQ_ERR:
		return raise_on(dev, event->element.cq ? event->element.cq->cq_context : NULL,
				type);
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_PATH_MIG:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return raise_on(dev, event->element.qp ? event->element.qp->qp_context : NULL,
				type);
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return raise_on(dev, event->element.srq ? event->element.srq->srq_context : NULL,
				type);
	case IBV_EVENT_WQ_FATAL:
		return -ENOENT;
	case IBV_EVENT_DEVICE_FATAL:
		ibal__adapter_lost(adapter);
		return 0;
	default:
		ibal__inbox_add(&dev->inbox, type, (uint8_t)event->element.port_num);
		ibal_task_defer(&dev->task);
		return 0;
	}
}

int ibal_dev_feed_event(ibal_dev_t dev, const struct ibv_async_event *event)
{
	int err;
	struct dev *state = gate_enter(dev.obj, &ibal__dev_class, &err);

	if (!state)
		return err;
	if (!event)
		err = ibal__fail_null("ibal_dev_feed_event", "event");
	else if (ibal__adapter_async_event(&state->adapter, event))
		err = ibal_set_error(-ENOENT, "the event (%s) is not about an object of %s",
				     ibv_event_type_str(event->event_type), ibal_obj_name(state));
	gate_unpin(dev.obj);
	return err;
}
