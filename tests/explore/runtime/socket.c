/*
 * TCP within the explorer's memory. A port is the whole address, and bytes arrive at once. There is
 * no other process, so a Unix datagram socket never receives, and has nobody to send to.
 */
#include "tests/explore/runtime/file.h"

#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_SOCKETS 16
#define WINDOW 4096
#define FIRST_PORT 40000

struct socket {
	uint16_t port;
	bool listening, closed, is_datagram;
	bool finished; /* it has sent its FIN */
	bool broken;   /* by a reset, or a refusal */
	int error;     /* that the next call reports */
	struct socket *peer;
	struct socket *listener; /* until it is accepted */
	size_t count;
	char input[WINDOW];
};

static struct socket sockets[MAX_SOCKETS];
static unsigned socket_count;

void sockets_reset(void)
{
	socket_count = 0;
}

static struct socket *new_socket(void)
{
	struct socket *socket = &sockets[socket_count];

	if (socket_count == MAX_SOCKETS)
		sched_fail("limit: a schedule can have %d sockets", MAX_SOCKETS);
	memset(socket, 0, offsetof(struct socket, input));
	socket->port = (uint16_t)(FIRST_PORT + socket_count++);
	return socket;
}

static struct socket *first_waiting(const struct socket *listener)
{
	for (unsigned i = 0; i < socket_count; i++)
		if (sockets[i].listener == listener)
			return &sockets[i];
	return NULL;
}

static void break_with(struct socket *socket, int error)
{
	if (socket && !socket->broken) {
		socket->broken = true;
		socket->error = error;
	}
}

static void reset(struct socket *socket)
{
	break_with(socket->peer, ECONNRESET);
	break_with(socket, 0);
}

static uint32_t poll_socket(const struct file *file)
{
	const struct socket *socket = file->socket, *peer = socket->peer;

	if (socket->is_datagram)
		return EPOLLOUT;
	if (socket->listening)
		return first_waiting(socket) ? EPOLLIN : 0;
	if (socket->broken || !peer)
		return EPOLLIN | EPOLLOUT | EPOLLHUP | (socket->error ? EPOLLERR : 0);
	return (socket->count || peer->finished ? EPOLLIN : 0) |
	       (peer->count < WINDOW ? EPOLLOUT : 0) |
	       (socket->finished && peer->finished ? EPOLLHUP : 0);
}

static void close_socket(struct file *file)
{
	struct socket *socket = file->socket, *waiting;

	socket->closed = socket->finished = true;
	socket->listening = false;
	if (socket->count)
		reset(socket);
	while ((waiting = first_waiting(socket))) {
		waiting->listener = NULL;
		reset(waiting);
	}
}

static const struct file_kind socket_kind = { "socket", poll_socket, close_socket };

static int open_socket(struct socket *socket)
{
	struct file *file;
	int fd = file_open(&socket_kind, &file);

	file->socket = socket;
	return fd;
}

#define ENTER(fd, what) (file_enter(fd, &socket_kind, what, CALLER)->socket)

static void store_address(const struct socket *socket, struct sockaddr_in *address, socklen_t *size)
{
	*size = sizeof(*address);
	*address = (struct sockaddr_in){ .sin_family = AF_INET,
					 .sin_port = htons(socket->port),
					 .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
}

int __wrap_socket(int family, int type, int protocol)
{
	struct socket *socket = new_socket();

	socket->is_datagram = (family == AF_UNIX || family == AF_NETLINK) && type & SOCK_DGRAM;
	require_msg(
		(socket->is_datagram || (family == AF_INET && type & SOCK_STREAM)) &&
			type & SOCK_NONBLOCK && (!protocol || family == AF_NETLINK),
		"the explorer has only TCP over IPv4 and datagram sockets that stay empty, all non-blocking");
	return open_socket(socket);
}

ssize_t __wrap_sendto(int fd, const void *bytes, size_t size, int flags,
		      const struct sockaddr *address, socklen_t address_size)
{
	(void)fd;
	(void)bytes;
	(void)size;
	(void)flags;
	(void)address;
	(void)address_size;
	return fail_with(ECONNREFUSED);
}

int __wrap_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	(void)fd;
	(void)level;
	(void)name;
	(void)value;
	(void)size;
	return 0;
}

