/*
 * A QP that is linked to itself binds a window, writes through it and invalidates it, a few times.
 * Then the window, its MR and the QP are destroyed in any order, with a bind under way.
 */
#include <string.h>

#include "tools/stress/fabric.h"

#define SIZE 64
#define MAX_BINDS 6

struct trial {
	struct part *qp, *mr, *mw;
	uint32_t lkey, rkey;
	unsigned posted;
	atomic_uint returned, failures, parts;
	uint8_t memory[2 * SIZE]; /* what is written, then what the window shows */
};

struct part {
	struct node node;
	struct trial *trial;
};

static void finish_part(struct node *node)
{
	((struct part *)node)->trial->parts--;
}

static struct kind parts = { .name = "part", .size = sizeof(struct part), .finish = finish_part };

static void count(struct trial *trial, const struct ibv_wc *wc, int total)
{
	for (int i = 0; i < total; i++)
		trial->failures += wc[i].status != IBV_WC_SUCCESS;
	trial->returned += (unsigned)total;
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int total, void *context)
{
	struct part *part = callback_enter(context, qp.obj);

	count(part->trial, wc, total);
	callback_leave(&part->node);
}

static void on_reclaim(const struct ibv_wc *wc, int total, void *context)
{
	struct part *part = teardown_enter(context);

	count(part->trial, wc, total);
	teardown_leave(&part->node);
}

static struct part *new_part(struct trial *trial, struct ibal_obj_attr *attr, ibal_obj_t first,
			     ibal_obj_t second)
{
	struct part *part = node_new(&parts, attr);

	part->trial = trial;
	trial->parts++;
	if (node_needs(&part->node, first) && (!second || node_needs(&part->node, second)))
		return part;
	node_abandon(&part->node);
	return NULL;
}

static bool went_through(int err, const char *call)
{
	return (err != -ENOTCONN || nothing_may_end()) && succeeded(err, call);
}

static bool create_qp(struct trial *trial, ibal_pd_t pd, ibal_cq_t cq)
{
	struct ibal_qp_attr attr = { .send_cq = cq,
				     .cap = { .max_send_wr = 4, .max_recv_wr = 1 },
				     .port = (uint8_t)options.port,
				     .path = chosen_path(),
				     .on_completion = on_completion,
				     .on_reclaim = on_reclaim };
	struct part *qp = new_part(trial, &attr.obj, pd.obj, cq.obj);
	struct ibal_qp_addr addr;

	if (!qp ||
	    !node_born(&qp->node, ibal_qp_create(pd, &attr, &qp->node.handle.qp), "ibal_qp_create"))
		return false;
	trial->qp = qp;
	return succeeded(ibal_qp_get_addr(qp->node.handle.qp, &addr), "ibal_qp_get_addr") &&
	       went_through(ibal_qp_link(qp->node.handle.qp, &addr), "ibal_qp_link");
}

static bool create_mr(struct trial *trial, ibal_pd_t pd)
{
	struct ibal_mr_attr attr = { .addr = trial->memory,
				     .length = sizeof(trial->memory),
				     .access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND };
	struct part *mr = new_part(trial, &attr.obj, pd.obj, 0);

	if (!mr ||
	    !node_born(&mr->node, ibal_mr_create(pd, &attr, &mr->node.handle.mr), "ibal_mr_create"))
		return false;
	trial->mr = mr;
	return succeeded(ibal_mr_keys(mr->node.handle.mr, &trial->lkey, NULL), "ibal_mr_keys");
}

static bool create_mw(struct trial *trial)
{
	const ibal_qp_t qp = trial->qp->node.handle.qp;
	const ibal_mr_t mr = trial->mr->node.handle.mr;
	struct ibal_obj_attr attr = { 0 };
	struct part *mw = new_part(trial, &attr, qp.obj, mr.obj);

	if (!mw || !node_born(&mw->node, ibal_mw_create(qp, mr, &attr, &mw->node.handle.mw),
			      "ibal_mw_create"))
		return false;
	trial->mw = mw;
	trial->rkey = ibal_mw_native(mw->node.handle.mw)->rkey;
	return true;
}

