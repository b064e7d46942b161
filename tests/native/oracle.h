#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "check.h"
#include "core/rule.h"
#include "core/summary.h"

// The rule and the statistics in scalar float64 or better, and nothing clever.
namespace gradkeel::test {

inline constexpr Rule kRule{0.1,  0.9,  0.999, 1e-8,  0.01,
                            0.1,  0.05, 0.05,  1e-6,  EntropyMode::kCentered,
                            true, true, true,  false, 2};

// One tensor under kRule.
struct Reference {
  template <class T>
  void step(const std::vector<T>& grad, double clip) {
    step(grad, clip, grad);
  }

  // In a single pass, the gradient that steers is the previous one.
  template <class T>
  void step(const std::vector<T>& grad, double clip, const std::vector<T>& steering) {
    double sum = 0, entropy = 0;
    for (const T g : steering) sum += std::abs(double{g});
    for (const T g : steering)
      entropy -= g == 0 ? 0 : std::abs(g) / sum * std::log(std::abs(g) / sum);
    const double u = std::max(entropy, 1e-6) / std::log(std::max<double>(grad.size(), 2));
    const double h = ++t == 1 ? 0 : u - mean;
    mean += (u - mean) / t;
    const double b1 = std::clamp(0.9 * (1 + 0.05 * h), 0.1, 0.99);
    const double b2 = std::clamp(0.999 * (1 - 0.05 * h), 0.9, 0.9999);
    product1 *= b1;
    product2 *= b2;
    for (size_t i = 0; i < p.size(); ++i) {
      if (!std::isfinite(grad[i])) continue;
      const double w = clip * grad[i] * std::exp(-0.1 * std::min(std::abs(grad[i]) / sum, 1.0));
      m[i] = b1 * m[i] + (1 - b1) * w;
      v[i] = b2 * v[i] + (1 - b2) * w * w;
      p[i] -=
          0.1 * (m[i] / (1 - product1) / (std::sqrt(v[i] / (1 - product2)) + 1e-8) + 0.01 * p[i]);
    }
  }

  std::vector<double> p, m = std::vector<double>(p.size()), v = m;
  double t = 0, mean = 0, product1 = 1, product2 = 1;
};

template <class T>
void check_stats(const Stats& stats, const std::vector<T>& values, double tolerance) {
  const int64_t size = values.size();
  if (size == 0) {
    assert(stats.magnitudes.l1 == 0 && std::isnan(stats.mean));
    return;
  }
  long double sum = 0, l1 = 0, squares = 0, deviations = 0, entropy = 0;
  for (const long double x : values) sum += x, l1 += std::abs(x), squares += x * x;
  for (const long double x : values) {
    deviations += (x - sum / size) * (x - sum / size);
    const double q = std::abs(x) / l1;
    if (q > 0) entropy -= q * std::log(q);
  }
  assert(near(stats.magnitudes.l1, l1, tolerance * l1));
  assert(near(stats.magnitudes.norm, std::sqrt(squares), tolerance * std::sqrt(squares)));
  assert(near(stats.entropy, entropy, 5 * tolerance));
  assert(near(stats.mean, sum / size, tolerance * l1 / size));
  assert(near(stats.std, std::sqrt(deviations / size), tolerance * std::sqrt(deviations / size)));
  assert(stats.min == *std::min_element(values.begin(), values.end()));
  assert(stats.max == *std::max_element(values.begin(), values.end()));
  assert(stats.zeros == std::count(values.begin(), values.end(), T{0}));
}

}  // namespace gradkeel::test
