/*
 * Probes for the quirks that the library hides, using their own verbs context and objects. They
 * connect no QP and post only receives with one valid SGE, so nothing reaches the wire or a
 * driver's send path. A probe that cannot set itself up records nothing.
 */
#include <fcntl.h>
#include <poll.h>

#include "tools/stress/check/check.h"

#define DEPTH 5
/* More than any driver rounds DEPTH up to. */
#define MOST_POSTS 4096
/* How long to wait for a completion or an event before concluding that it will not come. */
#define PATIENCE_MS 250

struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_comp_channel *channel;
	uint8_t port;
	/* These are new for each probe. */
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	uint8_t buffer[64];
};

static bool open_queues(struct rig *rig, bool shared)
{
	struct ibv_qp_init_attr attr = {
		.cap = { DEPTH, shared ? 0 : DEPTH, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = rig->port };

	rig->cq = ibv_create_cq(rig->context, DEPTH, NULL, rig->channel, 0);
	if (shared)
		rig->srq = ibv_create_srq(rig->pd,
					  &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } });
	if (!rig->cq || (shared && !rig->srq))
		return false;
	attr.send_cq = attr.recv_cq = rig->cq;
	attr.srq = rig->srq;
	rig->qp = ibv_create_qp(rig->pd, &attr);
	return rig->qp &&
	       !ibv_modify_qp(rig->qp, &init,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static bool destroy_qp(struct rig *rig)
{
	if (rig->qp && !ibv_destroy_qp(rig->qp))
		rig->qp = NULL;
	return !rig->qp;
}

/* Whatever cannot be destroyed here is freed when the context is closed. */
static void close_queues(struct rig *rig)
{
	if (destroy_qp(rig)) {
		if (rig->srq)
			ibv_destroy_srq(rig->srq);
		if (rig->cq)
			ibv_destroy_cq(rig->cq);
	}
	rig->qp = NULL;
	rig->srq = NULL;
	rig->cq = NULL;
}

static int post_receive(const struct rig *rig)
{
	struct ibv_sge sge = { (uintptr_t)rig->buffer, sizeof(rig->buffer), rig->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	return ibv_post_recv(rig->qp, &wr, &bad);
}

static bool move_to_error(const struct rig *rig)
{
	return !ibv_modify_qp(rig->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
			      IBV_QP_STATE);
}

static bool await_completion(const struct rig *rig, int patience_ms, struct ibv_wc *wc)
{
	while (ibv_poll_cq(rig->cq, 1, wc) < 1) {
		if (!patience_ms--)
			return false;
		poll(NULL, 0, 1);
	}
	return true;
}

static bool await_readable(int fd)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, PATIENCE_MS) > 0;
}

static bool await_notification(const struct rig *rig)
{
	struct ibv_cq *cq;
	void *context;

	if (!await_readable(rig->channel->fd) || ibv_get_cq_event(rig->channel, &cq, &context))
		return false;
	ibv_ack_cq_events(cq, 1);
	return true;
}

static bool await_last_wqe(const struct rig *rig)
{
	struct ibv_async_event event;

	while (await_readable(rig->context->async_fd) &&
	       !ibv_get_async_event(rig->context, &event)) {
		ibv_ack_async_event(&event);
		if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
			return true;
	}
	return false;
}

static void probe_flush(struct rig *rig, struct quirks *quirks)
{
	struct ibv_wc wc = { 0 };
	bool at_once;

	if (post_receive(rig) || ibv_req_notify_cq(rig->cq, 1) || !move_to_error(rig))
		return;
	at_once = await_completion(rig, 0, &wc);
	if (!at_once && !await_completion(rig, PATIENCE_MS, &wc))
		return;
	quirk_record(quirks, IBAL_SOFT_ASYNC_FLUSH, !at_once);
	quirk_record(quirks, IBAL_SOFT_JUNK, wc.opcode != IBV_WC_RECV);
	quirk_record(quirks, IBAL_SOFT_QUIET_FLUSH, !await_notification(rig));
}

