// The CUDA kernels and their launch planning, against the oracle.
#include <cuda_runtime.h>

#include <cstring>
#include <memory>

#include "check.h"
#include "cuda/launch.h"
#include "cuda/storage.h"
#include "formats.h"
#include "oracle.h"

namespace gradkeel::test {
namespace {

using namespace gpu;

template <class T>
constexpr DType kDType = std::is_same_v<T, float>     ? DType::kFloat32
                         : std::is_same_v<T, double>  ? DType::kFloat64
                         : std::is_same_v<T, Float16> ? DType::kFloat16
                                                      : DType::kBFloat16;

// Empty, tails of every length, and both sides of a tile's and of a chunk's end.
const std::vector<int64_t> kSizes{0,  1,  2,  7,    32, 33,   34,   35,   36,
                                  37, 38, 39, 2049, 0,  8191, 8192, 8193, 30001};

// Ends where its allocation does, and starts `shift` elements past a 16-byte boundary.
template <class T>
struct Array {
  Array(int64_t size, int shift) : memory(size + shift), shift(shift) {}

  T* data() { return memory.data() + shift; }
  Elements elements() { return {data(), kDType<T>}; }

  // Returns the values as they were stored.
  std::vector<double> assign(const std::vector<double>& values) {
    std::vector<double> stored;
    for (size_t i = 0; i < values.size(); ++i) {
      if constexpr (sizeof(T) == 2) {
        int16_t residual;
        round_weight(static_cast<float>(values[i]), data()[i], residual);
      } else {
        data()[i] = values[i];
      }
      stored.push_back(static_cast<double>(data()[i]));
    }
    return stored;
  }

  std::vector<T> memory;
  int shift;
};

// Scratch memory starts out as garbage.
struct Scratch {
  explicit Scratch(const Layout& layout) : memory(layout.scratch_bytes(), 0xa5) {
    upload(layout, queue());
  }
  Queue queue() { return {0, nullptr, memory.data()}; }

  std::vector<unsigned char> memory;
};

struct Report {
  std::vector<Magnitudes> table;
  GradSummary summary{-7, -7, -7};
};

// Without a `max_norm`, one launch measures and updates.
Report step(const std::vector<Slot>& slots, double max_norm = 0) {
  const StepLayout layout(slots, {{kRule, {}, {}, {}}}, cache_bytes(0));
  Scratch scratch(layout);
  Report report{std::vector<Magnitudes>(slots.size(), {-7, -7, -7})};
  if (max_norm == 0) {
    measure_and_update(layout, scratch.queue(), report.table.data());
  } else {
    measure(layout, scratch.queue(), report.table.data());
  }
  conclude(layout, scratch.queue(), rows_of(report.table.data()), &report.summary);
  if (max_norm != 0) {
    const double factor =
        report.summary.nonfinite ? kNaN : std::min(1.0, max_norm / (report.summary.norm + 1e-6));
    update(layout, scratch.queue(), rows_of(report.table.data()), {&factor, 0});
  }
  return report;
}

void step_with_muon(const std::vector<Slot>& slots, const Rule& rule,
                    const std::vector<Direction>& directions) {
  const StepLayout layout(slots, {{rule, {}, {}, {}}}, cache_bytes(0));
  Scratch scratch(layout);
  std::vector<Magnitudes> table(slots.size());
  std::vector<Applied> applied(slots.size());
  measure_and_update(layout, scratch.queue(), table.data());
  write_directions(layout, scratch.queue(), directions);
  follow_directions(layout, scratch.queue(), directions, applied.data());
}

template <class Param, class Grad>
struct Parameter {
  using T = Arithmetic<Param>;

  // Each bit of `shifts` misaligns one array.
  Parameter(int64_t size, int shifts)
      : size(size),
        values(size, shifts & 1),
        grad(size, shifts >> 1 & 1),
        exp_avg(size, shifts >> 2 & 1),
        exp_avg_sq(size, shifts >> 3 & 1),
        residual(size, shifts >> 4 & 1),
        reference{values.assign(random_values<double>(size, 0))} {}

  Slot slot() {
    const Arrays arrays{values.elements(),
                        grad.elements(),
                        {exp_avg.data()},
                        {exp_avg_sq.data()},
                        sizeof(Param) == 2 ? residual.data() : nullptr};
    return {arrays, 0, size, size, 0, {&count, scalars.data()}};
  }

