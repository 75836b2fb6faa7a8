/*
 * The lifetime checks. The counters are relaxed on purpose: where one must be visible to another
 * thread, the library must provide the ordering, and a sanitizer should notice if it does not.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/node.h"

#define ALIVE UINT64_C(0x616c697665212121)

static atomic_uint nodes;
static _Thread_local unsigned depth;

static unsigned up(atomic_uint *count)
{
	return atomic_fetch_add_explicit(count, 1, memory_order_relaxed);
}

static void down(atomic_uint *count)
{
	atomic_fetch_sub_explicit(count, 1, memory_order_relaxed);
}

static unsigned peek(const atomic_uint *count)
{
	return atomic_load_explicit(count, memory_order_relaxed);
}

static unsigned this_thread(void)
{
	static _Thread_local unsigned id;
	static atomic_uint threads;

	if (!id)
		id = up(&threads) + 1;
	return id;
}

static void require(const struct node *node, bool holds, const char *otherwise)
{
	if (!holds)
		fail("%s %#llx: %s", node->kind->name, (unsigned long long)node->handle.obj,
		     otherwise);
}

bool at_top_level(void)
{
	return !depth;
}

void *node_check(void *context)
{
	const struct node *node = context;

	if (!node || node->magic != ALIVE)
		fail("the library handed out the dead context %p", context);
	require(node, !world.closed, "still in use after ibal_close() returned");
	return context;
}

static struct node *check_whole(void *context, ibal_obj_t obj)
{
	struct node *node = node_check(context);

	require(node, node->handle.obj == obj, "its context came with another handle");
	for (unsigned i = 0; i < node->parent_count; i++)
		node_check(node->parents[i]);
	return node;
}

static void disown(struct node *node)
{
	if (atomic_fetch_sub(&node->owners, 1) > 1)
		return;
	explicit_bzero(node, sizeof(*node));
	free(node);
}

static void finish(struct node *node)
{
	if (node->kind->finish)
		node->kind->finish(node);
	for (unsigned i = 0; i < node->parent_count; i++)
		down(&node->parents[i]->dependents);
	down(&node->kind->population);
	down(&nodes);
	node->magic = 0;
}

void *teardown_enter(void *context)
{
	struct node *node = node_check(context);

	require(node, node->closing, "on_reclaim or on_destroyed came before on_closing");
	require(node, !atomic_exchange(&node->in_teardown_callback, true),
		"two of its teardown callbacks overlap");
	require(node, !peek(&node->callbacks), "teardown began during one of its callbacks");
	require(node, !peek(&node->pins), "teardown began under a pin");
	depth++;
	return node;
}

void teardown_leave(struct node *node)
{
	depth--;
	node->in_teardown_callback = false;
}

static void on_closing(void *context)
{
	struct node *node = node_check(context);

	require(node, !atomic_exchange(&node->closing, true), "on_closing ran twice");
	teardown_enter(node);
	expect(ibal_pin(node->handle.obj, NULL), -ESTALE, "a pin in on_closing");
	node_drop_kept(node);
	inject_action();
	teardown_leave(node);
}

static void on_destroyed(void *context)
{
	struct node *node = teardown_enter(context);

	check_whole(node, node->handle.obj);
	require(node, !peek(&node->references), "on_destroyed ran under a reference");
	require(node, !peek(&node->dependents), "on_destroyed ran before a dependent's");
	table_remove(node->kind, node->handle.obj);
	remember_dead(node->handle.obj);
	inject_action();
	finish(node);
	disown(node);
	depth--;
	tally(TALLY_OBJECTS, 1);
}

void *node_new(struct kind *kind, struct ibal_obj_attr *attr)
{
	struct node *node = allocate(kind->size);

	node->magic = ALIVE;
	node->kind = kind;
	atomic_init(&node->owners, 2);
	up(&kind->population);
	up(&nodes);
	attr->context = node;
	attr->on_closing = on_closing;
	attr->on_destroyed = on_destroyed;
	return node;
}

void *node_needs(struct node *node, ibal_obj_t parent)
{
	struct node *found = node_get(parent);

	if (found) {
		up(&found->dependents);
		node->parents[node->parent_count++] = found;
	}
	return found;
}

static void put_parents(const struct node *node)
{
	for (unsigned i = 0; i < node->parent_count; i++)
		node_put(node->parents[i]);
}

void node_abandon(struct node *node)
{
	require(node, !node->closing, "a failed creation called back");
	finish(node);
	put_parents(node);
	free(node);
}

bool node_born(struct node *node, int result, const char *call)
{
	bool held;

	if (!succeeded(result, call)) {
		node_abandon(node);
		return false;
	}
	held = node_get(node->handle.obj);
	put_parents(node);
	disown(node);
	return held;
}

void *node_get(ibal_obj_t obj)
{
	struct node *node;
	void *context;

	if (!obj || !succeeded(ibal_tryget(obj, &context), "ibal_tryget"))
		return NULL;
	node = check_whole(context, obj);
	up(&node->references);
	return node;
}

void node_put(struct node *node)
{
	check_whole(node, node->handle.obj);
	down(&node->references);
	expect(ibal_put(node->handle.obj), 0, "ibal_put");
}

bool node_keep(struct node *node, ibal_obj_t obj)
{
	bool kept;

	/*
	 * The pin delays on_closing until "kept" is set, so that on_closing drops that reference.
	 */
	if (!succeeded(ibal_pin(node->handle.obj, NULL), "ibal_pin"))
		return false;
	node->kept = node_get(obj);
	kept = node->kept;
	expect(ibal_unpin(node->handle.obj), 0, "ibal_unpin");
	return kept;
}

