#include "al/provider/soft/remote/socket.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "al/provider/soft/parts.h"

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
/* The peer needs only one entry, but any process can connect, and occupies one until rejected. */
#define BACKLOG 128
#define OVERFLOW_UID 65534

/*
 * A forked child closes every socket; otherwise peers would not notice if its parent died. No other
 * lock is taken under this one. It is held whenever a descriptor is open but not yet reachable from
 * the list.
 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list sockets = { .next = &sockets, .prev = &sockets };
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int atfork_error;

static void lock_sockets(void)
{
	pthread_mutex_lock(&lock);
}

static void unlock_sockets(void)
{
	pthread_mutex_unlock(&lock);
}

static void forget(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

static void close_in_child(void)
{
	for (struct list *node = list_pop(&sockets); node; node = list_pop(&sockets)) {
		struct remote_socket *sock = container_of(node, struct remote_socket, node);

		forget(&sock->listener);
		forget(&sock->fd);
	}
	unlock_sockets();
}

static void watch_forks(void)
{
	atfork_error = pthread_atfork(lock_sockets, unlock_sockets, close_in_child);
}

/*
 * close() alone is not enough: a child that is being spawned shares the descriptor until its exec.
 */
static void hang_up(int *fd)
{
	if (*fd >= 0)
		shutdown(*fd, SHUT_RDWR);
	forget(fd);
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
	hash ^= word;
	return ibal__soft_rng_next(&hash);
}

/*
 * Any user can list abstract socket names. They are hashes so that they do not reveal the GIDs,
 * from which the names of later QPs could be predicted. The 1 is the version of the wire format.
 */
