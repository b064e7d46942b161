#include <limits>

#include "check.h"
#include "cpu/measure.h"
#include "oracle.h"

namespace gradkeel::test {
namespace {

template <class T>
void check_summary(std::vector<T> values, double tolerance) {
  const int64_t size = values.size();
  check_stats(summarize({{elements_of(values), size}}, TestPool(3, true))[0].stats(), values,
              tolerance);
  if (size == 0) return;

  values.back() = std::numeric_limits<T>::quiet_NaN();
  assert(summarize({{elements_of(values), size}}, ThreadPool())[0].nonfinite == 1);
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
