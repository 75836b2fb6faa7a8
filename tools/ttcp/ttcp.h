#ifndef TOOLS_TTCP_H
#define TOOLS_TTCP_H

#include "tools/endpoint.h"

struct ttcp {
	/* first, so that the endpoint's context pointer also points to this struct */
	struct endpoint endpoint;
	bool transmits, json;
	size_t length;
	uint64_t count; /* of buffers; 0 for a receiver that expects no particular number */
	unsigned outstanding;
	char format;

	unsigned char *buffers; /* operation i uses buffer i, and has id i */
	uint64_t posted, calls, bytes;
	uint64_t began, finished; /* by ibal_now() */
	bool at_end;
	char failure[640]; /* the first failure's message */
};

void ttcp_run(struct ttcp *ttcp);

/* ttcp_report.c */
void ttcp_show_progress(const struct ttcp *ttcp);
void ttcp_report(const struct ttcp *ttcp);

#endif
