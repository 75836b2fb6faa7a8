/*
 * A key is good on every queue of its native PD, however many objects wrap that PD or the MR. So an
 * MR must wait for a request that names its key through any of them (promise 13).
 */
#include "tests/contract/common.h"

#define SIZE 4096

/* The rig's own device, PD and MR stand in for a host's. References keep them to the end. */
struct host {
	struct rig *rig;
	enum ibal_cq_mode mode;
	struct ibv_context *context;
	struct ibv_pd *pd;
};

/* Where a queue is made. */
struct site {
	struct rig *rig;
	ibal_dev_t dev;
	ibal_pd_t pd;
};

static struct host host_of(struct rig *rig)
{
	struct host host = { .rig = rig, .mode = rig->queue->mode };

	require_ok(ibal_tryget(rig->pd.obj, NULL));
	require_ok(ibal_tryget(rig->dev.obj, NULL));
	host.context = ibal_dev_native(rig->dev);
	host.pd = ibal_pd_native(rig->pd);
	return host;
}

static void host_release(const struct host *host)
{
	require_ok(ibal_put(host->rig->dev.obj));
	require_ok(ibal_put(host->rig->pd.obj));
}

static struct watch *adopt_pd(const struct host *host, struct site *site)
{
	struct ibal_obj_attr attr = { 0 };
	struct watch *watch = rig_watch(site->rig, sizeof(*watch), &attr);

	require_ok(ibal_pd_adopt(site->dev, host->pd, &attr, &site->pd));
	watch->obj = site->pd.obj;
	return watch;
}

static struct watch *adopt_context(const struct host *host, struct site *site)
{
	struct ibal_dev_attr attr = { 0 };
	struct watch *watch = rig_watch(site->rig, sizeof(*watch), &attr.obj);

	require_ok(ibal_dev_adopt(site->rig->al, host->context, &attr, &site->dev));
	watch->obj = site->dev.obj;
	return watch;
}

static struct queue *cq_at(const struct host *host, const struct site *site)
{
	const ibal_dev_t own = site->rig->dev;
	struct queue *queue;

	site->rig->dev = site->dev;
	queue = rig_cq(site->rig, &(struct ibal_cq_attr){ .mode = host->mode });
	site->rig->dev = own;
	return queue;
}

static struct shared *srq_at(const struct site *site)
{
	const ibal_pd_t own = site->rig->pd;
	struct shared *shared;

	site->rig->pd = site->pd;
	shared = rig_srq(site->rig, NULL);
	site->rig->pd = own;
	return shared;
}

/* Another MR's whole teardown, begun later, shows that this one has had its chance to go. */
static void require_waiting(const struct host *host, const struct buffer *buffer)
{
	require_ok(ibal_destroy(buffer->mr.obj));
	while (!buffer->watch.closing)
		rig_step();
	rig_destroy(&rig_buffer(host->rig, SIZE)->watch);
	rig_settle();
	require_msg(!buffer->watch.destroyed, "the MR has gone, yet a posted receive names it");
}

static void check_qp(const struct host *host, struct buffer *buffer, const struct site *site)
{
	const struct ibal_qp_attr attr = { .send_cq = cq_at(host, site)->cq };
	struct end *end = rig_qp_in(site->rig, site->pd, &attr);

	recv_into(end, buffer, 0, SIZE);
	require_waiting(host, buffer);
	fail_qp(end);
	await_destroyed(&buffer->watch);
	require_lt(await_recv(end, 0)->at, buffer->watch.destroyed);
}

static void check_srq(const struct host *host, struct buffer *buffer, const struct site *site)
{
	struct shared *shared = srq_at(site);
	struct ibv_sge sge = buffer_sge(buffer, 0, SIZE);
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	require_ok(shared_post_recv(shared, &wr));
	require_waiting(host, buffer);
	rig_destroy(&shared->watch);
	await_destroyed(&buffer->watch);
	require_lt(await_entry(&shared->reclaims, 0)->at, buffer->watch.destroyed);
}

static struct buffer *buffer_at(const struct site *site)
{
	return rig_buffer_in(site->rig, site->pd,
			     &(struct ibal_mr_attr){ .length = SIZE, .access = RIG_ACCESS });
}

/* The MR is made through one, and the receive is posted through the other. */
static void check_both_ways(const struct host *host, const struct site *one,
			    const struct site *other)
{
	check_qp(host, buffer_at(one), other);
	check_qp(host, buffer_at(other), one);
	check_srq(host, buffer_at(one), other);
	check_srq(host, buffer_at(other), one);
}

