/* Whether a port can carry traffic, and which of its GIDs to use. Each call sets error text. */
#ifndef AL_VERBS_PORT_H
#define AL_VERBS_PORT_H

#include "al/verbs/dev.h"

struct port {
	struct dev *dev;
	uint8_t number;
	struct ibv_port_attr attr;
};

/* Queries the port. -ENETDOWN if it is not ready for traffic. */
int ibal__port_query(struct port *port, struct dev *dev, uint8_t number);
/* The GID at the path's gid_index, if it has one, or else the best. */
int ibal__port_choose_gid(const struct port *port, const struct ibal_path *path,
			  struct ibv_gid_entry *gid);
/* Updates the index of a GID that was chosen earlier. -EADDRNOTAVAIL if it has gone. */
int ibal__port_find_gid(const struct port *port, const struct ibal_path *path,
			struct ibv_gid_entry *gid);
/* Where the table has that GID, of RoCE v2 or else of an older type. It tries *index first. */
int ibal__port_index_of(const struct port *port, const union ibv_gid *gid, bool is_roce_v2,
			uint8_t *index);

#endif
