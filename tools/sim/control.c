/* Starting the simulator in a process, and answering "ibal-sim --remove" and "--cut". */
#include <unistd.h>

#include "tools/sim/sim.h"

#define BACKLOG 16
#define RETRY_MS 10

/* It serves one caller at a time. */
struct control {
	int listener, caller;
	struct ibal_task task;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct control *control;

static uint32_t act(const struct control_request *request)
{
	uint32_t count;

	if (request->action == CONTROL_REMOVE) {
		cm_remove_device();
		device_remove();
		return 0;
	}
	count = device_cut(request->qp_num);
	cm_cut(request->qp_num);
	return count;
}

static void watch(struct control *self, int fd)
{
	if (ibal_task_watch(&self->task, fd, IBAL_TASK_READABLE))
		ibal_task_set_timer(&self->task, RETRY_MS);
}

static void serve(void *arg, unsigned reasons)
{
	struct control *self = arg;
	struct control_request request;
	ssize_t size = 0;

	(void)reasons;
	ibal_task_watch(&self->task, -1, 0);
	if (self->caller < 0)
		self->caller = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	if (self->caller < 0 && errno != EAGAIN) {
		ibal_task_set_timer(&self->task, RETRY_MS);
		return;
	}
	if (self->caller >= 0 && run_is_own_user(self->caller))
		size = recv(self->caller, &request, sizeof(request), 0);
	if (size == sizeof(request)) {
		const uint32_t answer = act(&request);

		send(self->caller, &answer, sizeof(answer), MSG_NOSIGNAL);
	}
	if (self->caller >= 0 && (size >= 0 || errno != EAGAIN)) {
		close(self->caller);
		self->caller = -1;
	}
	watch(self, self->caller >= 0 ? self->caller : self->listener);
}

static int listen_for_requests(void)
{
	static const struct ibal_class cls = { .name = "control", .size = sizeof(struct control) };
	const struct run_address address = run_address(&sim_run, CONTROL_PREFIX "%d", getpid());
	const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	struct control *self = NULL;
	ibal_obj_t handle;
	int err;

	if (fd < 0)
		return -errno;
	if (bind(fd, &address.any, address.size) || listen(fd, BACKLOG))
		err = -errno;
	else
		err = device_new_object(&cls, (void **)&self);
	if (!self) {
		close(fd);
		return err;
	}
	self->listener = fd;
	self->caller = -1;
	ibal_task_init(&self->task, self, 0, serve, self);
	watch(self, fd);
	control = self;
	return ibal_obj_commit(self, &handle);
}

static void before_fork(void)
{
	cm_lock();
	files_lock();
}

static void after_fork(void)
{
	files_unlock();
	cm_unlock();
}

/* The child is another host, with a device of its own if it opens one. */
static void after_fork_in_child(void)
{
	files_unlock();
	cm_forget_parent();
	cm_unlock();
	verbs_forget_parent();
	device_forget_parent();
	if (control)
		close(control->listener);
	control = NULL;
	pthread_mutex_init(&lock, NULL);
}

/*
 * At load time. If this waited for the first open, a fork already in progress could copy a lock
 * that the open holds.
 */
__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

int control_start(void)
{
	int err = 0;

	pthread_mutex_lock(&lock);
	if (!sim_adapter)
		err = device_start();
	if (!err && !control)
		err = listen_for_requests();
	pthread_mutex_unlock(&lock);
	return err;
}
