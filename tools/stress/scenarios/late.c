/*
 * A stalled event loop must not end a healthy connection. Most workers run exchanges whose handlers
 * stall at random. One runs trials: it drives two instances of its own, and lets one of them sleep
 * through a deadline while the other replies. A trial counts only if the sleep began before the
 * deadline, so a slow machine can make a trial void, but cannot make it fail.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/stress/fabric.h"

/*
 * More connections than one dispatcher pass polls. On a verbs device they cost too much for that.
 */
#define MAX_CONNECTS 96
#define MAX_VERBS_CONNECTS 4
#define LEAST_TIMEOUT_MS 40
#define MOST_TIMEOUT_MS 2560
/* Iterations of the punctual loop, of up to 1 ms each, allowed for a reply to cross the device. */
#define TURNS_TO_ARRIVE 20
#define OFFER_BYTES 8192

struct host {
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	ibal_cq_t cq;
	ibal_stream_t stream;
	unsigned connected, ended, operations_back;
	int status; /* of the first ending or failed operation */
};

struct trial {
	struct host client, server;
	struct sockaddr_storage address;
	ibal_connreq_t requests[MAX_CONNECTS];
	unsigned request_count;
	uint64_t first_deadline;
	uint8_t offer[OFFER_BYTES];
};

static atomic_bool in_trial;
/* It doubles after a void trial, and halves after a valid one. */
static int timeout_ms = LEAST_TIMEOUT_MS;

static void must(int result, const char *call)
{
	if (result < 0)
		fail("%s gave \"%s\": %s", call, strerror(-result), ibal_last_error());
}

static void on_event(ibal_obj_t obj, const struct ibal_event *event, void *context)
{
	struct host *host = context;

	(void)obj;
	host->connected += event->type == IBAL_EVENT_CONNECTED;
	if (event->type == IBAL_EVENT_DISCONNECTED && !host->ended++)
		host->status = event->status;
}

static void on_io(ibal_stream_t stream, const struct ibal_io *io, void *context)
{
	struct host *host = context;

	(void)stream;
	host->operations_back++;
	if (io->status != -ECANCELED && !host->ended++)
		host->status = io->status;
}

static void on_request(ibal_connreq_t request, const struct ibal_peer *peer, void *context)
{
	struct trial *trial = context;

	(void)peer;
	if (trial->request_count < MAX_CONNECTS)
		trial->requests[trial->request_count++] = request;
}

static void open_host(struct host *host)
{
	must(ibal_open(NULL, &host->al), "ibal_open");
	must(ibal_dev_open(host->al, faults_device_name(), NULL, &host->dev), "ibal_dev_open");
	must(ibal_pd_create(host->dev, NULL, &host->pd), "ibal_pd_create");
	must(ibal_cq_create(host->dev, &(struct ibal_cq_attr){ .size = 512 }, &host->cq),
	     "ibal_cq_create");
}

static void start_listening(struct trial *trial)
{
	const struct ibal_listener_attr attr = {
		.obj.context = trial,
		.address = options.address->ai_addr,
		.on_request = on_request,
		.timeout_ms = -1,
	};
	ibal_listener_t listener;

	must(ibal_listener_create(trial->server.dev.obj, &attr, &listener), "ibal_listener_create");
	must(ibal_listener_get_addr(listener, &trial->address), "ibal_listener_get_addr");
}

static ibal_qp_t create_qp(struct host *host)
{
	const struct ibal_qp_attr attr = {
		.obj.context = host,
		.send_cq = host->cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1 },
		.port = (uint8_t)options.port,
		.path = chosen_path(),
		.on_event = on_event,
	};
	ibal_qp_t qp;

	must(ibal_qp_create(host->pd, &attr, &qp), "ibal_qp_create");
	return qp;
}

static void catch_up(const struct host *host)
{
	while (ibal_progress(host->al, 0) > 0)
		continue;
}

static bool nothing_ended(const struct trial *trial)
{
	return !trial->client.ended && !trial->server.ended;
}

