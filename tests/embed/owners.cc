// <ibal/ibal.hpp>: owners, pins and references.
#undef NDEBUG
#include <ibal/ibal.hpp>

#include "exchange.h"

#include <cassert>
#include <cerrno>
#include <thread>
#include <vector>

struct conn {
	int sent = 0;
};

static_assert(!std::is_copy_constructible_v<ibal::owner<ibal_qp_t>>);
static_assert(!std::is_copy_constructible_v<ibal::ref<conn>>);
static_assert(!std::is_move_constructible_v<ibal::pin<conn>>);
static_assert(sizeof(ibal::owner<ibal_qp_t>) == sizeof(ibal_qp_t));

// Members may be declared in any order, since objects may be destroyed in any order.
struct fabric {
	ibal::owner<ibal_t> al;
	ibal::owner<ibal_cq_t> cq;
	ibal::owner<ibal_pd_t> pd;
	ibal::owner<ibal_dev_t> dev;

	fabric()
	{
		must(ibal_open(nullptr, al.out()));
		must(ibal_dev_open(al.get(), "soft", nullptr, dev.out()));
		must(ibal_pd_create(dev.get(), nullptr, pd.out()));
		must(ibal_cq_create(dev.get(), nullptr, cq.out()));
	}

	// The QP owns its context, which has to outlive the owner of the QP.
	ibal::owner<ibal_qp_t> add_qp() const
	{
		ibal::owner<ibal_qp_t> qp;
		ibal_qp_attr attr = {};

		attr.obj.context = new conn;
		attr.obj.on_destroyed = [](void *context) { delete static_cast<conn *>(context); };
		attr.send_cq = cq.get();
		must(ibal_qp_create(pd.get(), &attr, qp.out()));
		return qp;
	}
};

static bool is_live(ibal_obj_t obj)
{
	return static_cast<bool>(ibal::pin(obj));
}

static void an_owner_destroys_only_what_it_still_has(const fabric &net)
{
	std::vector<ibal::owner<ibal_qp_t>> qps;
	ibal::owner<ibal_obj_t> plain;

	qps.push_back(net.add_qp());
	qps.push_back(net.add_qp());
	const ibal_obj_t first = qps[0].obj(), second = qps[1].obj();
	assert(is_live(first) && is_live(second));
	qps.erase(qps.begin());
	assert(!is_live(first) && is_live(second));

	plain.reset(qps[0].release().obj);
	assert(plain && !qps[0]);
	qps.clear();
	assert(is_live(second));
	const int err = ibal_obj_create(first, nullptr, plain.out());
	assert(err == -ESTALE && !plain && !is_live(second));
}

static void pins_and_references_keep_the_context_until_they_end(const fabric &net)
{
	ibal::owner qp = net.add_qp();
	const ibal_obj_t obj = qp.obj();
	ibal::ref<conn> held(obj);

	held = ibal::ref<conn>(obj);
	if (const ibal::pin<conn> pinned{ obj }) {
		qp.reset();
		pinned->sent++;
	}
	assert(!ibal::ref(obj) && !ibal::pin(obj).get());
	int err = ibal_destroy_wait(obj, 10);
	assert(err == -ETIMEDOUT);
	std::thread([moved = std::move(held)] { assert(moved->sent == 1); }).join();
	err = ibal_destroy_wait(obj, 5000);
	assert(err == 0);
}

static void an_owner_that_cannot_close_its_instance_destroys_it()
{
	fabric net;
	const ibal_t al = net.al.get();

	if (const ibal::pin pinned{ net.pd.obj() })
		net.al.reset();
	assert(!is_live(al.obj));
	must(ibal_close(al, 5000));
}

int main()
{
	ibal_t al;

	{
		const fabric net;

		al = net.al.get();
		an_owner_destroys_only_what_it_still_has(net);
		pins_and_references_keep_the_context_until_they_end(net);
	}
	assert(ibal_fd(al) == -ESTALE);
	an_owner_that_cannot_close_its_instance_destroys_it();
}
