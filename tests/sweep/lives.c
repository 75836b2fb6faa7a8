/* The lifecycles that are swept. */
#include "tests/sweep/life.h"

#include <ibal/pool.h>
#include <string.h>

#define MESSAGES 3
#define DEPTH 8

static void on_reclaim(const struct ibv_wc *wc, int count, void *context)
{
	struct life *life = context;

	/*
	 * Where there is a pool, the receives are its own. Once it is closing it wants none back.
	 */
	if (life->pool) {
		int pooled = ibal_pool_reclaim((ibal_pool_t){ life->pool }, wc, count);

		require(pooled >= 0 || pooled == -ESTALE);
	}
	for (int i = 0; i < count; i++)
		life->returned += !life->pool || !(wc[i].opcode & IBV_WC_RECV);
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct life *life = context;

	(void)qp;
	on_reclaim(wc, count, life);
	for (int i = 0; i < count; i++)
		life->received += wc[i].status == IBV_WC_SUCCESS && (wc[i].opcode & IBV_WC_RECV);
}

/* An MR, and a pair of QPs on a CQ that has to grow for them. */
static bool make_pair(struct life *life, ibal_srq_t srq, ibal_qp_t qps[2])
{
	struct ibal_mr_attr mr_attr = { life->obj, life->memory, LIFE_MEMORY, RIG_ACCESS };
	struct ibal_cq_attr cq_attr = { .obj = life->obj, .size = 16 };
	struct ibal_qp_attr attr = {
		.obj = life->obj,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH },
		.on_completion = on_completion,
		.on_reclaim = on_reclaim,
		.on_event = life_on_event,
	};
	struct ibal_dev_info info;
	ibal_mr_t mr;

	require_ok(ibal_dev_get_info(life->dev, &info));
	if (info.transport == IBV_TRANSPORT_IWARP)
		cq_attr.size = 0;
	if (!MAKE(life, ibal_mr_create(life->pd, &mr_attr, &mr)) ||
	    !TRY(life, ibal_mr_keys(mr, &life->lkey, NULL)) ||
	    !MAKE(life, ibal_cq_create(life->dev, &cq_attr, &attr.send_cq)) ||
	    !MAKE(life, ibal_qp_create(life->pd, &attr, &qps[0])))
		return false;
	attr.srq = srq;
	attr.cap.max_recv_wr = srq.obj ? 0 : DEPTH;
	return MAKE(life, ibal_qp_create(life->pd, &attr, &qps[1]));
}

static bool link_pair(struct life *life, const ibal_qp_t qps[2])
{
	struct ibal_qp_addr addr;

	for (int i = 0; i < 2; i++)
		if (!TRY(life, ibal_qp_get_addr(qps[!i], &addr)) ||
		    !TRY(life, ibal_qp_link(qps[i], &addr)))
			return false;
	return true;
}

static bool connect_pair(struct life *life, const ibal_qp_t qps[2])
{
	struct ibal_conn_attr attr = { .private_data = "hello", .private_data_len = 5 };
	struct sockaddr_storage address;
	ibal_connreq_t request;

	return life_listen(life, &address) &&
	       TRY(life, ibal_qp_connect(qps[0], (const struct sockaddr *)&address, &attr)) &&
	       life_await_request(life, &request) &&
	       TRY(life, ibal_qp_accept(qps[1], request, &attr)) &&
	       life_await(life, &life->connected, 2);
}

static bool join(struct life *life, const ibal_qp_t qps[2])
{
	struct ibal_dev_info info;

	require_ok(ibal_dev_get_info(life->dev, &info));
	return info.features & IBAL_DEV_LINK ? link_pair(life, qps) : connect_pair(life, qps);
}

