#pragma once

#include <cstdint>
#include <type_traits>

#include "core/muon.h"
#include "cpu/accumulators.h"
#include "cpu/blocks.h"
#include "cpu/kernels.h"

// Muon's two stages, on the arrays that arrays_for() gives. One loop serves all formats, because
// the matrix products between the stages take far longer.
namespace gradkeel::GK_ISA {

template <class T>
class MuonUpdater {
  using Storage = BlockStorage<T>;
  using Values = typename Storage::Values;

 public:
  GK_INLINE explicit MuonUpdater(const UpdateSpan& span)
      : storage_(*span.arrays, span.arrays->formats()),
        descent_(*span.plan),
        dither_(span.plan->dither) {}

  GK_INLINE void accumulate(int64_t at) const {
    const Moment moment = storage_.arrays().exp_avg;
    const Width width = storage_.formats().width;
    const Words random = Words{} + dither_.of_block_at(at);
    typename Storage::Pending pending;
    for (int offset = 0; offset < kBlockSize; offset += Storage::kSize) {
      const int64_t place = at + offset;
      const Values grad = storage_.load_grad(place);
      Values exp_avg = storage_.template load_moment<FirstMomentCodec>(moment, place);
      store_direction(Values::of([&](int i) GK_LAMBDA {
                        return descent_.accumulate(grad.vectors[i], exp_avg.vectors[i]);
                      }),
                      place);
      if (width == Width::kFull) {
        exp_avg.store_to(moment.data, place);
      } else if (width == Width::k16) {
        Storage::store_16_bits(exp_avg.template as<float>(), {random, offset}, moment, place);
      } else {
        pending.template add<true>(exp_avg.template as<float>(), offset);
      }
    }
    if (width == Width::k8) {
      Storage::template store_8_bits<FirstMomentCodec>(pending, {random, 0}, moment, at);
    }
  }

  GK_INLINE void descend(int64_t at, ChangeAccumulator<T>& changes) const {
    const Words random = Words{} + dither_.of_block_at(at);
    for (int offset = 0; offset < kBlockSize; offset += Storage::kSize) {
      const int64_t place = at + offset;
      const Values direction = storage_.load_grad(place), before = storage_.load_weights(place);
      const Values weights = Values::of([&](int i) GK_LAMBDA {
        const Vec<T> after = descent_.descend(before.vectors[i], direction.vectors[i]);
        changes.add(before.vectors[i], after);
        return after;
      });
      if (storage_.formats().width == Width::kFull) {
        storage_.store_exact_weights(weights, place);
      } else {
        storage_.store_rounded_weights(weights, {random, offset}, place);
      }
    }
  }

 private:
  GK_INLINE void store_direction(const Values& direction, int64_t at) const {
    const Elements to = storage_.arrays().param;
    if constexpr (std::is_same_v<T, float>) {
      if (to.dtype == DType::kBFloat16) {
        return Storage::store_bfloat16(to.data, at, [&](int i) GK_LAMBDA {
          return round_direction_to_bfloat16(direction.vectors[i]);
        });
      }
    }
    direction.store_to(to.data, at);
  }

  Storage storage_;
  MuonDescent<Vec<T>> descent_;
  Dither dither_;
};

template <class T>
__attribute__((noinline)) void run_muon_on_blocks(MuonStage stage, const UpdateSpan& span) {
  const MuonUpdater<T> updater(span);
  const int64_t end = span.range.begin + span.range.size / kBlockSize * kBlockSize;
  if (stage == MuonStage::kMomentum) {
    for (int64_t at = span.range.begin; at < end; at += kBlockSize) updater.accumulate(at);
    return;
  }
  ChangeAccumulator<T> changes;
  for (int64_t at = span.range.begin; at < end; at += kBlockSize) {
    if (at % kStretch<T> == 0) changes.end_stretch();
    updater.descend(at, changes);
  }
  changes.end_stretch();
  span.changes->merge(changes.result());
}

template <class T>
void run_muon(MuonStage stage, const UpdateSpan& span) {
  run_muon_on_blocks<T>(stage, span);
  if (span.range.size % kBlockSize == 0) return;
  with_padded_tail<T>(
      span, [&](const UpdateSpan& tail) GK_LAMBDA { run_muon_on_blocks<T>(stage, tail); });
}

}  // namespace gradkeel::GK_ISA
