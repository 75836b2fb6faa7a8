/* Part of <ibal/obj.h>, and no part of the API. */
#ifndef IBAL_INTERNAL_UNWIND_H
#define IBAL_INTERNAL_UNWIND_H

/*
 * The library cleans up after an exception by way of this function, but names it only weakly, so
 * that a C program needs no libgcc_s. Here a C++ program links it, even under -static-libgcc.
 */
#ifdef __cplusplus
__asm__(".globl __gcc_personality_v0");
#endif

#endif
