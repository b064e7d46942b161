#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/inline.h"
#include "core/scalar.h"

namespace gradkeel::gpu {

// One value with the operations of cpu/vec.h, so that core/math.h and core/element.h take it.
template <class T>
struct Lane {
  using Scalar = T;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Bits = Word;
  using Signed = std::make_signed_t<Word>;

  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr Word kMantissaMask = (Word{1} << kMantissaBits) - 1;
  static constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Word kOne = Word{kBias} << kMantissaBits;

  T raw;

  GK_INLINE Lane() : raw(0) {}
  template <class Number>
  GK_INLINE explicit Lane(Number value) : raw(static_cast<T>(value)) {}

  GK_INLINE Word bits() const { return bit_cast<Word>(raw); }
  GK_INLINE static Lane from_bits(Word bits) { return Lane(bit_cast<T>(bits)); }
  GK_INLINE Signed to_integers() const { return static_cast<Signed>(raw); }
  GK_INLINE static Lane from_integers(Signed x) { return Lane(x); }

  GK_INLINE friend Lane operator-(Lane x) { return Lane(-x.raw); }
  GK_INLINE friend Lane operator+(Lane a, Lane b) { return Lane(a.raw + b.raw); }
  GK_INLINE friend Lane operator-(Lane a, Lane b) { return Lane(a.raw - b.raw); }
  GK_INLINE friend Lane operator*(Lane a, Lane b) { return Lane(a.raw * b.raw); }
  GK_INLINE friend Lane operator/(Lane a, Lane b) { return Lane(a.raw / b.raw); }
  GK_INLINE friend Lane fma(Lane a, Lane b, Lane c) { return Lane(std::fma(a.raw, b.raw, c.raw)); }
  GK_INLINE friend Lane sqrt_add(Lane x, Lane y) { return Lane(std::sqrt(x.raw) + y.raw); }
  GK_INLINE friend Lane min(Lane a, Lane b) { return Lane(std::fmin(a.raw, b.raw)); }
  GK_INLINE friend Lane max(Lane a, Lane b) { return Lane(std::fmax(a.raw, b.raw)); }
  GK_INLINE friend Lane abs(Lane x) { return Lane(std::fabs(x.raw)); }
  GK_INLINE friend Lane clamp_to_finite(Lane x) {
    return min(max(x, Lane(-kLargest<T>)), Lane(kLargest<T>));
  }

  GK_INLINE friend Lane mantissa(Lane x) { return from_bits((x.bits() & kMantissaMask) | kOne); }
  GK_INLINE friend Lane exponent(Lane x) {
    return Lane(static_cast<int>(x.bits() >> kMantissaBits) - kBias);
  }
  GK_INLINE friend Lane bits_above_one(Lane x) {
    return Lane(static_cast<int32_t>(x.bits() - kOne));
  }
  GK_INLINE friend Lane pow2(Lane n) {
    return from_bits(static_cast<Word>(static_cast<int>(n.raw) + kBias) << kMantissaBits);
  }
};

}  // namespace gradkeel::gpu
