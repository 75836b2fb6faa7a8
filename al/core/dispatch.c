/*
 * The dispatcher. Any number of threads take work from the queues, but only one polls at a time.
 * This is the leader/followers pattern: the leader sleeps in epoll, and the followers sleep on
 * condition variables.
 *
 * A pass polls, runs tasks, issues one barrier for the objects that have started closing, and then
 * does teardown and slow work from the lanes (see instance.h). Tasks and lanes each have a limit on
 * count and on time, but always get to do at least one item.
 */
#include "al/core/error.h"
#include "al/core/instance.h"
#include "al/core/pin.h"
#include "complib/clock.h"

#define EVENTS_PER_POLL 64
#define TASKS_PER_PASS 64
#define LANE_WORK_PER_PASS 1024
#define SLICE_NS NS_PER_MS

/* Tasks are postponed while the teardown backlog exceeds this many objects. */
#define MOST_OWED 1024
/*
 * Slow work that takes longer than this is taken to be blocked, perhaps on other slow work, and no
 * longer counts against the limit on threads.
 */
#define STUCK_NS (250 * NS_PER_MS)

/*
 * An expired timer is postponed for at most this many rounds of new work, and for at most this long
 * while another thread runs a task.
 */
#define EXPIRY_ROUNDS 4
#define EXPIRY_PATIENCE_NS (5 * NS_PER_MS)

/*
 * A scan of the pin records interrupts other threads for about as long as its barrier takes. After
 * an initial burst, scans are rate-limited to 1/FENCE_SPACING of the time, so each one covers more
 * objects.
 */
#define FENCE_SPACING 16
#define FENCE_BURST_NS (2 * NS_PER_MS)
#define FENCE_LEAST_NS 500
#define FENCE_MOST_NS 20000 /* more means that this thread was preempted */
#define FENCE_RETRY_MS 1000

static bool fence_is_due(const struct instance *instance)
{
	const struct fencing *fencing = &instance->fencing;

	return !list_empty(&fencing->waiting) && list_empty(&fencing->batch) &&
	       (!fencing->not_before || fencing->not_before <= clock_now());
}

static bool lanes_have_objects(const struct lanes *lanes)
{
	return lanes->hooks || !list_empty(&lanes->queues[LANE_READY]);
}

static bool is_overloaded(const struct instance *instance)
{
	return instance->backlog.owed > MOST_OWED && lanes_have_objects(&instance->lanes);
}

static bool slow_work_is_due(const struct instance *instance)
{
	return instance->lanes.slow &&
	       (!slow_work_is_at_its_limit(instance) || is_overloaded(instance) ||
		instance->lanes.stuck_at <= clock_now());
}

static bool lanes_have_work(const struct instance *instance)
{
	return !list_empty(&instance->lanes.queues[LANE_READY]) || slow_work_is_due(instance);
}

static bool has_work(const struct instance *instance)
{
	return instance->due_count || lanes_have_work(instance) || fence_is_due(instance);
}

/*
 * Call before running a callback, which may take long: wakes another thread to take over the
 * polling or the remaining work.
 */
static void hand_over(struct instance *instance, bool more_work)
{
	if ((more_work || !instance->polling) && !ibal__dispatch_wake_follower(instance) &&
	    instance->polling)
		ibal__poller_set_flag(&instance->poller, true);
}

/*
 * Timers. A timeout must not fire ahead of a reply that has already arrived, so expired timers
 * first wait for rounds of other work. A round polls every descriptor, and then runs the tasks that
 * are due. The timers fire when a round finds nothing to do.
 */

static size_t polls_per_round(const struct instance *instance)
{
	/* epoll reports ready descriptors round-robin. The poller adds two of its own. */
	return (instance->watches.count + 2) / EVENTS_PER_POLL + 1;
}

/* Returns whether any timer has expired. If so, a poll that begins now is part of their round. */
static bool begin_expiry(struct instance *instance)
{
	const struct heap_node *first = instance->timers.top;
	uint64_t now;

	if (first && first->key <= instance->expiry.cutoff)
		return true;
	instance->expiry = (struct expiry){ 0 };
	now = first ? clock_now() : 0;
	if (!first || first->key > now)
		return false;
	instance->expiry.cutoff = now;
	instance->expiry.polls = polls_per_round(instance);
	return true;
}

static void continue_expiry(struct instance *instance, bool polled_all)
{
	struct expiry *expiry = &instance->expiry;
	uint64_t limit = expiry->cutoff + EXPIRY_PATIENCE_NS;

	expiry->wait_until = 0;
	if ((expiry->tasks && instance->due_count) || (!polled_all && --expiry->polls))
		return;
	expiry->polls = polls_per_round(instance);
	expiry->tasks = instance->due_count;
	if (instance->due_count && expiry->rounds++ < EXPIRY_ROUNDS)
		return;
	if (!instance->due_count && instance->tasks_running && clock_now() < limit) {
		expiry->wait_until = limit;
		return;
	}
	ibal__tasks_expire(instance, expiry->cutoff);
	*expiry = (struct expiry){ 0 };
}

