/*
 * Polling an empty CQ also does the socket I/O of its QPs. With one QP, the poll just tries its
 * socket. With several, their sockets are put ("parked") in an epoll set, so that idle ones cost
 * nothing. A CQ that is used through events leaves all this to the dispatcher, and never creates
 * the set.
 */
#include <sys/epoll.h>
#include <unistd.h>

#include "al/provider/soft/parts.h"

/* QPs are served round-robin, so that a poll does a bounded amount of work. */
#define QPS_PER_POLL 8

static int control(const struct soft_cq *cq, int op, struct soft_qp *qp)
{
	struct epoll_event event = { .events = qp->awaited, .data.ptr = qp };

	return epoll_ctl(cq->epoll_fd, op, qp->fd, &event);
}

void ibal__soft_qp_await(struct soft_qp *qp, int fd, uint32_t events)
{
	const int change = qp->awaited ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

	qp->fd = fd;
	qp->awaited = events;
	for (size_t i = 0; i < ARRAY_SIZE(qp->polled); i++) {
		if (qp->polled[i].parked_in)
			control(qp->polled[i].parked_in, events ? change : EPOLL_CTL_DEL, qp);
	}
}

/* A QP that cannot be parked, for lack of a descriptor or memory, stays in the round-robin list. */
static bool park(struct soft_cq *cq, struct soft_polled *polled)
{
	if (load_relaxed(&cq->polled_count) == 1 || !polled->qp->awaited)
		return false;
	if (!cq->parked)
		cq->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (cq->epoll_fd < 0)
		return false;
	if (control(cq, EPOLL_CTL_ADD, polled->qp)) {
		if (!cq->parked)
			close(cq->epoll_fd);
		return false;
	}
	polled->parked_in = cq;
	cq->parked++;
	return true;
}

static void drive_in_turn(struct soft_cq *cq)
{
	uint32_t count = min_u32(load_relaxed(&cq->polled_count) - cq->parked, QPS_PER_POLL);

	while (count--) {
		struct list *node = list_pop(&cq->polled);
		struct soft_polled *polled = container_of(node, struct soft_polled, node);

		soft_qp_lock(polled->qp);
		polled->qp->transport->progress(polled->qp);
		if (!park(cq, polled))
			list_append(&cq->polled, node);
		soft_qp_unlock(polled->qp);
	}
}

static void drive_ready(const struct soft_cq *cq)
{
	struct epoll_event events[QPS_PER_POLL];
	int count = epoll_wait(cq->epoll_fd, events, QPS_PER_POLL, 0);

	for (int i = 0; i < count; i++) {
		struct soft_qp *qp = events[i].data.ptr;

		soft_qp_lock(qp);
		qp->transport->progress(qp);
		soft_qp_unlock(qp);
	}
}

void ibal__soft_cq_progress(struct soft_cq *cq)
{
	/* Skip the first empty poll after an arming or an event: its caller is about to sleep. */
	if (load_relaxed(&cq->follows_events)) {
		store_relaxed(&cq->follows_events, false);
		return;
	}
	if (pthread_mutex_trylock(&cq->progress_lock))
		return;
	if (cq->parked)
		drive_ready(cq);
	drive_in_turn(cq);
	pthread_mutex_unlock(&cq->progress_lock);
}

static void start_driving(struct soft_cq *cq, struct soft_polled *polled)
{
	pthread_mutex_lock(&cq->progress_lock);
	list_append(&cq->polled, &polled->node);
	cq->polled_count++;
	pthread_mutex_unlock(&cq->progress_lock);
}

static void stop_driving(struct soft_cq *cq, struct soft_polled *polled)
{
	pthread_mutex_lock(&cq->progress_lock);
	if (polled->parked_in || list_linked(&polled->node))
		cq->polled_count--;
	if (polled->parked_in && polled->qp->awaited)
		control(cq, EPOLL_CTL_DEL, polled->qp);
	if (polled->parked_in && !--cq->parked)
		close(cq->epoll_fd);
	polled->parked_in = NULL;
	list_remove(&polled->node);
	pthread_mutex_unlock(&cq->progress_lock);
}

void ibal__soft_qp_start_driving(struct soft_qp *qp)
{
	start_driving(soft_cq_of(qp->ibv.send_cq), &qp->polled[0]);
	if (qp->ibv.recv_cq != qp->ibv.send_cq)
		start_driving(soft_cq_of(qp->ibv.recv_cq), &qp->polled[1]);
}

void ibal__soft_qp_stop_driving(struct soft_qp *qp)
{
	stop_driving(soft_cq_of(qp->ibv.send_cq), &qp->polled[0]);
	stop_driving(soft_cq_of(qp->ibv.recv_cq), &qp->polled[1]);
}
