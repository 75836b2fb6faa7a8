/*
 * USDT(name, arguments...) is the static probe ibal:name, with up to 12 integers or pointers. It
 * costs a nop, and its arguments are evaluated whether or not a tracer is attached.
 */
#ifndef COMPLIB_USDT_H
#define COMPLIB_USDT_H

#if __has_include(<sys/sdt.h>)
#define SDT_USE_VARIADIC
#include <sys/sdt.h>
#define USDT(...) STAP_PROBEV(ibal, __VA_ARGS__)
#else
#define USDT(...) ((void)0)
#endif

#endif
