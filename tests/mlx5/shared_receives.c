/* Short messages into an SRQ, which libmlx5 must not be left to copy out of their CQEs. */
#include "tests/mlx5/fixture.h"

static const char message[] = "fits in a CQE";

/* Whether the adapter places a message itself, and not the poll that follows. */
static bool is_placed_by_the_adapter(bool on_srq, bool single_threaded)
{
	struct rig *rig = model_rig();
	struct shared *shared = rig_srq(rig, NULL);
	struct buffer *buffer = rig_buffer(rig, 64);
	struct ibv_sge sge = buffer_sge(buffer, 0, 64);
	const struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibal_qp_attr attr = { .srq.obj = on_srq ? shared->srq.obj : 0 };
	struct end *end;
	bool placed;

	rig->queue = rig_cq(rig, &(struct ibal_cq_attr){ .single_threaded = single_threaded });
	end = rig_pair(rig, &attr).b;
	end->unchecked = true;
	require_ok(on_srq ? ibal_srq_post_recv(shared->srq, &wr) : ibal_qp_post_recv(end->qp, &wr));
	require(MODEL(model_deliver)(end->qp_num, message, sizeof(message)));
	placed = !is_zero(buffer->bytes, sizeof(message));
	require_eq(await_recv(end, 0)->wc.byte_len, sizeof(message));
	require_streq((const char *)buffer->bytes, message);
	rig_close(rig);
	return placed;
}

TEST(only_a_qp_with_its_own_receive_queue_gets_messages_in_its_cqes)
{
	for (int single_threaded = 0; single_threaded < 2; single_threaded++) {
		require(!is_placed_by_the_adapter(false, single_threaded));
		require(is_placed_by_the_adapter(true, single_threaded));
	}
}
