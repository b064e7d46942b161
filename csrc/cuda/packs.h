#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/changes.h"
#include "core/codecs.h"
#include "cuda/lane.h"
#include "cuda/reduce.h"
#include "cuda/storage.h"

// Loading and storing one thread's weights and moments, whatever their storage.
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

// A thread's `size` consecutive elements of every array, with arithmetic in T. A load does not
// wait for memory until its result is decoded.
template <class T, int size>
class PackStorage {
  using Values = Pack<T, size>;
  using Single = Lane<float>;
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  // This many neighbouring threads share a block of 8-bit moments. The first holds its scales.
  static constexpr int kSharers = kBlockSize / size;

 public:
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

  struct RawWeights {
    Raw rounded;
    Loaded<int16_t, size> residual{};
  };

  // `count` may be zero, but all threads of a warp must take part.
  __device__ PackStorage(Formats formats, int64_t at, int count)
      : formats_(formats), at_(at), count_(count) {}

  template <class Make>
  __device__ static auto pack_of(Make make) {
    Pack<decltype(make(0)), size> pack;
#pragma unroll
    for (int i = 0; i < size; ++i) pack.values[i] = make(i);
    return pack;
  }

  __device__ uint32_t first_word(const Dither& dither) const {
    return word(dither.of_block_at(at_), static_cast<int>(at_ & (kBlockSize - 1)));
  }

  __device__ Raw load_grad(const Arrays& arrays) const {
    return load_values(arrays.grad.data, formats_.grad);
  }

  __device__ Values gradient(const Raw& raw) const { return widened(raw, formats_.grad); }

  __device__ RawWeights load_weights(const Arrays& arrays) const {
    RawWeights raw{load_values(arrays.param.data, formats_.param)};
    if (has_residual()) raw.residual = load<Reuse::kNever, size>(arrays.residual + at_, count_);
    return raw;
  }

  // The bits of an 8-bit moment's scale, in the thread that holds it.
  __device__ uint32_t load_scale(Moment moment) const {
    return formats_.width == Width::k8 && holds_scales() ? moment.scales[block()].bits : 0;
  }

  __device__ uint32_t share_scales(uint32_t loaded) const {
    return formats_.width == Width::k8 ? from_lane(loaded, threadIdx.x / kSharers * kSharers) : 0;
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

  __device__ Values exact_weights(const RawWeights& raw) const {
    const Values rounded = widened(raw.rounded, formats_.param);
    if constexpr (kIsFloat) {
      if (has_residual()) {
        const auto residual = raw.residual.unpack();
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

  __device__ void store_weights(const Values& weights, const Arrays& arrays,
                                [[maybe_unused]] uint32_t random) const {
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
        store_to(arrays.param.data,
                 formats_.param == DType::kBFloat16 ? rounded(BFloat16{}) : rounded(Float16{}));
        if (has_residual()) store_to(arrays.residual, residual);
        return;
      }
    }
    store_to(arrays.param.data, weights);
  }

 private:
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

  Formats formats_;
  int64_t at_;
  int count_;
};

}  // namespace gradkeel::gpu
