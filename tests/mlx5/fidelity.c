/* The model itself, through libibverbs alone: what other tests rely on it to do. */
#include "tests/mlx5/fixture.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
	SIZE = 64,
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE
};

/* A QP that is connected to itself, with the fewest locks that libmlx5 allows. */
struct loop {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_pd *pd, *parent;
	struct ibv_td *td;
	struct ibv_cq_ex *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *source, *target;
};

static void connect_to_self(struct ibv_qp *qp)
{
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qp_access_flags = ACCESS,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .dlid = 1, .port_num = 1 },
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++) {
		require_eq(ibv_modify_qp(qp, &attr, IBV_QP_STATE), EINVAL);
		require_eq(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]), 0);
	}
}

static void open_domains(struct loop *loop)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	require(list && list[0]);
	loop->context = ibv_open_device(list[0]);
	require(loop->context);
	ibv_free_device_list(list);
	loop->channel = ibv_create_comp_channel(loop->context);
	loop->pd = ibv_alloc_pd(loop->context);
	loop->td = ibv_alloc_td(loop->context, &(struct ibv_td_init_attr){ 0 });
	require(loop->channel && loop->pd && loop->td);
	loop->parent = ibv_alloc_parent_domain(
		loop->context,
		&(struct ibv_parent_domain_init_attr){ .pd = loop->pd, .td = loop->td });
	require(loop->parent);
}

static struct loop open_loop(void)
{
	struct ibv_cq_init_attr_ex cq = {
		.cqe = 16,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	struct ibv_qp_init_attr_ex qp = {
		.cap = { 16, 1, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct loop loop;

	need_model();
	open_domains(&loop);
	cq.channel = loop.channel;
	cq.parent_domain = qp.pd = loop.parent;
	loop.cq = ibv_create_cq_ex(loop.context, &cq);
	require(loop.cq);
	qp.send_cq = qp.recv_cq = ibv_cq_ex_to_cq(loop.cq);
	loop.qp = ibv_create_qp_ex(loop.context, &qp);
	require(loop.qp);
	connect_to_self(loop.qp);
	loop.source = calloc(2, SIZE);
	require(loop.source);
	loop.target = loop.source + SIZE;
	loop.mr = ibv_reg_mr(loop.pd, loop.source, 2 * SIZE, ACCESS);
	require(loop.mr);
	return loop;
}

static void close_loop(const struct loop *loop)
{
	require_eq(ibv_destroy_qp(loop->qp), 0);
	require_eq(ibv_dereg_mr(loop->mr), 0);
	require_eq(ibv_destroy_cq(ibv_cq_ex_to_cq(loop->cq)), 0);
	require_eq(ibv_destroy_comp_channel(loop->channel), 0);
	require_eq(ibv_dealloc_pd(loop->parent), 0);
	require_eq(ibv_dealloc_td(loop->td), 0);
	require_eq(ibv_dealloc_pd(loop->pd), 0);
	require_eq(ibv_close_device(loop->context), 0);
	free(loop->source);
}

static void post_write(const struct loop *loop)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(loop->qp);

	ibv_wr_start(qp);
	qp->wr_id = 7;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, loop->mr->rkey, (uintptr_t)loop->target);
	ibv_wr_set_sge(qp, loop->mr->lkey, (uintptr_t)loop->source, SIZE);
	require_eq(ibv_wr_complete(qp), 0);
}

static void await_write(const struct loop *loop)
{
	while (ibv_start_poll(loop->cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
		sched_yield();
	require_eq(loop->cq->status, IBV_WC_SUCCESS);
	require_eq(loop->cq->wr_id, 7);
	ibv_end_poll(loop->cq);
}

static void write_and_check(const struct loop *loop, unsigned seed)
{
	fill(loop->source, SIZE, seed);
	post_write(loop);
	await_write(loop);
	require(memcmp(loop->source, loop->target, SIZE) == 0);
}

TEST(a_qp_in_a_thread_domain_completes_on_an_extended_cq)
{
	struct loop loop = open_loop();

	for (unsigned i = 0; i < 100; i++)
		write_and_check(&loop, i);
	close_loop(&loop);
}

TEST(a_removal_fails_commands_first_and_stops_dma_only_with_its_event)
{
	struct ibv_async_event event;
	struct ibv_port_attr port;
	struct loop loop = open_loop();
	struct ibv_cq *cq;
	void *context;

	require_eq(fcntl(loop.context->async_fd, F_SETFL, O_NONBLOCK), 0);
	require_eq(ibv_req_notify_cq(ibv_cq_ex_to_cq(loop.cq), 0), 0);

	MODEL(model_begin_removal)();
	require_eq(ibv_query_port(loop.context, 1, &port), EIO);
	write_and_check(&loop, 1);
	require(ibv_get_async_event(loop.context, &event) < 0 && errno == EAGAIN);

	MODEL(model_finish_removal)();
	require_eq(ibv_get_async_event(loop.context, &event), 0);
	require_eq(event.event_type, IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
	require(ibv_get_cq_event(loop.channel, &cq, &context) < 0 && errno == EIO);
	memset(loop.target, 0, SIZE);
	post_write(&loop);
	require_eq(MODEL(model_step)(), 0);
	require(is_zero(loop.target, SIZE));
	if (getenv("RDMAV_ALLOW_DISASSOC_DESTROY"))
		close_loop(&loop);
	else
		require_eq(ibv_destroy_qp(loop.qp), EIO);
}

static uint64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

TEST(a_command_takes_at_least_the_time_that_was_set)
{
	struct loop loop = open_loop();
	uint64_t start = now_us();

	MODEL(model_set_command_time)(10000);
	close_loop(&loop); /* a QP, an MR, a CQ and a PD */
	require_ge(now_us() - start, 4 * 10000);
}

/* Makes the mistake in a child, and requires that the sanitizer reports it in these words. */
static void require_reported(void (*mistake)(const struct loop *loop), const char *words)
{
	FILE *output = tmpfile();
	char report[1024] = "";
	int status;
	pid_t child;

	need_model();
	require(output);
	child = fork();
	require_ge(child, 0);
	if (child == 0) {
		struct loop loop = open_loop();

		dup2(fileno(output), STDERR_FILENO);
		mistake(&loop);
		await_write(&loop);
		_exit(0);
	}
	require_eq(waitpid(child, &status, 0), child);
	rewind(output);
	require_gt(fread(report, 1, sizeof(report) - 1, output), 0);
	require_contains(report, words);
	fclose(output);
}

/* ThreadSanitizer can miss two accesses that happen at the same instant. */
static __attribute__((noinline, no_sanitize("thread"))) void
await_unseen(const volatile uint8_t *byte)
{
	while (!*byte)
		sched_yield();
}

static void touch_a_posted_buffer(const struct loop *loop)
{
	fill(loop->source, SIZE, 1);
	post_write(loop);
	await_unseen(loop->target);
	loop->target[0] = 1;
}

TEST(thread_sanitizer_sees_a_store_that_races_with_dma)
{
	if (!test_mode_is("tsan"))
		test_skip("it needs ThreadSanitizer");
	require_reported(touch_a_posted_buffer, "data race");
}

static void post_a_freed_buffer(const struct loop *loop)
{
	free(loop->source);
	post_write(loop);
}

TEST(address_sanitizer_sees_dma_to_freed_memory)
{
	if (!test_mode_is("asan"))
		test_skip("it needs AddressSanitizer");
	require_reported(post_a_freed_buffer, "heap-use-after-free");
}
