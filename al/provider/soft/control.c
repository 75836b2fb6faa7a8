/* The calls of <ibal/soft.h> that take a handle. Each reaches the device through its native. */
#include <errno.h>

#include "al/provider/soft/parts.h"

#define MAX_ERRNO 4095

/*
 * The caller has pinned obj; on failure this unpins it. context is NULL for a handle of the wrong
 * type.
 */
static int require_soft(ibal_obj_t obj, const struct ibv_context *context)
{
	if (context && context->ops.poll_cq == ibal__soft_poll_cq)
		return 0;
	ibal_unpin(obj);
	if (!context)
		return -EBADF;
	return ibal_set_error(
		-EOPNOTSUPP,
		"only the soft device can inject faults: open \"soft\" in place of this one");
}

static int pin_dev(ibal_obj_t obj, struct soft_dev **dev)
{
	struct ibv_context *native;
	int err = ibal_pin(obj, NULL);

	if (err)
		return err;
	native = ibal_dev_native((ibal_dev_t){ obj });
	*dev = soft_dev_of(native);
	return require_soft(obj, native);
}

static int pin_cq(ibal_obj_t obj, struct soft_cq **cq)
{
	struct ibv_cq *native;
	int err = ibal_pin(obj, NULL);

	if (err)
		return err;
	native = ibal_cq_native((ibal_cq_t){ obj });
	*cq = soft_cq_of(native);
	return require_soft(obj, native ? native->context : NULL);
}

static int pin_srq(ibal_obj_t obj, struct ibv_srq **srq)
{
	int err = ibal_pin(obj, NULL);

	if (err)
		return err;
	*srq = ibal_srq_native((ibal_srq_t){ obj });
	return require_soft(obj, *srq ? (*srq)->context : NULL);
}

static int pin_qp(ibal_obj_t obj, struct soft_qp **qp)
{
	struct ibv_qp *native;
	int err = ibal_pin(obj, NULL);

	if (err)
		return err;
	native = ibal_qp_native((ibal_qp_t){ obj });
	*qp = soft_qp_of(native);
	return require_soft(obj, native ? native->context : NULL);
}

int ibal_soft_get_info(ibal_dev_t dev, struct ibal_soft_info *info)
{
	struct soft_dev *soft;
	int err;

	if (!info)
		return ibal_set_error(-EINVAL, "cannot describe the soft device: info is NULL");
	err = pin_dev(dev.obj, &soft);
	if (err)
		return err;
	*info = (struct ibal_soft_info){
		.quirks = soft->config.quirks,
		.unit = (unsigned)soft->config.unit,
		.seed = soft->config.seed,
		.faults = soft->faults.count,
	};
	return ibal_unpin(dev.obj);
}

int ibal_soft_fail(ibal_dev_t dev, enum ibal_soft_call call, uint32_t nth, uint32_t times,
		   int error)
{
	struct soft_dev *soft;
	int err;

	if ((unsigned)call > IBAL_SOFT_DESTROY)
		return ibal_set_error(-EINVAL,
				      "cannot plan a fault: %d is not a valid enum ibal_soft_call",
				      (int)call);
	if (times && !nth)
		return ibal_set_error(-EINVAL, "cannot plan a fault: nth is 0, and counts from 1");
	if (times && (error >= 0 || error < -MAX_ERRNO))
		return ibal_set_error(-EINVAL, "cannot plan a fault: %d is not a -errno value",
				      error);
	err = pin_dev(dev.obj, &soft);
	if (err)
		return err;
	pthread_mutex_lock(&soft->faults.lock);
	soft->faults.plans[call] = (struct soft_plan){ nth - 1, times, error };
	pthread_mutex_unlock(&soft->faults.lock);
	soft->injecting = true;
	return ibal_unpin(dev.obj);
}

int ibal_soft_fail_randomly(ibal_dev_t dev, uint32_t one_in)
{
	struct soft_dev *soft;
	int err = pin_dev(dev.obj, &soft);

	if (err)
		return err;
	soft->faults.one_in = one_in;
	soft->injecting = true;
	return ibal_unpin(dev.obj);
}

static int fail_request(ibal_qp_t handle, enum soft_queue queue, uint32_t nth,
			enum ibv_wc_status status)
{
	struct soft_qp *qp;
	int err;

