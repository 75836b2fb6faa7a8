#include "tests/explore/scenarios/fabric.h"

#define MAX_REQUESTS 32

struct block {
	struct ibv_send_wr send;
	struct ibv_recv_wr recv;
	struct ibv_sge sge;
};

/* A request's wr_id is its place here. */
static struct request {
	struct end *end;
	struct region *region;
	struct block *block;
	bool is_send, silent, returned, holds_region;
	unsigned begun, accepted; /* ticks; 0: not yet */
} requests[MAX_REQUESTS];
static unsigned request_count, tick;

static char *bytes_of(const struct request *request)
{
	return request->region->bytes + (request - requests) * MESSAGE_SIZE;
}

static bool is_open(const struct region *region)
{
	return !region->actor.asked && !fabric.device.asked && !stage.root.asked;
}

void region_create(struct region *region)
{
	struct ibal_mr_attr attr = { .obj = actor_attr(&region->actor, NULL),
				     .addr = calloc(MAX_REQUESTS, MESSAGE_SIZE),
				     .length = (size_t)MAX_REQUESTS * MESSAGE_SIZE,
				     .access = IBV_ACCESS_LOCAL_WRITE };
	ibal_mr_t mr;

	region->bytes = region->actor.memory = attr.addr;
	region->actor.parents[0] = &fabric.device;
	require_ok(ibal_mr_create(fabric.pd, &attr, &mr));
	require_ok(ibal_mr_keys(mr, &region->lkey, NULL));
	region->actor.obj = mr.obj;
}

static void prepare(struct end *end, bool is_send, const struct wish *wish)
{
	struct region *region = wish->region ? wish->region : &fabric.region;
	struct block *block = malloc(sizeof(*block));
	const uint64_t id = request_count++;
	const int num_sge = wish->malformed ? -1 : 1;
	struct request *request = &requests[id];

	require_lt(id, MAX_REQUESTS);
	*request = (struct request){ end, region, block, is_send, wish->silent, .begun = ++tick };
	block->sge = (struct ibv_sge){ (uintptr_t)bytes_of(request), MESSAGE_SIZE, region->lkey };
	block->recv =
		(struct ibv_recv_wr){ .wr_id = id, .sg_list = &block->sge, .num_sge = num_sge };
	block->send = (struct ibv_send_wr){ .wr_id = id,
					    .sg_list = &block->sge,
					    .num_sge = num_sge,
					    .opcode = IBV_WR_SEND,
					    .send_flags = wish->silent ? 0 : IBV_SEND_SIGNALED };
}

static void conclude(struct request *request, int err)
{
	require_msg(!err || !request->returned, "request %td came back, and was refused",
		    request - requests);
	if (err || request->silent)
		free(request->block);
	if (err) {
		request->block = NULL;
	} else {
		request->accepted = ++tick;
		/* Naming an MR that is closing is the caller's mistake, and holds nothing. */
		request->holds_region = is_open(request->region);
	}
}

static int post(struct end *end, bool is_send, const struct wish *wishes, size_t count)
{
	struct request *const chain = &requests[request_count];
	int err;

	for (size_t i = 0; i < count; i++)
		prepare(end, is_send, &wishes[i]);
	for (size_t i = 1; i < count; i++) {
		chain[i - 1].block->send.next = &chain[i].block->send;
		chain[i - 1].block->recv.next = &chain[i].block->recv;
	}
	if (is_send)
		err = ibal_qp_post_send(end->qp, &chain->block->send);
	else if (end)
		err = ibal_qp_post_recv(end->qp, &chain->block->recv);
	else
		err = ibal_srq_post_recv(fabric.srq, &chain->block->recv);
	for (size_t i = 0; i < count; i++)
		conclude(&chain[i], err);
	return err;
}

int end_send_chain(struct end *end, const struct wish *wishes, size_t count)
{
	return post(end, true, wishes, count);
}

int end_recv_chain(struct end *end, const struct wish *wishes, size_t count)
{
	return post(end, false, wishes, count);
}

int end_send_from(struct end *end, struct region *region)
{
	return end_send_chain(end, CHAIN({ .region = region }));
}

int end_send(struct end *end)
{
	return end_send_from(end, &fabric.region);
}

int end_recv(struct end *end)
{
	return end_recv_chain(end, CHAIN({ .region = &fabric.region }));
}

void end_stock(struct end *end, unsigned count)
{
	while (count--)
		require_ok(end_recv(end));
}

static void require_elders_returned(const struct request *request)
{
	for (const struct request *earlier = requests; earlier < requests + request_count;
	     earlier++)
		if (earlier->end == request->end && earlier->is_send == request->is_send &&
		    !earlier->silent && earlier->accepted && earlier->accepted < request->begun)
			require_msg(earlier->returned, "request %td comes back before %td",
				    request - requests, earlier - requests);
}

static void return_one(struct end *end, const struct ibv_wc *wc, bool in_handler)
{
	struct request *request;

	require_lt(wc->wr_id, request_count);
	request = &requests[wc->wr_id];
	require_msg(!request->returned, "request %ju comes back twice", wc->wr_id);
	require_msg(request->block, "request %ju was refused, and comes back", wc->wr_id);
	require(!request->end || request->end == end);
	require_eq(wc->opcode, request->is_send ? IBV_WC_SEND : IBV_WC_RECV);
	require_msg(!request->silent || wc->status != IBV_WC_SUCCESS,
		    "request %ju is silent, and comes back as a success", wc->wr_id);
	if (in_handler && request->end)
		require_elders_returned(request);
	request->returned = true;
	/* The buffer is the caller's again, so nothing else may touch it. */
	if (in_handler && (request->holds_region || is_open(request->region)))
		explore_write(bytes_of(request), MESSAGE_SIZE);
	if (!request->silent)
		free(request->block);
	if (end) {
		end->succeeded += wc->status == IBV_WC_SUCCESS;
		explore_post(&end->returned);
	}
}

void request_return(struct end *end, const struct ibv_wc *wc, int count, bool in_handler)
{
	require_gt(count, 0);
	for (int i = 0; i < count; i++)
		return_one(end, &wc[i], in_handler);
}

void requests_check(const struct end *end)
{
	for (unsigned id = 0; id < request_count; id++)
		if (requests[id].accepted && !requests[id].silent &&
		    (!end || requests[id].end == end))
			require_msg(requests[id].returned, "request %u has not come back", id);
}