static void probe_late_post(struct rig *rig, struct quirks *quirks)
{
	bool flushed, flushed_on_modify;
	struct ibv_wc wc;

	/* Wait for the first flush to finish, or it would also flush the late receive. */
	if (post_receive(rig) || !move_to_error(rig) || !await_completion(rig, PATIENCE_MS, &wc))
		return;
	poll(NULL, 0, PATIENCE_MS / 10);
	if (post_receive(rig))
		return;
	flushed = await_completion(rig, PATIENCE_MS, &wc);
	flushed_on_modify =
		!flushed && move_to_error(rig) && await_completion(rig, PATIENCE_MS, &wc);
	quirk_record(quirks, IBAL_SOFT_STUCK_RECVS, flushed_on_modify);
	quirk_record(quirks, IBAL_SOFT_DEAD_POSTS, !flushed && !flushed_on_modify);
}

static void probe_erasure(struct rig *rig, struct quirks *quirks)
{
	struct ibv_wc wc;

	/* The notification shows that there is a completion to erase. */
	if (!post_receive(rig) && !ibv_req_notify_cq(rig->cq, 0) && move_to_error(rig) &&
	    await_notification(rig) && destroy_qp(rig))
		quirk_record(quirks, IBAL_SOFT_ERASED, !await_completion(rig, 0, &wc));
}

static void probe_destroy(struct rig *rig, struct quirks *quirks)
{
	struct ibv_wc wc;

	if (!post_receive(rig) && destroy_qp(rig))
		quirk_record(quirks, IBAL_SOFT_DESTROY_FLUSH, await_completion(rig, 0, &wc));
}

static void probe_rounding(struct rig *rig, struct quirks *quirks)
{
	quirk_record(quirks, IBAL_SOFT_ROUNDED, rig->cq->cqe > DEPTH);
}

static void probe_refusal(struct rig *rig, struct quirks *quirks)
{
	struct ibv_recv_wr *bad;
	struct ibv_sge sge = { (uintptr_t)rig->buffer, sizeof(rig->buffer), rig->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	int err = 0;

	/* Fill an SRQ rather than a QP, whose flush would overrun the CQ. */
	for (unsigned i = 0; i < MOST_POSTS && !err; i++)
		err = ibv_post_srq_recv(rig->srq, &wr, &bad);
	if (err)
		quirk_record(quirks, IBAL_SOFT_NEGATIVE_ERRNO, err < 0);
}

static void probe_last_wqe(struct rig *rig, struct quirks *quirks)
{
	bool came;

	if (!move_to_error(rig))
		return;
	came = await_last_wqe(rig);
	quirk_record(quirks, IBAL_SOFT_NO_LAST_WQE, !came);
	quirk_record(quirks, IBAL_SOFT_REPEATED_LAST_WQE,
		     came && move_to_error(rig) && await_last_wqe(rig));
}

static void run_probes(struct rig *rig, struct quirks *quirks)
{
	static const struct {
		void (*run)(struct rig *rig, struct quirks *quirks);
		bool shared;
	} probes[] = {
		{ probe_rounding, false }, { probe_flush, false },   { probe_late_post, false },
		{ probe_erasure, false },  { probe_destroy, false }, { probe_refusal, true },
		{ probe_last_wqe, true },
	};

	for (size_t i = 0; i < COUNT_OF(probes); i++) {
		if (open_queues(rig, probes[i].shared))
			probes[i].run(rig, quirks);
		close_queues(rig);
	}
}

void probe_native(struct ibv_device *device, uint8_t port, struct quirks *quirks)
{
	struct rig rig = { .context = ibv_open_device(device), .port = port };

	if (!rig.context)
		return;
	rig.channel = ibv_create_comp_channel(rig.context);
	rig.pd = ibv_alloc_pd(rig.context);
	if (rig.pd)
		rig.mr = ibv_reg_mr(rig.pd, rig.buffer, sizeof(rig.buffer), IBV_ACCESS_LOCAL_WRITE);
	/* A destroy withdraws unread events, so a descriptor can poll readable and be empty. */
	if (rig.mr && rig.channel && !fcntl(rig.channel->fd, F_SETFL, O_NONBLOCK) &&
	    !fcntl(rig.context->async_fd, F_SETFL, O_NONBLOCK))
		run_probes(&rig, quirks);
	if (rig.mr)
		ibv_dereg_mr(rig.mr);
	if (rig.pd)
		ibv_dealloc_pd(rig.pd);
	if (rig.channel)
		ibv_destroy_comp_channel(rig.channel);
	ibv_close_device(rig.context);
}