/* False once something has ended. */
static bool run_both(const struct trial *trial)
{
	if (!ibal_progress(trial->server.al, 0))
		ibal_progress(trial->client.al, 1);
	ibal_progress(trial->client.al, 0);
	return nothing_ended(trial);
}

static int start_deadline(struct trial *trial)
{
	if (!trial->first_deadline)
		trial->first_deadline = ibal_now() + (uint64_t)timeout_ms * MILLISECOND;
	return timeout_ms;
}

/* Runs the late loop for the last time before its sleep. True if no deadline has passed yet. */
static bool fall_asleep(const struct trial *trial, const struct host *late)
{
	catch_up(late);
	return nothing_ended(trial) && ibal_now() < trial->first_deadline;
}

static void run_past_the_deadlines(const struct host *prompt)
{
	const uint64_t end = ibal_now() + (uint64_t)timeout_ms * MILLISECOND;

	for (unsigned turns = 0; ibal_now() < end || turns < TURNS_TO_ARRIVE; turns++)
		ibal_progress(prompt->al, 1);
	catch_up(prompt);
}

static void give_verdict(const struct trial *trial, const struct host *late, const char *what)
{
	for (unsigned turns = 0; turns < TURNS_TO_ARRIVE && run_both(trial); turns++)
		continue;
	if (!nothing_ended(trial))
		fail("a late loop ended %s with \"%s\", although the answer was waiting", what,
		     strerror(late->ended ? -late->status : ECONNRESET));
}

static bool await_requests(struct trial *trial, unsigned count)
{
	while (trial->request_count < count)
		if (!run_both(trial))
			return false;
	return true;
}

static bool await_connections(const struct trial *trial, unsigned count)
{
	while (trial->client.connected < count || trial->server.connected < count)
		if (!run_both(trial))
			return false;
	return true;
}

static bool send_requests(struct trial *trial, unsigned count, bool with_deadline)
{
	for (unsigned i = 0; i < count; i++) {
		const ibal_qp_t qp = create_qp(&trial->client);
		const struct ibal_conn_attr attr = {
			.timeout_ms = with_deadline ? start_deadline(trial) : -1,
		};

		must(ibal_qp_connect(qp, (struct sockaddr *)&trial->address, &attr),
		     "ibal_qp_connect");
	}
	return await_requests(trial, count);
}

static void accept_requests(struct trial *trial, unsigned count, bool with_deadline)
{
	for (unsigned i = 0; i < count; i++) {
		const ibal_qp_t qp = create_qp(&trial->server);
		const struct ibal_conn_attr attr = {
			.timeout_ms = with_deadline ? start_deadline(trial) : -1,
		};

		must(ibal_qp_accept(qp, trial->requests[i], &attr), "ibal_qp_accept");
	}
}

static unsigned connect_count(void)
{
	if (!(world.info.features & IBAL_DEV_SOFT))
		return 1 + random_below(MAX_VERBS_CONNECTS);
	return one_in(2) ? MAX_CONNECTS : 1 + random_below(MAX_CONNECTS);
}

/* Each trial returns whether it reached a verdict. */
static bool connect_late(struct trial *trial)
{
	const unsigned count = connect_count();

	if (!send_requests(trial, count, true) || !fall_asleep(trial, &trial->client))
		return false;
	accept_requests(trial, count, false);
	run_past_the_deadlines(&trial->server);
	await_connections(trial, count);
	give_verdict(trial, &trial->client, "a connect");
	return true;
}

static bool accept_late(struct trial *trial)
{
	const unsigned count = connect_count();

	if (!send_requests(trial, count, false))
		return false;
	accept_requests(trial, count, true);
	if (!fall_asleep(trial, &trial->server))
		return false;
	while (trial->client.connected < count && nothing_ended(trial))
		ibal_progress(trial->client.al, 1);
	run_past_the_deadlines(&trial->client);
	await_connections(trial, count);
	give_verdict(trial, &trial->server, "an accept");
	return true;
}

