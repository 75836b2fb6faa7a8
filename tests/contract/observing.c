/* Counters, trace lines and dumps. */
#include "tests/contract/common.h"

#include <ibal/cm.h>
#include <inttypes.h>

static void *read_counters(void *argument)
{
	struct pair *pair = argument;
	struct ibal_qp_counters a = qp_counters(pair->a), b = qp_counters(pair->b);
	struct ibal_cq_counters cq = cq_counters(pair->a->watch.rig->queue);

	require_eq(a.sends_posted, 3);
	require_eq(a.sends_returned, 3);
	require_eq(a.recvs_posted + a.recvs_returned + a.errors + a.full, 0);
	require_eq(b.recvs_posted, 5);
	require_eq(b.recvs_returned, 3);
	require_eq(b.sends_posted + b.sends_returned + b.errors, 0);
	require_eq(b.full, 1);
	require_eq(cq.delivered, 6);
	require_le(cq.entries - cq.stale_entries, 6);
	require_ge(cq.entries - cq.stale_entries, 4);
	require_ge(cq.notifications, 1);
	return NULL;
}

TEST(counters_follow_the_traffic_and_any_thread_can_read_them)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = 5 });
	pthread_t thread;

	rig_settle();
	post_recvs(pair.b, 5);
	require_fails(end_recv(pair.b, 64), EAGAIN);
	post_sends(pair.a, 3);
	await_send(pair.a, 2);
	await_recv(pair.b, 2);
	require_eq(pthread_create(&thread, NULL, read_counters, &pair), 0);
	require_eq(pthread_join(thread, NULL), 0);
	rig_close(rig);
}

/* The number of lines that show this id, address and length. */
static int count_traces(struct rig *rig, uint64_t id, const struct ibv_sge *sge)
{
	char *log = rig_log(rig), *rest = log, *line, parts[3][32];
	int count = 0;

	snprintf(parts[0], sizeof(parts[0]), "%#" PRIx64, id);
	snprintf(parts[1], sizeof(parts[1]), "%#" PRIx64, sge->addr);
	snprintf(parts[2], sizeof(parts[2]), " %u", sge->length);
	while ((line = strsep(&rest, "\n")))
		count += strstr(line, parts[0]) && strstr(line, parts[1]) && strstr(line, parts[2]);
	free(log);
	return count;
}

static void check_traces(enum ibal_log_level level, enum ibal_cq_mode mode, int lines_each)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = level });
	struct ibv_sge from = buffer_sge(rig->mem, 0, 1237), to = buffer_sge(rig->mem, 4096, 1237);
	struct ibv_send_wr send = make_send(IBV_WR_SEND, &from, NULL);
	struct ibv_recv_wr recv = { .wr_id = 0xabc123, .sg_list = &to, .num_sge = 1 };
	struct shared *shared = rig_srq(rig, NULL);
	struct pair pair;

	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
	pair = rig_pair(rig, NULL);
	require_ok(end_post_recv(pair.b, &recv));
	require_eq(count_traces(rig, recv.wr_id, &to), lines_each);
	perform(pair.a, &send);
	await_recv(pair.b, 0);
	require_eq(count_traces(rig, recv.wr_id, &to), 2 * lines_each);
	require_eq(count_traces(rig, send.wr_id, &from), 2 * lines_each);
	recv.wr_id = 0xdef456;
	require_ok(ibal_srq_post_recv(shared->srq, &recv));
	require_eq(count_traces(rig, recv.wr_id, &to), lines_each);
	rig_close(rig);
}

TEST(tracing_logs_the_id_address_and_length_of_each_post_and_completion)
{
	check_traces(IBAL_LOG_TRACE, IBAL_CQ_DISPATCH, 1);
	check_traces(IBAL_LOG_TRACE, IBAL_CQ_POLL, 1);
}

/* Returns how many lines show a receive of the end's: 2 if it is traced. */
static int traces_of_a_receive(struct rig *rig, struct end *from, struct end *to)
{
	static uint64_t id = 0xabc000;
	struct ibv_sge sge = buffer_sge(rig->mem, 4096, 1237);
	const size_t sends = from->sends.posted, recvs = to->recvs.posted;

	require_ok(end_post_recv(to, &(struct ibv_recv_wr){ ++id, NULL, &sge, 1 }));
	require_ok(end_send(from, 1237));
	await_send(from, sends);
	await_recv(to, recvs);
	return count_traces(rig, id, &sge);
}

TEST(tracing_can_be_turned_on_and_off_for_one_qp_or_for_all)
{
	for (enum ibal_cq_mode mode = IBAL_CQ_DISPATCH; mode <= IBAL_CQ_POLL; mode++) {
		struct rig *rig = rig_open(NULL);
		struct pair pair;

		rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = mode });
		pair = rig_pair(rig, NULL);
		require_eq(traces_of_a_receive(rig, pair.a, pair.b), 0);
		require_ok(ibal_qp_trace(pair.b->qp, true));
		require_eq(traces_of_a_receive(rig, pair.a, pair.b), 2);
		require_eq(traces_of_a_receive(rig, pair.b, pair.a), 0);

		require_ok(ibal_set_log_level(rig->al, IBAL_LOG_TRACE));
		require_eq(traces_of_a_receive(rig, pair.b, pair.a), 2);
		require_ok(ibal_set_log_level(rig->al, IBAL_LOG_ERROR));
		require_eq(traces_of_a_receive(rig, pair.b, pair.a), 0);
		require_eq(traces_of_a_receive(rig, pair.a, pair.b), 2);

		require_ok(ibal_qp_trace(pair.b->qp, false));
		require_eq(traces_of_a_receive(rig, pair.a, pair.b), 0);
		rig_close(rig);
	}
}

