/*
 * One connection, speaking the exchange of rdma-core's rping. In each round:
 *
 *   client                              server
 *   sends an advert for its source  ->  reads the source, then sends a go-ahead
 *   sends an advert for its sink    ->  writes the text to the sink, then sends a go-ahead
 */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ping/ping.h"

/* Every message is one of these, big-endian. A go-ahead's content means nothing. */
struct advert {
	uint64_t address;
	uint32_t rkey;
	uint32_t size;
};

/* Registered separately from the text, so that the peer cannot access it. */
struct messages {
	struct advert in, source, sink, go_ahead;
};

struct session {
	struct ping *ping;
	ibal_pd_t pd; /* all the rest depends on it, and its on_destroyed frees the session */
	ibal_cq_t cq;
	ibal_qp_t qp;
	uint32_t messages_lkey, text_lkey, text_rkey;
	bool second_half; /* of a round */
	bool ending;
	unsigned long rounds;
	uint64_t started, stopped;
	uint32_t length; /* of the text that the server has read */
	struct messages messages;
	char text[]; /* the client's source and sink, or the server's one buffer */
};

static void end_session(struct session *session)
{
	session->ending = true;
	ibal_destroy(session->pd.obj);
}

static void give_up(struct session *session, const char *why)
{
	if (!session->ending)
		ping_fail(session->ping, "%s", why);
	end_session(session);
}

/*
 * Ignore a post that fails because the connection has ended: IBAL_EVENT_DISCONNECTED will say why.
 */
static void check_post(struct session *session, int err)
{
	if (err && err != -ENOTCONN && err != -ENODEV)
		give_up(session, ibal_last_error());
}

static int expect_message(struct session *session)
{
	struct ibv_sge sge = { (uintptr_t)&session->messages.in, sizeof(struct advert),
			       session->messages_lkey };

	return ibal_qp_post_recv(session->qp,
				 &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 });
}

static void send_message(struct session *session, const struct advert *message)
{
	struct ibv_sge sge = { (uintptr_t)message, sizeof(*message), session->messages_lkey };
	const struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	check_post(session, ibal_qp_post_send(session->qp, &wr));
}

static void start_round(struct session *session)
{
	const uint32_t size = session->ping->size;
	const unsigned long letters = 'z' - 'A' + 1;
	const int at = snprintf(session->text, size, "rdma-ping-%lu: ", session->rounds);

	for (uint32_t i = (uint32_t)at; i < size; i++)
		session->text[i] = (char)('A' + (session->rounds + i - (uint32_t)at) % letters);
	session->text[size - 1] = '\0';
	send_message(session, &session->messages.source);
}

static void client_received(struct session *session)
{
	const struct ping *ping = session->ping;
	const char *sink = session->text + ping->size;

	if (!session->second_half) {
		send_message(session, &session->messages.sink);
		return;
	}
	if (ping->validate && memcmp(session->text, sink, ping->size) != 0) {
		give_up(session, "the server sent back other text than it was given");
		return;
	}
	if (ping->verbose)
		printf("ping data: %.*s\n", (int)ping->size, sink);
	session->stopped = ibal_now();
	if (++session->rounds == ping->count)
		ibal_qp_disconnect(session->qp);
	else
		start_round(session);
}

static void transfer(struct session *session, enum ibv_wr_opcode opcode,
		     const struct advert *advert, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)session->text, length, session->text_lkey };
	const struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = opcode,
		.wr.rdma = { be64toh(advert->address), be32toh(advert->rkey) },
	};

	check_post(session, ibal_qp_post_send(session->qp, &wr));
}

static void server_received(struct session *session, const struct advert *advert)
{
	const uint32_t size = be32toh(advert->size);
	uint32_t length;

	if (!size || size > PING_MAX_SIZE) {
		give_up(session, "the client's buffer is empty, or larger than 65535 bytes");
	} else if (!session->second_half) {
		session->length = size;
		transfer(session, IBV_WR_RDMA_READ, advert, size);
	} else {
		length = size < session->length ? size : session->length;
		transfer(session, IBV_WR_RDMA_WRITE, advert,
			 (uint32_t)strnlen(session->text, length - 1) + 1);
		session->rounds++;
	}
}

static void received(struct session *session, uint32_t length)
{
	const struct advert advert = session->messages.in;

	if (length != sizeof(advert)) {
		give_up(session, "the peer does not speak rping's exchange");
		return;
	}
	/* Repost before replying: on iWARP a message that finds no receive ends the connection. */
	check_post(session, expect_message(session));
	if (session->ping->server)
		server_received(session, &advert);
	else
		client_received(session);
	session->second_half = !session->second_half;
}

static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct session *session = context;

	(void)qp;
	for (int i = 0; i < count && wc[i].status == IBV_WC_SUCCESS && !session->ending; i++) {
		if (wc[i].opcode == IBV_WC_RDMA_READ && session->ping->verbose)
			printf("server ping data: %.*s\n", (int)session->length, session->text);
		if (wc[i].opcode == IBV_WC_RDMA_READ || wc[i].opcode == IBV_WC_RDMA_WRITE)
			send_message(session, &session->messages.go_ahead);
		else if (wc[i].opcode == IBV_WC_RECV)
			received(session, wc[i].byte_len);
	}
}

