/* Memberships of multicast groups. */
#include "tests/contract/datagram_rig.h"

#include <arpa/inet.h>
#include <unistd.h>

struct member {
	struct watch watch;
	ibal_mcast_t mcast;
};

/* A group reaches every process of the machine, so each test has its own. */
static struct sockaddr_in own_group(void)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_addr.s_addr = htonl(239U << 24 | (uint32_t)getpid()) };
}

static struct member *join_with(struct end *end, struct ibal_mcast_attr attr)
{
	struct rig *rig = end->watch.rig;
	struct member *member = rig_watch(rig, sizeof(*member), &attr.obj);
	struct ibv_port_attr port;

	require_ok(ibal_dev_query_port(rig->dev, 1, &port));
	if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
		test_skip("a group on InfiniBand needs the subnet manager");
	require_ok(ibal_mcast_join(end->qp, &attr, &member->mcast));
	member->watch.obj = member->mcast.obj;
	return member;
}

static struct member *join(struct end *end)
{
	const struct sockaddr_in group = own_group();

	return join_with(end, (struct ibal_mcast_attr){ .address = (const void *)&group });
}

static struct target *target_of_group(struct end *from, const struct member *member)
{
	struct ibal_qp_addr addr;

	require_ok(ibal_mcast_get_addr(member->mcast, &addr));
	return target_at(from, &addr);
}

TEST(members_by_ip_address_and_by_gid_each_get_a_multicast_and_can_answer)
{
	const struct sockaddr_in group = own_group();
	struct rig *rig = rig_open(NULL), *other = rig_open(NULL);
	struct end *sender = ud_qp(rig, NULL), *a = ud_qp(rig, NULL), *b = ud_qp(other, NULL);
	struct ibal_mcast_attr by_gid = { .gid.raw = { [10] = 0xff, 0xff } };
	const struct target *target = target_of_group(sender, join(a));
	char *dump = rig_dump(a->qp.obj, IBAL_DUMP_TEXT);

	require_contains(dump, "::ffff:239.");
	free(dump);
	memcpy(&by_gid.gid.raw[12], &group.sin_addr, sizeof(group.sin_addr));
	join_with(b, by_gid);
	require_ok(end_recv(a, 64));
	ud_exchange(sender, target, b);
	require_datagram(a, 0, sender, 8);
	ud_exchange(b, target_of_sender(b, 0), sender);
	rig_close(other);
	rig_close(rig);
}

TEST(a_qp_leaves_a_group_with_its_last_membership)
{
	struct rig *rig = rig_open(NULL);
	struct end *sender = ud_qp(rig, NULL), *leaver = ud_qp(rig, NULL),
		   *stayer = ud_qp(rig, NULL);
	struct member *first = join(leaver), *second;
	const struct target *target = target_of_group(sender, first);

	/* The first is still attached when the second joins. */
	require_ok(ibal_destroy(first->mcast.obj));
	second = join(leaver);
	await_destroyed(&first->watch);
	ud_exchange(sender, target, leaver);

	join(stayer);
	rig_destroy(&second->watch);
	require_ok(end_recv(leaver, 64));
	ud_exchange(sender, target, stayer);
	require_ok(ud_send(sender, target_of(sender, leaver), 3));
	require_datagram(leaver, 1, sender, 3);
	rig_close(rig);
}

TEST(destroying_a_qp_leaves_its_groups_first)
{
	struct rig *rig = rig_open(NULL);
	struct end *end = ud_qp(rig, NULL);
	struct member *member = join(end);

	post_recvs(end, 2);
	rig_destroy(&end->watch);
	require(member->watch.destroyed && member->watch.destroyed < end->watch.destroyed);
	require_eq(count_logged(rig, "cannot"), 0);
	rig_close(rig);
}

TEST(only_a_ud_qp_joins_and_only_a_multicast_address)
{
	struct sockaddr_in group = own_group();
	struct ibal_mcast_attr attr = { .address = (const void *)&group };
	struct rig *rig = rig_open(NULL);
	struct end *end = ud_qp(rig, NULL);
	ibal_mcast_t mcast;

	join(end);
	require_fails(ibal_mcast_join(rig_qp(rig, NULL)->qp, &attr, &mcast), EOPNOTSUPP);
	group.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	require_fails(ibal_mcast_join(end->qp, &attr, &mcast), EINVAL);
	require_contains(ibal_last_error(), "not a multicast address");
	attr.address = NULL;
	require_fails(ibal_mcast_join(end->qp, &attr, &mcast), EINVAL);
	require_fails(ibal_mcast_join(end->qp, NULL, &mcast), EINVAL);
	rig_close(rig);
}

TEST(a_lost_device_ends_a_ud_qp_and_its_ahs_and_memberships_still_go)
{
	struct rig *rig = rig_open_device("soft:eio-unplug", NULL);
	struct end *end = ud_qp(rig, NULL);
	struct member *member = join(end);
	struct target *target = target_of_group(end, member);

	post_recvs(end, 2);
	require_ok(ibal_soft_unplug(rig->dev));
	require_eq(await_event(&end->watch, IBAL_EVENT_DISCONNECTED)->event.status, -ENODEV);
	rig_destroy(&member->watch);
	rig_destroy(&target->watch);
	rig_close(rig);
}
