/* What a plain verbs program sets up, for the tests that run under ibal-sim. */
#ifndef TESTS_SIM_HOST_H
#define TESTS_SIM_HOST_H

#include <errno.h>
#include <rdma/rdma_cma.h>

#include "tests/support/test.h"

#define DEPTH 4
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct host {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_qp *qp; /* RC, signaling every send */
	char bytes[64];
};

struct address {
	union ibv_gid gid;
	uint32_t qp_num, rkey;
	uint64_t bytes;
};

struct ibv_context *open_device(void);
void host_open(struct host *host);
void host_close(const struct host *host);
struct address address_of(const struct host *host);
void link_to(const struct host *host, const struct address *peer);
void open_linked(struct host *a, struct host *b);
int move_to(const struct host *host, enum ibv_qp_state state);
/* Each moves the first 8 bytes, and returns what the post does. */
int post(const struct host *host, enum ibv_wr_opcode opcode, const struct address *peer);
int post_receive(const struct host *host);
struct ibv_wc next_completion(const struct host *host);
enum ibv_event_type next_async_event(const struct host *host);

/* An id with a channel of its own. */
struct rdma_cm_id *new_id(void);
void free_id(struct rdma_cm_id *id);
/* Returns errno. Ports are in network byte order. */
int bind_id(struct rdma_cm_id *id, const char *ipv4, uint16_t port);
struct rdma_cm_id *new_listener(void);
/* These ids have no QP, and name one by number. */
struct rdma_cm_id *request_connection(uint16_t port, uint32_t qp_num, const char *text);
struct rdma_cm_event *next_cm_event(const struct rdma_cm_id *id, enum rdma_cm_event_type type);
void skip_cm_event(const struct rdma_cm_id *id, enum rdma_cm_event_type type);

struct connection {
	struct rdma_cm_id *listener, *active, *passive;
};

struct connection new_connection(uint32_t active_qp_num, uint32_t passive_qp_num);
void free_connection(const struct connection *connection);

#endif
