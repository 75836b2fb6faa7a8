#include "al/verbs/host_native.h"

/*
 * A call of create_native. The parent is pinned, so that a wait in the hook fails instead of
 * hanging.
 */
struct hook_call {
	ibal_obj_t parent;
	void *unfinished; /* the new object, until the hook has returned */
};

static int begin_call(const struct dev *dev, ibal_obj_t parent)
{
	if (dev->adapter.info.features & IBAL_DEV_SOFT)
		return ibal_set_error(
			-EOPNOTSUPP,
			"libibverbs cannot create objects on the soft device: leave create_native NULL there");
	if (!gate_admit(parent))
		return ibal__fail_handle(parent);
	/* Some drivers fail without setting errno. */
	errno = 0;
	return 0;
}

static void end_call(const struct hook_call *call)
{
	gate_unpin(call->parent);
	if (call->unfinished)
		ibal_obj_abort(call->unfinished);
}

/* For a hook that has just returned NULL. */
static int fail_declined(struct dev *dev, const char *action)
{
	return ibal__dev_pinned(dev, errno > 0 ? -errno : -EIO, action);
}

/* Whether the hook has returned a native that some other object may own, and will destroy. */
static bool belongs_to_another(struct dev *dev, const void *state, const struct ibv_context *device,
			       const void *context)
{
	return context != state &&
	       (device != dev->adapter.context || ibal__target_exists(dev, context));
}

static int fail_not_new(const char *kind)
{
	return ibal_set_error(
		-EINVAL,
		"create_native has returned a %s of another object or device: create a new one from its arguments",
		kind);
}

/* field is NULL if the hook has changed nothing that the library relies on. */
static int refuse_if_changed(const char *kind, const char *field)
{
	if (!field)
		return 0;
	return ibal_set_error(-EINVAL,
			      "create_native has changed the %s's %s, which the library relies on",
			      kind, field);
}

/* "asked" is the attributes as given to the hook, and "used" is what they were when it returned. */
static const char *changed_cq_field(const struct ibv_cq *native,
				    const struct ibv_cq_init_attr_ex *asked,
				    const struct ibv_cq_init_attr_ex *used)
{
	if (native->cq_context != asked->cq_context)
		return "cq_context";
	if (native->channel != asked->channel)
		return "channel";
	if (native->cqe < (int)asked->cqe)
		return "cqe";
	return asked->wc_flags & ~used->wc_flags ? "wc_flags" : NULL;
}

int ibal__host_create_cq(struct cq *cq, const struct ibal_cq_attr *attr, int size)
{
	struct ibv_cq_init_attr_ex used, asked = { .cqe = (uint32_t)size,
						   .cq_context = cq,
						   .comp_vector = (uint32_t)cq->comp_vector };
	struct dev *dev = cq->dev;
	struct ibv_cq_ex *made;
	int err;

	if (dev_provider(dev)->prepare_cq)
		dev_provider(dev)->prepare_cq(&dev->adapter, cq->fd.channel, &asked,
					      cq->single_threaded ? &cq->domain : NULL);
	used = asked;
	err = begin_call(dev, ibal_obj_handle(dev));
	if (err)
		return err;
	struct hook_call call ON_EXIT(end_call) = { ibal_obj_handle(dev), cq };

	made = attr->create_native(dev->adapter.context, &used, attr->obj.context);
	call.unfinished = NULL;
	if (!made)
		return fail_declined(dev, "create a CQ through create_native");
	if (belongs_to_another(dev, cq, made->context, made->cq_context))
		return fail_not_new("CQ");
	cq->native = ibv_cq_ex_to_cq(made);
	return refuse_if_changed("CQ", made->context != dev->adapter.context
					       ? "device"
					       : changed_cq_field(cq->native, &asked, &used));
}

static bool is_smaller(const struct ibv_qp_cap *cap, const struct ibv_qp_cap *than)
{
	return cap->max_send_wr < than->max_send_wr || cap->max_recv_wr < than->max_recv_wr ||
	       cap->max_send_sge < than->max_send_sge || cap->max_recv_sge < than->max_recv_sge ||
	       cap->max_inline_data < than->max_inline_data;
}

static const char *changed_qp_field(const struct ibv_qp *native,
				    const struct ibv_qp_init_attr_ex *asked,
				    const struct ibv_qp_init_attr_ex *used)
{
	if (native->qp_context != asked->qp_context)
		return "qp_context";
	if (native->qp_type != asked->qp_type)
		return "qp_type";
	if (native->pd != asked->pd)
		return "pd";
	if (native->send_cq != asked->send_cq || native->recv_cq != asked->recv_cq)
		return "send_cq or recv_cq";
	if (native->srq != asked->srq)
		return "srq";
	if (native->state != IBV_QPS_RESET)
		return "state";
	if (used->sq_sig_all)
		return "sq_sig_all";
	return is_smaller(&used->cap, &asked->cap) ? "cap" : NULL;
}

int ibal__host_create_qp(struct qp *qp, const struct ibal_qp_attr *attr, struct ibv_pd *pd,
			 const struct ibv_qp_init_attr *init, bool *declined)
{
	const struct ibv_qp_init_attr_ex asked = {
		.qp_context = init->qp_context,
		.send_cq = init->send_cq,
		.recv_cq = init->recv_cq,
		.srq = init->srq,
		.cap = init->cap,
		.qp_type = init->qp_type,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_qp_init_attr_ex used = asked;
	struct dev *dev = qp->dev;
	struct ibv_qp *made;
	const int err = begin_call(dev, ibal_obj_handle(qp->pd));

	*declined = false;
	if (err)
		return err;
	struct hook_call call ON_EXIT(end_call) = { ibal_obj_handle(qp->pd), qp };

	made = attr->create_native(dev->adapter.context, &used, attr->obj.context);
	call.unfinished = NULL;
	*declined = !made;
	if (!made)
		return fail_declined(dev, "create a QP through create_native");
	if (belongs_to_another(dev, qp, made->context, made->qp_context))
		return fail_not_new("QP");
	qp->native = made;
	return refuse_if_changed("QP", changed_qp_field(made, &asked, &used));
}
