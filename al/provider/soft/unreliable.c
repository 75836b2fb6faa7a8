/*
 * The transport of UD and UC QPs. The sender cuts each message into packets, and the receiver drops
 * whatever it cannot take. A packet for this process arrives inside the post. Any other goes to
 * the Unix datagram socket that is named after its destination.
 *
 * A UD QP can send to any other, so all of these QPs in a process share one lock, which also guards
 * the table of endpoints.
 */
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "al/provider/address.h"
#include "al/provider/soft/parts.h"
#include "al/provider/soft/remote/socket.h"
#include "complib/hash.h"

#define MTU 4096
#define OWN_QKEY UINT32_C(0x80000000)
#define IP_VERSION_6 UINT32_C(0x60000000)
#define FLOW_LABEL_MASK UINT32_C(0xfffff)
/*
 * A sender waits this long for a full socket. After that, its packets to that socket are dropped.
 */
#define PATIENCE_NS (1000 * NS_PER_MS)
#define RETRY_MS 1
#define SOCKETS_PER_TURN 8
#define PACKETS_PER_TURN 32

/* Both ends are on one machine, so numbers are in its byte order. It has no padding. */
struct header {
	struct ibv_grh grh;
	uint64_t remote_addr;
	uint32_t src_qp, dest_qp, qkey, rkey;
	__be32 imm_data;
	uint32_t message;	 /* its index in the send queue */
	uint32_t length, offset; /* of the message, and of this packet in it */
	uint16_t qp_type, opcode, solicited, sl;
};

struct packet {
	struct header header;
	uint8_t payload[MTU];
};

/* Where a QP receives: its own address, or a group that it is attached to. */
struct endpoint {
	struct hash_node node;
	struct soft_qp *qp;
	struct remote_end address;
	unsigned seat; /* a group has a socket name for each of its members */
	struct remote_socket socket;
};

/* qp->transport_state */
struct unreliable {
	struct endpoint own;
	unsigned groups;
	int epoll_fd; /* of the sockets of all its endpoints */

	bool blocked;	       /* by a full socket */
	uint32_t sent;	       /* bytes of the oldest send */
	unsigned next_seat;    /* of a multicast that a full socket has interrupted */
	uint64_t unresponsive; /* the last socket that stayed full for that long */

	uint32_t arriving; /* the index of a message */
	uint32_t received; /* bytes of it */
};

static struct soft_lock shared_lock = { PTHREAD_MUTEX_INITIALIZER, 1 };
static struct hash endpoints;
static int atfork_error;

/* The parent's QPs are dead in the child, and so is whichever thread held the lock. */
static void reset_in_child(void)
{
	pthread_mutex_init(&shared_lock.mutex, NULL);
	endpoints = (struct hash){ 0 };
}

static void watch_forks(void)
{
	atfork_error = -pthread_atfork(NULL, NULL, reset_in_child);
}

static bool same_gid(const union ibv_gid *a, const union ibv_gid *b)
{
	return !memcmp(a->raw, b->raw, sizeof(a->raw));
}

static uint64_t key_of(const struct remote_end *address)
{
	return ibal__remote_name(address, 0);
}

/* The next endpoint in this process that has the address; after is NULL for the first. */
static struct endpoint *next_at(const struct remote_end *address, const struct endpoint *after)
{
	struct hash_node *node = after ? after->node.next : hash_find(&endpoints, key_of(address));

	for (; node; node = node->next) {
		struct endpoint *endpoint = container_of(node, struct endpoint, node);

		if (endpoint->address.qp_num == address->qp_num &&
		    same_gid(&endpoint->address.gid, &address->gid))
			return endpoint;
	}
	return NULL;
}

