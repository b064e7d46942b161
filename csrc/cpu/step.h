#pragma once

#include <cstdint>
#include <vector>

#include "core/magnitudes.h"
#include "core/rule.h"
#include "cpu/dtype.h"
#include "cpu/threads.h"

namespace gradkeel {

enum class Outcome { kPending, kUpdated, kNegligible, kNonFinite };

// One parameter's part in a step. Its four tensors are dense and in the same order.
struct Slot {
  Elements param, grad, exp_avg, exp_avg_sq;
  int64_t numel = 0;
  Scalars scalars{};
  const Rule* rule = nullptr;

  bool measured = false;
  Magnitudes magnitudes;
  Outcome outcome = Outcome::kPending;
};

// Fills in every slot's magnitudes and writes to no tensor.
void measure(std::vector<Slot>& slots, const ThreadPool& pool);

// Steps every slot on its gradient times `clip`, measuring those that are not yet measured.
void update(std::vector<Slot>& slots, double clip, const ThreadPool& pool);

}  // namespace gradkeel
