#!/bin/bash
# ibal-cat and ibal-ttcp between two processes on the soft device.
. "${srcdir:?}/tests/support/test.sh"
. "$srcdir/tests/support/stream_tools.sh"

export IBAL_DEVICE=soft
host=$loopback

the_run_that_corrupted_sdp_delivers_20480000_exact_bytes() {
	sdp_run localhost soft soft
}

ttcp_moves_large_buffers_without_a_copy_and_reports_json() {
	zero_copy_run $host soft soft
	need jq jq
	jq -e .bytes_per_second "$tmp/received"
}

ttcp_checks_lengths_that_match_nothing() {
	serve /dev/null "$tmp/received" ./ibal-ttcp -r -l 4099 -a 3 -b 4K -f g -p 0 $host
	./ibal-ttcp -t -s -l 1001 -n 700 -a 50 -p "$port" $host
	wait "$server"
	grep '^ttcp-r: 700700 bytes .* Gbit/sec' "$tmp/received"
}

ttcp_fails_on_a_wrong_byte_and_tells_the_sender() {
	serve /dev/null "$tmp/received" ./ibal-ttcp -r --json -p 0 $host
	printf '\x15\x7c\x4aX' | exits_with 1 ./ibal-cat $host "$port"
	exits_with 1 wait "$server"
	grep '"ok": false, "error": "byte 3 is 0x58, and should be 0x7f"' "$tmp/received"
}

ttcp_fails_on_a_short_transfer_and_tells_the_sender() {
	serve /dev/null /dev/null ./ibal-ttcp -r -l 100 -n 3 -p 0 $host
	exits_with 1 ./ibal-ttcp -t -l 100 -n 2 -p "$port" $host
	exits_with 1 wait "$server"
	grep '200 bytes came, not 300' "$tmp/server"
}

ttcp_shows_progress_only_on_a_terminal() {
	need script bsdutils
	serve /dev/null /dev/null ./ibal-ttcp -r -p 0 $host
	script -qefc "./ibal-ttcp -t -n 1G -f M -p $port $host" "$tmp/screen" </dev/null >/dev/null &
	await "a progress line" grep -qsE '[0-9]+ bytes, 0%, [0-9.]+ MB/sec' "$tmp/screen"
	kill "$server"
	exits_with 1 wait $!
	exits_with 1 grep /sec "$tmp/server"
}

cat_copies_both_ways_at_once() {
	head -c 3000001 /dev/urandom >"$tmp/there"
	head -c 700001 /dev/urandom >"$tmp/back"
	serve "$tmp/back" "$tmp/got-there" ./ibal-cat -l $host 0
	./ibal-cat $host "$port" <"$tmp/there" >"$tmp/got-back"
	wait "$server"
	cmp "$tmp/there" "$tmp/got-there"
	cmp "$tmp/back" "$tmp/got-back"
}

cat_hears_an_answer_that_follows_the_end_of_its_input() {
	mkfifo "$tmp/question" "$tmp/answer"
	{ wc -c <"$tmp/question"; } >"$tmp/answer" &
	serve "$tmp/answer" "$tmp/question" ./ibal-cat -l $host 0
	[ "$(printf hello | ./ibal-cat $host "$port")" = 5 ]
	wait "$server"
}

# Random bytes, made faster than the kernel makes them.
noise() {
	head -c "$1" /dev/zero | openssl enc -aes-128-ctr -K "$key" -iv "$key"
}

# Stops several times, for long enough that the sender could get far ahead.
read_slowly() {
	for _ in 1 2 3; do
		sleep 0.3
		dd bs=1M count=1 iflag=fullblock status=none
	done
	cat
}

