#pragma once

#include <cstdint>
#include <vector>

#include "core/magnitudes.h"
#include "core/rule.h"
#include "cpu/dtype.h"
#include "cpu/threads.h"

namespace gradkeel {

enum class Outcome { kPending, kUpdated, kNegligible, kNonFinite };

// One parameter's part in a step. Its tensors are dense and in the same order.
struct Slot {
  Elements param, grad, exp_avg, exp_avg_sq;
  int16_t* residual = nullptr;  // for 16-bit parameters
  int64_t numel = 0;
  int64_t whole_numel = 0;  // more than numel if this is one shard of the parameter
  Scalars scalars{};
  const Rule* rule = nullptr;

  bool measured = false;
  Magnitudes magnitudes;  // of the whole gradient, by the time of the update
  Outcome outcome = Outcome::kPending;
};

// Fills in every slot's magnitudes and writes to no tensor.
void measure(std::vector<Slot>& slots, const ThreadPool& pool);

// Steps every slot on its gradient times `clip`, measuring those that are not yet measured.
void update(std::vector<Slot>& slots, double clip, const ThreadPool& pool);

}  // namespace gradkeel
