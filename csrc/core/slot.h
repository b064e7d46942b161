#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/rule.h"

namespace gradkeel {

// One parameter's part in a step, on one device.
struct Slot : Arrays {
  uint32_t rule = 0;  // its place among the step's rules
  int64_t numel = 0;
  int64_t whole_numel = 0;    // more than numel if this is one shard of the parameter
  int64_t first_element = 0;  // of a shard, within the parameter
  Scalars scalars{};
};

// Where a Muon slot has its direction: see core/muon.h.
struct Direction {
  uint32_t slot;
  Elements elements;
};

// Advances the slot's scalars by a step that `sums` steer, and plans that step.
GK_DEVICE inline Plan plan_step(const Rule& rule, const Slot& slot, const Magnitudes& sums,
                                double factor) {
  if (SpikeState* spikes = slot.scalars.spike_state) {
    factor *= spikes->clip(sums.norm * factor, rule.spike_clip);
  }
  Plan plan =
      advance(rule, slot.scalars, sums, slot.whole_numel, factor, slot.param.dtype, slot.width);
  plan.dither = plan.dither.from(slot.first_element);
  return plan;
}

// Clipping a spike needs the gradient's own norm first, so it rules out a single pass.
GK_DEVICE inline bool wants_single_pass(const Slot& slot) {
  return slot.scalars.previous_sums && !slot.scalars.spike_state;
}

// Whether the slot can be updated in the same pass that measures it.
GK_DEVICE inline bool has_single_pass(const Rule& rule, const Slot& slot) {
  return wants_single_pass(slot) && can_steer(rule, *slot.scalars.previous_sums);
}

GK_DEVICE inline Plan plan_single_pass(const Rule& rule, const Slot& slot) {
  return for_unknown_gradient(rule, plan_step(rule, slot, *slot.scalars.previous_sums, 1));
}

// Keeps the sums of the whole gradient for the next step, unless all of this step was skipped.
GK_DEVICE inline void keep_sums(const Rule& rule, const Slot& slot, const Magnitudes& grad,
                                double factor) {
  if (!slot.scalars.previous_sums || std::isnan(factor)) return;
  *slot.scalars.previous_sums = can_steer(rule, grad) ? grad : Magnitudes{};
}

inline std::vector<DenseTensor> gradients_of(const std::vector<Slot>& slots) {
  std::vector<DenseTensor> gradients;
  for (const Slot& slot : slots) gradients.push_back({slot.grad, slot.numel});
  return gradients;
}

// Parameters that share memory must be stepped one after another, as torch's optimizers do.
inline bool parameters_overlap(const std::vector<Slot>& slots) {
  std::vector<std::pair<uintptr_t, uintptr_t>> extents;
  extents.reserve(slots.size());
  for (const Slot& slot : slots) {
    if (slot.numel == 0) continue;
    extents.emplace_back(reinterpret_cast<uintptr_t>(slot.param.at(0)),
                         reinterpret_cast<uintptr_t>(slot.param.at(slot.numel)));
  }
  std::sort(extents.begin(), extents.end());
  const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end();
}

}  // namespace gradkeel
