#include "tests/soft/bare.h"

#include <poll.h>
#include <stdlib.h>

const struct provider *const soft = &ibal__soft_provider;

static struct bare *bare_of(struct ibv_context *context)
{
	return container_of(soft_dev_of(context)->adapter, struct bare, adapter);
}

static void count_cq_event(struct ibv_cq *cq)
{
	bare_of(cq->context)->notified++;
}

static int count_async_event(struct adapter *adapter, const struct ibv_async_event *event)
{
	bare_of(adapter->context)->events[event->event_type]++;
	return 0;
}

static const struct adapter_upcalls upcalls = {
	.cq_event = count_cq_event,
	.async_event = count_async_event,
};

static bool drive_if_ready(struct soft_qp *qp)
{
	bool ready;

	soft_qp_lock(qp);
	/* poll() and epoll have the same bits for input and output. */
	ready = qp->link.remote && qp->awaited &&
		poll(&(struct pollfd){ .fd = qp->fd, .events = (short)qp->awaited }, 1, 0) > 0;
	if (ready)
		qp->transport->progress(qp);
	soft_qp_unlock(qp);
	return ready;
}

void bare_settle(struct soft_dev *dev)
{
	for (bool busy = !dev->local_prefix; busy;) {
		busy = false;
		pthread_mutex_lock(&dev->lock);
		for (struct list *node = dev->qps.next; node != &dev->qps; node = node->next)
			busy |= drive_if_ready(container_of(node, struct soft_qp, on_dev));
		pthread_mutex_unlock(&dev->lock);
	}
}

static int settled(struct ibv_qp *qp, int result)
{
	bare_settle(soft_dev_of(qp->context));
	return result;
}

/* The device hangs tasks on objects, so each native has one, whose teardown destroys it. */
struct holder {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct bare *bare;
	int *result;
};

static int release_native(void *state)
{
	struct holder *holder = state;
	struct bare *bare = holder->bare;
	int result = 0;

	if (holder->qp)
		result = soft->destroy_qp(holder->qp);
	if (holder->cq)
		result = soft->destroy_cq(holder->cq);
	if (holder->result)
		*holder->result = result;
	if (bare) {
		soft->destroy_srq(bare->srq);
		soft->dereg_mr(bare->mr);
		soft->dealloc_pd(bare->pd);
		soft->close(&bare->adapter);
	}
	return 0;
}

static struct holder *new_holder(ibal_obj_t parent)
{
	static const struct ibal_class holder_class = {
		.name = "native",
		.size = sizeof(struct holder),
		.teardown = release_native,
	};
	void *state;

	require_eq(ibal_obj_new(&holder_class, &parent, 1, NULL, &state), 0);
	return state;
}

static void commit(struct holder *holder)
{
	ibal_obj_t handle;

	require_eq(ibal_obj_commit(holder, &handle), 0);
}

struct ibv_cq *bare_cq(struct bare *bare, int size)
{
	struct holder *holder = new_holder(ibal_obj_handle(bare->adapter.object));

	require_eq(soft->create_cq(&bare->adapter, size, 0, NULL, holder, &holder->cq), 0);
	commit(holder);
	return holder->cq;
}

struct ibv_qp *bare_qp_of_type(struct bare *bare, enum ibv_qp_type type, struct ibv_cq *cq,
			       struct ibv_srq *srq)
{
	struct holder *holder = new_holder(ibal_obj_handle(cq->cq_context));
	struct ibv_qp_init_attr init = {
		.qp_context = holder,
		.send_cq = cq,
		.recv_cq = cq,
		.srq = srq,
		.cap = { BARE_DEPTH, BARE_DEPTH, SOFT_MAX_SGE, SOFT_MAX_SGE, 256 },
		.qp_type = type,
	};
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = BARE_ACCESS,
	};

	require_eq(soft->create_qp(&bare->adapter, bare->pd, &init, &holder->qp), 0);
	require_eq(soft->modify_qp(holder->qp, &attr,
				   IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX |
					   IBV_QP_ACCESS_FLAGS),
		   0);
	commit(holder);
	return holder->qp;
}

struct ibv_qp *bare_qp(struct bare *bare, struct ibv_cq *cq, struct ibv_srq *srq)
{
	return bare_qp_of_type(bare, IBV_QPT_RC, cq, srq);
}

int bare_destroy_qp(struct ibv_qp *qp)
{
	struct holder *holder = qp->qp_context;
	int result = 1;

	holder->result = &result;
	require_eq(ibal_destroy_wait(ibal_obj_handle(holder), -1), 0);
	return result;
}

