#include "cpu/step.h"

#include <algorithm>
#include <limits>

#include "check.h"
#include "oracle.h"

namespace gradkeel::test {
namespace {

template <class T>
struct Parameter {
  explicit Parameter(int64_t size)
      : values(random_values<T>(size, 0)), grad(size), exp_avg(size), exp_avg_sq(size) {}

  Slot slot() {
    Slot slot;
    slot.param = elements_of(values);
    slot.grad = elements_of(grad);
    slot.exp_avg = {exp_avg.data()};
    slot.exp_avg_sq = {exp_avg_sq.data()};
    slot.numel = slot.whole_numel = values.size();
    slot.scalars = {&step, entropy_state.data()};
    return slot;
  }

  bool operator==(const Parameter& other) const {
    return values == other.values && exp_avg == other.exp_avg && exp_avg_sq == other.exp_avg_sq &&
           step == other.step && entropy_state == other.entropy_state;
  }

  std::vector<T> values, grad, exp_avg, exp_avg_sq;
  double step = 0;
  std::vector<double> entropy_state{-1, 1, 1, -1, -1};
};

constexpr unsigned kSteps = 3;

template <class T>
std::vector<Parameter<T>> train(const ThreadPool& pool, bool measure_first, double scale) {
  std::vector<Parameter<T>> params;
  for (const int64_t size : edge_sizes()) params.emplace_back(size);
  for (unsigned seed = 1; seed <= kSteps; ++seed) {
    std::vector<Slot> slots;
    for (Parameter<T>& param : params) {
      param.grad = random_values<T>(param.values.size(), seed, scale);
      slots.push_back(param.slot());
    }
    std::vector<Progress> progress(slots.size());
    for (Progress& slot : progress) slot.factor = 1 / scale;
    if (measure_first) measure(slots, {kRule}, progress, pool, SinglePass::kForbidden);
    update(slots, {kRule}, progress, pool);
  }
  return params;
}

template <class T>
void check_training(double tolerance, double scale) {
  const std::vector<Parameter<T>> params = train<T>(ThreadPool(), false, scale);
  for (const Parameter<T>& param : params) {
    const std::vector<T> start = random_values<T>(param.values.size(), 0);
    Reference reference{{start.begin(), start.end()}};
    for (unsigned seed = 1; seed <= kSteps; ++seed) {
      reference.step(random_values<T>(start.size(), seed, scale), 1 / scale);
    }
    for (size_t i = 0; i < start.size(); ++i)
      assert(near(param.values[i], reference.p[i], tolerance));
  }
  assert(train<T>(TestPool(3, true), false, scale) == params);
  assert(train<T>(TestPool(2, true), true, scale) == params);
  assert(train<T>(TestPool(5, false), false, scale) == params);
}

template <class T>
void check_skips() {
  for (const T poison :
       {std::numeric_limits<T>::quiet_NaN(), -std::numeric_limits<T>::infinity()}) {
    for (const int64_t size : {1, 33, 40001}) {
      Parameter<T> param(size);
      param.grad.back() = poison;
      std::vector<Progress> progress;
      update({param.slot()}, {kRule}, progress, TestPool(2, true));
      assert(!progress[0].magnitudes.finite() && !progress[0].updated);
      assert(param == Parameter<T>(size));
    }
  }
}

void check_denormals() {
  Parameter<float> param(40);
  param.grad[0] = 1;
  param.exp_avg[1] = 1.2e-38f;
  std::vector<Progress> progress;
  update({param.slot()}, {kRule}, progress, ThreadPool());
  assert(param.exp_avg[1] == 0);
  volatile float smallest_normal = std::numeric_limits<float>::min();
  assert(smallest_normal / 2 > 0);
}

}  // namespace

void test_step() {
  for (const double scale : {1.0, 1e30}) {
    check_training<float>(5e-6, scale);
    check_training<double>(1e-11, scale);
  }
  check_skips<float>();
  check_skips<double>();
  check_denormals();
}

}  // namespace gradkeel::test
