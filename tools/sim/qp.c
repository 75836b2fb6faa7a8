/* The commands of uverbs for QPs. */
#include <stdlib.h>

#include "tools/sim/object.h"

#define UNSUPPORTED_FIELDS \
	(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | IBV_QP_RATE_LIMIT)

/* The fields that struct ibv_qp_attr, the modify command and the query's response all have. */
#define COPY_ATTRIBUTES(to, from)                                                                  \
	((to)->qkey = (from)->qkey, (to)->rq_psn = (from)->rq_psn, (to)->sq_psn = (from)->sq_psn,  \
	 (to)->dest_qp_num = (from)->dest_qp_num, (to)->qp_access_flags = (from)->qp_access_flags, \
	 (to)->pkey_index = (from)->pkey_index, (to)->qp_state = (from)->qp_state,                 \
	 (to)->cur_qp_state = (from)->cur_qp_state, (to)->path_mtu = (from)->path_mtu,             \
	 (to)->max_rd_atomic = (from)->max_rd_atomic,                                              \
	 (to)->max_dest_rd_atomic = (from)->max_dest_rd_atomic,                                    \
	 (to)->min_rnr_timer = (from)->min_rnr_timer, (to)->port_num = (from)->port_num,           \
	 (to)->timeout = (from)->timeout, (to)->retry_cnt = (from)->retry_cnt,                     \
	 (to)->rnr_retry = (from)->rnr_retry)

/* Likewise for struct ibv_qp_cap, the create command and two responses. */
#define COPY_CAPACITIES(to, from)                                                              \
	((to)->max_send_wr = (from)->max_send_wr, (to)->max_recv_wr = (from)->max_recv_wr,     \
	 (to)->max_send_sge = (from)->max_send_sge, (to)->max_recv_sge = (from)->max_recv_sge, \
	 (to)->max_inline_data = (from)->max_inline_data)

struct group {
	struct list node;
	union ibv_gid gid;
	uint16_t lid;
};

static int alloc_ring(struct qp *qp)
{
	const struct ibv_qp_cap *cap = &qp->attr.cap;
	const uint32_t count = round_up_pow2(cap->max_send_wr + 1);
	const uint32_t size = round_up_pow2(sizeof(struct rxe_send_wqe) + cap->max_inline_data);

	qp->ring = calloc(1, sizeof(*qp->ring) + (size_t)count * size);
	if (!qp->ring)
		return -ENOMEM;
	qp->ring->log2_elem_size = (uint32_t)__builtin_ctz(size);
	qp->ring->index_mask = count - 1;
	return 0;
}

static int create_native(struct qp *qp)
{
	struct ibv_qp *native;
	const int err = device_create_qp(qp->object.parents[0]->native, &qp->attr,
					 &qp->object.target, &native);

	if (!err)
		qp->object.native = native;
	return err;
}

/* Retries, since an injected fault is transient. */
static void insist_on_destroy(struct qp *qp)
{
	while (device_destroy_qp(qp->object.native) == -EBUSY)
		;
	qp->object.native = NULL;
}

static int build(struct qp *qp, const struct ib_uverbs_ex_create_qp *request)
{
	struct ibv_qp_cap *cap = &qp->attr.cap;
	int err;

	qp->object.target.user_handle = request->user_handle;
	qp->signals_all = request->sq_sig_all;
	qp->attr.qp_type = (enum ibv_qp_type)request->qp_type;
	list_init(&qp->groups);
	COPY_CAPACITIES(cap, request);
	/* As on rxe, the room for SGEs also takes inline data. */
	cap->max_inline_data =
		max_u32(cap->max_inline_data, cap->max_send_sge * sizeof(struct ibv_sge));
	if (request->is_srq)
		cap->max_recv_wr = cap->max_recv_sge = 0;
	err = create_native(qp);
	if (err)
		return err;
	qp->qp_num = ((struct ibv_qp *)qp->object.native)->qp_num;
	err = alloc_ring(qp);
	if (err)
		insist_on_destroy(qp);
	return err;
}

