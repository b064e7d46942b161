#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/chunking.h"
#include "core/codecs.h"
#include "core/element.h"
#include "core/slot.h"
#include "cuda/job.h"
#include "cuda/lane.h"
#include "cuda/measure.h"
#include "cuda/packs.h"
#include "cuda/reduce.h"
#include "cuda/storage.h"

// A thread block's update of one chunk. One loop serves all types: its branches on them are the
// same in every thread, and cost little beside the memory traffic.
namespace gradkeel::gpu {

// The update of a thread's `size` consecutive elements, with arithmetic in T.
template <class T, int size>
class PackUpdate {
  using Storage = PackStorage<T, size>;
  using Values = Pack<T, size>;

 public:
  // Starts all loads before anything waits for one.
  __device__ PackUpdate(const Arrays& arrays, Formats formats, int64_t at, int count)
      : arrays_(arrays), storage_(formats, at, count) {
    exp_avg_ = storage_.load_moment(arrays.exp_avg);
    exp_avg_sq_ = storage_.load_moment(arrays.exp_avg_sq);
    weights_ = storage_.load_weights(arrays);
    grad_ = storage_.load_grad(arrays);
    scales_ = storage_.load_scale(arrays.exp_avg) | storage_.load_scale(arrays.exp_avg_sq) << 16;
  }

  // Elements past the end are zeros.
  __device__ Values gradient() const { return storage_.gradient(grad_); }

  template <class Watch>
  __device__ void run(const Values& grad, const Descent<Lane<T>>& descent, bool is_ordinary,
                      const Dither& dither, Watch& watch) const {
    const uint32_t scales = storage_.share_scales(scales_);
    Values exp_avg =
        storage_.template decode<FirstMomentCodec>(exp_avg_, {static_cast<uint16_t>(scales)});
    Values exp_avg_sq = storage_.template decode<SecondMomentCodec>(
        exp_avg_sq_, {static_cast<uint16_t>(scales >> 16)});
    Values weights = storage_.exact_weights(weights_);
    const auto descend = [&](auto on_element) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        Lane<T> p(weights.values[i]), m(exp_avg.values[i]), v(exp_avg_sq.values[i]);
        on_element(Lane<T>(grad.values[i]), p, m, v);
        watch.add(weights.values[i], p.raw);
        weights.values[i] = p.raw, exp_avg.values[i] = m.raw, exp_avg_sq.values[i] = v.raw;
      }
    };
    if (is_ordinary) {
      descend([&](auto g, auto& p, auto& m, auto& v) { descent.on_ordinary(g, p, m, v); });
    } else {
      descend([&](auto g, auto& p, auto& m, auto& v) { descent.on_any(g, p, m, v); });
    }
    const uint32_t random = storage_.first_word(dither);
    storage_.template store_moment<FirstMomentCodec>(exp_avg, arrays_.exp_avg, random);
    storage_.template store_moment<SecondMomentCodec>(exp_avg_sq, arrays_.exp_avg_sq, random);
    storage_.store_weights(weights, arrays_, random);
  }

 private:
  const Arrays& arrays_;
  Storage storage_;
  typename Storage::Raw exp_avg_, exp_avg_sq_, grad_;
  typename Storage::RawWeights weights_;
  uint32_t scales_;
};

// Calls `see` with each of this thread's packs of the gradient, and how many elements it has.
// Returns this thread's changes, if they are watched.
template <class T, int size, bool is_watched, class See>
__device__ Changes update_packs(const Slot& slot, Formats formats, const Plan& plan, Range chunk,
                                See see) {
  // In registers, these would leave too few for the loads in flight.
  struct Constants {
    Arrays arrays;
    Descent<Lane<T>> descent;
    Dither dither;
    T ordinary_limit;
  };
  const Constants& shared = from_first_thread([&] {
    const double known_limit = plan.regime == Regime::kOrdinary ? kInfinity : 0;
    const T limit = plan.regime == Regime::kUnknown ? plan.ordinary_limit : known_limit;
    return Constants{slot, Descent<Lane<T>>(plan), plan.dither, limit};
  });
  const int64_t end = chunk.begin + chunk.size;
  std::conditional_t<is_watched, ChangeTotals<T>, Unwatched> watch;
#pragma unroll 1
  for (int64_t first = chunk.begin; first < end; first += kThreads * size) {
    const int64_t at = smaller<int64_t>(first + threadIdx.x * size, end);
    const int count = static_cast<int>(smaller<int64_t>(size, end - at));
    const PackUpdate<T, size> update(shared.arrays, formats, at, count);
    const Pack<T, size> grad = update.gradient();
    see(grad, count);
    bool is_ordinary = true;
#pragma unroll
    for (int i = 0; i < size; ++i) is_ordinary &= std::fabs(grad.values[i]) < shared.ordinary_limit;
    update.run(grad, shared.descent, is_ordinary, shared.dither, watch);
  }
  return watch.result();
}

// A thread takes 16 bytes of the weights at once, or of narrow moments beside float32 ones.
template <bool is_watched, class See>
__device__ Changes update_chunk(const Slot& slot, const Plan& plan, Range chunk, See see) {
  const Formats formats = slot.formats();
  if (formats.param == DType::kFloat64)
    return update_packs<double, 2, is_watched>(slot, formats, plan, chunk, see);
  if (formats.param == DType::kFloat32 && formats.width == Width::kFull) {
    constexpr Formats kFloats{DType::kFloat32, DType::kFloat32, Width::kFull};
    return update_packs<float, 4, is_watched>(slot, kFloats, plan, chunk, see);
  }
  return update_packs<float, 8, is_watched>(slot, formats, plan, chunk, see);
}

// Also gives every thread the totals of the chunk's gradient, from the same read. With
// statistics, it leaves the chunk's `changes` as well.
template <template <class> class Totals>
__device__ Totals<double> update_and_sum(const Slot& slot, const Plan& plan, Range chunk,
                                         [[maybe_unused]] Changes& changes) {
  constexpr bool kIsWatched = std::is_same_v<Totals<double>, SummaryTotals<double>>;
  Totals<double> totals;
  const Changes own = update_chunk<kIsWatched>(slot, plan, chunk, [&](const auto& grad, int count) {
    using T = std::decay_t<decltype(grad.values[0])>;
    Totals<T> recent;
#pragma unroll
    for (int i = 0; i < static_cast<int>(sizeof grad / sizeof(T)); ++i) {
      if (i < count) recent.add(grad.values[i]);
    }
    totals.merge(recent);
  });
  if constexpr (kIsWatched) {
    const Changes all = block_reduce(own);
    if (threadIdx.x == 0) changes = all;
  }
  return block_reduce(totals);
}

}  // namespace gradkeel::gpu
