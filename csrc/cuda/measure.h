#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "core/chunking.h"
#include "core/math.h"
#include "core/sums.h"
#include "cuda/lane.h"
#include "cuda/reduce.h"
#include "cuda/storage.h"

// A block's statistics of one chunk. As on the CPU, sums are taken in the tensor's own
// arithmetic, and taken again in scaled float64 if that did not hold them.
namespace gradkeel::gpu {

template <class T>
struct MagnitudeTotals {
  T l1 = 0, squares = 0, l1_log2 = 0;

  __device__ void add(T x) {
    const T magnitude = std::fabs(x);
    l1 += magnitude;
    squares = std::fma(magnitude, magnitude, squares);
    l1_log2 = std::fma(magnitude, log2_magnitude(Lane<T>(magnitude)).raw, l1_log2);
  }
  template <class Other>
  __device__ void merge(const MagnitudeTotals<Other>& other) {
    l1 += other.l1;
    squares += other.squares;
    l1_log2 += other.l1_log2;
  }
  __device__ MagnitudeSums sums() const { return {l1, squares, l1_log2}; }
};

template <class T>
struct SummaryTotals {
  MagnitudeTotals<T> magnitudes;
  T sum = 0, zeros = 0, min = kInfinity, max = -kInfinity;

  __device__ void add(T x) {
    magnitudes.add(x);
    sum += x;
    zeros += x == 0;
    min = std::fmin(min, x);
    max = std::fmax(max, x);
  }
  template <class Other>
  __device__ void merge(const SummaryTotals<Other>& other) {
    magnitudes.merge(other.magnitudes);
    sum += other.sum;
    zeros += other.zeros;
    min = smaller<T>(min, other.min);
    max = larger<T>(max, other.max);
  }
  __device__ SummarySums sums() const {
    return {magnitudes.sums(), sum, min, max, static_cast<int64_t>(zeros)};
  }
};

struct DeviationTotals {
  double sum = 0, squares = 0;

  __device__ void add(double x) { merge({x, x * x}); }
  __device__ void merge(const DeviationTotals& other) {
    sum += other.sum;
    squares += other.squares;
  }
};

// The largest finite magnitude, and how many values have none.
struct Extent {
  double peak = 0, nonfinite = 0;

  __device__ void add(double x) {
    merge(std::isfinite(x) ? Extent{std::fabs(x), 0} : Extent{0, 1});
  }
  __device__ void merge(const Extent& other) {
    peak = larger(peak, other.peak);
    nonfinite += other.nonfinite;
  }
};

// One thread's share. It takes the same elements whatever the alignment, so the bits of a sum do
// not depend on where a tensor lies.
template <template <class> class Totals, class Stored>
__device__ Totals<double> thread_totals(const Stored* data, int64_t size) {
  constexpr int kPack = kPackSize<Stored>;
  constexpr int kLoadsInFlight = 4;
  const int64_t packs = size / kPack;
  Totals<double> totals;
  for (int64_t first = threadIdx.x; first < packs; first += kLoadsInFlight * kThreads) {
    Loaded<Stored, kPack> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t at = first + i * kThreads;
      if (at < packs) loaded[i] = load<Reuse::kSoon, kPack>(data + at * kPack);
    }
    // A longer float32 sum would lose digits.
    Totals<Arithmetic<Stored>> recent;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads >= packs) break;
      const Pack<Stored, kPack> pack = loaded[i].unpack();
#pragma unroll
      for (int lane = 0; lane < kPack; ++lane) recent.add(widen(pack.values[lane]));
    }
    totals.merge(recent);
  }
  if (const int64_t at = packs * kPack + threadIdx.x; at < size) {
    Totals<Arithmetic<Stored>> tail;
    tail.add(widen(data[at]));
    totals.merge(tail);
  }
  return totals;
}

template <template <class> class Totals>
__device__ Totals<double> fast_totals(const Elements& values, Range chunk) {
  return block_reduce(with_type(values.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(values.data);
    return thread_totals<Totals>(data + chunk.begin, chunk.size);
  }));
}

// The totals of x / 2^twos - pivot, in float64.
template <class Totals>
__device__ Totals careful_totals(const Elements& values, Range chunk, int twos = 0,
                                 double pivot = 0) {
  const double scale = pow2(Lane<double>(-twos)).raw;
  Totals totals;
#pragma unroll 1
  for (int64_t at = threadIdx.x; at < chunk.size; at += kThreads) {
    totals.add(element(values, chunk.begin + at) * scale - pivot);
  }
  return block_reduce(totals);
}

// These two make a chunk's result from its fast sums, or go over it again. The result is thread
// 0's.
__device__ inline Magnitudes conclude_chunk(const Elements& values, Range chunk,
                                            const MagnitudeSums& sums) {
  if (is_reliable(sums, values.dtype, chunk.size)) {
    return threadIdx.x == 0 ? to_magnitudes(sums)
                            : Magnitudes{};  // Float64 is scarce on most GPUs.
  }
  const Extent extent = careful_totals<Extent>(values, chunk);
  if (extent.nonfinite > 0) return {sums.l1, sums.l1, kNaN};
  const int twos = rescuing_exponent(extent.peak);
  const auto scaled = careful_totals<MagnitudeTotals<double>>(values, chunk, twos);
  return to_magnitudes(scaled.sums()).scaled(twos);
}

__device__ inline Summary conclude_chunk(const Elements& values, Range chunk,
                                         const SummarySums& unscaled) {
  if (chunk.size == 0) return {};
  SummarySums sums = unscaled;
  int twos = 0;
  if (!is_reliable(sums.magnitudes, values.dtype, chunk.size)) {
    const Extent extent = careful_totals<Extent>(values, chunk);
    if (extent.nonfinite > 0) {
      return nonfinite_summary(sums, chunk.size, static_cast<int64_t>(extent.nonfinite));
    }
    twos = rescuing_exponent(extent.peak);
    sums = careful_totals<SummaryTotals<double>>(values, chunk, twos).sums();
  }
  const Summary summary = to_summary(sums, chunk.size, [&](double pivot) {
    const auto deviations = careful_totals<DeviationTotals>(values, chunk, twos, pivot);
    return DeviationSums{pivot, deviations.sum, deviations.squares};
  });
  return scaled_back(summary, twos, unscaled);
}

template <template <class> class Totals>
__device__ auto measure_chunk(const Elements& values, Range chunk) {
  return conclude_chunk(values, chunk, fast_totals<Totals>(values, chunk).sums());
}

}  // namespace gradkeel::gpu
