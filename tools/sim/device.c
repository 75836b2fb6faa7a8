/*
 * The process's soft device, which all of its contexts share, and the dispatcher thread that serves
 * its peers while the program is busy elsewhere. Both start at the first open and last until exit,
 * so the GID never changes. Only this file uses the soft device's internals rather than struct
 * provider.
 */
#include <endian.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "al/provider/address.h"
#include "al/provider/soft/parts.h"
#include "complib/clock.h"
#include "tools/sim/sim.h"

/* These bytes of a GID come from the run's id. */
#define RUN_TAG_AT 8
#define RUN_TAG_SIZE 4
#define IPV4_AT 12
#define LOOPBACK_NETWORK ((uint32_t)IN_LOOPBACKNET << 24)
#define MULTICAST_PREFIX 0xff
#define EXIT_PATIENCE_MS 100

struct engine {
	struct adapter adapter;
	pid_t pid;
	struct ibal_task at_exit;
	sem_t idle;
};

/*
 * The soft device attaches a QP's tasks to an object. They must have stopped before the QP is
 * destroyed.
 */
struct anchor {
	struct event_target *target;
	bool stopped, released;
};

struct adapter *sim_adapter;
struct run sim_run;

static char *device_name;
static atomic_bool removed;
static pthread_mutex_t anchors_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t anchor_stopped = PTHREAD_COND_INITIALIZER;

static struct soft_dev *soft(void)
{
	return soft_dev_of(sim_adapter->context);
}

static struct engine *engine_of(struct adapter *adapter)
{
	return container_of(adapter, struct engine, adapter);
}

/* The soft device tells processes apart by the first half, which begins with 0xfd. */
static union ibv_gid gid_of(uint32_t pid)
{
	const uint64_t prefix = UINT64_C(0xfd) << 56 | sim_run.id >> 40 << 32 | pid;

	return (union ibv_gid){ .global = { htobe64(prefix), htobe64(sim_run.id << 32 | 1) } };
}

/* Replaces the random GID with one that can be derived from the process's IPv4 GID. */
static int assign_gid(struct soft_dev *dev)
{
	const union ibv_gid gid = gid_of((uint32_t)getpid());
	int err;

	ibal__soft_unregister(dev);
	dev->gid = gid;
	err = ibal__soft_register(dev);
	dev->gid = gid;
	dev->local_prefix = gid.global.subnet_prefix;
	return err;
}

static void read_environment(void)
{
	const char *name = getenv(DEVICE_VARIABLE);

	if (name && run_parse(getenv(RUN_VARIABLE), &sim_run))
		device_name = strdup(name);
}

/* Also a constructor, since a program may clear its environment before it opens the device. */
__attribute__((constructor)) static void read_environment_once(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, read_environment);
}

bool device_is_simulated(void)
{
	read_environment_once();
	return device_name;
}

bool device_is_removed(void)
{
	return removed || run_is_removed(&sim_run);
}

static void on_cq_event(struct ibv_cq *cq)
{
	struct event_target *target = cq->cq_context;
	const struct ib_uverbs_comp_event_desc event = { target->user_handle };

	if (target->channel)
		file_post(target->channel, &target->cq_events, &event, sizeof(event));
}

static struct event_target *target_of(const struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		return event->element.cq->cq_context;
	case IBV_EVENT_SRQ_ERR:
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return event->element.srq->srq_context;
	case IBV_EVENT_DEVICE_FATAL:
		return NULL;
	default:
		return ((struct anchor *)event->element.qp->qp_context)->target;
	}
}

static int on_async_event(struct adapter *adapter, const struct ibv_async_event *native)
{
	struct ib_uverbs_async_event_desc event = { .event_type = native->event_type };
	struct event_target *target = target_of(native);

	(void)adapter;
	if (target) {
		event.element = target->user_handle;
		file_post(target->async, &target->async_events, &event, sizeof(event));
	} else {
		file_post_to_all(FILE_ASYNC_EVENTS, &event, sizeof(event));
	}
	return 0;
}

static void report_idle(void *arg, unsigned reasons)
{
	(void)reasons;
	sem_post(&((struct engine *)arg)->idle);
}

/*
 * A program may exit as soon as it sees its last receive, while the thread has yet to acknowledge
 * the message. The wait is limited, since exit() can come from a signal handler, with a lock held.
 */
