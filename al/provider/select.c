/* The one place that knows which providers there are. */
#include <string.h>

#include "al/core/class_ext.h"
#include "al/provider/provider.h"
#include "al/provider/soft/parts.h"

const struct provider *const ibal__providers[PROVIDER_COUNT] = { &ibal__ibverbs_provider,
								 &ibal__soft_provider };

const struct provider *ibal__provider_for(const char *name)
{
	if (name && (strcmp(name, "soft") == 0 || strncmp(name, "soft:", strlen("soft:")) == 0))
		return &ibal__soft_provider;
	return &ibal__ibverbs_provider;
}

const struct provider *ibal__provider_of(const struct ibv_context *context)
{
	if (context->ops.poll_cq == ibal__soft_poll_cq)
		return &ibal__soft_provider;
	return &ibal__ibverbs_provider;
}

int ibal__providers_list(struct ibal_dev_info *list, int room)
{
	int count = ibal__ibverbs_provider.list(list, room);

	if (count < 0)
		return ibal_set_error(count, "cannot list the verbs devices: %s",
				      ibal__strerror(count));
	if (count >= room)
		return count + ibal__soft_provider.list(NULL, 0);
	return count + ibal__soft_provider.list(list + count, room - count);
}
