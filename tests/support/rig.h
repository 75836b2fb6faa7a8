/*
 * The fixture for tests of verbs objects. It watches each object that it makes, and fails the test
 * if a callback comes out of order, if a request comes back twice, out of order or never, or if one
 * is called a success whose bytes have not arrived (see rig_bytes.h).
 *
 *	struct rig *rig = rig_open(NULL);
 *	struct pair pair = rig_pair(rig, NULL);
 *
 *	require_eq(end_recv(pair.b, 64), 0);
 *	require_eq(end_send(pair.a, 64), 0);
 *	require_eq(await_recv(pair.b, 0)->wc.byte_len, 64);
 *	rig_close(rig);
 *
 * IBAL_DEVICE names the device ("soft"). Pairs are linked, unless IBAL_TEST_JOIN is "connect" or
 * the device cannot link: then they connect over IBAL_TEST_ADDRESS (127.0.0.1). With "socket",
 * soft QPs are linked as if each were in a process of its own.
 *
 * IBAL_TEST_SINGLE_THREADED makes every CQ single_threaded. That is safe in the tests that have
 * several threads too, but a build with sanitizers would report them.
 *
 * An attr may be NULL, and the rig fills in the callbacks, the context and missing CQs. What it
 * returns is freed by rig_close(), so it can be read after the object has gone. Make objects from
 * one thread at a time.
 */
#ifndef TESTS_SUPPORT_RIG_H
#define TESTS_SUPPORT_RIG_H

#include "complib/list.h"
#include "complib/util.h"
#include "tests/support/test.h"

#include <errno.h>
#include <ibal/soft.h>
#include <pthread.h>

#define RIG_MEM_SIZE 16384
#define RIG_EVENTS 32
#define RIG_LEDGER 1024
#define RIG_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

