#pragma once

#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "core/inline.h"
#include "cpu/vec.h"

// Moving integers between lanes of different widths, and between float16 and float32.
namespace gradkeel::GK_ISA {

using Words = Register<uint32_t>::type;
using Ints = Register<int32_t>::type;
// As many narrow lanes as a register has 32-bit ones.
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes / 4)));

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
//
// load_high_halves() fills the low halves with zeros. store_high_halves() and store_codes() take
// several registers, since one shuffle serves them all. The latter stores a byte for each code,
// with 0 for a negative one, and the sign of its value in the top bit if it is signed.
namespace native {
#if defined(__AVX512F__)
GK_INLINE Words widen(Halves x) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x); }
GK_INLINE Ints widen_signed(Halves x) {
  return (Ints)_mm512_maskz_cvtepi16_epi32(0xffff, (__m256i)x);
}
GK_INLINE Ints widen(Bytes x) { return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)x); }
GK_INLINE Ints widen_signed(Bytes x) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)x);
}
GK_INLINE Halves low_halves(Words x) {
  return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)x);
}
GK_INLINE Words load_high_halves(const void* from) {
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  const __m512i halves = _mm512_castsi256_si512(load_lanes<__m256i>(from));
  return (Words)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)places, halves);
}
GK_INLINE void store_high_halves(Words a, Words b, void* to) {
  const Register<uint16_t>::type places{1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                        23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                        45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
  store_lanes(_mm512_permutex2var_epi16((__m512i)a, (__m512i)places, (__m512i)b), to);
}
template <bool is_signed>
GK_INLINE void store_codes(const Ints (&codes)[4], const Floats* values, void* to) {
  const auto pack = [](const auto* x, int first) GK_LAMBDA {
    return _mm512_packs_epi32((__m512i)x[first], (__m512i)x[first + 1]);
  };
  Words bytes = (Words)_mm512_packus_epi16(pack(codes, 0), pack(codes, 2));
  if (is_signed) bytes |= (Words)_mm512_packs_epi16(pack(values, 0), pack(values, 2)) & 0x80808080;
  const Ints places{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  store_lanes(_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)places, (__m512i)bytes), to);
}
GK_INLINE Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
GK_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
GK_INLINE Halves to_saturated_float16(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_ZERO);
}
GK_INLINE bool all_below(Floats x, Floats limit) {
  return _mm512_cmp_ps_mask(x, limit, _CMP_NLT_UQ) == 0;
}
#elif defined(__AVX2__)
GK_INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
GK_INLINE Ints widen_signed(Halves x) { return (Ints)_mm256_cvtepi16_epi32((__m128i)x); }
GK_INLINE Ints widen(Bytes x) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(&x)); }
GK_INLINE Ints widen_signed(Bytes x) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(&x)); }
GK_INLINE Halves low_halves(Words x) {
  const __m256i low = (__m256i)(x & 0xffff);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
GK_INLINE Words load_high_halves(const void* from) {
  const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  const __m256i twice = _mm256_broadcastsi128_si256(load_lanes<__m128i>(from));
  return (Words)_mm256_shuffle_epi8(twice, (__m256i)places);
}
GK_INLINE void store_high_halves(Words a, Words b, void* to) {
  const __m256i halves = _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16));
  store_lanes(_mm256_permute4x64_epi64(halves, 0xd8), to);
}
template <bool is_signed>
GK_INLINE void store_codes(const Ints (&codes)[4], const Floats* values, void* to) {
  const auto pack = [](const auto* x, int first) GK_LAMBDA {
    return _mm256_packs_epi32((__m256i)x[first], (__m256i)x[first + 1]);
  };
  Words bytes = (Words)_mm256_packus_epi16(pack(codes, 0), pack(codes, 2));
  if (is_signed) bytes |= (Words)_mm256_packs_epi16(pack(values, 0), pack(values, 2)) & 0x80808080;
  const Ints places{0, 4, 1, 5, 2, 6, 3, 7};
  store_lanes(_mm256_permutevar8x32_epi32((__m256i)bytes, (__m256i)places), to);
}
GK_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
GK_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
GK_INLINE Halves to_saturated_float16(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_ZERO);
}
GK_INLINE bool all_below(Floats x, Floats limit) {
  return _mm256_movemask_ps((Floats)(x < limit)) == 0xff;
}
#else
GK_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
GK_INLINE Ints widen_signed(Halves x) { return (Ints)(widen(x) << 16) >> 16; }
GK_INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }
GK_INLINE Ints widen_signed(Bytes x) { return (Ints)((Words)widen(x) << 24) >> 24; }
GK_INLINE Halves low_halves(Words x) { return __builtin_convertvector(x, Halves); }
GK_INLINE Words load_high_halves(const void* from) { return widen(load_lanes<Halves>(from)) << 16; }
GK_INLINE void store_high_halves(Words a, Words b, void* to) {
  store_lanes(low_halves(a >> 16), to);
  store_lanes(low_halves(b >> 16), static_cast<char*>(to) + sizeof(Halves));
}
template <bool is_signed>
GK_INLINE void store_codes(const Ints (&codes)[4], const Floats* values, void* to) {
  for (int i = 0; i < 4; ++i) {
    const Ints sign = (Ints)((Words)values[i] >> 24) & (is_signed ? 0x80 : 0);
    const Bytes bytes = __builtin_convertvector((codes[i] > 0 ? codes[i] : 0) | sign, Bytes);
    store_lanes(bytes, static_cast<char*>(to) + i * sizeof(Bytes));
  }
}
GK_INLINE bool all_below(Floats x, Floats limit) {
  const auto halves = (Register<int64_t>::type)(x < limit);
  return (halves[0] & halves[1]) == -1;
}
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
GK_INLINE Halves to_saturated_float16(Floats x) {
  const Vec<float> value(x), largest(kLargestFloat16);
  return to_float16(abs(value).raw < __builtin_inff() ? min(max(value, -largest), largest).raw : x);
}
#endif

GK_INLINE int32_t largest_lane(Ints x) {
  typedef int32_t Quad __attribute__((vector_size(16)));
#if defined(__AVX512F__)
  const __m256i half = _mm256_max_epi32(_mm512_maskz_extracti32x8_epi32(0xff, (__m512i)x, 0),
                                        _mm512_maskz_extracti32x8_epi32(0xff, (__m512i)x, 1));
#elif defined(__AVX2__)
  const __m256i half = (__m256i)x;
#endif
#if defined(__AVX2__)
  Quad quad = (Quad)_mm_max_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
#else
  Quad quad = x;
#endif
  const Quad pairs{quad[2], quad[3], quad[0], quad[1]};
  quad = quad > pairs ? quad : pairs;
  const Quad neighbours{quad[1], quad[0], quad[3], quad[2]};
  return (quad > neighbours ? quad : neighbours)[0];
}
}  // namespace native

}  // namespace gradkeel::GK_ISA
