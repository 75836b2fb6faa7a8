/* One instance after another, each set up and ended in a different way. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#include "tools/stress/fabric.h"

#define LONGEST_ROUND (250 * MILLISECOND)
#define LONGEST_LONG_ROUND (30 * SECOND)
#define LONGEST_STALL (700 * MILLISECOND)
#define LEAST_ROUNDS 4
/* On a slow machine a round is extended, up to a limit, until it has done this much work. */
#define LEAST_WORK 200
#define LONGEST_OVERTIME SECOND
/* Likewise a run, until some scenario has provoked a race. */
#define LONGEST_EXTENSION (30 * SECOND)

enum ending {
	WORKERS_FIRST,
	INSTANCE_FIRST,
	DEVICE_FIRST
};

struct world world;

static struct kind instances = { .name = "instance", .size = sizeof(struct node) };
static struct kind devices = { .name = "device", .size = sizeof(struct node) };
static char instance_name[96];

static void nap(long nanoseconds)
{
	nanosleep(&(struct timespec){ .tv_nsec = nanoseconds }, NULL);
}

void yield_or_sleep(void)
{
	if (one_in(8))
		nap(1000);
	else
		sched_yield();
}

void stall(void)
{
	const uint64_t longest =
		world.duration / 4 < LONGEST_STALL ? world.duration / 4 : LONGEST_STALL;

	if (!world.over)
		nap((long)(longest >> random_below(12)));
}

bool nothing_may_end(void)
{
	return !options.faults && (world.info.features & IBAL_DEV_SOFT);
}

static void progress(int timeout_ms)
{
	if (world.by_fd) {
		struct pollfd ready = { .fd = ibal_fd(world.al), .events = POLLIN };

		if (poll(&ready, 1, timeout_ms) <= 0)
			return;
		timeout_ms = 0;
	}
	succeeded(ibal_progress(world.al, timeout_ms), "ibal_progress");
}

void idle(void)
{
	if (world.dispatchers)
		nap(200000);
	else
		progress(1);
}

static void *work(void *stream)
{
	const struct scenario *scenario = world.scenario;

	random_seed(*(const uint64_t *)stream);
	while (!world.over) {
		if (scenario->between_actions)
			scenario->between_actions();
		take_action(scenario->actions);
		if (options.faults)
			faults_step();
		if (!world.dispatchers && one_in(4))
			progress(0);
		if (one_in(64))
			yield_or_sleep();
		tally(TALLY_STEPS, 1);
	}
	return NULL;
}

static void on_log(enum ibal_log_level level, const char *line, void *context)
{
	(void)context;
	if (!*line || strchr(line, '\n'))
		fail("a log line of level %d is not one line: \"%s\"", level, line);
}

static void on_device_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct node *node = callback_enter(context, obj);

	if (event->type == IBAL_EVENT_DEVICE_LOST && atomic_exchange(&world.lost, true))
		fail("IBAL_EVENT_DEVICE_LOST came twice");
	inject_action();
	callback_leave(node);
}

static void open_instance(unsigned dispatchers, bool counted_pins)
{
	struct ibal_attr attr = {
		.obj.name = instance_name,
		.threads = dispatchers,
		.counted_pins = counted_pins,
		.log_level = one_in(8) ? IBAL_LOG_TRACE : IBAL_LOG_INFO,
		.on_log = on_log,
	};
	struct node *node = node_new(&instances, &attr.obj);

	(void)snprintf(instance_name, sizeof(instance_name), "%u threads, %s pins", dispatchers,
		       counted_pins ? "counted" : "fast");
	world.dispatchers = dispatchers;
	world.begun = false;
	world.closed = false;
	world.lost = false;
	if (ibal_open(&attr, &node->handle.al))
		refuse("%s", ibal_last_error());
	world.al = node->handle.al;
	world.root = world.al.obj;
	if (node_born(node, 0, "ibal_open"))
		node_put(node);
}

static void open_device(void)
{
	struct ibal_dev_attr attr = { .on_event = on_device_event };
	struct node *node = node_new(&devices, &attr.obj);

	node_needs(node, world.al.obj);
	if (ibal_dev_open(world.al, faults_device_name(), &attr, &node->handle.dev))
		refuse("%s", ibal_last_error());
	world.dev = node->handle.dev;
	if (node_born(node, 0, "ibal_dev_open"))
		node_put(node);
}

static void close_instance(void)
{
	int err;

	do
		err = ibal_close(world.al, (int)random_below(200));
	while (err == -ETIMEDOUT);
	expect(err, 0, "ibal_close");
	world.closed = true;
}

static uint64_t work_done(void)
{
	return tally_total(TALLY_OBJECTS) + tally_total(TALLY_REQUESTS);
}

static void let_workers_run(uint64_t duration)
{
	uint64_t end = ibal_now() + duration, enough = work_done() + LEAST_WORK;

	while (!world.stopped &&
	       (world.held_open || growth_in_backlog() ||
		ibal_now() < end + (work_done() < enough ? LONGEST_OVERTIME : 0))) {
		nap(2 * MILLISECOND);
		growth_sample();
	}
}

