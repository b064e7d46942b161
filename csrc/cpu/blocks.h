#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/codecs.h"
#include "cpu/group.h"
#include "cpu/kernels.h"
#include "cpu/storage.h"

// Loading and storing the weights and moments of a block of elements, whatever their storage.
namespace gradkeel::GK_ISA {

// What each element of a block adds to the block's random word.
struct Turns {
  constexpr Turns() {
    for (uint32_t i = 0; i < kBlockSize; ++i) words[i] = i * Dither::kElementStride;
  }

  alignas(64) uint32_t words[kBlockSize]{};
};
inline constexpr Turns kTurns;

// A block is taken in groups of kSize elements.
template <class T>
class BlockStorage {
 public:
  static constexpr int kSize = kGroupSize<T>;
  using Values = Group<T>;
  // Narrow moments pass through float32, also beside float64 weights.
  using Singles = Group<float, kSize>;
  using Single = Vec<float>;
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

  GK_INLINE BlockStorage(const Arrays& arrays, Formats formats)
      : formats_(formats), arrays_(arrays) {}

  GK_INLINE const Arrays& arrays() const { return arrays_; }
  GK_INLINE Formats formats() const { return formats_; }
  GK_INLINE bool has_16_bit_weights() const { return sizeof(T) == 4 && is_16_bit(formats_.param); }

  GK_INLINE Values load_grad(int64_t at) const {
    return Values::load_as(formats_.grad, arrays_.grad.data, at);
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

 private:
  Formats formats_;
  Arrays arrays_;
};

// Calls `update` for what is left of a span after its whole blocks, with copies that zeros fill up
// to a block.
template <class T, class Update>
GK_INLINE void with_padded_tail(const UpdateSpan& span, Update update) {
  const int64_t count = span.range.size % kBlockSize;
  const int64_t at = span.range.begin + span.range.size - count;
  const Arrays& home = *span.arrays;
  const int64_t narrow_bytes = home.width == Width::k16 ? 2 : 1;
  const int64_t moment_bytes = home.width == Width::kFull ? sizeof(T) : narrow_bytes;
  Arrays padded = home;
  void* residual = home.residual;
  struct Copy {
    void** pointer;
    int64_t bytes;
    char* home;
    T values[kBlockSize];
  } copies[] = {{&padded.grad.data, size_of(home.grad.dtype), nullptr, {}},
                {&padded.param.data, size_of(home.param.dtype), nullptr, {}},
                {&padded.exp_avg.data, moment_bytes, nullptr, {}},
                {&padded.exp_avg_sq.data, moment_bytes, nullptr, {}},
                {&residual, sizeof(int16_t), nullptr, {}}};
  for (Copy& copy : copies) {
    if (!*copy.pointer) continue;
    copy.home = static_cast<char*>(*copy.pointer) + at * copy.bytes;
    *copy.pointer = std::memcpy(copy.values, copy.home, count * copy.bytes);
  }
  padded.residual = static_cast<int16_t*>(residual);
  if (home.exp_avg.scales) padded.exp_avg.scales += at / kBlockSize;
  if (home.exp_avg_sq.scales) padded.exp_avg_sq.scales += at / kBlockSize;
  Plan plan = *span.plan;
  plan.dither = plan.dither.from(at);
  update(UpdateSpan{&padded, {0, kBlockSize}, &plan, span.caching, span.changes});
  copies[0].home = nullptr;  // The gradient is not written.
  for (const Copy& copy : copies) {
    if (copy.home) std::memcpy(copy.home, copy.values, count * copy.bytes);
  }
}

}  // namespace gradkeel::GK_ISA
