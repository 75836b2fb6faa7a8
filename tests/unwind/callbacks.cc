/* Callbacks of listeners, pools and streams that throw, or that switch fibers and come back. */
#include <netinet/in.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <vector>

#include <ibal/pool.h>
#include <ibal/stream.h>

extern "C" {
#include "tests/support/test.h"
}

#define require_ok(call) require_msg((call) == 0, "%s: %s", #call, ibal_last_error())

namespace
{

struct Thrown {
};

/* An instance with no threads, and a listener on the soft device. It is every object's context. */
struct Host {
	ibal_t al{};
	ibal_dev_t dev{};
	ibal_pd_t pd{};
	ibal_cq_t cq{};
	ibal_listener_t listener{};
	sockaddr_storage bound{};
	std::function<void(ibal_connreq_t)> on_request;
	std::function<void(const ibal_io &)> on_io;
	std::function<void(const ibal_event &)> on_event;
	unsigned caught = 0;
	unsigned lines_until_throw = 0; /* of the log; 0: none throws */

	static Host &of(void *context)
	{
		return *static_cast<Host *>(context);
	}

	Host()
	{
		sockaddr_in loopback{};
		ibal_listener_attr attr{};
		ibal_attr instance{};

		loopback.sin_family = AF_INET;
		loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		attr.obj.context = this;
		attr.address = reinterpret_cast<const sockaddr *>(&loopback);
		attr.on_request = [](ibal_connreq_t request, const ibal_peer *, void *context) {
			of(context).on_request(request);
		};
		instance.obj.context = this;
		instance.log_level = IBAL_LOG_TRACE;
		instance.on_log = [](ibal_log_level, const char *, void *context) {
			unsigned &lines = of(context).lines_until_throw;

			if (lines && --lines == 0)
				throw Thrown{};
		};
		require_ok(ibal_open(&instance, &al));
		require_ok(ibal_dev_open(al, "soft", nullptr, &dev));
		require_ok(ibal_pd_create(dev, nullptr, &pd));
		require_ok(ibal_cq_create(dev, nullptr, &cq));
		require_ok(ibal_listener_create(dev.obj, &attr, &listener));
		require_ok(ibal_listener_get_addr(listener, &bound));
	}

	const sockaddr *address() const
	{
		return reinterpret_cast<const sockaddr *>(&bound);
	}

	void catching(const std::function<void()> &call)
	{
		try {
			call();
		} catch (const Thrown &) {
			caught++;
		}
	}

	void run_until(const std::function<bool()> &done)
	{
		while (!done())
			catching([this] { require_ge(ibal_progress(al, 10), 0); });
	}

	/* A pin that an exception had left would make this give -EDEADLK. */
	void close() const
	{
		require_ok(ibal_close(al, 10000));
	}

	ibal_qp_t make_qp(ibal_qp_attr attr = {})
	{
		ibal_qp_t qp;

		attr.obj.context = this;
		attr.send_cq = cq;
		require_ok(ibal_qp_create(pd, &attr, &qp));
		return qp;
	}

	/* Only the first has callbacks. */
	std::array<ibal_stream_t, 2> connect_streams()
	{
		std::array<ibal_stream_t, 2> streams{};
		ibal_stream_attr attr{};

		attr.obj.context = this;
		attr.on_io = [](ibal_stream_t, const ibal_io *io, void *context) {
			of(context).on_io(*io);
		};
		attr.on_reclaim = [](const ibal_io *io, void *context) { of(context).on_io(*io); };
		attr.on_event = [](ibal_obj_t, const ibal_event *event, void *context) {
			if (of(context).on_event)
				of(context).on_event(*event);
		};
		on_request = [&](ibal_connreq_t request) {
			require_ok(ibal_stream_accept(pd, request, nullptr, &streams[1]));
		};
		require_ok(ibal_stream_connect(pd, address(), &attr, streams.data()));
		run_until([&] { return streams[1].obj != 0; });
		on_request = nullptr;
		return streams;
	}
};

char byte;
const iovec one_byte = { &byte, 1 };

uint64_t bytes_read(ibal_stream_t stream)
{
	ibal_stream_counters counters{};

	require_ok(ibal_stream_get_counters(stream, &counters));
	return counters.read;
}

/* Each operation must come back once, in the order of the ids. */
void throw_from_each(Host &host, uint64_t &back)
{
	host.on_io = [&back](const ibal_io &io) {
		require_eq(io.id, back++);
		throw Thrown{};
	};
}

} // namespace

