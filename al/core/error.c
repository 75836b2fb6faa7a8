/* Error messages, log lines, and the object names that appear in them. */
#include "al/core/error.h"

#include <stdarg.h>
#include <string.h>

#include "al/core/instance.h"
#include "complib/text.h"

#define LABELS 5
#define LABEL_SIZE 128
#define NAME_SIZE 96

struct messages {
	const char *lazy_format; /* if set, the message has yet to be formatted from it */
	uintmax_t lazy_args[2];
	char last_error[ERROR_SIZE];
	char reason[LABEL_SIZE];
	char labels[LABELS][LABEL_SIZE];
	unsigned next_label;
};

static _Thread_local struct messages messages;

const char *ibal_last_error(void)
{
	if (messages.lazy_format) {
		snprintf(messages.last_error, sizeof(messages.last_error), messages.lazy_format,
			 messages.lazy_args[0], messages.lazy_args[1]);
		messages.lazy_format = NULL;
	}
	return messages.last_error[0] ? messages.last_error : "no call has failed on this thread";
}

int ibal_set_error(int err, const char *format, ...)
{
	char raw[2 * ERROR_SIZE];
	va_list args;

	va_start(args, format);
	vsnprintf(raw, sizeof(raw), format, args);
	va_end(args);
	ibal__text_escape(messages.last_error, sizeof(messages.last_error), raw, TEXT_LINE);
	messages.lazy_format = NULL;
	return err;
}

void ibal__set_error_lazily(const char *format, uintmax_t first, uintmax_t second)
{
	messages.lazy_format = format;
	messages.lazy_args[0] = first;
	messages.lazy_args[1] = second;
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
	ibal_set_error(-EBADF, "the handle names %s, but this call needs one of type %s",
		       ibal_obj_name(state), wanted->name);
}

const char *ibal__strerror(int err)
{
	char buffer[LABEL_SIZE / 2];

	snprintf(messages.reason, sizeof(messages.reason), "%s%s",
		 strerror_r(-err, buffer, sizeof(buffer)),
		 err == -EMFILE ? " (raise the limit with ulimit -n)" : "");
	return messages.reason;
}

const char *ibal_obj_name(const void *state)
{
	const struct object *object = object_of(state);
	const char *kind = object->slot->cls->name;
	char *label = messages.labels[messages.next_label++ % LABELS];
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
