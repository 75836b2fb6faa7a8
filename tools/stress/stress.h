/*
 * The framework of ibal-stress. A run is a series of rounds. Each opens an instance, lets the
 * workers take one scenario's actions at random, closes the instance and checks that nothing is
 * left.
 */
#ifndef STRESS_STRESS_H
#define STRESS_STRESS_H

#include <errno.h>
#include <stdatomic.h>

#include "tools/address.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MILLISECOND UINT64_C(1000000)
#define SECOND (1000 * MILLISECOND)
#define MAX_WORKERS 256

enum status {
	STATUS_PASS,
	STATUS_FAIL,
	STATUS_USAGE,
	STATUS_INCONCLUSIVE
};

/* ---- options.c ---- */

extern struct options {
	const char *device, *quirks;
	unsigned port, threads, hang_seconds;
	int gid_index; /* negative: the library chooses */
	int parent;    /* the ibal-stress that started this one as its peer, or 0 */
	double seconds;
	uint64_t seed;
	bool check, json, faults, listen, connect;
	struct addrinfo *addresses;	/* of --address, --listen or --connect; or NULL */
	const struct addrinfo *address; /* of those, the one that listeners use */
} options;

void options_parse(int argc, char **argv);
/* From --gid-index. */
struct ibal_path chosen_path(void);
/* Sets options.addresses. */
void options_resolve(const struct address_request *request);
_Noreturn void refuse(const char *format, ...) IBAL_PRINTF(1, 2);

/* ---- tally.c ---- */

enum tally {
	TALLY_STEPS,
	TALLY_OBJECTS,	/* destroyed */
	TALLY_REQUESTS, /* that came back */
	TALLY_PAYLOADS, /* checked */
	TALLY_CONNECTIONS,
	TALLY_FAULTS,
	/* in which a loop slept through a deadline although the reply had arrived */
	TALLY_LATE_TRIALS,
	TALLY_DESTROYS_IN_CALLBACK,
	TALLY_REFUSED_GETS,
	TALLY_RECLAIMED,
	TALLY_KINDS,
};

void tally(enum tally which, uint64_t amount);
uint64_t tally_total(enum tally which);

/* Each thread has its own stream, drawn from the seed. */
void random_seed(uint64_t stream);
uint64_t random_next(void);
unsigned random_below(unsigned bound);
bool one_in(unsigned odds);
uint64_t scramble(uint64_t value);

/* ---- scenario.c ---- */

struct action {
	unsigned weight; /* 0 ends a list */
	void (*run)(void);
};

enum scenario_flag {
	NEEDS_PAIRS = 1 << 0,	/* joins QPs, by link or else by address */
	NEEDS_ADDRESS = 1 << 1, /* listens and connects */
	NEEDS_SRQ = 1 << 2,
	/* Its actions wait for results, so no actions are injected and no round is cut short. */
	UNDISTURBED = 1 << 3,
	FOR_LISTEN = 1 << 4, /* runs only with --listen, in a single round */
	FOR_CONNECT = 1 << 5,
	KEEPS_ITS_DEVICE = 1 << 6, /* --faults does not unplug it */
	LONG_ROUNDS = 1 << 7,	   /* so that slow growth within one instance shows */
	NEEDS_DATAGRAMS = 1 << 12,
	NEEDS_WINDOWS = 1 << 8, /* and a device that links */
};

struct scenario {
	const char *name, *summary;
	unsigned flags;
	/* Any of them may be taken inside a callback, unless the scenario is UNDISTURBED. */
	const struct action *actions;
	/* Optional. They run once a round, before the workers start and after the close. */
	void (*begin)(void), (*end)(void);
	/* Optional. Each worker calls it in no callback, and with no pin or reference. */
	void (*between_actions)(void);
	/* Optional. The scenario is inconclusive while this count is 0. */
	enum tally proof;

	struct scenario *next;
	bool chosen;
	const char *unsupported; /* why, or NULL */
	unsigned rounds;
	uint64_t time, tallies[TALLY_KINDS];
};

