/*
 * The Unix socket between two QPs that name each other, and the datagram sockets of UD and UC QPs.
 * Names are abstract, so they go with their process. Only processes of the same user are heard. No
 * call blocks.
 */
#ifndef AL_PROVIDER_SOFT_REMOTE_SOCKET_H
#define AL_PROVIDER_SOFT_REMOTE_SOCKET_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "complib/list.h"

struct remote_end {
	union ibv_gid gid;
	uint32_t qp_num;
};

/* Each descriptor is -1 unless it is open. */
struct remote_socket {
	int listener; /* until the peer has come */
	int fd;
	struct list node;
};

/* Where one end listens for the other. Returns the size of the address. */
socklen_t ibal__remote_address(const struct remote_end *listener, const struct remote_end *caller,
			       struct sockaddr_un *address);

/* Connects to the peer if it is waiting, and else listens for it. Returns 0 or -errno. */
int ibal__remote_meet(struct remote_socket *sock, const struct remote_end *own,
		      const struct remote_end *peer);
/* Sets fd, or gives -EAGAIN if the peer has not come. */
int ibal__remote_accept(struct remote_socket *sock);
void ibal__remote_stop_listening(struct remote_socket *sock);
/* After a meeting that succeeded. Repeats are harmless. */
void ibal__remote_close(struct remote_socket *sock);

/* The name of the datagram socket of a QP, whose seat is 0, or of one member of a group. */
uint64_t ibal__remote_name(const struct remote_end *end, unsigned seat);
/* Sets fd to a datagram socket, for ibal__remote_close(). -EADDRINUSE if the name is taken. */
int ibal__remote_bind(struct remote_socket *sock, uint64_t name);
/* -EAGAIN if the other socket is full. */
int ibal__remote_send(const struct remote_socket *sock, uint64_t name, const void *bytes,
		      size_t size);
/* The size of the next datagram, which is 0 if it is another user's; or -errno. */
ssize_t ibal__remote_receive(const struct remote_socket *sock, void *bytes, size_t room);

#endif