int __wrap_bind(int fd, const struct sockaddr_in *address, socklen_t size)
{
	if (ENTER(fd, "bind")->is_datagram)
		return 0;
	require_msg(size == sizeof(*address) && !address->sin_port, "the explorer chooses ports");
	return 0;
}

int __wrap_listen(int fd, int backlog)
{
	ENTER(fd, "listen")->listening = backlog > 0;
	return 0;
}

int __wrap_getsockname(int fd, struct sockaddr_in *address, socklen_t *size)
{
	store_address(ENTER(fd, "getsockname"), address, size);
	return 0;
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t size)
{
	struct socket *socket = ENTER(fd, "connect"), *listener;
	unsigned index;

	if (address->sa_family == AF_UNSPEC) {
		reset(socket);
		return 0;
	}
	require_eq(size, sizeof(struct sockaddr_in));
	index = ntohs(((const struct sockaddr_in *)address)->sin_port) - (unsigned)FIRST_PORT;
	listener = index < socket_count ? &sockets[index] : NULL;
	if (listener && listener->listening) {
		socket->peer = new_socket();
		socket->peer->port = listener->port;
		socket->peer->peer = socket;
		socket->peer->listener = listener;
	} else {
		break_with(socket, ECONNREFUSED);
	}
	return fail_with(EINPROGRESS);
}

int __wrap_accept4(int fd, struct sockaddr_in *address, socklen_t *size, int flags)
{
	struct socket *socket = first_waiting(ENTER(fd, "accept"));

	require(flags & SOCK_NONBLOCK);
	if (!socket)
		return fail_with(EAGAIN);
	socket->listener = NULL;
	store_address(socket->peer, address, size);
	return open_socket(socket);
}

int __wrap_shutdown(int fd, int how)
{
	require_ne(how, SHUT_RD);
	ENTER(fd, "shutdown")->finished = true;
	return 0;
}

static int take_error(struct socket *socket)
{
	int error = socket->error;

	socket->error = 0;
	return fail_with(error);
}

ssize_t __wrap_send(int fd, const void *bytes, size_t size, int flags)
{
	struct socket *socket = ENTER(fd, "send"), *peer = socket->peer;

	require(flags & MSG_NOSIGNAL);
	if (socket->error)
		return take_error(socket);
	if (socket->broken || socket->finished || !peer)
		return fail_with(EPIPE);
	if (peer->closed) {
		break_with(socket, EPIPE);
		return (ssize_t)size;
	}
	size = min_size(size, WINDOW - peer->count);
	if (!size)
		return fail_with(EAGAIN);
	shadow_access(bytes, size, ACCESS_READ, CALLER);
	memcpy(peer->input + peer->count, bytes, size);
	peer->count += size;
	order_release(peer);
	return (ssize_t)size;
}

ssize_t __wrap_recv(int fd, void *bytes, size_t size, int flags)
{
	struct socket *socket = ENTER(fd, "recv");

	size = min_size(size, socket->count);
	if (!size && socket->error)
		return take_error(socket);
	if (!size && !socket->broken && !(socket->peer && socket->peer->finished))
		return fail_with(socket->peer ? EAGAIN : ENOTCONN);
	order_acquire(socket);
	if (!(flags & MSG_TRUNC)) {
		shadow_access(bytes, size, ACCESS_WRITE, CALLER);
		memcpy(bytes, socket->input, size);
	}
	socket->count -= size;
	memmove(socket->input, socket->input + size, socket->count);
	return (ssize_t)size;
}

/* The library's one use is to ask how many bytes are unacknowledged. */
int __wrap_ioctl(int fd, unsigned long request, int *unacknowledged)
{
	(void)request;
	file_enter(fd, &socket_kind, "ioctl", CALLER);
	*unacknowledged = 0;
	return 0;
}
