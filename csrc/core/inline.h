#pragma once

// Code that is compiled once per instruction set must never exist out of line under a shared
// name: the linker would keep one copy, and it could be the AVX-512 one.
#define GK_INLINE inline __attribute__((always_inline))
