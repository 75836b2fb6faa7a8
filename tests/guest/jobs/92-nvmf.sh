#!/bin/bash
# The kernel's nvme-rdma host uses the target of examples/nvmf, through one mishap after another.
# Each test has a device of its own, since it removes that.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/nvmf/target.sh"

is_live() { [ "$(<"$controller/state")" = live ]; }
is_not_live() { ! is_live; }
has_reconnected() { [[ $(dmesg) == *'Successfully reconnected'* ]]; }
is_gone() { [ ! -e "$controller" ]; }

find_disk() {
	disk=$(compgen -G '/dev/nvme*n1')
}

connect() {
	local options=transport=rdma,traddr=$address,trsvcid=$port,reconnect_delay=1 reply

	exec 4<>/dev/nvme-fabrics
	echo "$options,nqn=nqn.2026-01.org.example:libibal" >&4
	read -r reply <&4
	exec 4>&-
	reply=${reply%%,*}
	controller=/sys/class/nvme/nvme${reply#instance=}
	await "the disk" find_disk
}

write_new_data() {
	seed=$((${seed:-0} + 1))
	tests/nvmf/disk fill "$disk" $seed
}

verify() {
	tests/nvmf/disk check "$disk" "$seed"
}

start_load() {
	write_new_data
	: >"$tmp/load"
	tests/nvmf/disk load "$disk" "$seed" >>"$tmp/load" &
	load=$!
	await "the load" test -s "$tmp/load"
}

# The host repeats the commands that a reconnect has cut off, so the load sees no error.
end_load() {
	kill -TERM "$load"
	wait "$load"
	verify
}

# The load ends with an I/O error, and not with wrong data.
await_end_of_controller() {
	exits_with 3 wait "$load"
	await "the controller's end" is_gone
}

# A TCP reset, of which the host's driver has no warning.
kill_siw_connections() {
	ss -K -t dst "$address:$port"
}

# The target stands still until a command times out, and the host drops its QPs with the rest.
kill_rxe_connections() {
	local timeout=("$controller"/nvme*n1/queue/io_timeout)

	echo 200 >"${timeout[0]}"
	kill -STOP "$target"
	await "the host to give up" is_not_live
	kill -CONT "$target"
	echo 30000 >"${timeout[0]}"
}

# librdmacm keeps the devices that it has seen open for good, so those do not count.
descriptors() {
	find "/proc/$target/fd" -type l ! -lname '*uverbs*' ! -lname '*infinibandevent*' | wc -l
}

# From its first request onwards, a listener keeps one ready for the next.
has_descriptors() { (($(descriptors) <= $1 + 1)); }

# use_the_target TYPE ADDRESS [DEVICE]: the host's device, and the target's if that is another.
use_the_target() {
	local name=${1}8${3-} idle
	address=$2

	ip -batch - <<-END
		link add d$name type dummy
		address add $address/24 dev d$name
		link set d$name up
	END
	rdma link add "$name" type "$1" netdev "d$name"
	start_target "${3:-$name}" "$address"
	idle=$(descriptors)
	connect

	echo "a controller reset"
	start_load
	echo 1 >"$controller/reset_controller"
	end_load

	echo "a killed connection"
	start_load
	dmesg -C
	"kill_${1}_connections"
	await "the host to reconnect" has_reconnected
	end_load

	echo "a disconnect during I/O"
	start_load
	echo 1 >"$controller/delete_controller"
	await_end_of_controller
	await "the target to be idle" dump_is_idle
	await "the target to close its descriptors" has_descriptors "$idle"
	connect
	verify

	echo "a device removal"
	start_load
	rdma link delete "$name"
	await_end_of_controller
	rdma link add "$name" type "$1" netdev "d$name"
	[ -n "${3-}" ] || await "the target to listen again" listens
	connect
	verify

	echo 1 >"$controller/delete_controller"
	await "the target to close its descriptors" has_descriptors "$idle"
	stop_target
	rdma link delete "$name"
	ip link delete "d$name"
}

linux_uses_the_target_over_rxe() { use_the_target rxe 198.18.3.1; }
linux_uses_the_target_over_siw() { use_the_target siw 198.18.4.1; }
linux_on_siw_uses_the_target_on_the_soft_device() { use_the_target siw 198.18.5.1 soft; }

run_tests linux_uses_the_target_over_rxe linux_uses_the_target_over_siw \
	linux_on_siw_uses_the_target_on_the_soft_device
