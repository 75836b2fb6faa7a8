/* A watch for devices, which writes what it hears as text: "+rxe0 -rxe0 ". */
#ifndef TESTS_CONTRACT_NEWS_H
#define TESTS_CONTRACT_NEWS_H

#include "tests/support/rig.h"

#include <stdlib.h>
#include <string.h>

struct news {
	struct watch watch;
	char text[4096];
	void (*on_change)(struct news *news, const char *name, bool present);
};

static inline void note_change(ibal_obj_t watch, const struct ibal_dev_info *info, bool present,
			       void *context)
{
	struct news *news = context;
	const size_t used = strlen(news->text);

	rig_check_live(&news->watch, "on_change");
	require_eq(watch, news->watch.obj);
	snprintf(news->text + used, sizeof(news->text) - used, "%c%s ", present ? '+' : '-',
		 info->name);
	if (news->on_change)
		news->on_change(news, info->name, present);
}

static inline struct news *news_open(struct rig *rig)
{
	struct ibal_dev_watch_attr attr = { .on_change = note_change };
	struct news *news = rig_watch(rig, sizeof(*news), &attr.obj);

	require_ok(ibal_dev_watch(rig->al, &attr, &news->watch.obj));
	return news;
}

/* Requires that this, and no more, has been heard since the last call. NULL: anything. */
static inline void require_news(struct news *news, const char *text)
{
	while (strlen(news->text) < (text ? strlen(text) : 1))
		rig_step();
	rig_settle();
	require_msg(!text || !strcmp(news->text, text), "heard \"%s\", and not \"%s\"", news->text,
		    text);
	news->text[0] = '\0';
}

#endif