/* Returns the number of events, or -EINTR. */
static int poll_once(struct instance *instance, int timeout_ms)
{
	struct epoll_event events[EVENTS_PER_POLL];
	int count;

	if (!timeout_ms && !instance->watches.count)
		return 0;
	if (timeout_ms) {
		/* Updates of these may have been deferred: see poller_can_wait(). */
		ibal__dispatch_set_alarm(instance);
		ibal__poller_set_flag(&instance->poller, false);
	}
	instance->polling = true;
	instance_unlock(instance);
	count = ibal__poller_wait(&instance->poller, events, EVENTS_PER_POLL, timeout_ms);
	instance_lock(instance);
	instance->polling = false;
	instance->counters.wakeups += timeout_ms != 0;
	for (int i = 0; i < count; i++) {
		if (events[i].data.u64 != POLLER_OWN_TAG)
			ibal__watch_fired(instance, &events[i]);
	}
	return count;
}

/* Returns false if a signal cut the sleep short. */
static bool lead(struct instance *instance, int timeout_ms)
{
	bool expiring = begin_expiry(instance), interrupted = false;

	if (!expiring || (instance->expiry.wait_until && instance->tasks_running)) {
		interrupted = poll_once(instance, timeout_ms) == -EINTR;
		expiring = (expiring || timeout_ms) && begin_expiry(instance);
	}
	if (expiring)
		continue_expiry(instance, poll_once(instance, 0) < EVENTS_PER_POLL);
	return !interrupted;
}

/* Tasks. */

/* Runs the tasks that are due now, but not the tasks that those schedule. */
static int run_due_tasks(struct instance *instance, int most, uint64_t until)
{
	int done = 0, count = (int)min_size(instance->due_count, (size_t)most);

	for (; done < count && instance->due_count && instance->phase == INSTANCE_OPEN; done++) {
		if ((done || most < TASKS_PER_PASS) && clock_now() >= until)
			break;
		hand_over(instance, instance->due_count > 1 || lanes_have_work(instance) ||
					    fence_is_due(instance));
		instance->expiry.tasks -= instance->expiry.tasks > 0;
		ibal__tasks_run_one(&instance->due);
	}
	return done;
}

static int run_tasks(struct instance *instance)
{
	/* Postpone tasks only while teardown makes progress, since it may be waiting for a task. */
	bool postponed = is_overloaded(instance) && !instance->backlog.stalled;
	uint64_t until;
	int done;

	if (!instance->due_count || postponed)
		return 0;
	until = clock_now() + SLICE_NS;
	done = run_due_tasks(instance, TASKS_PER_PASS, until);
	/*
	 * A descriptor's task often schedules a CQ's task, so run a second batch: leaving it to the
	 * next pass would cost three system calls. Tasks scheduled after that wait for the next
	 * pass and its poll.
	 */
	return done + run_due_tasks(instance, TASKS_PER_PASS - done, until);
}

/* The dispatcher's half of the gate. */

static void note_pin(ibal_obj_t handle, void *instance)
{
	struct object *object = ibal__object_find(instance, handle);

	if (object && object->step == STEP_PINS)
		object->seen_pinned = true;
}

static void space_fences(struct fencing *fencing, uint64_t began)
{
	uint64_t now = clock_now();
	uint64_t cost = clock_later(clock_earlier(now - began, FENCE_MOST_NS), FENCE_LEAST_NS);

	fencing->paid_until = clock_later(fencing->paid_until, now) + FENCE_SPACING * cost;
	if (fencing->paid_until > now + FENCE_BURST_NS)
		fencing->not_before = fencing->paid_until - FENCE_BURST_NS;
}

/* If the barrier failed, puts the batch back to wait for the next one, even if on_log throws. */
static void end_batch(struct fencing *const *fencing)
{
	list_splice(&(*fencing)->waiting, &(*fencing)->batch);
}

static void report_refusal(struct instance *instance, int err)
{
	UNLOCKED(instance);

	/* No object of the batch can advance meanwhile, so the root object stays valid. */
	ibal_log(
		object_state(instance->root), IBAL_LOG_ERROR,
		"teardown is blocked because membarrier() fails, and so do its fallbacks: %s (allow it, or open with counted_pins)",
		ibal__strerror(err));
}

/* One barrier covers the objects that were marked closing before it began, but no later ones. */
static void fence(struct instance *instance)
{
	struct fencing *fencing ON_EXIT(end_batch) = &instance->fencing;
	uint64_t began = clock_now();
	struct survey survey;
	int err;

	list_splice(&fencing->batch, &fencing->waiting);
	instance_unlock(instance);
	err = ibal__survey_begin(&survey, instance->pin_mode);
	instance_lock(instance);
	fencing->refused = err != 0;
	fencing->not_before = err ? clock_after(FENCE_RETRY_MS) : 0;
	if (err) {
		report_refusal(instance, err);
		return;
	}
	if (survey.disturbs)
		space_fences(fencing, began);
	instance->counters.barriers += survey.disturbs && survey.mode == PIN_ASYMMETRIC;
	ibal__survey_read(&survey, note_pin, instance);
	list_splice(&instance->lanes.queues[LANE_READY], &fencing->batch);
}

