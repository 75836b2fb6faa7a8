/* The rig's QPs, and the ledgers that hold the library to "exactly once, in order". */
#include "tests/support/rig_bytes.h"

#include <inttypes.h>

static const struct promise *oldest(const struct ledger *ledger)
{
	return ledger->settled < ledger->posted ? &ledger->promises[ledger->settled % RIG_LEDGER]
						: NULL;
}

/* Takes a request off the ledger, with the silent ones before it. */
static struct transfer *strike_off(struct ledger *ledger, uint64_t id)
{
	const struct promise *promise;

	while ((promise = oldest(ledger)) && promise->silent && promise->id != id) {
		transfer_send_returned(promise->transfer, NULL);
		ledger->settled++;
	}
	require_msg(promise, "request %" PRIu64 " came back with none outstanding", id);
	require_msg(promise->id == id, "request %" PRIu64 " came back in place of %" PRIu64, id,
		    promise->id);
	ledger->settled++;
	return promise->transfer;
}

static void note(struct end *end, const struct ibv_wc *wc, bool reclaimed)
{
	bool is_recv = wc->opcode & IBV_WC_RECV;
	struct ledger *ledger = is_recv ? &end->recvs : &end->sends;
	struct transfer *transfer = NULL;

	require_eq(wc->qp_num, end->qp_num);
	if ((!end->unchecked || oldest(ledger)) && !(is_recv && end->has_srq))
		transfer = strike_off(ledger, wc->wr_id);
	if (is_recv)
		transfer_recv_returned(end, transfer, wc);
	else
		transfer_send_returned(transfer, wc);
	ledger->entries[ledger->returned % RIG_LEDGER] =
		(struct entry){ *wc, reclaimed, rig_tick() };
	ledger->reclaimed += reclaimed;
	ledger->returned++;
}

static void note_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;
	void (*const hook)(struct end *, const struct ibv_wc *, int) = end->on_completion;

	rig_check_live(&end->watch, "on_completion");
	require_eq(qp.obj, end->qp.obj);
	require_gt(count, 0);
	require_msg(!end->watch.counts[IBAL_EVENT_DISCONNECTED],
		    "a completion came after IBAL_EVENT_DISCONNECTED");
	for (int i = 0; i < count; i++)
		note(end, &wc[i], false);
	if (hook)
		hook(end, wc, count);
}

static void note_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	require_msg(end->watch.closing, "on_reclaim ran before on_closing");
	require_msg(!end->watch.destroyed, "on_reclaim ran after on_destroyed");
	require_gt(count, 0);
	for (int i = 0; i < count; i++)
		note(end, &wc[i], true);
	if (end->on_reclaim)
		end->on_reclaim(end, wc, count);
}

static void audit_ledger(struct ledger *ledger)
{
	for (const struct promise *promise; (promise = oldest(ledger)); ledger->settled++) {
		require_msg(promise->silent, "request %" PRIu64 " never came back", promise->id);
		transfer_send_returned(promise->transfer, NULL);
	}
}

static void audit_end(struct watch *watch)
{
	struct end *end = (struct end *)watch;

	audit_ledger(&end->sends);
	audit_ledger(&end->recvs);
}

void rig_note_polled(struct rig *rig, const struct ibv_wc *wc, int count)
{
	for (int i = 0; i < count; i++) {
		struct watch *watch = rig->watches;

		/* The newest comes first, so a reused number finds the right QP. */
		while (watch &&
		       (watch->audit != audit_end || ((struct end *)watch)->qp_num != wc[i].qp_num))
			watch = watch->next;
		require_msg(watch, "a completion names QP %u, which is not the rig's",
			    wc[i].qp_num);
		rig_check_live(watch, "a polled completion");
		note((struct end *)watch, &wc[i], false);
	}
}

struct end *rig_qp_in(struct rig *rig, ibal_pd_t pd, const struct ibal_qp_attr *attr)
{
	struct ibal_qp_attr own = attr ? *attr : (struct ibal_qp_attr){ 0 };
	struct end *end = rig_watch(rig, sizeof(*end), &own.obj);
	struct ibal_qp_info info;

