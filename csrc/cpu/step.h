#pragma once

#include <vector>

#include "core/magnitudes.h"
#include "core/rule.h"
#include "core/slot.h"
#include "cpu/threads.h"

namespace gradkeel {

// What a step has found and done for one slot.
struct Progress {
  Magnitudes magnitudes;  // of the whole gradient, by the time of the update
  double factor = 1;      // for the gradient; NaN skips the slot
  Betas betas;
  bool measured = false;
  bool updated = false;
};

// These keep an entry of `progress` for each slot.

// Fills in every slot's magnitudes and writes to no tensor.
void measure(const std::vector<Slot>& slots, std::vector<Progress>& progress,
             const ThreadPool& pool);

// Steps every slot on its gradient times its factor, measuring those that are not yet measured.
void update(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
            std::vector<Progress>& progress, const ThreadPool& pool);

}  // namespace gradkeel
