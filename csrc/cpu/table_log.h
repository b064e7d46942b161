#pragma once

#include "core/inline.h"
#include "core/math.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {

// As log2_magnitude, within 4e-6. With AVX-512 it trades four of its multiplications for lookups in
// registers, which speeds up a loop that also updates. It would change the last bits of other
// steps, so only a single pass uses it.
template <class T>
GK_INLINE Vec<T> table_log2_magnitude(Vec<T> x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    // For each sixteenth of [1, 2), the parabola through log2(m) - (m - 1) at its Chebyshev nodes.
    static constexpr Floats kTerms[3]{
        {-1.1202283f, -1.035275f, -0.9550504f, -0.87905544f, -0.80686617f, -0.73811924f,
         -0.6725012f, -0.6097395f, -0.54959565f, -0.49185994f, -0.43634683f, -0.38289154f,
         -0.33134684f, -0.28158087f, -0.23347487f, -0.18692169f},
        {1.7987573f, 1.6387441f, 1.4960424f, 1.3679861f, 1.2524306f, 1.1476301f, 1.0521497f,
         0.96479887f, 0.8845817f, 0.8106584f, 0.7423162f, 0.67894584f, 0.62002397f, 0.56509787f,
         0.5137744f, 0.46571037f},
        {-0.67852557f, -0.6031723f, -0.53970945f, -0.48576072f, -0.439515f, -0.39957258f,
         -0.36483786f, -0.3344433f, -0.30769482f, -0.28403166f, -0.26299697f, -0.24421535f,
         -0.22737616f, -0.21222046f, -0.19853112f, -0.18612488f}};
    const auto term = [&](int power) GK_LAMBDA -> Vec<T> {
      return (Floats)_mm512_maskz_permutexvar_ps(0xffff, (__m512i)(x.bits() >> 19), kTerms[power]);
    };
    const Vec<T> m = mantissa(x);
    return fma(bits_above_one(x), Vec<T>(0x1p-23), fma(fma(term(2), m, term(1)), m, term(0)));
  }
#endif
  return log2_magnitude(x);
}

}  // namespace gradkeel::GK_ISA