	if (!own.send_cq.obj && !own.recv_cq.obj)
		own.send_cq = rig->queue->cq;
	own.on_completion = note_completion;
	own.on_reclaim = note_reclaim;
	own.on_event = rig_on_event;
	end->selective = own.selective_signaling;
	end->has_srq = own.srq.obj != 0;
	end->srq = own.srq;
	list_init(&end->unconfirmed);
	end->next = rig->ends;
	rig->ends = end;
	end->watch.audit = audit_end;
	require_ok(ibal_qp_create(pd, &own, &end->qp));
	end->watch.obj = end->qp.obj;
	require_ok(ibal_qp_get_info(end->qp, &info));
	end->qp_num = info.qp_num;
	end->max_send_sge = info.cap.max_send_sge;
	end->max_recv_sge = info.cap.max_recv_sge;
	return end;
}

struct end *rig_qp(struct rig *rig, const struct ibal_qp_attr *attr)
{
	return rig_qp_in(rig, rig->pd, attr);
}

struct pair rig_pair(struct rig *rig, const struct ibal_qp_attr *attr)
{
	struct pair pair;

	pair.a = rig_qp(rig, attr);
	pair.b = rig_qp(rig, attr);
	rig_join(pair.a, pair.b);
	return pair;
}

/* Before the post, since the request can come back on another thread before that returns. */
static void promise(struct ledger *ledger, uint64_t id, bool silent, struct transfer *transfer)
{
	ledger->promises[ledger->posted % RIG_LEDGER] = (struct promise){ id, silent, transfer };
	ledger->posted++;
}

static void retract(struct ledger *ledger, size_t posted)
{
	while (ledger->posted > posted)
		transfer_cancel(ledger->promises[--ledger->posted % RIG_LEDGER].transfer);
}

int end_post_send(struct end *end, const struct ibv_send_wr *wr)
{
	size_t before = end->sends.posted;
	int err;

	for (const struct ibv_send_wr *each = wr; each; each = each->next)
		promise(&end->sends, each->wr_id,
			end->selective && !(each->send_flags & IBV_SEND_SIGNALED),
			transfer_of_send(end, each));
	err = ibal_qp_post_send(end->qp, wr);
	if (err)
		retract(&end->sends, before);
	return err;
}

int end_post_recv(struct end *end, const struct ibv_recv_wr *wr)
{
	size_t before = end->recvs.posted;
	int err;

	for (const struct ibv_recv_wr *each = wr; each; each = each->next)
		promise(&end->recvs, each->wr_id, false, transfer_of_recv(end, each));
	err = ibal_qp_post_recv(end->qp, wr);
	if (err)
		retract(&end->recvs, before);
	return err;
}

int end_send(struct end *end, size_t length)
{
	struct ibv_sge sge = buffer_sge(end->watch.rig->mem, 0, length);
	struct ibv_send_wr wr = {
		.wr_id = end->sends.posted,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};

	return end_post_send(end, &wr);
}

int end_recv(struct end *end, size_t length)
{
	struct ibv_sge sge = buffer_sge(end->watch.rig->mem, RIG_MEM_SIZE / 2, length);
	struct ibv_recv_wr wr = { .wr_id = end->recvs.posted, .sg_list = &sge, .num_sge = 1 };

	return end_post_recv(end, &wr);
}

const struct entry *await_entry(struct ledger *ledger, size_t index)
{
	while (ledger->returned <= index)
		rig_step();
	return &ledger->entries[index % RIG_LEDGER];
}

const struct entry *await_send(struct end *end, size_t index)
{
	return await_entry(&end->sends, index);
}

const struct entry *await_recv(struct end *end, size_t index)
{
	return await_entry(&end->recvs, index);
}

void rig_exchange(struct end *a, struct end *b)
{
	size_t sent = a->sends.returned, received = b->recvs.returned;

	require_ok(end_recv(b, 8));
	require_ok(end_send(a, 8));
	require_eq(await_recv(b, received)->wc.status, IBV_WC_SUCCESS);
	require_eq(await_send(a, sent)->wc.status, IBV_WC_SUCCESS);
}
