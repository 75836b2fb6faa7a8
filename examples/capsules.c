/*
 * Sets up as a storage target does, connects to itself, and receives one command with its data.
 * Try it with IBAL_DEVICE=soft, or give it the IPv4 address of another device.
 */
#include <errno.h>
#include <ibal/ibal.h>
#include <unistd.h>

#include "must.h"

#define PAGE 4096
#define COMMAND 64
#define COMMANDS 32 /* that the client may have outstanding */

static ibal_pd_t pd;
static ibal_cq_t cq;
static ibal_pool_t pool;
static bool received;

static struct {
	char command[COMMAND], data[16];
} capsule = { "write", "block zero" };
static struct ibv_sge capsule_sge = { .length = sizeof(capsule) };

static void describe(ibal_dev_t dev, const struct ibal_dev_info *info)
{
	struct ibv_port_attr port;

	printf("%s: %d vectors, NUMA node %d\n", info->name, info->comp_vectors, info->numa_node);
	must(ibal_dev_query_port(dev, 1, &port));
	for (int i = 0; i < port.gid_tbl_len; i++) {
		char text[INET6_ADDRSTRLEN];
		struct ibv_gid_entry entry;
		const int err = ibal_dev_query_gid(dev, 1, (uint32_t)i, &entry);

		if (err != -ENODATA && !must(err))
			printf("GID %d: %s\n", i,
			       inet_ntop(AF_INET6, &entry.gid, text, sizeof(text)));
	}
}

static void on_log(enum ibal_log_level level, const char *line, void *context)
{
	(void)level;
	(void)context;
	puts(line);
}

static void on_capsule(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	struct ibal_buffer buffer;

	(void)qp;
	(void)context;
	for (int i = 0; i < count; i++) {
		if (ibal_pool_take(pool, &wc[i], &buffer))
			continue;
		if (buffer.length >= COMMAND)
			printf("%.*s \"%.*s\" from offset %d of a page\n", COMMAND,
			       (char *)buffer.header, (int)buffer.length - COMMAND,
			       (char *)buffer.data, (int)((uintptr_t)buffer.data % PAGE));
		must(ibal_pool_release(pool, buffer.id));
		received = true;
	}
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct ibv_send_wr send = { .sg_list = &capsule_sge, .num_sge = 1, .opcode = IBV_WR_SEND };

	if (event->type == IBAL_EVENT_CONNECTED && context == &capsule)
		must(ibal_qp_post_send((ibal_qp_t){ obj }, &send));
	if (event->type == IBAL_EVENT_DISCONNECTED && !received)
		die("the connection has ended early");
	/* A real target would listen again in on_closing, and its client would reconnect. */
	if (event->type == IBAL_EVENT_ADDR_CHANGE)
		ibal_destroy(obj);
}

/* With no on_reclaim, the QP's buffers go back to the pool by themselves. */
static int attach_pool(ibal_qp_t qp, void *context)
{
	(void)context;
	return ibal_pool_attach_qp(pool, qp);
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	const struct ibal_qp_attr attr = {
		.obj.name = "target",
		.recv_cq = cq,
		.cap.max_recv_wr = COMMANDS + 8,
		.path = { IBAL_PATH_INITIATOR_DEPTH, .initiator_depth = peer->initiator_depth },
		.on_completion = on_capsule,
		.on_event = on_event,
		.addr_change_events = true,
	};

	(void)context;
	printf("the client serves %u reads at once\n", peer->initiator_depth);
	must(ibal_connreq_accept(request, pd, &attr, attach_pool, NULL));
}

/* This is the place to choose huge pages, or memory on the device's NUMA node. */
static void create_pool(void)
{
	struct ibal_pool_attr attr = {
		.obj.on_destroyed = free,
		.buffer_size = PAGE,
		.min_posted = COMMANDS,
		.header_size = COMMAND,
		.alignment = PAGE,
		.memory_size = (size_t)2 * COMMANDS * (PAGE + COMMAND),
	};

	attr.obj.context = attr.memory = aligned_alloc(PAGE, attr.memory_size);
	if (!attr.memory)
		die("out of memory");
	must(ibal_pool_create(pd, &attr, &pool));
}

static void start_client(const struct sockaddr *target)
{
	const struct ibal_mr_attr memory = { .addr = &capsule, .length = sizeof(capsule) };
	const struct ibal_qp_attr attr = {
		.obj = { .context = &capsule, .name = "client" },
		.send_cq = cq,
		.path = { IBAL_PATH_RESPONDER_RESOURCES, .responder_resources = 4 },
		.on_event = on_event,
	};
	ibal_mr_t mr;
	ibal_qp_t qp;

	/* An iova keeps only the offset in the page, so a peer would learn no address of ours. */
	capsule_sge.addr = (uintptr_t)&capsule % (uintptr_t)sysconf(_SC_PAGESIZE);
	if (ibal_mr_create_iova(pd, &memory, capsule_sge.addr, &mr)) {
		capsule_sge.addr = (uintptr_t)&capsule;
		must(ibal_mr_create(pd, &memory, &mr));
	}
	must(ibal_mr_keys(mr, &capsule_sge.lkey, NULL));
	must(ibal_qp_create(pd, &attr, &qp));
	must(ibal_qp_connect(qp, target, NULL));
}

int main(int argc, char **argv)
{
	const struct sockaddr_in own = own_address(argc, argv);
	const struct ibal_listener_attr listening = { .address = (const struct sockaddr *)&own,
						      .on_request = on_request,
						      .on_event = on_event };
	struct sockaddr_storage address;
	struct ibal_dev_info info;
	ibal_listener_t listener;
	ibal_dev_t dev;
	ibal_t al;

	must(ibal_open(&(struct ibal_attr){ .log_level = IBAL_LOG_INFO, .on_log = on_log }, &al));
	must(ibal_dev_open(al, NULL, NULL, &dev));
	must(ibal_dev_get_info(dev, &info));
	describe(dev, &info);
	must(ibal_pd_create(dev, NULL, &pd));
	must(ibal_cq_create(dev, &(struct ibal_cq_attr){ .comp_vector = info.comp_vectors - 1 },
			    &cq));
	if (ibal_cq_moderate(cq, 16, 50))
		puts(ibal_last_error());
	create_pool();
	must(ibal_listener_create(dev.obj, &listening, &listener));
	must(ibal_listener_get_addr(listener, &address));
	start_client((const struct sockaddr *)&address);
	while (!received)
		must(ibal_progress(al, -1));
	must(ibal_close(al, -1));
}