  std::vector<double> weights() {
    std::vector<double> exact;
    for (int64_t i = 0; i < size; ++i) {
      const auto rounded = widen(values.data()[i]);
      exact.push_back(sizeof(Param) == 2 ? exact_weight(rounded, residual.data()[i], kDType<Param>)
                                         : rounded);
    }
    return exact;
  }

  int64_t size;
  Array<Param> values;
  Array<Grad> grad;
  Array<T> exp_avg, exp_avg_sq;
  Array<int16_t> residual;
  Reference reference;
  double count = 0;
  std::vector<double> scalars{-1, 1, 1, -1, -1};
};

template <class Param, class Grad = Param>
class Model {
 public:
  Model(const std::vector<int64_t>& sizes, bool is_misaligned) {
    for (const int64_t size : sizes) {
      params.emplace_back(size, is_misaligned ? params.size() * 7 % 31 + 1 : 0);
    }
  }

  std::vector<Slot> slots() {
    std::vector<Slot> slots;
    for (auto& param : params) slots.push_back(param.slot());
    return slots;
  }

  void train(unsigned seed, double scale, double max_norm) {
    std::vector<std::vector<double>> grads;
    long double squares = 0;
    for (auto& param : params) {
      std::vector<double> grad = random_values<double>(param.size, seed, scale);
      if (param.size > 0) grad[0] = scale;  // so that no gradient is negligible
      grads.push_back(param.grad.assign(grad));
      for (const long double g : grads.back()) squares += g * g;
    }
    const double norm = std::sqrt(squares);
    const GradSummary summary = step(slots(), max_norm).summary;
    assert(near(summary.norm, norm, 1e-6 * norm) && !summary.nonfinite && !summary.invalid);

    const double clip = max_norm ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
    for (size_t index = 0; index < params.size(); ++index) {
      auto& param = params[index];
      param.reference.step(grads[index], clip);
      const std::vector<double> weights = param.weights();
      for (int64_t i = 0; i < param.size; ++i) {
        assert(near(weights[i], param.reference.p[i], sizeof(Param) == 8 ? 1e-11 : 5e-6));
      }
      assert(param.count == (param.size ? param.reference.t : 0));
    }
  }

  std::vector<std::vector<double>> weights() {
    std::vector<std::vector<double>> all;
    for (auto& param : params) all.push_back(param.weights());
    return all;
  }

