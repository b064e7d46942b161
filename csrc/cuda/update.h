#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/chunking.h"
#include "core/element.h"
#include "core/slot.h"
#include "cuda/job.h"
#include "cuda/lane.h"
#include "cuda/storage.h"

// A block's update of one chunk.
namespace gradkeel::gpu {

template <class Param, class Grad, Regime regime>
__device__ void update_elements(const Slot& slot, const Plan& plan, Range chunk) {
  using T = Arithmetic<Param>;
  constexpr int kPack = kPackSize<Param>;
  constexpr bool kHasResidual = sizeof(Param) == 2;
  const Descent<regime, Lane<T>> descent(plan);
  auto* const param = static_cast<Param*>(slot.param.data);
  auto* const grad = static_cast<const Grad*>(slot.grad.data);
  auto* const exp_avg = static_cast<Moment<Param>*>(slot.exp_avg.data);
  auto* const exp_avg_sq = static_cast<Moment<Param>*>(slot.exp_avg_sq.data);
  int16_t* const residual = slot.residual;

  const int64_t end = chunk.begin + chunk.size;
#pragma unroll 1
  for (int64_t at = chunk.begin + threadIdx.x * kPack; at < end; at += kThreads * kPack) {
    const int count = static_cast<int>(smaller<int64_t>(kPack, end - at));
    const auto loaded_m = load<Reuse::kNever, kPack>(exp_avg + at, count);
    const auto loaded_v = load<Reuse::kNever, kPack>(exp_avg_sq + at, count);
    const auto loaded_p = load<Reuse::kNever, kPack>(param + at, count);
    const auto loaded_g = load<Reuse::kNever, kPack>(grad + at, count);
    Pack<int16_t, kPack> r{};
    if constexpr (kHasResidual) r = load<Reuse::kNever, kPack>(residual + at, count).unpack();

    auto p = loaded_p.unpack();
    auto m = loaded_m.unpack(), v = loaded_v.unpack();
    const auto g = loaded_g.unpack();
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Lane<T> weight(exact_weight(p.values[i], r.values[i]));
      Lane<T> first(widen(m.values[i])), second(widen(v.values[i]));
      const Lane<T> updated = weight - descent(weight, Lane<T>(widen(g.values[i])), first, second);
      m.values[i] = first.raw;
      v.values[i] = second.raw;
      round_weight(updated.raw, p.values[i], r.values[i]);
    }
    store(m, exp_avg + at, count);
    store(v, exp_avg_sq + at, count);
    store(p, param + at, count);
    if constexpr (kHasResidual) store(r, residual + at, count);
  }
}

template <class Param, class Grad>
__device__ void update_in_regime(const Slot& slot, const Plan& plan, Range chunk) {
  if (plan.regime == Regime::kOrdinary) {
    update_elements<Param, Grad, Regime::kOrdinary>(slot, plan, chunk);
  } else {
    update_elements<Param, Grad, Regime::kAny>(slot, plan, chunk);
  }
}

__device__ inline void update_chunk(const Slot& slot, const Plan& plan, Range chunk) {
  with_type(slot.param.dtype, [&](auto type) {
    using Param = decltype(type);
    if constexpr (sizeof(Param) == 2) {
      if (slot.grad.dtype == DType::kFloat32)
        return update_in_regime<Param, float>(slot, plan, chunk);
    }
    update_in_regime<Param, Param>(slot, plan, chunk);
  });
}

}  // namespace gradkeel::gpu
