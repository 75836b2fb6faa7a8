#!/bin/bash
. "${srcdir:?}/tests/sim/built.sh"

exec ./ibal-sim tests/unwind/unwind listener
