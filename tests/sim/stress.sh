#!/bin/bash
# Every scenario of ibal-stress, through libibverbs and librdmacm.
. "${srcdir:?}/tests/sim/built.sh"

exec ./ibal-sim ./ibal-stress --device rxe0 --address 127.0.0.1 --seconds 4
