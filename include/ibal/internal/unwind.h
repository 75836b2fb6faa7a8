/* Part of <ibal/obj.h>, and no part of the API. */
#ifndef IBAL_INTERNAL_UNWIND_H
#define IBAL_INTERNAL_UNWIND_H

/*
 * The library needs this function to clean up after an exception, but refers to it only weakly, so
 * that a C program needs no libgcc_s. This makes a C++ program link it, even under -static-libgcc.
 */
#ifdef __cplusplus
__asm__(".globl __gcc_personality_v0");
#endif

#endif
