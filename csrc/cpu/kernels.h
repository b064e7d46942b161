#pragma once

#include <cstdint>

#include "core/chunking.h"
#include "core/dtype.h"
#include "core/element.h"
#include "core/muon.h"
#include "core/sums.h"

// What each instruction set provides. The kernels work on one stretch of dense memory, in the
// arithmetic of its type; their callers deal with threads and with sums that left its range.
namespace gradkeel {

// Whether what an update reads should stay out of the outer caches.
enum class Caching { kKeep, kBypass };

// Elements to update, or none. With 8-bit moments, the range starts where a block does.
struct UpdateSpan {
  const Arrays* arrays = nullptr;
  Range range;
  const Plan* plan = nullptr;
  Caching caching = Caching::kKeep;
  Changes* changes = nullptr;  // `summarize` and `update` add to it, and `sum` does not
};

// Those that take an update carry it out in the same loop as their sums, so that its memory traffic
// hides their arithmetic. It may have any length, and its gradient has the type of the data, or is
// the data. Neither result depends on the other.
struct Kernels {
  MagnitudeSums (*sum)(const void* data, int64_t size, const UpdateSpan& update);
  SummarySums (*summarize)(const void* data, int64_t size, const UpdateSpan& update);
  void (*update)(const UpdateSpan& update);
  DeviationSums (*deviations)(const void* data, int64_t size, double pivot);
  void (*muon)(MuonStage stage, const UpdateSpan& update);  // It needs `changes`.
};

// By the type of the gradient or data.
struct KernelTable {
  Kernels by_dtype[kDTypeCount];
};

}  // namespace gradkeel
