/* A program for machines with and without RDMA: it falls back on the soft device, and says why. */
#include "exchange.h"

int main(void)
{
	struct ibal_dev_info info;
	ibal_dev_t dev;
	ibal_t al;

	must(ibal_open(NULL, &al));
	printf("devices: %d\n", ibal_dev_list(NULL, 0));
	if (ibal_dev_open(al, NULL, NULL, &dev)) {
		printf("no adapter: %s\n", ibal_last_error());
		must(ibal_dev_open(al, "soft", NULL, &dev));
	}
	must(ibal_dev_get_info(dev, &info));
	printf("using %s\n", info.name);
	printf("status: %s\n", ibv_wc_status_str(IBV_WC_RETRY_EXC_ERR));
	exchange(al);
	must(ibal_close(al, -1));
	return 0;
}
