/* ibal_pin() and ibal_unpin() as a main program has them. The explorer's world is a shared object.
 */
#ifndef TESTS_EXPLORE_INLINE_PIN_H
#define TESTS_EXPLORE_INLINE_PIN_H

#include <ibal/obj.h>

int inline_pin(ibal_obj_t obj, void **context);
int inline_unpin(ibal_obj_t obj);

#endif