extern struct scenario *scenarios; /* by name */

void scenario_register(struct scenario *scenario);
void scenarios_check_support(void);
void take_action(const struct action *actions);

/* A file in scenarios/ ends with this, and needs only a line in local.mk besides. */
#define SCENARIO(...)                                                    \
	static struct scenario scenario;                                 \
	__attribute__((constructor)) static void register_scenario(void) \
	{                                                                \
		scenario_register(&scenario);                            \
	}                                                                \
	static struct scenario scenario = { __VA_ARGS__ }

/* ---- round.c ---- */

/* Only the atomic fields change while the workers run. */
extern struct world {
	struct scenario *_Atomic scenario;
	_Atomic ibal_obj_t root; /* the instance, for a report from any thread */
	atomic_uint round;
	ibal_t al;
	ibal_dev_t dev;
	struct ibal_dev_info info;
	struct ibv_device_attr limits;
	unsigned dispatchers;
	uint64_t duration;     /* planned for this round */
	bool by_fd;	       /* no dispatcher, and progress only when ibal_fd() says so */
	atomic_bool begun;     /* the scenario is set up */
	atomic_bool held_open; /* the scenario is briefly extending the round */
	atomic_bool closed;    /* ibal_close() has returned */
	atomic_bool over;      /* start nothing new */
	atomic_bool lost;      /* IBAL_EVENT_DEVICE_LOST has come */
	atomic_bool stopped;   /* by a signal or a failure: no further round */
} world;

/* Opens the device once, to learn what it can do and to let libraries fill their caches. */
void rounds_prepare(void);
void rounds_run(void);
/* Waits a moment, and does the instance's work if it has no thread. Not from a callback. */
void idle(void);
/* Gives other threads the chance to overtake this one. */
void yield_or_sleep(void);
/* Sleeps for a random time, which may be longer than the library's own fixed deadlines. */
void stall(void);
/*
 * Whether a QP's end is a failure. It is not with --faults, or on a real device, which may run out
 * of retries on a starved host.
 */
bool nothing_may_end(void);

/* ---- faults.c ---- */

void faults_list_quirks(FILE *to);
const char *faults_device_name(void);
void faults_begin(void);
void faults_step(void);
/* While the workers still run. True if it has unplugged the device. */
bool faults_end(void);

/* ---- growth.c ---- */

/* This many closing objects are tolerated only briefly. */
#define BACKLOG 4096
#define QUARTERS 4

enum gauge {
	GAUGE_CLOSING,
	GAUGE_HEAP, /* these three in KiB */
	GAUGE_IDLE_HEAP,
	GAUGE_RESIDENT,
	GAUGE_KINDS,
};

void growth_begin_round(void);
/* Every few milliseconds while the workers run. */
void growth_sample(void);
/* If so the round must go on, until teardown has either caught up or failed to. */
bool growth_in_backlog(void);
/* The highest value that was sampled in that quarter of the run. */
uint64_t growth_peak(unsigned quarter, enum gauge gauge);
size_t heap_in_use(void);

/* ---- leaks.c ---- */

void leaks_take_baseline(void);
void leaks_check(void);

/* ---- check/ ---- */

enum status check_devices(void);

/* ---- report.c ---- */

void report_start(void);
void report_live(void);
void report_round_begin(struct scenario *scenario);
void report_round_end(void);
bool report_is_conclusive(void);
enum status report_finish(void);
/* Never returns once a failure is being reported, so that the tree is dumped as it was. */
void report_yield_to_failure(void);

void json_string(const char *text, size_t length);
/* Any member of an object but the first. */
void json_member(const char *key, const char *text);

/* Reports a violation, with the seed and the object tree, and ends the process. */
_Noreturn void fail(const char *format, ...) IBAL_PRINTF(1, 2);
/* True for success, false for -ESTALE or an injected fault. Any other error is a violation. */
bool succeeded(int result, const char *call);
void expect(int result, int wanted, const char *what);
void *allocate(size_t size); /* zeroed */

#endif
