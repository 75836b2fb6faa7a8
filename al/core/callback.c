/*
 * A thread keeps its frames by value. A callback can end by longjmp, or lose its stack with a
 * fiber, so nothing may point into the stack; and fibers can end their frames in any order.
 */
#include "al/core/callback.h"

#include <stddef.h>

#define MOST_FRAMES 16

static _Thread_local struct {
	struct callback_frame at[MOST_FRAMES];
	size_t count;
	size_t unnoted; /* frames that had no room */
} frames;

struct callback_frame ibal__frame_enter(struct instance *instance, bool in_pass)
{
	struct callback_frame frame = { instance, in_pass };

	if (frames.count < MOST_FRAMES)
		frames.at[frames.count++] = frame;
	else
		frames.unnoted++;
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
	frames.unnoted -= frames.unnoted > 0;
}

bool ibal__in_any_callback(void)
{
	return frames.count || frames.unnoted;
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
	return frames.count && !frames.unnoted &&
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
	frames.unnoted = 0;
}
