/* The errors that many calls share. Each sets ibal_last_error() and returns the error. */
#ifndef AL_CORE_ERROR_H
#define AL_CORE_ERROR_H

#include <errno.h>

#include <ibal/class.h>

#define ERROR_SIZE 512

/*
 * For errors that are frequent in a busy program: stores the format, and formats the message only
 * if ibal_last_error() is called. The format must be static, and takes up to two uintmax_t.
 */
void ibal__set_error_lazily(const char *format, uintmax_t first, uintmax_t second);
void ibal__set_error_handle(ibal_obj_t handle);
void ibal__set_error_class(const void *state, const struct ibal_class *wanted);

static inline int ibal__fail_with(int err, const char *format, uintmax_t first, uintmax_t second)
{
	ibal__set_error_lazily(format, first, second);
	return err;
}

/* -EBADF for zero, else -ESTALE. */
static inline int ibal__fail_handle(ibal_obj_t handle)
{
	ibal__set_error_handle(handle);
	return handle ? -ESTALE : -EBADF;
}

static inline int ibal__fail_class(const void *state, const struct ibal_class *wanted)
{
	ibal__set_error_class(state, wanted);
	return -EBADF;
}

static inline int ibal__fail_null(const char *call, const char *argument)
{
	ibal_set_error(-EINVAL, "%s needs \"%s\", which is NULL", call, argument);
	return -EINVAL;
}

/* strerror() for -errno, plus advice if there is any. Valid until the thread calls this again. */
const char *ibal__strerror(int err);

#endif
