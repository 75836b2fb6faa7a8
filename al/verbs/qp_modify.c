/* Changing a QP's state. */
#include "al/core/class_ext.h"
#include "al/verbs/qp.h"

static bool is_iwarp(const struct qp *qp)
{
	return qp->dev->adapter.info.transport == IBV_TRANSPORT_IWARP;
}

int ibal__qp_init_native(struct qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = qp->port,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
	};
	int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

	if (qp->dev->adapter.info.features & IBAL_DEV_ATOMICS)
		attr.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
	if (!is_iwarp(qp))
		mask |= IBV_QP_PKEY_INDEX;
	return ibal__dev_result(qp->dev, dev_provider(qp->dev)->modify_qp(qp->native, &attr, mask),
				"move the QP to INIT");
}

int ibal__qp_check_fresh(const struct qp *qp)
{
	int err = ibal__qp_check_not_ended(qp);

	if (err || !qp->claimed)
		return err;
	return ibal_set_error(-EISCONN, "%s has been linked or connected already: make another",
			      ibal_obj_name(qp));
}

/* Under the control mutex. */
static int change(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	/* On iWARP, rdma_init_qp_attr() gives RTS with an empty mask. */
	const bool moves =
		(mask & IBV_QP_STATE) || (!mask && is_iwarp(qp) && attr->qp_state == IBV_QPS_RTS);
	const bool to_rts = moves && attr->qp_state == IBV_QPS_RTS;
	int err = ibal__qp_check_not_ended(qp);

	if (err)
		return err;
	if (moves && qp->connection && !qp->sq.open)
		return ibal__qp_check_fresh(qp);
	/* On iWARP, the kernel moves the QP to RTS as it connects, and nobody else may. */
	if (!to_rts || !is_iwarp(qp))
		err = dev_provider(qp->dev)->modify_qp(qp->native, attr, mask);
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses to modify %s with the mask %#x: see ibv_modify_qp(3) for what each step needs",
			dev_name(qp->dev), ibal_obj_name(qp), (unsigned)mask);
	if (err)
		return ibal__dev_result(qp->dev, err, "modify the QP");
	qp->claimed |= moves && attr->qp_state != IBV_QPS_INIT;
	if (to_rts)
		ibal__qp_open_sends(qp);
	return 0;
}

static int modify(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	int err;

	if (mask & IBV_QP_CAP)
		return ibal_set_error(-EINVAL, "cannot change the sizes of %s: make another QP",
				      ibal_obj_name(qp));
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET)
		return ibal_set_error(-EINVAL,
				      "cannot reset %s, which would lose requests: make another QP",
				      ibal_obj_name(qp));
	if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_ERR) {
		ibal__qp_disconnect(qp);
		return 0;
	}
	pthread_mutex_lock(&qp->control);
	err = change(qp, attr, mask);
	pthread_mutex_unlock(&qp->control);
	return err;
}

int ibal_qp_modify(ibal_qp_t qp, const struct ibv_qp_attr *attr, int mask)
{
	void *state;
	int err = ibal_pin_as(qp.obj, &ibal__qp_class, &state);

	if (err)
		return err;
	err = attr ? modify(state, attr, mask) : ibal__fail_null("ibal_qp_modify", "attr");
	ibal_unpin(qp.obj);
	return err;
}
