/*
 * A list of the QPs that a device has to visit, so that it need not walk all of its QPs. A QP is
 * added under its own lock. Visiting and removing need the device's lock.
 */
#ifndef AL_PROVIDER_SOFT_QP_LIST_H
#define AL_PROVIDER_SOFT_QP_LIST_H

#include <pthread.h>

#include "complib/list.h"

struct soft_qp;

struct soft_qp_list {
	pthread_mutex_t lock; /* innermost */
	struct list nodes;
};

struct soft_qp_node {
	bool listed; /* guarded by the QP's lock, unlike "link" */
	struct list link;
	struct soft_qp *qp;
};

void ibal__soft_qp_list_init(struct soft_qp_list *list);
void ibal__soft_qp_list_append(struct soft_qp_list *list, struct soft_qp_node *node,
			       struct soft_qp *qp);
/* For a QP that will not be added again. */
void ibal__soft_qp_list_remove(struct soft_qp_list *list, struct soft_qp_node *node);
/* Takes each QP off the list, under its lock. visit may be NULL, and may add the QP again. */
void ibal__soft_qp_list_visit(struct soft_qp_list *list, void (*visit)(struct soft_qp *qp));

static inline void soft_qp_list_add(struct soft_qp_list *list, struct soft_qp_node *node,
				    struct soft_qp *qp)
{
	if (unlikely(!node->listed))
		ibal__soft_qp_list_append(list, node, qp);
}

#endif
