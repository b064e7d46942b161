#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/element.h"
#include "core/sums.h"

// What each instruction set provides. The kernels work on one stretch of dense memory, in the
// arithmetic of its type; their callers deal with threads and with sums that left its range.
namespace gradkeel {

// Whether what an update reads should stay out of the outer caches.
enum class Caching { kKeep, kBypass };

// Elements to update, or none. The gradient has the parameter's type or its arithmetic type.
struct UpdateSpan {
  DType param_dtype = DType::kFloat32;
  void* param = nullptr;
  int16_t* residual = nullptr;  // for 16-bit parameters
  const void* grad = nullptr;
  void* exp_avg = nullptr;
  void* exp_avg_sq = nullptr;
  int64_t size = 0;
  const Plan* plan = nullptr;
  Caching caching = Caching::kKeep;
};

struct Kernels {
  // Sums `size` elements at `grad`, and carries out an unrelated update of any length in the
  // same loop, whose memory traffic hides the arithmetic. Neither result depends on the other.
  MagnitudeSums (*sum_and_update)(const void* grad, int64_t size, const UpdateSpan& update);
  SummarySums (*summarize)(const void* data, int64_t size);
  DeviationSums (*deviations)(const void* data, int64_t size, double pivot);
};

// By the type of the gradient or data.
struct KernelTable {
  Kernels by_dtype[kDTypeCount];
};

}  // namespace gradkeel
