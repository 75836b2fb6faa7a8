/* CQs and QPs whose natives the host creates, in the hook create_native. */
#include "tests/contract/common.h"

enum mistake {
	NONE,
	OWN_CONTEXT,
	TOO_SMALL,
	OTHER_QUEUE, /* a CQ's channel, or a QP's receive CQ */
	OTHER_FLAGS, /* a CQ's wc_flags, or a QP's sq_sig_all */
	NOT_NEW,
	MISTAKES
};

static const char *const cq_complaints[MISTAKES] = { "",	"cq_context", "cqe",
						     "channel", "wc_flags",   "another object" };
static const char *const qp_complaints[MISTAKES] = { "",	"qp_context", "cap",
						     "recv_cq", "sq_sig_all", "another object" };

static struct {
	enum mistake mistake;
	unsigned calls;
	uint32_t most_inline;
	void *made, *other, *context;
	ibal_obj_t to_destroy;
	bool unlocked_cq;
	struct ibv_pd *pd;
} hook;

static void note_call(void *context)
{
	hook.calls++;
	hook.context = context;
	if (!hook.to_destroy)
		return;
	require_eq(ibal_destroy_wait(hook.to_destroy, -1), -EDEADLK);
	require_ok(ibal_destroy(hook.to_destroy));
}

static struct ibv_cq_ex *create_cq(struct ibv_context *device, struct ibv_cq_init_attr_ex *attr,
				   void *context)
{
	note_call(context);
	hook.unlocked_cq = attr->flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	if (hook.mistake == OWN_CONTEXT)
		attr->cq_context = &hook;
	if (hook.mistake == TOO_SMALL)
		attr->cqe = 1;
	if (hook.mistake == OTHER_QUEUE)
		attr->channel = NULL;
	if (hook.mistake == OTHER_FLAGS)
		attr->wc_flags = 0;
	hook.made = hook.mistake == NOT_NEW ? hook.other : ibv_create_cq_ex(device, attr);
	return hook.made;
}

static struct ibv_qp *create_qp(struct ibv_context *device, struct ibv_qp_init_attr_ex *attr,
				void *context)
{
	note_call(context);
	hook.pd = attr->pd;
	if (hook.most_inline && attr->cap.max_inline_data > hook.most_inline) {
		attr->send_cq = NULL; /* the next call must not see this */
		errno = EINVAL;
		return NULL;
	}
	if (hook.mistake == OWN_CONTEXT)
		attr->qp_context = &hook;
	if (hook.mistake == TOO_SMALL)
		attr->cap.max_recv_wr = 1;
	if (hook.mistake == OTHER_QUEUE)
		attr->recv_cq = hook.other;
	attr->sq_sig_all = hook.mistake == OTHER_FLAGS;
	hook.made = hook.mistake == NOT_NEW ? hook.other : ibv_create_qp_ex(device, attr);
	return hook.made;
}

static struct rig *open_verbs(void)
{
	struct rig *rig = rig_open(NULL);

	if (rig->info.features & IBAL_DEV_SOFT) {
		rig_close(rig);
		test_skip("it needs a verbs device");
	}
	return rig;
}

static struct rig *open_with_extended_cqs(void)
{
	struct rig *rig = open_verbs();
	ibal_cq_t cq;
	const int err =
		ibal_cq_create(rig->dev, &(struct ibal_cq_attr){ .create_native = create_cq }, &cq);

	if (err == -EOPNOTSUPP) {
		require_contains(ibal_last_error(), "through create_native");
		rig_close(rig);
		test_skip("it needs a device that has extended CQs");
	}
	require_ok(err);
	hook.calls = 0;
	return rig;
}

TEST(the_soft_device_refuses_a_hook_and_does_not_call_it)
{
	struct rig *rig = rig_open_device("soft", NULL);
	const struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .create_native = create_qp };
	ibal_cq_t cq;
	ibal_qp_t qp;

	require_fails(
		ibal_cq_create(rig->dev, &(struct ibal_cq_attr){ .create_native = create_cq }, &cq),
		EOPNOTSUPP);
	require_fails(ibal_qp_create(rig->pd, &attr, &qp), EOPNOTSUPP);
	require_contains(ibal_last_error(), "create_native");
	require_eq(hook.calls, 0);
	rig_close(rig);
}

TEST(a_qp_that_the_host_made_carries_traffic_and_is_the_librarys_to_destroy)
{
	struct rig *rig = open_verbs();
	struct pair pair = rig_pair(rig, &(struct ibal_qp_attr){ .create_native = create_qp });

	require_eq(hook.calls, 2);
	require(hook.context == pair.a || hook.context == pair.b);
	require(ibal_qp_native(((struct end *)hook.context)->qp) == hook.made);
	rig_exchange(pair.a, pair.b);
	post_recvs(pair.b, 3);
	rig_destroy(&pair.b->watch);
	require_eq(pair.b->recvs.reclaimed, 3);
	/* A native QP that was left would keep its CQ from closing. */
	rig_close(rig);
}

