/* Examines each device, and works out what the user should change. */
#include "tools/stress/check/check.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define MAX_DEVICES 256
#define CLOSE_MS 5000
/* The usual defaults are 64 KiB and 8 MiB. A limit above this one was chosen on purpose. */
#define LOW_LIMIT (UINT64_C(64) << 20)

/* Version 1 of struct ibal_qp_addr, which never changes. */
#define ADDR_FABRIC 3
#define ADDR_GID 32
#define FABRIC_ROCE_V1 2
#define FABRIC_ROCE_V2 3

static struct survey survey;
static FILE *advice;

static IBAL_PRINTF(1, 2) void advise(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	(void)vfprintf(advice, format, args);
	va_end(args);
	(void)fputc('\n', advice);
}

static bool is_soft(const struct findings *findings)
{
	return findings->info.features & IBAL_DEV_SOFT;
}

static const struct port_findings *first_active_port(const struct findings *findings)
{
	for (unsigned i = 0; i < findings->port_count; i++)
		if (findings->ports[i].attr.state == IBV_PORT_ACTIVE)
			return &findings->ports[i];
	return NULL;
}

/* ---- The GID ---- */

static bool is_link_local(const struct in6_addr *gid)
{
	return IN6_IS_ADDR_LINKLOCAL(gid) ||
	       (IN6_IS_ADDR_V4MAPPED(gid) && gid->s6_addr[12] == 169 && gid->s6_addr[13] == 254);
}

/* Two network namespaces can have the same GID, so prefer an entry whose interface is in ours. */
static void find_in_table(struct ibv_context *context, const struct ibal_qp_addr *addr,
			  struct port_findings *port, char interface[IF_NAMESIZE])
{
	const uint8_t fabric = addr->bytes[ADDR_FABRIC];

	for (int i = 0; i < port->attr.gid_tbl_len && i <= UINT8_MAX; i++) {
		struct ibv_gid_entry entry;

		if ((options.gid_index >= 0 && i != options.gid_index) ||
		    ibv_query_gid_ex(context, port->number, (uint32_t)i, &entry, 0) ||
		    memcmp(entry.gid.raw, addr->bytes + ADDR_GID, sizeof(entry.gid.raw)) != 0 ||
		    (entry.gid_type == IBV_GID_TYPE_ROCE_V2) != (fabric == FABRIC_ROCE_V2))
			continue;
		port->gid_index = i;
		if (fabric < FABRIC_ROCE_V1 || if_indextoname(entry.ndev_ifindex, interface))
			return;
	}
}

static const char *why_chosen(const struct in6_addr *gid, uint8_t fabric)
{
	if (options.gid_index >= 0)
		return "--gid-index names it";
	if (fabric < FABRIC_ROCE_V1)
		return "it is the first GID of an InfiniBand port";
	if (fabric == FABRIC_ROCE_V1)
		return "the port has no usable RoCE v2 GID, so this one is RoCE v1";
	if (is_link_local(gid))
		return "the port has no routable address, so this one is link-local RoCE v2";
	if (IN6_IS_ADDR_V4MAPPED(gid))
		return "it is RoCE v2 with a routable IPv4 address, which comes first";
	return "it is RoCE v2 with a routable IPv6 address, and there is no such IPv4 one";
}

