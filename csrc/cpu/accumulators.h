#pragma once

#include <cstdint>

#include "core/inline.h"
#include "core/math.h"
#include "cpu/kernels.h"
#include "cpu/table_log.h"
#include "cpu/vec.h"

// Running sums of vectors. Each takes whole vectors through add(). A last, partial one comes
// through add_tail(), padded with zeros.
namespace gradkeel::GK_ISA {

// Sums move to float64 after this many elements. A longer float32 sum loses digits.
template <class T>
inline constexpr int64_t kStretch = 64 * Vec<T>::kLanes;

enum class Log { kPolynomial, kTable };

template <class T>
class Sum {
 public:
  GK_INLINE void add(Vec<T> x) { recent_ = recent_ + x; }
  GK_INLINE void add_product(Vec<T> a, Vec<T> b) { recent_ = fma(a, b, recent_); }
  GK_INLINE void end_stretch() {
    wide_.add(recent_);
    recent_ = Vec<T>();
  }
  GK_INLINE Vec<T> recent() const { return recent_; }
  GK_INLINE double total() const { return wide_.total(); }

 private:
  Vec<T> recent_;
  WideSum<T> wide_;
};

template <class T>
class MagnitudeAccumulator {
 public:
  GK_INLINE void add(Vec<T> x, Log log = Log::kPolynomial) {
    const Vec<T> magnitude = abs(x);
    l1_.add(magnitude);
    squares_.add_product(magnitude, magnitude);
    l1_log2_.add_product(magnitude, log == Log::kTable ? table_log2_magnitude(magnitude)
                                                       : log2_magnitude(magnitude));
  }
  GK_INLINE void add_tail(Vec<T> zero_padded, int64_t) { add(zero_padded); }
  GK_INLINE void end_stretch() {
    l1_.end_stretch();
    squares_.end_stretch();
    l1_log2_.end_stretch();
  }
  // No square in this stretch exceeds its lane of this, which is NaN after a NaN.
  GK_INLINE Vec<T> square_bound() const { return squares_.recent(); }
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
  GK_INLINE SummaryAccumulator() : min_(__builtin_inf()), max_(-__builtin_inf()) {}

  GK_INLINE void add(V x, Log log = Log::kPolynomial) { add(x, x, log); }
  GK_INLINE void add_tail(V zero_padded, int64_t count) {
    add(zero_padded, first_lanes(zero_padded, count, V(zero_padded.raw[0])), Log::kPolynomial);
    padding_ = V::kLanes - count;
  }
  GK_INLINE void end_stretch() {
    magnitudes_.end_stretch();
    sum_.end_stretch();
  }
  GK_INLINE V square_bound() const { return magnitudes_.square_bound(); }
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
  GK_INLINE void add(V for_sums, V for_extremes, Log log) {
    magnitudes_.add(for_sums, log);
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

// For an update that has no sums beside it.
template <class T>
struct NoSums {
  GK_INLINE void add(Vec<T>, Log) {}
  GK_INLINE void end_stretch() {}
  GK_INLINE Vec<T> square_bound() const { return Vec<T>(kInfinity); }
};

// Takes the weights before and after their update. Zeros that pad a tail stay zeros.
template <class T>
class ChangeAccumulator {
 public:
  GK_INLINE void add(Vec<T> before, Vec<T> after) {
    const Vec<T> update = after - before;
    weights_.add_product(after, after);
    updates_.add_product(update, update);
    changed_ = after.raw != before.raw ? changed_ + 1 : changed_;
  }
  GK_INLINE void end_stretch() {
    weights_.end_stretch();
    updates_.end_stretch();
  }
  GK_INLINE Changes result() const {
    Changes changes{weights_.total(), updates_.total(), 0};
    for (int lane = 0; lane < Vec<T>::kLanes; ++lane) changes.changed += changed_[lane];
    return changes;
  }

 private:
  Sum<T> weights_, updates_;
  typename Vec<T>::Bits changed_{};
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
  GK_INLINE void add_tail(Vec<T> zero_padded, int64_t count) {
    add(first_lanes(zero_padded, count, Vec<T>(pivot_)));
  }
  GK_INLINE void end_stretch() {
    sum_.end_stretch();
    squares_.end_stretch();
  }
  GK_INLINE DeviationSums result() const { return {pivot_, sum_.total(), squares_.total()}; }

 private:
  T pivot_;
  Sum<T> sum_, squares_;
};

}  // namespace gradkeel::GK_ISA
