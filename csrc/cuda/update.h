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
#include "cuda/reduce.h"
#include "cuda/storage.h"

// A thread block's update of one chunk. One loop serves all types: its branches on them are the
// same in every thread, and cost little beside the memory traffic.
namespace gradkeel::gpu {

// A thread's share of a chunk's Changes. Elements past the end stay zeros.
template <class T>
struct ChangeTotals {
  T weight_squares = 0, update_squares = 0;
  uint32_t changed = 0;

  __device__ void add(T before, T after) {
    weight_squares = std::fma(after, after, weight_squares);
    update_squares = std::fma(after - before, after - before, update_squares);
    changed += after != before;
  }
  __device__ Changes result() const {
    return {weight_squares, update_squares, static_cast<double>(changed)};
  }
};

// A thread's `size` consecutive elements of every array, with arithmetic in T.
template <class T, int size>
class PackUpdate {
  using Values = Pack<T, size>;
  using Single = Lane<float>;
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  // This many neighbouring threads share a block of 8-bit moments. The first holds its scales.
  static constexpr int kSharers = kBlockSize / size;

 public:
  // Starts all loads before anything waits for one. `count` may be zero, but all threads of a warp
  // must take part.
  __device__ PackUpdate(const Arrays& arrays, Formats formats, int64_t at, int count)
      : arrays_(arrays), formats_(formats), at_(at), count_(count) {
    exp_avg_ = load_moment(arrays.exp_avg);
    exp_avg_sq_ = load_moment(arrays.exp_avg_sq);
    param_ = load_values(arrays.param.data, formats.param);
    grad_ = load_values(arrays.grad.data, formats.grad);
    if (has_residual()) residual_ = load<Reuse::kNever, size>(arrays.residual + at, count);
    if (formats.width == Width::k8 && holds_scales()) {
      scales_ = arrays.exp_avg.scales[block()].bits |
                uint32_t{arrays.exp_avg_sq.scales[block()].bits} << 16;
    }
  }

  // Elements past the end are zeros.
  __device__ Values gradient() const { return widened(grad_, formats_.grad); }

  template <class Watch>
  __device__ void run(const Values& grad, const Descent<Lane<T>>& descent, bool is_ordinary,
                      const Dither& dither, Watch& watch) const {
    const uint32_t scales =
        formats_.width == Width::k8 ? from_lane(scales_, threadIdx.x / kSharers * kSharers) : 0;
    Values exp_avg = decode<FirstMomentCodec>(exp_avg_, {static_cast<uint16_t>(scales)});
    Values exp_avg_sq =
        decode<SecondMomentCodec>(exp_avg_sq_, {static_cast<uint16_t>(scales >> 16)});
    Values weights = exact_weights();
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
    const uint32_t random = dither.of_block_at(at_) +
                            static_cast<uint32_t>(at_ & (kBlockSize - 1)) * Dither::kElementStride;
    store_moment<FirstMomentCodec>(exp_avg, arrays_.exp_avg, random);
    store_moment<SecondMomentCodec>(exp_avg_sq, arrays_.exp_avg_sq, random);
    store_weights(weights, random);
  }

 private:
  // Room for a pack of any type, as it arrives from memory.
  struct Raw {
    template <class Stored>
    __device__ static Raw of(const void* array, int64_t at, int count) {
      const auto loaded = load<Reuse::kNever, size>(static_cast<const Stored*>(array) + at, count);
      Raw raw{};
      memcpy(&raw, &loaded, sizeof loaded);
      return raw;
    }

    template <class Stored>
    __device__ Pack<Stored, size> as() const {
      Pack<Stored, size> pack;
      memcpy(&pack, this, sizeof pack);
      return pack;
    }

    uint32_t words[sizeof(Values) / 4];
  };

  template <class Make>
  __device__ static auto pack_of(Make make) {
    Pack<decltype(make(0)), size> pack;
#pragma unroll
    for (int i = 0; i < size; ++i) pack.values[i] = make(i);
    return pack;
  }

  __device__ static uint32_t word(uint32_t first, int i) {
    return first + i * Dither::kElementStride;
  }

  template <class Stored>
  __device__ static Values widened(const Raw& raw) {
    const auto pack = raw.template as<Stored>();
    return pack_of([&](int i) -> T { return widen(pack.values[i]); });
  }

