/* Sends the QP's requests, and completes each when the peer reports its result. */
#include "al/provider/soft/remote/remote.h"
#include "al/provider/soft/request.h"

/* Requests that are wholly framed, and not complete. */
static uint32_t outstanding(const struct remote *remote)
{
	return remote->requester.next - remote->qp->sq.head;
}

static const struct soft_send *oldest(const struct remote *remote)
{
	return soft_send_at(remote->qp, remote->qp->sq.head);
}

/*
 * The window restarts at one. Otherwise a peer that is short of receives would be sent each request
 * many times.
 */
void ibal__remote_rewind(struct remote *remote)
{
	remote->requester = (struct remote_requester){ .next = remote->qp->sq.head, .window = 1 };
	soft_stop_waiting(remote->qp);
}

static enum ibv_wc_status check(struct remote *remote, const struct soft_send *send,
				struct soft_span *span)
{
	const enum ibv_wc_status status = soft_check_request(remote->qp, send, span);

	if (status != IBV_WC_SUCCESS)
		return status;
	if (remote->socket.fd < 0)
		return IBV_WC_RETRY_EXC_ERR;
	return remote->requester.paused ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

/*
 * A request that cannot be sent first waits for the earlier ones. Then it fails, or waits for the
 * peer.
 */
static bool may_send(struct remote *remote, const struct soft_send *send, struct soft_span *span)
{
	const struct remote_requester *self = &remote->requester;
	const uint32_t earlier = outstanding(remote);
	struct soft_qp *qp = remote->qp;
	enum ibv_wc_status status;

	if (earlier >= self->window || (self->fetches && (send->flags & IBV_SEND_FENCE)))
		return false;
	if (unlikely(!self->offset && qp->planned_errors[SOFT_SENDS].nth == earlier + 1)) {
		/* The injected error replaces this status on the way to the CQ. */
		if (!earlier)
			ibal__soft_send_complete(qp, IBV_WC_SUCCESS);
		return false;
	}
	status = check(remote, send, span);
	if (unlikely(status != IBV_WC_SUCCESS) && !earlier &&
	    !ibal__soft_link_may_retry(qp, status, self->rnr_timer))
		ibal__soft_link_give_up(qp, status);
	return status == IBV_WC_SUCCESS;
}

/* A local operation waits for the earlier requests, because they may have to be sent again. */
static bool execute_local(struct remote *remote, const struct soft_send *send)
{
	struct soft_qp *qp = remote->qp;
	enum ibv_wc_status status = IBV_WC_SUCCESS;

	if (outstanding(remote))
		return false;
	if (qp->planned_errors[SOFT_SENDS].nth != 1)
		status = ibal__soft_execute_local(qp, send);
	if (status != IBV_WC_SUCCESS) {
		ibal__soft_link_give_up(qp, status);
		return false;
	}
	remote->requester.next++;
	ibal__soft_send_complete(qp, status);
	return true;
}

static bool frame_next(struct remote *remote)
{
	struct remote_requester *self = &remote->requester;
	const struct soft_send *send = soft_send_at(remote->qp, self->next);
	const size_t left = soft_fetches(send->opcode) ? 0 : send->length - self->offset;
	const struct remote_frame frame = {
		.kind = self->offset ? REMOTE_MORE : REMOTE_REQUEST,
		.value = remote->qp->attr.sq_psn,
		.length = min_size(left, REMOTE_PAYLOAD_MAX),
	};
	struct soft_span span;

	if (unlikely(soft_is_local(send->opcode)))
		return execute_local(remote, send);
	if (!may_send(remote, send, &span) || !remote_has_room(remote, frame.length))
		return false;
	if (self->owes_restart)
		remote_append_control(remote, REMOTE_RESTART, 0);
	self->owes_restart = false;
	remote_narrow(&span, self->offset, frame.length);
	remote_append(remote, &frame, send, &span);
	if (frame.length < left) {
		self->offset += (uint32_t)frame.length;
	} else {
		self->offset = 0;
		self->next++;
		self->fetches += soft_fetches(send->opcode);
	}
	return true;
}

void ibal__remote_frame_requests(struct remote *remote)
{
	const struct soft_qp *qp = remote->qp;

	while (qp->state == IBV_QPS_RTS && !qp->must_fail &&
	       remote->requester.next != qp->sq.tail && frame_next(remote))
		;
}

static void complete_oldest(struct remote *remote)
{
	remote->requester.window += remote->requester.window < UINT32_MAX;
	ibal__soft_send_complete(remote->qp, IBV_WC_SUCCESS);
}

static bool take_acks(struct remote *remote, uint32_t count)
{
	if (count > outstanding(remote))
		return false;
	for (; count; count--) {
		if (soft_fetches(oldest(remote)->opcode))
			return false;
		complete_oldest(remote);
	}
	return true;
}

static bool take_answer(struct remote *remote, const struct remote_frame *frame)
{
	struct remote_requester *self = &remote->requester;
	const struct soft_send *send = oldest(remote);
	struct soft_span span;

	if (!outstanding(remote) || !soft_fetches(send->opcode) ||
	    frame->length > send->length - self->fetched)
		return false;
	if (unlikely(!ibal__soft_map_send(remote->qp, send, self->fetched, frame->length, &span))) {
		ibal__soft_link_give_up(remote->qp, IBV_WC_LOC_PROT_ERR);
		return true;
	}
	soft_scatter(&span, frame->payload);
	self->fetched += (uint32_t)frame->length;
	if (self->fetched == send->length) {
		self->fetched = 0;
		self->fetches--;
		complete_oldest(remote);
	}
	return true;
}

static bool take_not_ready(struct remote *remote, uint32_t rnr_timer)
{
	if (rnr_timer > SOFT_MAX_TIMER_CODE || soft_fetches(oldest(remote)->opcode))
		return false;
	/*
	 * If no RNR retries are allowed, the request fails here, even if the next frame is
	 * REMOTE_RESEND.
	 */
	ibal__remote_rewind(remote);
	remote->requester.paused = true;
	remote->requester.rnr_timer = (uint8_t)rnr_timer;
	ibal__remote_frame_requests(remote);
	return true;
}

static bool take_nak(struct remote *remote, uint32_t value)
{
	const enum ibv_wc_status status = (enum ibv_wc_status)value;

	if (!soft_is_refusal(status) && status != IBV_WC_RETRY_EXC_ERR)
		return false;
	ibal__soft_link_give_up(remote->qp, status);
	return true;
}

bool ibal__remote_take_response(struct remote *remote, const struct remote_frame *frame)
{
	const bool begun = outstanding(remote) || remote->requester.offset;

	switch (frame->kind) {
	case REMOTE_ACK:
		return take_acks(remote, frame->value);
	case REMOTE_ANSWER:
		return take_answer(remote, frame);
	case REMOTE_NOT_READY:
		return begun && take_not_ready(remote, frame->value);
	case REMOTE_NAK:
		return begun && take_nak(remote, frame->value);
	default:
		if (!begun && !remote->requester.paused)
			return false;
		ibal__remote_rewind(remote);
		remote->requester.owes_restart = true;
		return true;
	}
}