static int create(const struct call *call, const struct ib_uverbs_ex_create_qp *request)
{
	struct object *pd = object_find(call->context, OBJECT_PD, request->pd_handle);
	struct cq *sends = object_find(call->context, OBJECT_CQ, request->send_cq_handle);
	struct cq *receives = object_find(call->context, OBJECT_CQ, request->recv_cq_handle);
	struct object *srq = request->is_srq
				     ? object_find(call->context, OBJECT_SRQ, request->srq_handle)
				     : NULL;
	struct rxe_create_qp_resp *queues = call->driver_response;
	struct ib_uverbs_create_qp_resp *response = call->response;
	struct qp *qp;
	int err;

	if (request->qp_type < IBV_QPT_RC || request->qp_type > IBV_QPT_UD || request->comp_mask ||
	    request->create_flags)
		return -EOPNOTSUPP;
	if (!pd || !sends || !receives || (request->is_srq && !srq))
		return -EINVAL;
	qp = object_new(call->context, OBJECT_QP, sizeof(*qp));
	if (!qp)
		return -ENOMEM;
	object_depend(&qp->object, pd);
	object_depend(&qp->object, &sends->object);
	object_depend(&qp->object, &receives->object);
	qp->attr.send_cq = sends->object.native;
	qp->attr.recv_cq = receives->object.native;
	if (srq) {
		object_depend(&qp->object, srq);
		qp->attr.srq = srq->native;
	}
	err = object_finish(&qp->object, build(qp, request));
	if (err)
		return err;
	data_path_take_extended_cq(sends);
	data_path_take_extended_cq(receives);
	response->qp_handle = qp->object.handle;
	response->qpn = qp->qp_num;
	COPY_CAPACITIES(response, &qp->attr.cap);
	queues->sq_mi.offset = (uintptr_t)qp->ring;
	return 0;
}

int qp_create(const struct call *call)
{
	const struct ib_uverbs_create_qp *request = call->request;
	struct ib_uverbs_ex_create_qp extended = { 0 };

	/* It starts with the same fields. */
	memcpy(&extended, &request->user_handle, offsetof(struct ib_uverbs_ex_create_qp, reserved));
	return create(call, &extended);
}

int qp_create_extended(const struct call *call)
{
	struct ib_uverbs_ex_create_qp_resp *response = call->response;

	response->response_length = sizeof(*response);
	return create(call, call->request);
}

static int set_membership(const struct qp *qp, const struct group *group, bool member)
{
	const struct provider *provider = sim_adapter->provider;

	if (!qp->object.native)
		return member ? -EINVAL : 0;
	return (member ? provider->attach_mcast : provider->detach_mcast)(qp->object.native,
									  &group->gid, group->lid);
}

static int attach_all(const struct qp *qp)
{
	int err = 0;

	for (struct list *node = qp->groups.next; !err && node != &qp->groups; node = node->next)
		err = set_membership(qp, container_of(node, struct group, node), true);
	return err;
}

static void detach_all(const struct qp *qp)
{
	for (struct list *node = qp->groups.next; node != &qp->groups; node = node->next) {
		while (set_membership(qp, container_of(node, struct group, node), false) == -EBUSY)
			;
	}
}

/*
 * The soft device has no transition to RESET, so the QP is replaced by a new one with the same
 * number.
 */
static int reset(struct qp *qp)
{
	int err;

	if (qp->object.native) {
		detach_all(qp);
		insist_on_destroy(qp);
	}
	device_reissue_qp_num(qp->qp_num);
	err = create_native(qp);
	device_reissue_qp_num(0);
	if (err)
		return err;
	if (((struct ibv_qp *)qp->object.native)->qp_num != qp->qp_num) {
		insist_on_destroy(qp);
		return -ENOMEM;
	}
	return attach_all(qp);
}

static struct ibv_ah_attr import_path(const struct ib_uverbs_qp_dest *from)
{
	struct ibv_ah_attr path = {
		.grh = { .flow_label = from->flow_label,
			 .sgid_index = from->sgid_index,
			 .hop_limit = from->hop_limit,
			 .traffic_class = from->traffic_class },
		.is_global = from->is_global,
		.port_num = from->port_num,
	};