static void explain_gid(const struct subject *subject, const struct findings *findings,
			const struct ibal_qp_addr *addr, struct port_findings *port)
{
	const uint8_t fabric = addr->bytes[ADDR_FABRIC];
	char interface[IF_NAMESIZE] = "";
	struct in6_addr gid;

	memcpy(&gid, addr->bytes + ADDR_GID, sizeof(gid));
	inet_ntop(AF_INET6, &gid, port->gid, sizeof(port->gid));
	if (is_soft(findings)) {
		port->gid_index = 0;
		(void)snprintf(port->gid_reason, MESSAGE_SIZE,
			       "it is the only one, and is on no network");
		return;
	}
	/* Only this thread uses the instance, so the device cannot be destroyed meanwhile. */
	find_in_table(ibal_dev_native(subject->dev), addr, port, interface);
	(void)snprintf(port->gid_reason, MESSAGE_SIZE, "%s%s%s", why_chosen(&gid, fabric),
		       *interface ? "; its interface is " : "", interface);
	if (fabric < FABRIC_ROCE_V1 || port->attr.state != IBV_PORT_ACTIVE)
		return;
	if (!*interface)
		advise("Move an interface of %s port %u into this network namespace: its GID "
		       "belongs to another.",
		       findings->info.name, port->number);
	else if (options.gid_index < 0 && (fabric == FABRIC_ROCE_V1 || is_link_local(&gid)))
		advise("Give %s a routable IP address, with RoCE v2 enabled: the GID of %s port %u "
		       "cannot cross a router.",
		       interface, findings->info.name, port->number);
}

/* Gets the GID from a QP's address, so that it is the one that the library would give a program. */
static void examine_gid(struct subject subject, const struct findings *findings,
			struct port_findings *port)
{
	struct ibal_qp_addr addr;
	ibal_cq_t cq;
	ibal_qp_t qp;

	port->gid_index = -1;
	if (!(findings->info.features & IBAL_DEV_LINK)) {
		(void)snprintf(port->gid_reason, MESSAGE_SIZE,
			       "the device connects only by IP address");
		return;
	}
	subject.port = port->number;
	if (probe_create_qp(&subject, (struct ibal_qp_attr){ 0 }, &cq, &qp) ||
	    ibal_qp_get_addr(qp, &addr))
		(void)snprintf(port->gid_reason, MESSAGE_SIZE, "%s", ibal_last_error());
	else
		explain_gid(&subject, findings, &addr, port);
	ibal_destroy_wait(cq.obj, CLOSE_MS);
}

/* ---- Ports ---- */

static int examine_ports(const struct subject *subject, struct findings *findings)
{
	struct ibv_device_attr attr;
	int err = ibal_dev_query(subject->dev, &attr);

	if (err)
		return err;
	findings->ports = allocate((attr.phys_port_cnt + 1U) * sizeof(*findings->ports));
	for (unsigned i = 0; i < (options.port ? 1U : attr.phys_port_cnt); i++) {
		struct port_findings *port = &findings->ports[i];

		port->number = (uint8_t)(options.port ? options.port : i + 1);
		err = ibal_dev_query_port(subject->dev, port->number, &port->attr);
		if (err)
			return err;
		examine_gid(*subject, findings, port);
		findings->port_count++;
	}
	return 0;
}

static void advise_on_ports(const struct findings *findings)
{
	const struct port_findings *first = findings->ports, *active = first_active_port(findings);
	const char *name = findings->info.name, *state = ibv_port_state_str(first->attr.state);

	if (active && active != first)
		advise("Name port %u of %s in your QPs: the default, port %u, is %s.",
		       active->number, name, first->number, state);
	else if (!active && first->attr.link_layer != IBV_LINK_LAYER_ETHERNET &&
		 first->attr.state > IBV_PORT_DOWN)
		advise("Start a subnet manager, such as opensm: port %u of %s has a link, but is %s.",
		       first->number, name, state);
	else if (!active)
		advise("To use %s, check its cable and bring its interface up: port %u is %s.",
		       name, first->number, state);
}

/* ---- Memory ---- */

/*
 * CAP_IPC_LOCK lifts the limit, but not inside a user namespace, so the only sure test is to try.
 */
