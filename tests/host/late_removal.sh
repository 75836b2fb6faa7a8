#!/bin/bash
. "${srcdir:?}/tests/sim/built.sh"

IBAL_DEVICE=rxe0 IBAL_TEST_ADDRESS=127.0.0.1 exec ./ibal-sim tests/host/late_removal
