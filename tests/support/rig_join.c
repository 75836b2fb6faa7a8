/* Joins two of the rig's QPs, by a link or through a listener that serves that one connection. */
#include "tests/support/rig_bytes.h"

#include <arpa/inet.h>
#include <ibal/cm.h>
#include <stdlib.h>

#ifdef HAVE_RDMACM
#include <rdma/rdma_cma.h>

void rig_prime_rdmacm(void)
{
	struct ibv_context **list = getenv("IBAL_TEST_ADDRESS") ? rdma_get_devices(NULL) : NULL;

	if (list)
		rdma_free_devices(list);
}
#else
void rig_prime_rdmacm(void)
{
}
#endif

struct usher {
	struct watch watch;
	_Atomic ibal_obj_t request;
};

static void link_ends(struct end *a, struct end *b)
{
	struct ibal_qp_addr of_a, of_b;

	require_ok(ibal_qp_get_addr(a->qp, &of_a));
	require_ok(ibal_qp_get_addr(b->qp, &of_b));
	require_ok(ibal_qp_link(a->qp, &of_b));
	require_ok(ibal_qp_link(b->qp, &of_a));
}

static void note_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct usher *usher = context;

	(void)peer;
	usher->request = request.obj;
}

static struct usher *open_usher(struct rig *rig, struct sockaddr_storage *address)
{
	const char *text = getenv("IBAL_TEST_ADDRESS");
	struct sockaddr_in own = { .sin_family = AF_INET };
	struct ibal_listener_attr attr = {
		.address = (const struct sockaddr *)&own,
		.on_request = note_request,
		.timeout_ms = -1,
	};
	struct usher *usher = rig_watch(rig, sizeof(*usher), &attr.obj);
	ibal_listener_t listener;
	int err;

	if (!text && !(rig->info.features & IBAL_DEV_SOFT))
		test_skip("set IBAL_TEST_ADDRESS to the address of %s", rig->info.name);
	require_msg(inet_pton(AF_INET, text ? text : "127.0.0.1", &own.sin_addr) == 1,
		    "IBAL_TEST_ADDRESS is not an IPv4 address");
	err = ibal_listener_create(rig->dev.obj, &attr, &listener);
	if (err == -EOPNOTSUPP)
		test_skip("%s", ibal_last_error());
	require_ok(err);
	usher->watch.obj = listener.obj;
	require_ok(ibal_listener_get_addr(listener, address));
	return usher;
}

static void connect_ends(struct end *a, struct end *b)
{
	struct sockaddr_storage address;
	struct usher *usher = open_usher(b->watch.rig, &address);

	require_ok(ibal_qp_connect(a->qp, (const struct sockaddr *)&address, NULL));
	while (!usher->request)
		rig_step();
	require_ok(ibal_qp_accept(b->qp, (ibal_connreq_t){ usher->request }, NULL));
	rig_destroy(&usher->watch);
	await_event(&a->watch, IBAL_EVENT_CONNECTED);
	await_event(&b->watch, IBAL_EVENT_CONNECTED);
}

void rig_join(struct end *a, struct end *b)
{
	if (a->watch.rig->connects)
		connect_ends(a, b);
	else
		link_ends(a, b);
	transfers_join(a, b);
}
