// The errors that core/math.h states.
#include "core/math.h"

#include <limits>

#include "check.h"
#include "cpu/vec.h"

namespace gradkeel::test {
namespace {

template <class T>
void check_functions(double log_error, double lowest_exponent) {
  using V = GK_ISA::Vec<T>;
  using Limits = std::numeric_limits<T>;
  constexpr double ulp = Limits::epsilon();
  constexpr int kPoints = 20000;
  const ExpNearZero<V> near_zero(3, -kNearZero);
  for (int point = 0; point <= kPoints; ++point) {
    const T fraction = T(point) / kPoints;

    const T x = std::exp2((Limits::max_exponent - 2) * (2.0 * fraction - 1));
    for (const T argument : {x, T(0.5 + 2 * fraction)}) {
      const double log = std::log2(double{argument});
      assert(near(log2_magnitude(V(argument)).raw[0], log, log_error + ulp * std::abs(log)));
    }

    const T exponent = lowest_exponent * fraction * fraction;
    const double exp = std::exp(double{exponent});
    assert(near(exp_nonpositive(V(exponent)).raw[0], exp, 2 * ulp * exp));

    assert(near(near_zero(V(fraction)).raw[0], 3 * std::exp(-kNearZero * fraction), 2 * ulp * 3));
  }
  assert(std::isfinite(log2_magnitude(V(0)).raw[0]));
  assert(near(exp_nonpositive(V(-Limits::infinity())).raw[0], 0, 10 * Limits::min()));
}

}  // namespace

void test_math() {
  check_functions<float>(2e-6, -86);
  check_functions<double>(1e-15, -707);
}

}  // namespace gradkeel::test
