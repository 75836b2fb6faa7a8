/* Intrusive, circular, doubly linked lists. A node that is on no list points to itself. */
#ifndef COMPLIB_LIST_H
#define COMPLIB_LIST_H

#include <stdbool.h>

#include "complib/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *list)
{
	list->next = list;
	list->prev = list;
}

static inline bool list_empty(const struct list *list)
{
	return list->next == list;
}

static inline bool list_linked(const struct list *node)
{
	return node->next != node;
}

static inline void list_append(struct list *list, struct list *node)
{
	node->next = list;
	node->prev = list->prev;
	list->prev->next = node;
	list->prev = node;
}

static inline void list_prepend(struct list *list, struct list *node)
{
	list_append(list->next, node);
}

/* Harmless on a node that is on no list. */
static inline void list_remove(struct list *node)
{
	node->prev->next = node->next;
	node->next->prev = node->prev;
	list_init(node);
}

/* Removes and returns the first node, or NULL. */
static inline struct list *list_pop(struct list *list)
{
	struct list *node = list->next;

	if (node == list)
		return NULL;
	list->next = node->next;
	node->next->prev = list;
	list_init(node);
	return node;
}

/* Removes the nodes up to and including last. It leaves their links unset. */
static inline void list_drop_front(struct list *list, struct list *last)
{
	list->next = last->next;
	last->next->prev = list;
}

/* Moves the nodes of from, up to and including last, to the end of list. */
static inline void list_move_front(struct list *list, struct list *from, struct list *last)
{
	struct list *first = from->next;

	list_drop_front(from, last);
	first->prev = list->prev;
	list->prev->next = first;
	last->next = list;
	list->prev = last;
}

/* Moves every node of from to the end of list. */
static inline void list_splice(struct list *list, struct list *from)
{
	if (list_empty(from))
		return;
	from->next->prev = list->prev;
	list->prev->next = from->next;
	from->prev->next = list;
	list->prev = from->prev;
	list_init(from);
}

#endif
