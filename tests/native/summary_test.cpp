#include <algorithm>
#include <limits>

#include "check.h"
#include "cpu/measure.h"

namespace gradkeel::test {
namespace {

template <class T>
void check_summary(std::vector<T> values, double tolerance) {
  const int64_t size = values.size();
  const Summary summary = summarize({{elements_of(values), size}}, TestPool(3, true))[0];
  CHECK(summary.count == size);
  if (size == 0) return;

  long double sum = 0, l1 = 0, squares = 0, deviations = 0, entropy = 0;
  for (const long double x : values) sum += x, l1 += std::abs(x), squares += x * x;
  for (const long double x : values) {
    deviations += (x - sum / size) * (x - sum / size);
    const double q = std::abs(x) / l1;
    if (q > 0) entropy -= q * std::log(q);
  }
  CHECK(near(summary.magnitudes.l1, l1, tolerance * l1));
  CHECK(near(summary.magnitudes.norm, std::sqrt(squares), tolerance * std::sqrt(squares)));
  CHECK(near(summary.magnitudes.entropy(size), entropy, 5 * tolerance));
  CHECK(near(summary.mean, sum / size, tolerance * l1 / size));
  CHECK(near(summary.deviation_norm, std::sqrt(deviations), tolerance * std::sqrt(deviations)));
  CHECK(summary.min == *std::min_element(values.begin(), values.end()));
  CHECK(summary.max == *std::max_element(values.begin(), values.end()));
  CHECK(summary.zeros == std::count(values.begin(), values.end(), T{0}));

  values.back() = std::numeric_limits<T>::quiet_NaN();
  CHECK(summarize({{elements_of(values), size}}, ThreadPool())[0].nonfinite == 1);
}

template <class T>
void check_summaries(double tolerance) {
  for (const int64_t size : edge_sizes()) {
    for (const double scale : {1e-30, 1.0, 1e30}) {
      std::vector<T> values = random_values<T>(size, 1, scale);
      for (int64_t i = 1; i < size; i += 7) values[i] = 0;
      check_summary(values, tolerance);
      for (T& value : values) value += 1e4 * scale;
      check_summary(values, tolerance);
    }
  }
}

}  // namespace

void test_summary() {
  check_summaries<float>(3e-6);
  check_summaries<double>(1e-11);
}

}  // namespace gradkeel::test
