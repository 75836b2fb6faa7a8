/*
 * All that the library's own classes use beyond <ibal/class.h>. Code outside al/core/ includes no
 * other header of the core. Nothing here lets a class do what a user's class cannot:
 *
 *  - gate.h has ibal_pin_as(), ibal_callback_begin() and ibal_unpin() as inline functions, for the
 *    data path;
 *  - error.h has the error messages that many calls share;
 *  - an instance's class lets a call check that a handle is an ibal_t.
 */
#ifndef AL_CORE_CLASS_EXT_H
#define AL_CORE_CLASS_EXT_H

#include <ibal/class.h>

#include "al/core/error.h"
#include "al/core/gate.h"

extern const struct ibal_class ibal__instance_class;

#endif