static socklen_t address_of(uint64_t hash, struct sockaddr_un *address)
{
	int length;

	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	length = snprintf(address->sun_path + 1, sizeof(address->sun_path) - 1,
			  "ibal-soft-1-%016" PRIx64, hash);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

socklen_t ibal__remote_address(const struct remote_end *listener, const struct remote_end *caller,
			       struct sockaddr_un *address)
{
	uint64_t hash = mix(0, (uint64_t)listener->qp_num << 32 | caller->qp_num);

	hash = mix(hash, listener->gid.global.subnet_prefix);
	hash = mix(hash, listener->gid.global.interface_id);
	hash = mix(hash, caller->gid.global.subnet_prefix);
	hash = mix(hash, caller->gid.global.interface_id);
	return address_of(hash, address);
}

/* True outside a user namespace, where the map is one range of all the IDs. */
static bool maps_every_user(void)
{
	FILE *map = fopen("/proc/self/uid_map", "re");
	char line[64];
	bool all;

	if (!map)
		return false;
	all = fgets(line, sizeof(line), map) && strstr(line, " 4294967295");
	fclose(map);
	return all;
}

/*
 * A user namespace reports every unmapped user as OVERFLOW_UID. kill() checks the real identity,
 * but only of a process that is still there, and a datagram can outlive its sender.
 */
static bool is_own_user(const struct ucred *peer, uid_t own)
{
	if (peer->uid != own)
		return false;
	return own != OVERFLOW_UID || (peer->pid > 0 && !kill(peer->pid, 0)) || maps_every_user();
}

static bool is_same_user(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
	       is_own_user(&peer, geteuid());
}

static int listen_for(struct remote_socket *sock, const struct remote_end *own,
		      const struct remote_end *peer)
{
	struct sockaddr_un address;
	const socklen_t size = ibal__remote_address(own, peer, &address);

	sock->listener = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
	if (sock->listener < 0 || bind(sock->listener, (struct sockaddr *)&address, size) ||
	    listen(sock->listener, BACKLOG))
		return -errno;
	return 0;
}

/* It is not an error if the peer is not listening: fd then stays closed. */
static int call(struct remote_socket *sock, const struct remote_end *own,
		const struct remote_end *peer)
{
	struct sockaddr_un address;
	const socklen_t size = ibal__remote_address(peer, own, &address);

	sock->fd = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
	if (sock->fd < 0)
		return -errno;
	if (connect(sock->fd, (struct sockaddr *)&address, size)) {
		if (errno != ECONNREFUSED)
			return -errno;
		forget(&sock->fd);
	} else if (!is_same_user(sock->fd)) {
		hang_up(&sock->fd);
	}
	return 0;
}

/* Accepts the peer's connection if it is in the backlog. That replaces any existing connection. */
static int answer(struct remote_socket *sock)
{
	for (int i = 0; i <= BACKLOG; i++) {
		int fd = accept4(sock->listener, NULL, NULL, SOCKET_FLAGS);

		if (fd < 0)
			return -errno;
		if (is_same_user(fd)) {
			hang_up(&sock->fd);
			sock->fd = fd;
			return 0;
		}
		hang_up(&fd);
	}
	return -EAGAIN;
}

/*
 * A peer that is reset and linked again calls again, so only its last connection is alive. After
 * the shutdown it is refused, and listens instead.
 */
static int answer_last(struct remote_socket *sock)
{
	int err;

	shutdown(sock->listener, SHUT_RD);
	do
		err = answer(sock);
	while (!err);
	return err == -EAGAIN ? 0 : err;
}

static bool is_greater(const struct remote_end *a, const struct remote_end *b)
{
	const int order = memcmp(a->gid.raw, b->gid.raw, sizeof(a->gid.raw));

	return order ? order > 0 : a->qp_num > b->qp_num;
}

/*
 * Each end listens before it connects, so at least one connect succeeds. If both do, the one made
 * by the end with the lesser address is kept: the greater end stops taking connections, and then
 * checks its backlog for that one.
 */
static int meet(struct remote_socket *sock, const struct remote_end *own,
		const struct remote_end *peer)
{
	int err = listen_for(sock, own, peer);

	if (!err)
		err = call(sock, own, peer);
	if (err || sock->fd < 0)
		return err;
	if (is_greater(own, peer))
		err = answer_last(sock);
	hang_up(&sock->listener);
	return err;
}

int ibal__remote_meet(struct remote_socket *sock, const struct remote_end *own,
		      const struct remote_end *peer)
{
	int err;

	pthread_once(&once, watch_forks);
	if (atfork_error)
		return -atfork_error;
	*sock = (struct remote_socket){ .listener = -1, .fd = -1 };
	lock_sockets();
	list_append(&sockets, &sock->node);
	err = meet(sock, own, peer);
	unlock_sockets();
	if (err)
		ibal__remote_close(sock);
	return err;
}

int ibal__remote_accept(struct remote_socket *sock)
{
	int err;

	lock_sockets();
	err = answer(sock);
	/* At the limit on descriptors this fails even if nobody else has called. */
	if (!err)
		answer_last(sock);
	unlock_sockets();
	return err;
}

void ibal__remote_stop_listening(struct remote_socket *sock)
{
	lock_sockets();
	hang_up(&sock->listener);
	unlock_sockets();
}

void ibal__remote_close(struct remote_socket *sock)
{
	lock_sockets();
	hang_up(&sock->listener);
	hang_up(&sock->fd);
	list_remove(&sock->node);
	unlock_sockets();
}

/* ---- Datagram sockets ---- */

uint64_t ibal__remote_name(const struct remote_end *end, unsigned seat)
{
	const uint64_t hash = mix(0, (uint64_t)seat << 32 | end->qp_num);

	return mix(mix(hash, end->gid.global.subnet_prefix), end->gid.global.interface_id);
}

int ibal__remote_bind(struct remote_socket *sock, uint64_t name)
{
	struct sockaddr_un address;
	const socklen_t size = address_of(name, &address);
	const int on = 1;
	int err = 0;

	pthread_once(&once, watch_forks);
	if (atfork_error)
		return -atfork_error;
	*sock = (struct remote_socket){ .listener = -1 };
	lock_sockets();
	list_append(&sockets, &sock->node);
	sock->fd = socket(AF_UNIX, SOCK_DGRAM | SOCKET_FLAGS, 0);
	if (sock->fd < 0 || setsockopt(sock->fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) ||
	    bind(sock->fd, (struct sockaddr *)&address, size))
		err = -errno;
	unlock_sockets();
	if (err)
		ibal__remote_close(sock);
	return err;
}

static int send_from(int fd, uint64_t name, const void *bytes, size_t size)
{
	struct sockaddr_un address;
	const socklen_t length = address_of(name, &address);

	if (sendto(fd, bytes, size, MSG_NOSIGNAL, (struct sockaddr *)&address, length) < 0)
		return -errno;
	return 0;
}

/*
 * Linux charges a datagram to its sender until it is read, so peers that do not read can use up the
 * socket's whole buffer. A new socket is refused only if the receiver is full.
 */
int ibal__remote_send(const struct remote_socket *sock, uint64_t name, const void *bytes,
		      size_t size)
{
	int err = send_from(sock->fd, name, bytes, size), spare;

	if (err != -EAGAIN)
		return err;
	lock_sockets();
	spare = socket(AF_UNIX, SOCK_DGRAM | SOCKET_FLAGS, 0);
	if (spare >= 0)
		err = send_from(spare, name, bytes, size);
	forget(&spare);
	unlock_sockets();
	return err;
}

/* There is room for the credentials alone, so the kernel passes on no descriptor. */
ssize_t ibal__remote_receive(const struct remote_socket *sock, void *bytes, size_t room)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
	struct iovec iov = { bytes, room };
	struct msghdr message = { .msg_iov = &iov,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	const ssize_t got = recvmsg(sock->fd, &message, 0);
	const struct cmsghdr *first = CMSG_FIRSTHDR(&message);
	struct ucred sender;

	if (got < 0)
		return -errno;
	if (!first || first->cmsg_type != SCM_CREDENTIALS)
		return 0;
	memcpy(&sender, CMSG_DATA(first), sizeof(sender));
	/*
	 * Unlike a connection, a datagram carries its sender's real user ID, not the effective one.
	 */
	return is_own_user(&sender, getuid()) ? got : 0;
}