__attribute__((destructor)) static void let_thread_finish(void)
{
	struct engine *engine = sim_adapter ? engine_of(sim_adapter) : NULL;
	struct timespec end;

	if (!engine || engine->pid != getpid())
		return;
	end = clock_timespec(clock_after(EXIT_PATIENCE_MS));
	ibal_task_defer(&engine->at_exit);
	sem_clockwait(&engine->idle, CLOCK_MONOTONIC, &end);
}

/* A QP costs a descriptor here, and none on an adapter. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static int open_engine(ibal_t al)
{
	static const struct adapter_upcalls upcalls = { .cq_event = on_cq_event,
							.async_event = on_async_event };
	static const struct ibal_class cls = { .name = "device", .size = sizeof(struct engine) };
	struct engine *engine;
	ibal_obj_t handle;
	int err = ibal_obj_new(&cls, &al.obj, 1, NULL, (void **)&engine);

	if (err)
		return err;
	engine->adapter.provider = &ibal__soft_provider;
	engine->adapter.upcalls = &upcalls;
	engine->adapter.object = engine;
	engine->pid = getpid();
	sem_init(&engine->idle, 0, 0);
	ibal_task_init(&engine->at_exit, engine, 0, report_idle, engine);
	err = ibal__soft_provider.open(&engine->adapter, device_name);
	if (!err)
		err = assign_gid(soft_dev_of(engine->adapter.context));
	if (err) {
		ibal__soft_provider.close(&engine->adapter);
		ibal_obj_abort(engine);
		return err;
	}
	err = ibal_obj_commit(engine, &handle);
	if (!err)
		sim_adapter = &engine->adapter;
	return err;
}

int device_start(void)
{
	ibal_t al;
	int err;

	raise_descriptor_limit();
	/* membarrier() would interrupt the program's own threads. */
	err = ibal_open(&(struct ibal_attr){ .threads = 1, .counted_pins = true }, &al);
	if (err)
		return err;
	err = open_engine(al);
	if (err)
		ibal_close(al, -1);
	return err;
}

void device_forget_parent(void)
{
	sim_adapter = NULL;
	pthread_mutex_init(&anchors_lock, NULL);
	pthread_cond_init(&anchor_stopped, NULL);
}

int device_new_object(const struct ibal_class *cls, void **state)
{
	const ibal_obj_t parent = ibal_obj_handle(sim_adapter->object);

	return ibal_obj_new(cls, &parent, 1, NULL, state);
}

union ibv_gid device_gid(uint32_t index)
{
	const uint32_t address = htonl(LOOPBACK_NETWORK | (uint32_t)engine_of(sim_adapter)->pid);
	union ibv_gid gid = { .raw = { [10] = 0xff, 0xff } };

	memcpy(gid.raw + IPV4_AT, &address, sizeof(address));
	return index ? gid : soft()->gid;
}

void device_localize(union ibv_gid *gid)
{
	const union ibv_gid own = soft()->gid;
	uint32_t address;

	memcpy(&address, gid->raw + IPV4_AT, sizeof(address));
	if (gid_is_multicast(gid)) {
		gid->raw[0] = MULTICAST_PREFIX;
		for (size_t i = 0; i < RUN_TAG_SIZE; i++)
			gid->raw[RUN_TAG_AT + i] ^= own.raw[RUN_TAG_AT + i];
	} else if (gid_is_ipv4(gid) && gid->raw[IPV4_AT] == IN_LOOPBACKNET) {
		*gid = gid_of(ntohl(address) & ~LOOPBACK_NETWORK);
	} else if (memcmp(gid->raw + RUN_TAG_AT, own.raw + RUN_TAG_AT, RUN_TAG_SIZE) != 0) {
		*gid = (union ibv_gid){ 0 };
	}
}

int device_route(struct ibv_ah_attr *attr)
{
	if (!attr->is_global || attr->port_num != SIM_PORT || attr->grh.sgid_index >= SIM_GIDS)
		return -EINVAL;
	attr->grh.sgid_index = 0;
	device_localize(&attr->grh.dgid);
	return 0;
}

static int tear_down_anchor(void *state)
{
	struct anchor *anchor = state;
	int result;

	pthread_mutex_lock(&anchors_lock);
	anchor->stopped = true;
	pthread_cond_broadcast(&anchor_stopped);
	result = anchor->released ? 0 : ibal_obj_wait(anchor, -1, "the destroy of its QP");
	pthread_mutex_unlock(&anchors_lock);
	return result;
}

int device_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr, struct event_target *target,
		     struct ibv_qp **qp)
{
	static const struct ibal_class cls = { .name = "qp",
					       .size = sizeof(struct anchor),
					       .teardown = tear_down_anchor };
	struct anchor *anchor;
	ibal_obj_t handle;
	int err = device_new_object(&cls, (void **)&anchor);

