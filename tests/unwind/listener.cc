// A listener on the instance, whose second kind of device is that of ibal-sim.
#include "tests/unwind/unwind.h"

#include <arpa/inet.h>
#include <cstdlib>
#include <unistd.h>

#include <ibal/ibal.h>

static unsigned requests;

// A plain socket needs no dispatcher, so the whole request is there before the listener runs.
static int send_soft_request(const sockaddr_storage &address)
{
	// With CRCs, revision 1 and no private data.
	static const char frame[] = "MPA ID Req Frame\x40\x01\x00\x00";
	const int fd = socket(AF_INET, SOCK_STREAM, 0);

	require_eq(connect(fd, reinterpret_cast<const sockaddr *>(&address), sizeof(sockaddr_in)),
		   0);
	require_eq(write(fd, frame, sizeof(frame) - 1), sizeof(frame) - 1);
	return fd;
}

TEST(a_listener_serves_a_new_device_though_on_request_throws_in_the_same_run)
{
	ibal_listener_attr attr = {};
	ibal_qp_attr qp_attr = {};
	sockaddr_in loopback = {};
	sockaddr_storage address;
	ibal_listener_t listener;
	ibal_dev_t soft, verbs;
	ibal_pd_t pd;
	ibal_qp_t qp;
	ibal_t al;

	require_msg(getenv("IBAL_SIM_RUN"), "this test runs only under ibal-sim");
	require_ok(ibal_open(nullptr, &al));
	require_ok(ibal_dev_open(al, "soft", nullptr, &soft));
	loopback.sin_family = AF_INET;
	loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	attr.address = reinterpret_cast<sockaddr *>(&loopback);
	// The request stays unanswered, so that nothing else wakes the listener.
	attr.on_request = [](ibal_connreq_t, const ibal_peer *, void *) {
		if (!requests++)
			throw thrown();
	};
	require_ok(ibal_listener_create(al.obj, &attr, &listener));
	require_ok(ibal_listener_get_addr(listener, &address));
	const int fd = send_soft_request(address);

	require_ok(ibal_dev_open(al, "rxe0", nullptr, &verbs));
	require_eq(progress_until(al, [] { return requests == 1; }), 1);
	require_ge(ibal_progress(al, 0), 0);

	require_ok(ibal_pd_create(verbs, nullptr, &pd));
	require_ok(ibal_cq_create(verbs, nullptr, &qp_attr.send_cq));
	require_ok(ibal_qp_create(pd, &qp_attr, &qp));
	require_ok(ibal_qp_connect(qp, reinterpret_cast<sockaddr *>(&address), nullptr));
	progress_until(al, [] { return requests == 2; });
	require_ok(ibal_close(al, 5000));
	close(fd);
}