static bool connect_streams(struct trial *trial)
{
	struct ibal_stream_attr attr = {
		.obj.context = &trial->client,
		.on_io = on_io,
		.on_event = on_event,
		.window = IBAL_STREAM_MIN_WINDOW,
		.zero_copy_threshold = OFFER_BYTES,
		.close_timeout_ms = timeout_ms,
		.port = (uint8_t)options.port,
		.path = chosen_path(),
	};

	must(ibal_stream_connect(trial->client.pd, (struct sockaddr *)&trial->address, &attr,
				 &trial->client.stream),
	     "ibal_stream_connect");
	if (!await_requests(trial, 1))
		return false;
	attr.obj.context = &trial->server;
	must(ibal_stream_accept(trial->server.pd, trial->requests[0], &attr, &trial->server.stream),
	     "ibal_stream_accept");
	return await_connections(trial, 1);
}

static uint64_t messages_sent(const struct host *host)
{
	struct ibal_stream_counters counters;

	must(ibal_stream_get_counters(host->stream, &counters), "ibal_stream_get_counters");
	return counters.control_messages;
}

/*
 * The server never reads, so the write stays offered until the server's library confirms the
 * cancel.
 */
static bool cancel_late(struct trial *trial)
{
	const struct iovec iov = { trial->offer, OFFER_BYTES };
	uint64_t before;

	if (!connect_streams(trial))
		return false;
	must(ibal_stream_write(trial->client.stream, &iov, 1, 0), "ibal_stream_write");
	for (unsigned turns = 0; turns < TURNS_TO_ARRIVE; turns++)
		if (!run_both(trial))
			return false;
	before = messages_sent(&trial->server);
	start_deadline(trial);
	must(ibal_stream_cancel(trial->client.stream, 0), "ibal_stream_cancel");
	if (!fall_asleep(trial, &trial->client))
		return false;
	run_past_the_deadlines(&trial->server);
	if (messages_sent(&trial->server) == before)
		return false;
	run_past_the_deadlines(&trial->server);
	while (!trial->client.operations_back && run_both(trial))
		continue;
	give_verdict(trial, &trial->client, "a stream that had cancelled a write");
	return true;
}

/* Drive both: each end's teardown may wait for a message from the other. */
static void close_hosts(const struct trial *trial)
{
	int client = -ETIMEDOUT, server = -ETIMEDOUT;

	while (client == -ETIMEDOUT || server == -ETIMEDOUT) {
		if (client == -ETIMEDOUT)
			client = ibal_close(trial->client.al, 1);
		if (server == -ETIMEDOUT)
			server = ibal_close(trial->server.al, 1);
	}
	must(client ? client : server, "ibal_close");
}

static void run_a_trial(void)
{
	static bool (*const kinds[])(struct trial * trial) = { connect_late, accept_late,
							       cancel_late };
	struct trial *trial = allocate(sizeof(*trial));

	open_host(&trial->client);
	open_host(&trial->server);
	start_listening(trial);
	if (kinds[random_below(COUNT_OF(kinds))](trial)) {
		tally(TALLY_LATE_TRIALS, 1);
		timeout_ms = timeout_ms > LEAST_TIMEOUT_MS ? timeout_ms / 2 : timeout_ms;
	} else if (timeout_ms < MOST_TIMEOUT_MS) {
		timeout_ms *= 2;
	}
	close_hosts(trial);
	free(trial);
}

static void take_a_turn(void)
{
	if (atomic_exchange(&in_trial, true)) {
		exchange_messages();
		return;
	}
	/* There may be no other worker. */
	exchange_messages();
	run_a_trial();
	in_trial = false;
}

static void begin(void)
{
	mix.stalls = 64;
}

static const struct action actions[] = { { 1, take_a_turn }, { 0, NULL } };

SCENARIO(.name = "late", .summary = "loops that stall, and sleep through their deadlines",
	 .flags = NEEDS_ADDRESS | NEEDS_PAIRS | UNDISTURBED | KEEPS_ITS_DEVICE | LONG_ROUNDS,
	 .proof = TALLY_LATE_TRIALS, .actions = actions, .begin = begin);