/* More than will be used, so that the close has some to give back. */
static bool stock(struct life *life, ibal_srq_t srq, ibal_qp_t qp)
{
	struct ibv_sge sge = { (uintptr_t)life->memory + 64, 64, life->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	for (int i = 0; i < DEPTH; i++)
		if (!POST(life,
			  srq.obj ? ibal_srq_post_recv(srq, &wr) : ibal_qp_post_recv(qp, &wr)))
			return false;
	return true;
}

static bool talk(struct life *life, ibal_qp_t qp)
{
	struct ibv_sge sge = { (uintptr_t)life->memory, 24, life->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	for (unsigned i = 1; i <= MESSAGES; i++) {
		int err = ibal_qp_post_send(qp, &wr);

		/* The connection may have run short of something, on another thread. */
		if (err == -ENOTCONN)
			return false;
		require_ok(err);
		life->posted++;
		if (!life_await(life, &life->received, i))
			return false;
	}
	return true;
}

static bool dump(struct life *life)
{
	FILE *sink = fopen("/dev/null", "we");
	bool done;

	require(sink);
	done = TRY(life, ibal_dump(life->al.obj, IBAL_DUMP_JSON, sink));
	fclose(sink);
	return done;
}

static bool live_on_an_srq(struct life *life)
{
	struct ibal_srq_attr attr = { .obj = life->obj,
				      .cap.max_wr = 32,
				      .on_reclaim = on_reclaim };
	ibal_qp_t qps[2];
	ibal_srq_t srq;
	ibal_obj_t obj;

	return MAKE(life, ibal_srq_create(life->pd, &attr, &srq)) && make_pair(life, srq, qps) &&
	       MAKE(life, ibal_obj_create(qps[0].obj, &life->obj, &obj)) &&
	       stock(life, srq, qps[1]) && join(life, qps) && talk(life, qps[0]) && dump(life);
}

TEST_WITH_TIMEOUT(qps_on_an_srq_survive_each_shortage, 60)
{
	sweep(live_on_an_srq);
}

static bool live_connected(struct life *life)
{
	const ibal_srq_t none = { 0 };
	ibal_qp_t qps[2];

	return make_pair(life, none, qps) && stock(life, none, qps[0]) &&
	       stock(life, none, qps[1]) && connect_pair(life, qps) && talk(life, qps[0]);
}

TEST_WITH_TIMEOUT(a_connection_survives_each_shortage, 60)
{
	sweep(live_connected);
}

/* The close finds it bound. */
static bool live_with_a_window(struct life *life)
{
	const struct ibal_mr_attr attr = { life->obj, life->memory, 64, IBV_ACCESS_MW_BIND };
	struct ibv_send_wr wr = { .opcode = IBV_WR_BIND_MW };
	ibal_qp_t qps[2];
	ibal_mr_t mr;
	ibal_mw_t mw;

	if (!make_pair(life, (ibal_srq_t){ 0 }, qps) || !link_pair(life, qps) ||
	    !MAKE(life, ibal_mr_create(life->pd, &attr, &mr)) ||
	    !MAKE(life, ibal_mw_create(qps[0], mr, &life->obj, &mw)))
		return false;
	wr.bind_mw.mw = ibal_mw_native(mw);
	wr.bind_mw.rkey = ibv_inc_rkey(wr.bind_mw.mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){ ibal_mr_native(mr), (uintptr_t)attr.addr,
							  attr.length, IBV_ACCESS_REMOTE_READ };
	return POST(life, ibal_qp_post_send(qps[0], &wr)) && dump(life);
}

TEST_WITH_TIMEOUT(a_window_survives_each_shortage, 60)
{
	struct rig *rig = rig_open(NULL);

	rig_need(rig, IBAL_DEV_INVALIDATE, "memory windows");
	rig_close(rig);
	sweep(live_with_a_window);
}

static void on_change(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
		      void *context)
{
	(void)watch;
	require(present);
	((struct life *)context)->received += !strcmp(info->name, "soft");
}

/* A listing that runs short is repeated, and must not pass for the loss of a device. */
static bool live_with_a_watch(struct life *life)
{
	const struct ibal_dev_watch_attr attr = { life->obj, on_change };
	ibal_obj_t watch;
	ibal_pd_t pd;

	return MAKE(life, ibal_dev_watch(life->al, &attr, &watch)) &&
	       life_await(life, &life->received, 1) &&
	       MAKE(life, ibal_pd_create(life->dev, &life->obj, &pd));
}

TEST_WITH_TIMEOUT(a_watch_survives_each_shortage, 60)
{
	sweep(live_with_a_watch);
}

static bool live_with_a_pool(struct life *life)
{
	struct ibal_pool_attr attr = { .obj = life->obj, .buffer_size = 64, .buffers = 2 * DEPTH };
	ibal_pool_t pool;
	ibal_qp_t qps[2];

	if (!MAKE(life, ibal_pool_create(life->pd, &attr, &pool)))
		return false;
	life->pool = pool.obj;
	return make_pair(life, (ibal_srq_t){ 0 }, qps) &&
	       TRY(life, ibal_pool_attach_qp(pool, qps[1])) && join(life, qps) &&
	       talk(life, qps[0]);
}

TEST_WITH_TIMEOUT(a_pool_survives_each_shortage, 60)
{
	sweep(live_with_a_pool);
}
