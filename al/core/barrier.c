#include "al/core/barrier.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

static int membarrier(int command)
{
	return syscall(SYS_membarrier, command, 0, 0) ? -errno : 0;
}

int ibal__barrier_register(void)
{
	return membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
}

int ibal__barrier_by_membarrier(void)
{
	return membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

#ifdef __x86_64__

#define PAGE_BYTES 4096
#define AMD_FEATURES_LEAF 0x80000008
#define AMD_HAS_INVLPGB (1U << 3)
#define HYPERVISOR_LEAF 0x40000000
#define HYPER_V_SIGNATURE 0x7263694dU

/* AMD's INVLPGB flushes other cores with no interrupt, and Hyper-V may use it for its guests. */
static bool tlb_flush_interrupts(void)
{
	unsigned a, b, c, d;

	if (__get_cpuid(AMD_FEATURES_LEAF, &a, &b, &c, &d) && b & AMD_HAS_INVLPGB)
		return false;
	__cpuid(HYPERVISOR_LEAF, a, b, c, d);
	return b != HYPER_V_SIGNATURE;
}

/*
 * To write-protect a page, the kernel interrupts every core that is running the process, and waits
 * until each has flushed its TLB. It skips that unless the page is resident.
 */
int ibal__barrier_by_page(void)
{
	static _Alignas(PAGE_BYTES) char page[PAGE_BYTES];
	static bool usable;

	usable = usable || tlb_flush_interrupts();
	if (!usable)
		return -EOPNOTSUPP;
	if (mprotect(page, sizeof(page), PROT_READ | PROT_WRITE))
		return -errno;
	*(volatile char *)page = 1;
	return mprotect(page, sizeof(page), PROT_READ) ? -errno : 0;
}

#else

/* Other processors can flush each other's TLBs with no interrupt. */
int ibal__barrier_by_page(void)
{
	return -EOPNOTSUPP;
}

#endif

/*
 * Runs the caller on each CPU in turn. Any thread that was running there has then been switched
 * out, and a context switch is a full fence. That also covers a thread that migrates meanwhile.
 */
int ibal__barrier_by_visits(const cpu_set_t *cpus)
{
	cpu_set_t home, one;
	int err = 0;

	if (sched_getaffinity(0, sizeof(home), &home))
		return -errno;
	for (size_t cpu = 0; cpu < CPU_SETSIZE && !err; cpu++) {
		if (!CPU_ISSET(cpu, cpus))
			continue;
		CPU_ZERO(&one);
		CPU_SET(cpu, &one);
		err = sched_setaffinity(0, sizeof(one), &one) ? -errno : 0;
	}
	sched_setaffinity(0, sizeof(home), &home);
	return err;
}
