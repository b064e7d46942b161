#pragma once

#include <cstdint>
#include <type_traits>

#include "core/codecs.h"
#include "core/element.h"
#include "cpu/group.h"
#include "cpu/kernels.h"
#include "cpu/storage.h"

// The update of a block of elements, whatever their storage.
namespace gradkeel::GK_ISA {

// What each element of a block adds to the block's random word.
struct Turns {
  constexpr Turns() {
    for (uint32_t i = 0; i < kBlockSize; ++i) words[i] = i * Dither::kElementStride;
  }

  alignas(64) uint32_t words[kBlockSize]{};
};
inline constexpr Turns kTurns;

template <class T>
class Updater {
  static constexpr int kSize = kGroupSize<T>;
  using Values = Group<T>;
  // Narrow moments pass through float32, also beside float64 weights.
  using Singles = Group<float, kSize>;
  using Single = Vec<float>;

 public:
  GK_INLINE Updater(const UpdateSpan& span, Formats formats)
      : formats_(formats),
        arrays_(*span.arrays),
        descent_(*span.plan),
        dither_(span.plan->dither),
        caching_(span.caching) {}

  template <class Watch>
  GK_INLINE void block(int64_t at, bool is_ordinary, Watch& watch) const {
    caching_ == Caching::kKeep ? prefetch<Caching::kKeep>(at) : prefetch<Caching::kBypass>(at);
    Pending first, second;
    const Words random = Words{} + dither_.of_block_at(at);
#pragma GCC unroll 2
    for (int offset = 0; offset < kBlockSize; offset += kSize) {
      const int64_t place = at + offset;
      Values exp_avg = load_moment<FirstMomentCodec>(arrays_.exp_avg, place);
      Values exp_avg_sq = load_moment<SecondMomentCodec>(arrays_.exp_avg_sq, place);
      Values weights = load_weights(place);
      descend(is_ordinary, Values::load_as(formats_.grad, arrays_.grad.data, place), weights,
              exp_avg, exp_avg_sq, watch);
      if (formats_.width == Width::kFull) {
        exp_avg.store_to(arrays_.exp_avg.data, place);
        exp_avg_sq.store_to(arrays_.exp_avg_sq.data, place);
        store_exact_weights(weights, place);
        continue;
      }
      const Random own{random, offset};
      store_rounded_weights(weights, own, place);
      if (formats_.width == Width::k16) {
        store_16_bits(exp_avg.template as<float>(), own, arrays_.exp_avg, place);
        store_16_bits(exp_avg_sq.template as<float>(), own, arrays_.exp_avg_sq, place);
      } else {
        first.template add<true>(exp_avg.template as<float>(), offset);
        second.template add<false>(exp_avg_sq.template as<float>(), offset);
      }
    }
    if (formats_.width == Width::k8) {
      store_8_bits<FirstMomentCodec>(first, {random, 0}, arrays_.exp_avg, at);
      store_8_bits<SecondMomentCodec>(second, {random, 0}, arrays_.exp_avg_sq, at);
    }
  }

 private:
  static constexpr int kBlockVectors = kBlockSize / Single::kLanes;

  // The random words of a block's vectors, from an element on.
  struct Random {
    GK_INLINE Words operator[](int vector) const {
      return of_block + load_lanes<Words>(kTurns.words + offset + vector * Single::kLanes);
    }

    Words of_block;
    int offset;
  };

  // A block of a moment, which waits for its scale.
  struct Pending {
    template <bool is_signed>
    GK_INLINE void add(const Singles& group, int offset) {
      group.each([&](int i, Single x) GK_LAMBDA {
        values[offset / Single::kLanes + i] = x.raw;
        const Ints magnitude = (Ints)(is_signed ? abs(x) : x).bits();
        peak = peak > magnitude ? peak : magnitude;
      });
    }

    Floats values[kBlockVectors];
    Ints peak{};
  };

  template <class Stored, Caching caching>
  GK_INLINE void prefetch_moments(int64_t at) const {
    constexpr int kBytes = sizeof(Stored) * kBlockSize;
    prefetch_ahead<1, kBytes, caching>(static_cast<Stored*>(arrays_.exp_avg.data) + at);
    prefetch_ahead<2, kBytes, caching>(static_cast<Stored*>(arrays_.exp_avg_sq.data) + at);
  }

  template <Caching caching>
  GK_INLINE void prefetch(int64_t at) const {
    prefetch_block_of<0, T, caching>(formats_.param, arrays_.param.data, at);
    prefetch_block_of<3, T, caching>(formats_.grad, arrays_.grad.data, at);
    if (formats_.width == Width::k8) return prefetch_moments<uint8_t, caching>(at);
    if (formats_.width == Width::k16) return prefetch_moments<BFloat16, caching>(at);
    prefetch_moments<T, caching>(at);
    if (has_16_bit_weights()) prefetch_ahead<1, 2 * kBlockSize, caching>(arrays_.residual + at);
  }

  GK_INLINE bool has_16_bit_weights() const { return sizeof(T) == 4 && is_16_bit(formats_.param); }