static void check_second_pd(struct rig *rig)
{
	const struct host host = host_of(rig);
	struct site own = { rig, rig->dev, rig->pd }, first = own, second = own;
	struct watch *wrappers[] = { adopt_pd(&host, &first), adopt_pd(&host, &second) };

	check_both_ways(&host, &first, &second);
	check_both_ways(&host, &own, &first);
	rig_destroy(wrappers[0]);
	check_both_ways(&host, &own, &second);
	rig_destroy(wrappers[1]);
	host_release(&host);
}

TEST(an_mr_waits_for_a_receive_posted_through_another_wrapper_of_its_pd)
{
	in_every_cq_mode(check_second_pd);
}

static void need_adopting(struct rig *rig)
{
	if (!(rig->info.features & IBAL_DEV_SOFT))
		return;
	rig_close(rig);
	test_skip("a soft device's context cannot be adopted");
}

static void check_through_adopted_context(struct rig *rig, struct rig *adopter)
{
	const struct host host = host_of(rig);
	struct site own = { rig, rig->dev, rig->pd }, other = { .rig = adopter };
	struct watch *dev = adopt_context(&host, &other);

	adopt_pd(&host, &other);
	check_both_ways(&host, &own, &other);
	rig_destroy(dev);
	host_release(&host);
}

static void check_second_device(struct rig *rig)
{
	need_adopting(rig);
	check_through_adopted_context(rig, rig);
}

TEST(an_mr_waits_for_a_receive_posted_through_another_device_on_its_context)
{
	in_every_cq_mode(check_second_device);
}

static void check_second_instance(struct rig *rig)
{
	struct rig *second;

	need_adopting(rig);
	second = rig_open(NULL);
	check_through_adopted_context(rig, second);
	rig_close(second);
}

TEST(an_mr_waits_for_a_receive_posted_in_another_instance)
{
	in_every_cq_mode(check_second_instance);
}

static struct buffer *adopt_mr(const struct site *site, const struct buffer *owner)
{
	struct ibal_obj_attr attr = { 0 };
	struct buffer *buffer = rig_watch(site->rig, sizeof(*buffer), &attr);

	require_ok(ibal_mr_adopt(site->pd, ibal_mr_native(owner->mr), &attr, &buffer->mr));
	buffer->watch.obj = buffer->mr.obj;
	buffer->bytes = owner->bytes;
	buffer->lkey = owner->lkey;
	return buffer;
}

/* A request names a key and no wrapper, so each wrapper waits, whichever was made first. */
static void check_mr_adopted_twice(struct rig *rig)
{
	static void (*const checks[])(const struct host *, struct buffer *,
				      const struct site *) = { check_qp, check_srq };
	const struct host host = host_of(rig);
	const struct site own = { rig, rig->dev, rig->pd };
	struct buffer *owner = buffer_at(&own);

	require_ok(ibal_tryget(owner->mr.obj, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		for (size_t closes_first = 0; closes_first < 2; closes_first++) {
			struct buffer *wrappers[] = { adopt_mr(&own, owner),
						      adopt_mr(&own, owner) };

			checks[i](&host, wrappers[closes_first], &own);
			checks[i](&host, wrappers[!closes_first], &own);
		}
	}
	require_ok(ibal_put(owner->mr.obj));
	/* The wrappers have gone, and the key must still lead to the MR that made it. */
	check_qp(&host, owner, &own);
	host_release(&host);
}

TEST(each_wrapper_of_one_native_mr_waits_for_a_receive_that_names_its_key)
{
	in_every_cq_mode(check_mr_adopted_twice);
}

static void check_both_wrappers_closing(struct rig *rig)
{
	const struct host host = host_of(rig);
	const struct site own = { rig, rig->dev, rig->pd };
	struct buffer *owner = buffer_at(&own), *first, *second;
	struct end *end = rig_qp(rig, NULL);

	require_ok(ibal_tryget(owner->mr.obj, NULL));
	first = adopt_mr(&own, owner);
	recv_into(end, first, 0, SIZE);
	second = adopt_mr(&own, owner);
	require_waiting(&host, second);
	require_waiting(&host, first);
	fail_qp(end);
	await_destroyed(&first->watch);
	await_destroyed(&second->watch);
	require_ok(ibal_put(owner->mr.obj));
	host_release(&host);
}

TEST(two_wrappers_of_one_native_mr_wait_for_the_same_receive)
{
	in_every_cq_mode(check_both_wrappers_closing);
}
