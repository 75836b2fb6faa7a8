/* The objects of uverbs. Each stands for one of the soft device's, which is its native. */
#ifndef TOOLS_SIM_OBJECT_H
#define TOOLS_SIM_OBJECT_H

#include <netinet/in.h>
#include <rdma/rdma_user_rxe.h>

#include "tools/sim/sim.h"

#define MAX_PARENTS 4

enum object_kind {
	OBJECT_PD,
	OBJECT_MR,
	OBJECT_MW,
	OBJECT_AH,
	OBJECT_CQ,
	OBJECT_SRQ,
	OBJECT_QP
};

struct object {
	enum object_kind kind;
	uint32_t handle;
	unsigned forks; /* the fork count of the process that created it */
	struct file *context;
	struct list on_context;
	struct object *parents[MAX_PARENTS];
	unsigned dependents;
	void *native;
	struct event_target target;
	pthread_mutex_t lock; /* of a QP's posts, or an extended CQ's poll */
};

struct cq {
	struct object object;
	atomic_uint empty_polls;
	struct ibv_wc current; /* of an extended poll */
};

struct srq {
	struct object object;
	struct ibv_srq_attr attr;
};

struct qp {
	struct object object; /* its native changes at a reset, and is NULL if that has failed */
	struct ibv_qp_init_attr attr;
	uint32_t qp_num;
	bool signals_all;
	struct ib_uverbs_qp_dest path; /* as the program gave it */
	struct list groups;
	struct rxe_queue_buf *ring; /* where the driver builds the requests of ibv_wr_*() */
};

/* One command. Both structs have their full size, whatever sizes the library gave. */
struct call {
	struct file *context;
	const void *request;
	void *response;	       /* zeroed */
	void *driver_response; /* likewise */
};

/* ---- object.c. The verbs lock is held, except for object_find(). ---- */

/* Of that size, for a native that is yet to be made. NULL: no memory or handle. */
void *object_new(struct file *context, enum object_kind kind, size_t size);
void object_depend(struct object *object, struct object *parent);
/* If err is 0, gives it its handle. Otherwise frees it. Returns err. */
int object_finish(struct object *object, int err);
/* context may be NULL, for any. */
void *object_find(const struct file *context, enum object_kind kind, uint32_t handle);
void object_free(struct object *object);
void objects_forget_parent(void);

/* ---- data_path.c ---- */

void data_path_take_context(struct ibv_context *context);
void data_path_take_extended_cq(struct cq *cq);
int data_path_doorbell(struct qp *qp);

/* ---- qp.c ---- */

int qp_create(const struct call *call);
int qp_create_extended(const struct call *call);
int qp_modify(const struct call *call);
int qp_query(const struct call *call);
int qp_attach(const struct call *call);
int qp_detach(const struct call *call);
void qp_leave_groups(struct qp *qp);
/* On -EBUSY the QP remains, but the simulator's thread has stopped serving it. */
int qp_release(struct qp *qp);

#endif
