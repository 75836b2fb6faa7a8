/* Building and posting chains. Once a post has been accepted, nothing of it may be touched. */
#include <endian.h>

#include "tools/stress/fabric.h"

struct chain {
	struct lane *lane;
	ibal_pd_t pd;
	uint32_t lkey, messages, additions;
	unsigned count;
	bool quiet;	/* signal only what must be */
	ibal_obj_t *mr; /* as for post_silent_write() */
	struct request *requests[MAX_CHAIN];
	struct region *regions[MAX_CHAIN];
};

static void chain_open(struct chain *chain, struct queue *queue, ibal_obj_t pd, uint32_t lkey)
{
	*chain = (struct chain){ .lane = lane_take(queue), .pd.obj = pd, .lkey = lkey };
	chain->messages = chain->lane->messages;
	chain->additions = chain->lane->additions;
}

static struct request *chain_add(struct chain *chain, enum ibv_wc_opcode opcode, uint32_t length,
				 bool silent)
{
	struct request *request = lane_book(chain->lane);
	struct region *region = NULL;
	uint32_t lkey = chain->lkey;
	/*
	 * The result of an unsignaled read or atomic is checked later, when its own MR could be
	 * gone.
	 */
	bool checked_late = silent && (opcode == IBV_WC_RDMA_READ || opcode == IBV_WC_FETCH_ADD);

	if (!checked_late && (chain->mr || (mix.regions && one_in(mix.regions))) &&
	    kind_has_room(&regions))
		region = region_create(chain->pd, length, &lkey);
	if (region)
		request->buffer = region->memory;
	/*
	 * The library retires an unsignaled send without a callback, so its MR may be destroyed
	 * before the ledger knows.
	 */
	if (region && !silent) {
		region->in_use = true;
		request->region = region;
	}
	request->opcode = opcode;
	request->length = length;
	request->silent = silent;
	request->work->sge[0] = (struct ibv_sge){ (uintptr_t)request->buffer, length, lkey };
	chain->regions[chain->count] = region;
	chain->requests[chain->count++] = request;
	return request;
}

/* Gives the number of SGEs. */
static int maybe_split(struct request *request)
{
	struct ibv_sge *sge = request->work->sge;

	if (!one_in(4))
		return 1;
	sge[0].length = 1 + random_below(request->length - 1);
	sge[1] = (struct ibv_sge){ sge[0].addr + sge[0].length, request->length - sge[0].length,
				   sge[0].lkey };
	return 2;
}

static int chain_close(struct chain *chain, int err, const char *call)
{
	if (err && err != -EAGAIN && err != -ENOTCONN && err != -ENOBUFS)
		succeeded(err, call);
	for (unsigned i = chain->count; err && i--;)
		lane_unbook(chain->requests[i]);
	if (!err) {
		chain->lane->messages = chain->messages;
		chain->lane->additions = chain->additions;
	}
	lane_give(chain->lane);
	for (unsigned i = 0; i < chain->count; i++) {
		struct region *region = chain->regions[i];

		if (region && chain->mr && !err) {
			*chain->mr = region->node.handle.obj;
			node_put(&region->node);
		} else if (region) {
			region_let_go(region);
		}
	}
	return err;
}

static unsigned lane_index(const struct chain *chain)
{
	return (unsigned)(chain->lane - chain->lane->queue->lanes);
}

static struct request *add_send(struct chain *chain, const struct qp *qp, enum ibv_wr_opcode opcode,
				enum ibv_wc_opcode completion, uint32_t length)
{
	bool returns_data = completion == IBV_WC_RDMA_READ || completion == IBV_WC_FETCH_ADD;
	/* Signal often enough that a lane cannot fill up with sends that are never reported. */
	bool signaled = (!chain->quiet && one_in(4)) || lane_room(chain->lane) <= MAX_CHAIN;
	struct request *request =
		chain_add(chain, completion, length, qp->plan.selective && !signaled);
	struct ibv_send_wr *wr = &request->work->send;

	wr->wr_id = request->id;
	wr->opcode = opcode;
	wr->sg_list = request->work->sge;
	wr->num_sge = returns_data ? 1 : maybe_split(request);
	wr->send_flags = signaled ? IBV_SEND_SIGNALED : 0;
	/* An inline send ignores its lkey, so it would not delay its MR's teardown. */
	if (!returns_data && !request->region && length <= qp->max_inline && one_in(2))
		wr->send_flags |= IBV_SEND_INLINE;
	/* siw cannot fence a read, and two of its QPs that fence at the same time deadlock. */
	if (one_in(16) && world.info.transport != IBV_TRANSPORT_IWARP)
		wr->send_flags |= IBV_SEND_FENCE;
	if (chain->count > 1)
		chain->requests[chain->count - 2]->work->send.next = wr;
	return request;
}

static struct label new_label(const struct chain *chain, const struct qp *qp)
{
	return (struct label){
		.sender = qp->own.id,
		.number = chain->messages,
		.salt = (uint32_t)random_next(),
		.length = payload_length(),
		.lane = (uint16_t)lane_index(chain),
	};
}

static bool both_have(const struct qp *qp, enum ibal_dev_feature feature)
{
	return qp->own.features & qp->peer.features & feature;
}

static void add_message(struct chain *chain, const struct qp *qp)
{
	bool immediate = both_have(qp, IBAL_DEV_IMMEDIATE) && one_in(4);
	struct label label = new_label(chain, qp);
	struct request *request =
		add_send(chain, qp, immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, IBV_WC_SEND,
			 label.length);

	payload_write(request->buffer, &label);
	request->work->send.imm_data = htobe32(label.salt);
	if (one_in(4))
		request->work->send.send_flags |= IBV_SEND_SOLICITED;
	chain->messages++;
}

