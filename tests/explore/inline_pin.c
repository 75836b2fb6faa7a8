/* Built as the library is, so that the explorer sees the code that <ibal/obj.h> inlines. */
#include "tests/explore/inline_pin.h"

#include "al/core/gate.h"

int inline_pin(ibal_obj_t obj, void **context)
{
	return ibal__pin_first((struct ibal__record_head *)own_record(), obj, context);
}

int inline_unpin(ibal_obj_t obj)
{
	return ibal__unpin_first((struct ibal__record_head *)own_record(), obj);
}