	memcpy(&path.grh.dgid, from->dgid, sizeof(from->dgid));
	return path;
}

int qp_modify(const struct call *call)
{
	const struct ib_uverbs_modify_qp *request = call->request;
	struct qp *qp = object_find(call->context, OBJECT_QP, request->qp_handle);
	struct ibv_qp_attr attr = { .ah_attr = import_path(&request->dest) };
	const int mask = (int)request->attr_mask;
	int err;

	if (!qp)
		return -EINVAL;
	COPY_ATTRIBUTES(&attr, request);
	if ((mask & UNSUPPORTED_FIELDS) || ((mask & IBV_QP_STATE) && attr.qp_state == IBV_QPS_SQD))
		return -EOPNOTSUPP;
	if (mask == IBV_QP_STATE && attr.qp_state == IBV_QPS_RESET) {
		pthread_mutex_lock(&qp->object.lock);
		err = reset(qp);
		pthread_mutex_unlock(&qp->object.lock);
		return err;
	}
	if (!qp->object.native || ((mask & IBV_QP_AV) && device_route(&attr.ah_attr)))
		return -EINVAL;
	err = sim_adapter->provider->modify_qp(qp->object.native, &attr, mask);
	if (!err && (mask & IBV_QP_AV))
		qp->path = request->dest;
	return err;
}

int qp_query(const struct call *call)
{
	const struct ib_uverbs_query_qp *request = call->request;
	const struct qp *qp = object_find(call->context, OBJECT_QP, request->qp_handle);
	struct ib_uverbs_query_qp_resp *response = call->response;
	struct ibv_qp_attr attr;
	int err;

	if (!qp || !qp->object.native)
		return -EINVAL;
	err = sim_adapter->provider->query_qp(qp->object.native, &attr);
	if (err)
		return err;
	COPY_ATTRIBUTES(response, &attr);
	COPY_CAPACITIES(response, &qp->attr.cap);
	response->dest = qp->path;
	response->sq_sig_all = qp->signals_all;
	return 0;
}

static struct group *find_group(const struct qp *qp, const struct group *like)
{
	for (struct list *node = qp->groups.next; node != &qp->groups; node = node->next) {
		struct group *group = container_of(node, struct group, node);

		if (!memcmp(group->gid.raw, like->gid.raw, sizeof(like->gid.raw)))
			return group;
	}
	return NULL;
}

/* The two commands have the same fields. */
static int change_membership(const struct call *call, bool member)
{
	const struct ib_uverbs_attach_mcast *request = call->request;
	struct qp *qp = object_find(call->context, OBJECT_QP, request->qp_handle);
	struct group asked = { .lid = request->mlid }, *group;
	int err;

	if (!qp)
		return -EINVAL;
	memcpy(asked.gid.raw, request->gid, sizeof(request->gid));
	device_localize(&asked.gid);
	group = find_group(qp, &asked);
	if (member == (group != NULL))
		return member ? 0 : -EINVAL;
	if (member) {
		group = malloc(sizeof(*group));
		if (!group)
			return -ENOMEM;
		*group = asked;
		list_append(&qp->groups, &group->node);
	}
	err = set_membership(qp, group, member);
	if (member == (err != 0)) {
		list_remove(&group->node);
		free(group);
	}
	return err;
}

int qp_attach(const struct call *call)
{
	return change_membership(call, true);
}

int qp_detach(const struct call *call)
{
	return change_membership(call, false);
}

void qp_leave_groups(struct qp *qp)
{
	detach_all(qp);
	for (struct list *node = list_pop(&qp->groups); node; node = list_pop(&qp->groups))
		free(container_of(node, struct group, node));
}

int qp_release(struct qp *qp)
{
	int err = list_empty(&qp->groups) ? 0 : -EBUSY;

	if (!err && qp->object.native)
		err = device_destroy_qp(qp->object.native);
	if (err != -EBUSY)
		free(qp->ring);
	return err;
}
