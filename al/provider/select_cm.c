/*
 * Picks a device's cm_provider. Only programs that connect link this file, and with it librdmacm.
 */
#include <errno.h>

#include "al/provider/cm_provider.h"

#ifdef HAVE_RDMACM

#include "al/provider/dlopen/dlopen.h"
#include "al/provider/rdmacm/rdmacm.h"

#define MISSING "librdmacm cannot be loaded: %s " LOAD_ADVICE

static int verbs_table(const struct adapter *adapter, const struct cm_provider **provider)
{
	const char *reason = WHY_MISSING(rdmacm);

	if (reason)
		return ibal_set_error(-EOPNOTSUPP, "%s cannot connect by address: " MISSING,
				      adapter->info.name, reason);
	*provider = &ibal__rdmacm_provider;
	return 0;
}

int ibal__cm_device_at(const union cm_address *local, char name[IBAL_DEV_NAME_MAX], uint8_t *port)
{
	const char *reason = WHY_MISSING(rdmacm);

	if (reason)
		return ibal_set_error(-EOPNOTSUPP, "cannot find the device of %s: " MISSING,
				      ibal__address_text(local).text, reason);
	return ibal__rdmacm_device_at(local, name, port);
}

#else

#define MISSING \
	"this library was built without librdmacm (configure it again without --without-rdmacm)"

static int verbs_table(const struct adapter *adapter, const struct cm_provider **provider)
{
	(void)provider;
	return ibal_set_error(-EOPNOTSUPP, "%s cannot connect by address: " MISSING,
			      adapter->info.name);
}

int ibal__cm_device_at(const union cm_address *local, char name[IBAL_DEV_NAME_MAX], uint8_t *port)
{
	(void)name;
	(void)port;
	return ibal_set_error(-EOPNOTSUPP, "cannot find the device of %s: " MISSING,
			      ibal__address_text(local).text);
}

#endif

int ibal__cm_provider_for(const struct adapter *adapter, const struct cm_provider **provider)
{
	if (adapter->provider != &ibal__soft_provider)
		return verbs_table(adapter, provider);
	*provider = &ibal__iwarp_provider;
	return 0;
}
