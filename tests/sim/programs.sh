#!/bin/bash
# Programs of other projects, unmodified. The whole script is one run.
[ -n "${IBAL_SIM_RUN-}" ] || exec ./ibal-sim bash "$0"
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

is_in_use() {
	grep -qs "^[^:]*: [0-9A-F]*:$(printf %04X "$1") $2" /proc/net/tcp /proc/net/tcp6
}

# Some of the programs swap addresses over TCP, whose ports are the machine's.
choose_port() {
	until port=$((20000 + RANDOM % 10000)) && ! is_in_use "$port" ''; do :; done
}

listens() {
	is_in_use "$port" '[0-9A-F:]* 0A' ||
		grep -q "ibal-sim-0*${IBAL_SIM_RUN%%:*}-cm-[0-9a-f]*-$port-" /proc/net/unix
}

# serve COMMAND...
serve() {
	timeout -k 5 60 "$@" &
	await "$1" listens
}

# call COMMAND...: both it and the server must succeed.
call() {
	timeout -k 5 60 "$@"
	wait $!
}

# pair PROGRAM OPTION...: for those whose client differs only by the host.
pair() {
	choose_port
	serve "$@" -p "$port"
	call "$@" -p "$port" 127.0.0.1
}

ibv_devinfo_shows_one_active_roce_device() {
	ibv_devinfo -v | tee "$tmp/out"
	[ "$(grep -c hca_id "$tmp/out")" = 1 ]
	grep PORT_ACTIVE "$tmp/out"
	grep 'GID\[ *1\].*::ffff:127\..*RoCE v2' "$tmp/out"
}

ibv_rc_pingpong_polls() { pair ibv_rc_pingpong -g 0 -c -n 100; }
ibv_rc_pingpong_sleeps_on_events() { pair ibv_rc_pingpong -g 1 -c -e -n 100; }
ibv_rc_pingpong_posts_by_ibv_wr() { pair ibv_rc_pingpong -g 1 -c -N -n 100; }
ibv_uc_pingpong_passes() { pair ibv_uc_pingpong -g 1 -c -n 100; }
ibv_ud_pingpong_passes() { pair ibv_ud_pingpong -g 1 -c -n 100; }
ibv_srq_pingpong_passes() { pair ibv_srq_pingpong -g 1 -c -n 100; }

qps_of_two_runs_do_not_meet() {
	local index

	for index in 0 1; do
		choose_port
		serve ibv_rc_pingpong -g $index -e -p "$port"
		exits_with 1 ./ibal-sim timeout 60 ibv_rc_pingpong -g $index -e -p "$port" 127.0.0.1 \
			2>"$tmp/error"
		grep 'transport retry counter exceeded' "$tmp/error"
		kill $!
	done
}

rping_validates_its_data() {
	choose_port
	serve rping -s -p "$port" -C 20 -V
	call rping -c -a 127.0.0.1 -p "$port" -C 20 -V -v >"$tmp/out"
	grep 'rdma-ping-19:' "$tmp/out"
}

ucmatose_passes_with_several_connections_and_a_migration() {
	choose_port
	serve ucmatose -p "$port" -c 8 -m
	call ucmatose -p "$port" -c 8 -m -s 127.0.0.1
}

udaddy_finds_its_peer_by_rdma_cm() {
	port=7174
	serve udaddy
	call udaddy -s 127.0.0.1
}

# perftest_both_ways PROGRAM. With no -F, it would complain of the processor's frequency.
perftest_both_ways() {
	pair "$1" -F -n 100
	pair "$1" -F -n 100 -R
}

ib_send_bw_passes() { perftest_both_ways ib_send_bw; }
ib_send_lat_passes() { perftest_both_ways ib_send_lat; }
ib_write_bw_passes() { perftest_both_ways ib_write_bw; }
ib_write_lat_passes() { perftest_both_ways ib_write_lat; }
ib_read_bw_passes() { perftest_both_ways ib_read_bw; }
ib_read_lat_passes() { perftest_both_ways ib_read_lat; }
ib_atomic_bw_passes() { perftest_both_ways ib_atomic_bw; }
ib_atomic_lat_passes() { perftest_both_ways ib_atomic_lat; }

# Without rdma_cm, qperf addresses its peer by LID, which no RoCE device takes.
qperf_passes() {
	local tests=(rc_bw rc_lat rc_rdma_write_bw rc_rdma_read_lat rc_fetch_add_mr)

	choose_port
	serve qperf -lp "$port"
	timeout 60 qperf -lp "$port" -cm1 -t 1 127.0.0.1 "${tests[@]}" | tee "$tmp/out"
	(($(grep -Ec '^ +(bw|latency|msg_rate) += +[0-9.,]*[1-9]' "$tmp/out") == ${#tests[@]}))
}

fio_moves_its_data_by_each_verb() {
	local job=(fio --name=job --ioengine=rdma --bs=64k --size=4m) verb

	cd "$tmp"
	for verb in write read send; do
		choose_port
		# fio asks for no RNR retries, so the server must have a receive for all 64 sends.
		serve "${job[@]}" --iodepth=64 --port="$port" --rw=read
		call "${job[@]}" --iodepth=4 --port="$port" --rw=write --hostname=127.0.0.1 --verb=$verb >out
		grep 'WRITE:.*io=4096KiB' out
	done
}

run_tests ibv_devinfo_shows_one_active_roce_device ibv_rc_pingpong_polls \
	ibv_rc_pingpong_sleeps_on_events ibv_rc_pingpong_posts_by_ibv_wr ibv_uc_pingpong_passes \
	ibv_ud_pingpong_passes ibv_srq_pingpong_passes qps_of_two_runs_do_not_meet \
	rping_validates_its_data ucmatose_passes_with_several_connections_and_a_migration \
	udaddy_finds_its_peer_by_rdma_cm ib_send_bw_passes ib_send_lat_passes ib_write_bw_passes \
	ib_write_lat_passes ib_read_bw_passes ib_read_lat_passes ib_atomic_bw_passes \
	ib_atomic_lat_passes qperf_passes fio_moves_its_data_by_each_verb
