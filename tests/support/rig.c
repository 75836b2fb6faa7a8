/* The rig itself: opening, driving and closing it, and watching objects' lives. */
#include "tests/support/rig.h"
#include "al/provider/soft/soft.h"
#include "tests/support/process.h"
#include "tests/support/rig_bytes.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_RIGS 8
/* A wait fails after this long with no callback at all. */
#define PATIENCE_S 5

static struct rig *rigs;
static unsigned descriptors_before;
static tick_t ticks;

uint64_t rig_tick(void)
{
	/* Relaxed, so that the rig hides no data race from ThreadSanitizer. */
	return atomic_fetch_add_explicit(&ticks, 1, memory_order_relaxed) + 1;
}

void rig_require_ok(const char *file, int line, const char *call, int result)
{
	if (result != 0)
		test_fail_at(file, line, "%s gave %d: %s", call, result, ibal_last_error());
}

static _Thread_local char marked_error[256];

/* Fails in a way that no test of a verbs call does, so that a missing sentence shows. */
void rig_mark_error(void)
{
	require_eq(ibal_unpin(0), -EBADF);
	snprintf(marked_error, sizeof(marked_error), "%s", ibal_last_error());
}

void rig_require_fails(const char *file, int line, const char *call, int result, int error)
{
	const char *sentence = ibal_last_error();

	if (result != -error)
		test_fail_at(file, line, "%s gave %d, not -%s: %s", call, result,
			     strerrorname_np(error), result < 0 ? sentence : "no failure");
	if (!strchr(sentence, ' ') || (error != EBADF && strcmp(sentence, marked_error) == 0))
		test_fail_at(file, line, "%s left no sentence of its own", call);
}

void rig_check_live(struct watch *watch, const char *callback)
{
	require_msg(!watch->closing, "%s ran after on_closing", callback);
}

static void note_closing(void *context)
{
	struct watch *watch = context;

	rig_check_live(watch, "on_closing");
	watch->closing = rig_tick();
	if (watch->on_closing)
		watch->on_closing(watch);
}

static void note_destroyed(void *context)
{
	struct watch *watch = context;

	require_msg(watch->closing, "on_destroyed ran before on_closing");
	require_msg(!watch->destroyed, "on_destroyed ran twice");
	if (watch->audit)
		watch->audit(watch);
	watch->destroyed = rig_tick();
}

void rig_on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct watch *watch = context;
	void (*const hook)(struct watch *, const struct ibal_event *) = watch->on_event;
	unsigned index = watch->event_count;
	struct noted_event noted = { *event, rig_tick() };

	rig_check_live(watch, "on_event");
	require_eq(obj, watch->obj);
	require_le(event->type, IBAL_EVENT_ADDR_CHANGE);
	require_msg(!watch->counts[event->type] || event->type == IBAL_EVENT_WRITABLE ||
			    event->type == IBAL_EVENT_VERBS ||
			    event->type == IBAL_EVENT_ADDR_CHANGE,
		    "event %d came twice", event->type);
	require(event->status != -EIO || event->wc_status != IBV_WC_SUCCESS);
	noted.event.private_data = NULL;
	if (index < RIG_EVENTS)
		watch->events[index] = noted;
	watch->event_count++;
	watch->counts[event->type]++;
	if (hook)
		hook(watch, event);
}

void *rig_watch(struct rig *rig, size_t size, struct ibal_obj_attr *attr)
{
	struct watch *watch = calloc(1, size);

	require(watch);
	watch->rig = rig;
	watch->next = rig->watches;
	rig->watches = watch;
	attr->context = watch;
	attr->on_closing = note_closing;
	attr->on_destroyed = note_destroyed;
	return watch;
}

static void note_line(enum ibal_log_level level, const char *line, void *context)
{
	struct rig *rig = context;

	require_msg(!strchr(line, '\n'), "a log line has a newline: %s", line);
	if (level == IBAL_LOG_ERROR)
		fprintf(stderr, "log: %s\n", line);
	pthread_mutex_lock(&rig->log_lock);
	fprintf(rig->log, "%s\n", line);
	pthread_mutex_unlock(&rig->log_lock);
}

