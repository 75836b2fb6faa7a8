/*
 * The library that ibal-sim preloads. It plays the kernel's part for libibverbs, its rxe driver and
 * librdmacm, and has the soft device do the work.
 *
 *	libc.c		the calls by which those libraries reach the kernel
 *	control.c	requests from "ibal-sim --remove" and "--cut"
 *	cm.c		/dev/infiniband/rdma_cm, with its ids in cm_id.c and its ports in port.c
 *	verbs.c, qp.c	/dev/infiniband/uverbs0: commands, which become calls to the provider
 *	data_path.c	posts and polls
 *	object.c	handles, and what depends on what
 *	device.c	the process's soft device, and the thread that serves its peers
 *	file.c		descriptors, and their queues of events
 *	tsan.c		what a program with ThreadSanitizer has to be told
 *
 * Each calls only those below it. Functions return 0 or -errno.
 *
 * Commands take the verbs lock or the CM lock, never both. The holder of the verbs lock may wait
 *for the device's thread, so that thread never takes it. The lock of the files is innermost.
 */
#ifndef TOOLS_SIM_SIM_H
#define TOOLS_SIM_SIM_H

#include <errno.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <string.h>

#include "al/provider/provider.h"
#include "complib/hash.h"
#include "complib/list.h"
#include "tools/sim/run.h"

#define SIM_PORT 1
/* As on rxe, index 0 has an IPv6 address and index 1 an IPv4 one. Each process has its own. */
#define SIM_GIDS 2
#define SIM_MAX_OBJECTS (1 << 20)
/* The file "sysfs" has it too. */
#define SIM_GUID UINT64_C(0x02000000736f6674)

static inline void *user_pointer(uint64_t address)
{
	return (void *)(uintptr_t)address;
}

/*
 * The soft device makes system calls with its locks held, so no thread may be cancelled inside it.
 */
static inline int defer_cancellation(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	return state;
}

static inline void allow_cancellation(const int *state)
{
	pthread_setcancelstate(*state, NULL);
}

#define UNCANCELLED const int cancel_state ON_EXIT(allow_cancellation) = defer_cancellation()

/* ---- file.c ---- */

enum file_kind {
	FILE_VERBS,
	FILE_ASYNC_EVENTS,
	FILE_CQ_EVENTS,
	FILE_CM
};

struct file {
	enum file_kind kind;
	int fd;	   /* -1 once it is closed */
	pid_t pid; /* any other process has only inherited it, and cannot use it */
	ino_t inode;
	unsigned users;
	bool has_byte;
	struct list on_all, events;
	struct list contents; /* its objects or ids, oldest first, under the verbs or CM lock */
	struct file *async;   /* of FILE_VERBS */
};

/* The events that one object has in one file. */
struct event_source {
	struct list unread;
	uint32_t reported;
};

/* The new file has one reference, its descriptor's. */
int file_open(enum file_kind kind, struct file **opened);
/* Takes no lock unless fd has belonged to a struct file, so that it is safe in a signal handler. */
struct file *file_get(int fd);
bool file_exists(ino_t inode);
struct file *file_hold(struct file *file);
void file_put(struct file *file);
/* Before its descriptor is closed. */
void file_forget(struct file *file);

/* source may be NULL. */
void file_post(struct file *file, struct event_source *source, const void *event, size_t size);
void file_post_to_all(enum file_kind kind, const void *event, size_t size);
/* The size of the oldest event, or -EAGAIN. */
int file_take(struct file *file, void *bytes, size_t room);
/* Blocks, fails and restarts as a read() of the descriptor would, until there may be an event. */
int file_wait(int fd);
/* Moves the source's unread events to another file, or drops them. Returns how many were read. */
uint32_t file_withdraw(struct file *file, struct event_source *source, struct file *to);
void files_lock(void);
void files_unlock(void);

/* ---- device.c ---- */

/* Where an asynchronous event or a CQ event of the soft device is to be delivered. */
struct event_target {
	uint64_t user_handle;
	struct file *async, *channel;
	struct event_source async_events, cq_events;
};

extern struct adapter *sim_adapter; /* NULL until device_start() */
extern struct run sim_run;

/* Reads sim_run. Without one, the library passes every call through. */
bool device_is_simulated(void);
bool device_is_removed(void);
int device_start(void);
void device_forget_parent(void);
/* A new object of the dispatcher, to be committed, that lasts until it is destroyed. */
int device_new_object(const struct ibal_class *cls, void **state);
union ibv_gid device_gid(uint32_t index);
/*
 * Keeps runs apart: maps another run's GID to an unused one, and a multicast GID to one private to
 * this run.
 */
void device_localize(union ibv_gid *gid);
/* Checks a path, and puts it in the soft device's terms. */
int device_route(struct ibv_ah_attr *attr);

int device_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr, struct event_target *target,
		     struct ibv_qp **qp);
int device_destroy_qp(struct ibv_qp *qp);
/* Gives the next QP the number of one that has been destroyed; 0 means any number. */
void device_reissue_qp_num(uint32_t qp_num);
int device_destroy_ah(struct ibv_ah *ah);
uint32_t device_free_send_slots(struct ibv_qp *native);
bool device_has_windows(const struct ibv_mr *mr);
uint32_t device_srq_limit(struct ibv_srq *native);
/* Makes a QP process all that its peer has sent. */
void device_catch_up(uint32_t qp_num);
/* Cuts that QP, or all for 0, if connected. Returns how many. */
uint32_t device_cut(uint32_t qp_num);
void device_remove(void);

/* ---- cm.c and cm_id.c ---- */

/* -EAGAIN: there is no event to get. */
int cm_command(struct file *file, const void *bytes, size_t size);
void cm_close(struct file *file);
void cm_cut(uint32_t qp_num);
void cm_remove_device(void);
void cm_lock(void);
void cm_unlock(void);
/* In a forked child, with the lock held. */
void cm_forget_parent(void);

/* ---- verbs.c ---- */

int verbs_command(struct file *file, const void *bytes, size_t size);
int verbs_ioctl(void *argument);
void verbs_close(struct file *file);
void verbs_forget_parent(void);

/* ---- control.c ---- */

/* Starts the device if it is not running, and listens for requests. */
int control_start(void);

#endif
