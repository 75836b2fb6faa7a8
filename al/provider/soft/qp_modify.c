/* The states and attributes of a QP, by the rules of ibv_modify_qp(3). There is no SQD or RESET. */
#include <errno.h>
#include <string.h>

#include "al/provider/soft/parts.h"

#define INIT_FIELDS (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY)
#define RTR_FIELDS                                                       \
	(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
	 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RTS_FIELDS                                                              \
	(IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | \
	 IBV_QP_MAX_QP_RD_ATOMIC)
#define RUNNING_FIELDS (IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_QKEY)

#define RELIABLE_FIELDS                                                                         \
	(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | \
	 IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
#define CONNECTED_FIELDS \
	(IBV_QP_ACCESS_FLAGS | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)

/* The fields that each type of QP lacks. */
static const int foreign_fields[] = {
	[IBV_QPT_RC] = IBV_QP_QKEY,
	[IBV_QPT_UC] = IBV_QP_QKEY | RELIABLE_FIELDS,
	[IBV_QPT_UD] = RELIABLE_FIELDS | CONNECTED_FIELDS,
};

#define MAX_RETRIES 7

static const struct {
	enum ibv_qp_state from, to;
	int required, optional;
} moves[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT, INIT_FIELDS, 0 },
	{ IBV_QPS_INIT, IBV_QPS_INIT, 0, INIT_FIELDS },
	{ IBV_QPS_INIT, IBV_QPS_RTR, RTR_FIELDS,
	  IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_QKEY },
	{ IBV_QPS_RTR, IBV_QPS_RTS, RTS_FIELDS, RUNNING_FIELDS },
	{ IBV_QPS_RTS, IBV_QPS_RTS, 0, RUNNING_FIELDS },
	{ IBV_QPS_SQE, IBV_QPS_RTS, 0, RUNNING_FIELDS },
	{ IBV_QPS_SQE, IBV_QPS_ERR, 0, 0 },
	{ IBV_QPS_INIT, IBV_QPS_ERR, 0, 0 },
	{ IBV_QPS_RTR, IBV_QPS_ERR, 0, 0 },
	{ IBV_QPS_RTS, IBV_QPS_ERR, 0, 0 },
	{ IBV_QPS_ERR, IBV_QPS_ERR, 0, 0 },
};

#define FIELD(bit, member)                                        \
	{                                                         \
		bit, offsetof(struct ibv_qp_attr, member),        \
			sizeof(((struct ibv_qp_attr *)0)->member) \
	}

static const struct {
	int bit;
	size_t offset, size;
} fields[] = {
	FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags),
	FIELD(IBV_QP_PKEY_INDEX, pkey_index),
	FIELD(IBV_QP_PORT, port_num),
	FIELD(IBV_QP_QKEY, qkey),
	FIELD(IBV_QP_AV, ah_attr),
	FIELD(IBV_QP_PATH_MTU, path_mtu),
	FIELD(IBV_QP_TIMEOUT, timeout),
	FIELD(IBV_QP_RETRY_CNT, retry_cnt),
	FIELD(IBV_QP_RNR_RETRY, rnr_retry),
	FIELD(IBV_QP_RQ_PSN, rq_psn),
	FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic),
	FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer),
	FIELD(IBV_QP_SQ_PSN, sq_psn),
	FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
	FIELD(IBV_QP_DEST_QPN, dest_qp_num),
};

static bool move_is_legal(const struct soft_qp *qp, enum ibv_qp_state to, int mask)
{
	const int own = ~foreign_fields[qp->ibv.qp_type];

	for (size_t i = 0; i < ARRAY_SIZE(moves); i++) {
		if (moves[i].from == qp->state && moves[i].to == to)
			return (mask & ~((moves[i].optional & own) | IBV_QP_STATE)) ==
			       (moves[i].required & own);
	}
	return false;
}

static bool path_is_legal(const struct ibv_qp_attr *attr)
{
	return soft_is_path(&attr->ah_attr) && attr->path_mtu >= IBV_MTU_256 &&
	       attr->path_mtu <= IBV_MTU_4096 && attr->dest_qp_num <= SOFT_24_BITS;
}

static bool values_are_legal(const struct ibv_qp_attr *attr, int mask)
{
	return attr->port_num == SOFT_PORT && attr->pkey_index == 0 &&
	       attr->timeout <= SOFT_MAX_TIMER_CODE && attr->min_rnr_timer <= SOFT_MAX_TIMER_CODE &&
	       attr->retry_cnt <= MAX_RETRIES && attr->rnr_retry <= MAX_RETRIES &&
	       attr->max_rd_atomic <= SOFT_MAX_RD_ATOMIC &&
	       attr->max_dest_rd_atomic <= SOFT_MAX_RD_ATOMIC &&
	       (!(mask & IBV_QP_AV) || path_is_legal(attr));
}

static int modify(struct soft_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->state;
	const bool links = to == IBV_QPS_RTR && !soft_is_unreliable(qp);
	struct ibv_qp_attr next = qp->attr;

	if (!move_is_legal(qp, to, mask))
		return -EINVAL;
	if ((mask & IBV_QP_CUR_STATE) && attr->cur_qp_state != qp->state)
		return -EINVAL;
	if (links && qp->transport != &ibal__soft_link_transport)
		return -EINVAL;
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		if (mask & fields[i].bit)
			memcpy((char *)&next + fields[i].offset,
			       (const char *)attr + fields[i].offset, fields[i].size);
	}
	if (!values_are_legal(&next, mask))
		return -EINVAL;
	next.sq_psn &= SOFT_24_BITS;
	next.rq_psn &= SOFT_24_BITS;
	if (links && ibal__soft_is_remote(qp->dev, &next.ah_attr.grh.dgid)) {
		int err = ibal__remote_link(qp, &next);

		if (err)
			return err;
	}
	qp->attr = next;
	if (qp->state == IBV_QPS_ERR)
		ibal__soft_qp_flush_again(qp);
	else if (to == IBV_QPS_ERR)
		ibal__soft_qp_fail(qp);
	else
		qp->state = to;
	return 0;
}

int ibal__soft_modify_qp(struct ibv_qp *native, const struct ibv_qp_attr *attr, int mask)
{
	struct soft_qp *qp = soft_qp_of(native);
	int err;

	ibal__soft_slow_call(qp->dev);
	soft_qp_lock(qp);
	err = soft_fault(qp->dev, IBAL_SOFT_MODIFY, &qp->rng);
	if (!err)
		err = modify(qp, attr, mask);
	if (!err)
		native->state = qp->state;
	soft_qp_unlock(qp);
	if (err || !(mask & IBV_QP_DEST_QPN) || soft_is_unreliable(qp))
		return err;
	if (qp->link.remote)
		ibal__soft_qp_start_driving(qp);
	else
		ibal__soft_link_join(qp, &attr->ah_attr.grh.dgid, attr->dest_qp_num);
	return 0;
}

int ibal__soft_query_qp(struct ibv_qp *native, struct ibv_qp_attr *attr)
{
	struct soft_qp *qp = soft_qp_of(native);

	soft_qp_lock(qp);
	*attr = qp->attr;
	attr->qp_state = qp->state;
	attr->cur_qp_state = qp->state;
	soft_qp_unlock(qp);
	return 0;
}