static bool is_write(unsigned opcode)
{
	return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool carries(const struct soft_qp *qp, unsigned opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
	       (is_write(opcode) && qp->ibv.qp_type == IBV_QPT_UC);
}

/* ---- Receiving ---- */

static bool accepts(const struct soft_qp *qp, const struct header *header)
{
	if (qp->state < IBV_QPS_RTR || qp->state == IBV_QPS_ERR ||
	    header->qp_type != qp->ibv.qp_type || !carries(qp, header->opcode))
		return false;
	if (qp->ibv.qp_type == IBV_QPT_UD)
		return header->qkey == qp->attr.qkey && header->length <= MTU;
	return header->src_qp == qp->attr.dest_qp_num &&
	       same_gid(&header->grh.sgid, &qp->attr.ah_attr.grh.dgid);
}

/* A receive of a UD QP begins with the GRH. */
static uint32_t lead_of(const struct soft_qp *qp)
{
	return qp->ibv.qp_type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0;
}

static bool fill_recv(struct soft_qp *qp, uint64_t offset, const void *bytes, size_t size)
{
	struct soft_span span;

	if (!ibal__soft_map_recv(qp, qp->taken, offset, size, &span))
		return false;
	soft_scatter(&span, bytes);
	return true;
}

/* A message that is too long is the sender's mistake, and a bad lkey is the receiver's. */
static bool place_send(struct soft_qp *qp, const struct packet *packet, size_t size)
{
	const struct soft_recv *recv = ibal__soft_recv_take(qp);
	const struct header *header = &packet->header;
	struct ibv_wc wc = { .status = IBV_WC_LOC_LEN_ERR, .opcode = IBV_WC_RECV };
	const uint64_t lead = lead_of(qp);

	if (!recv)
		return false;
	if (lead + header->length <= recv->length) {
		if (fill_recv(qp, 0, &header->grh, lead) &&
		    fill_recv(qp, lead + header->offset, packet->payload, size))
			return true;
		wc.status = IBV_WC_LOC_PROT_ERR;
	}
	ibal__soft_recv_complete(qp, &wc, false);
	if (wc.status == IBV_WC_LOC_PROT_ERR)
		ibal__soft_qp_fail(qp);
	return false;
}

static bool place_write(struct soft_qp *qp, const struct packet *packet, size_t size)
{
	const struct header *header = &packet->header;
	void *memory = NULL;

	if (!(qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE))
		return false;
	if (header->length &&
	    ibal__soft_map_remote(qp, header->rkey, header->remote_addr, header->length,
				  IBV_ACCESS_REMOTE_WRITE, &memory) != SOFT_GRANTED)
		return false;
	if (header->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && !ibal__soft_recv_take(qp))
		return false;
	if (memory)
		memcpy((char *)memory + header->offset, packet->payload, size);
	return true;
}

static void conclude(struct soft_qp *qp, const struct header *header)
{
	struct ibv_wc wc = {
		.opcode = is_write(header->opcode) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
		.byte_len = lead_of(qp) + header->length,
		.src_qp = header->src_qp,
		.wc_flags = lead_of(qp) ? IBV_WC_GRH : 0,
		.sl = (uint8_t)header->sl,
	};

	if (header->opcode == IBV_WR_RDMA_WRITE)
		return;
	if (header->opcode != IBV_WR_SEND) {
		wc.wc_flags |= IBV_WC_WITH_IMM;
		wc.imm_data = header->imm_data;
	}
	ibal__soft_recv_complete(qp, &wc, header->solicited);
}

/* Once a packet is dropped, so is the rest of its message. The next message gets the receive. */
static void take(struct soft_qp *qp, const struct packet *packet, size_t size)
{
	struct unreliable *self = qp->transport_state;
	const struct header *header = &packet->header;
	const uint64_t end = (uint64_t)header->offset + size;
	bool placed;

	if (!accepts(qp, header) || end > header->length)
		return;
	placed = (!header->offset ||
		  (header->message == self->arriving && header->offset == self->received)) &&
		 (is_write(header->opcode) ? place_write : place_send)(qp, packet, size);
	self->arriving = header->message;
	self->received = placed && end < header->length ? (uint32_t)end : 0;
	if (placed && end == header->length)
		conclude(qp, header);
	if (qp->must_fail)
		ibal__soft_qp_fail(qp);
}

static void read_socket(const struct endpoint *endpoint)
{
	for (int i = 0; i < PACKETS_PER_TURN; i++) {
		struct packet packet;
		const ssize_t got =
			ibal__remote_receive(&endpoint->socket, &packet, sizeof(packet));

		if (got < 0)
			return;
		if ((size_t)got >= sizeof(packet.header))
			take(endpoint->qp, &packet, (size_t)got - sizeof(packet.header));
	}
}

/* ---- Sending ---- */

static struct header header_for(const struct soft_qp *qp, const struct soft_send *send)
{
	const bool is_ud = qp->ibv.qp_type == IBV_QPT_UD;
	const struct ibv_ah_attr *path = is_ud ? &send->ud.ah->path : &qp->attr.ah_attr;
	struct header header = {
		.grh = { .version_tclass_flow =
				 htonl(IP_VERSION_6 | (uint32_t)path->grh.traffic_class << 20 |
				       (path->grh.flow_label & FLOW_LABEL_MASK)),
			 .paylen = htons((uint16_t)min_size(send->length, MTU)),
			 .next_hdr = IPPROTO_UDP,
			 .hop_limit = path->grh.hop_limit,
			 .sgid = qp->dev->gid,
			 .dgid = path->grh.dgid },
		.src_qp = qp->ibv.qp_num,
		.dest_qp = is_ud ? send->ud.qp_num & SOFT_24_BITS : qp->attr.dest_qp_num,
		.message = qp->sq.head,
		.length = (uint32_t)send->length,
		.qp_type = (uint16_t)qp->ibv.qp_type,
		.opcode = (uint16_t)send->opcode,
		.solicited = !!(send->flags & IBV_SEND_SOLICITED),
		.sl = path->sl,
	};

	if (is_ud)
		header.qkey = send->ud.qkey & OWN_QKEY ? qp->attr.qkey : send->ud.qkey;
	if (send->opcode == IBV_WR_SEND_WITH_IMM || send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		header.imm_data = send->imm_data;
	if (is_write(send->opcode)) {
		header.remote_addr = send->remote_addr;
		header.rkey = send->rkey;
	}
	return header;
}

/* Returns false if the packet is to be tried again. */
static bool send_to_socket(struct soft_qp *qp, uint64_t name, const struct packet *packet,
			   size_t size)
{
	struct unreliable *self = qp->transport_state;
	const bool full = ibal__remote_send(&self->own.socket, name, packet,
					    sizeof(packet->header) + size) == -EAGAIN;
	bool waits = false;

	if (full && name != self->unresponsive) {
		if (!qp->link.deadline)
			qp->link.deadline = ibal_now() + PATIENCE_NS;
		waits = ibal_now() < qp->link.deadline;
		if (!waits)
			self->unresponsive = name;
	} else if (!full && name == self->unresponsive) {
		self->unresponsive = 0;
	}
	if (!waits)
		soft_stop_waiting(qp);
	return !waits;
}

static bool send_to_other_members(struct soft_qp *qp, const struct remote_end *group,
				  const struct packet *packet, size_t size)
{
	struct unreliable *self = qp->transport_state;
	uint64_t ours = 0;

	for (const struct endpoint *at = next_at(group, NULL); at; at = next_at(group, at))
		ours |= UINT64_C(1) << at->seat;
	for (; self->next_seat < SOFT_MAX_MEMBERS; self->next_seat++) {
		if (!(ours >> self->next_seat & 1) &&
		    !send_to_socket(qp, ibal__remote_name(group, self->next_seat), packet, size))
			return false;
	}
	self->next_seat = 0;
	return true;
}

/* Returns false if the packet is to be tried again. */
static bool route(struct soft_qp *qp, const struct packet *packet, size_t size)
{
	const struct remote_end to = { packet->header.grh.dgid, packet->header.dest_qp };

	if (ibal__soft_is_remote(qp->dev, &to.gid))
		return send_to_socket(qp, ibal__remote_name(&to, 0), packet, size);
	if (gid_is_multicast(&to.gid) && !send_to_other_members(qp, &to, packet, size))
		return false;
	for (const struct endpoint *at = next_at(&to, NULL); at; at = next_at(&to, at))
		take(at->qp, packet, size);
	return true;
}

static enum ibv_wc_status check(struct soft_qp *qp, const struct soft_send *send)
{
	const bool is_ud = qp->ibv.qp_type == IBV_QPT_UD;
	struct soft_span span;

	if (!carries(qp, send->opcode) ||
	    (is_ud && (!send->ud.ah || send->ud.ah->ibv.pd != qp->ibv.pd)))
		return IBV_WC_LOC_QP_OP_ERR;
	if (send->length > (is_ud ? MTU : SOFT_MAX_MESSAGE))
		return IBV_WC_LOC_LEN_ERR;
	return ibal__soft_map_send(qp, send, 0, send->length, &span) ? IBV_WC_SUCCESS
								     : IBV_WC_LOC_PROT_ERR;
}

/* A send that fails, by an injected fault too, stops only the send queue. */
static void complete(struct soft_qp *qp, enum ibv_wc_status status)
{
	struct unreliable *self = qp->transport_state;

	self->sent = self->next_seat = 0;
	soft_stop_waiting(qp);
	if (status != IBV_WC_SUCCESS)
		qp->state = IBV_QPS_SQE;
	ibal__soft_send_complete(qp, status);
	if (qp->must_fail)
		qp->state = IBV_QPS_SQE;
	qp->must_fail = false;
}

/* Sends the next packet of a request that has passed its checks. false: try again later. */
static bool send_packet(struct soft_qp *qp, const struct soft_send *send)
{
	struct unreliable *self = qp->transport_state;
	const size_t size = min_size(send->length - self->sent, MTU);
	struct soft_span span;
	struct packet packet;
	size_t filled = 0;

	packet.header = header_for(qp, send);
	packet.header.offset = self->sent;
	/* A deregistration can remove the key at any time, even while the QP is locked. */
	if (!ibal__soft_map_send(qp, send, self->sent, size, &span)) {
		complete(qp, IBV_WC_LOC_PROT_ERR);
		return true;
	}
	for (unsigned i = 0; i < span.count; filled += span.iov[i++].iov_len)
		memcpy(packet.payload + filled, span.iov[i].iov_base, span.iov[i].iov_len);
	if (!route(qp, &packet, size))
		return false;
	self->sent += (uint32_t)size;
	/* A QP that sends to itself may have failed as the receiver. */
	if (qp->state == IBV_QPS_RTS && self->sent == send->length)
		complete(qp, IBV_WC_SUCCESS);
	return true;
}

/*
 * No event says when another process's socket has room again. So a poll retries whenever the QP's
 * own socket is writable. That is nearly always, so the dispatcher uses a timer instead, to avoid
 * spinning.
 */
static void set_blocked(struct soft_qp *qp, bool blocked)
{
	struct unreliable *self = qp->transport_state;
	struct epoll_event event = { blocked ? EPOLLIN | EPOLLOUT : EPOLLIN, { &self->own } };

	if (blocked)
		ibal_task_set_timer(&qp->link.task, RETRY_MS);
	if (blocked == self->blocked)
		return;
	self->blocked = blocked;
	epoll_ctl(self->epoll_fd, EPOLL_CTL_MOD, self->own.socket.fd, &event);
	if (ibal_task_watch(&qp->link.task, self->epoll_fd, blocked ? 0 : IBAL_TASK_READABLE))
		ibal__soft_link_cut(qp);
}

static void kick(struct soft_qp *qp)
{
	while (qp->state == IBV_QPS_RTS && soft_ring_count(&qp->sq)) {
		const struct soft_send *send = soft_send_at(qp, qp->sq.head);
		const enum ibv_wc_status status = check(qp, send);

		/* A planned status replaces the success on its way to the CQ. */
		if (status != IBV_WC_SUCCESS || qp->planned_errors[SOFT_SENDS].nth == 1)
			complete(qp, status);
		else if (!send_packet(qp, send))
			break;
	}
	while (qp->state == IBV_QPS_SQE && soft_ring_count(&qp->sq))
		complete(qp, IBV_WC_WR_FLUSH_ERR);
	set_blocked(qp, qp->state == IBV_QPS_RTS && soft_ring_count(&qp->sq));
}

/* ---- The QP and its endpoints ---- */

static void progress(struct soft_qp *qp)
{
	const struct unreliable *self = qp->transport_state;
	struct epoll_event events[SOCKETS_PER_TURN];
	const int count = epoll_wait(self->epoll_fd, events, SOCKETS_PER_TURN, 0);

	for (int i = 0; i < count; i++)
		read_socket(events[i].data.ptr);
	kick(qp);
}

static const struct soft_transport transport = {
	.kick = kick,
	.progress = progress,
	.shutdown = soft_stop_waiting,
};

static void run(void *arg, unsigned reasons)
{
	(void)reasons;
	soft_qp_lock(arg);
	progress(arg);
	soft_qp_unlock(arg);
}

/* The endpoint's qp, address and seat are set. The QP is locked. */
static int open_endpoint(struct endpoint *endpoint)
{
	const struct unreliable *self = endpoint->qp->transport_state;
	struct epoll_event event = { .events = EPOLLIN, .data.ptr = endpoint };
	int err = ibal__remote_bind(&endpoint->socket,
				    ibal__remote_name(&endpoint->address, endpoint->seat));

	if (err)
		return err;
	if (epoll_ctl(self->epoll_fd, EPOLL_CTL_ADD, endpoint->socket.fd, &event)) {
		err = -errno;
		ibal__remote_close(&endpoint->socket);
		return err;
	}
	ibal__hash_add(&endpoints, &endpoint->node, key_of(&endpoint->address));
	return 0;
}

static void close_endpoint(struct endpoint *endpoint)
{
	const struct unreliable *self = endpoint->qp->transport_state;

	ibal__hash_remove(&endpoints, &endpoint->node);
	epoll_ctl(self->epoll_fd, EPOLL_CTL_DEL, endpoint->socket.fd, NULL);
	ibal__remote_close(&endpoint->socket);
}

int ibal__soft_unreliable_init(struct soft_qp *qp)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, watch_forks);
	if (atfork_error)
		return atfork_error;
	qp->transport_state = calloc(1, sizeof(struct unreliable));
	if (!qp->transport_state)
		return -ENOMEM;
	shared_lock.users++;
	atomic_init(&qp->lock, &shared_lock);
	return 0;
}

