#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace gradkeel {

// sqrt(a^2 + b^2). std::hypot is slow and lets inf hide a NaN; only extreme values need it.
inline double merge_norms(double a, double b) {
  const double squares = a * a + b * b;
  return std::isnormal(squares) || std::isnan(squares) ? std::sqrt(squares) : std::hypot(a, b);
}

// What one read of |x| gives. Every field stays in range for as long as sum|x| does, which sums
// of squares would not in float64.
struct Magnitudes {
  double l1 = 0;
  double norm = 0;
  double mean_log = 0;  // sum(|x| ln|x|) / l1

  bool finite() const { return std::isfinite(l1); }

  // -sum(q ln q) with q = |x| / l1, held to its exact bounds against rounding.
  double entropy(int64_t numel) const {
    if (l1 == 0) return 0;
    return std::clamp(std::log(l1) - mean_log, 0.0, std::log(static_cast<double>(numel)));
  }

  void merge(const Magnitudes& other) {
    if (other.l1 == 0) return;
    l1 += other.l1;
    norm = merge_norms(norm, other.norm);
    mean_log += (other.mean_log - mean_log) * (other.l1 / l1);
  }
};

}  // namespace gradkeel
