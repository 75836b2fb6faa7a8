/* The addresses and ports of rdma_cm. Each run has its own, apart from TCP's and from other runs'.
 */
#ifndef TOOLS_SIM_PORT_H
#define TOOLS_SIM_PORT_H

#include "al/provider/address.h"

struct port {
	union cm_address address;
	uint16_t space;
	bool reuse, one_family;
	int lock_fd; /* -1 while it is not bound */
};

/* The device has every address of this machine. -EADDRNOTAVAIL for any other. */
int port_check_local(const union cm_address *address);
/* Takes the address, and chooses its port if that is 0. */
int port_bind(struct port *port);
void port_unbind(struct port *port);
/* Whether another port than own, which is bound, has the address. */
bool port_is_taken(const struct port *own, const union cm_address *address);
/* These two return a socket. -ECONNREFUSED: nobody listens there. */
int port_listen(const struct port *port);
int port_connect(uint16_t space, const union cm_address *to);

#endif
