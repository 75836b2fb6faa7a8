#include "complib/hook.h"

_Thread_local bool ibal__refilling;

#ifdef IBAL_TEST_HOOKS
hook_fn *_Atomic ibal__hook;
#endif
