/* The core, against a model that knows the result of every call and when each callback is due. */
#include "tests/property/game.h"

#include <poll.h>

#define NODES 48
#define MOVES 300

struct node {
	ibal_obj_t obj;
	struct node *parent, *owner;
	unsigned refs, pins;
	bool closing, closed, destroying, destroyed;
};

/* The first is the instance. Dead ones stay, so that their handles go on being used. */
static struct node nodes[NODES];
static unsigned node_count, pins_held, callback_depth;
static ibal_t al;

static void any_move(void);

static struct node *any_node(void)
{
	unsigned reach = roll(4) && node_count > 6 ? 6 : node_count;

	return &nodes[node_count - 1 - roll(reach)];
}

/* Dependents come after what they depend on, so one pass reaches them all. */
static void model_destroy(struct node *target)
{
	target->closing = true;
	for (struct node *node = target + 1; node < nodes + node_count; node++)
		node->closing |= node->parent->closing || (node->owner && node->owner->closing);
}

static bool may_be_destroyed(const struct node *target)
{
	for (const struct node *node = target + 1; node < nodes + node_count; node++)
		if (!node->destroyed && (node->parent == target || node->owner == target))
			return false;
	return target->closed && !target->refs;
}

static void inject(void)
{
	callback_depth++;
	while (!roll(3))
		any_move();
	callback_depth--;
}

static void on_closing(void *context)
{
	struct node *node = context;

	expect(node->closing && !node->closed && !node->pins && !callback_depth);
	inject();
	node->closed = true;
}

static void on_destroyed(void *context)
{
	struct node *node = context;

	expect(may_be_destroyed(node) && !node->destroying && !callback_depth);
	node->destroying = true;
	inject();
	node->destroyed = true;
}

static struct ibal_obj_attr attr_of(struct node *node)
{
	return (struct ibal_obj_attr){ .context = node,
				       .owner = node->owner ? node->owner->obj : 0,
				       .on_closing = on_closing,
				       .on_destroyed = on_destroyed };
}

static void create(void)
{
	struct node *node = &nodes[node_count];
	struct ibal_obj_attr attr;
	bool stale;

	if (node_count == NODES)
		return;
	*node = (struct node){ .parent = roll(3) ? any_node() : nodes };
	node->owner = roll(3) ? NULL : any_node();
	attr = attr_of(node);
	stale = node->parent->closing || (node->owner && node->owner->closing);
	expect_eq(ibal_obj_create(node->parent->obj, &attr, &node->obj), stale ? -ESTALE : 0);
	for (unsigned i = 0; i < node_count; i++)
		expect(nodes[i].obj != node->obj);
	node_count += !stale;
}

static void tryget(void)
{
	struct node *node = any_node();
	void *context = NULL;

	expect_eq(ibal_tryget(node->obj, &context), node->closing ? -ESTALE : 0);
	expect(node->closing || context == node);
	node->refs += !node->closing;
}

static void put_node(struct node *node)
{
	int err = ibal_put(node->obj);

	expect(node->refs ? !err : err == -EINVAL || (node->closing && err == -ESTALE));
	node->refs -= !err;
}

static void pin(void)
{
	struct node *node = any_node();
	bool works = !node->closing || node->pins;
	void *context = NULL;

	expect_eq(ibal_pin(node->obj, &context), works ? 0 : -ESTALE);
	expect(!works || context == node);
	node->pins += works;
	pins_held += works;
}

static void unpin_node(struct node *node)
{
	expect_eq(ibal_unpin(node->obj), node->pins ? 0 : -EINVAL);
	pins_held -= node->pins > 0;
	node->pins -= node->pins > 0;
}

static void put(void)
{
	put_node(any_node());
}

static void unpin(void)
{
	unpin_node(any_node());
}

static void unpin_all(void)
{
	for (unsigned i = 0; i < node_count; i++)
		while (nodes[i].pins)
			unpin_node(&nodes[i]);
}

static void destroy(void)
{
	struct node *node = any_node();

	if (node == nodes)
		return;
	expect_eq(ibal_destroy(node->obj), node->closing ? -ESTALE : 0);
	model_destroy(node);
}

