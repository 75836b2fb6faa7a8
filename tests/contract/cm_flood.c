/* TCP peers that connect to a soft listener, and never finish a request. */
#include "tests/contract/cm_rig.h"

#include <sys/resource.h>
#include <unistd.h>

/* Both ends of these fit in the usual limit of 1,024 descriptors. */
#define FLOOD 800

static struct rig *open_soft_rig(void)
{
	struct rig *rig = rig_open(NULL);

	need_that(rig, is_soft(rig), "the soft device: elsewhere silent peers are the kernel's");
	return rig;
}

/* Every other one sends the first byte of a request. */
static void flood(const struct host *host, int *fds, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		fds[i] = socket(AF_INET, SOCK_STREAM, 0);
		require_ge(fds[i], 0);
		require_eq(connect(fds[i], &host->address.any, sizeof(host->address.v4)), 0);
		if (i % 2)
			require_eq(write(fds[i], "M", 1), 1);
	}
}

static void close_all(const int *fds, size_t count)
{
	for (size_t i = 0; i < count; i++)
		close(fds[i]);
}

static bool is_dropped(int fd)
{
	char byte;

	return recv(fd, &byte, 1, MSG_DONTWAIT) >= 0 || errno != EAGAIN;
}

/* The oldest of them would be dropped after 5 s in any case. */
static struct end *dial_and_await_request(struct rig *rig, struct host *host)
{
	const int limit_ms = 3000 * (int)test_slowdown();
	struct end *caller = dial(rig, host, &(struct ibal_conn_attr){ .timeout_ms = limit_ms });

	while (!host->count && !caller->watch.event_count)
		rig_step();
	require_msg(host->count, "the silent peers kept an honest one out");
	return caller;
}

TEST(a_flood_of_silent_peers_keeps_no_honest_one_out)
{
	struct rig *rig = open_soft_rig();
	struct host *host = host_open(rig, NULL);
	struct end *caller;
	size_t kept = 0;
	int fds[FLOOD];

	flood(host, fds, FLOOD);
	caller = dial_and_await_request(rig, host);
	pick_up(rig, host->requests[0], caller);
	for (size_t i = 0; i < FLOOD; i++)
		kept += !is_dropped(fds[i]);
	require_le(kept, 128);
	close_all(fds, FLOOD);
	rig_close(rig);
}

TEST(silent_peers_that_have_used_up_the_descriptors_give_way)
{
	struct rig *rig = open_soft_rig();
	struct host *host = host_open(rig, NULL);
	struct rlimit limit, few;
	int fds[100];

	need_that(rig, !test_mode_is("valgrind"), "a real limit on descriptors, not valgrind's");
	flood(host, fds, ARRAY_SIZE(fds));
	require_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
	few = (struct rlimit){ (rlim_t)fds[ARRAY_SIZE(fds) - 1] + 20, limit.rlim_max };
	require_eq(setrlimit(RLIMIT_NOFILE, &few), 0);
	dial_and_await_request(rig, host);
	require_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
	close_all(fds, ARRAY_SIZE(fds));
	rig_close(rig);
}

TEST(a_stall_of_the_listeners_loop_does_not_count_as_its_peers_silence)
{
	struct rig *rig = open_soft_rig();
	struct host *host = host_open(rig, NULL);
	int fds[140];

	flood(host, fds, ARRAY_SIZE(fds));
	for (int i = 0; i < 9; i++)
		require_ge(ibal_progress(rig->al, 0), 0);
	usleep(1100 * 1000);
	require_ge(ibal_progress(rig->al, 0), 0);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		require(!is_dropped(fds[i]));
	close_all(fds, ARRAY_SIZE(fds));
	rig_close(rig);
}
