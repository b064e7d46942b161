// Compiled once for each instruction set. Keep standard-library templates out: see core/inline.h.
#include "cpu/kernels.h"

#include "core/element.h"
#include "core/math.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {
namespace {

// Sums move to float64 after this many vectors. A longer float32 sum loses digits.
constexpr int64_t kBlockVectors = 32;

// The hardware prefetcher stops at every page, and one core needs many reads in flight.
constexpr uintptr_t kPrefetchBytes = 2048;

GK_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + kPrefetchBytes));
}

GK_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
class Sum {
 public:
  GK_INLINE void add(Vec<T> x) { block_ = block_ + x; }
  GK_INLINE void add_product(Vec<T> a, Vec<T> b) { block_ = fma(a, b, block_); }
  GK_INLINE void end_block() {
    wide_.add(block_);
    block_ = Vec<T>();
  }
  GK_INLINE double total() const { return wide_.total(); }

 private:
  Vec<T> block_;
  WideSum<T> wide_;
};

template <class T>
class MagnitudeAccumulator {
 public:
  GK_INLINE void add(Vec<T> x) {
    const Vec<T> magnitude = abs(x);
    l1_.add(magnitude);
    squares_.add_product(magnitude, magnitude);
    l1_log2_.add_product(magnitude, log2_magnitude(magnitude));
  }
  GK_INLINE void add_tail(const T* data, int64_t count) { add(Vec<T>::load(data, count)); }
  GK_INLINE void end_block() {
    l1_.end_block();
    squares_.end_block();
    l1_log2_.end_block();
  }
  GK_INLINE MagnitudeSums result() const {
    return {l1_.total(), squares_.total(), l1_log2_.total()};
  }

 private:
  Sum<T> l1_, squares_, l1_log2_;
};

template <class T>
class SummaryAccumulator {
  using V = Vec<T>;

 public:
  GK_INLINE explicit SummaryAccumulator(T first) : min_(first), max_(first) {}

  GK_INLINE void add(V x) { add(x, x); }
  GK_INLINE void add_tail(const T* data, int64_t count) {
    add(V::load(data, count), V::load(data, count, data[0]));
    padding_ = V::kLanes - count;
  }
  GK_INLINE void end_block() {
    magnitudes_.end_block();
    sum_.end_block();
  }
  GK_INLINE SummarySums result() const {
    SummarySums sums{magnitudes_.result(), sum_.total(), min_.raw[0], max_.raw[0], -padding_};
    for (int lane = 0; lane < V::kLanes; ++lane) {
      if (min_.raw[lane] < sums.min) sums.min = min_.raw[lane];
      if (max_.raw[lane] > sums.max) sums.max = max_.raw[lane];
      sums.zeros += zeros_[lane];
    }
    return sums;
  }

 private:
  // A tail is padded with zeros for the sums, and with one of its own values for the extremes.
  GK_INLINE void add(V for_sums, V for_extremes) {
    magnitudes_.add(for_sums);
    sum_.add(for_sums);
    zeros_ = for_sums.raw == 0 ? zeros_ + 1 : zeros_;
    min_ = min(min_, for_extremes);
    max_ = max(max_, for_extremes);
  }

  MagnitudeAccumulator<T> magnitudes_;
  Sum<T> sum_;
  V min_, max_;
  typename V::Bits zeros_{};
  int64_t padding_ = 0;
};

template <class T>
class DeviationAccumulator {
 public:
  GK_INLINE explicit DeviationAccumulator(T pivot) : pivot_(pivot) {}

  GK_INLINE void add(Vec<T> x) {
    const Vec<T> deviation = x - Vec<T>(pivot_);
    sum_.add(deviation);
    squares_.add_product(deviation, deviation);
  }
  GK_INLINE void add_tail(const T* data, int64_t count) { add(Vec<T>::load(data, count, pivot_)); }
  GK_INLINE void end_block() {
    sum_.end_block();
    squares_.end_block();
  }
  GK_INLINE DeviationSums result() const { return {pivot_, sum_.total(), squares_.total()}; }

 private:
  T pivot_;
  Sum<T> sum_, squares_;
};

template <class T, Regime regime>
class Updater {
  using V = Vec<T>;

