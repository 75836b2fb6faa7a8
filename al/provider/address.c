#include "al/provider/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include <ibal/class.h>

void ibal__address_set_port(union cm_address *address, uint16_t port)
{
	if (address->any.sa_family == AF_INET)
		address->v4.sin_port = htons(port);
	else
		address->v6.sin6_port = htons(port);
}

bool ibal__address_is_wildcard(const union cm_address *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
	return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

static union cm_address unmap(const struct sockaddr_in6 *mapped)
{
	union cm_address plain = { .v6 = { 0 } };

	plain.v4.sin_family = AF_INET;
	plain.v4.sin_port = mapped->sin6_port;
	plain.v4.sin_addr.s_addr = mapped->sin6_addr.s6_addr32[3];
	return plain;
}

union cm_address ibal__address_of(const struct sockaddr *address)
{
	union cm_address copy = { .v6 = { 0 } };

	if (address->sa_family == AF_INET)
		memcpy(&copy, address, offsetof(struct sockaddr_in, sin_zero));
	if (address->sa_family != AF_INET6)
		return copy;
	memcpy(&copy, address, sizeof(copy.v6));
	return IN6_IS_ADDR_V4MAPPED(&copy.v6.sin6_addr) ? unmap(&copy.v6) : copy;
}

union cm_address ibal__address_of_gid(const struct ibv_gid_entry *gid)
{
	union cm_address address = { .v6 = { .sin6_family = AF_INET6 } };

	memcpy(&address.v6.sin6_addr, gid->gid.raw, sizeof(gid->gid.raw));
	if (IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
		address.v6.sin6_scope_id = gid->ndev_ifindex;
	return ibal__address_of(&address.any);
}

int ibal__address_import(const struct sockaddr *from, const char *what, union cm_address *to)
{
	if (!from)
		return ibal_set_error(-EINVAL, "%s is NULL", what);
	*to = ibal__address_of(from);
	if (to->any.sa_family == AF_UNSPEC)
		return ibal_set_error(-EAFNOSUPPORT, "%s has family %u: use AF_INET or AF_INET6",
				      what, from->sa_family);
	return 0;
}

void ibal__address_export(const union cm_address *from, struct sockaddr_storage *to)
{
	memset(to, 0, sizeof(*to));
	memcpy(to, from, sizeof(*from));
}

struct address_text ibal__address_text(const union cm_address *address)
{
	struct address_text out = { "an unknown address" };
	const unsigned port = cm_address_port(address);
	char host[INET6_ADDRSTRLEN];

	if (address->any.sa_family == AF_INET) {
		inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof(host));
		snprintf(out.text, sizeof(out.text), "%s:%u", host, port);
	} else if (address->any.sa_family == AF_INET6) {
		inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof(host));
		if (address->v6.sin6_scope_id)
			snprintf(out.text, sizeof(out.text), "[%s%%%u]:%u", host,
				 address->v6.sin6_scope_id, port);
		else
			snprintf(out.text, sizeof(out.text), "[%s]:%u", host, port);
	}
	return out;
}