  __device__ static Values widened(const Raw& raw, DType dtype) {
    if (kIsFloat && dtype == DType::kBFloat16) return widened<BFloat16>(raw);
    if (kIsFloat && dtype == DType::kFloat16) return widened<Float16>(raw);
    return widened<T>(raw);
  }

  __device__ int64_t block() const { return static_cast<uint64_t>(at_) / kBlockSize; }
  __device__ bool holds_scales() const { return threadIdx.x % kSharers == 0 && count_ > 0; }
  __device__ bool has_residual() const {
    return kIsFloat && formats_.width == Width::kFull && is_16_bit(formats_.param);
  }

  __device__ Raw load_values(const void* array, DType dtype) const {
    if (kIsFloat && is_16_bit(dtype)) return Raw::template of<uint16_t>(array, at_, count_);
    return Raw::template of<T>(array, at_, count_);
  }

  __device__ Raw load_moment(Moment moment) const {
    if (formats_.width == Width::k8) return Raw::template of<uint8_t>(moment.data, at_, count_);
    if (formats_.width == Width::k16) return Raw::template of<uint16_t>(moment.data, at_, count_);
    return Raw::template of<T>(moment.data, at_, count_);
  }

  template <class Codec>
  __device__ Values decode(const Raw& raw, BFloat16 scale) const {
    if (formats_.width == Width::kFull) return widened<T>(raw);
    if (formats_.width == Width::k16) return widened<BFloat16>(raw);
    const Codec codec(scale);
    const auto codes = raw.template as<std::conditional_t<Codec::kIsSigned, int8_t, uint8_t>>();
    return pack_of([&](int i) -> T { return codec.template decode<Single>(codes.values[i]).raw; });
  }

  __device__ Values exact_weights() const {
    const Values rounded = widened(param_, formats_.param);
    if constexpr (kIsFloat) {
      if (has_residual()) {
        const auto residual = residual_.unpack();
        return pack_of([&](int i) {
          return exact_weight(rounded.values[i], residual.values[i], formats_.param);
        });
      }
    }
    return rounded;
  }

  template <class Stored>
  __device__ void store_to(void* array, const Pack<Stored, size>& pack) const {
    store(pack, static_cast<Stored*>(array) + at_, count_);
  }

  template <class Codec>
  __device__ void store_moment(const Values& values, Moment moment, uint32_t random) const {
    if (formats_.width == Width::kFull) return store_to(moment.data, values);
    const auto singles = pack_of([&](int i) { return Single(values.values[i]); });
    if (formats_.width == Width::k16) {
      return store_to(moment.data, pack_of([&](int i) {
                        return static_cast<uint16_t>(
                            round_moment_to_bfloat16(singles.values[i], word(random, i)) >> 16);
                      }));
    }
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < size; ++i) peak = larger(peak, abs(singles.values[i]).bits());
#pragma unroll
    for (int distance = 1; distance < kSharers; distance *= 2) {
      peak = larger(peak, from_lane(peak, threadIdx.x ^ distance));
    }
    const BFloat16 scale = Codec::scale_for(peak);
    if (holds_scales()) moment.scales[block()] = scale;
    const Codec codec(scale);
    store_to(moment.data, pack_of([&](int i) {
               const Single value = singles.values[i];
               const uint32_t sign = value.bits() >> 24 & 0x80;
               return static_cast<uint8_t>(larger(codec.encode(value, word(random, i)), 0) |
                                           (Codec::kIsSigned ? sign : 0));
             }));
  }

  __device__ void store_weights(const Values& weights, [[maybe_unused]] uint32_t random) const {
    if constexpr (kIsFloat) {
      if (is_16_bit(formats_.param)) {
        Pack<int16_t, size> residual;
        const auto rounded = [&](auto type) {
          if (has_residual()) {
            return pack_of([&](int i) {
              round_weight(weights.values[i], type, residual.values[i]);
              return type.bits;
            });
          }
          return pack_of([&](int i) {
            round_weight_at_random(weights.values[i], type, word(random, i));
            return type.bits;
          });
        };
        store_to(arrays_.param.data,
                 formats_.param == DType::kBFloat16 ? rounded(BFloat16{}) : rounded(Float16{}));
        if (has_residual()) store_to(arrays_.residual, residual);
        return;
      }
    }
    store_to(arrays_.param.data, weights);
  }

  const Arrays& arrays_;
  Formats formats_;
  int64_t at_;
  int count_;
  Raw exp_avg_, exp_avg_sq_, param_, grad_;
  Loaded<int16_t, size> residual_{};
  uint32_t scales_ = 0;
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
