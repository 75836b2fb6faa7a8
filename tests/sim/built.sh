# shellcheck shell=bash
# Source it first. It skips a run that this build cannot make.
if [ ! -x ./ibal-sim ] || ! grep -q '^#define HAVE_RDMACM' config.h; then
	echo "this build lacks ibal-sim or librdmacm"
	exit 77
fi
# The simulator's thread never ends, and ThreadSanitizer would give it a second at every exit.
export TSAN_OPTIONS=atexit_sleep_ms=0:${TSAN_OPTIONS-}
