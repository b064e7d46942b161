#pragma once

#include <cstdint>
#include <cstring>

#include "core/codecs.h"
#include "core/dtype.h"
#include "core/inline.h"
#include "cpu/kernels.h"
#include "cpu/lanes.h"
#include "cpu/vec.h"

// Moving vectors between memory, which need not be aligned, and their arithmetic type.
namespace gradkeel::GK_ISA {

GK_INLINE Vec<float> load(const float* from) { return load_lanes<Floats>(from); }
GK_INLINE Vec<double> load(const double* from) { return load_lanes<Doubles>(from); }
GK_INLINE Vec<float> load(const BFloat16* from) { return (Floats)native::load_high_halves(from); }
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
GK_INLINE Vec<float> add_residual(Vec<float> rounded, const int16_t* residual) {
  Ints rest = native::widen_signed(load_lanes<Halves>(residual));
  if constexpr (std::is_same_v<Stored, Float16>) {
    rest = (Words)(rest + kFloat16ResidualLimit) <= 2 * kFloat16ResidualLimit ? rest : 0;
  }
  // Subtracting 1 makes zero the largest magnitude, so that one comparison finds both kinds.
  const Words magnitude = abs(rounded).bits() - 1;
  return Vec<float>::from_bits(rounded.bits() + (Words)(magnitude < 0x7f7fffff ? rest : 0));
}

GK_INLINE void store_with_residual(Vec<float> exact, BFloat16* to, int16_t* residual) {
  // With ties rounded away from zero, the residual is just the low half.
  store_lanes(native::low_halves((exact.bits() + 0x8000) >> 16), to);
  store_lanes(native::low_halves(exact.bits()), residual);
}

GK_INLINE void store_with_residual(Vec<float> exact, Float16* to, int16_t* residual) {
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

  Stored values[lanes];
};

// The hardware prefetcher stops at every page. Large tensors all start at the same offset in a
// page, so each of a loop's streams looks ahead by its own distance, and they take turns
// to wait for the next page.
template <int stream, int bytes, Caching caching = Caching::kKeep>
GK_INLINE void prefetch_ahead(const void* address) {
  constexpr uintptr_t distance = 768 + 832 * stream;
  GK_UNROLL
  for (int line = 0; line < bytes; line += 64) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + distance + line;
    __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, caching == Caching::kKeep ? 3 : 0);
  }
}

// For a block of values whose arithmetic type is T.
template <int stream, class T, Caching caching = Caching::kKeep>
GK_INLINE void prefetch_block_of(DType dtype, const void* array, int64_t at) {
  if (sizeof(T) == 4 && is_16_bit(dtype)) {
    prefetch_ahead<stream, 2 * kBlockSize, caching>(static_cast<const int16_t*>(array) + at);
  } else {
    prefetch_ahead<stream, sizeof(T) * kBlockSize, caching>(static_cast<const T*>(array) + at);
  }
}

}  // namespace gradkeel::GK_ISA
