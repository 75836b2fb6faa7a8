// C++11: lambdas as callbacks, an object that owns its context, and an exception.
#include "exchange.h"

#include <memory>

static bool closes_after_an_exception()
{
	ibal_attr attr = {};
	ibal_t al;

	attr.obj.on_closing = [](void *) { throw 1; };
	must(ibal_open(&attr, &al));
	try {
		ibal_close(al, -1);
	} catch (int) {
		return ibal_close(al, 5000) == 0;
	}
	return false;
}

int main()
{
	auto shared = std::make_shared<int>();
	ibal_attr attr = {};
	ibal_dev_attr dev_attr = {};
	ibal_dev_t dev;
	ibal_t al;

	attr.threads = 1;
	dev_attr.obj.context = new std::shared_ptr<int>(shared);
	dev_attr.obj.on_destroyed = [](void *context) {
		delete static_cast<std::shared_ptr<int> *>(context);
	};
	must(ibal_open(&attr, &al));
	must(ibal_dev_open(al, "soft", &dev_attr, &dev));
	must(ibal_close(al, -1));
	return shared.use_count() == 1 && closes_after_an_exception() ? EXIT_SUCCESS : EXIT_FAILURE;
}
