/*
 * A node is the context of one object, and this program's own record of its lifetime. It is
 * poisoned and freed in on_destroyed, so a late callback fails a check here or in a sanitizer.
 */
#ifndef STRESS_NODE_H
#define STRESS_NODE_H

#include "tools/stress/stress.h"

#define MAX_TABLE_SIZE 32
#define MAX_NEEDS 5

struct node;

/* A kind of object, with a table of handles of that kind from which any thread can pick. */
struct kind {
	const char *name;
	size_t size;	     /* of a struct that starts with its node */
	unsigned table_size; /* at most MAX_TABLE_SIZE */
	unsigned limit;	     /* roughly how many may exist, closing ones too */
	/* Optional: last checks and frees, in on_destroyed or after a failed creation. */
	void (*finish)(struct node *node);

	atomic_uint population, makers;
	_Atomic ibal_obj_t table[MAX_TABLE_SIZE];
};

struct node {
	/* Creating calls store the handle here, which callbacks may rely on. */
	union {
		ibal_obj_t obj;
		ibal_t al;
		ibal_dev_t dev;
		ibal_pd_t pd;
		ibal_mr_t mr;
		ibal_mw_t mw;
		ibal_cq_t cq;
		ibal_srq_t srq;
		ibal_qp_t qp;
		ibal_ah_t ah;
		ibal_mcast_t mcast;
		ibal_listener_t listener;
		ibal_stream_t stream;
	} handle;
	uint64_t magic;
	struct kind *kind;
	struct node *parents[MAX_NEEDS];
	unsigned parent_count;
	struct node *_Atomic kept; /* a reference that on_closing puts */
	atomic_uint owners;	   /* of this memory: the library and, briefly, the creator */
	atomic_uint references, pins, callbacks, dependents, destroy_wins;
	atomic_uint destroyer; /* a thread that has seen ibal_destroy() return */
	atomic_bool closing, in_teardown_callback;
};

/*
 * Creation: node_new(), node_needs() for each parent, the library's call, then node_born() with its
 * result. If node_needs() gives NULL, the parent has gone: end with node_abandon(). If node_born()
 * is true the caller has a reference; otherwise it must not touch the node again.
 */
void *node_new(struct kind *kind, struct ibal_obj_attr *attr);
void *node_needs(struct node *node, ibal_obj_t parent);
void node_abandon(struct node *node);
bool node_born(struct node *node, int result, const char *call);

/* A reference. NULL if the object is closing, or obj is 0. */
void *node_get(ibal_obj_t obj);
void node_put(struct node *node);
/*
 * Makes a referenced node keep a reference to obj until its on_closing. False if either is closing.
 */
bool node_keep(struct node *node, ibal_obj_t obj);
/* Puts that reference early. */
void node_drop_kept(struct node *node);
/* Calls use() under a pin or a reference, chosen at random. False if that was refused. */
bool node_with(ibal_obj_t obj, void (*use)(struct node *node));
bool node_with_pin(ibal_obj_t obj, void (*use)(struct node *node));

/* Brackets a callback that receives a handle. */
void *callback_enter(void *context, ibal_obj_t obj);
void callback_leave(struct node *node);
/* Brackets on_reclaim of an object that must be closing. */
void *teardown_enter(void *context);
void teardown_leave(struct node *node);
/* Brackets a callback that gets the context of an object and the handle of a dependent. */
void *context_enter(void *context);
void context_leave(struct node *node);
/* For any other callback. */
void *node_check(void *context);
/* In no callback and under no pin, so waiting is legal. */
bool at_top_level(void);

/* Destroys an object that the caller has pinned or referenced, and checks its state afterwards. */
void node_destroy(struct node *node);
/* The same for a random ancestor of it, other than the device and the instance. */
void node_destroy_ancestor(struct node *node);
void nodes_check_none_left(void);

/* ---- table.c ---- */

/* Adds a referenced node to its table. If the table is full, this destroys another to make room. */
void table_add(struct node *node);
void table_remove(struct kind *kind, ibal_obj_t obj);
ibal_obj_t table_pick(struct kind *kind); /* or 0 */
/* node_with() on a random one. */
void table_with(struct kind *kind, void (*use)(struct node *node));
/* True if more of the kind may be made. */
bool kind_has_room(struct kind *kind);
/* The same, and the table has a free slot. */
bool table_has_room(struct kind *kind);
/* The same, but only for a few threads at a time, so that together they stay near the limit. */
bool table_reserve(struct kind *kind);
void table_unreserve(struct kind *kind);

/* ---- inject.c ---- */

/* Called inside a callback: now and then yields, or takes a random action of the scenario. */
void inject_action(void);
/* Destroys a handle on which the caller has no pin or reference, and may wait for it. */
void destroy_handle(ibal_obj_t obj);
void remember_dead(ibal_obj_t obj);
/* Actions for any scenario. */
void try_a_dead_handle(void);
void dump_the_tree(void);

#endif