  std::vector<Parameter<Param, Grad>> params;
};

template <class Param, class Grad = Param>
void check_training(double huge) {
  Model<Param, Grad> aligned(kSizes, false), misaligned(kSizes, true);
  aligned.train(1, 1, 0);
  misaligned.train(1, 1, kInfinity);
  aligned.train(2, huge, 30);
  misaligned.train(2, huge, 30);
  assert(aligned.weights() == misaligned.weights());
}

void check_more_tensors_than_a_launch_carries() {
  Model<float> model(std::vector<int64_t>(450, 40), true);
  const int before = emulator::launch_count();
  model.train(1, 1, 0);
  assert(emulator::launch_count() - before == 3 + 2);
}

void check_more_chunks_than_threads() {
  Model<float>({8192 * (kThreads + 2) + 5}, false).train(1, 1, 0);
}

template <class T>
void check_skips() {
  for (const double poison : {kNaN, -kInfinity}) {
    for (const double max_norm : {0.0, 1.0}) {
      Model<T> model({1, 33, 20001, 50}, true);
      for (auto& param : model.params) {
        std::vector<double> grad(param.size, 1);
        if (param.size != 50) grad.back() = poison;
        param.grad.assign(grad);
      }
      const auto before = model.weights();
      Report report = step(model.slots(), max_norm);
      assert(report.summary.nonfinite == 1);
      for (size_t index = 0; index < 4; ++index) {
        const bool is_stepped = index == 3 && max_norm == 0;
        assert(report.table[index].finite() == (index == 3));
        assert((model.weights()[index] != before[index]) == is_stepped);
        assert(model.params[index].count == is_stepped);
      }
    }
  }
}

// The host's arithmetic never makes this NaN, and a GPU's makes no other.
template <class Narrow>
void check_a_nan_weight_stays_nan() {
  Narrow stored;
  int16_t residual;
  round_weight(bit_cast<float>(0x7fffffff), stored, residual);
  assert(std::isnan(exact_weight(widen(stored), residual, kDType<Narrow>)));
  assert(std::isnan(exact_weight(widen(stored), 4095, kDType<Narrow>)));
  round_weight_at_random(bit_cast<float>(0x7fffffff), stored, 0xffffffff);
  assert(std::isnan(widen(stored)));
}

void check_damaged_scalars_are_refused() {
  Model<float> model({40}, false);
  model.params[0].grad.assign(std::vector<double>(40, 1));
  model.params[0].count = -3;  // It would index the history from before its start.
  const auto before = model.weights();
  assert(step(model.slots()).summary.invalid == 1 && model.weights() == before);
}

void check_shared_memory_is_stepped_in_turn() {
  Model<float> twice({20001}, false), once({20001}, false);
  for (auto* model : {&twice, &once}) model->params[0].grad.assign(random_values<double>(20001, 1));
  step({twice.slots()[0], twice.slots()[0]});
  step(once.slots());
  step(once.slots());
  assert(twice.weights() == once.weights());
}

// The promise that keeps waiting blocks from deadlock, and the one that keeps gradients in cache.
void check_schedule() {
  constexpr int64_t kCache = 50 << 20, kLargest = 2 << 20;
  std::mt19937 generator(0);
  std::vector<Slot> slots(500);
  for (Slot& slot : slots) slot.numel = generator() % 3 ? generator() % kLargest : 0;
  std::vector<int> passes(slots.size());
  int64_t waiting_bytes = 0;
  for (const Task& task : schedule(slots, kCache)) {
    assert(passes[task.slot]++ == task.is_update);
    waiting_bytes += (task.is_update ? -4 : 4) * slots[task.slot].numel;
    assert(waiting_bytes <= 2 * 4 * kLargest + kCache / 8);
  }
  assert(passes == std::vector<int>(slots.size(), 2));
}

template <class T>
void check_summaries(double scale, double offset) {
  std::vector<Array<T>> arrays;
  std::vector<std::vector<double>> stored;
  for (const int64_t size : kSizes) {
    std::vector<double> values = random_values<double>(size, 1, scale);
    for (int64_t i = 0; i < size; ++i) values[i] = (i % 7 == 1 ? 0 : values[i]) + offset * scale;
    stored.push_back(arrays.emplace_back(size, arrays.size() % 3).assign(values));
  }
  std::vector<double> poisoned(9000);
  poisoned[5] = kInfinity;
  poisoned[8999] = kNaN;
  stored.push_back(arrays.emplace_back(9000, 0).assign(poisoned));

  std::vector<DenseTensor> tensors;
  for (size_t index = 0; index < arrays.size(); ++index) {
    tensors.push_back({arrays[index].elements(), static_cast<int64_t>(stored[index].size())});
  }
  const SummaryLayout layout(tensors);
  std::vector<Stats> stats(tensors.size());
  measure(layout, Scratch(layout).queue(), stats.data());
  for (size_t index = 0; index < kSizes.size(); ++index) {
    check_stats(stats[index], stored[index], sizeof(T) == 8 ? 1e-11 : 3e-6);
  }
  assert(stats.back().nonfinite == 2 && std::isnan(stats.back().max));
}

}  // namespace
}  // namespace gradkeel::test

int main() {
  using namespace gradkeel;
  using namespace gradkeel::test;
  check_training<float>(1e30);
  check_training<double>(1e200);
  check_training<BFloat16>(1e30);
  check_training<BFloat16, float>(1);
  check_training<Float16>(6e4);
  check_training<Float16, float>(1e30);
  check_formats({1, 63, 1030, 8257}, [](const std::vector<Slot>& slots) { step(slots); });
  check_muon_formats({5, 63, 8257}, step_with_muon);
  check_more_tensors_than_a_launch_carries();
  check_more_chunks_than_threads();
  check_skips<float>();
  check_skips<Float16>();
  check_a_nan_weight_stays_nan<BFloat16>();
  check_a_nan_weight_stays_nan<Float16>();
  check_damaged_scalars_are_refused();
  check_shared_memory_is_stepped_in_turn();
  check_schedule();
  check_summaries<float>(1, 0);
  check_summaries<float>(1e-30, 1e4);
  check_summaries<double>(1e200, 0);
  check_summaries<BFloat16>(1, 3);
  check_summaries<Float16>(1, 0);
  std::puts("emulated ok");
}
