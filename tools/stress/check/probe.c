/*
 * Probes through the public API, which work on the soft device too. Their traffic stays between two
 * QPs of one port. A probe that cannot set itself up, or gets no answer, records nothing.
 */
#include <string.h>

#include "tools/stress/check/check.h"

#define WAIT_MS 3000
#define CLOSE_MS 3000
#define SMALL_CQ 8
#define MESSAGE_BYTES 16
/* XORed into a key, this changes both its index and its tag, however a device lays them out. */
#define KEY_DAMAGE UINT32_C(0x00555555)

struct end {
	ibal_cq_t cq;
	ibal_qp_t qp;
	bool connected, ended;
	int status;
	unsigned completions;
	enum ibv_wc_status first_status;
};

/* Static, because a callback can still run after a teardown has timed out. */
static struct pair {
	struct end active, passive;
	ibal_listener_t listener;
	ibal_mr_t mr;
	uint32_t lkey, rkey;
	uint8_t source[MESSAGE_BYTES], target[MESSAGE_BYTES];
} pair;

int probe_create_qp(const struct subject *subject, struct ibal_qp_attr attr, ibal_cq_t *cq,
		    ibal_qp_t *qp)
{
	const struct ibal_path path = chosen_path();
	int err;

	cq->obj = qp->obj = 0;
	err = ibal_cq_create(subject->dev, &(struct ibal_cq_attr){ .size = SMALL_CQ }, cq);
	attr.send_cq = *cq;
	attr.port = subject->port;
	attr.path.set |= path.set;
	attr.path.gid_index = path.gid_index;
	if (!attr.cap.max_send_wr)
		attr.cap = (struct ibv_qp_cap){ .max_send_wr = 2, .max_recv_wr = 1 };
	return err ? err : ibal_qp_create(subject->pd, &attr, qp);
}

/* Returns the QP's number, or 0. */
static uint32_t create_and_destroy_a_qp(const struct subject *subject)
{
	struct ibal_qp_info info = { 0 };
	ibal_cq_t cq;
	ibal_qp_t qp;

	if (probe_create_qp(subject, (struct ibal_qp_attr){ 0 }, &cq, &qp) ||
	    ibal_qp_get_info(qp, &info))
		info.qp_num = 0;
	return ibal_destroy_wait(cq.obj, CLOSE_MS) ? 0 : info.qp_num;
}

static int register_buffers(const struct subject *subject)
{
	const struct ibal_mr_attr attr = {
		.addr = pair.source,
		.length = sizeof(pair.source) + sizeof(pair.target),
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	};
	const int err = ibal_mr_create(subject->pd, &attr, &pair.mr);

	return err ? err : ibal_mr_keys(pair.mr, &pair.lkey, &pair.rkey);
}

/* Returns the MR's rkey, or 0. */
static uint32_t create_and_destroy_an_mr(const struct subject *subject)
{
	return register_buffers(subject) || ibal_destroy_wait(pair.mr.obj, CLOSE_MS) ? 0
										     : pair.rkey;
}

static void probe_reuse(const struct subject *subject, uint32_t (*cycle)(const struct subject *),
			enum ibal_soft_quirk quirk, struct quirks *quirks)
{
	const uint32_t first = cycle(subject), second = cycle(subject);

	if (first && second)
		quirk_record(quirks, quirk, first == second);
}

/* The library knows on which devices a resize is safe to try. */
static void probe_resize(const struct subject *subject, struct quirks *quirks)
{
	const struct ibal_qp_attr attr = { .cap = { .max_send_wr = 1024, .max_recv_wr = 1024 } };
	ibal_cq_t cq;
	ibal_qp_t qp;
	const int err = probe_create_qp(subject, attr, &cq, &qp);

	if (!err || err == -ENOSPC)
		quirk_record(quirks, IBAL_SOFT_NO_RESIZE, err);
	ibal_destroy_wait(cq.obj, CLOSE_MS);
}