TEST(a_request_from_before_the_trace_is_logged_with_no_other_requests_address)
{
	struct rig *rig = rig_open(NULL);
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .cap.max_recv_wr = 1 });
	struct ibv_sge sge = buffer_sge(rig->mem, 8192, 1237);
	const size_t lap = 32;
	char *log;

	require_ok(ibal_qp_trace(pair.b->qp, true));
	for (size_t i = 0; i < lap; i++)
		require_eq(traces_of_a_receive(rig, pair.a, pair.b), 2);
	require_ok(ibal_qp_trace(pair.b->qp, false));
	require_ok(end_post_recv(pair.b, &(struct ibv_recv_wr){ 0xdef456, NULL, &sge, 1 }));
	require_ok(ibal_qp_trace(pair.b->qp, true));
	require_ok(end_send(pair.a, 1237));
	await_recv(pair.b, lap);
	log = rig_log(rig);
	require(strstr(log, "id 0xdef456, address 0, length 1237"));
	free(log);
	rig_close(rig);
}

TEST(one_poll_gives_the_results_of_traced_and_other_qps_alike)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_wc wc[8];
	struct pair pair;

	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_POLL });
	pair = rig_pair(rig, NULL);
	rig->queue->by_hand = true;
	require_ok(ibal_qp_trace(pair.b->qp, true));
	post_recvs(pair.a, 2);
	post_recvs(pair.b, 2);
	require_ok(ibal_qp_disconnect(pair.a->qp));
	await_event(&pair.a->watch, IBAL_EVENT_DISCONNECTED);
	require_ok(ibal_qp_disconnect(pair.b->qp));
	await_event(&pair.b->watch, IBAL_EVENT_DISCONNECTED);
	require_eq(ibal_cq_poll(rig->queue->cq, 8, wc), 4);
	rig_note_polled(rig, wc, 4);
	rig_close(rig);
}

TEST(below_the_trace_level_no_request_is_logged)
{
	check_traces(IBAL_LOG_INFO, IBAL_CQ_DISPATCH, 0);
}

static void require_in_dump(ibal_obj_t root, enum ibal_dump_format format, const char *part)
{
	char *dump = rig_dump(root, format);

	require_contains(dump, part);
	free(dump);
}

TEST(a_dump_shows_outstanding_requests_and_what_waits_for_them)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .obj.name = "hoarder" });
	struct shared *shared = rig_srq(rig, &(struct ibal_srq_attr){ .obj.name = "commons" });

	post_recvs(end, 37);
	for (uint64_t id = 0; id < 23; id++)
		require_ok(shared_recv(shared, id, 64));
	require_in_dump(end->qp.obj, IBAL_DUMP_TEXT, "37");
	require_in_dump(end->qp.obj, IBAL_DUMP_JSON, "37");
	require_in_dump(shared->srq.obj, IBAL_DUMP_TEXT, "23");
	for (enum ibal_dump_format format = 0; format <= IBAL_DUMP_DOT; format++) {
		require_in_dump(rig->dev.obj, format, "hoarder");
		require_in_dump(rig->queue->cq.obj, format, "hoarder");
		require_in_dump(rig->pd.obj, format, "commons");
	}
	rig_destroy(&shared->watch);
	require_ok(ibal_destroy(rig->mem->mr.obj));
	rig_settle();
	require_in_dump(rig->mem->mr.obj, IBAL_DUMP_TEXT, "hoarder");
	rig_close(rig);
}

static void require_text(const char *text)
{
	require_contains(text, "odd");
	for (; *text; text++)
		require_msg(*text == '\n' || *text == '\t' || (*text >= ' ' && *text < 0x7f),
			    "the byte %#x is not text", (unsigned char)*text);
}

/* The rig itself refuses a log line that has a newline. */
TEST(a_name_of_junk_stays_text_in_traces_errors_and_dumps)
{
	struct rig *rig = rig_open(&(struct ibal_attr){ .log_level = IBAL_LOG_TRACE });
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .obj.name = "odd\"\n\x1b\xff%s%n" });
	char *text;

	post_recvs(end, 1);
	require_fails(end_send(end, 8), ENOTCONN);
	require_text(ibal_last_error());
	require(!strchr(ibal_last_error(), '\n'));
	fail_qp(end);
	await_event(&end->watch, IBAL_EVENT_DISCONNECTED);
	text = rig_log(rig);
	require_text(text);
	free(text);
	for (enum ibal_dump_format format = 0; format <= IBAL_DUMP_DOT; format++) {
		text = rig_dump(rig->al.obj, format);
		require_text(text);
		free(text);
	}
	rig_close(rig);
}
