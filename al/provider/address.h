/* IPv4 and IPv6 socket addresses. */
#ifndef AL_PROVIDER_ADDRESS_H
#define AL_PROVIDER_ADDRESS_H

#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <string.h>

/* The destination QP of every multicast. */
#define MULTICAST_QP_NUM UINT32_C(0xffffff)

union cm_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* Returned by value, so that ibal__address_text(address).text can be an argument. */
struct address_text {
	char text[INET6_ADDRSTRLEN + sizeof("[%4294967295]:65535")];
};

static inline socklen_t cm_address_size(const union cm_address *address)
{
	return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

/* In host byte order. */
static inline uint16_t cm_address_port(const union cm_address *address)
{
	return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port
						       : address->v6.sin6_port);
}

/* RoCE v2 writes an IPv4 address as ::ffff:a.b.c.d. */
static inline bool gid_is_ipv4(const union ibv_gid *gid)
{
	static const uint8_t prefix[12] = { [10] = 0xff, 0xff };

	return !memcmp(gid->raw, prefix, sizeof(prefix));
}

static inline bool gid_is_multicast(const union ibv_gid *gid)
{
	return gid_is_ipv4(gid) ? gid->raw[12] >> 4 == 0xe : gid->raw[0] == 0xff;
}

void ibal__address_set_port(union cm_address *address, uint16_t port);
bool ibal__address_is_wildcard(const union cm_address *address);

/*
 * Copies the address. An IPv4-mapped address becomes plain IPv4, and an unknown family AF_UNSPEC.
 */
union cm_address ibal__address_of(const struct sockaddr *address);
/* The same for the address that a RoCE GID stands for. */
union cm_address ibal__address_of_gid(const struct ibv_gid_entry *gid);
/* The same for a user's argument, which "what" names in the error text. */
int ibal__address_import(const struct sockaddr *from, const char *what, union cm_address *to);
void ibal__address_export(const union cm_address *from, struct sockaddr_storage *to);

struct address_text ibal__address_text(const union cm_address *address);

#endif