void node_drop_kept(struct node *node)
{
	struct node *kept = atomic_exchange(&node->kept, NULL);

	if (kept)
		node_put(kept);
}

bool node_with_pin(ibal_obj_t obj, void (*use)(struct node *node))
{
	struct node *node;
	void *context;

	if (!obj || !succeeded(ibal_pin(obj, &context), "ibal_pin"))
		return false;
	node = check_whole(context, obj);
	up(&node->pins);
	depth++;
	use(node);
	depth--;
	require(check_whole(node, obj), !node->closing, "pinned, yet on_closing has run");
	down(&node->pins);
	expect(ibal_unpin(obj), 0, "ibal_unpin");
	return true;
}

bool node_with(ibal_obj_t obj, void (*use)(struct node *node))
{
	struct node *node;

	if (one_in(2))
		return node_with_pin(obj, use);
	node = node_get(obj);
	if (!node)
		return false;
	use(node);
	node_put(node);
	return true;
}

void *callback_enter(void *context, ibal_obj_t obj)
{
	struct node *node = check_whole(context, obj);

	up(&node->callbacks);
	require(node, !node->closing, "a callback ran after on_closing");
	/*
	 * Another thread may destroy the object after the callback is admitted. But if this thread
	 * destroyed it, that was earlier.
	 */
	require(node, peek(&node->destroyer) != this_thread(),
		"a callback was admitted after ibal_destroy() returned");
	depth++;
	return node;
}

void callback_leave(struct node *node)
{
	ibal_obj_t obj = node->handle.obj;

	if (ibal_tryget(obj, NULL))
		tally(TALLY_DESTROYS_IN_CALLBACK, 1);
	else
		expect(ibal_put(obj), 0, "ibal_put");
	expect(ibal_pin(obj, NULL), 0, "a pin on the handle of a running callback");
	expect(ibal_unpin(obj), 0, "ibal_unpin");
	require(check_whole(node, obj), !node->closing, "on_closing ran during a callback");
	depth--;
	down(&node->callbacks);
}

void *context_enter(void *context)
{
	depth++;
	return node_check(context);
}

void context_leave(struct node *node)
{
	node_check(node);
	depth--;
}

static void check_closing(struct node *node)
{
	atomic_store_explicit(&node->destroyer, this_thread(), memory_order_relaxed);
	expect(ibal_tryget(node->handle.obj, NULL), -ESTALE, "a try-get after ibal_destroy()");
	if (at_top_level())
		expect(ibal_pin(node->handle.obj, NULL), -ESTALE, "a pin after ibal_destroy()");
}

static bool win_destroy(struct node *node)
{
	if (!succeeded(ibal_destroy(node->handle.obj), "ibal_destroy"))
		return false;
	require(node, !up(&node->destroy_wins), "ibal_destroy() gave 0 twice");
	return true;
}

void node_destroy(struct node *node)
{
	win_destroy(node);
	check_closing(node);
}

void node_destroy_ancestor(struct node *node)
{
	struct node *ancestor = node;

	do {
		if (!ancestor->parent_count)
			break;
		ancestor = ancestor->parents[random_below(ancestor->parent_count)];
	} while (one_in(4));
	if (ancestor->handle.obj == world.dev.obj || ancestor->handle.obj == world.al.obj)
		ancestor = node;
	/* Only the caller whose ibal_destroy() gave 0 knows that all dependents are closing. */
	if (win_destroy(ancestor))
		check_closing(node);
}

void nodes_check_none_left(void)
{
	if (nodes)
		fail("%u objects of the closed instance never got on_destroyed", nodes);
}
