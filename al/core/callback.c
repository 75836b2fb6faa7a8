/*
 * Each thread stores copies of its frames here, not pointers into its stack: a callback can exit by
 * longjmp, or its fiber's stack can be freed. Fibers can also end frames in any order.
 */
#include "al/core/callback.h"

#include <stddef.h>

#define MOST_FRAMES 16

static _Thread_local struct {
	struct callback_frame at[MOST_FRAMES];
	size_t count;
	size_t overflow; /* frames that did not fit in the array */
} frames;

struct callback_frame ibal__frame_enter(struct instance *instance, bool in_pass)
{
	struct callback_frame frame = { instance, in_pass };

	if (frames.count < MOST_FRAMES)
		frames.at[frames.count++] = frame;
	else
		frames.overflow++;
	return frame;
}

void ibal__frame_leave(const struct callback_frame *frame)
{
	for (size_t i = frames.count; i--;) {
		if (frames.at[i].instance != frame->instance ||
		    frames.at[i].in_pass != frame->in_pass)
			continue;
		while (++i < frames.count)
			frames.at[i - 1] = frames.at[i];
		frames.count--;
		return;
	}
	frames.overflow -= frames.overflow > 0;
}

bool ibal__in_any_callback(void)
{
	return frames.count || frames.overflow;
}

bool ibal__called_from(const struct instance *instance)
{
	for (size_t i = 0; i < frames.count; i++) {
		if (frames.at[i].instance == instance)
			return true;
	}
	return false;
}

bool ibal__in_pass_of(const struct instance *instance)
{
	return frames.count && !frames.overflow &&
	       frames.at[frames.count - 1].instance == instance &&
	       frames.at[frames.count - 1].in_pass;
}

void ibal__frames_each_pass(void (*fn)(struct instance *instance))
{
	for (size_t i = 0; i < frames.count; i++) {
		if (frames.at[i].in_pass)
			fn(frames.at[i].instance);
	}
}

void ibal__frames_forget(void)
{
	frames.count = 0;
	frames.overflow = 0;
}