TEST(a_cq_that_the_host_made_works_in_every_mode_with_and_without_locks)
{
	struct rig *rig = open_with_extended_cqs();

	for (unsigned i = 0; i < 2 * (IBAL_CQ_POLL + 1); i++) {
		const struct ibal_cq_attr attr = { .mode = i / 2,
						   .single_threaded = i % 2,
						   .create_native = create_cq };
		struct queue *queue = rig_cq(rig, &attr);
		struct pair pair;

		require(hook.context == queue);
		require(ibal_cq_native(queue->cq) == hook.made);
		require(attr.single_threaded || !hook.unlocked_cq);
		pair = rig_pair(rig, &(struct ibal_qp_attr){ .send_cq = queue->cq,
							     .recv_cq = queue->cq,
							     .create_native = create_qp });
		require_eq(hook.pd != ibal_pd_native(rig->pd), hook.unlocked_cq);
		rig_exchange(pair.a, pair.b);
	}
	rig_close(rig);
}

TEST(the_devices_events_reach_a_qp_that_the_host_made)
{
	struct rig *rig = open_verbs();
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .create_native = create_qp });
	const struct ibv_async_event event = { .element.qp = hook.made,
					       .event_type = IBV_EVENT_QP_FATAL };

	require_ok(ibal_dev_feed_event(rig->dev, &event));
	require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.wc_status,
		   IBV_WC_FATAL_ERR);
	rig_close(rig);
}

TEST(a_hook_is_asked_again_with_less_inline_data_only_if_that_size_was_left_open)
{
	struct rig *rig = open_verbs();
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .create_native = create_qp };
	ibal_qp_t qp;

	hook.most_inline = 32;
	require_eq(qp_info(rig_qp(rig, &attr)).cap.max_inline_data, 32);
	require_eq(hook.calls, 3);
	attr.cap.max_inline_data = 48;
	require_fails(ibal_qp_create(rig->pd, &attr, &qp), EINVAL);
	require_contains(ibal_last_error(), "through create_native");
	require_eq(hook.calls, 4);
	rig_close(rig);
}

TEST(a_wrong_qp_is_refused_and_destroyed_unless_it_is_another_objects)
{
	struct rig *rig = open_verbs();
	const struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .create_native = create_qp };
	struct ibv_cq *other_cq = ibal_cq_native(rig_cq(rig, NULL)->cq);
	struct pair pair = rig_pair(rig, NULL);
	const uint64_t objects = population(rig), reserved = cq_info(rig->queue).reserved;
	ibal_qp_t qp;

	for (hook.mistake = OWN_CONTEXT; hook.mistake < MISTAKES; hook.mistake++) {
		hook.other =
			hook.mistake == NOT_NEW ? (void *)ibal_qp_native(pair.a->qp) : other_cq;
		require_fails(ibal_qp_create(rig->pd, &attr, &qp), EINVAL);
		require_contains(ibal_last_error(), qp_complaints[hook.mistake]);
		require_eq(hook.calls, hook.mistake);
		require_eq(population(rig), objects);
		require_eq(cq_info(rig->queue).reserved, reserved);
	}
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_wrong_cq_is_refused_and_destroyed_unless_it_is_another_objects)
{
	struct rig *rig = open_with_extended_cqs();
	const struct ibal_cq_attr attr = { .single_threaded = true, .create_native = create_cq };
	struct ibv_cq *in_use = ibal_cq_native(rig->queue->cq);
	const int channel_users = in_use->channel->refcnt;
	struct pair pair = rig_pair(rig, NULL);
	const uint64_t objects = population(rig);
	ibal_cq_t cq;

	hook.other = in_use;
	for (hook.mistake = OWN_CONTEXT; hook.mistake < MISTAKES; hook.mistake++) {
		require_fails(ibal_cq_create(rig->dev, &attr, &cq), EINVAL);
		require_contains(ibal_last_error(), cq_complaints[hook.mistake]);
		require_eq(hook.calls, hook.mistake);
		require_eq(population(rig), objects);
		require_eq(in_use->channel->refcnt, channel_users);
	}
	rig_exchange(pair.a, pair.b);
	rig_close(rig);
}

TEST(a_hook_can_destroy_the_parent_but_cannot_wait_for_it)
{
	struct rig *rig = open_verbs();
	const struct ibal_qp_attr attr = { .send_cq = rig->queue->cq, .create_native = create_qp };
	ibal_qp_t qp;

	hook.to_destroy = rig->pd.obj;
	require_fails(ibal_qp_create(rig->pd, &attr, &qp), ESTALE);
	require(hook.made);
	await_destroyed(rig->pd_watch);
	rig_close(rig);
}
