// Compiled once for each instruction set. Keep standard-library templates out: see core/inline.h.
#include "cpu/kernels.h"

#include "core/element.h"
#include "core/scalar.h"
#include "cpu/accumulators.h"
#include "cpu/storage.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {
namespace {

template <class Stored>
constexpr int64_t kLanes = Vec<Arithmetic<Stored>>::kLanes;

// Loops advance by a cache line of moments, whatever the width of a vector.
template <class Stored>
constexpr int64_t kLine = 64 / sizeof(Arithmetic<Stored>);

// Sums move to float64 after this many vectors. A longer float32 sum loses digits.
constexpr int64_t kBlockVectors = 64;

// The hardware prefetcher stops at every page. Large tensors all start at the same offset in a
// page, so each of a loop's streams looks ahead by its own distance, and they take turns
// to wait for the next page.
template <int stream, Caching caching = Caching::kKeep>
GK_INLINE void prefetch_ahead(const void* address) {
  constexpr uintptr_t distance = 768 + 832 * stream;
  const void* ahead = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + distance);
  __builtin_prefetch(ahead, 0, caching == Caching::kKeep ? 3 : 0);
}

template <class Param, class Grad, Regime regime>
class Updater {
  using T = Arithmetic<Param>;
  using M = Moment<Param>;
  static constexpr bool kHasResidual = sizeof(Param) == 2;

 public:
  GK_INLINE explicit Updater(const UpdateSpan& span)
      : param_(static_cast<Param*>(span.param)),
        residual_(span.residual),
        grad_(static_cast<const Grad*>(span.grad)),
        exp_avg_(static_cast<M*>(span.exp_avg)),
        exp_avg_sq_(static_cast<M*>(span.exp_avg_sq)),
        descent_(*span.plan),
        caching_(span.caching) {}

  GK_INLINE void line(int64_t at) const {
    caching_ == Caching::kKeep ? prefetch<Caching::kKeep>(at) : prefetch<Caching::kBypass>(at);
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kLine<T>; lane += kLanes<T>) {
      const int64_t i = at + lane;
      vector(param_ + i, kHasResidual ? residual_ + i : nullptr, grad_ + i, exp_avg_ + i,
             exp_avg_sq_ + i);
    }
  }

  GK_INLINE void range(int64_t at, int64_t end) const {
    for (; at + kLine<T> <= end; at += kLine<T>) line(at);
    for (; at < end; at += kLanes<T>) tail(at, smaller(kLanes<T>, end - at));
  }

 private:
  template <Caching caching>
  GK_INLINE void prefetch(int64_t at) const {
    prefetch_ahead<0, caching>(param_ + at);
    prefetch_ahead<1, caching>(exp_avg_ + at);
    prefetch_ahead<2, caching>(exp_avg_sq_ + at);
    prefetch_ahead<3, caching>(grad_ + at);
    if constexpr (kHasResidual) prefetch_ahead<1, caching>(residual_ + at);
  }

  GK_INLINE void vector(Param* param, int16_t* residual, const Grad* grad, M* exp_avg,
                        M* exp_avg_sq) const {
    const Vec<T> weights = load_weights(param, residual);
    Vec<T> m = load(exp_avg), v = load(exp_avg_sq);
    const Vec<T> updated = weights - descent_(weights, load(grad), m, v);
    store(m, exp_avg);
    store(v, exp_avg_sq);
    store_weights(updated, param, residual);
  }

  GK_INLINE void tail(int64_t at, int64_t count) const {
    Tail<Param, kLanes<T>> param(param_ + at, count);
    const Tail<Grad, kLanes<T>> grad(grad_ + at, count);
    Tail<M, kLanes<T>> exp_avg(exp_avg_ + at, count), exp_avg_sq(exp_avg_sq_ + at, count);
    if constexpr (kHasResidual) {
      Tail<int16_t, kLanes<T>> residual(residual_ + at, count);
      vector(param.values, residual.values, grad.values, exp_avg.values, exp_avg_sq.values);
      residual.copy_to(residual_ + at, count);
    } else {
      vector(param.values, nullptr, grad.values, exp_avg.values, exp_avg_sq.values);
    }
    param.copy_to(param_ + at, count);
    exp_avg.copy_to(exp_avg_ + at, count);
    exp_avg_sq.copy_to(exp_avg_sq_ + at, count);
  }

  Param* param_;
  int16_t* residual_;
  const Grad* grad_;
  M* exp_avg_;
  M* exp_avg_sq_;
  Descent<regime, Vec<T>> descent_;
  Caching caching_;
};