void probe_objects(const struct subject *subject, struct findings *findings)
{
	struct quirks *quirks = &findings->quirks;

	quirk_record(quirks, IBAL_SOFT_FEW_OPCODES,
		     !(findings->info.features & (IBAL_DEV_ATOMICS | IBAL_DEV_IMMEDIATE)));
	probe_reuse(subject, create_and_destroy_a_qp, IBAL_SOFT_REUSED_QPN, quirks);
	probe_reuse(subject, create_and_destroy_an_mr, IBAL_SOFT_REUSED_KEYS, quirks);
	probe_resize(subject, quirks);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct end *end = context;

	(void)qp;
	if (!end->completions)
		end->first_status = wc->status;
	end->completions += (unsigned)count;
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct end *end = context;

	(void)qp;
	end->connected |= event->type == IBAL_EVENT_CONNECTED;
	if (event->type == IBAL_EVENT_DISCONNECTED) {
		end->ended = true;
		end->status = event->status;
	}
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	(void)peer;
	(void)context;
	if (ibal_qp_accept(pair.passive.qp, request, NULL))
		ibal_destroy(request.obj);
}

static int create_end(const struct subject *subject, struct end *end)
{
	const struct ibal_qp_attr attr = {
		.obj.context = end,
		/* So that a send which finds no receive fails at once. */
		.path = { .set = IBAL_PATH_RNR_RETRY, .rnr_retry = 0 },
		.on_completion = on_completion,
		.on_event = on_event,
	};

	return probe_create_qp(subject, attr, &end->cq, &end->qp);
}

static int link_pair(void)
{
	struct ibal_qp_addr active, passive;
	int err = ibal_qp_get_addr(pair.active.qp, &active);

	if (!err)
		err = ibal_qp_get_addr(pair.passive.qp, &passive);
	if (!err)
		err = ibal_qp_link(pair.passive.qp, &active);
	return err ? err : ibal_qp_link(pair.active.qp, &passive);
}

static int connect_pair(const struct subject *subject)
{
	const struct ibal_listener_attr attr = { .address = subject->address,
						 .on_request = on_request };
	struct sockaddr_storage address;
	int err = ibal_listener_create(subject->dev.obj, &attr, &pair.listener);

	if (!err)
		err = ibal_listener_get_addr(pair.listener, &address);
	if (!err)
		err = ibal_qp_connect(pair.active.qp, (struct sockaddr *)&address,
				      &(struct ibal_conn_attr){ .timeout_ms = WAIT_MS });
	while (!err && !pair.active.connected && !pair.active.ended)
		ibal_progress(subject->al, WAIT_MS);
	if (err || pair.active.connected)
		return err;
	return ibal_set_error(-ENOTCONN, "cannot connect: %s", strerror(-pair.active.status));
}

static int open_pair(const struct subject *subject)
{
	int err;

	pair = (struct pair){ .source = "loopback probe" };
	err = register_buffers(subject);
	if (!err)
		err = create_end(subject, &pair.active);
	if (!err)
		err = create_end(subject, &pair.passive);
	if (err)
		return err;
	return subject->address ? connect_pair(subject) : link_pair();
}

static void close_pair(void)
{
	const ibal_obj_t objects[] = { pair.listener.obj, pair.active.cq.obj, pair.passive.cq.obj,
				       pair.mr.obj };

	for (size_t i = 0; i < COUNT_OF(objects); i++)
		ibal_destroy(objects[i]);
	for (size_t i = 0; i < COUNT_OF(objects); i++)
		ibal_destroy_wait(objects[i], CLOSE_MS);
}

struct attempt {
	enum ibv_wr_opcode opcode;
	uint32_t lkey_damage, rkey_damage;
	bool followed; /* by a valid request */

	enum ibv_wc_status status;
	uint64_t stale_entries;
};