 public:
  GK_INLINE explicit Updater(const UpdateSpan& span)
      : param_(static_cast<T*>(span.param)),
        grad_(static_cast<const T*>(span.grad)),
        exp_avg_(static_cast<T*>(span.exp_avg)),
        exp_avg_sq_(static_cast<T*>(span.exp_avg_sq)),
        coefficients_(broadcast<V>(*span.coefficients)) {}

  // Updates one vector at `at`, or `count` elements if that is given.
  template <class... Count>
  GK_INLINE void operator()(int64_t at, Count... count) const {
    prefetch_ahead(param_ + at);
    prefetch_ahead(grad_ + at);
    prefetch_ahead(exp_avg_ + at);
    prefetch_ahead(exp_avg_sq_ + at);
    const V param = V::load(param_ + at, count...);
    const V grad = V::load(grad_ + at, count...);
    V exp_avg = V::load(exp_avg_ + at, count...);
    V exp_avg_sq = V::load(exp_avg_sq_ + at, count...);
    const V updated = param - descent<regime>(param, grad, exp_avg, exp_avg_sq, coefficients_);
    exp_avg.store(exp_avg_ + at, count...);
    exp_avg_sq.store(exp_avg_sq_ + at, count...);
    updated.store(param_ + at, count...);
  }

 private:
  T* param_;
  const T* grad_;
  T* exp_avg_;
  T* exp_avg_sq_;
  Coefficients<V> coefficients_;
};

struct Nothing {
  GK_INLINE void operator()(int64_t) const {}
};

// Feeds `size` elements to the accumulator, and calls `alongside` with the offset of each vector
// below `shared`, a whole number of vectors.
template <class T, class Accumulator, class Alongside = Nothing>
GK_INLINE auto accumulate(Accumulator accumulator, const T* data, int64_t size, int64_t shared = 0,
                          const Alongside& alongside = {}) {
  constexpr int64_t lanes = Vec<T>::kLanes;
  const int64_t whole = size - size % lanes;
  int64_t at = 0;
  while (at < whole) {
    const int64_t block_end = smaller(at + kBlockVectors * lanes, whole);
    for (const int64_t shared_end = smaller(block_end, shared); at < shared_end; at += lanes) {
      prefetch_ahead(data + at);
      accumulator.add(Vec<T>::load(data + at));
      alongside(at);
    }
    for (; at < block_end; at += lanes) {
      prefetch_ahead(data + at);
      accumulator.add(Vec<T>::load(data + at));
    }
    accumulator.end_block();
  }
  if (at < size) {
    accumulator.add_tail(data + at, size - at);
    accumulator.end_block();
  }
  return accumulator.result();
}

template <class T, Regime regime>
MagnitudeSums sum_and_update_in(const T* grad, int64_t size, const UpdateSpan& span) {
  constexpr int64_t lanes = Vec<T>::kLanes;
  const Updater<T, regime> update(span);
  const int64_t end = span.size;
  int64_t at = smaller(size, end) / lanes * lanes;
  const MagnitudeSums sums = accumulate(MagnitudeAccumulator<T>(), grad, size, at, update);
  for (; at + lanes <= end; at += lanes) update(at);
  if (at < end) update(at, end - at);
  return sums;
}

template <class T>
MagnitudeSums sum_and_update(const void* data, int64_t size, const UpdateSpan& update) {
  const T* grad = static_cast<const T*>(data);
  if (update.size == 0) return accumulate(MagnitudeAccumulator<T>(), grad, size);
  return update.regime == Regime::kOrdinary
             ? sum_and_update_in<T, Regime::kOrdinary>(grad, size, update)
             : sum_and_update_in<T, Regime::kAny>(grad, size, update);
}

template <class T>
SummarySums summarize(const void* data, int64_t size) {
  const T* values = static_cast<const T*>(data);
  return accumulate(SummaryAccumulator<T>(values[0]), values, size);
}

template <class T>
DeviationSums deviations(const void* data, int64_t size, double pivot) {
  return accumulate(DeviationAccumulator<T>(pivot), static_cast<const T*>(data), size);
}

template <class T>
constexpr Kernels kKernels{sum_and_update<T>, summarize<T>, deviations<T>};

}  // namespace

extern const KernelTable kTable{{kKernels<float>, kKernels<double>}};

}  // namespace gradkeel::GK_ISA
