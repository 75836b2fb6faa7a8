#!/bin/bash
# installed.sh SCRIPT: runs a script of this folder on the copy that "make check-sim" has installed,
# as a user who is not root. That user may be unable to read the tree, so all that it needs is copied.
set -euo pipefail
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cp -r sim-root config.h "$stage"
cp --parents tests/contract/contract "$stage"
(cd "${srcdir:?}" && cp --parents tests/sim/*.sh tests/support/*.sh "$stage")
cd "$stage"
ln -s "sim-root${INSTALLED_BINDIR:?}"/* .
chmod -R a+rX .
as=()
((EUID != 0)) || as=(setpriv --reuid=65534 --regid=65534 --clear-groups)
srcdir=$stage "${as[@]}" bash "tests/sim/$1"