char *rig_log(struct rig *rig)
{
	char *text;

	pthread_mutex_lock(&rig->log_lock);
	fflush(rig->log);
	text = strdup(rig->log_text);
	pthread_mutex_unlock(&rig->log_lock);
	require(text);
	return text;
}

char *rig_dump(ibal_obj_t root, enum ibal_dump_format format)
{
	char *text;
	size_t size;
	FILE *stream = open_memstream(&text, &size);

	require(stream);
	require_ok(ibal_dump(root, format, stream));
	fclose(stream);
	return text;
}

const char *rig_device_name(void)
{
	const char *name = getenv("IBAL_DEVICE");

	return name && *name ? name : "soft";
}

/* libibverbs takes a while to load its drivers: once here, rather than in each test's process. */
__attribute__((constructor)) static void load_drivers(void)
{
	if (strncmp(rig_device_name(), "soft", strlen("soft")) != 0)
		(void)!ibal_dev_list(NULL, 0);
}

static void link_through_sockets(struct rig *rig)
{
	require_ok(ibal_pin(rig->dev.obj, NULL));
	/* The device then takes every GID for that of another process. */
	soft_dev_of(ibal_dev_native(rig->dev))->local_prefix = 0;
	require_ok(ibal_unpin(rig->dev.obj));
}

static void open_device(struct rig *rig, const char *name)
{
	const char *join = getenv("IBAL_TEST_JOIN");
	struct ibal_dev_attr attr = { .on_event = rig_on_event };
	struct ibal_obj_attr pd_attr = { 0 };
	struct ibal_soft_info soft;

	rig->dev_watch = rig_watch(rig, sizeof(struct watch), &attr.obj);
	require_ok(ibal_dev_open(rig->al, name, &attr, &rig->dev));
	rig->dev_watch->obj = rig->dev.obj;
	require_ok(ibal_dev_get_info(rig->dev, &rig->info));
	require_ok(ibal_dev_query(rig->dev, &rig->limits));
	rig->connects =
		(join && strcmp(join, "connect") == 0) || !(rig->info.features & IBAL_DEV_LINK);
	if (rig->info.features & IBAL_DEV_SOFT) {
		require_ok(ibal_soft_get_info(rig->dev, &soft));
		rig->quirks = soft.quirks;
		if (join && strcmp(join, "socket") == 0)
			link_through_sockets(rig);
	}

	rig->pd_watch = rig_watch(rig, sizeof(struct watch), &pd_attr);
	require_ok(ibal_pd_create(rig->dev, &pd_attr, &rig->pd));
	rig->pd_watch->obj = rig->pd.obj;
}

struct rig *rig_open_device(const char *name, const struct ibal_attr *attr)
{
	struct ibal_attr own = attr ? *attr : (struct ibal_attr){ 0 };
	struct rig *rig = calloc(1, sizeof(*rig));

	require(rig);
	if (!rigs) {
		rig_prime_rdmacm();
		descriptors_before = process_descriptors();
	}
	pthread_mutex_init(&rig->log_lock, NULL);
	rig->log = open_memstream(&rig->log_text, &rig->log_size);
	require(rig->log);
	if (!own.on_log) {
		own.on_log = note_line;
		own.obj.context = rig;
	}
	rig->threads = own.threads;
	require_ok(ibal_open(&own, &rig->al));
	rig->next = rigs;
	rigs = rig;

	open_device(rig, name);
	rig->queue = rig_cq(rig, NULL);
	rig->mem = rig_buffer(rig, RIG_MEM_SIZE);
	/* What end_send() sends must differ from what a receive holds, or no check could tell. */
	for (size_t i = 0; i < RIG_MEM_SIZE / 2; i++)
		rig->mem->bytes[i] = (uint8_t)(1 + i % 251);
	return rig;
}