struct bare *bare_open(const char *name, unsigned options)
{
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = BARE_DEPTH, .max_sge = 1 } };
	const char *join = getenv("IBAL_TEST_JOIN");
	struct bare *bare = calloc(1, sizeof(*bare));
	struct holder *holder;

	require(bare);
	require_eq(ibal_open(NULL, &bare->al), 0);
	holder = new_holder(bare->al.obj);
	holder->bare = bare;
	bare->adapter.provider = soft;
	bare->adapter.upcalls = &upcalls;
	bare->adapter.object = holder;
	require_msg(!soft->open(&bare->adapter, name), "%s", ibal_last_error());
	commit(holder);
	bare->dev = soft_dev_of(bare->adapter.context);
	/* The device then takes every GID for that of another process. */
	if ((options & BARE_SOCKETS) || (join && strcmp(join, "socket") == 0))
		bare->dev->local_prefix = 0;
	require_eq(soft->alloc_pd(&bare->adapter, &bare->pd), 0);
	require_eq(soft->reg_mr(bare->pd, bare->bytes, BARE_SIZE, (uintptr_t)bare->bytes,
				BARE_ACCESS, &bare->mr),
		   0);
	require_eq(soft->create_srq(bare->pd, &srq, &bare->srq), 0);
	bare->cq_a = bare_cq(bare, 100);
	bare->cq_b = bare_cq(bare, 100);
	bare->a = bare_qp(bare, bare->cq_a, NULL);
	bare->b = bare_qp(bare, bare->cq_b, options & BARE_SRQ ? bare->srq : NULL);
	if (!(options & BARE_UNLINKED))
		bare_link(bare->a, bare->b);
	return bare;
}

void bare_close(struct bare *bare)
{
	require_eq(ibal_close(bare->al, -1), 0);
	free(bare);
}

struct ibv_qp_attr bare_path(const struct ibv_qp *to)
{
	return (struct ibv_qp_attr){
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = to->qp_num,
		.ah_attr = { .is_global = 1,
			     .port_num = 1,
			     .grh.dgid = soft_dev_of(to->context)->gid },
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.rnr_retry = 7,
	};
}

void bare_start_unnoticed(struct ibv_qp *qp, struct ibv_qp_attr path)
{
	path.qp_state = IBV_QPS_RTR;
	require_eq(soft->modify_qp(qp, &path,
				   IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
					   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
					   IBV_QP_MIN_RNR_TIMER),
		   0);
	path.qp_state = IBV_QPS_RTS;
	require_eq(soft->modify_qp(qp, &path,
				   IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT |
					   IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					   IBV_QP_MAX_QP_RD_ATOMIC),
		   0);
}

void bare_start(struct ibv_qp *qp, struct ibv_qp_attr path)
{
	bare_start_unnoticed(qp, path);
	bare_settle(soft_dev_of(qp->context));
}

void bare_link(struct ibv_qp *a, struct ibv_qp *b)
{
	bare_start(a, bare_path(b));
	bare_start(b, bare_path(a));
}

void bare_fail(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	require_eq(settled(qp, soft->modify_qp(qp, &attr, IBV_QP_STATE)), 0);
}

enum ibv_qp_state bare_state(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	require_eq(soft->query_qp(qp, &attr), 0);
	return attr.qp_state;
}

void bare_request(struct request *request, struct bare *bare, enum ibv_wr_opcode opcode,
		  uint64_t id)
{
	uintptr_t remote = (uintptr_t)bare->bytes + BARE_SIZE / 2;

	request->sge[0] = (struct ibv_sge){ (uintptr_t)bare->bytes, 8, bare->mr->lkey };
	request->wr = (struct ibv_send_wr){
		.wr_id = id,
		.sg_list = request->sge,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
	};
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		request->wr.wr.atomic.remote_addr = remote;
		request->wr.wr.atomic.rkey = bare->mr->rkey;
	} else {
		request->wr.wr.rdma.remote_addr = remote;
		request->wr.wr.rdma.rkey = bare->mr->rkey;
	}
}

int bare_post(struct ibv_qp *qp, struct request *request)
{
	struct ibv_send_wr *bad;

	return settled(qp, ibv_post_send(qp, &request->wr, &bad));
}

int bare_do(struct bare *bare, enum ibv_wr_opcode opcode, uint64_t id)
{
	struct request request;

	bare_request(&request, bare, opcode, id);
	return bare_post(bare->a, &request);
}

int bare_recv_into(struct bare *bare, uint64_t id, uint32_t length, uint32_t lkey)
{
	struct ibv_sge sge = { (uintptr_t)bare->bytes + BARE_SIZE / 2, length, lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	return settled(bare->b, bare->b->srq ? ibv_post_srq_recv(bare->srq, &wr, &bad)
					     : ibv_post_recv(bare->b, &wr, &bad));
}

int bare_recv(struct bare *bare, uint64_t id)
{
	return bare_recv_into(bare, id, BARE_SIZE / 2, bare->mr->lkey);
}

struct ibv_wc bare_expect(const char *file, int line, struct ibv_cq *cq, uint64_t id,
			  enum ibv_wc_status status)
{
	struct ibv_wc wc;

	bare_settle(soft_dev_of(cq->context));
	if (ibv_poll_cq(cq, 1, &wc) != 1)
		test_fail_at(file, line, "there is no entry");
	if (wc.wr_id != id || wc.status != status)
		test_fail_at(file, line, "request %ju has \"%s\"", (uintmax_t)wc.wr_id,
			     ibv_wc_status_str(wc.status));
	return wc;
}

int bare_drain(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count = 0;

	bare_settle(soft_dev_of(cq->context));
	while (ibv_poll_cq(cq, 1, &wc) == 1)
		count++;
	return count;
}

void bare_await_entry(struct bare *bare, struct ibv_cq *cq)
{
	while (!soft_cq_of(cq)->count)
		require_ge(ibal_progress(bare->al, -1), 0);
}
