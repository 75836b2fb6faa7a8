/* Legal but awkward actions, which are injected into any scenario. */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/node.h"

static _Atomic ibal_obj_t dead_handles[64];

void inject_action(void)
{
	static _Thread_local bool injecting;
	const struct scenario *scenario = world.scenario;

	if (injecting || world.over || !scenario || (scenario->flags & UNDISTURBED))
		return;
	injecting = true;
	if (one_in(64))
		yield_or_sleep();
	if (one_in(8))
		take_action(scenario->actions);
	if (!at_top_level() && one_in(256))
		expect(ibal_close(world.al, -1), -EDEADLK, "ibal_close() from a callback");
	injecting = false;
}

void destroy_handle(ibal_obj_t obj)
{
	int err;

	if (!obj)
		return;
	if (!at_top_level() || !one_in(8)) {
		succeeded(ibal_destroy(obj), "ibal_destroy");
		expect(ibal_tryget(obj, NULL), -ESTALE, "a try-get after ibal_destroy()");
		return;
	}
	/*
	 * Use a timeout: another worker may have a reference to this object while it waits for one
	 * that this worker references.
	 */
	err = ibal_destroy_wait(obj, (int)random_below(3));
	if (err != -ETIMEDOUT)
		expect(err, 0, "ibal_destroy_wait");
	expect(ibal_pin(obj, NULL), -ESTALE, "a pin after ibal_destroy_wait()");
}

void remember_dead(ibal_obj_t obj)
{
	atomic_store_explicit(&dead_handles[random_below(COUNT_OF(dead_handles))], obj,
			      memory_order_release);
}

/* Its slot may be in use again, by an object of any type in a later instance. */
void try_a_dead_handle(void)
{
	ibal_obj_t obj = dead_handles[random_below(COUNT_OF(dead_handles))], child;
	struct ibv_recv_wr wr = { 0 };
	int err;

	if (!obj)
		return;
	expect(ibal_tryget(obj, NULL), -ESTALE, "a try-get on a dead handle");
	expect(ibal_pin(obj, NULL), -ESTALE, "a pin on a dead handle");
	expect(ibal_destroy(obj), -ESTALE, "destroying a dead handle");
	expect(ibal_obj_create(obj, NULL, &child), -ESTALE, "creating under a dead handle");
	if (!ibal_unpin(obj))
		fail("an unpin of the dead handle %#llx succeeded", (unsigned long long)obj);
	err = ibal_qp_post_recv((ibal_qp_t){ obj }, &wr);
	if (err != -EBADF)
		expect(err, -ESTALE, "a post to a dead handle");
}

void dump_the_tree(void)
{
	size_t length;
	char *text;
	FILE *to = open_memstream(&text, &length);
	bool dumped;

	if (!to)
		fail("cannot open a stream in memory: %s", strerror(errno));
	dumped = succeeded(ibal_dump(world.al.obj, random_below(IBAL_DUMP_DOT + 1), to),
			   "ibal_dump");
	if (fclose(to) || (dumped && !length))
		fail("ibal_dump() succeeded and wrote nothing");
	free(text);
}
