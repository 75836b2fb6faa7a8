#include "al/verbs/pd.h"

static int teardown(void *state)
{
	const struct pd *pd = state;

	if (!pd->native || pd->adopted)
		return 0;
	return ibal__dev_destroyed(pd->dev, dev_provider(pd->dev)->dealloc_pd(pd->native),
				   "free the PD");
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	ibal_dump_number(dumper, "adopted", ((const struct pd *)state)->adopted);
}

const struct ibal_class ibal__pd_class = {
	.name = "pd",
	.size = sizeof(struct pd),
	.teardown = teardown,
	.dump = dump,
};

static int set_native(struct pd *pd, struct ibv_pd *adopted)
{
	struct dev *dev = pd->dev;
	int err = ibal__dev_check(dev);

	if (err)
		return err;
	if (!adopted)
		return ibal__dev_result(dev,
					dev_provider(dev)->alloc_pd(&dev->adapter, &pd->native),
					"allocate a PD");
	if (adopted->context != dev->adapter.context)
		return ibal_set_error(
			-EXDEV,
			"cannot adopt the PD: it does not belong to the context of %s (adopt its own context)",
			ibal_obj_name(dev));
	pd->adopted = true;
	pd->native = adopted;
	return 0;
}

static int make(ibal_dev_t dev, struct ibv_pd *adopted, const struct ibal_obj_attr *attr,
		ibal_pd_t *handle)
{
	void *state, *parent;
	struct pd *pd;
	int err =
		ibal__child_new(&ibal__pd_class, dev.obj, &ibal__dev_class, attr, &state, &parent);

	if (err)
		return err;
	pd = state;
	pd->dev = parent;
	return ibal__child_finish(pd, set_native(pd, adopted), &handle->obj);
}

int ibal_pd_create(ibal_dev_t dev, const struct ibal_obj_attr *attr, ibal_pd_t *pd)
{
	return pd ? make(dev, NULL, attr, pd) : ibal__fail_null("ibal_pd_create", "pd");
}

int ibal_pd_adopt(ibal_dev_t dev, struct ibv_pd *native, const struct ibal_obj_attr *attr,
		  ibal_pd_t *pd)
{
	if (!native || !pd)
		return ibal__fail_null("ibal_pd_adopt", native ? "pd" : "native");
	return make(dev, native, attr, pd);
}

static int fill_dev(void *state, void *to)
{
	((ibal_dev_t *)to)->obj = ibal_obj_handle(((const struct pd *)state)->dev);
	return 0;
}

int ibal_pd_get_dev(ibal_pd_t pd, ibal_dev_t *dev)
{
	return ibal__get(pd.obj, &ibal__pd_class, fill_dev, dev, "ibal_pd_get_dev", "dev");
}

struct ibv_pd *ibal_pd_native(ibal_pd_t pd)
{
	return ibal__native(pd.obj, &ibal__pd_class, offsetof(struct pd, native));
}
