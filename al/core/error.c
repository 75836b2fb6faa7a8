/* The words that the library says: errors, log lines and the names in them. */
#include "al/core/error.h"

#include <stdarg.h>
#include <string.h>

#include "al/core/instance.h"
#include "complib/text.h"

#define LABELS 5
#define LABEL_SIZE 128
#define NAME_SIZE 96

struct words {
	const char *lazy_format; /* if set, the sentence has yet to be made from it */
	uintmax_t lazy_figures[2];
	char sentence[ERROR_SIZE];
	char reason[LABEL_SIZE];
	char labels[LABELS][LABEL_SIZE];
	unsigned next_label;
};

static _Thread_local struct words words;

const char *ibal_last_error(void)
{
	if (words.lazy_format) {
		snprintf(words.sentence, sizeof(words.sentence), words.lazy_format,
			 words.lazy_figures[0], words.lazy_figures[1]);
		words.lazy_format = NULL;
	}
	return words.sentence[0] ? words.sentence : "no call has failed on this thread";
}

int ibal_set_error(int err, const char *format, ...)
{
	char raw[2 * ERROR_SIZE];
	va_list args;

	va_start(args, format);
	vsnprintf(raw, sizeof(raw), format, args);
	va_end(args);
	ibal__text_escape(words.sentence, sizeof(words.sentence), raw, TEXT_LINE);
	words.lazy_format = NULL;
	return err;
}

void ibal__set_error_lazily(const char *format, uintmax_t first, uintmax_t second)
{
	words.lazy_format = format;
	words.lazy_figures[0] = first;
	words.lazy_figures[1] = second;
}

void ibal__set_error_handle(ibal_obj_t handle)
{
	ibal__set_error_lazily(
		handle ? "handle %#jx is stale: its object is closing or gone, or was never made in this process"
		       : "the handle is 0, which names no object: pass one that a creating call has stored",
		handle, 0);
}

void ibal__set_error_class(const void *state, const struct ibal_class *wanted)
{
	ibal_set_error(-EBADF, "the handle names %s, and this call needs one of type %s",
		       ibal_obj_name(state), wanted->name);
}

const char *ibal__strerror(int err)
{
	char buffer[LABEL_SIZE / 2];

	snprintf(words.reason, sizeof(words.reason), "%s%s",
		 strerror_r(-err, buffer, sizeof(buffer)),
		 err == -EMFILE ? " (raise the limit with ulimit -n)" : "");
	return words.reason;
}

const char *ibal_obj_name(const void *state)
{
	const struct object *object = object_of(state);
	const char *kind = object->slot->cls->name;
	char *label = words.labels[words.next_label++ % LABELS];
	char name[NAME_SIZE];

	if (object->named) {
		ibal__text_escape(name, sizeof(name), object_name(object), TEXT_QUOTED);
		snprintf(label, LABEL_SIZE, "%.24s \"%s\"", kind, name);
	} else {
		snprintf(label, LABEL_SIZE, "%.24s %#jx", kind, (uintmax_t)object->handle);
	}
	return label;
}

bool ibal_log_enabled(const void *state, enum ibal_log_level level)
{
	const struct instance *instance = object_of(state)->instance;

	return instance->on_log && level <= load_relaxed(&instance->log_level);
}

static void call_on_log(struct instance *instance, enum ibal_log_level level, const char *line)
{
	struct callback_frame frame ON_EXIT(ibal__frame_leave) = ibal__frame_enter(instance, false);

	instance->on_log(level, line, instance->context);
}

static __attribute__((format(printf, 3, 0))) void
log_line(const void *state, enum ibal_log_level level, const char *format, va_list args)
{
	char message[ERROR_SIZE + LABEL_SIZE], raw[2 * ERROR_SIZE], line[2 * ERROR_SIZE];

	vsnprintf(message, sizeof(message), format, args);
	snprintf(raw, sizeof(raw), "%s: %s", ibal_obj_name(state), message);
	ibal__text_escape(line, sizeof(line), raw, TEXT_LINE);
	call_on_log(object_of(state)->instance, level, line);
}

void ibal_log(const void *state, enum ibal_log_level level, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	if (ibal_log_enabled(state, level))
		log_line(state, level, format, args);
	va_end(args);
}

void ibal__trace(const void *state, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	if (object_of(state)->instance->on_log)
		log_line(state, IBAL_LOG_TRACE, format, args);
	va_end(args);
}
