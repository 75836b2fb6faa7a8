#include "tests/property/ledger.h"

struct world world;

static void inject(void)
{
	world.callbacks++;
	world.callback_depth++;
	while (!world.over && !roll(4))
		any_request_move();
	world.callback_depth--;
}

static void inject_in_a_handler(struct end *end)
{
	end->handlers++;
	inject();
	end->handlers--;
}

void take_back(struct end *end, const struct ibv_wc *wc)
{
	enum side side = wc->wr_id & 1;
	struct queue *queue = &end->queues[side];
	unsigned index = queue->returned++;
	struct region *region = queue->regions[index % RING];
	const uint8_t *bytes = region->bytes[number_of(end)][side][index % RING];

	expect(index < queue->posted && !end->ended && !region->life.destroyed);
	expect_eq((intmax_t)wc->wr_id, index << 1 | side);
	expect_eq(wc->opcode, side == SEND ? IBV_WC_SEND : IBV_WC_RECV);
	expect_eq(wc->qp_num, end->qp_num);
	expect(wc->status == IBV_WC_SUCCESS || end->may_end);
	region->named--;
	if (side == SEND || wc->status != IBV_WC_SUCCESS)
		return;
	expect(index < peer_of(end)->queues[SEND].posted);
	expect_eq(wc->byte_len, message(peer_of(end), index));
	expect(bytes[0] == wc->byte_len && bytes[wc->byte_len - 1] == wc->byte_len);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	expect(qp.obj == end->life.obj && !end->life.closing && count > 0);
	for (int i = 0; i < count; i++)
		take_back(end, &wc[i]);
	inject_in_a_handler(end);
}

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	expect(end->life.closed && !end->life.destroyed && count > 0);
	for (int i = 0; i < count; i++)
		take_back(end, &wc[i]);
	inject();
}

bool is_empty(const struct end *end)
{
	return end->queues[SEND].returned == end->queues[SEND].posted &&
	       end->queues[RECV].returned == end->queues[RECV].posted;
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct end *end = context;

	expect(obj == end->life.obj && !end->life.closing);
	if (event->type == IBAL_EVENT_WRITABLE) {
		expect(++end->writables <= end->refusals);
		end->owed_writable = false;
	} else if (event->type == IBAL_EVENT_DISCONNECTED) {
		expect(end->may_end && !end->ended);
		/* The event does not wait for entries that are the caller's to poll. */
		if (end->cq != &world.cqs[IBAL_CQ_POLL]) {
			expect(is_empty(end));
			end->ended = true;
		}
	} else {
		expect_eq(event->type, IBAL_EVENT_VERBS);
	}
	inject_in_a_handler(end);
}

static void on_closing(void *context)
{
	struct life *life = context;

	expect(life->closing && !life->closed);
	life->closed = true;
}

static void on_destroyed(void *context)
{
	struct life *life = context;

	expect(life->closed && !life->destroyed);
	life->destroyed = true;
	for (const struct end *end = world.ends; end < world.ends + world.end_count; end++) {
		expect(life != &end->life || is_empty(end));
		expect(life != end->cq || end->life.destroyed);
	}
	for (size_t i = 0; i < REGIONS; i++)
		expect(life != &world.regions[i].life || !world.regions[i].named);
}

struct ibal_obj_attr attr_of(struct life *life)
{
	return (struct ibal_obj_attr){ .context = life,
				       .on_closing = on_closing,
				       .on_destroyed = on_destroyed };
}

void create_end(struct life *cq)
{
	struct end *end = &world.ends[world.end_count];
	struct ibal_qp_attr attr = {
		.obj = attr_of(&end->life),
		.send_cq.obj = cq->obj,
		.cap = { 1 + roll(MAX_DEPTH), 1 + roll(MAX_DEPTH), 1, 1, 0 },
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = on_event,
	};
	struct ibal_qp_info info;
	ibal_qp_t qp;

	expect_eq(ibal_qp_create(world.pd, &attr, &qp), cq->closing ? -ESTALE : 0);
	if (cq->closing)
		return;
	expect_eq(ibal_qp_get_info(qp, &info), 0);
	*end = (struct end){ .life.obj = qp.obj, .cq = cq, .qp_num = info.qp_num };
	end->queues[SEND].depth = attr.cap.max_send_wr;
	end->queues[RECV].depth = attr.cap.max_recv_wr;
	world.end_count++;
}
