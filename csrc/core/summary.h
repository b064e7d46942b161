#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/magnitudes.h"

namespace gradkeel {

// Everything that tensor_stats reports, for a chunk or a whole tensor.
struct Summary {
  Magnitudes magnitudes;
  int64_t count = 0;
  int64_t zeros = 0;
  int64_t nonfinite = 0;
  double mean = 0;
  double deviation_norm = 0;  // sqrt(sum((x - mean)^2))
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();

  // The pairwise update of mean and variance, which does not cancel when the mean is large.
  void merge(const Summary& other) {
    const double share = static_cast<double>(other.count) / (count + other.count);
    const double between = (other.mean - mean) * std::sqrt(count * share);
    deviation_norm = merge_norms(merge_norms(deviation_norm, other.deviation_norm), between);
    mean = std::isfinite(between) ? mean + (other.mean - mean) * share : mean + other.mean;
    magnitudes.merge(other.magnitudes);
    count += other.count;
    zeros += other.zeros;
    nonfinite += other.nonfinite;
    min = std::isnan(other.min) ? other.min : std::min(min, other.min);
    max = std::isnan(other.max) ? other.max : std::max(max, other.max);
  }
};

}  // namespace gradkeel
