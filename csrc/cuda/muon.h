#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/chunking.h"
#include "core/muon.h"
#include "core/slot.h"
#include "cuda/job.h"
#include "cuda/lane.h"
#include "cuda/packs.h"
#include "cuda/reduce.h"

// A thread block's share of Muon's two stages: one chunk.
namespace gradkeel::gpu {

template <class T, int size>
__device__ void accumulate_pack(const PackStorage<T, size>& storage, const Arrays& arrays,
                                const MuonDescent<Lane<T>>& descent, const Dither& dither) {
  const auto raw_grad = storage.load_grad(arrays), raw_moment = storage.load_moment(arrays.exp_avg);
  const uint32_t scale = storage.share_scales(storage.load_scale(arrays.exp_avg));
  const Pack<T, size> grad = storage.gradient(raw_grad);
  Pack<T, size> exp_avg =
      storage.template decode<FirstMomentCodec>(raw_moment, {static_cast<uint16_t>(scale)});
  const Pack<T, size> direction = storage.pack_of([&](int i) {
    Lane<T> moment(exp_avg.values[i]);
    const T ahead = descent.accumulate(Lane<T>(grad.values[i]), moment).raw;
    exp_avg.values[i] = moment.raw;
    return ahead;
  });
  storage.template store_moment<FirstMomentCodec>(exp_avg, arrays.exp_avg,
                                                  storage.first_word(dither));
  if (arrays.param.dtype != DType::kBFloat16) return storage.store_to(arrays.param.data, direction);
  storage.store_to(arrays.param.data, storage.pack_of([&](int i) {
    return static_cast<uint16_t>(round_direction_to_bfloat16(Lane<float>(direction.values[i])) >>
                                 16);
  }));
}

template <class T, int size>
__device__ void descend_pack(const PackStorage<T, size>& storage, const Arrays& arrays,
                             const MuonDescent<Lane<T>>& descent, const Dither& dither,
                             ChangeTotals<T>& changes) {
  const auto raw_direction = storage.load_grad(arrays);
  const Pack<T, size> before = storage.exact_weights(storage.load_weights(arrays));
  const Pack<T, size> direction = storage.gradient(raw_direction);
  const Pack<T, size> weights = storage.pack_of([&](int i) {
    const T after = descent.descend(Lane<T>(before.values[i]), Lane<T>(direction.values[i])).raw;
    changes.add(before.values[i], after);
    return after;
  });
  storage.store_weights(weights, arrays, storage.first_word(dither));
}

template <MuonStage stage, class T, int size>
__device__ Changes run_muon_on_packs(const Slot& slot, const Plan& plan, Elements direction,
                                     Range chunk) {
  const Arrays arrays = arrays_for(stage, slot, direction);
  const MuonDescent<Lane<T>> descent(plan);
  const Dither dither = plan.dither;
  const int64_t end = chunk.begin + chunk.size;
  ChangeTotals<T> changes;
#pragma unroll 1
  for (int64_t first = chunk.begin; first < end; first += kThreads * size) {
    const int64_t at = smaller<int64_t>(first + threadIdx.x * size, end);
    const PackStorage<T, size> storage(arrays.formats(), at,
                                       static_cast<int>(smaller<int64_t>(size, end - at)));
    if constexpr (stage == MuonStage::kMomentum) {
      accumulate_pack(storage, arrays, descent, dither);
    } else {
      descend_pack(storage, arrays, descent, dither, changes);
    }
  }
  return changes.result();
}

// Returns this thread's changes to the weights.
template <MuonStage stage>
__device__ Changes run_muon(const Slot& slot, const Plan& plan, Elements direction, Range chunk) {
  if (direction.dtype == DType::kFloat64) {
    return run_muon_on_packs<stage, double, 2>(slot, plan, direction, chunk);
  }
  return run_muon_on_packs<stage, float, 8>(slot, plan, direction, chunk);
}

__device__ inline void clear_chunk(Elements elements, Range chunk) {
  const int64_t halves = size_of(elements.dtype) / 2;
  uint16_t* to = static_cast<uint16_t*>(elements.data) + chunk.begin * halves;
  for (int64_t at = threadIdx.x; at < chunk.size * halves; at += kThreads) to[at] = 0;
}

}  // namespace gradkeel::gpu
