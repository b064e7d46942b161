// A 16-bit parameter must follow its float32 twin.
#include "check.h"
#include "cpu/measure.h"
#include "cpu/step.h"

namespace gradkeel::test {
namespace {

constexpr Rule kGentleRule{1e-3, 0.9,  0.999, 1e-8,  0.01,
                           0.1,  0.05, 0.05,  1e-6,  EntropyMode::kCentered,
                           true, true, true,  false, 0};

struct State {
  explicit State(int64_t size) : exp_avg(size), exp_avg_sq(size), residual(size) {}

  void step_on(Elements param, Elements grad) {
    Slot slot;
    slot.param = param;
    slot.grad = grad;
    slot.exp_avg = {exp_avg.data()};
    slot.exp_avg_sq = {exp_avg_sq.data()};
    slot.residual = is_16_bit(param.dtype) ? residual.data() : nullptr;
    slot.numel = slot.whole_numel = exp_avg.size();
    slot.scalars = {&step, entropy_state};
    std::vector<Progress> progress;
    update({slot}, {kGentleRule}, progress, TestPool(2, true));
  }

  std::vector<float> exp_avg, exp_avg_sq;
  std::vector<int16_t> residual;
  double step = 0, entropy_state[3] = {-1, 1, 1};
};

// Either sign, and any magnitude below 2, denormals included.
template <class Narrow>
std::vector<Narrow> random_narrow(int64_t size, unsigned seed) {
  std::mt19937 generator(seed);
  std::vector<Narrow> values(size);
  for (Narrow& value : values) value.bits = generator() & 0xbfff;
  return values;
}

template <class Narrow>
std::vector<float> widened(const std::vector<Narrow>& values) {
  std::vector<float> wide(values.size());
  for (size_t i = 0; i < values.size(); ++i) wide[i] = static_cast<double>(values[i]);
  return wide;
}

template <class Narrow>
void check_twins(DType dtype, double spacing, bool wide_gradients) {
  for (const int64_t size : edge_sizes()) {
    std::vector<Narrow> param = random_narrow<Narrow>(size, 0),
                        grad = random_narrow<Narrow>(size, 1);
    std::vector<float> twin = widened(param), twin_grad = widened(grad);
    const Elements narrow_grad{grad.data(), dtype};
    State state(size), twin_state(size);
    for (int step = 0; step < 4; ++step) {
      state.step_on({param.data(), dtype}, wide_gradients ? elements_of(twin_grad) : narrow_grad);
      twin_state.step_on(elements_of(twin), elements_of(twin_grad));
    }
    assert(state.exp_avg_sq == twin_state.exp_avg_sq);
    for (int64_t i = 0; i < size; ++i) {
      assert(near(static_cast<double>(param[i]), twin[i], spacing / 2 * std::abs(twin[i]) + 2e-7));
    }
    const auto both =
        summarize({{narrow_grad, size}, {elements_of(twin_grad), size}}, ThreadPool());
    assert(both[0].mean == both[1].mean && both[0].deviation_norm == both[1].deviation_norm);
  }
}

}  // namespace

void test_narrow_types() {
  for (const bool wide_gradients : {false, true}) {
    check_twins<BFloat16>(DType::kBFloat16, 0x1p-7, wide_gradients);
    check_twins<Float16>(DType::kFloat16, 0x1p-10, wide_gradients);
  }
}

}  // namespace gradkeel::test