/* The first half of the memory is the payload of any request that has one. */
static bool post(struct trial *trial, enum ibv_wr_opcode opcode)
{
	const uintptr_t shown = (uintptr_t)trial->memory + SIZE;
	struct ibv_sge sge = { (uintptr_t)trial->memory, SIZE, trial->lkey };
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_SEND_WITH_INV,
		.opcode = opcode,
		.invalidate_rkey = trial->rkey,
		.wr.rdma = { shown, trial->rkey },
	};

	if (opcode == IBV_WR_BIND_MW) {
		wr.bind_mw.mw = ibal_mw_native(trial->mw->node.handle.mw);
		wr.bind_mw.rkey = trial->rkey = ibv_inc_rkey(trial->rkey);
		wr.bind_mw.bind_info =
			(struct ibv_mw_bind_info){ ibal_mr_native(trial->mr->node.handle.mr), shown,
						   SIZE, IBV_ACCESS_REMOTE_WRITE };
	}
	if (!went_through(ibal_qp_post_send(trial->qp->node.handle.qp, &wr), "ibal_qp_post_send"))
		return false;
	trial->posted++;
	return true;
}

static bool all_succeed(const struct trial *trial)
{
	while (trial->returned < trial->posted)
		idle();
	return !trial->failures;
}

static bool invalidate(struct trial *trial)
{
	struct ibv_sge sge = { (uintptr_t)trial->memory + SIZE, SIZE, trial->lkey };
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	if (one_in(2))
		return post(trial, IBV_WR_LOCAL_INV);
	if (!went_through(ibal_qp_post_recv(trial->qp->node.handle.qp, &wr), "ibal_qp_post_recv"))
		return false;
	trial->posted++;
	return post(trial, IBV_WR_SEND_WITH_INV);
}

static bool write_once(struct trial *trial)
{
	memset(trial->memory, (int)random_below(UINT8_MAX) + 1, SIZE);
	memset(trial->memory + SIZE, 0, SIZE);
	if (!post(trial, IBV_WR_BIND_MW) || !post(trial, IBV_WR_RDMA_WRITE) || !all_succeed(trial))
		return false;
	if (memcmp(trial->memory, trial->memory + SIZE, SIZE) != 0)
		fail("a write through a window succeeded, and its bytes are not there");
	tally(TALLY_PAYLOADS, 1);
	return invalidate(trial) && all_succeed(trial);
}

static void use_window(struct trial *trial)
{
	for (unsigned left = 1 + random_below(MAX_BINDS); left; left--) {
		if (write_once(trial))
			continue;
		if (trial->failures && nothing_may_end())
			fail("a request for a window failed although nothing disturbed it");
		return;
	}
	if (!one_in(4)) {
		post(trial, IBV_WR_BIND_MW);
		return;
	}
	memset(trial->memory + SIZE, 0, SIZE);
	if (post(trial, IBV_WR_RDMA_WRITE))
		all_succeed(trial);
	if (trial->memory[SIZE])
		fail("a write went through a window that had been invalidated");
}

static void destroy_in_any_order(struct trial *trial)
{
	struct part *left[] = { trial->qp, trial->mr, trial->mw };

	for (unsigned size = COUNT_OF(left); size; size--) {
		const unsigned pick = random_below(size);
		struct part *part = left[pick];

		left[pick] = left[size - 1];
		if (part) {
			node_destroy(&part->node);
			node_put(&part->node);
		}
		if (one_in(2))
			idle();
	}
}

static void run_a_trial(void)
{
	const ibal_pd_t pd = { pd_pick() };
	struct cq *cq = pd.obj ? cq_create(IBAL_CQ_DISPATCH) : NULL;
	struct trial trial = { 0 };

	if (!cq) {
		idle();
		return;
	}
	if (create_qp(&trial, pd, cq->node.handle.cq) && create_mr(&trial, pd) && create_mw(&trial))
		use_window(&trial);
	destroy_in_any_order(&trial);
	while (trial.parts)
		idle();
	if (trial.returned != trial.posted)
		fail("%u requests for a window came back, of %u", trial.returned, trial.posted);
	tally(TALLY_REQUESTS, trial.posted);
	cq_destroy_and_wait(cq);
}

static const struct action actions[] = { { 1, run_a_trial }, { 0, NULL } };

SCENARIO(.name = "windows", .summary = "binds and invalidations, and destroys under a bound window",
	 .flags = NEEDS_WINDOWS | UNDISTURBED, .actions = actions);
