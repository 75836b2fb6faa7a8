#include "al/provider/soft/iwarp/tcp.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

/* An idle connection to a host that has vanished ends after a minute. */
#define KEEPALIVE_IDLE_S 30
#define KEEPALIVE_INTERVAL_S 5
#define KEEPALIVE_PROBES 6

#define DISCARD_SIZE 16384
#define DISCARDS_PER_CALL 256

/* No option here is essential, so a kernel that lacks one is no reason to fail. */
static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static void set_reset_on_close(int fd, bool reset)
{
	const struct linger linger = { .l_onoff = reset };

	setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
}

static int give_up(int fd)
{
	int err = -errno;

	close(fd);
	return err;
}

union cm_address ibal__tcp_local_address(int fd)
{
	union cm_address address = { .v6 = { 0 } };
	socklen_t size = sizeof(address);

	getsockname(fd, &address.any, &size);
	return ibal__address_of(&address.any);
}

int ibal__tcp_listen(union cm_address *address, int backlog)
{
	int fd = socket(address->any.sa_family, SOCK_STREAM | SOCKET_FLAGS, 0);

	if (fd < 0)
		return -errno;
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (address->any.sa_family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	if (bind(fd, &address->any, cm_address_size(address)) || listen(fd, backlog))
		return give_up(fd);
	*address = ibal__tcp_local_address(fd);
	return fd;
}

int ibal__tcp_accept(int listener, union cm_address *peer)
{
	union cm_address address = { .v6 = { 0 } };
	socklen_t size = sizeof(address);
	int fd = accept4(listener, &address.any, &size, SOCKET_FLAGS);

	if (fd < 0)
		return -errno;
	*peer = ibal__address_of(&address.any);
	return fd;
}

int ibal__tcp_open(sa_family_t family, const union cm_address *source)
{
	int fd = socket(family, SOCK_STREAM | SOCKET_FLAGS, 0);

	if (fd < 0)
		return -errno;
	if (source->any.sa_family == AF_UNSPEC)
		return fd;
	/*
	 * If connect() chooses the port, rather than bind(), it need only be unused towards that
	 * peer.
	 */
	if (cm_address_port(source))
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	else
		set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
	return bind(fd, &source->any, cm_address_size(source)) ? give_up(fd) : fd;
}

void ibal__tcp_tune(int fd, uint8_t traffic_class)
{
	set_reset_on_close(fd, true);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	if (traffic_class) {
		set_option(fd, IPPROTO_IP, IP_TOS, traffic_class);
		set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, traffic_class);
	}
}

bool ibal__tcp_discard(int fd)
{
	char unwanted[DISCARD_SIZE];

	for (int i = 0; i < DISCARDS_PER_CALL; i++) {
		ssize_t result = recv(fd, unwanted, sizeof(unwanted), MSG_TRUNC);

		if (result <= 0)
			return !result || errno != EAGAIN;
	}
	return false;
}

bool ibal__tcp_is_delivered(int fd)
{
	int unacknowledged;

	return !ioctl(fd, SIOCOUTQ, &unacknowledged) && !unacknowledged;
}

void ibal__tcp_reset(int fd)
{
	const struct sockaddr nowhere = { .sa_family = AF_UNSPEC };

	if (connect(fd, &nowhere, sizeof(nowhere)))
		shutdown(fd, SHUT_RDWR);
	close(fd);
}

void ibal__tcp_close(int fd)
{
	set_reset_on_close(fd, false);
	shutdown(fd, SHUT_RDWR);
	close(fd);
}
