/* Joining two QPs of this process, and what a round needs for that. */
#include "tools/stress/fabric.h"

#define USUAL_REGIONS 128

struct mix mix;

static ibal_obj_t pair_listener;

static void on_request(ibal_connreq_t request, const struct greeting *greeting)
{
	struct qp *qp = node_get(greeting->target);

	if (!qp || qp->node.kind != &qps || !greet_accept(qp, request, greeting))
		greet_reject(request, 0);
	if (qp)
		node_put(&qp->node);
}

static bool link_to(struct qp *qp, const struct ibal_qp_addr *peer)
{
	int err = ibal_qp_link(qp->node.handle.qp, peer);

	return !(options.faults && err == -ENOTCONN) && succeeded(err, "ibal_qp_link");
}

bool pair_join(struct qp *active, struct qp *passive)
{
	struct ibal_qp_addr first, second;

	active->is_active = true;
	active->partner = passive->node.handle.obj;
	passive->partner = active->node.handle.obj;
	if (pair_listener)
		return connect_to_listener(active, pair_listener,
					   (struct greeting){ .target = active->partner }, 0);
	if (!succeeded(ibal_qp_get_addr(active->node.handle.qp, &first), "ibal_qp_get_addr") ||
	    !succeeded(ibal_qp_get_addr(passive->node.handle.qp, &second), "ibal_qp_get_addr"))
		return false;
	qp_meet(active, &passive->own);
	qp_meet(passive, &active->own);
	return link_to(passive, &first) && link_to(active, &second);
}

void pairs_meet_by_address(void)
{
	struct listener *listener = listener_create(on_request);

	pair_listener = listener->node.handle.obj;
	node_put(&listener->node);
}

void fabric_begin(void)
{
	mix = (struct mix){
		.modes = 1U << IBAL_CQ_DISPATCH | 1U << IBAL_CQ_MANUAL | 1U << IBAL_CQ_POLL,
		.selective = 4,
		.lazy = 4,
		.lifespan = 400,
		.cascade = 8,
	};
	regions.limit = USUAL_REGIONS;
	pair_listener = 0;
	if ((world.scenario->flags & NEEDS_PAIRS) && !(world.info.features & IBAL_DEV_LINK))
		pairs_meet_by_address();
}
