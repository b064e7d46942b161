#pragma once

#include <cstdint>

#include "core/codecs.h"
#include "core/element.h"
#include "cpu/blocks.h"
#include "cpu/kernels.h"
#include "cpu/storage.h"

// BGE-Adam's update of a block of elements.
namespace gradkeel::GK_ISA {

template <class T>
class Updater {
  using Storage = BlockStorage<T>;
  using Values = typename Storage::Values;

 public:
  GK_INLINE Updater(const UpdateSpan& span, Formats formats)
      : storage_(*span.arrays, formats),
        descent_(*span.plan),
        dither_(span.plan->dither),
        caching_(span.caching) {}

  template <class Watch>
  GK_INLINE void block(int64_t at, bool is_ordinary, Watch& watch) const {
    caching_ == Caching::kKeep ? prefetch<Caching::kKeep>(at) : prefetch<Caching::kBypass>(at);
    const Arrays& arrays = storage_.arrays();
    const Formats formats = storage_.formats();
    typename Storage::Pending first, second;
    const Words random = Words{} + dither_.of_block_at(at);
#pragma GCC unroll 2
    for (int offset = 0; offset < kBlockSize; offset += Storage::kSize) {
      const int64_t place = at + offset;
      Values exp_avg = storage_.template load_moment<FirstMomentCodec>(arrays.exp_avg, place);
      Values exp_avg_sq =
          storage_.template load_moment<SecondMomentCodec>(arrays.exp_avg_sq, place);
      Values weights = storage_.load_weights(place);
      descend(is_ordinary, storage_.load_grad(place), weights, exp_avg, exp_avg_sq, watch);
      if (formats.width == Width::kFull) {
        exp_avg.store_to(arrays.exp_avg.data, place);
        exp_avg_sq.store_to(arrays.exp_avg_sq.data, place);
        storage_.store_exact_weights(weights, place);
        continue;
      }
      const typename Storage::Random own{random, offset};
      storage_.store_rounded_weights(weights, own, place);
      if (formats.width == Width::k16) {
        Storage::store_16_bits(exp_avg.template as<float>(), own, arrays.exp_avg, place);
        Storage::store_16_bits(exp_avg_sq.template as<float>(), own, arrays.exp_avg_sq, place);
      } else {
        first.template add<true>(exp_avg.template as<float>(), offset);
        second.template add<false>(exp_avg_sq.template as<float>(), offset);
      }
    }
    if (formats.width == Width::k8) {
      Storage::template store_8_bits<FirstMomentCodec>(first, {random, 0}, arrays.exp_avg, at);
      Storage::template store_8_bits<SecondMomentCodec>(second, {random, 0}, arrays.exp_avg_sq, at);
    }
  }

 private:
  template <class Stored, Caching caching>
  GK_INLINE void prefetch_moments(int64_t at) const {
    const Arrays& arrays = storage_.arrays();
    constexpr int kBytes = sizeof(Stored) * kBlockSize;
    prefetch_ahead<1, kBytes, caching>(static_cast<Stored*>(arrays.exp_avg.data) + at);
    prefetch_ahead<2, kBytes, caching>(static_cast<Stored*>(arrays.exp_avg_sq.data) + at);
  }

  template <Caching caching>
  GK_INLINE void prefetch(int64_t at) const {
    const Arrays& arrays = storage_.arrays();
    const Formats formats = storage_.formats();
    prefetch_block_of<0, T, caching>(formats.param, arrays.param.data, at);
    prefetch_block_of<3, T, caching>(formats.grad, arrays.grad.data, at);
    if (formats.width == Width::k8) return prefetch_moments<uint8_t, caching>(at);
    if (formats.width == Width::k16) return prefetch_moments<BFloat16, caching>(at);
    prefetch_moments<T, caching>(at);
    if (storage_.has_16_bit_weights())
      prefetch_ahead<1, 2 * kBlockSize, caching>(arrays.residual + at);
  }

  template <class Watch>
  GK_INLINE void descend(bool is_ordinary, const Values& grad, Values& weights, Values& exp_avg,
                         Values& exp_avg_sq, Watch& watch) const {
    grad.each([&](int i, Vec<T> g) GK_LAMBDA {
      Vec<T>&p = weights.vectors[i], &m = exp_avg.vectors[i], &v = exp_avg_sq.vectors[i];
      const Vec<T> before = p;
      if (!is_ordinary) {
        descent_.on_any(g, p, m, v);
      } else if (storage_.formats().width == Width::kFull || !kHasFma) {
        descent_.on_ordinary(g, p, m, v);
      } else {
        descent_.roughly_on_ordinary(g, p, m, v);
      }
      watch.add(before, p);
    });
  }

  Storage storage_;
  Descent<Vec<T>> descent_;
  Dither dither_;
  Caching caching_;
};

}  // namespace gradkeel::GK_ISA
