/*
 * Executes the peer's requests. Access is checked again for each frame of a request, because its
 * memory may have been deregistered since the previous one.
 */
#include "al/provider/soft/remote/remote.h"
#include "al/provider/soft/request.h"

static void reject_request(struct remote *remote, enum ibv_wc_status status)
{
	struct remote_responder *self = &remote->responder;

	self->unfinished = false;
	self->owed_status = status;
	self->intake = status == IBV_WC_RNR_RETRY_EXC_ERR ? REMOTE_STARVED : REMOTE_REFUSING;
	if (soft_is_refusal(status))
		ibal__soft_qp_fail(remote->qp);
}

static bool admit(struct remote *remote, struct soft_span *target)
{
	enum ibv_wc_status status;

	target->count = 0;
	status = soft_admit(remote->qp, &remote->responder.request, target);
	if (unlikely(status != IBV_WC_SUCCESS))
		reject_request(remote, status);
	return status == IBV_WC_SUCCESS;
}

static void advance(struct remote_responder *self, size_t length)
{
	self->offset += (uint32_t)length;
	self->unfinished = self->offset < self->request.length;
}

static bool is_answering(const struct remote_responder *self)
{
	return self->unfinished && soft_fetches(self->request.opcode);
}

void ibal__remote_frame_owed(struct remote *remote)
{
	struct remote_responder *self = &remote->responder;

	if (self->owed_acks)
		remote_append_control(remote, REMOTE_ACK, self->owed_acks);
	if (self->owed_status == IBV_WC_RNR_RETRY_EXC_ERR)
		remote_append_control(remote, REMOTE_NOT_READY, remote->qp->attr.min_rnr_timer);
	else if (self->owed_status != IBV_WC_SUCCESS)
		remote_append_control(remote, REMOTE_NAK, self->owed_status);
	self->owed_acks = 0;
	self->owed_status = IBV_WC_SUCCESS;
}

static bool frame_answer(struct remote *remote)
{
	struct remote_responder *self = &remote->responder;
	const struct remote_frame frame = {
		.kind = REMOTE_ANSWER,
		.length = min_size(self->request.length - self->offset, REMOTE_PAYLOAD_MAX),
	};
	struct soft_span target;
	uint64_t old;

	if (!remote_has_room(remote, frame.length) || !admit(remote, &target))
		return false;
	if (soft_is_atomic(self->request.opcode))
		soft_apply_atomic(&self->request, &target, &old);
	ibal__remote_frame_owed(remote);
	remote_narrow(&target, self->offset, frame.length);
	remote_append(remote, &frame, NULL, &target);
	advance(self, frame.length);
	return true;
}

void ibal__remote_frame_responses(struct remote *remote)
{
	struct remote_responder *self = &remote->responder;

	while (is_answering(self) && frame_answer(remote))
		;
	if ((self->owed_acks || self->owed_status != IBV_WC_SUCCESS) && remote_has_room(remote, 0))
		ibal__remote_frame_owed(remote);
	if (self->intake == REMOTE_BUSY && !is_answering(self) && remote_has_room(remote, 0)) {
		remote_append_control(remote, REMOTE_RESEND, 0);
		self->intake = REMOTE_RESTARTING;
	}
}

static void place(struct remote *remote, const struct remote_frame *frame)
{
	struct remote_responder *self = &remote->responder;
	struct soft_span target;

	if (!admit(remote, &target))
		return;
	remote_narrow(&target, self->offset, frame->length);
	soft_scatter(&target, frame->payload);
	advance(self, frame->length);
	if (self->unfinished)
		return;
	self->owed_acks++;
	soft_conclude(remote->qp, &self->request);
}

static void begin(struct remote *remote, const struct remote_frame *frame,
		  const struct soft_send *request)
{
	struct remote_responder *self = &remote->responder;

	self->request = *request;
	self->offset = 0;
	self->unfinished = true;
	if (unlikely(frame->value != remote->qp->attr.rq_psn))
		reject_request(remote, IBV_WC_RETRY_EXC_ERR);
	else if (soft_fetches(request->opcode))
		ibal__remote_frame_responses(remote);
	else
		place(remote, frame);
}

bool ibal__remote_take_request(struct remote *remote, const struct remote_frame *frame,
			       const struct soft_send *request)
{
	struct remote_responder *self = &remote->responder;

	if (frame->kind == REMOTE_RESTART) {
		if (self->intake != REMOTE_RESTARTING)
			return false;
		self->intake = REMOTE_TAKING;
		return true;
	}
	if (self->intake == REMOTE_TAKING && is_answering(self))
		self->intake = REMOTE_BUSY;
	if (self->intake != REMOTE_TAKING)
		return true;

	if (frame->kind == REMOTE_REQUEST && !self->unfinished)
		begin(remote, frame, request);
	else if (frame->kind == REMOTE_MORE && self->unfinished &&
		 frame->length <= self->request.length - self->offset)
		place(remote, frame);
	else
		return false;
	return true;
}
