// Each kind of callback throws, once it has done its work, and the outcome must be as ever.
#include "tests/unwind/unwind.h"

#include <arpa/inet.h>

#include <ibal/ibal.h>

enum kind {
	COMPLETION,
	EVENT,
	RECLAIM,
	NOTIFY,
	REQUEST,
	DRY,
	IO,
	LOG,
	KINDS
};

enum {
	REQUESTS = 40 // more than one call of a handler takes
};

static struct world {
	kind thrower;
	unsigned skipped; // calls of that kind that return before the first one throws
	unsigned throws;
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_qp_t qps[2];
	ibal_stream_t streams[2];
	ibv_sge sge;
	char memory[64];
	unsigned posted, back, times_back[8 * REQUESTS];
	unsigned events[IBAL_EVENT_VERBS + 1], notices, dry;
} world;

static void leave(kind callback)
{
	if (callback != world.thrower)
		return;
	if (world.skipped) {
		world.skipped--;
		return;
	}
	// Each line of the log has its own run.
	if (callback == LOG)
		world.thrower = KINDS;
	world.throws++;
	throw thrown();
}

// Ends the run, by an exception, if on_log has thrown.
template <typename test_type> static void await(test_type done)
{
	progress_until(world.al, [=] {
		if (world.thrower == KINDS)
			throw thrown();
		return done();
	});
}

static void note_back(const ibv_wc *wc, int count)
{
	for (int i = 0; i < count; i++, world.back++)
		require_eq(world.times_back[wc[i].wr_id]++, 0);
}

static void on_completion(ibal_qp_t, const ibv_wc *wc, int count, void *)
{
	note_back(wc, count);
	leave(COMPLETION);
}

static void on_reclaim(const ibv_wc *wc, int count, void *)
{
	note_back(wc, count);
	leave(RECLAIM);
}

static void on_event(ibal_obj_t, const ibal_event *event, void *)
{
	world.events[event->type]++;
	leave(EVENT);
}

static void on_notify(ibal_cq_t cq, void *)
{
	ibv_wc wc[8];
	int count;

	world.notices++;
	require_ok(ibal_cq_arm(cq, false));
	while ((count = ibal_cq_poll(cq, 8, wc)) > 0)
		note_back(wc, count);
	leave(NOTIFY);
}

static void open_world(ibal_cq_mode mode)
{
	ibal_attr attr = {};
	ibal_dev_attr dev = {};
	ibal_mr_attr region = {};
	ibal_cq_attr cq = {};
	ibal_mr_t mr;

	attr.log_level = IBAL_LOG_TRACE;
	attr.on_log = [](ibal_log_level, const char *, void *) { leave(LOG); };
	require_ok(ibal_open(&attr, &world.al));
	dev.on_event = on_event;
	require_ok(ibal_dev_open(world.al, "soft", &dev, &world.dev));
	require_ok(ibal_pd_create(world.dev, nullptr, &world.pd));
	region.addr = world.memory;
	region.length = sizeof(world.memory);
	region.access = IBV_ACCESS_LOCAL_WRITE;
	require_ok(ibal_mr_create(world.pd, &region, &mr));
	world.sge = { reinterpret_cast<uintptr_t>(world.memory), sizeof(world.memory), 0 };
	require_ok(ibal_mr_keys(mr, &world.sge.lkey, nullptr));
	cq.mode = mode;
	cq.on_notify = mode == IBAL_CQ_POLL ? on_notify : nullptr;
	require_ok(ibal_cq_create(world.dev, &cq, &world.cq));
}

static void create_qps(ibal_cq_mode mode, ibal_srq_t srq = {})
{
	ibal_qp_attr attr = {};

	attr.send_cq = world.cq;
	attr.srq = srq;
	attr.on_completion = mode == IBAL_CQ_POLL ? nullptr : on_completion;
	attr.on_reclaim = on_reclaim;
	attr.on_event = on_event;
	for (ibal_qp_t &qp : world.qps)
		require_ok(ibal_qp_create(world.pd, &attr, &qp));
}

