// Compiled once for each instruction set. Keep standard-library templates out: see core/inline.h.
#include "cpu/kernels.h"

#include "core/element.h"
#include "core/math.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {
namespace {

// Loops advance by a cache line, whatever the width of a vector.
template <class T>
constexpr int64_t kLine = 64 / sizeof(T);

// Sums move to float64 after this many vectors. A longer float32 sum loses digits.
constexpr int64_t kBlockVectors = 64;

// The hardware prefetcher stops at every page. Large tensors all start at the same offset in a
// page, so each of a loop's five streams looks ahead by its own distance, and they take turns
// to wait for the next page.
template <int stream>
GK_INLINE void prefetch_ahead(const void* address) {
  constexpr uintptr_t distance = 768 + 832 * stream;
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + distance));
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
        descent_(*span.plan) {}

  GK_INLINE void line(int64_t at) const {
    prefetch_ahead<0>(param_ + at);
    prefetch_ahead<1>(exp_avg_ + at);
    prefetch_ahead<2>(exp_avg_sq_ + at);
    prefetch_ahead<3>(grad_ + at);
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kLine<T>; lane += V::kLanes) vector(at + lane);
  }

  GK_INLINE void range(int64_t at, int64_t end) const {
    for (; at + kLine<T> <= end; at += kLine<T>) line(at);
    for (; at < end; at += V::kLanes) vector(at, smaller(V::kLanes, end - at));
  }

 private:
  // Updates a whole vector, or `count` elements if that is given.
  template <class... Count>
  GK_INLINE void vector(int64_t at, Count... count) const {
    const V param = V::load(param_ + at, count...);
    const V grad = V::load(grad_ + at, count...);
    V exp_avg = V::load(exp_avg_ + at, count...);
    V exp_avg_sq = V::load(exp_avg_sq_ + at, count...);
    const V updated = param - descent_(param, grad, exp_avg, exp_avg_sq);
    exp_avg.store(exp_avg_ + at, count...);
    exp_avg_sq.store(exp_avg_sq_ + at, count...);
    updated.store(param_ + at, count...);
  }

  T* param_;
  const T* grad_;
  T* exp_avg_;
  T* exp_avg_sq_;
  Descent<regime, V> descent_;
};

struct NoUpdate {
  GK_INLINE void line(int64_t) const {}
};

template <class T, class Accumulator>
GK_INLINE void accumulate_line(Accumulator& accumulator, const T* line) {
  prefetch_ahead<4>(line);
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kLine<T>; lane += Vec<T>::kLanes) {
    accumulator.add(Vec<T>::load(line + lane));
  }
}

// Feeds `size` elements to the accumulator, and updates the first `shared` elements, a whole
// number of lines, alongside.
template <class T, class Accumulator, class Update = NoUpdate>
GK_INLINE auto accumulate(Accumulator accumulator, const T* data, int64_t size, int64_t shared = 0,
                          const Update& update = {}) {
  constexpr int64_t lanes = Vec<T>::kLanes;
  const int64_t whole = size - size % kLine<T>;
  int64_t at = 0;
  while (at < whole) {
    const int64_t block_end = smaller(at + kBlockVectors * lanes, whole);
    for (const int64_t shared_end = smaller(block_end, shared); at < shared_end; at += kLine<T>) {
      accumulate_line(accumulator, data + at);
      update.line(at);
    }
    for (; at < block_end; at += kLine<T>) accumulate_line(accumulator, data + at);
    accumulator.end_block();
  }
  for (; at < size; at += lanes) {
    accumulator.add_tail(data + at, smaller(lanes, size - at));
    accumulator.end_block();
  }
  return accumulator.result();
}

template <class T, Regime regime>
MagnitudeSums sum_and_update_in(const T* grad, int64_t size, const UpdateSpan& span) {
  const Updater<T, regime> update(span);
  const int64_t shared = smaller(size, span.size) / kLine<T> * kLine<T>;
  const MagnitudeSums sums = accumulate(MagnitudeAccumulator<T>(), grad, size, shared, update);
  update.range(shared, span.size);
  return sums;
}

template <class T>
MagnitudeSums sum_and_update(const void* data, int64_t size, const UpdateSpan& update) {
  const T* grad = static_cast<const T*>(data);
  if (update.size == 0) return accumulate(MagnitudeAccumulator<T>(), grad, size);
  return update.plan->regime == Regime::kOrdinary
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
