/* --quirks and --faults, for the soft device. */
#include <string.h>

#include "tools/stress/fabric.h"

#define STEPS_PER_FAULT 2000

void faults_list_quirks(FILE *to)
{
	const struct ibal_soft_word *word;

	for (unsigned i = 0; (word = ibal_soft_get_word(i)); i++)
		if (word->kind != IBAL_SOFT_WORD_SETTING)
			(void)fprintf(to, "  %-19s%s\n", word->name, word->help);
}

const char *faults_device_name(void)
{
	static char name[1024];
	const char *base = world.info.name;

	/* The device is first opened without options, to find out whether it is soft. */
	if (!(world.info.features & IBAL_DEV_SOFT) || !(options.quirks || options.faults))
		return options.device;
	if (options.device)
		base = options.device;
	if ((size_t)snprintf(name, sizeof(name), "%s%c%s%sseed=%u", base,
			     strchr(base, ':') ? ',' : ':', options.quirks ? options.quirks : "",
			     options.quirks ? "," : "", (unsigned)random_next()) >= sizeof(name))
		refuse("--quirks is too long");
	return name;
}

void faults_begin(void)
{
	if (options.faults)
		expect(ibal_soft_fail_randomly(world.dev, 100U << random_below(6)), 0,
		       "ibal_soft_fail_randomly");
}

static void count(int result, const char *call)
{
	if (result != -ENOTCONN && succeeded(result, call))
		tally(TALLY_FAULTS, 1);
}

static void cut(struct node *node)
{
	count(ibal_soft_cut(node->handle.qp), "ibal_soft_cut");
}

static void raise_on_qp(struct node *node)
{
	count(ibal_soft_raise(node->handle.obj,
			      one_in(2) ? IBV_EVENT_QP_FATAL : IBV_EVENT_COMM_EST),
	      "ibal_soft_raise");
}

static void hold_entries(struct node *node)
{
	count(ibal_soft_hold_cq(node->handle.cq), "ibal_soft_hold_cq");
	for (unsigned i = random_below(32); i; i--)
		send_something();
	succeeded(ibal_soft_release_cq(node->handle.cq), "ibal_soft_release_cq");
}

void faults_step(void)
{
	if (!one_in(STEPS_PER_FAULT))
		return;
	switch (random_below(4)) {
	case 0:
		table_with(&qps, cut);
		break;
	case 1:
		table_with(&qps, raise_on_qp);
		break;
	case 2:
		/*
		 * Use a pin: under a mere reference, the release would fail if the CQ were
		 * destroyed meanwhile.
		 */
		node_with_pin(table_pick(&cqs), hold_entries);
		break;
	default:
		count(ibal_soft_raise(world.dev.obj, IBV_EVENT_GID_CHANGE), "ibal_soft_raise");
	}
}

bool faults_end(void)
{
	struct ibal_soft_info info;

	if (!options.faults)
		return false;
	expect(ibal_soft_get_info(world.dev, &info), 0, "ibal_soft_get_info");
	tally(TALLY_FAULTS, info.faults);
	if (!one_in(4) || (world.scenario->flags & KEEPS_ITS_DEVICE))
		return false;
	count(ibal_soft_unplug(world.dev), "ibal_soft_unplug");
	return true;
}
