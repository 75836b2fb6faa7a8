/* Which callbacks a thread is inside. */
#include "al/core/instance.h"

static _Thread_local struct callback_frame *innermost;

void ibal__frame_push(struct callback_frame *frame, const struct instance *instance, bool in_pass)
{
	*frame = (struct callback_frame){ innermost, instance, in_pass };
	innermost = frame;
}

void ibal__frame_pop(const struct callback_frame *frame)
{
	innermost = frame->outer;
}

bool ibal__in_any_callback(void)
{
	return innermost != NULL;
}

bool ibal__called_from(const struct instance *instance)
{
	for (const struct callback_frame *frame = innermost; frame; frame = frame->outer) {
		if (frame->instance == instance)
			return true;
	}
	return false;
}

bool ibal__in_pass_of(const struct instance *instance)
{
	return innermost && innermost->instance == instance && innermost->in_pass;
}
