/* Describes what a closing object is waiting for. */
#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"

static const char *plural(unsigned count)
{
	return count == 1 ? "" : "s";
}

unsigned ibal__object_pins(const struct object *object)
{
	return ibal__records_count(object->instance->pin_mode, object->handle) +
	       atomic_load(&object->slot->pins) + pins_of_starting_threads(object);
}

static bool is_counted(const struct edge *edge)
{
	return edge < edge->child->edges + edge->child->counted_edges;
}

static const struct object *name_dependent(const struct object *object, bool counted_only,
					   char *text, size_t size)
{
	struct object *named = NULL;

	/*
	 * A dependent in its teardown hook is usually waiting for a sibling, as an MR does for a
	 * QP. So prefer to name any other dependent.
	 */
	for (const struct list *at = object->dependents.next;
	     at != &object->dependents && (!named || named->step == STEP_HOOK); at = at->next) {
		const struct edge *edge = edge_of(at);

		if ((!counted_only || is_counted(edge)) &&
		    (!named || edge->child->step != STEP_HOOK))
			named = edge->child;
	}
	if (named)
		snprintf(text, size, "its dependent %s", ibal_obj_name(object_state(named)));
	return named;
}

static const struct object *name_holders(const struct object *object, char *text, size_t size)
{
	const char *hint = object->slot->cls->reference_hint;
	unsigned count = slot_refs(object->slot);

	if (!count)
		return name_dependent(object, true, text, size);
	snprintf(text, size, "%u reference%s (%s)%s", count, plural(count),
		 hint ? hint : "a missing ibal_put?",
		 object->step == STEP_PINS ? ", and first its turn in the dispatcher" : "");
	return NULL;
}

static void explain_hook(const struct object *object, char *text, size_t size)
{
	const struct retry *retry = object_retry(object);

	if (retry->error)
		snprintf(text, size, "a retry of its teardown, which has failed %u time%s: %s",
			 retry->failures, plural(retry->failures), ibal__strerror(retry->error));
	else
		snprintf(text, size, "%s", retry->what ? retry->what : "its teardown hook");
}

const struct object *ibal__object_explain(const struct object *object, char *text, size_t size)
{
	unsigned count;

	snprintf(text, size, "its turn in the dispatcher");
	switch ((enum step)object->step) {
	case STEP_NEW:
	case STEP_LIVE:
		snprintf(text, size, "its creating call to end");
		break;
	case STEP_PINS:
		count = ibal__object_pins(object);
		if (count)
			snprintf(text, size,
				 "%u pin%s (a call, a callback, or a missing ibal_unpin)", count,
				 plural(count));
		else if (object->instance->fencing.refused)
			snprintf(
				text, size,
				"membarrier(), which is refused along with its fallbacks (use counted_pins)");
		else
			/* The dispatcher has yet to get to it, but these would block it anyway. */
			return name_holders(object, text, size);
		break;
	case STEP_HOLDERS:
		if (!object->busy)
			return name_holders(object, text, size);
		snprintf(text, size, "its on_closing to return");
		break;
	case STEP_TASKS:
		if (object->running)
			snprintf(text, size, "a task to return");
		break;
	case STEP_HOOK:
		explain_hook(object, text, size);
		break;
	case STEP_DEPENDENTS:
		return name_dependent(object, false, text, size);
	case STEP_DEAD:
		snprintf(text, size, "%s",
			 object->instance->phase == INSTANCE_OPEN ? "its on_destroyed to return"
								  : "ibal_close");
		break;
	}
	return NULL;
}