static int open_own(struct soft_qp *qp)
{
	struct unreliable *self = qp->transport_state;
	int err;

	self->own = (struct endpoint){ .qp = qp, .address = { qp->dev->gid, qp->ibv.qp_num } };
	self->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (self->epoll_fd < 0)
		return -errno;
	err = open_endpoint(&self->own);
	if (err)
		goto close_epoll;
	ibal_task_init(&qp->link.task, qp->ibv.qp_context, IBAL_TASK_WHILE_CLOSING, run, qp);
	err = ibal_task_watch(&qp->link.task, self->epoll_fd, IBAL_TASK_READABLE);
	if (err)
		goto close_own;
	ibal__soft_qp_await(qp, self->epoll_fd, EPOLLIN);
	qp->transport = &transport;
	return 0;

close_own:
	close_endpoint(&self->own);
close_epoll:
	close(self->epoll_fd);
	return err;
}

int ibal__soft_unreliable_open(struct soft_qp *qp)
{
	int err;

	soft_qp_lock(qp);
	err = open_own(qp);
	soft_qp_unlock(qp);
	if (!err)
		ibal__soft_qp_start_driving(qp);
	return err;
}

void ibal__soft_unreliable_close(struct soft_qp *qp)
{
	struct unreliable *self = qp->transport_state;

	soft_qp_lock(qp);
	ibal_task_watch(&qp->link.task, -1, 0);
	close_endpoint(&self->own);
	close(self->epoll_fd);
	soft_qp_unlock(qp);
}

