#include "al/verbs/ah.h"

#include <arpa/inet.h>

static int teardown(void *state)
{
	struct ah *ah = state;
	struct dev *dev = ah->pd->dev;
	int err;

	if (!ah->info.native)
		return 0;
	err = ibal__keys_wait(&ah->sends, ah, dev->adapter.context, ah_key(ibal_obj_handle(ah)));
	if (err)
		return err;
	return ibal__dev_destroyed(dev, dev_provider(dev)->destroy_ah(ah->info.native),
				   "destroy the AH");
}

static void dump(void *state, struct ibal_dumper *dumper)
{
	const struct ibv_ah_attr *path = &((const struct ah *)state)->info.path;
	char gid[INET6_ADDRSTRLEN];

	if (path->is_global)
		ibal_dump_string(dumper, "gid",
				 inet_ntop(AF_INET6, &path->grh.dgid, gid, sizeof(gid)));
	else
		ibal_dump_number(dumper, "lid", path->dlid);
}

const struct ibal_class ibal__ah_class = {
	.name = "ah",
	.size = sizeof(struct ah),
	.teardown = teardown,
	.dump = dump,
};

static int create_native(struct ah *ah)
{
	struct ibv_ah_attr *path = &ah->info.path;
	struct dev *dev = ah->pd->dev;
	int err = ibal__dev_check_unreliable(dev, "address handles");

	if (!path->port_num)
		path->port_num = 1;
	if (!err)
		err = ibal__dev_check_port(dev, path->port_num);
	if (err)
		return err;
	if (sizeof(struct ibv_ah *) < sizeof(ibal_obj_t))
		return ibal_set_error(-EOPNOTSUPP, "address handles need 64-bit pointers");
	err = dev_provider(dev)->create_ah(ah->pd->native, path, &ah->info.native);
	if (err == -EINVAL)
		return ibal_set_error(
			err,
			"%s refuses the path (is_global %u, sgid_index %u): on Ethernet it must be global, from a GID that port %u has",
			dev_name(dev), path->is_global, path->grh.sgid_index, path->port_num);
	return ibal__dev_result(dev, err, "create an AH");
}

int ibal__ah_create(ibal_pd_t pd, const struct ibal_obj_attr *attr, const struct ibal_ah_info *info,
		    ibal_ah_t *handle)
{
	void *state, *parent;
	struct ah *ah;
	const int err =
		ibal__child_new(&ibal__ah_class, pd.obj, &ibal__pd_class, attr, &state, &parent);

	if (err)
		return err;
	ah = state;
	ah->pd = parent;
	ah->info = *info;
	return ibal__child_finish(ah, create_native(ah), &handle->obj);
}

int ibal_ah_create(ibal_pd_t pd, const struct ibal_ah_attr *attr, ibal_ah_t *ah)
{
	if (!attr || !ah)
		return ibal__fail_null("ibal_ah_create", attr ? "ah" : "attr");
	return ibal__ah_create(pd, &attr->obj, &(struct ibal_ah_info){ .path = attr->path }, ah);
}

static int fill_info(void *state, void *to)
{
	*(struct ibal_ah_info *)to = ((const struct ah *)state)->info;
	return 0;
}

int ibal_ah_get_info(ibal_ah_t ah, struct ibal_ah_info *info)
{
	return ibal__get(ah.obj, &ibal__ah_class, fill_info, info, "ibal_ah_get_info", "info");
}

/* What a request has in wr.ud.ah. */
static struct ibv_ah *as_pointer(ibal_obj_t ah)
{
	return (struct ibv_ah *)(uintptr_t)ah;
}

static int fill_wr(void *state, void *to)
{
	const struct ah *ah = state;
	struct ibv_send_wr *wr = to;

	wr->wr.ud.ah = as_pointer(ibal_obj_handle(ah));
	wr->wr.ud.remote_qpn = ah->info.remote_qpn;
	wr->wr.ud.remote_qkey = ah->info.remote_qkey;
	return 0;
}

int ibal_ah_fill_wr(ibal_ah_t ah, struct ibv_send_wr *wr)
{
	return ibal__get(ah.obj, &ibal__ah_class, fill_wr, wr, "ibal_ah_fill_wr", "wr");
}

struct ibv_ah *ibal_ah_native(ibal_ah_t ah)
{
	if (!ibal__native(ah.obj, &ibal__ah_class, offsetof(struct ah, info.native)))
		return NULL;
	return as_pointer(ah.obj);
}
