/* What the connection scenarios share: QPs that are made for one connect or one request. */
#ifndef STRESS_CONNECTIONS_H
#define STRESS_CONNECTIONS_H

#include "tools/stress/fabric.h"

/* How the connecting side asks to be answered. */
enum wish {
	WISH_ACCEPT,
	WISH_ACCEPT_LATER, /* by whichever thread picks the request up */
	WISH_REJECT,
	WISH_REJECT_LATER,
	WISH_DESTROY, /* destroy the request without answering it */
};

/* Accepts with a new QP of that role, and adds it to the table. If it cannot, it rejects. */
void accept_as(const struct role *role, ibal_connreq_t request, const struct greeting *greeting);
/* An on_request that answers in the way that the peer asked for. */
void grant_wish(ibal_connreq_t request, const struct greeting *greeting);
/* Connects a new QP to a listener from the table, or to --connect. */
void connect_as(const struct role *role, enum wish wish, int timeout_ms);
/* The same with a busy QP, which checks that it gets the answer that it asked for. */
void connect_wishing(enum wish wish, int timeout_ms);

/* Actions. */
void create_a_listener(void);
void connect_plainly(void);
void answer_a_request(void);
void destroy_a_request(void);
/* One of the actions of traffic_actions that create nothing. */
void move_traffic(void);

#endif
