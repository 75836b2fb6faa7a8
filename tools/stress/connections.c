/* Both sides of a connect, and connection requests that are left for another thread to answer. */
#include "tools/stress/connections.h"

#define CONNECT_TIMEOUT_MS 5000

static _Atomic ibal_obj_t pending_requests[8];

void accept_as(const struct role *role, ibal_connreq_t request, const struct greeting *greeting)
{
	struct qp *qp = NULL;
	bool accepted;

	if (kind_has_room(&qps)) {
		struct qp_plan plan = qp_plan_at_random(role);

		plan.port = greeting->port;
		qp = qp_create(&plan);
	}
	accepted = qp && greet_accept(qp, request, greeting);
	if (!accepted)
		greet_reject(request, greeting->wish);
	qp_let_go(qp, accepted);
}

static void answer(ibal_connreq_t request, const struct greeting *greeting)
{
	if (greeting->wish < WISH_REJECT)
		accept_as(&busy_role, request, greeting);
	else if (greeting->wish < WISH_DESTROY)
		greet_reject(request, greeting->wish);
	else
		destroy_handle(request.obj);
}

void grant_wish(ibal_connreq_t request, const struct greeting *greeting)
{
	if (greeting->wish == WISH_ACCEPT_LATER || greeting->wish == WISH_REJECT_LATER)
		destroy_handle(atomic_exchange(
			&pending_requests[random_below(COUNT_OF(pending_requests))], request.obj));
	else
		answer(request, greeting);
}

/* The request stays in the array, so that several threads may try to answer it at once. */
void answer_a_request(void)
{
	ibal_connreq_t request = { pending_requests[random_below(COUNT_OF(pending_requests))] };
	uint8_t data[IBAL_PORTABLE_PRIVATE_DATA];
	struct greeting greeting;
	struct ibal_peer peer;

	if (!request.obj || !succeeded(ibal_connreq_get_peer(request, &peer, data, sizeof(data)),
				       "ibal_connreq_get_peer"))
		return;
	if (!greeting_read(&greeting, peer.private_data, peer.private_data_len))
		fail("a request's private data changed after on_request");
	greeting.port = peer.port;
	answer(request, &greeting);
}

void destroy_a_request(void)
{
	destroy_handle(pending_requests[random_below(COUNT_OF(pending_requests))]);
}

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	enum wish wish = (enum wish)(uintptr_t)qp->plan.user;
	struct greeting reply;

	qp_require(qp, event->type != IBAL_EVENT_CONNECTED || wish < WISH_REJECT,
		   "it was connected although the peer turned it down");
	if (greeting_read(&reply, event->private_data, event->private_data_len)) {
		qp_require(qp, reply.wish == wish, "it got the answer to another request");
		connect_answered(qp);
	}
	busy_on_event(qp, event);
}

static const struct role caller = { .on_batch = busy_on_batch, .on_event = on_event };

void connect_as(const struct role *role, enum wish wish, int timeout_ms)
{
	struct greeting greeting = { .wish = wish };
	struct qp_plan plan;
	struct qp *qp;

	if (!table_reserve(&qps))
		return;
	plan = qp_plan_at_random(role);
	plan.user = (void *)(uintptr_t)wish;
	qp = qp_create(&plan);
	if (!timeout_ms)
		timeout_ms = CONNECT_TIMEOUT_MS;
	if (qp && options.connect)
		qp_let_go(qp, connect_to_remote(qp, greeting, timeout_ms));
	else if (qp)
		qp_let_go(qp,
			  connect_to_listener(qp, table_pick(&listeners), greeting, timeout_ms));
	table_unreserve(&qps);
}

void connect_wishing(enum wish wish, int timeout_ms)
{
	connect_as(&caller, wish, timeout_ms);
}

void connect_plainly(void)
{
	connect_wishing(WISH_ACCEPT, 0);
}

void create_a_listener(void)
{
	struct listener *listener = table_has_room(&listeners) ? listener_create(grant_wish) : NULL;

	if (listener) {
		table_add(&listener->node);
		node_put(&listener->node);
	}
}

void move_traffic(void)
{
	static const struct action actions[] = {
		{ 40, send_something }, { 8, post_a_receive }, { 24, work_a_cq },
		{ 4, retire_a_qp },	{ 1, ask_questions },  { 0, NULL },
	};

	take_action(actions);
}