static void disconnected(struct session *session, const struct ibal_event *event)
{
	struct ping *ping = session->ping;
	const char *what = session->started ? "the connection failed" : "cannot connect";

	if (event->status == -EIO)
		ping_fail(ping, "%s: %s", what, ibv_wc_status_str(event->wc_status));
	else if (event->status)
		ping_fail(ping, "%s: %s", what, strerror(-event->status));
	else if (!ping->server && (!ping->count || session->rounds < ping->count))
		ping_fail(ping, "the server hung up after %lu rounds", session->rounds);
	end_session(session);
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	struct session *session = context;

	(void)qp;
	if (event->type == IBAL_EVENT_DISCONNECTED)
		disconnected(session, event);
	if (event->type != IBAL_EVENT_CONNECTED)
		return;
	session->started = ibal_now();
	session->ping->connected = true;
	if (!session->ping->server)
		start_round(session);
}

static void on_destroyed(void *context)
{
	struct session *session = context;
	struct ping *ping = session->ping;

	if (ping->server && session->started)
		printf("served %lu rounds\n", session->rounds);
	else if (session->rounds)
		printf("%lu rounds of %u bytes%s, %.1f us each\n", session->rounds, ping->size,
		       ping->validate ? " checked" : "",
		       (double)(session->stopped - session->started) / 1e3 /
			       (double)session->rounds);
	ping->done |= !ping->persistent;
	free(session);
}

static int add_memory(struct session *session, void *addr, size_t length, unsigned access,
		      uint32_t *lkey, uint32_t *rkey)
{
	const struct ibal_mr_attr attr = { .addr = addr, .length = length, .access = access };
	ibal_mr_t mr;
	const int err = ibal_mr_create(session->pd, &attr, &mr);

	return err ? err : ibal_mr_keys(mr, lkey, rkey);
}

static int create_resources(struct session *session, ibal_dev_t dev, size_t text_size)
{
	const struct ibal_cq_attr cq_attr = { .obj.owner = session->pd.obj, .size = 64 };
	/* On iWARP the target of a read needs remote write access too. */
	int err = add_memory(session, session->text, text_size,
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
				     IBV_ACCESS_REMOTE_WRITE,
			     &session->text_lkey, &session->text_rkey);

	if (!err)
		err = add_memory(session, &session->messages, sizeof(session->messages),
				 IBV_ACCESS_LOCAL_WRITE, &session->messages_lkey, NULL);
	return err ? err : ibal_cq_create(dev, &cq_attr, &session->cq);
}

static struct ibal_qp_attr qp_attr_of(struct session *session, uint8_t port)
{
	return (struct ibal_qp_attr){
		.obj.context = session,
		.send_cq = session->cq,
		.cap = { .max_send_wr = 16, .max_recv_wr = 2 },
		.port = port,
		.on_completion = on_completion,
		.on_event = on_event,
	};
}

static int prepare(ibal_qp_t qp, void *context)
{
	struct session *session = context;

	session->qp = qp;
	return expect_message(session);
}

static struct session *open_session(struct ping *ping, ibal_dev_t dev)
{
	const size_t text_size = ping->server ? PING_MAX_SIZE : 2 * (size_t)ping->size;
	struct session *session = calloc(1, sizeof(*session) + text_size);
	const struct ibal_obj_attr attr = { .context = session, .on_destroyed = on_destroyed };

	if (!session || ibal_pd_create(dev, &attr, &session->pd)) {
		ping_fail(ping, "%s", session ? ibal_last_error() : strerror(ENOMEM));
		ping->done |= !ping->persistent;
		free(session);
		return NULL;
	}
	session->ping = ping;
	if (!create_resources(session, dev, text_size))
		return session;
	give_up(session, ibal_last_error());
	return NULL;
}

static struct advert advertise(const struct session *session, const char *buffer)
{
	return (struct advert){ htobe64((uintptr_t)buffer), htobe32(session->text_rkey),
				htobe32(session->ping->size) };
}

void ping_connect(struct ping *ping, ibal_dev_t dev)
{
	const struct ibal_conn_attr attr = { .timeout_ms = ping->timeout_ms };
	const struct sockaddr *address = ping->address->ai_addr;
	struct session *session = open_session(ping, dev);
	struct ibal_qp_attr qp_attr;
	ibal_qp_t qp;

	if (!session)
		return;
	qp_attr = qp_attr_of(session, address_device_port(address, dev));
	session->messages.source = advertise(session, session->text);
	session->messages.sink = advertise(session, session->text + ping->size);
	if (ibal_qp_create(session->pd, &qp_attr, &qp) || prepare(qp, session) ||
	    ibal_qp_connect(qp, address, &attr))
		give_up(session, ibal_last_error());
}

void ping_accept(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct ping *ping = context;
	const struct ibal_conn_attr attr = { .timeout_ms = ping->timeout_ms };
	struct session *session = open_session(ping, peer->dev);

	if (session) {
		const struct ibal_qp_attr qp_attr = qp_attr_of(session, peer->port);

		if (ibal_connreq_accept(request, session->pd, &qp_attr, prepare, &attr))
			give_up(session, ibal_last_error());
	}
	ibal_destroy(request.obj); /* rejects it, unless it has been answered */
	if (!ping->persistent)
		ibal_destroy(ping->listener.obj);
}
