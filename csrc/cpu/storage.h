#pragma once

#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "core/inline.h"
#include "cpu/vec.h"

// Moving vectors between memory, which need not be aligned, and their arithmetic type.
namespace gradkeel::GK_ISA {

using Words = Register<uint32_t>::type;
using Ints = Register<int32_t>::type;
// As many 16-bit lanes as a register has 32-bit ones.
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

template <class Lanes>
GK_INLINE Lanes load_lanes(const void* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

template <class Lanes>
GK_INLINE void store_lanes(Lanes lanes, void* to) {
  std::memcpy(to, &lanes, sizeof lanes);
}

// GCC 12 splits its own conversions of these widths in two. See vec.h about the masks.
namespace native {
#if defined(__AVX512F__)
GK_INLINE Words widen(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x); }
GK_INLINE Ints widen_signed(Halves x) {
  return (Ints)_mm512_maskz_cvtepi16_epi32(0xffff, (__m256i)x);
}
GK_INLINE Halves low_halves(Words x) {
  return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)x);
}
GK_INLINE Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
GK_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(__AVX2__)
GK_INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
GK_INLINE Ints widen_signed(Halves x) { return (Ints)_mm256_cvtepi16_epi32((__m128i)x); }
GK_INLINE Halves low_halves(Words x) {
  const __m256i low = (__m256i)(x & 0xffff);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
GK_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
GK_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#else
GK_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
GK_INLINE Ints widen_signed(Halves x) { return (Ints)(widen(x) << 16) >> 16; }
GK_INLINE Halves low_halves(Words x) { return __builtin_convertvector(x, Halves); }
#if defined(__aarch64__)
GK_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
GK_INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32(x); }
#else
// SSE2 has no float16. Its denormals count in units of 2^-24, which is also the spacing of
// float32 between 0.5 and 1: adding or subtracting 0.5 converts them.
inline constexpr int32_t kRebias = (127 - 15) << 23;
inline constexpr int32_t kOneHalf = 126 << 23;

GK_INLINE Floats from_float16(Halves x) {
  const Ints magnitude = (Ints)widen(x) & 0x7fff;
  const Ints denormal = (Ints)((Floats)(magnitude + kOneHalf) - 0.5f);
  const Ints normal = (magnitude << 13) + kRebias;
  const Ints value = magnitude < 0x400 ? denormal : magnitude < 0x7c00 ? normal : normal + kRebias;
  return (Floats)((Words)value | (widen(x) & 0x8000) << 16);
}
GK_INLINE Halves to_float16(Floats x) {
  const Ints magnitude = (Ints)x & 0x7fffffff;
  const Ints denormal = (Ints)((Floats)magnitude + 0.5f) - kOneHalf;
  const Ints normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints special = ((magnitude > 0x7f800000) & 0x200) | 0x7c00;
  const Ints value = magnitude < (127 - 14) << 23 ? denormal : normal < 0x7c00 ? normal : special;
  return low_halves((Words)value | ((Words)x >> 16 & 0x8000));
}
#endif
#endif
}  // namespace native

GK_INLINE Vec<float> load(const float* from) { return load_lanes<Floats>(from); }
GK_INLINE Vec<double> load(const double* from) { return load_lanes<Doubles>(from); }
GK_INLINE Vec<float> load(const BFloat16* from) {
  return (Floats)(native::widen(load_lanes<Halves>(from)) << 16);
}
GK_INLINE Vec<float> load(const Float16* from) {
  return native::from_float16(load_lanes<Halves>(from));
}

template <class T>
GK_INLINE void store(Vec<T> values, T* to) {
  store_lanes(values.raw, to);
}

// A residual is ignored if it cannot belong to its weight: the user has set the weight to zero or
// to an infinity, whose bits it would wrap around, or has converted it from bfloat16 to float16.
template <class Stored>
GK_INLINE auto load_weights(const Stored* from, [[maybe_unused]] const int16_t* residual) {
  if constexpr (sizeof(Stored) == 2) {
    const Vec<float> rounded = load(from);
    Ints rest = native::widen_signed(load_lanes<Halves>(residual));
    if constexpr (std::is_same_v<Stored, Float16>) {
      rest = (Words)(rest + kFloat16ResidualLimit) <= 2 * kFloat16ResidualLimit ? rest : 0;
    }
    // Subtracting 1 makes zero the largest magnitude, so that one comparison finds both kinds.
    const Words magnitude = abs(rounded).bits() - 1;
    return Vec<float>::from_bits(rounded.bits() + (Words)(magnitude < 0x7f7fffff ? rest : 0));
  } else {
    return load(from);
  }
}

template <class T>
GK_INLINE void store_weights(Vec<T> exact, T* to, int16_t*) {
  store(exact, to);
}

GK_INLINE void store_weights(Vec<float> exact, BFloat16* to, int16_t* residual) {
  // With ties rounded away from zero, the residual is just the low half.
  store_lanes(native::low_halves((exact.bits() + 0x8000) >> 16), to);
  store_lanes(native::low_halves(exact.bits()), residual);
}

GK_INLINE void store_weights(Vec<float> exact, Float16* to, int16_t* residual) {
  const Ints limit = Ints{} + kFloat16ResidualLimit;
  const Halves rounded = native::to_float16(exact.raw);
  const Ints rest = (Ints)(exact.bits() - (Words)native::from_float16(rounded));
  const Ints capped = rest < limit ? rest : limit;
  store_lanes(rounded, to);
  store_lanes(native::low_halves((Words)(capped > -limit ? capped : -limit)), residual);
}

// The last few elements of an array, in room for a whole vector.
template <class Stored, int64_t lanes>
struct Tail {
  GK_INLINE Tail(const Stored* from, int64_t count) : values{} {
    std::memcpy(values, from, count * sizeof(Stored));
  }
  GK_INLINE void copy_to(Stored* to, int64_t count) const {
    std::memcpy(to, values, count * sizeof(Stored));
  }

  Stored values[lanes];
};

}  // namespace gradkeel::GK_ISA
