#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/inline.h"
#include "core/scalar.h"

// Rounding float32 values into fewer bits, for a type V like that of core/math.h. All of it is
// stochastic: a value goes to one of its two neighbours, so that it is right on average. Rounded to
// the nearest, a change of less than half the spacing would be lost at every step.
namespace gradkeel {

// This many consecutive elements share a hash, and with 8-bit moments a scale.
inline constexpr int kBlockSize = 64;

// One random word for each element and step. Its high half rounds both moments, so that they tend
// to err in the same direction and their ratio errs less. Its low half rounds the weight.
//
// A block starts from a hash of its index. From one element to the next, and from one step to the
// next, each half then turns by an irrational fraction of its range. Successive values thus spread
// more evenly than independent ones would, and rounding errors cancel instead of adding up like a
// random walk.
struct Dither {
  static constexpr uint32_t kElementStride = 0xc13f91e1;

  uint32_t seed;   // the tensor's
  uint32_t phase;  // the step's

  GK_INLINE static uint32_t phase_at(double step) {
    return turn(step * 0.41421356237309503) << 16 | turn(step * 0.6180339887498949);
  }

  // The dither of a tensor's elements from this one on, counted from 0 again.
  GK_INLINE Dither from(int64_t element) const {
    return {seed + static_cast<uint32_t>(static_cast<uint64_t>(element) / kBlockSize), phase};
  }

  // The word of the first element in the block of this one.
  GK_INLINE uint32_t of_block_at(int64_t element) const {
    uint32_t hash = from(element).seed * 0x9e3779b1;
    hash = (hash ^ hash >> 16) * 0x21f0aaad;
    return (hash ^ hash >> 16) + phase;
  }

 private:
  // The fractional part, in 16 bits.
  GK_INLINE static uint32_t turn(double turns) {
    return static_cast<uint32_t>((turns - static_cast<int64_t>(turns)) * 0x1p16);
  }
};

// The high half of the result is the moment in bfloat16.
template <class V>
GK_INLINE typename V::Bits round_moment_to_bfloat16(V moment, typename V::Bits random) {
  return moment.bits() + (random >> 16);
}

// The high half of the result is the weight in bfloat16.
template <class V>
GK_INLINE typename V::Bits round_weight_to_bfloat16(V weight, typename V::Bits random) {
  return weight.bits() + (random & 0xffff);
}

// The result converts to float16 exactly, or is beyond its range. The conversion must then
// saturate, or a mask of the lowest finite value would by chance become infinite.
template <class V>
GK_INLINE V round_weight_to_float16(V weight, typename V::Bits random) {
  using Bits = typename V::Bits;
  using Signed = typename V::Signed;
  // A denormal is lifted among the smallest normal values, which have the same spacing.
  constexpr int32_t kSmallest = (127 - 14) << 23;
  const Bits signed_smallest = (weight.bits() & 0x80000000) | kSmallest;
  const V lift = V::from_bits((Signed)abs(weight).bits() < kSmallest ? signed_smallest : 0);
  return V::from_bits(((weight + lift).bits() + (random >> 3 & 0x1fff)) & ~0x1fffu) - lift;
}

// An 8-bit moment says how far its magnitude lies below the scale of its block. The distance is
// that between their bits, which count 2^23 for each halving. It is itself stored as a tiny float,
// so values near the scale are precise and the range is still wide:
//
//   values for each halving           32   16   8    4
//   halvings that exp_avg spends      1    2    4    8     7 bits and a sign; code 0 is zero
//   halvings that exp_avg_sq spends   2    4    8    16    8 bits; code 0 is the smallest value
//
// So a second moment never rounds to zero beside a larger one, and every value is a bfloat16. This
// takes no root and no division, and its integer arithmetic gives the same codes on any device.
template <bool is_signed>
class BlockCodec {
  static constexpr int kShift = is_signed ? 18 : 17;
  static constexpr int32_t kHighest = is_signed ? 127 : 255;
  static constexpr int32_t kOffset = is_signed ? 1 << 23 : 1 << 24;
  // The bits of kOffset as a float, plus those of the codes that follow it.
  static constexpr int32_t kFarthest = ((is_signed ? 150 : 151) << 23) + (kHighest << kShift);
  static constexpr int32_t kCoarsest = 1 << 21;

  // Below the first, the lowest codes would have negative bits. The second is above any moment.
  static constexpr int32_t kSmallestScale = 15 * kOffset - kCoarsest;
  static constexpr int32_t kLargestScale = (254 << 23) - kCoarsest;

 public:
  static constexpr bool kIsSigned = is_signed;

  GK_INLINE explicit BlockCodec(BFloat16 scale)
      : origin_(
            clamp(static_cast<int32_t>(uint32_t{scale.bits} << 16), kSmallestScale, kLargestScale) +
            kOffset) {}

  // The scale of a block whose largest magnitude has these bits. As it is among the coarsest
  // values, the codes of all scales agree, and a new scale rounds only the values that it leaves
  // far behind.
  GK_INLINE static BFloat16 scale_for(int32_t peak) {
    return {
        static_cast<uint16_t>(((smaller(peak, kLargestScale) + kCoarsest - 1) & -kCoarsest) >> 16)};
  }

  // Gives the code of the magnitude. A negative one stands for 0.
  template <class V>
  GK_INLINE typename V::Signed encode(V value, typename V::Bits random) const {
    using Signed = typename V::Signed;
    const Signed magnitude = (Signed)(is_signed ? abs(value) : value).bits();
    const Signed distance = (Signed)V::from_integers(origin_ - magnitude).bits();
    return (kFarthest + (Signed)(random >> (32 - kShift)) - distance) >> kShift;
  }

  // Takes a signed code with its sign extended.
  template <class V>
  GK_INLINE V decode(typename V::Signed byte) const {
    using Bits = typename V::Bits;
    const typename V::Signed code = is_signed ? byte & kHighest : byte;
    const V distance = V::from_bits((Bits)(kFarthest - (code << kShift)));
    const Bits magnitude = (Bits)(origin_ - distance.to_integers());
    if constexpr (!is_signed) return V::from_bits(magnitude);
    return V::from_bits(code != 0 ? magnitude | ((Bits)byte & 0x80000000) : 0);
  }

 private:
  int32_t origin_;
};

using FirstMomentCodec = BlockCodec<true>;
using SecondMomentCodec = BlockCodec<false>;

}  // namespace gradkeel
