/* The list of scenarios, and which of them this device and these options can run. */
#include <string.h>

#include "tools/stress/stress.h"

struct scenario *scenarios;

void scenario_register(struct scenario *scenario)
{
	struct scenario **link = &scenarios;

	while (*link && strcmp((*link)->name, scenario->name) < 0)
		link = &(*link)->next;
	scenario->next = *link;
	*link = scenario;
}

static const char *obstacle(unsigned flags)
{
	bool has_address = options.address;

	if ((flags & NEEDS_SRQ) && !world.limits.max_srq)
		return "the device has no SRQs";
	if ((flags & NEEDS_DATAGRAMS) &&
	    (!world.limits.max_ah || world.info.transport == IBV_TRANSPORT_IWARP))
		return "the device has no UD QPs";
	if ((flags & NEEDS_WINDOWS) &&
	    (~world.info.features & (IBAL_DEV_INVALIDATE | IBAL_DEV_LINK)))
		return "the device has no memory windows, or cannot link";
	if ((flags & NEEDS_ADDRESS) && !has_address)
		return "needs --address";
	if ((flags & NEEDS_PAIRS) && !(world.info.features & IBAL_DEV_LINK) && !has_address)
		return "the device cannot link, so this needs --address";
	return NULL;
}

void scenarios_check_support(void)
{
	for (struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
		scenario->unsupported = obstacle(scenario->flags);
}

void take_action(const struct action *actions)
{
	unsigned total = 0, pick;

	for (const struct action *action = actions; action->weight; action++)
		total += action->weight;
	for (pick = random_below(total); pick >= actions->weight; actions++)
		pick -= actions->weight;
	actions->run();
}