# bulk READER: a gigabyte in the release build. Tools inflate both the time and the memory.
bulk() {
	local size=1G key meter=(/usr/bin/time -f %M -a -o "$tmp/resident")

	need openssl openssl
	need /usr/bin/time time
	[ "${TEST_MODE:-check}" = check ] || { size=8M meter=(); }
	key=$(openssl rand -hex 16)
	mkfifo "$tmp/out"
	"$1" <"$tmp/out" | cksum >"$tmp/sum" &
	serve /dev/null "$tmp/out" "${meter[@]}" ./ibal-cat -l $host 0
	noise $size | "${meter[@]}" ./ibal-cat $host "$port"
	wait "$server"
	wait
	noise $size | cksum | cmp - "$tmp/sum"
	((${#meter[@]} == 0)) ||
		awk '{ print $1, "KiB" } $1 >= 32768 { big = 1 } END { exit big || NR != 2 }' "$tmp/resident"
}

cat_carries_bulk_with_the_same_checksum_in_under_32_mib() { bulk cat; }
cat_carries_bulk_to_a_slow_reader_in_under_32_mib() { bulk read_slowly; }

killing_either_cat_makes_the_other_fail() {
	kill_either_cat $host
}

both_cats_fail_if_the_output_cannot_be_written() {
	serve /dev/null /dev/full ./ibal-cat -l $host 0
	exits_with 1 ./ibal-cat $host "$port" </dev/zero
	exits_with 1 wait "$server"
	grep 'cannot write standard output: No space left' "$tmp/server"
}

# So few bytes fit in the window, and the receiver has nothing to send: only its receipt can tell.
a_short_transfer_to_a_full_disk_fails_at_both_ends() {
	for _ in {1..10}; do
		serve /dev/null /dev/full ./ibal-cat -l $host 0
		echo hello | exits_with 1 ./ibal-cat $host "$port"
		exits_with 1 wait "$server"
		echo hello >"$tmp/hello"
		serve "$tmp/hello" /dev/null ./ibal-cat -l $host 0
		exits_with 1 ./ibal-cat $host "$port" </dev/null >/dev/full
		exits_with 1 wait "$server"
	done
}

cat_exchanges_plain_bytes_with_any_other_stream() {
	serve /dev/null "$tmp/pattern" ./ibal-cat -l $host 0
	./ibal-ttcp -t -l 1000 -n 300 -p "$port" $host
	wait "$server"
	serve /dev/null /dev/null ./ibal-ttcp -r -l 1000 -n 300 -p 0 $host
	./ibal-cat $host "$port" <"$tmp/pattern"
	wait "$server"
}

a_listening_cat_turns_a_stranger_away_and_goes_on() {
	serve /dev/null "$tmp/out" ./ibal-cat -l $host 0
	exits_with 1 ./ibal-ping -c -a $host -p "$port" -C 1
	echo hello | ./ibal-cat $host "$port"
	wait "$server"
	grep 'not a libibal stream' "$tmp/server"
	grep -x hello "$tmp/out"
}

cat_explains_a_server_that_is_no_stream_or_is_gone() {
	start_ping_server -a $host -P
	exits_with 1 ./ibal-cat $host "$port" </dev/null 2>"$tmp/client"
	grep 'not a libibal stream' "$tmp/client"
	kill "$server"
	wait "$server" || true
	exits_with 1 ./ibal-cat $host "$port" </dev/null 2>"$tmp/client"
	grep "port $port: cannot connect: Connection refused" "$tmp/client"
}

the_stream_tools_explain_a_bad_command_line() {
	local line

	for line in "cat" "cat $host" "cat $host 0" "cat -l 65536" "cat -w x $host 1" "cat -x" "ttcp" \
		"ttcp -t" "ttcp -t -r $host" "ttcp -r -l 0" "ttcp -r -l -1" "ttcp -r -l 2G" "ttcp -r -f MM" \
		"ttcp -r -a 9x" "ttcp -r -b 5000" "ttcp -r -l 1G -a 5" "ttcp -r -n 99999999999999999999" \
		"ttcp -r -l"; do
		# shellcheck disable=SC2086 # a command with arguments
		exits_with 2 ./ibal-$line 2>"$tmp/out"
		grep -q '^Try ibal-.* --help' "$tmp/out"
	done
	./ibal-cat --help | grep '^usage: ibal-cat'
	./ibal-ttcp --help | grep '^usage: ibal-ttcp'
}

run_tests the_run_that_corrupted_sdp_delivers_20480000_exact_bytes \
	ttcp_moves_large_buffers_without_a_copy_and_reports_json \
	ttcp_checks_lengths_that_match_nothing \
	ttcp_fails_on_a_wrong_byte_and_tells_the_sender \
	ttcp_fails_on_a_short_transfer_and_tells_the_sender \
	ttcp_shows_progress_only_on_a_terminal \
	cat_copies_both_ways_at_once \
	cat_hears_an_answer_that_follows_the_end_of_its_input \
	cat_carries_bulk_with_the_same_checksum_in_under_32_mib \
	cat_carries_bulk_to_a_slow_reader_in_under_32_mib \
	killing_either_cat_makes_the_other_fail \
	both_cats_fail_if_the_output_cannot_be_written \
	a_short_transfer_to_a_full_disk_fails_at_both_ends \
	cat_exchanges_plain_bytes_with_any_other_stream \
	a_listening_cat_turns_a_stranger_away_and_goes_on \
	cat_explains_a_server_that_is_no_stream_or_is_gone \
	the_stream_tools_explain_a_bad_command_line