static void destroy_wait(void)
{
	struct node *node = any_node();
	int err;

	if (node == nodes)
		return;
	if (pins_held || callback_depth) {
		expect_eq(ibal_destroy_wait(node->obj, 0), node->destroyed ? 0 : -EDEADLK);
		return;
	}
	model_destroy(node);
	err = ibal_destroy_wait(node->obj, 0);
	expect_eq(err, node->destroyed ? 0 : -ETIMEDOUT);
}

static void get_instance(void)
{
	const struct node *node = any_node();
	bool works = !node->closing || node->pins;
	ibal_t found = { 0 };

	expect_eq(ibal_obj_get_instance(node->obj, &found), works ? 0 : -ESTALE);
	expect(!works || found.obj == al.obj);
}

static bool is_issued(ibal_obj_t obj)
{
	for (unsigned i = 0; i < node_count; i++)
		if (nodes[i].obj == obj)
			return true;
	return false;
}

static void expect_refusal(int err)
{
	expect(err == -ESTALE || err == -EBADF);
}

static void use_a_made_up_handle(void)
{
	ibal_obj_t obj = roll(8) ? any_node()->obj ^ UINT64_C(1) << roll(64) : 0, made;

	if (is_issued(obj))
		return;
	expect_refusal(ibal_tryget(obj, NULL));
	expect_refusal(ibal_pin(obj, NULL));
	expect_refusal(ibal_put(obj));
	expect_refusal(ibal_destroy(obj));
	expect_refusal(ibal_obj_create(obj, NULL, &made));
	expect(ibal_unpin(obj) < 0);
}

static void use_a_handle_of_the_wrong_type(void)
{
	const struct node *node = any_node();

	if (node == nodes || node->closing)
		return;
	expect_eq(ibal_fd((ibal_t){ node->obj }), -EBADF);
	expect_eq(ibal_progress((ibal_t){ node->obj }, 0), -EBADF);
	expect_eq(ibal_close((ibal_t){ node->obj }, 0), -EBADF);
}

/* By way of the descriptor, so that a lost wake-up leaves a callback overdue. */
static void dispatch(void)
{
	struct pollfd entry = { .fd = ibal_fd(al), .events = POLLIN };

	if (callback_depth) {
		expect_eq(ibal_progress(al, 0), -EDEADLK);
		return;
	}
	while (poll(&entry, 1, 0) > 0)
		expect(ibal_progress(al, 0) >= 0);
	for (const struct node *node = nodes; node < nodes + node_count; node++) {
		expect_eq(node->closed, node->closing && !node->pins);
		expect_eq(node->destroyed, may_be_destroyed(node));
	}
}

static void any_move(void)
{
	static const struct move moves[] = {
		MOVE(create, 6),
		MOVE(tryget, 3),
		MOVE(put, 6),
		MOVE(pin, 3),
		MOVE(unpin, 4),
		MOVE(unpin_all, 1),
		MOVE(destroy, 2),
		MOVE(destroy_wait, 1),
		MOVE(get_instance, 1),
		MOVE(use_a_made_up_handle, 1),
		MOVE(use_a_handle_of_the_wrong_type, 1),
		MOVE(dispatch, 3),
	};

	make_move(moves, ARRAY_SIZE(moves));
}

static void game(void)
{
	struct ibal_attr attr = { .counted_pins = !roll(3) };

	nodes[0] = (struct node){ 0 };
	node_count = 1;
	attr.obj = attr_of(nodes);
	expect_eq(ibal_open(&attr, &al), 0);
	nodes[0].obj = al.obj;
	for (unsigned i = 0; i < MOVES; i++)
		any_move();
	expect_eq(ibal_destroy(al.obj), 0);
	model_destroy(nodes);
	unpin_all();
	for (unsigned i = 0; i < node_count; i++)
		while (nodes[i].refs)
			put_node(&nodes[i]);
	expect_eq(ibal_close(al, 10000), 0);
	expect(nodes[0].destroyed);
}

TEST(random_calls_on_objects_give_what_the_model_says)
{
	play(game, 2000);
}