static int post_and_wait(const struct subject *subject, struct attempt *attempt)
{
	const uint64_t deadline = ibal_now() + WAIT_MS * MILLISECOND;
	struct ibv_sge sound = { (uintptr_t)pair.source, MESSAGE_BYTES, pair.lkey }, sge = sound;
	struct ibv_send_wr second = {
		.sg_list = &sound,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)pair.target, pair.rkey },
	};
	struct ibv_send_wr first = second;
	int err;

	sge.lkey ^= attempt->lkey_damage;
	first.sg_list = &sge;
	first.opcode = attempt->opcode;
	first.wr.rdma.rkey ^= attempt->rkey_damage;
	first.next = attempt->followed ? &second : NULL;
	err = ibal_qp_post_send(pair.active.qp, &first);
	while (!err && pair.active.completions < 1U + attempt->followed) {
		if (ibal_now() > deadline)
			return ibal_set_error(-ETIMEDOUT, "no completion came in %d ms", WAIT_MS);
		ibal_progress(subject->al, 100);
	}
	return err;
}

/*
 * Uses a new pair of QPs, since a failure ends them. Returns false, with the reason in why, if
 * there is no result.
 */
static bool make_attempt(const struct subject *subject, struct attempt *attempt,
			 char why[MESSAGE_SIZE])
{
	struct ibal_cq_counters counters = { 0 };
	int err = open_pair(subject);

	if (!err)
		err = post_and_wait(subject, attempt);
	if (!err)
		err = ibal_cq_get_counters(pair.active.cq, &counters);
	if (err)
		(void)snprintf(why, MESSAGE_SIZE, "%s", ibal_last_error());
	attempt->status = pair.active.first_status;
	attempt->stale_entries = counters.stale_entries;
	close_pair();
	return !err;
}

static void probe_mistakes(const struct subject *subject, struct quirks *quirks)
{
	struct attempt bad_rkey = { .opcode = IBV_WR_RDMA_WRITE, .rkey_damage = KEY_DAMAGE };
	struct attempt bad_lkey = { .opcode = IBV_WR_RDMA_WRITE,
				    .lkey_damage = KEY_DAMAGE,
				    .followed = true };
	struct attempt no_receive = { .opcode = IBV_WR_SEND };
	char why[MESSAGE_SIZE];

	if (make_attempt(subject, &bad_rkey, why))
		quirk_record(quirks, IBAL_SOFT_EARLY_SUCCESS, bad_rkey.status == IBV_WC_SUCCESS);
	if (make_attempt(subject, &no_receive, why))
		quirk_record(quirks, IBAL_SOFT_NO_RNR, no_receive.status == IBV_WC_SUCCESS);
	if (!make_attempt(subject, &bad_lkey, why))
		return;
	quirk_record(quirks, IBAL_SOFT_RXE_STATUS, bad_lkey.status == IBV_WC_WR_FLUSH_ERR);
	quirk_record(quirks, IBAL_SOFT_SIW_STATUS, bad_lkey.status == IBV_WC_LOC_QP_OP_ERR);
	/* Record only a positive result: a device may duplicate completions only in a rare race. */
	if (bad_lkey.stale_entries)
		quirk_record(quirks, IBAL_SOFT_DOUBLED, true);
}

void probe_traffic(const struct subject *subject, struct findings *findings)
{
	/* Only a read proves, on every transport, that the peer has answered. */
	struct attempt read = { .opcode = IBV_WR_RDMA_READ };
	char *why = findings->loopback_reason;

	findings->loopback = "failed";
	if (!make_attempt(subject, &read, why))
		return;
	if (read.status != IBV_WC_SUCCESS) {
		(void)snprintf(why, MESSAGE_SIZE, "an RDMA read on port %u ended with \"%s\"",
			       subject->port, ibv_wc_status_str(read.status));
		return;
	}
	findings->loopback = "ok";
	(void)snprintf(why, MESSAGE_SIZE, "an RDMA read between two QPs on port %u", subject->port);
	probe_mistakes(subject, &findings->quirks);
}
