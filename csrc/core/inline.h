#pragma once

// Marks what the CPU and the CUDA kernels share, and with GK_HOST what their launches use too.
#ifdef __CUDACC__
#define GK_DEVICE __device__
#define GK_HOST __host__
#define GK_UNROLL _Pragma("unroll")
#else
#define GK_DEVICE
#define GK_HOST
#define GK_UNROLL _Pragma("GCC unroll 16")
#endif

// Code that is compiled once per instruction set must never exist out of line under a shared
// name: the linker would keep one copy, and it could be the AVX-512 one.
#define GK_INLINE GK_DEVICE inline __attribute__((always_inline))
#define GK_LAMBDA __attribute__((always_inline))