	if (err)
		return err;
	anchor->target = target;
	attr->qp_context = anchor;
	err = sim_adapter->provider->create_qp(sim_adapter, pd, attr, qp);
	if (!err)
		return ibal_obj_commit(anchor, &handle);
	anchor->released = true;
	ibal_obj_abort(anchor);
	return err;
}

int device_destroy_qp(struct ibv_qp *qp)
{
	struct anchor *anchor = qp->qp_context;
	int err;

	ibal_destroy(ibal_obj_handle(anchor));
	pthread_mutex_lock(&anchors_lock);
	while (!anchor->stopped)
		pthread_cond_wait(&anchor_stopped, &anchors_lock);
	pthread_mutex_unlock(&anchors_lock);
	err = sim_adapter->provider->destroy_qp(qp);
	if (err == -EBUSY)
		return err;
	pthread_mutex_lock(&anchors_lock);
	anchor->released = true;
	ibal_obj_resume(anchor);
	pthread_mutex_unlock(&anchors_lock);
	return err;
}

/* The soft device issues the numbers on this list first, whatever its quirks. */
void device_reissue_qp_num(uint32_t qp_num)
{
	struct soft_dev *dev = soft();

	pthread_mutex_lock(&dev->lock);
	dev->freed_qp_nums[0] = qp_num;
	dev->freed_qp_count = qp_num != 0;
	pthread_mutex_unlock(&dev->lock);
}

/* As on rxe, a send that is still queued then fails. */
int device_destroy_ah(struct ibv_ah *ah)
{
	struct soft_dev *dev = soft();

	pthread_mutex_lock(&dev->lock);
	for (struct list *node = dev->qps.next; node != &dev->qps; node = node->next) {
		struct soft_qp *qp = container_of(node, struct soft_qp, on_dev);

		if (qp->ibv.qp_type != IBV_QPT_UD || qp->ibv.pd != ah->pd)
			continue;
		soft_qp_lock(qp);
		for (uint32_t i = qp->sq.head; i != qp->sq.tail; i++) {
			struct soft_send *send = soft_ring_at(&qp->sq, i);

			if ((const void *)send->ud.ah == ah)
				send->ud.ah = NULL;
		}
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
	return sim_adapter->provider->destroy_ah(ah);
}

uint32_t device_free_send_slots(struct ibv_qp *native)
{
	struct soft_qp *qp = soft_qp_of(native);
	uint32_t count;

	soft_qp_lock(qp);
	count = qp->sq.depth - soft_ring_count(&qp->sq);
	soft_qp_unlock(qp);
	return count;
}

bool device_has_windows(const struct ibv_mr *mr)
{
	return container_of(mr, struct soft_mr, ibv)->windows;
}

uint32_t device_srq_limit(struct ibv_srq *native)
{
	struct soft_srq *srq = soft_srq_of(native);
	uint32_t limit;

	pthread_mutex_lock(&srq->lock);
	limit = srq->limit;
	pthread_mutex_unlock(&srq->lock);
	return limit;
}

void device_catch_up(uint32_t qp_num)
{
	struct soft_dev *dev = soft();
	const uint32_t *found;

	pthread_mutex_lock(&dev->lock);
	found = soft_table_find(&dev->numbers, qp_num);
	if (found) {
		struct soft_qp *qp = container_of(found, struct soft_qp, ibv.qp_num);

		soft_qp_lock(qp);
		if (qp->state != IBV_QPS_ERR && qp->transport->progress)
			qp->transport->progress(qp);
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
}

uint32_t device_cut(uint32_t qp_num)
{
	struct soft_dev *dev = soft();
	uint32_t count = 0;

	pthread_mutex_lock(&dev->lock);
	for (struct list *node = dev->qps.next; node != &dev->qps; node = node->next) {
		struct soft_qp *qp = container_of(node, struct soft_qp, on_dev);

		soft_qp_lock(qp);
		if ((!qp_num || qp->ibv.qp_num == qp_num) && qp->ibv.qp_type != IBV_QPT_UD &&
		    (qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS)) {
			ibal__soft_link_cut(qp);
			count++;
		}
		soft_qp_unlock(qp);
	}
	pthread_mutex_unlock(&dev->lock);
	return count;
}

void device_remove(void)
{
	if (!atomic_exchange(&removed, true))
		ibal__soft_unplug(soft());
}
