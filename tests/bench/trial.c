#include "tests/bench/trial.h"

#include <pthread.h>
#include <stdlib.h>

#include "tests/bench/raw.h"
#include "tests/mlx5/control.h"

enum {
	MAX_QPS = 1000,
	MAX_MRS = 8,
	MAX_POLLS = 100 * 1000 * 1000, /* for one batch, whose CQEs are all there already */
	RECEIVE_ID = 100,
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ
};

const struct shape shapes[] = {
	{ "one-at-a-time", WRITES, 1, 1, 1, .margin = 1 },
	{ "16-posts-one-poll", WRITES, 16, 1, 1, .margin = 1 },
	{ "chains-of-16", WRITES, 16, 1, 1, .chained = true, .margin = 1 },
	{ "inline", WRITES, 1, 1, 1, .inlined = true, .margin = 1 },
	{ "1-in-16-signaled", WRITES, 16, 1, 1, .selective = true, .margin = 1 },
	{ "16-qps-8-mrs", WRITES, 16, 16, MAX_MRS, .margin = 1 },
	{ "receives", RECEIVES, 1, 1, 1, .margin = 0.9 },
	{ "reads", READS, 1, 1, 1, .margin = 0.9 },
	{ "cq-poll", WRITES, 1, 1, 1, .polled = true, .margin = 0.9 },
	{ "1000-qps", WRITES, 16, MAX_QPS, 1, .margin = 0.9 },
	{ "storage-target", TARGET_ROUNDS, 1, 1, 1, .margin = 0.9 },
	{ 0 },
};

struct trial {
	struct {
		_Alignas(64) char source[MESSAGE_SIZE], target[MESSAGE_SIZE], inbox[MESSAGE_SIZE];
	} memory[MAX_MRS];
	struct shape shape;
	bool raw;
	uint32_t lkeys[MAX_MRS], rkeys[MAX_MRS];

	/* Made beforehand. Row r starts at MR r, so that every QP meets every MR in turn. */
	struct ibv_send_wr sends[MAX_MRS][CHAIN_MAX];
	struct ibv_sge sges[MAX_MRS], inbox;
	struct ibv_recv_wr receive;
	unsigned completions_per_batch, next_qp;
	uint64_t ids_per_batch, batches, completions, ids;

	struct raw_station *raw_station;
	struct ibv_mr *raw_mrs[MAX_MRS];
	struct ibv_cq *raw_cq;
	struct ibv_srq *raw_srq;
	struct station *station;
	ibal_cq_t cq;
	ibal_srq_t srq;
	union {
		struct ibv_qp *raw;
		ibal_qp_t ours;
	} qps[MAX_QPS];
	uint32_t qp_nums[MAX_QPS];
};

static __typeof__(&model_step_qp) step_qp;
static __typeof__(&model_deliver) deliver;

void trial_prepare(void)
{
	step_qp = MODEL(model_step_qp);
	deliver = MODEL(model_deliver);
	if (!step_qp)
		bench_die("this needs the mlx5 model: run it with tests/mlx5/run");
	bench_need(setenv("MODEL_STEPPED", "1", 1) == 0, "set a variable");
	ibv_free_device_list(ibv_get_device_list(NULL)); /* loads the drivers */
}

/* The same function for both sides, and a real call for each. */
static __attribute__((noinline)) void handle(ibal_qp_t qp, const struct ibv_wc *wc, int count,
					     void *context)
{
	struct trial *trial = context;

	(void)qp;
	for (int i = 0; i < count; i++) {
		if (__builtin_expect(wc[i].status != IBV_WC_SUCCESS, 0))
			bench_die("a request failed: %s", ibv_wc_status_str(wc[i].status));
		trial->ids += wc[i].wr_id;
	}
	trial->completions += (unsigned)count;
}

/* ---- Setting up: both sides ask for the same queues ---- */

static struct ibv_qp_cap cap_of(const struct shape *shape)
{
	return (struct ibv_qp_cap){
		.max_send_wr = shape->qps == MAX_QPS ? CHAIN_MAX : QUEUE_DEPTH,
		.max_recv_wr = shape->traffic == RECEIVES ? QUEUE_DEPTH : 1,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.max_inline_data = INLINE_ROOM,
	};
}

/* Enough for all the QPs, so that the library has no need to grow it. */
static int cq_size_of(const struct shape *shape)
{
	return shape->qps == MAX_QPS ? 32767 : 4096;
}