TEST(a_listener_goes_on_after_on_request_throws_and_its_requests_stay_valid)
{
	std::vector<ibal_connreq_t> requests;
	Host host;

	host.on_request = [&](ibal_connreq_t request) {
		requests.push_back(request);
		throw Thrown{};
	};
	for (int i = 0; i < 3; i++)
		require_ok(ibal_qp_connect(host.make_qp(), host.address(), nullptr));
	host.run_until([&] { return requests.size() == 3; });
	require_eq(host.caught, 3);
	for (const ibal_connreq_t request : requests)
		require_ok(ibal_qp_accept(host.make_qp(), request, nullptr));
	host.close();
}

TEST(a_prepare_that_throws_rejects_the_request_and_ends_the_qp)
{
	std::vector<int> statuses;
	ibal_qp_attr attr{};
	Host host;

	attr.obj.context = &host;
	attr.send_cq = host.cq;
	attr.on_event = [](ibal_obj_t, const ibal_event *event, void *context) {
		Host::of(context).on_event(*event);
	};
	host.on_event = [&](const ibal_event &event) { statuses.push_back(event.status); };
	host.on_request = [&](ibal_connreq_t request) {
		const auto prepare = [](ibal_qp_t, void *) -> int { throw Thrown{}; };

		require_ok(ibal_connreq_accept(request, host.pd, &attr, prepare, nullptr));
	};
	require_ok(ibal_qp_connect(host.make_qp(attr), host.address(), nullptr));
	host.run_until([&] { return statuses.size() == 2; });
	require_eq(host.caught, 1);
	require_eq(std::count(statuses.begin(), statuses.end(), -ECANCELED), 1);
	require_eq(std::count(statuses.begin(), statuses.end(), -ECONNREFUSED), 1);
	host.close();
}

TEST(a_pool_goes_on_after_on_dry_throws)
{
	Host host;
	ibal_pool_attr attr{};
	ibal_qp_attr taker{};
	ibal_qp_addr address{};
	ibv_send_wr send{};
	static ibal_pool_t pool;
	static ibal_buffer buffer;

	attr.buffers = 1;
	attr.on_dry = [](ibal_pool_t, void *) { throw Thrown{}; };
	taker.on_completion = [](ibal_qp_t, const ibv_wc *wc, int count, void *) {
		for (int i = 0; i < count; i++)
			if (wc[i].opcode == IBV_WC_RECV)
				require_ok(ibal_pool_take(pool, &wc[i], &buffer));
	};
	const ibal_qp_t qp = host.make_qp(taker);

	require_ok(ibal_pool_create(host.pd, &attr, &pool));
	require_ok(ibal_pool_attach_qp(pool, qp));
	require_ok(ibal_qp_get_addr(qp, &address));
	require_ok(ibal_qp_link(qp, &address));
	send.opcode = IBV_WR_SEND;
	for (unsigned round = 1; round <= 2; round++) {
		require_ok(ibal_qp_post_send(qp, &send));
		host.run_until([&] { return host.caught == round; });
		require_ok(ibal_pool_release(pool, buffer.id));
	}
	host.close();
}

TEST(a_stream_whose_every_callback_throws_loses_and_doubles_nothing)
{
	std::vector<ibal_event_type> events;
	uint64_t back = 0;
	Host host;

	throw_from_each(host, back);
	host.on_event = [&](const ibal_event &event) {
		require_eq(event.status, 0);
		events.push_back(event.type);
		throw Thrown{};
	};
	const auto streams = host.connect_streams();

	for (uint64_t id = 0; id < 8; id++) {
		require_ok(ibal_stream_write(streams[0], &one_byte, 1, id));
		require_ok(ibal_stream_read(streams[1], &one_byte, 1, id));
	}
	host.run_until([&] { return back == 8 && bytes_read(streams[1]) == 8; });
	require_ok(ibal_stream_shutdown(streams[0]));
	require_ok(ibal_stream_shutdown(streams[1]));
	host.run_until([&] { return events.size() == 2; });
	require(events[0] == IBAL_EVENT_CONNECTED && events[1] == IBAL_EVENT_DISCONNECTED);
	require_eq(host.caught, 10);
	host.close();
}

