/* ibal-stress --check: finds the problems that a first run on an adapter would meet. */
#ifndef STRESS_CHECK_H
#define STRESS_CHECK_H

#include <arpa/inet.h>

#include "tools/stress/stress.h"

#define MESSAGE_SIZE 400

struct port_findings {
	uint8_t number;
	struct ibv_port_attr attr;
	char gid[INET6_ADDRSTRLEN]; /* empty if the library would choose none */
	int gid_index;		    /* negative if unknown */
	char gid_reason[MESSAGE_SIZE];
};

/* Each is a set of enum ibal_soft_quirk, whose names also describe real devices' behaviour. */
struct quirks {
	unsigned probed, shown;
	unsigned configured; /* those given in a soft device's name */
};

struct findings {
	struct findings *next;
	struct ibal_dev_info info;
	char error[MESSAGE_SIZE]; /* if the device cannot be used; the rest is then incomplete */
	unsigned port_count;
	struct port_findings *ports;
	bool limit_applies; /* the locked-memory limit */
	const char *fork_safety, *fork_reason;
	const char *loopback; /* "ok", "failed" or "not tried" */
	char loopback_reason[MESSAGE_SIZE];
	struct quirks quirks;
};

struct survey {
	struct findings *devices;
	uint64_t locked_memory_limit; /* UINT64_MAX if there is none */
	char *advice;		      /* lines, each of which says what to change */
};

/* What a probe works on. The instance has no thread. */
struct subject {
	ibal_t al;
	ibal_dev_t dev;
	ibal_pd_t pd;
	uint8_t port;
	/* the device's own address, with port 0; NULL if QPs are joined by ibal_qp_link() */
	const struct sockaddr *address;
};

static inline void quirk_record(struct quirks *quirks, enum ibal_soft_quirk quirk, bool shown)
{
	quirks->probed |= (unsigned)quirk;
	quirks->shown |= shown ? (unsigned)quirk : 0;
}

/* ---- probe.c: through the library ---- */

/*
 * Creates a QP with its own CQ; destroying the CQ destroys both. After an error, both handles are
 * still safe to destroy.
 */
int probe_create_qp(const struct subject *subject, struct ibal_qp_attr attr, ibal_cq_t *cq,
		    ibal_qp_t *qp);
void probe_objects(const struct subject *subject, struct findings *findings);
/* Sets findings->loopback, and probes further if that works. */
void probe_traffic(const struct subject *subject, struct findings *findings);

/* ---- probe_native.c: through libibverbs, for the quirks that the library hides ---- */

void probe_native(struct ibv_device *device, uint8_t port, struct quirks *quirks);

/* ---- print.c ---- */

void survey_print(const struct survey *survey);

#endif