/*
 * Uses the slot in the peer's memory that belongs to the chain's last request, so nothing else uses
 * it until that request completes.
 */
static void add_write(struct chain *chain, const struct qp *qp, bool read_back)
{
	struct label label = new_label(chain, qp);
	struct request *write =
		add_send(chain, qp, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE, label.length);
	struct request *last = write;

	payload_write(write->buffer, &label);
	if (read_back) {
		last = add_send(chain, qp, IBV_WR_RDMA_READ, IBV_WC_RDMA_READ, label.length);
		last->expected = label.salt;
	}
	last->work->send.wr.rdma.remote_addr =
		qp->peer.window + (uint64_t)(last->slot - qp->memory);
	last->work->send.wr.rdma.rkey = qp->peer.rkey;
	write->work->send.wr.rdma = last->work->send.wr.rdma;
}

static void add_addition(struct chain *chain, const struct qp *qp)
{
	struct request *request = add_send(chain, qp, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD,
					   sizeof(uint64_t));
	struct ibv_send_wr *wr = &request->work->send;

	request->expected = chain->additions++;
	wr->wr.atomic.remote_addr =
		qp->peer.window + QUEUE_BYTES + lane_index(chain) * sizeof(uint64_t);
	wr->wr.atomic.rkey = qp->peer.rkey;
	wr->wr.atomic.compare_add = 1;
}

static int check_not_after_the_end(const struct qp *qp, bool had_ended, int err)
{
	qp_require(qp, err || !had_ended, "a post was accepted after IBAL_EVENT_DISCONNECTED");
	return err;
}

static bool may_post(const struct qp *qp)
{
	return group_is_mine(qp->send_cq->group) && group_is_mine(qp->recv_cq->group);
}

static int send_chain(struct qp *qp, struct chain *chain, bool had_ended)
{
	const int err = ibal_qp_post_send(qp->node.handle.qp, &chain->requests[0]->work->send);

	return check_not_after_the_end(qp, had_ended, chain_close(chain, err, "ibal_qp_post_send"));
}

int post_silent_write(struct qp *qp, ibal_obj_t *mr)
{
	bool had_ended = qp->ended;
	struct chain chain;

	chain_open(&chain, &qp->sends, qp->plan.pd, qp->lkey);
	chain.quiet = true;
	chain.mr = mr;
	if (!lane_room(chain.lane))
		return chain_close(&chain, -ENOBUFS, NULL);
	add_write(&chain, qp, false);
	return send_chain(qp, &chain, had_ended);
}

int post_send(struct qp *qp, enum operation operation)
{
	bool had_ended = qp->ended;
	struct chain chain;

	if (!qp->knows_peer)
		return -ENOTCONN;
	if (!may_post(qp))
		return -ENOBUFS;
	chain_open(&chain, &qp->sends, qp->plan.pd, qp->lkey);
	if (lane_room(chain.lane) < (operation == OP_SEND || operation == OP_WRITE ? 1 : MAX_CHAIN))
		return chain_close(&chain, -ENOBUFS, NULL);
	if (operation == OP_WRITE || operation == OP_WRITE_AND_READ_BACK)
		add_write(&chain, qp, operation == OP_WRITE_AND_READ_BACK);
	else if (operation == OP_ADD && both_have(qp, IBAL_DEV_ATOMICS))
		add_addition(&chain, qp);
	else
		add_message(&chain, qp);
	for (unsigned i = 1; operation == OP_SEND_CHAIN && i < MAX_CHAIN; i++)
		add_message(&chain, qp);
	return send_chain(qp, &chain, had_ended);
}

static const struct ibv_recv_wr *add_receives(struct chain *chain)
{
	unsigned count = 1 + random_below(MAX_CHAIN);

	while (chain->count < count && lane_room(chain->lane)) {
		struct request *request = chain_add(chain, IBV_WC_RECV, SLOT_SIZE, false);
		struct ibv_recv_wr *wr = &request->work->recv;

		wr->wr_id = request->id;
		wr->sg_list = request->work->sge;
		wr->num_sge = maybe_split(request);
		if (chain->count > 1)
			chain->requests[chain->count - 2]->work->recv.next = wr;
	}
	return chain->count ? &chain->requests[0]->work->recv : NULL;
}

int post_shared_receives(struct srq *srq)
{
	const struct ibv_recv_wr *wr;
	struct chain chain;

	chain_open(&chain, &srq->receives, srq->pd.obj, srq->lkey);
	wr = add_receives(&chain);
	return chain_close(&chain, wr ? ibal_srq_post_recv(srq->node.handle.srq, wr) : -ENOBUFS,
			   "ibal_srq_post_recv");
}

int post_receives(struct qp *qp)
{
	bool had_ended = qp->ended;
	const struct ibv_recv_wr *wr;
	struct chain chain;
	int err;

	if (qp->srq)
		return post_shared_receives(qp->srq);
	if (!may_post(qp))
		return -ENOBUFS;
	chain_open(&chain, &qp->receives, qp->plan.pd, qp->lkey);
	wr = add_receives(&chain);
	err = wr ? ibal_qp_post_recv(qp->node.handle.qp, wr) : -ENOBUFS;
	return check_not_after_the_end(qp, had_ended,
				       chain_close(&chain, err, "ibal_qp_post_recv"));
}

/* Stops before -EAGAIN, whose IBAL_EVENT_WRITABLE could mask a lost one for the send queue. */
void refill(struct qp *qp)
{
	const struct queue *queue = qp->srq ? &qp->srq->receives : &qp->receives;
	uint32_t depth = qp->srq ? qp->srq->depth : qp->plan.recv_depth;

	for (unsigned i = 0; qp->ready && i < depth && queue->outstanding + MAX_CHAIN <= depth; i++)
		if (post_receives(qp))
			break;
}
