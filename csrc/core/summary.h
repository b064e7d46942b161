#pragma once

#include <cmath>
#include <cstdint>

#include "core/inline.h"
#include "core/magnitudes.h"
#include "core/scalar.h"

namespace gradkeel {

// A tensor's row in a table, in the order of COLUMNS in _backends/protocol.py. A table without
// statistics has the magnitudes alone.
struct Stats {
  Magnitudes magnitudes;
  double mean, std, min, max, entropy, zeros, nonfinite;
};

// Everything that tensor_stats reports, for a chunk or a whole tensor.
struct Summary {
  Magnitudes magnitudes;
  int64_t count = 0;
  int64_t zeros = 0;
  int64_t nonfinite = 0;
  double mean = 0;
  double deviation_norm = 0;  // sqrt(sum((x - mean)^2))
  double min = kInfinity;
  double max = -kInfinity;

  // The pairwise update of mean and variance, which does not cancel when the mean is large.
  GK_DEVICE void merge(const Summary& other) {
    if (other.count == 0) return;
    const double share = static_cast<double>(other.count) / (count + other.count);
    const double between = (other.mean - mean) * std::sqrt(count * share);
    deviation_norm = merge_norms(merge_norms(deviation_norm, other.deviation_norm), between);
    mean = std::isfinite(between) ? mean + (other.mean - mean) * share : mean + other.mean;
    magnitudes.merge(other.magnitudes);
    count += other.count;
    zeros += other.zeros;
    nonfinite += other.nonfinite;
    min = std::isnan(other.min) ? other.min : smaller(min, other.min);
    max = std::isnan(other.max) ? other.max : larger(max, other.max);
  }

  GK_DEVICE Stats stats() const {
    if (count == 0) return {{}, kNaN, kNaN, kNaN, kNaN, 0, 0, 0};
    return {magnitudes,
            mean,
            deviation_norm / std::sqrt(static_cast<double>(count)),
            min,
            max,
            magnitudes.entropy(count),
            static_cast<double>(zeros),
            static_cast<double>(nonfinite)};
  }
};

}  // namespace gradkeel