static bool can_exceed_the_limit(const struct subject *subject)
{
	struct ibal_mr_attr attr = { .length = survey.locked_memory_limit + 1,
				     .access = IBV_ACCESS_LOCAL_WRITE };
	ibal_mr_t mr;
	int err;

	attr.addr =
		mmap(NULL, attr.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (attr.addr == MAP_FAILED)
		return false;
	err = ibal_mr_create(subject->pd, &attr, &mr);
	if (err || !ibal_destroy_wait(mr.obj, CLOSE_MS))
		munmap(attr.addr, attr.length);
	return !err;
}

static void examine_memory(const struct subject *subject, struct findings *findings)
{
	const bool pins = !(findings->info.features & (IBAL_DEV_SOFT | IBAL_DEV_UNPINNED));

	findings->limit_applies =
		pins && (survey.locked_memory_limit > LOW_LIMIT || !can_exceed_the_limit(subject));
	findings->fork_safety = "safe";
	if (!pins) {
		findings->fork_reason = "the device pins no pages";
	} else if (ibv_is_fork_initialized() == IBV_FORK_UNNEEDED) {
		findings->fork_reason = "the kernel copies registered pages for the child";
	} else if (ibv_is_fork_initialized() == IBV_FORK_ENABLED) {
		findings->fork_reason =
			"RDMAV_FORK_SAFE keeps each page that an MR touches from the child";
	} else {
		findings->fork_safety = "unsafe";
		findings->fork_reason = "a fork can move registered pages under the parent";
	}
}

/* ---- Traffic ---- */

static bool leads_to(const struct sockaddr *address, const struct findings *findings)
{
	struct ibal_dev_info info;

	return address && (address->sa_family == AF_INET || address->sa_family == AF_INET6) &&
	       !ibal_dev_find(address, &info, NULL) && strcmp(info.name, findings->info.name) == 0;
}

static const struct sockaddr *own_address(const struct ifaddrs *interfaces,
					  const struct findings *findings)
{
	for (const struct addrinfo *given = options.addresses; given; given = given->ai_next)
		if (leads_to(given->ai_addr, findings))
			return given->ai_addr;
	for (; interfaces; interfaces = interfaces->ifa_next)
		if (leads_to(interfaces->ifa_addr, findings))
			return interfaces->ifa_addr;
	return NULL;
}

static void examine_traffic(struct subject subject, struct findings *findings)
{
	const bool links = findings->info.features & IBAL_DEV_LINK;
	struct ifaddrs *interfaces = NULL;

	if (!links && !getifaddrs(&interfaces))
		subject.address = own_address(interfaces, findings);
	if (links || subject.address) {
		probe_traffic(&subject, findings);
		if (strcmp(findings->loopback, "ok") != 0)
			advise("Fix this first, since %s cannot reach itself: %s.",
			       findings->info.name, findings->loopback_reason);
	} else {
		(void)snprintf(findings->loopback_reason, MESSAGE_SIZE,
			       "no address of this host leads to the device");
		advise("Give the interface of %s an IP address, and use a build with librdmacm: the "
		       "device connects in no other way.",
		       findings->info.name);
	}
	freeifaddrs(interfaces);
}

/* ---- Devices ---- */

static int examine_open_device(struct subject *subject, struct findings *findings)
{
	const struct port_findings *active;
	struct ibal_soft_info soft;
	int err = ibal_dev_get_info(subject->dev, &findings->info);

	if (!err && options.quirks && !is_soft(findings))
		refuse("--quirks needs --device soft, not %s", findings->info.name);
	if (!err)
		err = ibal_pd_create(subject->dev, NULL, &subject->pd);
	if (!err)
		err = examine_ports(subject, findings);
	if (err)
		return err;
	advise_on_ports(findings);
	examine_memory(subject, findings);
	active = first_active_port(findings);
	subject->port = (active ? active : findings->ports)->number;
	probe_objects(subject, findings);
	if (!is_soft(findings))
		probe_native(ibal_dev_native(subject->dev)->device, subject->port,
			     &findings->quirks);
	else if (!ibal_soft_get_info(subject->dev, &soft))
		findings->quirks.configured = soft.quirks;
	findings->loopback = "not tried";
	if (active)
		examine_traffic(*subject, findings);
	else
		(void)snprintf(findings->loopback_reason, MESSAGE_SIZE, "no port is active");
	return 0;
}

static struct findings *examine(const char *name)
{
	struct findings *findings = allocate(sizeof(*findings));
	struct subject subject = { 0 };

	(void)snprintf(findings->info.name, sizeof(findings->info.name), "%s", name);
	if (ibal_open(NULL, &subject.al))
		refuse("%s", ibal_last_error());
	if (ibal_dev_open(subject.al, name, NULL, &subject.dev) ||
	    examine_open_device(&subject, findings)) {
		if (options.device || options.quirks)
			refuse("%s", ibal_last_error());
		(void)snprintf(findings->error, MESSAGE_SIZE, "%s", ibal_last_error());
		advise("To use %s, fix this: %s.", name, findings->error);
	}
	if (ibal_close(subject.al, CLOSE_MS))
		advise("Look in the kernel's log, since %s does not close: %s.", name,
		       ibal_last_error());
	return findings;
}

static void examine_every_device(void)
{
	static struct ibal_dev_info list[MAX_DEVICES];
	const int count = ibal_dev_list(list, MAX_DEVICES);
	struct findings **link = &survey.devices;
	const struct findings *usable;

	if (count < 0)
		refuse("%s", ibal_last_error());
	for (int i = 0; i < count && i < MAX_DEVICES; i++, link = &(*link)->next)
		*link = examine(list[i].name);
	for (usable = survey.devices; usable && !first_active_port(usable);)
		usable = usable->next;
	if (count == 1)
		advise("There is no verbs device. Load the adapter's kernel driver, install "
		       "libibverbs and its provider (ibverbs-providers), and give a container "
		       "/dev/infiniband. Or set IBAL_DEVICE=soft, which needs none.");
	else if (usable && usable != survey.devices && !is_soft(usable) && !getenv("IBAL_DEVICE"))
		advise("Set IBAL_DEVICE=%s: the default, %s, has no active port.",
		       usable->info.name, survey.devices->info.name);
}

static void examine_named_device(void)
{
	const char *base = options.device ? options.device : "soft";
	char *name;

	if (!options.quirks || strncmp(base, "soft", strlen("soft")) != 0) {
		survey.devices = examine(base);
		return;
	}
	if (asprintf(&name, "%s%c%s", base, strchr(base, ':') ? ',' : ':', options.quirks) < 0)
		refuse("out of memory");
	survey.devices = examine(name);
	free(name);
}

/* These settings apply to the whole process, so each piece of advice is printed once. */
static void advise_on_memory(void)
{
	bool limited = false, unsafe = false;

	for (const struct findings *findings = survey.devices; findings;
	     findings = findings->next) {
		limited |= findings->limit_applies;
		unsafe |= findings->fork_safety && strcmp(findings->fork_safety, "safe") != 0;
	}
	if (limited && survey.locked_memory_limit <= LOW_LIMIT)
		advise("Raise the locked-memory limit, which MRs and queues count against, from %llu "
		       "KiB: use ulimit -l, memlock in limits.conf, or LimitMEMLOCK in a systemd unit.",
		       (unsigned long long)survey.locked_memory_limit >> 10);
	if (unsafe)
		advise("If your program forks, set RDMAV_FORK_SAFE=1, or move to Linux 5.13 or later.");
}

enum status check_devices(void)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	size_t length;

	advice = open_memstream(&survey.advice, &length);
	if (!advice)
		refuse("out of memory");
	getrlimit(RLIMIT_MEMLOCK, &limit);
	survey.locked_memory_limit = limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
	if (options.device || options.quirks)
		examine_named_device();
	else
		examine_every_device();
	advise_on_memory();
	if (fclose(advice))
		refuse("out of memory");
	survey_print(&survey);
	if (fflush(stdout) || ferror(stdout))
		refuse("cannot write the results: %s", strerror(errno));
	return STATUS_PASS;
}
