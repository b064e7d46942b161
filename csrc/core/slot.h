#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/rule.h"

namespace gradkeel {

// One parameter's part in a step. Its tensors are dense, in the same order, and on one device.
// The gradient has the parameter's type or its arithmetic type.
struct Slot {
  Elements param, grad, exp_avg, exp_avg_sq;
  int16_t* residual = nullptr;  // for 16-bit parameters
  int64_t numel = 0;
  int64_t whole_numel = 0;  // more than numel if this is one shard of the parameter
  Scalars scalars{};
  uint32_t rule = 0;  // its place among the step's rules
};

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
