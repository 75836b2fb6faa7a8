/*
 * The ids of rdma_cm, as the kernel has them for RoCE. As there, the connection manager only
 * carries the handshake: librdmacm or the program moves the QP. The CM lock guards all of it.
 */
#ifndef TOOLS_SIM_CM_ID_H
#define TOOLS_SIM_CM_ID_H

#include "tools/sim/port.h"

#include <rdma/rdma_user_cm.h>

#include "tools/sim/sim.h"

/* The kernel's headers lack these. */
enum cm_event {
	CM_ADDR_RESOLVED,
	CM_ADDR_ERROR,
	CM_ROUTE_RESOLVED,
	CM_CONNECT_REQUEST = 4,
	CM_CONNECT_RESPONSE,
	CM_UNREACHABLE = 7,
	CM_REJECTED,
	CM_ESTABLISHED,
	CM_DISCONNECTED,
	CM_DEVICE_REMOVAL,
	CM_TIMEWAIT_EXIT = 15,
};

#define CM_UDP_QKEY 0x01234567

enum id_state {
	ID_IDLE,
	ID_BOUND,
	ID_ADDR_RESOLVED,
	ID_ROUTE_RESOLVED,
	ID_LISTENING,
	ID_ARRIVING, /* a peer has connected to the listener's socket */
	/* From here on, those of InfiniBand's connection manager. */
	ID_REQ_SENT,
	ID_REQ_RECEIVED,
	ID_REP_SENT,
	ID_REP_RECEIVED,
	ID_ESTABLISHED,
	ID_DREQ_SENT,
	ID_DREQ_RECEIVED,
	ID_TIMEWAIT,
	ID_OVER,
	ID_REMOVED,
};

struct cm_id {
	uint32_t number;
	uint64_t uid; /* 0 until a request has been accepted; it gets no events until then */
	enum id_state state;
	enum ibv_qp_type qp_type;
	struct port port;
	union cm_address peer;
	bool has_device, has_route;
	uint8_t traffic_class, ack_timeout;

	struct file *file; /* NULL while it is a request that the program has not read */
	struct event_source events;
	struct hash_node by_number;
	struct list on_all, on_owner; /* the owner is its file, or else its listener */
	struct cm_id *listener;
	struct list requests;
	uint32_t backlog; /* how many more requests may wait unread */

	int fd;
	struct ibal_task task;
	struct rdma_ucm_conn_param request; /* to send, once there is a listener */
	unsigned tries_left;
	union ibv_gid peer_gid;
	uint32_t qp_num, psn, peer_qp_num, peer_psn;
	uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count;
};

int id_new(uint16_t space, enum ibv_qp_type qp_type, struct cm_id **made);
struct cm_id *id_find(uint32_t number);
/* Returns how many of its events the program has read. */
uint32_t id_destroy(struct cm_id *id);
void id_move(struct cm_id *id, struct file *file);
void id_raise(struct cm_id *id, enum cm_event event, int status);
struct ib_uverbs_ah_attr id_path_to(const struct cm_id *id, const union ibv_gid *gid);

int id_listen(struct cm_id *id, uint32_t backlog);
int id_connect(struct cm_id *id, const struct rdma_ucm_conn_param *param);
/* Answers a request, or with NULL confirms the peer's answer. */
int id_accept(struct cm_id *id, const struct rdma_ucm_conn_param *param);
int id_reject(struct cm_id *id, const struct rdma_ucm_reject *request);
int id_disconnect(struct cm_id *id);
int id_notify(struct cm_id *id);

#endif
