#pragma once

#include <cstdint>
#include <type_traits>

#include "core/inline.h"

// Elementary functions for a value type V that holds one or more V::Scalar and supplies
// the operations of cpu/vec.h, as cuda/lane.h does too.
namespace gradkeel {

inline constexpr double kLn2 = 0.693147180559945309417;

template <class V>
inline constexpr bool kIsSingle = std::is_same_v<typename V::Scalar, float>;

// The Taylor series of exp(x) from its x^First term to its x^Last, over x^First.
template <int Last, int First = 0, class V>
GK_INLINE V exp_series(V x, double coefficient = 1) {
  if constexpr (First == Last) {
    return V(coefficient);
  } else {
    return fma(exp_series<Last, First + 1>(x, coefficient / (First + 1)), x, V(coefficient));
  }
}

inline constexpr double kNearZero = 1.0 / 160;

// gain * exp(rate * x) for |rate * x| <= kNearZero, within 2 ulp, as a short polynomial in x.
template <class V>
class ExpNearZero {
 public:
  GK_INLINE ExpNearZero(double gain, double rate) {
    for (int power = 0; power <= kDegree; ++power) {
      terms_[power] = V(gain);
      gain *= rate * (1.0 / (power + 1));
    }
  }

  GK_INLINE V operator()(V x) const {
    V sum = terms_[kDegree];
    for (int power = kDegree - 1; power >= 0; --power) sum = fma(sum, x, terms_[power]);
    return sum;
  }

  // Within 2e-5.
  GK_INLINE V tangent(V x) const { return fma(terms_[1], x, terms_[0]); }

 private:
  static constexpr int kDegree = kIsSingle<V> ? 2 : 5;
  V terms_[kDegree + 1];
};

// exp(x) for x <= 0, within 2 ulp. It levels off just above the smallest normal number.
template <class V>
GK_INLINE V exp_nonpositive(V x) {
  // Few enough bits that their product with the exponent is exact.
  constexpr double kLn2High = 0.693145751953125;
  constexpr double kLn2Low = 1.42860682030941723212e-6;
  // Adding and subtracting this rounds to the nearest integer.
  const V rounder(kIsSingle<V> ? 0x1.8p23 : 0x1.8p52);

  x = max(x, V(kIsSingle<V> ? -86 : -707));
  const V twos = fma(x, V(1 / kLn2), rounder) - rounder;
  const V rest = fma(twos, V(-kLn2Low), fma(twos, V(-kLn2High), x));
  return exp_series<(kIsSingle<V> ? 7 : 13)>(rest) * pow2(twos);
}

// log2(x) for positive normal x, within 2e-6 (float32) or 1e-15 (float64) plus the rounding of
// the result. Zero and denormals give a finite value, so that x * log2(x) is 0 at 0.
template <class V>
GK_INLINE V log2_magnitude(V x) {
  const V m = mantissa(x);
  if constexpr (kIsSingle<V>) {
    // The bits of x are a piecewise linear log2. This is a minimax fit of what that leaves out.
    const V d = m - V(1.5);
    V rest = fma(V(-0.0256910862), d, V(0.043928988));
    rest = fma(rest, d, V(-0.0703767303));
    rest = fma(rest, d, V(0.141718048));
    rest = fma(rest, d, V(-0.320652295));
    rest = fma(rest, d, V(-0.038178765));
    rest = fma(rest, d, V(0.084963043));
    return fma(bits_above_one(x), V(0x1p-23), rest);
  } else {
    // ln(m / c) = 2 atanh((m - c) / (m + c)), with c in the middle of [1, 2).
    const V center(1.41421356237309504880);
    const V z = (m - center) / (m + center);
    const V z2 = z * z;
    V sum(2 / (19 * kLn2));
    GK_UNROLL
    for (int power = 17; power > 0; power -= 2) sum = fma(sum, z2, V(2 / (power * kLn2)));
    return fma(sum, z, exponent(x) + V(0.5));
  }
}

}  // namespace gradkeel