static const struct ibv_srq_attr srq_cap = { .max_wr = QUEUE_DEPTH, .max_sge = 1 };

static struct ibv_qp *open_raw_qp(const struct trial *trial)
{
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT,
				    .port_num = 1,
				    .qp_access_flags = ACCESS };
	struct ibv_qp_init_attr attr = {
		.send_cq = trial->raw_cq,
		.recv_cq = trial->raw_cq,
		.srq = trial->raw_srq,
		.cap = cap_of(&trial->shape),
		.qp_type = IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(trial->raw_station->pd, &attr);

	bench_need(qp, "create a QP");
	raw_check(
		ibv_modify_qp(qp, &init,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
		"move a QP to INIT");
	raw_link(qp, qp);
	return qp;
}

static void open_raw(struct trial *trial)
{
	const struct shape *shape = &trial->shape;
	struct raw_station *station = trial->raw_station = raw_station_open(MODEL_DEVICE);

	for (unsigned i = 0; i < shape->mrs; i++) {
		struct ibv_mr *mr = trial->raw_mrs[i] =
			ibv_reg_mr(station->pd, &trial->memory[i], sizeof(*trial->memory), ACCESS);

		bench_need(mr, "register memory");
		trial->lkeys[i] = mr->lkey;
		trial->rkeys[i] = mr->rkey;
	}
	trial->raw_cq = ibv_create_cq(station->context, cq_size_of(shape), NULL, NULL, 0);
	bench_need(trial->raw_cq, "create a CQ");
	if (shape->traffic == TARGET_ROUNDS) {
		trial->raw_srq =
			ibv_create_srq(station->pd, &(struct ibv_srq_init_attr){ .attr = srq_cap });
		bench_need(trial->raw_srq, "create an SRQ");
	}
	for (unsigned i = 0; i < shape->qps; i++) {
		trial->qps[i].raw = open_raw_qp(trial);
		trial->qp_nums[i] = trial->qps[i].raw->qp_num;
	}
}

static void close_raw(const struct trial *trial)
{
	for (unsigned i = 0; i < trial->shape.qps; i++)
		raw_check(ibv_destroy_qp(trial->qps[i].raw), "destroy a QP");
	if (trial->raw_srq)
		raw_check(ibv_destroy_srq(trial->raw_srq), "destroy an SRQ");
	raw_check(ibv_destroy_cq(trial->raw_cq), "destroy a CQ");
	for (unsigned i = 0; i < trial->shape.mrs; i++)
		raw_check(ibv_dereg_mr(trial->raw_mrs[i]), "deregister memory");
	raw_station_close(trial->raw_station);
}

static void open_our_qp(struct trial *trial, unsigned index)
{
	const struct shape *shape = &trial->shape;
	const struct ibal_qp_attr attr = {
		.obj.context = trial,
		.send_cq = trial->cq,
		.srq = trial->srq,
		.cap = cap_of(shape),
		.selective_signaling = shape->selective || shape->traffic == TARGET_ROUNDS,
		.signal_every = shape->selective ? shape->batch : 0,
		.on_completion = shape->polled ? NULL : handle,
	};
	struct ibal_qp_info info;
	ibal_qp_t qp;

	bench_check(ibal_qp_create(trial->station->pd, &attr, &qp));
	station_link(qp, qp);
	bench_check(ibal_qp_get_info(qp, &info));
	trial->qps[index].ours = qp;
	trial->qp_nums[index] = info.qp_num;
}

static void open_ours(struct trial *trial, const struct trial_attr *attr)
{
	const struct shape *shape = &trial->shape;
	const struct ibal_cq_attr cq = {
		.mode = shape->polled ? IBAL_CQ_POLL : IBAL_CQ_MANUAL,
		.size = (uint32_t)cq_size_of(shape),
		.single_threaded = attr->single_threaded,
	};
	struct station *station = trial->station = station_open(
		MODEL_DEVICE, &(struct ibal_attr){ .counted_pins = attr->counted_pins });
	ibal_obj_t filler;

	for (unsigned i = 0; i < shape->mrs; i++) {
		const struct ibal_mr_attr memory = { .addr = &trial->memory[i],
						     .length = sizeof(*trial->memory),
						     .access = ACCESS };
		ibal_mr_t mr;

		bench_check(ibal_mr_create(station->pd, &memory, &mr));
		bench_check(ibal_mr_keys(mr, &trial->lkeys[i], &trial->rkeys[i]));
	}
	bench_check(ibal_cq_create(station->dev, &cq, &trial->cq));
	if (shape->traffic == TARGET_ROUNDS)
		bench_check(ibal_srq_create(station->pd, &(struct ibal_srq_attr){ .cap = srq_cap },
					    &trial->srq));
	for (unsigned i = 0; i < attr->handle_gap; i++)
		bench_check(ibal_obj_create(station->al.obj, NULL, &filler));
	for (unsigned i = 0; i < shape->qps; i++)
		open_our_qp(trial, i);
}

static void expect(struct trial *trial, uint64_t wr_id)
{
	trial->completions_per_batch++;
	trial->ids_per_batch += wr_id;
}

static void make_row(struct trial *trial, unsigned row)
{
	const struct shape *shape = &trial->shape;
	bool read = shape->traffic == READS;

	for (unsigned i = 0; i < shape->batch; i++) {
		struct ibv_send_wr *wr = &trial->sends[row][i];
		unsigned mr = (row + i) % shape->mrs;
		bool last = i == shape->batch - 1;

		*wr = (struct ibv_send_wr){
			.wr_id = i + 1,
			.next = shape->chained && !last ? wr + 1 : NULL,
			.sg_list = &trial->sges[mr],
			.num_sge = 1,
			.opcode = read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
			.send_flags = (last || !shape->selective ? IBV_SEND_SIGNALED : 0) |
				      (shape->inlined ? IBV_SEND_INLINE : 0),
			.wr.rdma = { (uintptr_t)(read ? trial->memory[mr].source
						      : trial->memory[mr].target),
				     trial->rkeys[mr] },
		};
	}
}

/* The reply comes back to the same QP, where it stands for the next command. */
static void add_reply(struct ibv_send_wr *write)
{
	write[1] = *write;
	write[1].opcode = IBV_WR_SEND;
	write[1].send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
	write->send_flags = 0;
	write->next = &write[1];
}

static void make_requests(struct trial *trial)
{
	const struct shape *shape = &trial->shape;

	for (unsigned i = 0; i < shape->mrs; i++) {
		char *local =
			shape->traffic == READS ? trial->memory[i].target : trial->memory[i].source;

		memset(trial->memory[i].source, 'a' + (int)i, MESSAGE_SIZE);
		trial->sges[i] =
			(struct ibv_sge){ (uintptr_t)local, MESSAGE_SIZE, trial->lkeys[i] };
		make_row(trial, i);
	}
	if (shape->traffic == TARGET_ROUNDS)
		add_reply(trial->sends[0]);
	for (unsigned i = 0; i < shape->batch && shape->traffic != RECEIVES; i++)
		if (!shape->selective || i == shape->batch - 1)
			expect(trial, i + 1);

	trial->inbox = (struct ibv_sge){ (uintptr_t)trial->memory[0].inbox, MESSAGE_SIZE,
					 trial->lkeys[0] };
	trial->receive = (struct ibv_recv_wr){ RECEIVE_ID, NULL, &trial->inbox, 1 };
	if (shape->traffic >= RECEIVES)
		expect(trial, RECEIVE_ID);
}

static void *do_nothing(void *unused)
{
	return unused;
}

struct trial *trial_open(const struct trial_attr *attr)
{
	struct trial *trial = bench_alloc(sizeof(*trial));
	pthread_t thread;

	/* glibc leaves the atomics out of its mutexes until a process has had a second thread. */
	raw_check(pthread_create(&thread, NULL, do_nothing, NULL), "start a thread");
	pthread_join(thread, NULL);
	trial->shape = *attr->shape;
	trial->raw = attr->raw;
	if (attr->raw)
		open_raw(trial);
	else
		open_ours(trial, attr);
	make_requests(trial);
	return trial;
}

struct station *trial_station(const struct trial *trial)
{
	return trial->station;
}

ibal_cq_t trial_cq(const struct trial *trial)
{
	return trial->cq;
}

/* A side that did less than the other must not win by it. */
void trial_close(struct trial *trial)
{
	const struct shape *shape = &trial->shape;
	bool done = trial->completions == trial->batches * trial->completions_per_batch &&
		    trial->ids == trial->batches * trial->ids_per_batch;

	for (unsigned i = 0; i < shape->mrs && shape->traffic != RECEIVES; i++)
		done &= !memcmp(trial->memory[i].target, trial->memory[i].source, MESSAGE_SIZE);
	if (shape->traffic >= RECEIVES)
		done &= !memcmp(trial->memory[0].inbox, trial->memory[0].source, MESSAGE_SIZE);
	if (!done)
		bench_die("%s: some completions or bytes are wrong", shape->name);
	if (trial->raw)
		close_raw(trial);
	else
		station_close(trial->station);
	free(trial);
}

/* ---- Running. With a constant side, each loop below has only that side's calls in it ---- */

#define SPECIALISED static inline __attribute__((always_inline))

enum side {
	IDLE,
	RAW,
	OURS
};

static unsigned qp_after(const struct trial *trial, unsigned qp)
{
	return qp + 1 < trial->shape.qps ? qp + 1 : 0;
}

SPECIALISED void post_receive(enum side side, struct trial *trial)
{
	bool shared = trial->shape.traffic == TARGET_ROUNDS;
	struct ibv_recv_wr *wr = &trial->receive, *bad;

	if (side == RAW)
		raw_check(shared ? ibv_post_srq_recv(trial->raw_srq, wr, &bad)
				 : ibv_post_recv(trial->qps[0].raw, wr, &bad),
			  "post a receive");
	else if (side == OURS)
		bench_check(shared ? ibal_srq_post_recv(trial->srq, wr)
				   : ibal_qp_post_recv(trial->qps[0].ours, wr));
}

SPECIALISED void post_batch(enum side side, struct trial *trial, struct ibv_send_wr *wr)
{
	const struct shape *shape = &trial->shape;
	struct ibv_send_wr *end = wr + (shape->chained ? 1 : shape->batch), *bad;

	if (shape->traffic >= RECEIVES)
		post_receive(side, trial);
	if (shape->traffic == RECEIVES)
		return;
	for (unsigned qp = trial->next_qp; wr < end; wr++, qp = qp_after(trial, qp)) {
		if (side == RAW)
			raw_check(ibv_post_send(trial->qps[qp].raw, wr, &bad), "post a send");
		else if (side == OURS)
			bench_check(ibal_qp_post_send(trial->qps[qp].ours, wr));
		else
			bench_use(&trial->qps[qp]);
	}
}

/* tests/bench/instructions has callgrind leave this function out, by its name. */
static __attribute__((noinline)) void run_adapter(struct trial *trial, bool idle)
{
	const struct shape *shape = &trial->shape;

	if (shape->traffic == RECEIVES && !idle &&
	    !deliver(trial->qp_nums[0], trial->memory[0].source, MESSAGE_SIZE))
		bench_die("a message found no receive");
	for (unsigned i = 0; i < shape->batch && i < shape->qps; i++) {
		step_qp(trial->qp_nums[trial->next_qp]);
		trial->next_qp = qp_after(trial, trial->next_qp);
	}
}

SPECIALISED void reap_batch(enum side side, struct trial *trial)
{
	uint64_t goal = ++trial->batches * trial->completions_per_batch;

	for (unsigned polls = 0; trial->completions < goal; polls++) {
		struct ibv_wc wc[CHAIN_MAX];
		int count;

		if (__builtin_expect(polls == MAX_POLLS, 0))
			bench_die("%s: a completion never came", trial->shape.name);
		if (side == OURS && !trial->shape.polled) {
			bench_check(ibal_cq_process(trial->cq, CHAIN_MAX));
			continue;
		}
		count = side == RAW ? ibv_poll_cq(trial->raw_cq, CHAIN_MAX, wc)
				    : ibal_cq_poll(trial->cq, CHAIN_MAX, wc);
		bench_check(count);
		handle((ibal_qp_t){ 0 }, wc, count, trial);
	}
}

SPECIALISED double run_round(enum side side, struct trial *trial, unsigned requests)
{
	unsigned batches = requests / trial->shape.batch;
	uint64_t start = bench_now_ns(), in_adapter = 0;

	for (unsigned batch = 0; batch < batches; batch++) {
		uint64_t before;

		post_batch(side, trial, trial->sends[batch & (trial->shape.mrs - 1)]);
		before = bench_now_ns();
		run_adapter(trial, side == IDLE);
		in_adapter += bench_now_ns() - before;
		if (side != IDLE)
			reap_batch(side, trial);
	}
	return (double)(bench_now_ns() - start - in_adapter) / requests;
}

double trial_round(struct trial *trial, unsigned requests, bool idle)
{
	if (idle)
		return run_round(IDLE, trial, requests);
	return trial->raw ? run_round(RAW, trial, requests) : run_round(OURS, trial, requests);
}