static void run_workers(uint64_t duration, enum ending ending)
{
	static pthread_t workers[MAX_WORKERS];
	static uint64_t streams[MAX_WORKERS];

	for (unsigned i = 0; i < options.threads; i++) {
		int err;

		streams[i] = random_next();
		err = pthread_create(&workers[i], NULL, work, &streams[i]);
		if (err)
			refuse("cannot start worker %u: %s", i + 1, strerror(err));
	}
	let_workers_run(duration);
	report_yield_to_failure();
	if (faults_end())
		nap(20 * MILLISECOND);
	if (ending != WORKERS_FIRST) {
		expect(ibal_destroy(ending == DEVICE_FIRST ? world.dev.obj : world.al.obj), 0,
		       "destroying the device or the instance");
		/*
		 * Use a timeout: if the workers ran on for ever, the watchdog would not see a hang
		 * here.
		 */
		if (!ibal_close(world.al, 100))
			world.closed = true;
	}
	world.over = true;
	for (unsigned i = 0; i < options.threads; i++)
		pthread_join(workers[i], NULL);
}

static void run_round(struct scenario *scenario, uint64_t duration)
{
	static const unsigned dispatchers[] = { 0, 1, 0, 3 };
	/* In turn rather than at random, so that even a short run has each. */
	unsigned turn = scenario->rounds + (unsigned)options.seed;
	enum ending ending;

	report_round_begin(scenario);
	growth_begin_round();
	random_seed(++world.round);
	world.duration = duration;
	ending = scenario->flags & UNDISTURBED ? WORKERS_FIRST : random_below(DEVICE_FIRST + 1);
	open_instance(dispatchers[turn % COUNT_OF(dispatchers)], turn % 3 == 0);
	open_device();
	/* The descriptor is valid only until the close. */
	world.by_fd = ending == WORKERS_FIRST && one_in(2);
	world.scenario = scenario;
	fabric_begin();
	if (scenario->begin)
		scenario->begin();
	faults_begin();
	world.begun = true;
	world.over = false;
	run_workers(duration, ending);
	close_instance();
	nodes_check_none_left();
	if (scenario->end)
		scenario->end();
	leaks_check();
	report_round_end();
}

static void learn_the_device(void)
{
	struct ibv_port_attr port;

	if (ibal_dev_get_info(world.dev, &world.info) || ibal_dev_query(world.dev, &world.limits) ||
	    ibal_dev_query_port(world.dev, options.port ? (uint8_t)options.port : 1, &port))
		refuse("%s", ibal_last_error());
	if (!(world.info.features & IBAL_DEV_SOFT)) {
		if (options.quirks || options.faults)
			refuse("--quirks and --faults need --device soft, not %s", world.info.name);
	} else if (!options.address) {
		options_resolve(
			&(struct address_request){ .text = "127.0.0.1:0", .listens = true });
	}
}

/* Rejects an unknown quirk before the run, and finds out which features the quirks remove. */
static void learn_the_quirks(void)
{
	struct ibal_dev_info info;

	open_device();
	expect(ibal_dev_get_info(world.dev, &info), 0, "ibal_dev_get_info");
	world.info.features = info.features;
}

void rounds_prepare(void)
{
	world.over = true;
	open_instance(0, false);
	open_device();
	learn_the_device();
	if (options.quirks)
		learn_the_quirks();
	fabric_probe();
	close_instance();
	scenarios_check_support();
	leaks_take_baseline();
}

static struct scenario *furthest_behind(unsigned *runnable)
{
	struct scenario *behind = NULL;

	*runnable = 0;
	for (struct scenario *scenario = scenarios; scenario; scenario = scenario->next) {
		if (!scenario->chosen || scenario->unsupported)
			continue;
		++*runnable;
		if (!behind || scenario->time < behind->time)
			behind = scenario;
	}
	return behind;
}

static bool is_time_up(const struct scenario *next, uint64_t end)
{
	const bool extended = !(next->flags & FOR_LISTEN) && !report_is_conclusive();

	return next->rounds && ibal_now() >= end + (extended ? LONGEST_EXTENSION : 0);
}

void rounds_run(void)
{
	uint64_t total = (uint64_t)(options.seconds * (double)SECOND), end = ibal_now() + total;

	while (total && !world.stopped) {
		unsigned runnable;
		struct scenario *scenario = furthest_behind(&runnable);
		uint64_t duration, longest;

		if (!scenario || is_time_up(scenario, end))
			break;
		duration = total / runnable / LEAST_ROUNDS;
		longest = scenario->flags & LONG_ROUNDS ? LONGEST_LONG_ROUND : LONGEST_ROUND;
		if (duration > longest)
			duration = longest;
		run_round(scenario, scenario->flags & FOR_LISTEN ? total : duration);
	}
}
