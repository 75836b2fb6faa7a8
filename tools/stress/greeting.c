/* Listeners, connects and accepts, and the private data that they exchange. */
#include <endian.h>
#include <string.h>

#include "tools/stress/fabric.h"

/* Changes with the layout of a greeting, a window or a payload. */
#define PROTOCOL UINT64_C(0x6962616c73747201)
#define WORDS 6
#define ACCEPT_TIMEOUT_MS 5000

struct kind listeners = {
	.name = "listener",
	.size = sizeof(struct listener),
	.table_size = 2,
	.limit = 8,
};

static const struct addrinfo *_Atomic answering;

static uint64_t digest(const uint64_t *words)
{
	uint64_t sum = PROTOCOL;

	for (unsigned i = 0; i < WORDS - 1; i++)
		sum = scramble(sum ^ le64toh(words[i]));
	return htole64(sum);
}

static struct ibal_conn_attr greeting_write(uint64_t words[WORDS], const struct greeting *greeting)
{
	const struct card *card = &greeting->card;

	words[0] = htole64(card->window);
	words[1] = htole64((uint64_t)card->rkey << 32 | card->id);
	words[2] = htole64(card->features);
	words[3] = htole64(greeting->wish);
	words[4] = htole64(greeting->target);
	words[5] = digest(words);
	return (struct ibal_conn_attr){ .private_data = words,
					.private_data_len = WORDS * sizeof(*words) };
}

bool greeting_read(struct greeting *greeting, const void *data, size_t length)
{
	uint64_t words[WORDS];

	if (length < sizeof(words))
		return false;
	memcpy(words, data, sizeof(words));
	greeting->card.window = le64toh(words[0]);
	greeting->card.rkey = (uint32_t)(le64toh(words[1]) >> 32);
	greeting->card.id = (uint32_t)le64toh(words[1]);
	greeting->card.features = (uint32_t)le64toh(words[2]);
	greeting->wish = (uint32_t)le64toh(words[3]);
	greeting->target = le64toh(words[4]);
	return words[5] == digest(words);
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct listener *listener = context_enter(context);
	struct greeting greeting = { .port = peer->port };

	if (atomic_exchange(&listener->in_request, true))
		fail("two on_request calls of one listener overlap");
	/*
	 * A connect from another program is not a violation. If our own greeting is damaged, the
	 * other end sees a refusal.
	 */
	if (greeting_read(&greeting, peer->private_data, peer->private_data_len))
		listener->on_request(request, &greeting);
	else
		destroy_handle(request.obj);
	inject_action();
	listener->in_request = false;
	context_leave(&listener->node);
}

struct listener *listener_create(void (*handler)(ibal_connreq_t, const struct greeting *))
{
	struct ibal_listener_attr attr = { .on_request = on_request };
	struct listener *listener = node_new(&listeners, &attr.obj);
	struct node *node = &listener->node;
	int err;

	listener->on_request = handler;
	if (!node_needs(node, world.dev.obj)) {
		node_abandon(node);
		return NULL;
	}
	/*
	 * Before the workers start there are no races or faults, so a failure means a bad address.
	 */
	do {
		attr.address = options.address->ai_addr;
		err = ibal_listener_create(world.dev.obj, &attr, &node->handle.listener);
	} while (!world.begun && address_try_next_listener(err, &options.address));
	if (err && !world.begun)
		refuse("%s", ibal_last_error());
	if (!node_born(node, err, "ibal_listener_create"))
		return NULL;
	if (succeeded(ibal_listener_get_addr(node->handle.listener, &listener->address),
		      "ibal_listener_get_addr"))
		return listener;
	node_destroy(node);
	node_put(node);
	return NULL;
}

static void turn_away(ibal_connreq_t request, const struct greeting *greeting)
{
	greet_reject(request, greeting->wish);
}

/* Gives the first address of --connect that a verbs device leads to. It looks them all up. */
static const struct addrinfo *find_a_route(void)
{
	const struct addrinfo *first = NULL;
	struct ibal_dev_info info;

	for (const struct addrinfo *found = options.addresses; found; found = found->ai_next)
		if (!ibal_dev_find(found->ai_addr, &info, NULL) && !first)
			first = found;
	if (!first)
		refuse("%s", ibal_last_error());
	return first;
}

/*
 * librdmacm opens a device, and keeps it open, when an address first resolves to it. Make that
 * happen before the leak check takes its baseline.
 */
void fabric_probe(void)
{
	if (!options.address)
		return;
	if (!options.connect)
		node_put(&listener_create(turn_away)->node);
	else if (!(world.info.features & IBAL_DEV_SOFT))
		options.address = find_a_route();
	if (!options.port)
		options.port = address_device_port(options.address->ai_addr, world.dev);
}

static bool began(int err, const char *call)
{
	return !(options.faults && err == -ENOTCONN) && succeeded(err, call);
}

static int greet_connect(struct qp *qp, const struct sockaddr *address, struct greeting greeting,
			 int timeout_ms)
{
	struct ibal_conn_attr attr;
	uint64_t words[WORDS];

	greeting.card = qp->own;
	attr = greeting_write(words, &greeting);
	attr.timeout_ms = timeout_ms;
	qp->by_address = true;
	qp->is_active = true;
	return ibal_qp_connect(qp->node.handle.qp, address, &attr);
}

static const struct addrinfo *next_remote(void)
{
	static const struct addrinfo *_Atomic next;
	const struct addrinfo *remote = next;

	if (!remote)
		remote = options.addresses;
	next = remote->ai_next;
	return remote;
}

bool connect_to_remote(struct qp *qp, struct greeting greeting, int timeout_ms)
{
	const struct addrinfo *known = answering;
	int err;

	qp->remote = known ? known : next_remote();
	err = greet_connect(qp, qp->remote->ai_addr, greeting, timeout_ms);
	/* This host may be unable to use some addresses of a name. */
	if (err && !known && options.addresses->ai_next)
		return false;
	return began(err, "ibal_qp_connect");
}

void connect_answered(const struct qp *qp)
{
	if (qp->remote)
		answering = qp->remote;
}

/*
 * The QP keeps a reference to the listener, so that no other program can take its port while the
 * connect is in progress.
 */
bool connect_to_listener(struct qp *qp, ibal_obj_t obj, struct greeting greeting, int timeout_ms)
{
	struct listener *listener = node_get(obj);
	bool connecting;

	if (!listener)
		return false;
	connecting = node_keep(&qp->node, obj) &&
		     began(greet_connect(qp, (const struct sockaddr *)&listener->address, greeting,
					 timeout_ms),
			   "ibal_qp_connect");
	node_put(&listener->node);
	return connecting;
}

bool greet_accept(struct qp *qp, ibal_connreq_t request, const struct greeting *theirs)
{
	uint64_t words[WORDS];
	struct ibal_conn_attr attr =
		greeting_write(words, &(struct greeting){ .card = qp->own, .wish = theirs->wish });
	int err;

	attr.timeout_ms = ACCEPT_TIMEOUT_MS;
	qp->by_address = true;
	qp_meet(qp, &theirs->card);
	err = ibal_qp_accept(qp->node.handle.qp, request, &attr);
	/* Another thread may have ended a QP that was made in advance. */
	return err != -ENOTCONN && began(err, "ibal_qp_accept");
}

void greet_reject(ibal_connreq_t request, uint32_t wish)
{
	uint64_t words[WORDS];
	struct ibal_conn_attr attr = greeting_write(words, &(struct greeting){ .wish = wish });

	succeeded(ibal_connreq_reject(request, &attr), "ibal_connreq_reject");
}