bool ibal__soft_unreliable_has_groups(const struct soft_qp *qp)
{
	return ((const struct unreliable *)qp->transport_state)->groups;
}

static struct endpoint *membership(const struct soft_qp *qp, const struct remote_end *group)
{
	struct endpoint *at = next_at(group, NULL);

	while (at && at->qp != qp)
		at = next_at(group, at);
	return at;
}

static int attach(struct soft_qp *qp, const struct remote_end *group)
{
	struct endpoint *member = calloc(1, sizeof(*member));
	int err = member ? -EADDRINUSE : -ENOMEM;

	for (unsigned seat = 0; err == -EADDRINUSE && seat < SOFT_MAX_MEMBERS; seat++) {
		*member = (struct endpoint){ .qp = qp, .address = *group, .seat = seat };
		err = open_endpoint(member);
	}
	if (err) {
		free(member);
		return err == -EADDRINUSE ? -ENOSPC : err;
	}
	((struct unreliable *)qp->transport_state)->groups++;
	return 0;
}

int ibal__soft_attach_mcast(struct ibv_qp *native, const union ibv_gid *gid, uint16_t lid)
{
	const struct remote_end group = { *gid, MULTICAST_QP_NUM };
	struct soft_qp *qp = soft_qp_of(native);
	int err = soft_fault(qp->dev, IBAL_SOFT_CREATE, NULL);

	(void)lid;
	if (err)
		return err;
	if (native->qp_type != IBV_QPT_UD || !gid_is_multicast(gid))
		return -EINVAL;
	soft_qp_lock(qp);
	err = membership(qp, &group) ? 0 : attach(qp, &group);
	soft_qp_unlock(qp);
	return err;
}

