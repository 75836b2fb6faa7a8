/*
 * A child process connects, sends, and is killed. Here nothing but IBAL_EVENT_DISCONNECTED ends a
 * QP, so a connection that does not notice is reported as a hang.
 */
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/stress/connections.h"

/* A child that has sent nothing by then is killed all the same, and proves nothing. */
#define LONGEST_START (10 * SECOND)

static char address[ADDRESS_TEXT];
static atomic_bool killer_at_work;

static void on_batch(struct qp *qp, unsigned messages)
{
	refill(qp);
	if (messages && !world.over)
		post_send(qp, random_below(OP_ADD + 1));
}

static void on_event(struct qp *qp, const struct ibal_event *event)
{
	if (event->type == IBAL_EVENT_DISCONNECTED)
		node_destroy(&qp->node);
}

static void on_request(ibal_connreq_t request, const struct greeting *greeting)
{
	static const struct role role = { .on_batch = on_batch, .on_event = on_event };

	accept_as(&role, request, greeting);
}

static void begin(void)
{
	struct listener *listener = listener_create(on_request);

	address_format(&listener->address, address);
	node_put(&listener->node);
	mix.modes = 1U << IBAL_CQ_DISPATCH | 1U << IBAL_CQ_POLL;
	world.held_open = true;
}

static pid_t start_child(void)
{
	char program[PATH_MAX] = "", device[128], connect[ADDRESS_TEXT + 16], seed[32], parent[32];
	char port[32];
	char *argv[] = { program, device,	 connect,	   seed, parent,
			 port,	  "--threads=2", "--seconds=3600", NULL };
	posix_spawn_file_actions_t files;
	pid_t child;
	int err;

	/* Valgrind answers this truly, but would not run the link itself. */
	if (readlink("/proc/self/exe", program, sizeof(program) - 1) < 0)
		refuse("cannot find this program: %s", strerror(errno));
	(void)snprintf(device, sizeof(device), "--device=%s", world.info.name);
	(void)snprintf(connect, sizeof(connect), "--connect=%s", address);
	(void)snprintf(seed, sizeof(seed), "--seed=%u", random_below(1000000000));
	(void)snprintf(parent, sizeof(parent), "--parent=%d", getpid());
	(void)snprintf(port, sizeof(port), "--port=%u", options.port ? options.port : 1);
	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
	err = posix_spawn(&child, program, &files, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&files);
	if (err)
		refuse("cannot start %s: %s", program, strerror(err));
	return child;
}

static bool has_exited(pid_t child)
{
	siginfo_t info = { 0 };

	return waitid(P_PID, (id_t)child, &info, WEXITED | WNOHANG | WNOWAIT) || info.si_pid;
}

static void start_and_kill_a_child(void)
{
	uint64_t enough = tally_total(TALLY_PAYLOADS) + 1 + random_below(200);
	uint64_t deadline = ibal_now() + LONGEST_START;
	pid_t child = start_child();
	int status = 0;

	while (tally_total(TALLY_PAYLOADS) < enough && ibal_now() < deadline && !world.over &&
	       !has_exited(child)) {
		idle();
		tally(TALLY_STEPS, 1);
	}
	kill(child, SIGKILL);
	waitpid(child, &status, 0);
	world.held_open = false;
	if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
		fail("the peer process ended by itself, with wait status %#x", status);
	while (qps.population)
		idle();
}

static void kill_or_send(void)
{
	if (atomic_exchange(&killer_at_work, true)) {
		send_something();
		idle();
		return;
	}
	start_and_kill_a_child();
	killer_at_work = false;
}

static const struct action actions[] = { { 1, kill_or_send }, { 0, NULL } };

SCENARIO(.name = "killed-peer", .summary = "a peer process killed in mid-transfer",
	 .flags = NEEDS_ADDRESS | UNDISTURBED | KEEPS_ITS_DEVICE, .actions = actions,
	 .begin = begin);