/* Requires that a call returns 0, and shows the library's sentence if it does not. */
#define require_ok(call) rig_require_ok(__FILE__, __LINE__, #call, call)
/* Requires that a call fails with -error, and leaves a sentence that is not an older failure's. */
#define require_fails(call, error) \
	(rig_mark_error(), rig_require_fails(__FILE__, __LINE__, #call, call, error))

/* A time is a tick of one counter for the whole process: it orders callbacks, and 0 is "never". */
typedef _Atomic uint64_t tick_t;

struct noted_event {
	struct ibal_event event; /* without its private data */
	uint64_t at;
};

/* What has happened to one object. It is the object's context, and first in each struct below. */
struct watch {
	struct rig *rig;
	ibal_obj_t obj;
	tick_t closing, destroyed;
	atomic_uint event_count;
	struct noted_event events[RIG_EVENTS]; /* the first ones */
	/*
	 * For the test to set. Each runs after the rig has taken note, but is read before that, so
	 * a test that has seen one callback can set the hook for the next.
	 */
	void (*on_event)(struct watch *watch, const struct ibal_event *event);
	void (*on_closing)(struct watch *watch);
	void *user;

	atomic_uint counts[IBAL_EVENT_ADDR_CHANGE + 1]; /* of events, by type */
	void (*audit)(struct watch *watch);
	struct watch *next;
};

struct entry {
	struct ibv_wc wc;
	bool reclaimed;
	uint64_t at;
};

/* One queue's requests. Both arrays are rings, so at most RIG_LEDGER may be outstanding. */
struct ledger {
	atomic_size_t returned, reclaimed; /* the second counts some of the first */
	struct entry entries[RIG_LEDGER];
	atomic_size_t posted;
	size_t settled; /* returned, or silent */
	struct promise {
		uint64_t id;
		bool silent;
		struct transfer *transfer;
	} promises[RIG_LEDGER];
};

struct buffer {
	struct watch watch;
	ibal_mr_t mr;
	uint8_t *bytes; /* zeroed and page-aligned */
	size_t length;
	uint32_t lkey, rkey;

	struct cell *cells;
	struct buffer *next;
};

struct queue {
	struct watch watch;
	ibal_cq_t cq;
	enum ibal_cq_mode mode;
	bool by_hand; /* rig_step() neither processes nor polls it */
	atomic_uint notified;
	void (*on_notify)(struct queue *queue);
};

struct shared {
	struct watch watch;
	ibal_srq_t srq;
	struct ledger reclaims; /* what came back by the SRQ's own on_reclaim, in any order */
};

struct end {
	struct watch watch;
	ibal_qp_t qp;
	uint32_t qp_num;
	struct ledger sends, recvs;
	bool unchecked; /* the test also posts by itself, after all that the ledgers expect */
	void (*on_completion)(struct end *end, const struct ibv_wc *wc, int count);
	void (*on_reclaim)(struct end *end, const struct ibv_wc *wc, int count);

	bool selective, has_srq;
	ibal_srq_t srq;
	uint32_t max_send_sge, max_recv_sge;
	struct end *next;
	/* These are rig_bytes.c's, under its lock. */
	struct end *peer;
	struct list unconfirmed;
	bool success_is_arrival, receive_failed;
};

struct pair {
	struct end *a, *b; /* a is the one that connects, and on iWARP must send first */
};

struct rig {
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	struct ibal_dev_info info;
	struct ibv_device_attr limits;
	struct watch *dev_watch, *pd_watch;
	struct queue *queue; /* IBAL_CQ_DISPATCH: the CQ of QPs that name none */
	struct buffer *mem;  /* end_send() sends from a pattern; end_recv() fills the second half */
	bool connects;	     /* pairs are connected, not linked */
	unsigned quirks;     /* enum ibal_soft_quirk */
	atomic_size_t transfers_checked; /* successes whose bytes the rig has compared */

	unsigned threads;
	struct watch *_Atomic watches;
	struct buffer *_Atomic buffers; /* those whose memory is the rig's own */
	struct end *ends;
	struct rig *next;
	pthread_mutex_t log_lock;
	FILE *log;
	char *log_text;
	size_t log_size;
};

/* Several rigs may be open at once. Closing the last checks that no descriptor is left. */
struct rig *rig_open(const struct ibal_attr *attr);
/* For a test of one particular device, whatever IBAL_DEVICE says. */
struct rig *rig_open_device(const char *name, const struct ibal_attr *attr);
void rig_close(struct rig *rig);
const char *rig_device_name(void);
/* Whether a send that finds no receive waits for one. On iWARP it ends the connection. */
bool rig_sends_wait(const struct rig *rig);
/* Whether a request that the peer refuses says why in its status. On iWARP it may succeed. */
bool rig_reports_refusals(const struct rig *rig);
/* siw reports a peer's Terminate as an orderly close, and cannot tell solicited messages apart. */
bool rig_is_kernel_iwarp(const struct rig *rig);
/* Skips the test unless the device has the feature. */
void rig_need(struct rig *rig, enum ibal_dev_feature feature, const char *what);

/*
 * Does what work the open rigs have, or waits briefly for some: while (!done) rig_step(). It calls
 * ibal_progress() only if ibal_fd() is readable, so a lost wake-up is a hang, and a hang fails the
 * test with a dump.
 */
void rig_step(void);
/* Steps until there is no work at hand. A real device may still have some on its way. */
void rig_settle(void);
/* ibal_destroy(), then steps until on_destroyed. */
void rig_destroy(struct watch *watch);
uint64_t rig_tick(void);

/* These return text for the caller to free. */
char *rig_log(struct rig *rig);
char *rig_dump(ibal_obj_t root, enum ibal_dump_format format);

/* Allocates a struct that starts with a watch, and points attr at it. Then set watch->obj. */
void *rig_watch(struct rig *rig, size_t size, struct ibal_obj_attr *attr);
ibal_event_fn rig_on_event;

struct buffer *rig_buffer(struct rig *rig, size_t length);
struct buffer *rig_buffer_in(struct rig *rig, ibal_pd_t pd, const struct ibal_mr_attr *attr);
struct queue *rig_cq(struct rig *rig, const struct ibal_cq_attr *attr);
struct shared *rig_srq(struct rig *rig, const struct ibal_srq_attr *attr);
struct end *rig_qp(struct rig *rig, const struct ibal_qp_attr *attr);
struct end *rig_qp_in(struct rig *rig, ibal_pd_t pd, const struct ibal_qp_attr *attr);
/* The ends may belong to different rigs. When it returns, both can send. */
void rig_join(struct end *a, struct end *b);
struct pair rig_pair(struct rig *rig, const struct ibal_qp_attr *attr);

struct ibv_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length);

/* Post through the ledger, from one thread at a time for each queue, and return the result. */
int end_post_send(struct end *end, const struct ibv_send_wr *wr);
int end_post_recv(struct end *end, const struct ibv_recv_wr *wr);
/* One signaled request in rig->mem. Its id is the number that the queue has accepted before it. */
int end_send(struct end *end, size_t length);
int end_recv(struct end *end, size_t length);
int shared_post_recv(struct shared *shared, const struct ibv_recv_wr *wr);
int shared_recv(struct shared *shared, uint64_t id, size_t length);
/* Enters completions that the test polled from an IBAL_CQ_POLL queue in their QPs' ledgers. */
void rig_note_polled(struct rig *rig, const struct ibv_wc *wc, int count);

/* These step until the index-th request, counted from 0, or the first such event, has come. */
const struct entry *await_entry(struct ledger *ledger, size_t index);
const struct entry *await_send(struct end *end, size_t index);
const struct entry *await_recv(struct end *end, size_t index);
const struct noted_event *await_event(struct watch *watch, enum ibal_event_type type);
void await_destroyed(struct watch *watch);
/* Sends a message from a to b, and requires that both complete. Their queues must be empty. */
void rig_exchange(struct end *a, struct end *b);

/* The rest serves the rig's own files and the macros above. */

int rig_service(struct rig *rig);
/* librdmacm keeps a device open for good once it has used it, which must not count as a leak. */
void rig_prime_rdmacm(void);
void rig_check_live(struct watch *watch, const char *callback);
void rig_mark_error(void);
void rig_require_ok(const char *file, int line, const char *call, int result);
void rig_require_fails(const char *file, int line, const char *call, int result, int error);

#endif
