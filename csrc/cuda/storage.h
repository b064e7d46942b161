#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/codecs.h"
#include "core/dtype.h"
#include "core/scalar.h"
#include "cuda/lane.h"

// Moving values between device memory and their arithmetic type.
namespace gradkeel::gpu {

__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }
__device__ inline float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }

// One element of any type, for code that is not worth compiling once for each.
__device__ inline double element(const Elements& values, int64_t index) {
  return with_type(values.dtype, [&](auto type) -> double {
    return widen(static_cast<const decltype(type)*>(values.data)[index]);
  });
}

// 16-bit weights and their residuals, as cpu/storage.h has them. A GPU's NaN has every bit of its
// magnitude set, so adding to its bits would make it a zero.
__device__ inline float exact_weight(float rounded, int16_t residual, DType dtype) {
  if (rounded == 0 || !std::isfinite(rounded)) return rounded;
  if (dtype == DType::kFloat16 &&
      (residual < -kFloat16ResidualLimit || residual > kFloat16ResidualLimit)) {
    return rounded;
  }
  return bit_cast<float>(bit_cast<uint32_t>(rounded) + residual);
}

__device__ inline void round_weight(float exact, BFloat16& stored, int16_t& residual) {
  const uint32_t bits = std::isnan(exact) ? 0x7fc00000 : bit_cast<uint32_t>(exact);
  stored.bits = static_cast<uint16_t>((bits + 0x8000) >> 16);
  residual = static_cast<int16_t>(bits);
}

__device__ inline void round_weight(float exact, Float16& stored, int16_t& residual) {
  stored.bits = __half_as_ushort(__float2half_rn(exact));
  const auto rest = bit_cast<uint32_t>(exact) - bit_cast<uint32_t>(widen(stored));
  constexpr int32_t limit = kFloat16ResidualLimit;
  residual = static_cast<int16_t>(clamp(static_cast<int32_t>(rest), -limit, limit));
}

__device__ inline void round_weight_at_random(float exact, BFloat16& stored, uint32_t random) {
  const uint32_t bits = round_weight_to_bfloat16(Lane<float>(exact), random);
  stored.bits = std::isnan(exact) ? 0x7fc0 : static_cast<uint16_t>(bits >> 16);
}

__device__ inline void round_weight_at_random(float exact, Float16& stored, uint32_t random) {
  const float rounded = round_weight_to_float16(Lane<float>(exact), random).raw;
  const float saturated = clamp(rounded, -kLargestFloat16, kLargestFloat16);
  stored.bits = __half_as_ushort(__float2half_rn(std::isfinite(exact) ? saturated : exact));
}

// What a thread takes at once when it only sums: 16 bytes.
template <class Stored>
inline constexpr int kPackSize = 16 / sizeof(Stored);

template <class Stored, int size>
struct Pack {
  Stored values[size];
};

// A pack as it arrives from memory. Unpacking waits for it, so a loop starts all its loads first.
template <class Stored, int size>
struct Loaded {
  // The widest type that one instruction moves.
  static constexpr int kBytes = sizeof(Stored) * size;
  using Unit = std::conditional_t<
      kBytes >= 16, uint4,
      std::conditional_t<kBytes == 8, unsigned long long,
                         std::conditional_t<kBytes == 4, unsigned, unsigned short>>>;
  static constexpr int kUnits = kBytes / sizeof(Unit);

  __device__ static bool is_aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Unit) == 0;
  }

  __device__ Pack<Stored, size> unpack() const { return bit_cast<Pack<Stored, size>>(*this); }

  Unit units[kUnits];
};

// Whether this step reads the memory again. Everything else is first to leave the L2 cache.
enum class Reuse { kSoon, kNever };

// Reads `count` elements, and pads them with zeros. Each tensor has its own alignment: under DDP
// the gradient alone lacks it.
template <Reuse reuse, int size, class Stored>
__device__ Loaded<Stored, size> load(const Stored* from, int count = size) {
  Loaded<Stored, size> loaded;
  if (count == size && loaded.is_aligned(from)) {
    const auto* units = reinterpret_cast<const typename Loaded<Stored, size>::Unit*>(from);
#pragma unroll
    for (int i = 0; i < loaded.kUnits; ++i) {
      loaded.units[i] = reuse == Reuse::kSoon ? __ldcg(units + i) : __ldcs(units + i);
    }
    return loaded;
  }
  Pack<Stored, size> pack;
#pragma unroll
  for (int i = 0; i < size; ++i) pack.values[i] = i < count ? from[i] : Stored{};
  return bit_cast<Loaded<Stored, size>>(pack);
}

template <class Stored, int size>
__device__ void store(const Pack<Stored, size>& pack, Stored* to, int count) {
  using Packed = Loaded<Stored, size>;
  if (count == size && Packed::is_aligned(to)) {
    const auto packed = bit_cast<Packed>(pack);
#pragma unroll
    for (int i = 0; i < packed.kUnits; ++i) {
      __stcs(reinterpret_cast<typename Packed::Unit*>(to) + i, packed.units[i]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < size; ++i) {
    if (i < count) to[i] = pack.values[i];
  }
}

}  // namespace gradkeel::gpu