int ibal__soft_detach_mcast(struct ibv_qp *native, const union ibv_gid *gid, uint16_t lid)
{
	const struct remote_end group = { *gid, MULTICAST_QP_NUM };
	struct soft_qp *qp = soft_qp_of(native);
	struct endpoint *member;
	int err = soft_begin_destroy(qp->dev);

	(void)lid;
	if (err)
		return err;
	if (native->qp_type != IBV_QPT_UD)
		return -EINVAL;
	soft_qp_lock(qp);
	member = membership(qp, &group);
	if (member) {
		close_endpoint(member);
		((struct unreliable *)qp->transport_state)->groups--;
	}
	soft_qp_unlock(qp);
	err = member ? soft_destroyed(qp->dev) : -EINVAL;
	free(member);
	return err;
}

/* ---- Address handles ---- */

int ibal__soft_create_ah(struct ibv_pd *pd, const struct ibv_ah_attr *path, struct ibv_ah **native)
{
	struct soft_ah *ah;
	const int err = soft_fault(soft_dev_of(pd->context), IBAL_SOFT_CREATE, NULL);

	if (err)
		return err;
	if (!soft_is_path(path))
		return -EINVAL;
	ah = malloc(sizeof(*ah));
	if (!ah)
		return -ENOMEM;
	*ah = (struct soft_ah){ { .context = pd->context, .pd = pd }, *path };
	*native = &ah->ibv;
	return 0;
}

int ibal__soft_destroy_ah(struct ibv_ah *native)
{
	struct soft_dev *dev = soft_dev_of(native->context);
	const int err = soft_begin_destroy(dev);

	if (err)
		return err;
	free(container_of(native, struct soft_ah, ibv));
	return soft_destroyed(dev);
}
