#!/bin/bash
# The tests in C. Some need a device, and so a run, of their own.
. "${srcdir:?}/tests/sim/built.sh"

export TEST_LANES=1 # a cut reaches every test that is running
status=0
./ibal-sim tests/sim/sim '-quirks_*' '-faults_*' '-removal_*' || status=1
./ibal-sim --device soft:doubled,negative-errno,no-resize tests/sim/sim 'quirks_*' || status=1
./ibal-sim --device soft:faults=20,seed=7 tests/sim/sim 'faults_*' || status=1
./ibal-sim tests/sim/sim 'removal_*' || status=1
exit $status
