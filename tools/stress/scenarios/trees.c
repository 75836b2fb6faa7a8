/* The core alone: plain objects with parents, owners, references between them, and many pins. */
#include "tools/stress/node.h"

/* More than a thread's record holds, so that some pins are counted ones. */
#define MAX_NESTED_PINS 40

static struct kind objects = {
	.name = "object",
	.size = sizeof(struct node),
	.table_size = MAX_TABLE_SIZE,
	.limit = 512,
};

static void create(void)
{
	ibal_obj_t parent = one_in(4) ? 0 : table_pick(&objects);
	struct ibal_obj_attr attr = { .owner = one_in(4) ? table_pick(&objects) : 0 };
	struct node *node;

	if (!table_has_room(&objects))
		return;
	if (!parent)
		parent = world.al.obj;
	node = node_new(&objects, &attr);
	/* Half of the time the parents are not held, and may die in the middle of the call. */
	if (one_in(2) &&
	    (!node_needs(node, parent) || (attr.owner && !node_needs(node, attr.owner)))) {
		node_abandon(node);
		return;
	}
	if (!node_born(node, ibal_obj_create(parent, &attr, &node->handle.obj), "ibal_obj_create"))
		return;
	if (one_in(4))
		node_keep(node, table_pick(&objects));
	table_add(node);
	node_put(node);
}

static void use(struct node *node)
{
	static _Thread_local unsigned nested, wanted;

	node_check(node);
	if (!nested)
		wanted = one_in(32) ? MAX_NESTED_PINS : random_below(3);
	if (nested < wanted) {
		nested++;
		table_with(&objects, use);
		nested--;
	} else if (one_in(128)) {
		yield_or_sleep();
	}
}

static void hold(void)
{
	table_with(&objects, use);
}

static void destroy(void)
{
	if (one_in(2))
		destroy_handle(table_pick(&objects));
	else
		table_with(&objects, one_in(4) ? node_destroy_ancestor : node_destroy);
}

static void look(void)
{
	if (one_in(16))
		dump_the_tree();
	try_a_dead_handle();
}

static const struct action actions[] = {
	{ 30, create }, { 40, hold }, { 5, destroy }, { 1, look }, { 0, NULL },
};

SCENARIO(.name = "trees", .summary = "plain objects: parents, owners, references and pins",
	 .actions = actions);
