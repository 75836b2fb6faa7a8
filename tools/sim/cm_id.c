/*
 * The life of an id, and its handshake. Each connection has a Unix socket, which carries REQ, REP,
 * RTU and REJ. Shutting it down stands for DREQ and DREP, so a process that dies disconnects, as it
 * does under the kernel.
 */
#include "tools/sim/cm_id.h"

#include <netinet/ip.h>
#include <unistd.h>

#define MAX_BACKLOG 1024
#define RETRY_MS 10
#define LISTENER_GRACE_MS 1000
/* The values of the kernel's timers on RoCE. */
#define DREQ_TIMEOUT_MS 69000
#define TIMEWAIT_MS 512
#define DEFAULT_ACK_TIMEOUT 17

enum {
	REJECT_NO_LISTENER = 8,
	REJECT_BY_CONSUMER = 28,
	REJECT_TIMEOUT = 4,
	UD_NO_LISTENER = 1,
	UD_REJECTED = 2,
};

enum message_kind {
	REQ,
	REP,
	REJ,
	RTU
};

/* A program gets all the private data that the message has room for, padded with zeros. */
static const uint8_t private_data_room[2][RTU + 1] = {
	{ [REQ] = 56, [REP] = 196, [REJ] = 148 },
	{ [REQ] = 180, [REP] = 136, [REJ] = 136 },
};

struct message {
	enum message_kind kind;
	uint32_t psn, reason;
	uint8_t traffic_class;
	union ibv_gid gid;
	union cm_address from, to;
	struct rdma_ucm_conn_param param;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all = { .next = &all, .prev = &all };
static struct hash by_number;
static uint32_t last_number;

static ibal_task_fn run;

void cm_lock(void)
{
	pthread_mutex_lock(&lock);
}

void cm_unlock(void)
{
	pthread_mutex_unlock(&lock);
}

static bool is_datagram(const struct cm_id *id)
{
	return id->qp_type == IBV_QPT_UD;
}

struct cm_id *id_find(uint32_t number)
{
	struct hash_node *node = hash_find(&by_number, number);

	return node ? container_of(node, struct cm_id, by_number) : NULL;
}

int id_new(uint16_t space, enum ibv_qp_type qp_type, struct cm_id **made)
{
	static const struct ibal_class cls = { .name = "id", .size = sizeof(struct cm_id) };
	ibal_obj_t handle;
	struct cm_id *id;
	int err = device_new_object(&cls, (void **)&id);

	if (err)
		return err;
	ibal_task_init(&id->task, id, 0, run, id);
	err = ibal_obj_commit(id, &handle);
	if (err)
		return err;
	do
		id->number = ++last_number & INT32_MAX;
	while (id_find(id->number));
	id->qp_type = qp_type;
	id->port = (struct port){ .space = space, .lock_fd = -1 };
	id->fd = -1;
	id->ack_timeout = DEFAULT_ACK_TIMEOUT;
	id->psn = hash_mix(ibal_now()) & 0xffffff;
	list_init(&id->events.unread);
	list_init(&id->on_owner);
	list_init(&id->requests);
	list_append(&all, &id->on_all);
	ibal__hash_add(&by_number, &id->by_number, id->number);
	*made = id;
	return 0;
}

static void stop_watching(struct cm_id *id)
{
	ibal_task_watch(&id->task, -1, 0);
	ibal_task_set_timer(&id->task, -1);
}

/*
 * close() alone is not enough: a child that is being spawned has a copy of the descriptor until its
 * exec.
 */
static void hang_up(struct cm_id *id, enum id_state state)
{
	id->state = state;
	stop_watching(id);
	if (id->fd < 0)
		return;
	shutdown(id->fd, SHUT_RDWR);
	close(id->fd);
	id->fd = -1;
}

static void destroy_one(struct cm_id *id)
{
	hang_up(id, ID_OVER);
	port_unbind(&id->port);
	list_remove(&id->on_owner);
	list_remove(&id->on_all);
	ibal__hash_remove(&by_number, &id->by_number);
	ibal_destroy(ibal_obj_handle(id));
}

uint32_t id_destroy(struct cm_id *id)
{
	const uint32_t reported = file_withdraw(id->file, &id->events, NULL);

	while (!list_empty(&id->requests))
		destroy_one(container_of(id->requests.next, struct cm_id, on_owner));
	destroy_one(id);
	return reported;
}

void id_move(struct cm_id *id, struct file *file)
{
	if (id->listener)
		id->listener->backlog++;
	id->listener = NULL;
	id->file = file;
	list_remove(&id->on_owner);
	list_append(&file->contents, &id->on_owner);
}

static void post(struct cm_id *id, struct rdma_ucm_event_resp *event)
{
	struct cm_id *to = event->event == CM_CONNECT_REQUEST ? id->listener : id;

	event->uid = to->uid;
	event->id = id->number;
	if (to->uid)
		file_post(to->file, &to->events, event, sizeof(*event));
}

void id_raise(struct cm_id *id, enum cm_event event, int status)
{
	post(id, &(struct rdma_ucm_event_resp){ .event = event, .status = (uint32_t)status });
}

struct ib_uverbs_ah_attr id_path_to(const struct cm_id *id, const union ibv_gid *gid)
{
	struct ib_uverbs_ah_attr path = {
		.grh = { .hop_limit = IPDEFTTL, .traffic_class = id->traffic_class },
		.is_global = 1,
		.port_num = SIM_PORT,
	};

