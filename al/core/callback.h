/* Which callbacks a thread is inside. */
#ifndef AL_CORE_CALLBACK_H
#define AL_CORE_CALLBACK_H

#include <stdbool.h>

struct instance;

/* A region of code in which the library calls, or may call, the user. */
struct callback_frame {
	struct instance *instance;
	bool in_pass;
};

/* The end of the error message for a call that is refused inside a callback. */
#define CALLBACK_LEFT_OPEN "a callback that was left by longjmp, or by a fiber switch, still counts"

/* Keep the result in a variable with ON_EXIT(ibal__frame_leave). */
struct callback_frame ibal__frame_enter(struct instance *instance, bool in_pass);
void ibal__frame_leave(const struct callback_frame *frame);

bool ibal__in_any_callback(void);
bool ibal__called_from(const struct instance *instance);
/* Whether the thread's innermost frame is a pass of this instance's dispatcher. */
bool ibal__in_pass_of(const struct instance *instance);

/* For fork(): calls fn for each instance whose dispatcher pass this thread is inside. */
void ibal__frames_each_pass(void (*fn)(struct instance *instance));
void ibal__frames_forget(void);

#endif
