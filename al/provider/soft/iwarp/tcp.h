/* TCP sockets that never block and never raise a signal. Calls return -errno on failure. */
#ifndef AL_PROVIDER_SOFT_IWARP_TCP_H
#define AL_PROVIDER_SOFT_IWARP_TCP_H

#include <errno.h>
#include <sys/socket.h>

#include "al/provider/address.h"

/* These three return a descriptor. If the address has port 0, listen stores the port chosen. */
int ibal__tcp_listen(union cm_address *address, int backlog);
int ibal__tcp_accept(int listener, union cm_address *peer);
/* A socket to connect with. source may be AF_UNSPEC. */
int ibal__tcp_open(sa_family_t family, const union cm_address *source);

union cm_address ibal__tcp_local_address(int fd);

/* Sets options so that the peer sees a reset if this process dies, and a dead host is detected. */
void ibal__tcp_tune(int fd, uint8_t traffic_class);

/* Throws input away. Returns whether the peer has closed or reset, so that no more will come. */
bool ibal__tcp_discard(int fd);
/* Whether the peer has acknowledged all that was sent, the FIN too. */
bool ibal__tcp_is_delivered(int fd);

/* These two end the connection even if a forked child also has the descriptor open. */
void ibal__tcp_reset(int fd);
void ibal__tcp_close(int fd);

static inline ssize_t tcp_send(int fd, const void *bytes, size_t size)
{
	ssize_t result = send(fd, bytes, size, MSG_NOSIGNAL);

	return result < 0 ? -errno : result;
}

static inline ssize_t tcp_recv(int fd, void *bytes, size_t size)
{
	ssize_t result = recv(fd, bytes, size, 0);

	return result < 0 ? -errno : result;
}

#endif
