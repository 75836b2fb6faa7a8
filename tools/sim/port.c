/*
 * Binding takes a lock on a range of /dev/null, the one file that every user can open for writing.
 * Each port of each run has a block of it, and each address a byte of that block. A wildcard locks
 * all the bytes of its family, and RDMA_OPTION_ID_REUSEADDR makes the lock a shared one. So the
 * kernel finds the conflicts, and releases a dead process's ports.
 *
 * A listener also has a Unix socket, which is named after its address.
 */
#include "tools/sim/port.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#include "tools/sim/sim.h"

#define FAMILY_BITS 16
#define RUN_BITS 26
#define FIRST_EPHEMERAL 32768
#define EPHEMERALS 32768
#define TCP_EPHEMERALS 28232U /* by default */
#define SOCKET_TYPE (SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC)

int port_check_local(const union cm_address *address)
{
	union cm_address plain = ibal__address_of(&address->any);
	const int fd = socket(plain.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	int err;

	if (fd < 0)
		return errno == EAFNOSUPPORT ? -EADDRNOTAVAIL : -errno;
	ibal__address_set_port(&plain, 0);
	err = bind(fd, &plain.any, cm_address_size(&plain)) ? -EADDRNOTAVAIL : 0;
	close(fd);
	return err;
}

static bool takes_both_families(const struct port *port)
{
	return port->address.any.sa_family == AF_INET6 && !port->one_family &&
	       ibal__address_is_wildcard(&port->address);
}

static uint16_t byte_of(const union cm_address *address)
{
	const uint32_t *words = address->v6.sin6_addr.s6_addr32;
	const uint32_t folded = address->any.sa_family == AF_INET
					? address->v4.sin_addr.s_addr
					: words[0] ^ words[1] ^ words[2] ^ words[3];

	return (uint16_t)(folded ^ folded >> FAMILY_BITS);
}

static struct flock range_of(const struct port *port, short type)
{
	const union cm_address address = ibal__address_of(&port->address.any);
	const bool both = takes_both_families(port);
	/* The four port spaces differ in these three bits. */
	const uint64_t space = port->space & 7;
	uint64_t place = sim_run.id >> (64 - RUN_BITS);
	struct flock range = { .l_type = type, .l_len = 1 };

	place = (place << 3 | space) << 16 | cm_address_port(&address);
	place = place << 1 | (address.any.sa_family == AF_INET6 && !both);
	range.l_start = (off_t)(place << FAMILY_BITS);
	if (ibal__address_is_wildcard(&address))
		range.l_len = (both ? 2 : 1) << FAMILY_BITS;
	else
		range.l_start += byte_of(&address);
	return range;
}

static int lock_range(const struct port *port, short type)
{
	struct flock range = range_of(port, type);

	if (!fcntl(port->lock_fd, F_OFD_SETLK, &range))
		return 0;
	return errno == EAGAIN ? -EADDRINUSE : -errno;
}

/* A program may want the same number from TCP, so the first try is above those that TCP picks. */
static int lock_any_port(struct port *port)
{
	uint16_t start;

	if (getrandom(&start, sizeof(start), 0) < 0)
		return -errno;
	for (unsigned i = 0; i <= EPHEMERALS; i++) {
		const unsigned nth = i ? (start + i) % EPHEMERALS
				       : TCP_EPHEMERALS + start % (EPHEMERALS - TCP_EPHEMERALS);
		int err;

		ibal__address_set_port(&port->address, FIRST_EPHEMERAL + nth);
		err = lock_range(port, F_WRLCK);
		if (err != -EADDRINUSE)
			return err;
	}
	return -EADDRNOTAVAIL;
}

int port_bind(struct port *port)
{
	int err;

	port->lock_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (port->lock_fd < 0)
		return -errno;
	if (cm_address_port(&port->address))
		err = lock_range(port, port->reuse ? F_RDLCK : F_WRLCK);
	else
		err = lock_any_port(port);
	if (err)
		port_unbind(port);
	return err;
}

/*
 * close() alone is not enough: a child that is being spawned has a copy of the descriptor until its
 * exec.
 */
void port_unbind(struct port *port)
{
	if (port->lock_fd < 0)
		return;
	fcntl(port->lock_fd, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
	close(port->lock_fd);
	port->lock_fd = -1;
}

bool port_is_taken(const struct port *own, const union cm_address *address)
{
	struct flock range =
		range_of(&(struct port){ .address = *address, .space = own->space }, F_WRLCK);

	return !fcntl(own->lock_fd, F_OFD_GETLK, &range) && range.l_type != F_UNLCK;
}

/* With no address, the name of a listener for both families. */
static struct run_address name_of(uint16_t space, uint16_t port, const union cm_address *address)
{
	char text[INET6_ADDRSTRLEN] = "";

	if (address && address->any.sa_family == AF_INET)
		inet_ntop(AF_INET, &address->v4.sin_addr, text, sizeof(text));
	else if (address)
		inet_ntop(AF_INET6, &address->v6.sin6_addr, text, sizeof(text));
	return run_address(&sim_run, "cm-%x-%u-%s", space, port, text);
}

int port_listen(const struct port *port)
{
	const union cm_address address = ibal__address_of(&port->address.any);
	const struct run_address name = name_of(port->space, cm_address_port(&address),
						takes_both_families(port) ? NULL : &address);
	int fd, err = lock_range(port, F_WRLCK);

	if (err)
		return err;
	fd = socket(AF_UNIX, SOCKET_TYPE, 0);
	if (fd < 0)
		return -errno;
	if (!bind(fd, &name.any, name.size) && !listen(fd, SOMAXCONN))
		return fd;
	err = -errno;
	close(fd);
	return err;
}

int port_connect(uint16_t space, const union cm_address *to)
{
	const union cm_address exact = ibal__address_of(&to->any);
	const union cm_address wildcard = { .v6.sin6_family = exact.any.sa_family };
	const union cm_address *listeners[] = { &exact, &wildcard, NULL };
	const int fd = socket(AF_UNIX, SOCKET_TYPE, 0);
	int err = -ECONNREFUSED;

	if (fd < 0)
		return -errno;
	for (size_t i = 0; err == -ECONNREFUSED && i < ARRAY_SIZE(listeners); i++) {
		const struct run_address name = name_of(space, cm_address_port(to), listeners[i]);

		err = connect(fd, &name.any, name.size) ? -errno : 0;
	}
	if (!err && run_is_own_user(fd))
		return fd;
	close(fd);
	return err ? err : -ECONNREFUSED;
}