static void link_qps()
{
	ibal_qp_addr addr;

	for (int i = 0; i < 2; i++) {
		require_ok(ibal_qp_get_addr(world.qps[1 - i], &addr));
		require_ok(ibal_qp_link(world.qps[i], &addr));
	}
}

static void post_recvs(ibal_qp_t qp, unsigned count)
{
	for (; count--; world.posted++) {
		const ibv_recv_wr wr = { world.posted, nullptr, &world.sge, 1 };

		require_ok(ibal_qp_post_recv(qp, &wr));
	}
}

static void post_sends(ibal_qp_t qp, unsigned count)
{
	for (; count--; world.posted++) {
		ibv_send_wr wr = {};

		wr.wr_id = world.posted;
		wr.opcode = IBV_WR_SEND;
		require_ok(ibal_qp_post_send(qp, &wr));
	}
}

static void await_all_back()
{
	await([] { return world.back == world.posted; });
}

static void exchange(unsigned count)
{
	post_recvs(world.qps[1], count);
	post_sends(world.qps[0], count);
	await_all_back();
}

static void close_world()
{
	close_despite_exceptions(world.al);
	require(world.back == world.posted || world.thrower == KINDS);
}

static sockaddr_storage listen_with(void (*on_request)(ibal_connreq_t, const ibal_peer *, void *))
{
	ibal_listener_attr attr = {};
	sockaddr_in loopback = {};
	sockaddr_storage bound;
	ibal_listener_t listener;

	loopback.sin_family = AF_INET;
	loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	attr.address = reinterpret_cast<sockaddr *>(&loopback);
	attr.on_request = on_request;
	require_ok(ibal_listener_create(world.dev.obj, &attr, &listener));
	require_ok(ibal_listener_get_addr(listener, &bound));
	return bound;
}

// Traffic, a disconnect that flushes some requests, and a close that reclaims others.
static void live_connected(unsigned count)
{
	open_world(IBAL_CQ_DISPATCH);
	const sockaddr_storage address =
		listen_with([](ibal_connreq_t request, const ibal_peer *, void *) {
			require_ok(ibal_qp_accept(world.qps[1], request, nullptr));
			leave(REQUEST);
		});

	for (unsigned round = 1; round <= 2; round++) {
		create_qps(IBAL_CQ_DISPATCH);
		require_ok(ibal_qp_connect(world.qps[0],
					   reinterpret_cast<const sockaddr *>(&address), nullptr));
		await([=] { return world.events[IBAL_EVENT_CONNECTED] == 2 * round; });
		exchange(count);
		post_recvs(world.qps[1], count);
		if (round == 2)
			break;
		require_ok(ibal_qp_disconnect(world.qps[0]));
		await([] { return world.events[IBAL_EVENT_DISCONNECTED] == 2; });
		require_eq(world.back, world.posted);
	}
	close_world();
	require_eq(world.events[IBAL_EVENT_CONNECTED], 4);
	require_eq(world.events[IBAL_EVENT_DISCONNECTED], 2);
}

static void throwing_from(kind thrower, void (*life)())
{
	world = {};
	world.thrower = thrower;
	life();
	require_gt(world.throws, 0);
}

static void live_connected_in_bulk()
{
	live_connected(REQUESTS);
}

TEST(on_completion_may_throw)
{
	throwing_from(COMPLETION, live_connected_in_bulk);
}

TEST(a_qps_on_event_may_throw)
{
	throwing_from(EVENT, live_connected_in_bulk);
}

TEST(a_qps_on_reclaim_may_throw)
{
	throwing_from(RECLAIM, live_connected_in_bulk);
}

TEST(on_request_may_throw)
{
	throwing_from(REQUEST, live_connected_in_bulk);
}

// The completion or event that the line was about may be lost with it, but nothing is left held.
TEST(an_instance_can_be_closed_after_on_log_throws_at_any_line)
{
	unsigned line = 0;

	do {
		world = {};
		world.thrower = LOG;
		world.skipped = line++;
		catches([] { live_connected(2); });
		close_despite_exceptions(world.al);
	} while (world.throws);
	require_gt(line, 10);
}