  template <class Watch>
  GK_INLINE void descend(bool is_ordinary, const Values& grad, Values& weights, Values& exp_avg,
                         Values& exp_avg_sq, Watch& watch) const {
    grad.each([&](int i, Vec<T> g) GK_LAMBDA {
      Vec<T>&p = weights.vectors[i], &m = exp_avg.vectors[i], &v = exp_avg_sq.vectors[i];
      const Vec<T> before = p;
      if (!is_ordinary) {
        descent_.on_any(g, p, m, v);
      } else if (formats_.width == Width::kFull || !kHasFma) {
        descent_.on_ordinary(g, p, m, v);
      } else {
        descent_.roughly_on_ordinary(g, p, m, v);
      }
      watch.add(before, p);
    });
  }

  template <class Codec>
  GK_INLINE Values load_moment(Moment moment, int64_t at) const {
    if (formats_.width == Width::kFull) return Values::template load_from<T>(moment.data, at);
    if (formats_.width == Width::k16) {
      return Singles::template load_from<BFloat16>(moment.data, at).template as<T>();
    }
    const Codec codec(moment.scales[static_cast<uint64_t>(at) / kBlockSize]);
    const uint8_t* codes = static_cast<const uint8_t*>(moment.data) + at;
    return Singles::of([&](int i) GK_LAMBDA {
             const Bytes bytes = load_lanes<Bytes>(codes + i * Single::kLanes);
             return codec.template decode<Single>(Codec::kIsSigned ? native::widen_signed(bytes)
                                                                   : native::widen(bytes));
           })
        .template as<T>();
  }

  template <class Round>
  GK_INLINE static void store_bfloat16(void* array, int64_t at, Round round) {
    BFloat16* to = static_cast<BFloat16*>(array) + at;
    GK_UNROLL
    for (int i = 0; i < Singles::kVectors; i += 2) {
      native::store_high_halves(round(i), round(i + 1), to + i * Single::kLanes);
    }
  }

  GK_INLINE static void store_16_bits(const Singles& values, Random random, Moment moment,
                                      int64_t at) {
    store_bfloat16(moment.data, at, [&](int i) GK_LAMBDA {
      return round_moment_to_bfloat16(values.vectors[i], random[i]);
    });
  }

  template <class Codec>
  GK_INLINE static void store_8_bits(const Pending& block, Random random, Moment moment,
                                     int64_t at) {
    const BFloat16 scale = Codec::scale_for(native::largest_lane(block.peak));
    moment.scales[static_cast<uint64_t>(at) / kBlockSize] = scale;
    const Codec codec(scale);
#pragma GCC unroll 2
    for (int first = 0; first < kBlockVectors; first += 4) {
      Ints codes[4];
      GK_UNROLL
      for (int i = 0; i < 4; ++i) {
        codes[i] = codec.encode(Single(block.values[first + i]), random[first + i]);
      }
      native::store_codes<Codec::kIsSigned>(
          codes, block.values + first,
          static_cast<uint8_t*>(moment.data) + at + first * Single::kLanes);
    }
  }

  GK_INLINE Values load_weights(int64_t at) const {
    const Values rounded = Values::load_as(formats_.param, arrays_.param.data, at);
    if constexpr (std::is_same_v<T, float>) {
      if (formats_.width == Width::kFull && has_16_bit_weights()) {
        const auto exact = [&](auto type) GK_LAMBDA {
          return Values::of([&](int i) GK_LAMBDA {
            return add_residual<decltype(type)>(rounded.vectors[i],
                                                arrays_.residual + at + i * Single::kLanes);
          });
        };
        return formats_.param == DType::kBFloat16 ? exact(BFloat16{}) : exact(Float16{});
      }
    }
    return rounded;
  }

  GK_INLINE void store_exact_weights(const Values& weights, int64_t at) const {
    if constexpr (std::is_same_v<T, float>) {
      const auto store_as = [&](auto type) GK_LAMBDA {
        weights.each([&](int i, Single x) GK_LAMBDA {
          const int64_t place = at + i * Single::kLanes;
          store_with_residual(x, static_cast<decltype(type)*>(arrays_.param.data) + place,
                              arrays_.residual + place);
        });
      };
      if (formats_.param == DType::kBFloat16) return store_as(BFloat16{});
      if (formats_.param == DType::kFloat16) return store_as(Float16{});
    }
    weights.store_to(arrays_.param.data, at);
  }

  GK_INLINE void store_rounded_weights(const Values& weights, [[maybe_unused]] Random random,
                                       int64_t at) const {
    if constexpr (std::is_same_v<T, float>) {
      if (formats_.param == DType::kBFloat16) {
        return store_bfloat16(arrays_.param.data, at, [&](int i) GK_LAMBDA {
          return round_weight_to_bfloat16(weights.vectors[i], random[i]);
        });
      }
      if (formats_.param == DType::kFloat16) {
        return weights.each([&](int i, Single x) GK_LAMBDA {
          store_lanes(native::to_saturated_float16(round_weight_to_float16(x, random[i]).raw),
                      static_cast<Float16*>(arrays_.param.data) + at + i * Single::kLanes);
        });
      }
    }
    weights.store_to(arrays_.param.data, at);
  }

  Formats formats_;
  Arrays arrays_;
  Descent<Vec<T>> descent_;
  Dither dither_;
  Caching caching_;
};

}  // namespace gradkeel::GK_ISA