struct NoUpdate {
  GK_INLINE void line(int64_t) const {}
};

template <class Stored, class Accumulator>
GK_INLINE void accumulate_line(Accumulator& accumulator, const Stored* line) {
  prefetch_ahead<4>(line);
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kLine<Stored>; lane += kLanes<Stored>) {
    accumulator.add(load(line + lane));
  }
}

// Feeds `size` elements to the accumulator, and updates the first `shared` elements, a whole
// number of lines, alongside.
template <class Stored, class Accumulator, class Update = NoUpdate>
GK_INLINE auto accumulate(Accumulator accumulator, const Stored* data, int64_t size,
                          int64_t shared = 0, const Update& update = {}) {
  constexpr int64_t lanes = kLanes<Stored>, line = kLine<Stored>;
  const int64_t whole = size - size % line;
  int64_t at = 0;
  while (at < whole) {
    const int64_t block_end = smaller(at + kBlockVectors * lanes, whole);
    for (const int64_t shared_end = smaller(block_end, shared); at < shared_end; at += line) {
      accumulate_line(accumulator, data + at);
      update.line(at);
    }
    for (; at < block_end; at += line) accumulate_line(accumulator, data + at);
    accumulator.end_block();
  }
  for (; at < size; at += lanes) {
    const int64_t count = smaller(lanes, size - at);
    accumulator.add_tail(load(Tail<Stored, lanes>(data + at, count).values), count);
    accumulator.end_block();
  }
  return accumulator.result();
}

template <class Param, class Grad, Regime regime>
MagnitudeSums sum_and_update_in(const Grad* grad, int64_t size, const UpdateSpan& span) {
  const Updater<Param, Grad, regime> update(span);
  const int64_t shared = smaller(size, span.size) / kLine<Grad> * kLine<Grad>;
  const MagnitudeSums sums =
      accumulate(MagnitudeAccumulator<Arithmetic<Grad>>(), grad, size, shared, update);
  update.range(shared, span.size);
  return sums;
}

template <class Param, class Grad>
MagnitudeSums sum_and_update_as(const Grad* grad, int64_t size, const UpdateSpan& update) {
  return update.plan->regime == Regime::kOrdinary
             ? sum_and_update_in<Param, Grad, Regime::kOrdinary>(grad, size, update)
             : sum_and_update_in<Param, Grad, Regime::kAny>(grad, size, update);
}

template <class Grad>
MagnitudeSums sum_and_update(const void* data, int64_t size, const UpdateSpan& update) {
  const Grad* grad = static_cast<const Grad*>(data);
  if (update.size == 0) return accumulate(MagnitudeAccumulator<Arithmetic<Grad>>(), grad, size);
  if constexpr (std::is_same_v<Grad, float>) {
    if (update.param_dtype == DType::kBFloat16)
      return sum_and_update_as<BFloat16>(grad, size, update);
    if (update.param_dtype == DType::kFloat16)
      return sum_and_update_as<Float16>(grad, size, update);
  }
  return sum_and_update_as<Grad>(grad, size, update);
}

template <class Stored>
SummarySums summarize(const void* data, int64_t size) {
  return accumulate(SummaryAccumulator<Arithmetic<Stored>>(), static_cast<const Stored*>(data),
                    size);
}

template <class Stored>
DeviationSums deviations(const void* data, int64_t size, double pivot) {
  return accumulate(DeviationAccumulator<Arithmetic<Stored>>(pivot),
                    static_cast<const Stored*>(data), size);
}

template <class Stored>
constexpr Kernels kKernels{sum_and_update<Stored>, summarize<Stored>, deviations<Stored>};

}  // namespace

extern const KernelTable kTable{
    {kKernels<float>, kKernels<double>, kKernels<BFloat16>, kKernels<Float16>}};

}  // namespace gradkeel::GK_ISA