TEST(on_completion_may_throw_through_a_process_call)
{
	throwing_from(COMPLETION, [] {
		open_world(IBAL_CQ_MANUAL);
		create_qps(IBAL_CQ_MANUAL);
		link_qps();
		post_recvs(world.qps[1], REQUESTS);
		post_sends(world.qps[0], REQUESTS);
		for (int calls = 0; world.back < world.posted; calls++) {
			require_lt(calls, 1000);
			catches([] { require_ge(ibal_cq_process(world.cq, 64), 0); });
		}
		close_world();
	});
}

TEST(on_notify_may_throw)
{
	throwing_from(NOTIFY, [] {
		open_world(IBAL_CQ_POLL);
		create_qps(IBAL_CQ_POLL);
		link_qps();
		require_ok(ibal_cq_arm(world.cq, false));
		exchange(REQUESTS);
		exchange(REQUESTS);
		close_world();
	});
}

/* Links two QPs that share an SRQ, and posts the receives to it. */
static void open_world_on_srq(unsigned receives)
{
	ibal_srq_attr attr = {};
	ibal_srq_t srq;

	open_world(IBAL_CQ_MANUAL);
	attr.on_reclaim = on_reclaim;
	require_ok(ibal_srq_create(world.pd, &attr, &srq));
	create_qps(IBAL_CQ_MANUAL, srq);
	link_qps();
	for (; world.posted < receives; world.posted++) {
		const ibv_recv_wr wr = { world.posted, nullptr, &world.sge, 1 };

		require_ok(ibal_srq_post_recv(srq, &wr));
	}
}

TEST(an_srqs_on_reclaim_may_throw)
{
	throwing_from(RECLAIM, [] {
		open_world_on_srq(3 * REQUESTS);
		post_sends(world.qps[0], REQUESTS);
		close_world();
	});
}

TEST(a_live_srq_reclaims_the_rest_after_a_throw)
{
	throwing_from(RECLAIM, [] {
		open_world_on_srq(REQUESTS);
		post_sends(world.qps[0], REQUESTS);
		require_ok(ibal_destroy(world.qps[1].obj));
		await([] { return world.back == REQUESTS; });
		close_world();
	});
}

TEST(a_device_tells_of_its_loss_after_a_throw_from_an_earlier_event)
{
	throwing_from(EVENT, [] {
		open_world(IBAL_CQ_DISPATCH);
		require_ok(ibal_soft_raise(world.dev.obj, IBV_EVENT_PORT_ERR));
		require_ok(ibal_soft_unplug(world.dev));
		await([] { return world.events[IBAL_EVENT_DEVICE_LOST]; });
		close_world();
		require_eq(world.events[IBAL_EVENT_VERBS], 1);
	});
}

TEST(a_devices_on_event_may_throw)
{
	throwing_from(EVENT, [] {
		open_world(IBAL_CQ_DISPATCH);
		create_qps(IBAL_CQ_DISPATCH);
		link_qps();
		post_recvs(world.qps[1], REQUESTS);
		require_ok(ibal_soft_unplug(world.dev));
		await([] {
			return world.events[IBAL_EVENT_DEVICE_LOST] &&
			       world.events[IBAL_EVENT_DISCONNECTED] == 2;
		});
		close_world();
		require_eq(world.events[IBAL_EVENT_DEVICE_LOST], 1);
	});
}

static ibal_pool_t pool;
static uint64_t held_buffer;

static void hold_buffer(ibal_qp_t, const ibv_wc *wc, int, void *)
{
	ibal_buffer buffer;

	if (wc->status != IBV_WC_SUCCESS)
		return;
	require_ok(ibal_pool_take(pool, wc, &buffer));
	held_buffer = buffer.id;
}

TEST(on_dry_may_throw)
{
	throwing_from(DRY, [] {
		ibal_pool_attr attr = {};
		ibal_qp_attr receiver = {};

		open_world(IBAL_CQ_DISPATCH);
		create_qps(IBAL_CQ_DISPATCH);
		receiver.send_cq = world.cq;
		receiver.on_completion = hold_buffer;
		receiver.on_reclaim = [](const ibv_wc *wc, int count, void *) {
			ibal_pool_reclaim(pool, wc, count);
		};
		require_ok(ibal_qp_create(world.pd, &receiver, &world.qps[1]));
		link_qps();
		attr.buffers = 1;
		attr.on_dry = [](ibal_pool_t, void *) {
			world.dry++;
			leave(DRY);
		};
		require_ok(ibal_pool_create(world.pd, &attr, &pool));
		require_ok(ibal_pool_attach_qp(pool, world.qps[1]));
		for (unsigned round = 1; round <= 2; round++) {
			post_sends(world.qps[0], 1);
			await([=] { return world.dry == round; });
			require_ok(ibal_pool_release(pool, held_buffer));
		}
		close_world();
	});
}

