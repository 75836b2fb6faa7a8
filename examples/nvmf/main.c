/*
 * nvmf-target ADDRESS PORT [CORES]: an NVMe over Fabrics target; see README.md.
 *
 * Each core's thread handles the completions of its own CQ. The main thread runs the dispatcher,
 * and so the listener, the timers and all teardown.
 */
#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "queue.h"

#define BUDGET 64
#define REOPEN_MS 100
/* On iWARP a capsule that finds no buffer ends its connection, so every queue's are posted. */
#define MIN_POSTED (QUEUES_PER_CORE * QUEUE_DEPTH)
#define SRQ_DEPTH (MIN_POSTED + 16)

static struct sockaddr_storage address;
static int signal_fd, stop_fd;
static bool interrupted, lost;

static _Noreturn void die(const char *why)
{
	fprintf(stderr, "nvmf-target: %s\n", why);
	exit(EXIT_FAILURE);
}

static void *run_core(void *arg)
{
	const struct core *core = arg;
	struct pollfd fds[] = { { core->fd, POLLIN, 0 }, { stop_fd, POLLIN, 0 } };

	while (poll(fds, 2, -1) < 0 || !fds[1].revents)
		ibal_cq_process(core->cq, BUDGET);
	return NULL;
}

static int open_core(ibal_dev_t dev, ibal_pd_t pd, int vector, struct core *core)
{
	const struct ibal_cq_attr cq = { .mode = IBAL_CQ_MANUAL,
					 .comp_vector = vector,
					 .single_threaded = true };
	const struct ibal_srq_attr srq = { .cap = { .max_wr = SRQ_DEPTH, .max_sge = 2 } };
	const struct ibal_pool_attr pool = {
		.header_size = sizeof(struct nvme_command),
		.buffer_size = CAPSULE_DATA,
		.min_posted = MIN_POSTED,
		.buffers = MIN_POSTED + QUEUES_PER_CORE * TASKS_PER_QUEUE,
	};
	int err = ibal_cq_create(dev, &cq, &core->cq);

	if (!err)
		err = ibal_srq_create(pd, &srq, &core->srq);
	if (!err)
		err = ibal_pool_create(pd, &pool, &core->pool);
	if (!err)
		err = ibal_pool_attach_srq(core->pool, core->srq);
	if (!err)
		core->fd = ibal_cq_fd(core->cq);
	return core->fd < 0 ? core->fd : err;
}

static void on_device_event(ibal_obj_t dev, const struct ibal_event *event, void *context)
{
	(void)dev;
	(void)context;
	lost |= event->type == IBAL_EVENT_DEVICE_LOST;
}

/* It undoes nothing after an error: closing the instance does that. */
static int open_target(ibal_t al, struct target *target)
{
	const struct ibal_dev_attr device = { .on_event = on_device_event };
	const struct ibal_listener_attr listening = { .obj.context = target,
						      .address = (struct sockaddr *)&address,
						      .on_request = queue_accept };
	struct ibal_dev_info info;
	ibal_listener_t listener;
	ibal_dev_t dev;
	int err = ibal_dev_open(al, NULL, &device, &dev);

	if (!err)
		err = ibal_dev_get_info(dev, &info);
	if (err)
		return err;
	target->invalidates = info.features & IBAL_DEV_SEND_WITH_INV;
	err = ibal_listener_create(dev.obj, &listening, &listener);
	if (!err)
		err = ibal_listener_get_addr(listener, &address);
	if (!err)
		err = ibal_pd_create(dev, NULL, &target->pd);
	if (!err)
		err = register_sink(target->pd, 0, disk, sizeof(disk), &target->disk_lkey);
	for (unsigned i = 0; i < core_count && !err; i++)
		err = open_core(dev, target->pd, (int)i % info.comp_vectors, &target->cores[i]);
	return err;
}

static void take_signal(ibal_t al)
{
	struct signalfd_siginfo info;

	if (read(signal_fd, &info, sizeof(info)) != sizeof(info))
		return;
	if (info.ssi_signo == SIGUSR1)
		ibal_dump(al.obj, IBAL_DUMP_TEXT, stdout);
	else
		interrupted = true;
}

static void serve(ibal_t al, struct target *target)
{
	struct pollfd fds[] = { { ibal_fd(al), POLLIN, 0 }, { signal_fd, POLLIN, 0 } };
	eventfd_t stopped;

	for (unsigned i = 0; i < core_count; i++) {
		if (pthread_create(&target->cores[i].thread, NULL, run_core, &target->cores[i]))
			die("cannot start a thread");
	}
	/* IPv4 and IPv6 keep the port in the same place. */
	printf("listening on port %u\n", ntohs(((struct sockaddr_in *)&address)->sin_port));
	fflush(stdout);
	for (lost = false; !lost && !interrupted; ibal_progress(al, 0)) {
		if (poll(fds, 2, -1) > 0 && fds[1].revents)
			take_signal(al);
	}
	eventfd_write(stop_fd, 1);
	for (unsigned i = 0; i < core_count; i++)
		pthread_join(target->cores[i].thread, NULL);
	eventfd_read(stop_fd, &stopped);
}

static void parse_arguments(int argc, char **argv)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICHOST };
	struct addrinfo *found;
	char *rest = NULL;
	long cores = sysconf(_SC_NPROCESSORS_ONLN);

	if (argc < 3 || argc > 4 || getaddrinfo(argv[1], argv[2], &hints, &found))
		die("the arguments are an IP address, a port and, optionally, a number of cores");
	memcpy(&address, found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	if (argc == 4)
		cores = strtol(argv[3], &rest, 10);
	if (rest && (*rest || cores < 1 || cores > MAX_CORES))
		die("the number of cores must be from 1 to 63");
	core_count = cores < MAX_CORES ? (unsigned)cores : MAX_CORES;
}

int main(int argc, char **argv)
{
	bool has_served = false;
	sigset_t signals;

	parse_arguments(argc, argv);
	sigemptyset(&signals);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGUSR1);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	signal_fd = signalfd(-1, &signals, 0);
	stop_fd = eventfd(0, 0);
	if (signal_fd < 0 || stop_fd < 0)
		die(strerror(errno));

	/*
	 * The disk outlives the device. After a removal, keep trying to serve it again: a device
	 * can be back before its address is, so ibal_dev_watch() alone would not do.
	 */
	while (!interrupted) {
		struct target target = { 0 };
		ibal_t al;

		if (ibal_open(NULL, &al))
			die(ibal_last_error());
		if (!open_target(al, &target)) {
			has_served = true;
			serve(al, &target);
		} else if (!has_served) {
			die(ibal_last_error());
		} else if (poll(&(struct pollfd){ signal_fd, POLLIN, 0 }, 1, REOPEN_MS) > 0) {
			take_signal(al);
		}
		if (ibal_close(al, -1))
			die(ibal_last_error());
	}
	return EXIT_SUCCESS;
}
