/* Protection domains and memory regions. */
#include <stdlib.h>

#include "tools/stress/fabric.h"

static void finish_region(struct node *node)
{
	struct region *region = (struct region *)node;

	if (region->in_use)
		await_bare_polls();
	if (region->in_use)
		fail("mr %#llx was destroyed before the request that names it came back",
		     (unsigned long long)node->handle.obj);
	free(region->memory);
}

struct kind pds = { .name = "pd", .size = sizeof(struct node), .table_size = 2, .limit = 16 };
struct kind regions = {
	.name = "mr",
	.size = sizeof(struct region),
	.table_size = 8,
	.finish = finish_region,
};
static struct kind arenas = { .name = "mr", .size = sizeof(struct node) };

ibal_obj_t pd_pick(void)
{
	struct ibal_obj_attr attr = { 0 };
	struct node *node;

	if (table_has_room(&pds)) {
		node = node_new(&pds, &attr);
		if (!node_needs(node, world.dev.obj)) {
			node_abandon(node);
		} else if (node_born(node, ibal_pd_create(world.dev, &attr, &node->handle.pd),
				     "ibal_pd_create")) {
			table_add(node);
			node_put(node);
		}
	}
	return table_pick(&pds);
}

/* True if the caller has a reference. */
static bool create_mr(struct node *node, ibal_pd_t pd, const struct ibal_mr_attr *attr,
		      uint32_t *lkey, uint32_t *rkey)
{
	if (!node_needs(node, pd.obj) || (attr->obj.owner && !node_needs(node, attr->obj.owner))) {
		node_abandon(node);
		return false;
	}
	if (!node_born(node, ibal_mr_create(pd, attr, &node->handle.mr), "ibal_mr_create"))
		return false;
	if (succeeded(ibal_mr_keys(node->handle.mr, lkey, rkey), "ibal_mr_keys"))
		return true;
	node_destroy(node);
	node_put(node);
	return false;
}

bool memory_register(struct node *owner, ibal_pd_t pd, void *memory, size_t length, uint32_t *lkey,
		     uint32_t *rkey)
{
	struct ibal_mr_attr attr = {
		.obj.owner = owner->handle.obj,
		.addr = memory,
		.length = length,
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	};
	struct node *node = node_new(&arenas, &attr.obj);

	if (world.info.features & IBAL_DEV_ATOMICS)
		attr.access |= IBV_ACCESS_REMOTE_ATOMIC;
	if (!create_mr(node, pd, &attr, lkey, rkey))
		return false;
	node_put(node);
	return true;
}

struct region *region_create(ibal_pd_t pd, size_t length, uint32_t *lkey)
{
	/* On iWARP the target of a read must be open to remote writes. */
	struct ibal_mr_attr attr = {
		.length = length,
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
	};
	struct region *region = node_new(&regions, &attr.obj);

	region->memory = allocate(length);
	attr.addr = region->memory;
	return create_mr(&region->node, pd, &attr, lkey, NULL) ? region : NULL;
}

void region_let_go(struct region *region)
{
	if (one_in(2))
		node_destroy(&region->node);
	else
		table_add(&region->node);
	node_put(&region->node);
}

void destroy_an_mr(void)
{
	table_with(&regions, node_destroy);
}
