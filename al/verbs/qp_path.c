/* The limits and defaults of a QP's port and path. */
#include "al/verbs/qp.h"

#define KNOWN_FIELDS (((uint32_t)IBAL_PATH_PKEY_INDEX << 1) - 1)
#define DEFAULT_READ_DEPTH 16

/* iWARP has no partitions, and ignores the field as it does the retries. */
static int set_partition(struct qp *qp)
{
	struct ibv_port_attr port;
	int err;

	if (!(qp->path.set & IBAL_PATH_PKEY_INDEX) ||
	    qp->dev->adapter.info.transport == IBV_TRANSPORT_IWARP)
		qp->path.pkey_index = 0;
	if (!qp->path.pkey_index)
		return 0;
	err = ibal__dev_query_port(qp->dev, qp->port, &port);
	if (err || qp->path.pkey_index < port.pkey_tbl_len)
		return err;
	return ibal_set_error(-EINVAL, "path.pkey_index is %u, and port %u of %s has %u P_Keys",
			      qp->path.pkey_index, qp->port, dev_name(qp->dev), port.pkey_tbl_len);
}

int ibal__qp_set_path(struct qp *qp, uint8_t port, const struct ibal_path *path)
{
	const struct ibv_device_attr *limits = &qp->dev->limits;
	struct ibal_path *own = &qp->path;
	const struct {
		const char *name;
		uint8_t *value;
		uint32_t bit;
		int fallback, limit;
	} fields[] = {
		{ "gid_index", &own->gid_index, IBAL_PATH_GID_INDEX, 0, UINT8_MAX },
		{ "traffic_class", &own->traffic_class, IBAL_PATH_TRAFFIC_CLASS, 0, UINT8_MAX },
		{ "service_level", &own->service_level, IBAL_PATH_SERVICE_LEVEL, 0, 15 },
		{ "timeout", &own->timeout, IBAL_PATH_TIMEOUT, 14, 31 },
		{ "retry_count", &own->retry_count, IBAL_PATH_RETRY_COUNT, 7, 7 },
		{ "rnr_retry", &own->rnr_retry, IBAL_PATH_RNR_RETRY, 7, 7 },
		{ "initiator_depth", &own->initiator_depth, IBAL_PATH_INITIATOR_DEPTH,
		  DEFAULT_READ_DEPTH, limits->max_qp_init_rd_atom },
		{ "responder_resources", &own->responder_resources, IBAL_PATH_RESPONDER_RESOURCES,
		  DEFAULT_READ_DEPTH, limits->max_qp_rd_atom },
	};
	int err;

	*own = *path;
	if (own->set & ~KNOWN_FIELDS)
		return ibal_set_error(-EINVAL, "path.set has the unknown bits %#x",
				      own->set & ~KNOWN_FIELDS);
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		const int limit = fields[i].limit, fallback = fields[i].fallback;

		if (!(own->set & fields[i].bit))
			*fields[i].value = (uint8_t)(fallback < limit ? fallback : limit);
		else if (*fields[i].value > limit)
			return ibal_set_error(-EINVAL, "path.%s is %u, and the limit on %s is %d",
					      fields[i].name, *fields[i].value, dev_name(qp->dev),
					      limit);
	}
	if (!(own->set & IBAL_PATH_MTU))
		own->mtu = IBV_MTU_4096;
	else if (own->mtu < IBV_MTU_256 || own->mtu > IBV_MTU_4096)
		return ibal_set_error(-EINVAL, "path.mtu is %d, which is not a valid enum ibv_mtu",
				      (int)own->mtu);
	qp->port = port ? port : 1;
	err = ibal__dev_check_port(qp->dev, qp->port);
	return err ? err : set_partition(qp);
}