	if (!nth)
		return ibal_set_error(-EINVAL,
				      "cannot fail a request: nth is 0, and counts from 1");
	if (status == IBV_WC_SUCCESS || (unsigned)status > IBV_WC_GENERAL_ERR)
		return ibal_set_error(-EINVAL, "cannot fail a request: %d is not an error status",
				      (int)status);
	err = pin_qp(handle.obj, &qp);
	if (err)
		return err;
	qp->dev->injecting = true;
	soft_qp_lock(qp);
	qp->planned_errors[queue] = (struct soft_planned_error){ nth, status };
	if (qp->state == IBV_QPS_RTS)
		qp->transport->kick(qp);
	soft_qp_unlock(qp);
	return ibal_unpin(handle.obj);
}

int ibal_soft_fail_send(ibal_qp_t qp, uint32_t nth, enum ibv_wc_status status)
{
	return fail_request(qp, SOFT_SENDS, nth, status);
}

int ibal_soft_fail_recv(ibal_qp_t qp, uint32_t nth, enum ibv_wc_status status)
{
	return fail_request(qp, SOFT_RECVS, nth, status);
}

int ibal_soft_hold_cq(ibal_cq_t cq)
{
	struct soft_cq *soft;
	int err = pin_cq(cq.obj, &soft);

	if (err)
		return err;
	ibal__soft_cq_hold(soft);
	return ibal_unpin(cq.obj);
}

int ibal_soft_release_cq(ibal_cq_t cq)
{
	struct soft_cq *soft;
	uint32_t count;
	int err = pin_cq(cq.obj, &soft);

	if (err)
		return err;
	count = ibal__soft_cq_release(soft);
	ibal_unpin(cq.obj);
	return (int)count;
}

static int raise_on_qp(ibal_obj_t obj, enum ibv_event_type type, bool fatal)
{
	struct soft_qp *qp;
	int err = pin_qp(obj, &qp);

	if (err)
		return err;
	soft_qp_lock(qp);
	ibal__soft_qp_raise(qp, type);
	if (fatal)
		ibal__soft_qp_fail(qp);
	soft_qp_unlock(qp);
	return ibal_unpin(obj);
}

static int raise_on_cq(ibal_obj_t obj, struct ibv_async_event *event)
{
	struct soft_cq *cq;
	int err = pin_cq(obj, &cq);

	if (err)
		return err;
	event->element.cq = &cq->ibv;
	adapter_async_event(cq->dev->adapter, event);
	return ibal_unpin(obj);
}

static int raise_on_srq(ibal_obj_t obj, struct ibv_async_event *event)
{
	int err = pin_srq(obj, &event->element.srq);

	if (err)
		return err;
	adapter_async_event(soft_dev_of(event->element.srq->context)->adapter, event);
	return ibal_unpin(obj);
}

static int raise_on_dev(ibal_obj_t obj, struct ibv_async_event *event)
{
	struct soft_dev *dev;
	int err = pin_dev(obj, &dev);

	if (err)
		return err;
	event->element.port_num = SOFT_PORT;
	if (event->event_type == IBV_EVENT_DEVICE_FATAL)
		ibal__soft_dev_lose(dev);
	else
		adapter_async_event(dev->adapter, event);
	return ibal_unpin(obj);
}

int ibal_soft_raise(ibal_obj_t obj, enum ibv_event_type type)
{
	struct ibv_async_event event = { .event_type = type };

	switch (type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		return raise_on_qp(obj, type, true);
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_PATH_MIG:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return raise_on_qp(obj, type, false);
	case IBV_EVENT_CQ_ERR:
		return raise_on_cq(obj, &event);
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return raise_on_srq(obj, &event);
	case IBV_EVENT_DEVICE_FATAL:
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_LID_CHANGE:
	case IBV_EVENT_PKEY_CHANGE:
	case IBV_EVENT_SM_CHANGE:
	case IBV_EVENT_CLIENT_REREGISTER:
	case IBV_EVENT_GID_CHANGE:
		return raise_on_dev(obj, &event);
	default:
		return ibal_set_error(
			-EINVAL, "cannot raise event %d: it is not about a device, CQ, SRQ or QP",
			(int)type);
	}
}

int ibal_soft_cut(ibal_qp_t qp)
{
	struct soft_qp *soft;
	int err = pin_qp(qp.obj, &soft);

	if (err)
		return err;
	soft_qp_lock(soft);
	ibal__soft_link_cut(soft);
	soft_qp_unlock(soft);
	return ibal_unpin(qp.obj);
}

int ibal_soft_unplug(ibal_dev_t dev)
{
	struct soft_dev *soft;
	int err = pin_dev(dev.obj, &soft);

	if (err)
		return err;
	ibal__soft_unplug(soft);
	return ibal_unpin(dev.obj);
}