TEST(what_a_callback_wrote_before_it_threw_out_of_ibal_stream_process_is_sent)
{
	Host host;
	const auto streams = host.connect_streams();
	uint64_t back = 0;

	host.on_io = [&](const ibal_io &) { back++; };
	require_ok(ibal_stream_write(streams[0], &one_byte, 1, 0));
	require_ok(ibal_stream_read(streams[1], &one_byte, 1, 0));
	host.run_until([&] { return bytes_read(streams[1]) == 1 && !ibal_progress(host.al, 0); });

	host.on_io = [&](const ibal_io &) {
		if (++back == 2) {
			require_ok(ibal_stream_write(streams[0], &one_byte, 1, 2));
			throw Thrown{};
		}
	};
	require_ok(ibal_stream_write(streams[0], nullptr, 0, 1));
	host.catching([&] { ibal_stream_process(streams[0], 8); });
	require_eq(host.caught, 1);
	require_ok(ibal_stream_read(streams[1], &one_byte, 1, 0));
	host.run_until([&] { return back == 3 && bytes_read(streams[1]) == 2; });
	host.close();
}

TEST(a_streams_teardown_finishes_though_on_reclaim_throws)
{
	uint64_t back = 0;
	Host host;
	const auto streams = host.connect_streams();

	throw_from_each(host, back);
	for (uint64_t id = 0; id < 3; id++)
		require_ok(ibal_stream_read(streams[0], &one_byte, 1, id));
	require_ok(ibal_destroy(streams[0].obj));
	host.run_until([&] { return back == 3; });
	require_eq(host.caught, 3);
	require_ok(ibal_destroy_wait(streams[0].obj, 10000));
	host.close();
}

TEST(whichever_line_on_log_throws_at_a_stream_and_a_pool_can_be_closed)
{
	for (unsigned line = 1;; line++) {
		uint64_t accepted = 0, back = 0;
		ibal_stream_t another;
		ibal_pool_attr attr{};
		ibal_pool_t pool;
		Host host;
		const auto streams = host.connect_streams();

		host.on_io = [&](const ibal_io &) { back++; };
		host.on_request = [](ibal_connreq_t) {};
		require_ok(ibal_stream_write(streams[0], &one_byte, 1, accepted++));
		host.run_until([&] { return back == accepted; });
		attr.buffers = 2;
		require_ok(ibal_pool_create(host.pd, &attr, &pool));

		host.lines_until_throw = line;
		/* The write is queued before anything is logged. */
		host.catching([&] {
			require_ok(ibal_stream_write(streams[0], &one_byte, 1, accepted++));
		});
		host.catching([&] { ibal_stream_process(streams[1], 8); });
		host.catching([&] { require_ok(ibal_pool_attach_qp(pool, host.make_qp())); });
		host.catching([&] {
			require_ok(ibal_stream_connect(host.pd, host.address(), nullptr, &another));
		});
		host.run_until([&] { return back == accepted; });
		host.lines_until_throw = 0;
		host.close();
		require_eq(back, accepted);
		if (!host.caught) {
			require_gt(line, 64); /* a new stream posts so many receives */
			return;
		}
	}
}

TEST(a_stream_takes_calls_while_on_io_is_suspended_in_a_fiber)
{
	static std::array<char, 1 << 20> stack;
	static ucontext_t home, fiber;
	static ibal_stream_t stream;
	uint64_t back = 0;

	if (test_mode_is("asan"))
		test_skip("AddressSanitizer does not follow swapcontext()");
	Host host;
	const auto streams = host.connect_streams();

	stream = streams[0];
	host.on_io = [&](const ibal_io &io) {
		require_eq(io.id, back++);
		if (io.id == 1)
			require_eq(swapcontext(&fiber, &home), 0);
	};
	require_ok(ibal_stream_write(stream, &one_byte, 1, 0));
	host.run_until([&] { return back == 1; });
	require_ok(ibal_stream_write(stream, &one_byte, 1, 1));
	require_eq(getcontext(&fiber), 0);
	fiber.uc_stack = { stack.data(), 0, stack.size() };
	fiber.uc_link = &home;
	makecontext(
		&fiber, [] { require_eq(ibal_stream_process(stream, 8), 2); }, 0);
	require_eq(swapcontext(&home, &fiber), 0);

	require_ok(ibal_stream_write(stream, &one_byte, 1, 2));
	require_eq(ibal_stream_process(stream, 8), 0);
	require_eq(back, 2);
	require_eq(swapcontext(&home, &fiber), 0);
	require_eq(back, 3);
	for (int i = 0; i < 3; i++)
		require_ok(ibal_stream_read(streams[1], &one_byte, 1, 0));
	host.run_until([&] { return bytes_read(streams[1]) == 3; });
	host.close();
}
