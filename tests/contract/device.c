/* Listing, opening and querying devices, and what the getters say of each object. */
#include "tests/contract/common.h"

#define LIST_ROOM 64

TEST(the_listing_has_this_device_and_ends_with_the_soft_one)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_dev_info list[LIST_ROOM];
	int count = ibal_dev_list(list, LIST_ROOM), found = 0;

	require_ge(count, 1);
	require_le(count, LIST_ROOM);
	require_streq(list[count - 1].name, "soft");
	for (int i = 0; i < count; i++) {
		require_eq(!!(list[i].features & IBAL_DEV_SOFT), i == count - 1);
		/* Options may follow the soft device's name. */
		if (strcmp(list[i].name, rig->info.name) != 0 &&
		    !(list[i].features & rig->info.features & IBAL_DEV_SOFT))
			continue;
		found++;
		require_eq(list[i].guid, rig->info.guid);
		require_eq(list[i].numa_node, rig->info.numa_node);
		require_eq(list[i].features, rig->info.features & (IBAL_DEV_LINK | IBAL_DEV_SOFT));
	}
	require_eq(found, 1);
	rig_close(rig);
}

TEST(the_listing_stores_no_more_than_there_is_room_for)
{
	struct ibal_dev_info list[2] = { 0 };
	int count = ibal_dev_list(NULL, 0);

	require_ge(count, 1);
	require_eq(ibal_dev_list(list, 0), count);
	require(is_zero((uint8_t *)list, sizeof(list)));
	require_eq(ibal_dev_list(list, 1), count);
	require(list[0].name[0]);
	require(is_zero((uint8_t *)&list[1], sizeof(list[1])));
	require_fails(ibal_dev_list(NULL, 1), EINVAL);
	require_fails(ibal_dev_list(list, -1), EINVAL);
}

TEST(with_no_name_the_environment_chooses_the_device)
{
	struct rig *rig = rig_open(NULL);
	struct ibal_dev_info info;
	ibal_dev_t dev;

	require_eq(setenv("IBAL_DEVICE", rig_device_name(), 0), 0);
	require_ok(ibal_dev_open(rig->al, NULL, NULL, &dev));
	require_ok(ibal_dev_get_info(dev, &info));
	require_streq(info.name, rig->info.name);
	rig_close(rig);
}

TEST(the_soft_device_is_never_a_silent_fallback)
{
	struct ibal_dev_info first, info;
	ibal_dev_t dev;
	ibal_t al;

	require_eq(unsetenv("IBAL_DEVICE"), 0);
	require_ok(ibal_open(NULL, &al));
	if (ibal_dev_list(&first, 1) == 1) {
		require_fails(ibal_dev_open(al, NULL, NULL, &dev), ENODEV);
		require_contains(ibal_last_error(), "soft");
	} else {
		require_ok(ibal_dev_open(al, NULL, NULL, &dev));
		require_ok(ibal_dev_get_info(dev, &info));
		require_streq(info.name, first.name);
		require(!(info.features & IBAL_DEV_SOFT));
	}
	require_ok(ibal_close(al, -1));
}

TEST(an_unknown_device_is_named_in_the_error)
{
	struct rig *rig = rig_open(NULL);
	ibal_dev_t dev;

	require_fails(ibal_dev_open(rig->al, "nosuch7", NULL, &dev), ENODEV);
	require_contains(ibal_last_error(), "nosuch7");
	rig_close(rig);
}

TEST(a_device_reports_its_limits_and_its_ports)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_port_attr port;

	require_gt(rig->limits.max_qp_wr, 0);
	require_gt(rig->limits.max_sge, 0);
	require_gt(rig->limits.max_cqe, 0);
	require_ge(rig->limits.phys_port_cnt, 1);
	require_ok(ibal_dev_query_port(rig->dev, 1, &port));
	require_eq(port.state, IBV_PORT_ACTIVE);
	require_ge(port.active_mtu, IBV_MTU_256);
	require_fails(ibal_dev_query_port(rig->dev, rig->limits.phys_port_cnt + 1, &port), EINVAL);
	rig_close(rig);
}