	memcpy(path.grh.dgid, gid->raw, sizeof(gid->raw));
	return path;
}

/* The program sees the peer's read depths from its own side. */
static void raise_message(struct cm_id *id, enum cm_event type, const struct message *message)
{
	const struct rdma_ucm_conn_param *param = &message->param;
	const uint8_t length = private_data_room[is_datagram(id)][message->kind];
	struct rdma_ucm_event_resp event = { .event = type, .status = message->reason };

	if (is_datagram(id)) {
		event.param.ud.qp_num = param->qp_num;
		event.param.ud.qkey = CM_UDP_QKEY;
		event.param.ud.ah_attr = id_path_to(id, &id->peer_gid);
		event.param.ud.private_data_len = length;
		memcpy(event.param.ud.private_data, param->private_data, length);
	} else {
		event.param.conn = *param;
		event.param.conn.private_data_len = length;
		event.param.conn.responder_resources = param->initiator_depth;
		event.param.conn.initiator_depth = param->responder_resources;
	}
	post(id, &event);
}

/* If the peer has gone, the socket's end of file will say so. */
static int send_message(const struct cm_id *id, enum message_kind kind, uint32_t reason,
			const struct rdma_ucm_conn_param *param)
{
	struct message message;

	if (param->private_data_len > private_data_room[is_datagram(id)][kind])
		return -EINVAL;
	memset(&message, 0, sizeof(message));
	message.kind = kind;
	message.psn = id->psn;
	message.reason = reason;
	message.traffic_class = id->traffic_class;
	message.gid = device_gid(0);
	message.from = id->port.address;
	message.to = id->peer;
	message.param = *param;
	memset(message.param.private_data + param->private_data_len, 0,
	       sizeof(param->private_data) - param->private_data_len);
	send(id->fd, &message, sizeof(message), MSG_NOSIGNAL);
	return 0;
}

static void learn_peer(struct cm_id *id, const struct message *message)
{
	id->peer_gid = message->gid;
	id->peer_qp_num = message->param.qp_num;
	id->peer_psn = message->psn;
	id->responder_resources = message->param.initiator_depth;
	id->initiator_depth = message->param.responder_resources;
	id->rnr_retry_count = min_u32(message->param.rnr_retry_count, 7);
}

static void take_request(struct cm_id *id, const struct message *message)
{
	if (message->kind != REQ || !id->listener->backlog || id->listener->state != ID_LISTENING) {
		destroy_one(id);
		return;
	}
	id->listener->backlog--;
	learn_peer(id, message);
	id->retry_count = min_u32(message->param.retry_count, 7);
	id->traffic_class = message->traffic_class;
	id->port.address = message->to;
	id->peer = message->from;
	id->has_device = id->has_route = true;
	id->state = ID_REQ_RECEIVED;
	raise_message(id, CM_CONNECT_REQUEST, message);
}

static void be_rejected(struct cm_id *id, const struct message *message)
{
	hang_up(id, ID_OVER);
	raise_message(id, is_datagram(id) ? CM_UNREACHABLE : CM_REJECTED, message);
}

static void be_rejected_for(struct cm_id *id, uint32_t reason)
{
	be_rejected(id, &(struct message){ .kind = REJ, .reason = reason });
}

static void take_message(struct cm_id *id, const struct message *message)
{
	if (id->state == ID_ARRIVING) {
		take_request(id, message);
	} else if (message->kind == REP && id->state == ID_REQ_SENT) {
		learn_peer(id, message);
		if (is_datagram(id))
			hang_up(id, ID_OVER);
		else
			id->state = ID_REP_RECEIVED;
		raise_message(id, is_datagram(id) ? CM_ESTABLISHED : CM_CONNECT_RESPONSE, message);
	} else if (message->kind == RTU) {
		id_notify(id);
	} else if (message->kind == REJ) {
		be_rejected(id, message);
	}
}

static void enter_timewait(struct cm_id *id)
{
	hang_up(id, ID_TIMEWAIT);
	ibal_task_set_timer(&id->task, TIMEWAIT_MS);
}

static void take_end_of_file(struct cm_id *id)
{
	switch (id->state) {
	case ID_ARRIVING:
		destroy_one(id);
		break;
	case ID_ESTABLISHED:
		id->state = ID_DREQ_RECEIVED;
		stop_watching(id);
		id_raise(id, CM_DISCONNECTED, 0);
		break;
	case ID_DREQ_SENT:
		enter_timewait(id);
		id_raise(id, CM_DISCONNECTED, 0);
		break;
	case ID_REQ_RECEIVED:
		if (is_datagram(id))
			stop_watching(id);
		else
			be_rejected_for(id, REJECT_TIMEOUT);
		break;
	default:
		be_rejected_for(id, is_datagram(id) ? UD_REJECTED : REJECT_BY_CONSUMER);
	}
}

/* ECONNRESET comes once, ahead of any messages that the peer has left. */
static void receive(struct cm_id *id)
{
	struct message message;
	const ssize_t size = recv(id->fd, &message, sizeof(message), 0);

	if (size == sizeof(message))
		take_message(id, &message);
	else if (size >= 0 || (errno != EAGAIN && errno != ECONNRESET))
		take_end_of_file(id);
}

static int adopt_socket(struct cm_id *id, int fd, enum id_state state)
{
	const int err = ibal_task_watch(&id->task, fd, IBAL_TASK_READABLE);

	if (err) {
		close(fd);
		return err;
	}
	id->fd = fd;
	id->state = state;
	return 0;
}

/* Without a descriptor to spare, the peer waits. Without memory it is rejected. */
static void admit_peer(struct cm_id *listener)
{
	const int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	struct cm_id *id;

	if (fd < 0) {
		if (errno == EAGAIN)
			return;
		stop_watching(listener);
		ibal_task_set_timer(&listener->task, RETRY_MS);
	} else if (!run_is_own_user(fd) || id_new(listener->port.space, listener->qp_type, &id)) {
		close(fd);
	} else {
		id->listener = listener;
		list_append(&listener->requests, &id->on_owner);
		if (adopt_socket(id, fd, ID_ARRIVING))
			destroy_one(id);
	}
}

/*
 * qperf's server announces its port before it listens, and with perftest -R one end listens again
 * while the other reconnects. Both rely on a request taking longer than a listen, as it does on a
 * network. So a listener is waited for briefly if the port is bound, or this process is connected
 * to it.
 */
static bool may_listen_soon(const struct cm_id *caller)
{
	const union cm_address *peer = &caller->peer;

	for (struct list *node = all.next; node != &all; node = node->next) {
		const struct cm_id *id = container_of(node, struct cm_id, on_all);

		if (id->state == ID_ESTABLISHED && !memcmp(&id->peer, peer, cm_address_size(peer)))
			return true;
	}
	return port_is_taken(&caller->port, peer);
}

static int call_listener(struct cm_id *id)
{
	const int fd = port_connect(id->port.space, &id->peer);
	int err = 0;

	id->state = ID_REQ_SENT;
	if (fd >= 0) {
		err = adopt_socket(id, fd, ID_REQ_SENT);
		return err ? err : send_message(id, REQ, 0, &id->request);
	}
	if (fd != -ECONNREFUSED && fd != -EAGAIN)
		return fd;
	if ((fd == -EAGAIN || may_listen_soon(id)) && id->tries_left--)
		ibal_task_set_timer(&id->task, RETRY_MS);
	else
		be_rejected_for(id, is_datagram(id) ? UD_NO_LISTENER : REJECT_NO_LISTENER);
	return 0;
}

static void expire(struct cm_id *id)
{
	if (id->state == ID_REQ_SENT) {
		const int err = call_listener(id);

		if (err) {
			hang_up(id, ID_OVER);
			id_raise(id, CM_UNREACHABLE, err);
		}
	} else if (id->state == ID_LISTENING) {
		if (ibal_task_watch(&id->task, id->fd, IBAL_TASK_READABLE))
			ibal_task_set_timer(&id->task, RETRY_MS);
	} else if (id->state == ID_DREQ_SENT) {
		enter_timewait(id);
		id_raise(id, CM_DISCONNECTED, -ETIMEDOUT);
	} else if (id->state == ID_TIMEWAIT) {
		id->state = ID_OVER;
		id_raise(id, CM_TIMEWAIT_EXIT, 0);
	}
}

static void run(void *arg, unsigned reasons)
{
	struct cm_id *id = arg;
	uint32_t qp_num;

	/*
	 * On a real network, the peer's last acknowledgements would arrive before its disconnect.
	 */
	cm_lock();
	qp_num = id->qp_num;
	cm_unlock();
	if (qp_num)
		device_catch_up(qp_num);

	cm_lock();
	if (reasons & IBAL_TASK_TIMER)
		expire(id);
	else if (id->state == ID_LISTENING)
		admit_peer(id);
	else if (id->state >= ID_ARRIVING && id->state <= ID_DREQ_SENT)
		receive(id);
	cm_unlock();
}

int id_listen(struct cm_id *id, uint32_t backlog)
{
	const int fd = port_listen(&id->port);

	id->backlog = backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG;
	return fd < 0 ? fd : adopt_socket(id, fd, ID_LISTENING);
}

int id_connect(struct cm_id *id, const struct rdma_ucm_conn_param *param)
{
	int err;

	if (id->state != ID_ROUTE_RESOLVED ||
	    param->private_data_len > private_data_room[is_datagram(id)][REQ])
		return -EINVAL;
	id->qp_num = param->qp_num;
	id->responder_resources = param->responder_resources;
	id->retry_count = min_u32(param->retry_count, 7);
	id->request = *param;
	id->tries_left = LISTENER_GRACE_MS / RETRY_MS;
	err = call_listener(id);
	if (err)
		id->state = ID_ROUTE_RESOLVED;
	return err;
}

int id_accept(struct cm_id *id, const struct rdma_ucm_conn_param *param)
{
	int err;

	if (id->state != (param ? ID_REQ_RECEIVED : ID_REP_RECEIVED))
		return -EINVAL;
	if (!param) {
		id->state = ID_ESTABLISHED;
		return send_message(id, RTU, 0, &(struct rdma_ucm_conn_param){ 0 });
	}
	err = send_message(id, REP, 0, param);
	if (err || is_datagram(id)) {
		hang_up(id, ID_OVER);
		return err;
	}
	id->qp_num = param->qp_num;
	id->responder_resources = param->responder_resources;
	id->initiator_depth = param->initiator_depth;
	id->state = ID_REP_SENT;
	return 0;
}

int id_reject(struct cm_id *id, const struct rdma_ucm_reject *request)
{
	struct rdma_ucm_conn_param param = { .private_data_len = request->private_data_len };
	const uint32_t reason = request->reason ? request->reason : REJECT_BY_CONSUMER;
	int err;

	if (id->state < ID_REQ_SENT || id->state > ID_REP_RECEIVED)
		return -EINVAL;
	memcpy(param.private_data, request->private_data, request->private_data_len);
	err = send_message(id, REJ, is_datagram(id) ? UD_REJECTED : reason, &param);
	if (!err)
		hang_up(id, ID_OVER);
	return err;
}

/* As in the kernel, it succeeds and does nothing during the handshake and after the end. */
int id_disconnect(struct cm_id *id)
{
	if (id->state < ID_REQ_SENT)
		return -EINVAL;
	if (id->state == ID_DREQ_RECEIVED) {
		enter_timewait(id);
	} else if (id->state == ID_ESTABLISHED) {
		id->state = ID_DREQ_SENT;
		shutdown(id->fd, SHUT_WR);
		ibal_task_set_timer(&id->task, DREQ_TIMEOUT_MS);
	}
	return 0;
}

int id_notify(struct cm_id *id)
{
	if (id->state != ID_REP_SENT)
		return id->state == ID_ESTABLISHED ? -EISCONN : -EINVAL;
	id->state = ID_ESTABLISHED;
	id_raise(id, CM_ESTABLISHED, 0);
	return 0;
}

void cm_cut(uint32_t qp_num)
{
	cm_lock();
	for (struct list *node = all.next; node != &all; node = node->next) {
		const struct cm_id *id = container_of(node, struct cm_id, on_all);

		if (id->fd >= 0 && id->qp_num && (!qp_num || id->qp_num == qp_num) &&
		    id->state >= ID_REP_SENT)
			shutdown(id->fd, SHUT_RDWR);
	}
	cm_unlock();
}

/* Sockets stay open, so that a peer hears of the removal, and not of a disconnect before it. */
void cm_remove_device(void)
{
	cm_lock();
	for (struct list *node = all.next; node != &all; node = node->next) {
		struct cm_id *id = container_of(node, struct cm_id, on_all);

		if (id->state == ID_REMOVED || (!id->has_device && id->state < ID_LISTENING))
			continue;
		stop_watching(id);
		id->state = ID_REMOVED;
		if (id->has_device)
			id_raise(id, CM_DEVICE_REMOVAL, 0);
	}
	cm_unlock();
}

/*
 * The child's copies of the descriptors would keep the parent's ports bound, and hide its death
 * from its peers.
 */
void cm_forget_parent(void)
{
	for (struct list *node = list_pop(&all); node; node = list_pop(&all)) {
		struct cm_id *id = container_of(node, struct cm_id, on_all);

		if (id->fd >= 0)
			close(id->fd);
		if (id->port.lock_fd >= 0)
			close(id->port.lock_fd);
		ibal__hash_remove(&by_number, &id->by_number);
	}
}
