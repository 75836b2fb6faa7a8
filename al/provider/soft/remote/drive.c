/*
 * Moves bytes between the buffers and the socket. The dispatcher, a post and a poll all do this, a
 * bounded amount at a time. The socket's watch is level-triggered, so the dispatcher picks up
 * whatever they leave.
 */
#include <limits.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "al/provider/soft/remote/remote.h"

#define WRITES_PER_TURN 4

static void unwatch(struct remote *remote)
{
	if (remote->qp->awaited)
		ibal__soft_qp_await(remote->qp, remote->qp->fd, 0);
	ibal_task_watch(&remote->qp->link.task, -1, 0);
}

static int watch(struct remote *remote)
{
	const int fd = remote->socket.fd >= 0 ? remote->socket.fd : remote->socket.listener;
	const bool writes = remote->out_full || iwarp_buffer_count(&remote->out);
	const uint32_t events = writes ? EPOLLIN | EPOLLOUT : EPOLLIN;

	if (fd < 0 || likely(events == remote->qp->awaited))
		return 0;
	ibal__soft_qp_await(remote->qp, fd, events);
	return ibal_task_watch(&remote->qp->link.task, fd,
			       IBAL_TASK_READABLE | (writes ? IBAL_TASK_WRITABLE : 0));
}

/* As on a real fabric, a QP finds out that its peer has gone only when it has something to send. */
static void disconnect(struct remote *remote)
{
	unwatch(remote);
	ibal__remote_close(&remote->socket);
	iwarp_buffer_return(&remote->in, remote->qp->dev);
	iwarp_buffer_return(&remote->out, remote->qp->dev);
	remote->qp->link.unreachable = true;
	ibal__remote_rewind(remote);
}

/* Returns whether the buffer is empty. */
static bool write_out(struct remote *remote)
{
	struct iwarp_buffer *out = &remote->out;
	const size_t count = iwarp_buffer_count(out);
	const ssize_t sent =
		count ? send(remote->socket.fd, out->block + out->start, count, MSG_NOSIGNAL) : 0;

	if (sent >= 0) {
		out->start += (size_t)sent;
		if (iwarp_buffer_count(out))
			return false;
	} else if (errno == EAGAIN) {
		return false;
	} else {
		/*
		 * End the link only after reading all input, which may contain the peer's last
		 * responses.
		 */
		shutdown(remote->socket.fd, SHUT_RDWR);
	}
	iwarp_buffer_return(out, remote->qp->dev);
	return true;
}

static void transmit(struct remote *remote)
{
	for (int i = 0; i < WRITES_PER_TURN; i++) {
		remote->out_full = false;
		ibal__remote_frame_responses(remote);
		ibal__remote_frame_requests(remote);
		if (!write_out(remote) || !remote->out_full)
			break;
	}
	if (unlikely(remote->qp->must_fail))
		ibal__soft_qp_fail(remote->qp);
	if (watch(remote))
		ibal__soft_link_cut(remote->qp);
}

/* Returns false if the link is to be cut. */
static bool act_on(struct remote *remote, const uint8_t *bytes)
{
	struct remote_frame frame;
	struct soft_send request;

	if (!ibal__remote_parse(bytes, &frame, &request) || frame.kind == REMOTE_CUT)
		return false;
	return frame.kind < REMOTE_ACK ? ibal__remote_take_request(remote, &frame, &request)
				       : ibal__remote_take_response(remote, &frame);
}

static void deliver(struct remote *remote)
{
	struct iwarp_buffer *in = &remote->in;

	while (iwarp_buffer_count(in) && !remote->qp->must_fail) {
		const uint8_t *frame = in->block + in->start;
		const size_t size = ibal__mpa_frame_needs(frame, iwarp_buffer_count(in));

		if (size > iwarp_buffer_count(in))
			return;
		in->start += size;
		if (unlikely(!act_on(remote, frame)))
			ibal__soft_link_cut(remote->qp);
	}
}

static int meet(struct remote *remote, const struct ibv_qp_attr *attr)
{
	const struct remote_end own = { remote->qp->dev->gid, remote->qp->ibv.qp_num };
	const struct remote_end peer = { attr->ah_attr.grh.dgid, attr->dest_qp_num };

	return ibal__remote_meet(&remote->socket, &own, &peer);
}