struct rig *rig_open(const struct ibal_attr *attr)
{
	return rig_open_device(rig_device_name(), attr);
}

void rig_close(struct rig *rig)
{
	struct rig **link = &rigs;

	require_ok(ibal_close(rig->al, PATIENCE_S * 1000 * (int)test_slowdown()));
	while (*link != rig)
		link = &(*link)->next;
	*link = rig->next;
	transfers_forget(rig);

	for (struct watch *watch = rig->watches, *next; watch; watch = next) {
		next = watch->next;
		require_msg(watch->obj ? watch->destroyed : !watch->closing, "%s",
			    watch->obj ? "an object got no on_destroyed"
				       : "an object that was never made was called back");
		free(watch);
	}
	fclose(rig->log);
	free(rig->log_text);
	pthread_mutex_destroy(&rig->log_lock);
	free(rig);
	if (!rigs)
		require_eq(process_descriptors(), descriptors_before);
}

static bool speaks_iwarp(const struct rig *rig)
{
	return rig->info.features & IBAL_DEV_SOFT ? rig->connects
						  : rig->info.transport == IBV_TRANSPORT_IWARP;
}

bool rig_is_kernel_iwarp(const struct rig *rig)
{
	return !(rig->info.features & IBAL_DEV_SOFT) && speaks_iwarp(rig);
}

bool rig_sends_wait(const struct rig *rig)
{
	return !speaks_iwarp(rig) && !(rig->quirks & IBAL_SOFT_NO_RNR);
}

bool rig_reports_refusals(const struct rig *rig)
{
	return !speaks_iwarp(rig) && !(rig->quirks & IBAL_SOFT_EARLY_SUCCESS);
}

void rig_need(struct rig *rig, enum ibal_dev_feature feature, const char *what)
{
	if (rig->info.features & feature)
		return;
	rig_close(rig);
	test_skip("%s has no %s", rig_device_name(), what);
}

static void fail_if_stuck(void)
{
	static _Thread_local uint64_t seen;
	static _Thread_local time_t since;
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	if (!since || seen != ticks) {
		seen = ticks;
		since = now.tv_sec;
	}
	if (now.tv_sec - since <= PATIENCE_S * (test_slowdown() > 1 ? 4 : 1))
		return;
	for (struct rig *rig = rigs; rig; rig = rig->next)
		ibal_dump(rig->al.obj, IBAL_DUMP_TEXT, stderr);
	test_fail("what the test waits for does not come");
}

static bool step(int timeout_ms)
{
	struct pollfd fds[MAX_RIGS];
	ibal_t instances[MAX_RIGS];
	nfds_t count = 0;
	int done = 0;

	fail_if_stuck();
	for (struct rig *rig = rigs; rig; rig = rig->next) {
		done += rig_service(rig);
		if (rig->threads)
			continue;
		require_lt(count, MAX_RIGS);
		instances[count] = rig->al;
		fds[count++] = (struct pollfd){ .fd = ibal_fd(rig->al), .events = POLLIN };
	}
	if (poll(fds, count, done ? 0 : timeout_ms) <= 0)
		return done;
	for (nfds_t i = 0; i < count; i++)
		if (fds[i].revents)
			require_ge(ibal_progress(instances[i], 0), 0);
	return true;
}

void rig_step(void)
{
	step(1);
}

void rig_settle(void)
{
	while (step(0))
		;
}

void await_destroyed(struct watch *watch)
{
	while (!watch->destroyed)
		rig_step();
}

void rig_destroy(struct watch *watch)
{
	require_ok(ibal_destroy(watch->obj));
	await_destroyed(watch);
}

const struct noted_event *await_event(struct watch *watch, enum ibal_event_type type)
{
	while (!watch->counts[type])
		rig_step();
	for (size_t i = 0; i < min_size(watch->event_count, RIG_EVENTS); i++)
		if (watch->events[i].event.type == type)
			return &watch->events[i];
	test_fail("the event came after %d others", RIG_EVENTS);
}