static ibal_pool_info pool_info()
{
	ibal_pool_info info;

	require_ok(ibal_pool_get_info(pool, &info));
	return info;
}

// The first line traces the post, before the device has it. The second tells of its refusal.
TEST(a_pool_tries_a_refill_again_after_on_log_throws_in_it)
{
	for (unsigned line = 0; line < 2; line++) {
		ibal_qp_counters counters = {};
		ibal_qp_attr receiver = {};
		ibal_pool_attr attr = {};

		world = {};
		open_world(IBAL_CQ_DISPATCH);
		receiver.send_cq = world.cq;
		require_ok(ibal_qp_create(world.pd, &receiver, &world.qps[1]));
		attr.buffers = 1;
		require_ok(ibal_pool_create(world.pd, &attr, &pool));
		require_ok(ibal_soft_fail(world.dev, IBAL_SOFT_POST_RECV, 1, 1, -ENOMEM));
		world.thrower = LOG;
		world.skipped = line;
		require_eq(catches([] { require_ok(ibal_pool_attach_qp(pool, world.qps[1])); }), 1);
		require_eq(pool_info().posted, 0);
		progress_until(world.al, [&] {
			require_ok(ibal_qp_get_counters(world.qps[1], &counters));
			return counters.recvs_posted == 1;
		});
		require_eq(pool_info().posted, 1);
		close_world();
	}
}

static void note_io(const ibal_io *io)
{
	require_eq(world.times_back[io->id]++, 0);
	world.back++;
}

static ibal_stream_attr stream_attr()
{
	ibal_stream_attr attr = {};

	attr.on_io = [](ibal_stream_t, const ibal_io *io, void *) {
		note_io(io);
		leave(IO);
	};
	attr.on_reclaim = [](const ibal_io *io, void *) {
		note_io(io);
		leave(RECLAIM);
	};
	attr.on_event = on_event;
	return attr;
}

static void live_streams()
{
	const ibal_stream_attr attr = stream_attr();
	const iovec byte = { world.memory, 1 }, other = { world.memory + 1, 1 };

	open_world(IBAL_CQ_DISPATCH);
	const sockaddr_storage address =
		listen_with([](ibal_connreq_t request, const ibal_peer *, void *) {
			const ibal_stream_attr same = stream_attr();

			require_ok(ibal_stream_accept(world.pd, request, &same, &world.streams[1]));
		});

	for (unsigned round = 1; round <= 2; round++) {
		require_ok(ibal_stream_connect(world.pd,
					       reinterpret_cast<const sockaddr *>(&address), &attr,
					       &world.streams[0]));
		await([=] { return world.events[IBAL_EVENT_CONNECTED] == 2 * round; });
		for (int i = 0; i < REQUESTS; i++) {
			require_ok(ibal_stream_write(world.streams[0], &byte, 1, world.posted++));
			require_ok(ibal_stream_read(world.streams[1], &other, 1, world.posted++));
		}
		await_all_back();
		for (int i = 0; i < REQUESTS; i++)
			require_ok(ibal_stream_read(world.streams[1], &other, 1, world.posted++));
		if (round == 2)
			break;
		require_ok(ibal_stream_abort(world.streams[0]));
		await([] { return world.events[IBAL_EVENT_DISCONNECTED] == 2; });
	}
	close_world();
}

TEST(a_streams_on_io_may_throw)
{
	throwing_from(IO, live_streams);
}

TEST(a_streams_on_event_may_throw)
{
	throwing_from(EVENT, live_streams);
}

TEST(a_streams_on_reclaim_may_throw)
{
	throwing_from(RECLAIM, live_streams);
}
