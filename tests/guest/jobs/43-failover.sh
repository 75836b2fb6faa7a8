#!/bin/bash
# A bond that takes the hardware address of its new port, which makes rdma_cm raise ADDR_CHANGE.
status=0

for type in rxe siw; do
	ip -batch - <<-END
		link add pair type bond mode active-backup fail_over_mac active
		link add first master pair type dummy
		link add second master pair type dummy
		address add 198.18.1.1/24 dev pair
		link set pair up
		link set pair type bond active_slave first
	END
	rdma link add "${type}_pair" type "$type" netdev pair
	IBAL_DEVICE=${type}_pair IBAL_TEST_ADDRESS=198.18.1.1 \
		IBAL_TEST_FAIL_OVER='ip link set pair type bond active_slave second' \
		tests/host/cm_mishaps failover | sed -E "s/^(PASS|FAIL|SKIP): /&$type: /"
	((PIPESTATUS[0] == 0)) || status=1
	rdma link del "${type}_pair"
	for link in pair first second; do
		ip link del "$link"
	done
done
exit $status
