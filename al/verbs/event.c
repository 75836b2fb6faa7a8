#include "al/verbs/event.h"

#include <inttypes.h>
#include <string.h>

#include "al/verbs/object.h"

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

void ibal__inbox_deliver(struct inbox *inbox, unsigned most, void *state, ibal_event_fn *on_event)
{
	/* A thread that adds an event meanwhile also schedules another call. */
	for (unsigned left = min_u32(load_relaxed(&inbox->count), most); left; left--) {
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
	const ibal_obj_t handle = ibal_obj_handle(state);

	if (on_event && gate_admit(handle)) {
		const ibal_obj_t pinned ON_EXIT(unpin_on_exit) = handle;

		on_event(pinned, event, ibal_obj_context(state));
	}
}

COLD void ibal__trace_completions(const void *state, const struct ibv_wc *wc, const uint64_t *addrs,
				  int count)
{
	for (int i = 0; i < count; i++)
		ibal__trace(
			state,
			"%s is back: id %#" PRIx64 ", address %#" PRIx64 ", length %u, QP %u: %s",
			wc[i].opcode & IBV_WC_RECV ? "receive" : "send", (uint64_t)wc[i].wr_id,
			addrs[i], wc[i].byte_len, wc[i].qp_num, ibv_wc_status_str(wc[i].status));
}