TEST(getters_name_what_each_object_was_made_from)
{
	struct rig *rig = rig_open(NULL);
	struct queue *other = rig_cq(rig, &(struct ibal_cq_attr){ .mode = IBAL_CQ_MANUAL });
	struct shared *shared = rig_srq(rig, NULL);
	struct ibal_qp_attr attr = { .send_cq = rig->queue->cq,
				     .recv_cq = other->cq,
				     .srq = shared->srq };
	struct end *end = rig_qp(rig, &attr);
	struct ibal_qp_info info = qp_info(end);
	struct ibal_srq_info srq;
	ibal_dev_t dev;
	ibal_t al;

	require_ok(ibal_pd_get_dev(rig->pd, &dev));
	require_eq(dev.obj, rig->dev.obj);
	require_eq(cq_info(other).dev.obj, rig->dev.obj);
	require_eq(cq_info(other).mode, IBAL_CQ_MANUAL);
	require_ok(ibal_srq_get_info(shared->srq, &srq));
	require_eq(srq.pd.obj, rig->pd.obj);
	require_eq(info.dev.obj, rig->dev.obj);
	require_eq(info.pd.obj, rig->pd.obj);
	require_eq(info.send_cq.obj, rig->queue->cq.obj);
	require_eq(info.recv_cq.obj, other->cq.obj);
	require_eq(info.srq.obj, shared->srq.obj);
	require_eq(info.port, 1);
	require_ok(ibal_obj_get_instance(end->qp.obj, &al));
	require_eq(al.obj, rig->al.obj);
	rig_close(rig);
}

TEST(native_objects_agree_with_the_getters)
{
	struct rig *rig = rig_open(NULL);
	struct shared *shared = rig_srq(rig, NULL);
	struct end *end = rig_qp(rig, &(struct ibal_qp_attr){ .srq = shared->srq });
	const struct ibv_mr *mr = ibal_mr_native(rig->mem->mr);
	const struct ibv_qp *qp = ibal_qp_native(end->qp);
	uint32_t key;

	require(mr && qp && qp->context && qp->pd && qp->send_cq && qp->srq);
	require(qp->context == ibal_dev_native(rig->dev));
	require(qp->pd == ibal_pd_native(rig->pd));
	require(qp->send_cq == ibal_cq_native(rig->queue->cq));
	require(qp->srq == ibal_srq_native(shared->srq));
	require_eq(qp->qp_num, end->qp_num);
	require(mr->addr == rig->mem->bytes);
	require_eq(mr->length, RIG_MEM_SIZE);
	require_ok(ibal_mr_keys(rig->mem->mr, &key, NULL));
	require_eq(key, mr->lkey);
	require_ok(ibal_mr_keys(rig->mem->mr, NULL, &key));
	require_eq(key, mr->rkey);
	rig_close(rig);
}

TEST(each_opening_has_a_context_of_its_own)
{
	struct rig *one = rig_open(NULL), *two = rig_open(NULL);
	struct end *a = rig_qp(one, NULL), *b = rig_qp(two, NULL);

	require(ibal_dev_native(one->dev) != ibal_dev_native(two->dev));
	rig_join(a, b);
	rig_exchange(a, b);
	rig_exchange(b, a);
	rig_close(one);
	rig_close(two);
}

TEST(the_gid_table_can_be_read_entry_by_entry)
{
	struct rig *rig = rig_open(NULL);
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	unsigned filled = 0;

	require_ok(ibal_dev_query_port(rig->dev, 1, &port));
	for (uint32_t i = 0; i < (uint32_t)port.gid_tbl_len; i++) {
		const int err = ibal_dev_query_gid(rig->dev, 1, i, &entry);

		if (err == -ENODATA) {
			require_contains(ibal_last_error(), "is empty");
			continue;
		}
		require_ok(err);
		require_eq(entry.gid_index, i);
		require_eq(entry.port_num, 1);
		require(!is_zero(entry.gid.raw, sizeof(entry.gid.raw)));
		filled++;
	}
	require_gt(filled, 0);
	require_fails(ibal_dev_query_gid(rig->dev, 1, (uint32_t)port.gid_tbl_len, &entry), EINVAL);
	require_fails(ibal_dev_query_gid(rig->dev, 1, UINT32_MAX, &entry), EINVAL);
	require_fails(ibal_dev_query_gid(rig->dev, 0, 0, &entry), EINVAL);
	require_fails(ibal_dev_query_gid(rig->dev, 1, 0, NULL), EINVAL);
	rig_close(rig);
}

TEST(a_cq_can_use_each_completion_vector_that_the_device_reports)
{
	struct rig *rig = rig_open(NULL);
	const struct ibal_cq_attr past = { .comp_vector = rig->info.comp_vectors };
	const struct ibal_cq_attr last = { .comp_vector = past.comp_vector - 1 };
	ibal_cq_t cq;

	require_ge(rig->info.comp_vectors, 1);
	require_eq(cq_info(rig_cq(rig, &last)).comp_vector, last.comp_vector);
	require_fails(ibal_cq_create(rig->dev, &past, &cq), EINVAL);
	if (rig->info.features & IBAL_DEV_SOFT)
		require_eq(rig->info.numa_node, -1);
	rig_close(rig);
}
