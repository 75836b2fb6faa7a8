/* kv-server ADDRESS PORT: serves until it is interrupted. */
#include <endian.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "kv.h"

struct client {
	struct kv_entry request;
	uint32_t lkey;
};

/* One CQ's handlers never overlap, so the table needs no lock. */
static struct kv_entry table[KV_BUCKETS][KV_BUCKET_SIZE];
static struct kv_table where;
static ibal_pd_t pd;
static ibal_cq_t cq;

static uint8_t store(const struct kv_entry *request)
{
	struct kv_entry *bucket = table[kv_bucket(request)];

	for (int i = 0; i < KV_BUCKET_SIZE; i++) {
		if (!bucket[i].key[0] ||
		    !memcmp(bucket[i].key, request->key, sizeof(request->key))) {
			bucket[i] = *request;
			return KV_STORED;
		}
	}
	return KV_FULL;
}

static int await_put(ibal_qp_t qp, struct client *client)
{
	struct ibv_sge sge = { (uintptr_t)&client->request, sizeof(client->request), client->lkey };

	return ibal_qp_post_recv(qp, &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 });
}

static int serve_put(ibal_qp_t qp, struct client *client, uint32_t length)
{
	uint8_t reply;
	struct ibv_sge sge = { .addr = (uintptr_t)&reply, .length = sizeof(reply) };
	const struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE,
	};
	int err;

	if (length != sizeof(client->request) ||
	    client->request.checksum != kv_checksum(&client->request))
		return -EPROTO;
	reply = store(&client->request);
	/* Before the reply, which lets the client send again. */
	err = await_put(qp, client);
	return err ? err : ibal_qp_post_send(qp, &wr);
}

/* A failed request needs no care here: IBAL_EVENT_DISCONNECTED follows it. */
static void on_completion(ibal_qp_t qp, const struct ibv_wc *wc, int count, void *context)
{
	for (int i = 0; i < count; i++) {
		if (wc[i].status == IBV_WC_SUCCESS && (wc[i].opcode & IBV_WC_RECV) &&
		    serve_put(qp, context, wc[i].byte_len))
			ibal_destroy(qp.obj);
	}
}

static void on_event(ibal_obj_t qp, const struct ibal_event *event, void *context)
{
	(void)context;
	if (event->type == IBAL_EVENT_DISCONNECTED)
		ibal_destroy(qp);
}

static int prepare_client(ibal_qp_t qp, void *context)
{
	struct client *client = context;
	const struct ibal_mr_attr memory = {
		.obj.owner = qp.obj,
		.addr = &client->request,
		.length = sizeof(client->request),
		.access = IBV_ACCESS_LOCAL_WRITE,
	};
	ibal_mr_t mr;
	int err = ibal_mr_create(pd, &memory, &mr);

	if (!err)
		err = ibal_mr_keys(mr, &client->lkey, NULL);
	return err ? err : await_put(qp, client);
}

/* The QP owns the MR and the client, so destroying it is all the cleaning up that there is. */
static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct client *client = calloc(1, sizeof(*client));
	const struct ibal_qp_attr attr = {
		.obj = { .context = client, .on_destroyed = free },
		.send_cq = cq,
		.cap = { .max_send_wr = 16, .max_recv_wr = 1 },
		.on_completion = on_completion,
		.on_event = on_event,
	};
	const struct ibal_conn_attr reply = {
		.private_data = &where,
		.private_data_len = sizeof(where),
	};

	(void)peer;
	(void)context;
	if (!client || ibal_connreq_accept(request, pd, &attr, prepare_client, &reply)) {
		ibal_connreq_reject(request, NULL);
		free(client);
	}
}

static void publish_table(void)
{
	const struct ibal_mr_attr attr = {
		.addr = table,
		.length = sizeof(table),
		.access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
	};
	uint32_t rkey;
	ibal_mr_t mr;

	kv_must(ibal_mr_create(pd, &attr, &mr));
	kv_must(ibal_mr_keys(mr, NULL, &rkey));
	where = (struct kv_table){ .address = htobe64((uintptr_t)table), .rkey = htobe32(rkey) };
}

int main(int argc, char **argv)
{
	struct sockaddr_storage address;
	const struct ibal_listener_attr attr = {
		.address = (struct sockaddr *)&address,
		.on_request = on_request,
	};
	ibal_listener_t listener;
	ibal_dev_t dev;
	ibal_t al;

	if (argc != 3) {
		fputs("usage: kv-server ADDRESS PORT\n", stderr);
		return 2;
	}
	kv_parse_address(argv[1], argv[2], &address);
	kv_block_signals();
	al = kv_open(&dev, &pd, &cq);
	publish_table();
	kv_must(ibal_listener_create(dev.obj, &attr, &listener));
	kv_must(ibal_listener_get_addr(listener, &address));
	/* IPv4 and IPv6 keep the port in the same place. */
	printf("listening on port %u\n", ntohs(((struct sockaddr_in *)&address)->sin_port));
	fflush(stdout);

	kv_await_signal();
	kv_must(ibal_close(al, -1));
	return 0;
}
