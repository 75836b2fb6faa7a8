/* What a program sees of "ibal-sim --cut" and "ibal-sim --remove". */
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/sim/host.h"

static int command(char *option, char *target)
{
	char *words[] = { "./ibal-sim", option, target, NULL };
	int status;
	pid_t pid;

	require_eq(posix_spawn(&pid, words[0], NULL, NULL, words, environ), 0);
	require_eq(waitpid(pid, &status, 0), pid);
	require(WIFEXITED(status));
	return WEXITSTATUS(status);
}

TEST(a_cut_ends_both_ends_of_one_connection_and_spares_the_others)
{
	struct connection connection;
	struct host a, b, c, d;
	char target[32];

	open_linked(&a, &b);
	open_linked(&c, &d);
	connection = new_connection(a.qp->qp_num, b.qp->qp_num);
	require_eq(post_receive(&b), 0);
	snprintf(target, sizeof(target), "%d:%#x", getpid(), a.qp->qp_num);
	require_eq(command("--cut", target), 0);
	require_eq(next_async_event(&a), IBV_EVENT_QP_FATAL);
	require_eq(next_async_event(&b), IBV_EVENT_QP_FATAL);
	require_eq(next_completion(&b).status, IBV_WC_WR_FLUSH_ERR);
	skip_cm_event(connection.active, RDMA_CM_EVENT_DISCONNECTED);
	skip_cm_event(connection.passive, RDMA_CM_EVENT_DISCONNECTED);
	require_eq(command("--cut", target), 1);

	require_eq(post_receive(&d), 0);
	require_eq(post(&c, IBV_WR_SEND, NULL), 0);
	require_eq(next_completion(&d).status, IBV_WC_SUCCESS);
	require_eq(command("--cut", NULL), 0);
	require_eq(next_async_event(&d), IBV_EVENT_QP_FATAL);
	free_connection(&connection);
	host_close(&a);
	host_close(&b);
	host_close(&c);
	host_close(&d);
}

TEST(removal_tells_contexts_and_ids_and_lets_the_program_clean_up)
{
	const struct connection connection = new_connection(5, 6);
	struct ibv_device **list;
	struct host a, b;
	int count;

	open_linked(&a, &b);
	require_eq(post_receive(&b), 0);
	require_eq(command("--remove", NULL), 0);
	require_eq(next_async_event(&a), IBV_EVENT_DEVICE_FATAL);
	require_eq(next_async_event(&b), IBV_EVENT_DEVICE_FATAL);
	skip_cm_event(connection.active, RDMA_CM_EVENT_DEVICE_REMOVAL);
	skip_cm_event(connection.passive, RDMA_CM_EVENT_DEVICE_REMOVAL);
	require_eq(next_completion(&b).status, IBV_WC_WR_FLUSH_ERR);
	require(!ibv_alloc_pd(a.context) && errno == EIO);
	free_connection(&connection);
	host_close(&a);
	host_close(&b);
	list = ibv_get_device_list(&count);
	require_eq(count, 0);
	ibv_free_device_list(list);
}
