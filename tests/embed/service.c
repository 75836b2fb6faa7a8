/* A dispatcher thread with a name and a CPU of its own, a timer, and a log that is turned up. */
#include "exchange.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

struct service {
	ibal_t al;
	void *state; /* of its object, to log under that name */
	int ticks;
	sem_t done;
};

/* Takes the first of the CPUs that the process may use. */
static void place_thread(unsigned index, void *context)
{
	cpu_set_t cpus;
	char name[16];
	int cpu = 0;

	(void)context;
	snprintf(name, sizeof(name), "rdma-%u", index);
	pthread_setname_np(pthread_self(), name);
	sched_getaffinity(0, sizeof(cpus), &cpus);
	while (!CPU_ISSET(cpu, &cpus))
		cpu++;
	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
}

static void print_line(enum ibal_log_level level, const char *line, void *context)
{
	(void)level;
	(void)context;
	printf("log: %s\n", line);
}

static int tick(ibal_obj_t obj, void *context)
{
	struct service *service = context;
	cpu_set_t cpus;
	char name[16];

	(void)obj;
	pthread_getname_np(pthread_self(), name, sizeof(name));
	sched_getaffinity(0, sizeof(cpus), &cpus);
	printf("tick %d on %s, which may use %d CPU\n", ++service->ticks, name, CPU_COUNT(&cpus));
	ibal_log(service->state, IBAL_LOG_INFO, "tick %d", service->ticks);
	if (service->ticks == 1) {
		must(ibal_set_log_level(service->al, IBAL_LOG_INFO));
		return 1;
	}
	sem_post(&service->done);
	return 60000; /* the close ends it */
}

int main(void)
{
	static const struct ibal_class cls = { .name = "service" };
	const struct ibal_attr attr = {
		.threads = 1,
		.on_thread_start = place_thread,
		.on_log = print_line,
	};
	struct service service = { 0 };
	const struct ibal_obj_attr named = { .context = &service, .name = "demo" };
	ibal_obj_t obj;

	sem_init(&service.done, 0, 0);
	must(ibal_open(&attr, &service.al));
	must(ibal_obj_new(&cls, &service.al.obj, 1, &named, &service.state));
	must(ibal_obj_commit(service.state, &obj));
	must(ibal_timer_start(obj, 1, tick, NULL));
	sem_wait(&service.done);
	must(ibal_close(service.al, -1));
	return 0;
}
