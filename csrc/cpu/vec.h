#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/inline.h"
#include "core/scalar.h"

// One SIMD register, on the compiler's vector extensions. The build compiles this once for each
// instruction set, and names the namespace after it.
namespace gradkeel::GK_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__FMA__) || defined(__aarch64__)
inline constexpr bool kHasFma = true;
#else
inline constexpr bool kHasFma = false;
#endif

template <class T>
struct Register {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

using Floats = Register<float>::type;
using Doubles = Register<double>::type;

// The few operations that vector extensions lack.
namespace native {
#if defined(__AVX512F__)
GK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
GK_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
#elif defined(__AVX2__)
GK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
GK_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
#elif defined(__aarch64__)
GK_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GK_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
GK_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
GK_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

// sqrt(x) + y for finite x >= 0.
#if defined(__AVX512F__)
// At this width the divider, which also takes square roots, is slower than memory. An estimate
// and one Newton step stay within 2 ulp and leave it free. (The unmasked intrinsics set off a
// false -Wmaybe-uninitialized in GCC 12.)
GK_INLINE Floats sqrt_add(Floats x, Floats y) {
  const __mmask16 positive = _mm512_cmp_ps_mask(x, Floats{}, _CMP_GT_OQ);
  const Floats inverse = _mm512_maskz_rsqrt14_ps(positive, x);
  const Floats root = x * inverse;
  return fma(root, fma(root, inverse * -0.5f, Floats{} + 1.5f), y);
}
GK_INLINE Doubles sqrt_add(Doubles x, Doubles y) { return _mm512_maskz_sqrt_pd(0xff, x) + y; }
#elif defined(__AVX2__)
GK_INLINE Floats sqrt_add(Floats x, Floats y) { return _mm256_sqrt_ps(x) + y; }
GK_INLINE Doubles sqrt_add(Doubles x, Doubles y) { return _mm256_sqrt_pd(x) + y; }
#elif defined(__x86_64__)
GK_INLINE Floats sqrt_add(Floats x, Floats y) { return _mm_sqrt_ps(x) + y; }
GK_INLINE Doubles sqrt_add(Doubles x, Doubles y) { return _mm_sqrt_pd(x) + y; }
#elif defined(__aarch64__)
GK_INLINE Floats sqrt_add(Floats x, Floats y) { return vsqrtq_f32(x) + y; }
GK_INLINE Doubles sqrt_add(Doubles x, Doubles y) { return vsqrtq_f64(x) + y; }
#else
#error "gradkeel's kernels need x86-64 or AArch64"
#endif
}  // namespace native

template <class T>
struct Vec {
  using Scalar = T;
  using Raw = typename Register<T>::type;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Bits = typename Register<Word>::type;
  using Signed = typename Register<std::make_signed_t<Word>>::type;

  static constexpr int64_t kLanes = kVectorBytes / sizeof(T);
  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr Word kMantissaMask = (Word{1} << kMantissaBits) - 1;
  static constexpr double kBias = sizeof(T) == 4 ? 127 : 1023;
  // From here on, the low bits of a float count in ones: it converts to and from small integers.
  static constexpr double kUnitSpacing = static_cast<double>(Word{1} << kMantissaBits);

  Raw raw;

  GK_INLINE Vec() : raw{} {}
  GK_INLINE Vec(Raw lanes) : raw(lanes) {}
  GK_INLINE explicit Vec(double value) : raw(static_cast<T>(value) - Raw{}) {}

  GK_INLINE Bits bits() const { return (Bits)raw; }
  GK_INLINE static Vec from_bits(Bits bits) { return (Raw)bits; }
  GK_INLINE Signed to_integers() const { return __builtin_convertvector(raw, Signed); }
  GK_INLINE static Vec from_integers(Signed x) { return __builtin_convertvector(x, Raw); }

  GK_INLINE friend Vec operator-(Vec x) { return -x.raw; }
  GK_INLINE friend Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
  GK_INLINE friend Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
  GK_INLINE friend Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
  GK_INLINE friend Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }
  GK_INLINE friend Vec fma(Vec a, Vec b, Vec c) { return native::fma(a.raw, b.raw, c.raw); }
  GK_INLINE friend Vec sqrt_add(Vec x, Vec y) { return native::sqrt_add(x.raw, y.raw); }
  GK_INLINE friend Vec min(Vec a, Vec b) { return a.raw < b.raw ? a.raw : b.raw; }
  GK_INLINE friend Vec max(Vec a, Vec b) { return a.raw > b.raw ? a.raw : b.raw; }
  GK_INLINE friend Vec abs(Vec x) { return from_bits(x.bits() & (~Word{0} >> 1)); }

  // As sqrt_add, within 2^-14 unless x is nearly denormal.
  GK_INLINE friend Vec rough_sqrt_add(Vec x, Vec y) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      const Floats positive = (Floats)x.raw + __FLT_MIN__;
      return fma(x, (Raw)_mm512_maskz_rsqrt14_ps(0xffff, positive), y);
    }
#endif
    return sqrt_add(x, y);
  }

  // Infinities become the largest finite values, and NaN some number.
  GK_INLINE friend Vec clamp_to_finite(Vec x) {
#if defined(__AVX512F__)
    // The smaller magnitude with the sign of x, in one instruction.
    if constexpr (sizeof(T) == 4)
      return (Raw)_mm512_range_ps((Floats)x.raw, Floats{} + __FLT_MAX__, 2);
#endif
    return min(max(x, Vec(-kLargest<T>)), Vec(kLargest<T>));
  }

  // The first `count` lanes of x, and the other lanes of `rest`.
  GK_INLINE friend Vec first_lanes(Vec x, int64_t count, Vec rest) {
    Bits index;
    for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
    return index < static_cast<Word>(count) ? x.raw : rest.raw;
  }

  // x = mantissa(x) * 2^exponent(x) with the mantissa in [1, 2), for positive normal x.
  GK_INLINE friend Vec mantissa(Vec x) {
    return from_bits((x.bits() & kMantissaMask) | Vec(1).bits());
  }
  GK_INLINE friend Vec exponent(Vec x) {
    const Bits biased = x.bits() >> kMantissaBits;
    return from_bits(biased | Vec(kUnitSpacing).bits()) - Vec(kUnitSpacing + kBias);
  }

  // (exponent(x) + mantissa(x) - 1) * 2^23, in two instructions. Float32 only.
  GK_INLINE friend Vec bits_above_one(Vec x) {
    return from_integers((Signed)(x.bits() - Vec(1).bits()));
  }

  // 2^n, for whole n within the normal range.
  GK_INLINE friend Vec pow2(Vec n) {
    return from_bits((n + Vec(kUnitSpacing + kBias)).bits() << kMantissaBits);
  }
};

// A sum of vectors, kept in float64 lanes.
template <class T>
class WideSum {
 public:
  GK_INLINE void add(Vec<T> x) {
    if constexpr (sizeof(T) == 8) {
      lanes_ += x.raw;
    } else {
      typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
      const Wide wide = __builtin_convertvector(x.raw, Wide);
      Doubles halves[2];
      std::memcpy(halves, &wide, sizeof wide);
      lanes_ += halves[0] + halves[1];
    }
  }

  GK_INLINE double total() const {
    double sum = 0;
    for (int lane = 0; lane < Vec<double>::kLanes; ++lane) sum += lanes_[lane];
    return sum;
  }

 private:
  Doubles lanes_{};
};

}  // namespace gradkeel::GK_ISA
