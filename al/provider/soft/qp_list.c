#include "al/provider/soft/soft.h"

void ibal__soft_qp_list_init(struct soft_qp_list *list)
{
	pthread_mutex_init(&list->lock, NULL);
	list_init(&list->nodes);
}

void ibal__soft_qp_list_append(struct soft_qp_list *list, struct soft_qp_node *node,
			       struct soft_qp *qp)
{
	pthread_mutex_lock(&list->lock);
	node->listed = true;
	node->qp = qp;
	list_append(&list->nodes, &node->link);
	pthread_mutex_unlock(&list->lock);
}

void ibal__soft_qp_list_remove(struct soft_qp_list *list, struct soft_qp_node *node)
{
	pthread_mutex_lock(&list->lock);
	if (node->listed)
		list_remove(&node->link);
	pthread_mutex_unlock(&list->lock);
}

void ibal__soft_qp_list_visit(struct soft_qp_list *list, void (*visit)(struct soft_qp *qp))
{
	struct list due;

	list_init(&due);
	pthread_mutex_lock(&list->lock);
	list_splice(&due, &list->nodes);
	pthread_mutex_unlock(&list->lock);
	for (struct list *link = list_pop(&due); link; link = list_pop(&due)) {
		struct soft_qp_node *node = container_of(link, struct soft_qp_node, link);
		struct soft_qp *qp = node->qp;

		soft_qp_lock(qp);
		node->listed = false;
		if (visit)
			visit(qp);
		soft_qp_unlock(qp);
	}
}