static void lose_peer(struct remote *remote)
{
	struct soft_qp *qp = remote->qp;

	disconnect(remote);
	/*
	 * The peer may only have been reset. If it has said nothing, this end is still at its first
	 * sequence numbers, and can start afresh. If that fails, the peer just stays unreachable. A
	 * QP that is its own peer would call its own listener, and lose that connection too.
	 */
	if (!qp->link.spent && !soft_names_as_peer(qp, qp))
		meet(remote, &qp->attr);
	/*
	 * The QP must fail, because only a flush returns the SRQ buffer that it has taken. Let a
	 * queued send fail first, since its status gives the reason.
	 */
	ibal__remote_frame_requests(remote);
	if (qp->ibv.srq && qp->taken)
		ibal__soft_link_cut(qp);
}

static void read_in(struct remote *remote)
{
	struct iwarp_buffer *in = &remote->in;
	ssize_t got;

	if (unlikely(!iwarp_buffer_borrow(in, remote->qp->dev))) {
		ibal__soft_link_cut(remote->qp);
		return;
	}
	iwarp_buffer_make_room(in);
	got = recv(remote->socket.fd, in->block + in->end, IWARP_BUFFER_SIZE - in->end, 0);
	if (got > 0) {
		in->end += (size_t)got;
		remote->qp->link.spent = true;
		deliver(remote);
	} else if (!got || errno != EAGAIN) {
		lose_peer(remote);
	}
	if (!iwarp_buffer_count(in))
		iwarp_buffer_return(in, remote->qp->dev);
}

static void accept_peer(struct remote *remote)
{
	const int err = ibal__remote_accept(&remote->socket);

	if (!err) {
		unwatch(remote);
		ibal__remote_stop_listening(&remote->socket);
		soft_stop_waiting(remote->qp);
	} else if (err != -EAGAIN) {
		ibal__soft_link_cut(remote->qp);
	}
}

static void progress(struct soft_qp *qp)
{
	struct remote *remote = qp->link.remote;

	if (unlikely(remote->socket.listener >= 0))
		accept_peer(remote);
	if (remote->socket.fd >= 0)
		read_in(remote);
	transmit(remote);
}

/* Read first if a send is waiting for the peer: it must not time out while a reply lies unread. */
static void kick(struct soft_qp *qp)
{
	struct remote *remote = qp->link.remote;

	if (unlikely(remote->socket.listener >= 0 || remote->requester.paused))
		progress(qp);
	else
		transmit(remote);
}

/* Take the receive now, or on an SRQ another QP could use it before the peer resends. */
static void refilled(struct soft_qp *qp)
{
	struct remote *remote = qp->link.remote;

	if (remote->responder.intake != REMOTE_STARVED || remote->socket.fd < 0 ||
	    !ibal__soft_recv_take(qp))
		return;
	remote->responder.intake = REMOTE_BUSY;
	transmit(remote);
}

/*
 * The peer must get the results of its last requests, even if the socket is full. Linux lets the
 * send buffer grow to twice its default size, which leaves room for a whole batch.
 */
static void shutdown_link(struct soft_qp *qp)
{
	struct remote *remote = qp->link.remote;
	const int most = INT_MAX;

	if (remote->socket.fd >= 0 && iwarp_buffer_borrow(&remote->out, qp->dev)) {
		ibal__remote_frame_owed(remote);
		if (qp->link.cut)
			remote_append_control(remote, REMOTE_CUT, 0);
		setsockopt(remote->socket.fd, SOL_SOCKET, SO_SNDBUF, &most, sizeof(most));
		write_out(remote);
	}
	disconnect(remote);
}

static const struct soft_transport transport = {
	.kick = kick,
	.refilled = refilled,
	.progress = progress,
	.shutdown = shutdown_link,
};

int ibal__remote_link(struct soft_qp *qp, const struct ibv_qp_attr *attr)
{
	struct remote *remote = calloc(1, sizeof(*remote));
	int err;

	if (!remote)
		return -ENOMEM;
	remote->qp = qp;
	remote->requester = (struct remote_requester){ .next = qp->sq.head, .window = UINT32_MAX };
	err = meet(remote, attr);
	if (err)
		goto free;
	err = watch(remote);
	if (err)
		goto close;
	qp->link.remote = remote;
	qp->transport = &transport;
	return 0;

close:
	unwatch(remote);
	ibal__remote_close(&remote->socket);
free:
	free(remote);
	return err;
}