/* The lanes. */

static void end_slow_work(struct lanes *const *lanes)
{
	(*lanes)->slow_running--;
}

static void advance_first(struct instance *instance, unsigned lane)
{
	struct list *first = list_pop(&instance->lanes.queues[lane]);

	instance->lanes.slow -= lane != LANE_READY;
	hand_over(instance, has_work(instance));
	ibal__object_advance(container_of(first, struct object, queue), lane == LANE_READY ? 0 : 1);
}

static void do_slow_work(struct instance *instance, unsigned lane, uint64_t now)
{
	struct lanes *lanes ON_EXIT(end_slow_work) = &instance->lanes;

	lanes->slow_running++;
	lanes->stuck_at = now + STUCK_NS;
	if (lanes->slow > 1 && slow_work_is_at_its_limit(instance) &&
	    instance->poller.alarm > lanes->stuck_at)
		ibal__dispatch_retime(instance);
	if (lane != LANE_SLOW_TASKS) {
		lanes->hooks--;
		advance_first(instance, lane);
		return;
	}
	hand_over(instance, instance->due_count || fence_is_due(instance) ||
				    !list_empty(&lanes->queues[LANE_READY]) ||
				    (lanes->slow > 1 && slow_work_is_due(instance)));
	ibal__tasks_run_one(&lanes->queues[lane]);
}

/* Picks the next lane round-robin. Returns LANES if none has work that may run. */
static unsigned choose_lane(struct instance *instance)
{
	struct lanes *lanes = &instance->lanes;

	if (instance->phase != INSTANCE_OPEN)
		return LANES;
	if (!slow_work_is_due(instance))
		return list_empty(&lanes->queues[LANE_READY]) ? LANES : LANE_READY;
	while (list_empty(&lanes->queues[lanes->turn]))
		lanes->turn = (lanes->turn + 1) % LANES;
	return lanes->turn;
}

/* Stays with one lane until it is empty, or until it has used up the budget of a pass. */
static int work_in_lanes(struct instance *instance)
{
	unsigned lane = choose_lane(instance);
	uint64_t now = lane < LANES ? clock_now() : 0, until = now + SLICE_NS;
	uint64_t steps = instance->lanes.steps;
	int done = 0;

	for (; lane < LANES; lane = choose_lane(instance)) {
		if (lane == LANE_READY)
			advance_first(instance, lane);
		else
			do_slow_work(instance, lane, now);
		done++;
		if (!instance->lanes.slow && list_empty(&instance->lanes.queues[LANE_READY]))
			break;
		now = clock_now();
		if (done == LANE_WORK_PER_PASS || now >= until) {
			if (lane == instance->lanes.turn)
				instance->lanes.turn = (lane + 1) % LANES;
			break;
		}
	}
	instance->backlog.stalled = steps == instance->lanes.steps;
	return done;
}

/* A whole pass. */

/* Makes the poller's descriptor readable if and only if there is work. */
static void update_poller(struct instance *instance)
{
	bool more_work = has_work(instance);

	ibal__dispatch_set_alarm(instance);
	/* If the flag was raised to wake the leader, only the leader may lower it. */
	if (more_work || !instance->polling)
		ibal__poller_set_flag(&instance->poller, more_work);
}

int ibal__dispatch_fd(struct instance *instance)
{
	if (!instance->fd_exported)
		update_poller(instance);
	instance->fd_exported = true;
	return instance->poller.fd;
}

static void end_pass(const struct callback_frame *frame)
{
	struct instance *instance = frame->instance;

	ibal__frame_leave(frame);
	if (lanes_have_objects(&instance->lanes))
		instance->backlog.behind = true;
	else
		instance->backlog = (struct backlog){ 0 };
	if (poller_has_waiter(instance))
		update_poller(instance);
	hand_over(instance, has_work(instance));
	if (--instance->dispatching == 0 && instance->phase == INSTANCE_REAPING)
		pthread_cond_broadcast(&instance->phase_moved);
}

int ibal__dispatch_pass(struct instance *instance, uint64_t deadline, ibal_obj_t awaited)
{
	struct callback_frame frame ON_EXIT(end_pass) = ibal__frame_enter(instance, true);
	bool idle = deadline && !has_work(instance), interrupted = false;
	int done;

	instance->dispatching++;
	if (!instance->polling) {
		interrupted = !lead(instance, idle ? clock_ms_until(deadline) : 0);
	} else if (idle) {
		ibal__instance_sleep(instance, deadline, awaited, true);
		instance->counters.wakeups++;
	}
	done = run_tasks(instance);
	if (instance->phase == INSTANCE_OPEN && fence_is_due(instance))
		fence(instance);
	done += work_in_lanes(instance);
	instance->counters.work += (uint64_t)done;
	return interrupted && !done ? -EINTR : done;
}
