#!/bin/bash
# Lost packets, slow closes and changed credentials under rdma_cm.
status=0

# rxe0 hands its packets straight back to itself, so those that are to be lost cross a veth pair.
ip link add near type veth peer name far
for end in near:1 far:2; do
	name=${end%:*}
	echo 1 >"/proc/sys/net/ipv4/conf/$name/accept_local"
	ip address add "198.18.0.${end#*:}/24" dev "$name"
	ip link set "$name" up
	rdma link add "rxe_$name" type rxe netdev "$name"
done
# A rule can drop packets to a local address only if it comes before the table of those.
ip rule add pref 2 lookup local
ip rule del pref 0
export IBAL_TEST_FAR_DEVICE=rxe_far IBAL_TEST_FAR_ADDRESS=198.18.0.2
export IBAL_TEST_CUT='ip rule add pref 1 ipproto 17 dport 4791 iif near blackhole &&
	ip rule add pref 1 ipproto 17 dport 4791 iif far blackhole'
export IBAL_TEST_MEND='ip rule flush pref 1'

# on DEVICE ADDRESS TEST...
on() {
	IBAL_DEVICE=$1 IBAL_TEST_ADDRESS=$2 tests/host/cm_mishaps "${@:3}" |
		sed -E "s/^(PASS|FAIL|SKIP): /&$1: /"
	((PIPESTATUS[0] == 0))
}

on siw0 198.51.100.1 '*iwarp*' '*cxgb4*' '*credentials*' &
on rxe_near 198.18.0.1 '*disconnect*' || status=1
$IBAL_TEST_MEND
on rxe0 192.0.2.1 '-*iwarp*' '-*cxgb4*' '-*disconnect*' -failover || status=1
wait $! || status=1

ip rule add pref 0 lookup local
ip rule del pref 2
rdma link del rxe_near
rdma link del rxe_far
ip link del near
exit $status
