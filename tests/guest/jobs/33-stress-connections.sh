#!/bin/bash
# ibal-stress over connections on the kernel's devices, within one process and between two.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/ping.sh"

scenarios=connect-storm,reject,close-both,handshake,killed-peer,late,reconnect

# on_one_host DEVICE ADDRESS [OPTION...]
on_one_host() {
	./ibal-stress --seconds 5 --device "$1" --address "$2" "${@:3}"
}

# between LISTENING-DEVICE CONNECTING-DEVICE ADDRESS
between() {
	./ibal-stress --device "$1" --listen "$3:0" --threads 2 --seconds 3600 >"$tmp/server" 2>&1 &
	await "the listener" grep -qs 'listening on' "$tmp/server"
	./ibal-stress --device "$2" --connect "$(sed -n 's/.*listening on //p' "$tmp/server")" \
		--threads 2 --seconds 2
	kill $!
	wait $! || (($? == 3)) || fail "$(<"$tmp/server")"
}

connections_bear_stress_on_rxe() { on_one_host rxe0 192.0.2.1 --scenario $scenarios; }
every_scenario_bears_stress_on_siw() { on_one_host siw0 198.51.100.1; }
two_processes_bear_stress_on_rxe() { between rxe0 rxe0 192.0.2.1; }
the_soft_device_bears_stress_from_siw() { between soft siw0 198.51.100.1; }
siw_bears_stress_from_the_soft_device() { between siw0 soft 198.51.100.1; }

run_tests connections_bear_stress_on_rxe every_scenario_bears_stress_on_siw \
	two_processes_bear_stress_on_rxe the_soft_device_bears_stress_from_siw \
	siw_bears_stress_from_the_soft_device
