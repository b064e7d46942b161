#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/inline.h"
#include "core/magnitudes.h"
#include "core/math.h"
#include "core/scalar.h"
#include "core/summary.h"

// The raw sums that kernels take over a chunk: when to trust them, and what follows from them.
namespace gradkeel {

struct MagnitudeSums {
  double l1, squares, l1_log2;
};

struct DeviationSums {
  double pivot, sum, squares;  // of x - pivot
};

struct SummarySums {
  MagnitudeSums magnitudes;
  double sum, min, max;
  int64_t zeros;
};

// Whether sums in the arithmetic of `dtype` met no NaN, no overflow, and no loss of digits that
// matters.
GK_DEVICE inline bool is_reliable(const MagnitudeSums& sums, DType dtype, int64_t size) {
  // Over fewer elements float32's rounding does not average out, and beta2 magnifies it.
  constexpr int64_t kMinFloat32Elements = 32;
  const bool is_single = dtype != DType::kFloat64;
  if (is_single && size < kMinFloat32Elements) return false;
  const double smallest_square = is_single ? 0x1p-90 : 0x1p-930;
  return sums.l1 == 0 || (std::isfinite(sums.squares) && sums.squares >= smallest_square * size);
}

// Finite values of up to `peak` give reliable float64 sums once divided by this power of two.
GK_DEVICE inline int rescuing_exponent(double peak) {
  return smaller(std::ilogb(larger(peak, kSmallestNormal<double>)), 1022);
}

GK_DEVICE inline Magnitudes to_magnitudes(const MagnitudeSums& sums) {
  if (sums.l1 == 0) return {};
  return {sums.l1, std::sqrt(sums.squares), kLn2 * sums.l1_log2 / sums.l1};
}

// `deviations_from(pivot)` goes over the chunk again. That is needed when a mean above the spread
// cancels the variance's digits.
template <class Deviations>
GK_DEVICE Summary to_summary(const SummarySums& sums, int64_t size, Deviations deviations_from) {
  DeviationSums deviations{0, sums.sum, sums.magnitudes.squares};
  if (sums.sum / size * sums.sum > sums.magnitudes.squares / 2) {
    deviations = deviations_from(clamp(sums.sum / size, sums.min, sums.max));
  }
  const double offset = deviations.sum / size;
  Summary summary;
  summary.magnitudes = to_magnitudes(sums.magnitudes);
  summary.count = size;
  summary.zeros = sums.zeros;
  summary.mean = deviations.pivot + offset;
  summary.deviation_norm = std::sqrt(larger(deviations.squares - offset * deviations.sum, 0.0));
  summary.min = sums.min;
  summary.max = sums.max;
  return summary;
}

// The summary of values that were divided by 2^twos, in their own scale. Dividing can turn small
// values into zeros, so the extremes and the count of zeros are taken from `unscaled`.
GK_DEVICE inline Summary scaled_back(Summary summary, int twos, const SummarySums& unscaled) {
  summary.magnitudes = summary.magnitudes.scaled(twos);
  summary.mean = std::ldexp(summary.mean, twos);
  summary.deviation_norm = std::ldexp(summary.deviation_norm, twos);
  summary.zeros = unscaled.zeros;
  summary.min = unscaled.min;
  summary.max = unscaled.max;
  return summary;
}

// NaN and inf spread to the stats as they do in torch's own reductions. The extremes in `sums`
// pass over NaN, which shows in its l1.
GK_DEVICE inline Summary nonfinite_summary(const SummarySums& sums, int64_t size,
                                           int64_t nonfinite) {
  const double l1 = sums.magnitudes.l1;
  Summary summary;
  summary.magnitudes = {l1, l1, kNaN};
  summary.count = size;
  summary.zeros = sums.zeros;
  summary.nonfinite = nonfinite;
  summary.deviation_norm = kNaN;
  summary.min = std::isnan(l1) ? l1 : sums.min;
  summary.max = std::isnan(l1) ? l1 : sums.max;
  summary.mean = (std::isfinite(summary.min) ? 0 : summary.min) +
                 (std::isfinite(summary.max) ? 0 : summary.max);
  return summary;
}

}  // namespace gradkeel
