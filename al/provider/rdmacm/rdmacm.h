/*
 * Connections of verbs devices, through librdmacm.
 *
 * Each id has an event channel to itself. Only its owner reads that, and acknowledges each event
 * at once, so no destroy can wait for an acknowledgement, no event can outlive its object, and an
 * id can pass from one instance to another. The QPs are the library's own, on its own contexts:
 * librdmacm is told their numbers and never sees them.
 */
#ifndef AL_PROVIDER_RDMACM_RDMACM_H
#define AL_PROVIDER_RDMACM_RDMACM_H

#include <rdma/rdma_cma.h>

#include "al/provider/cm_provider.h"
#include "complib/sigpipe.h"

/* For EACCES. The kernel takes commands only under the credentials that opened the descriptor. */
#define RDMACM_DENIED \
	"permission denied; if the process has changed its credentials, do that before ibal_open"

/* A copy of an event, which stays valid after the event is acknowledged. */
struct rdmacm_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id;
	uint8_t initiator_depth, responder_resources; /* the most that the peer allows this end */
	struct cm_data data;
};

/* The private state of a struct cm_request. */
struct rdmacm_request {
	struct rdma_cm_id *id;
	uint8_t initiator_depth, responder_resources;
};

/* id.c */
int ibal__rdmacm_open_channel(struct rdma_event_channel **channel);
/* An id and its channel. It sets error text. */
int ibal__rdmacm_open_id(struct rdma_cm_id **id);
void ibal__rdmacm_close_id(struct rdma_cm_id *id);
/* rdma_destroy_id() and rdma_reject(), shielded from SIGPIPE. data may be NULL. */
void ibal__rdmacm_destroy_id(struct rdma_cm_id *id);
void ibal__rdmacm_refuse(struct rdma_cm_id *id, const struct cm_data *data);
/* -EAGAIN if there is none. */
int ibal__rdmacm_next_event(struct rdma_event_channel *channel, struct rdmacm_event *event);
/* Empty if the id is bound to no device. */
const char *ibal__rdmacm_device_name(const struct rdma_cm_id *id);
int ibal__rdmacm_device_at(const union cm_address *local, char name[IBAL_DEV_NAME_MAX],
			   uint8_t *port);

/* linger.c: takes over an id whose disconnect request is unanswered, and closes its channel. */
void ibal__rdmacm_linger(struct adapter *adapter, struct rdma_cm_id *id);

/* listen.c */
int ibal__rdmacm_listen(struct cm_port *port, int backlog);
int ibal__rdmacm_take(struct cm_port *port, struct cm_request *request);
void ibal__rdmacm_refresh(struct cm_port *port);
void ibal__rdmacm_unlisten(struct cm_port *port);
void ibal__rdmacm_reject(struct cm_request *request, const struct cm_data *data);

/* path.c */
/* The address that the path's GID index stands for, on RoCE; else AF_UNSPEC. */
union cm_address ibal__rdmacm_gid_address(const struct cm_conn *conn);
struct rdma_conn_param ibal__rdmacm_conn_param(const struct cm_conn *conn);
struct cm_depths ibal__rdmacm_read_depths(const struct cm_request *request,
					  const struct adapter *adapter);
/* Lowers the path's initiator_depth to what an iWARP handshake has agreed. */
void ibal__rdmacm_learn_read_depth(struct cm_conn *conn, const struct rdmacm_event *established);
/*
 * Takes an InfiniBand or RoCE QP to RTS. On iWARP the kernel does that. -EXDEV: the
 * route is in another partition than the path names.
 */
int ibal__rdmacm_ready_qp(struct cm_conn *conn, struct rdma_cm_id *id);

/* connection.c */
int ibal__rdmacm_connect(struct cm_conn *conn);
int ibal__rdmacm_accept(struct cm_conn *conn, struct cm_request *request);
bool ibal__rdmacm_has_input(struct cm_conn *conn);
void ibal__rdmacm_heard_peer(struct cm_conn *conn);
void ibal__rdmacm_hang_up(struct cm_conn *conn, int cause);
int ibal__rdmacm_close(struct cm_conn *conn, bool force);

#endif
