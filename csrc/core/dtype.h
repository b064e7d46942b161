#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/inline.h"

namespace gradkeel {

// The conversions are for single values on the host. Kernels have their own, in storage.h.
struct BFloat16 {
  uint16_t bits;

  explicit operator double() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

struct Float16 {
  uint16_t bits;

  explicit operator double() const {
    using Limits = std::numeric_limits<double>;
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double sign = bits >> 15 ? -1 : 1;
    if (exponent == 31) return fraction ? Limits::quiet_NaN() : sign * Limits::infinity();
    if (exponent == 0) return sign * fraction * 0x1p-24;
    return sign * (1024 + fraction) * (1 << exponent) * 0x1p-25;
  }
};

inline constexpr float kLargestFloat16 = 65504;

// The type that sums and updates of stored values are computed in.
template <class Stored>
using Arithmetic = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// How moments are stored: in the parameter's arithmetic type, in bfloat16, or in the codes of
// core/codecs.h.
enum class Width : uint8_t { kFull, k16, k8 };

// Beside moments of full width, a 16-bit weight has a residual: how many float32 values lie between
// it and the exact weight, counted away from zero. The two make up a float32 weight, so small
// updates add up. For float16 the limit is just under half its spacing, so that a residual alone
// never changes a weight.
inline constexpr int32_t kFloat16ResidualLimit = 4095;

// Storage types, in the order of KernelTable.
enum class DType : uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };
inline constexpr int kDTypeCount = 4;

GK_HOST GK_INLINE bool is_16_bit(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

inline DType arithmetic_dtype(DType dtype) { return is_16_bit(dtype) ? DType::kFloat32 : dtype; }

GK_HOST GK_INLINE int64_t size_of(DType dtype) {
  return is_16_bit(dtype) ? 2 : dtype == DType::kFloat32 ? 4 : 8;
}

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
GK_DEVICE auto with_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat64:
      return function(double{});
    case DType::kBFloat16:
      return function(BFloat16{});
    default:
      return function(Float16{});
  }
}

// A typed pointer to dense elements.
struct Elements {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  void* at(int64_t index) const { return static_cast<std::byte*>(data) + index * size_of(dtype); }
};

// One moment of a parameter.
struct Moment {
  void* data = nullptr;
  BFloat16* scales = nullptr;  // with 8 bits, one for each block
};

struct Formats {
  DType param, grad;
  Width width;
};

// All that an update reads and writes for each element. The arrays are dense and in the same order.
struct Arrays {
  Elements param;
  Elements grad;               // of the parameter's type or its arithmetic type
  Moment exp_avg, exp_avg_sq;  // Muon has no second moment.
  int16_t* residual = nullptr;
  Width width = Width::kFull;

  GK_INLINE Formats formats() const { return {param.dtype, grad.dtype, width}; }
};

struct DenseTensor {
  Elements elements;
  int64_t numel = 0;
};

}  // namespace gradkeel
