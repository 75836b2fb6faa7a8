/* A file of its own, since the library's names for its structs clash with the fabric's. */
#include "tests/explore/scenarios/srq_mode.h"

#include "al/verbs/srq.h"
#include "tests/explore/scenarios/stage.h"

void srq_post_as_on_adapters(ibal_srq_t srq)
{
	void *state;

	require_ok(ibal_pin_as(srq.obj, &ibal__srq_class, &state));
	((struct srq *)state)->shared.loses_buffers = false;
	require_ok(ibal_unpin(srq.obj));
}
