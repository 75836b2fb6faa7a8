/* What the connection scenarios share: QPs that are made for one connect or one request. */
#ifndef STRESS_CONNECTIONS_H
#define STRESS_CONNECTIONS_H

#include "tools/stress/fabric.h"

/* How the connecting side asks to be answered. */
enum wish {
	WISH_ACCEPT,
	WISH_ACCEPT_LATER, /* by whichever thread comes by */
	WISH_REJECT,
	WISH_REJECT_LATER,
	WISH_DESTROY, /* the request, unanswered */
};

/* Accepts with a new QP of that role, which goes on the board. If it cannot, it rejects. */
void accept_as(const struct role *role, ibal_connreq_t request, const struct greeting *greeting);
/* An on_request that grants the wish. */
void grant_wish(ibal_connreq_t request, const struct greeting *greeting);
/* Connects a new QP to a listener on the board, or to --connect. */
void connect_as(const struct role *role, enum wish wish, int timeout_ms);
/* The same with a busy QP, which checks that the wish was granted. */
void connect_wishing(enum wish wish, int timeout_ms);

/* Actions. */
void create_a_listener(void);
void connect_plainly(void);
void answer_a_request(void);
void destroy_a_request(void);
/* One of the actions of traffic_actions that create nothing. */
void move_traffic(void);

#endif
