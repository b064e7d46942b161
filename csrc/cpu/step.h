#pragma once

#include <optional>
#include <vector>

#include "core/magnitudes.h"
#include "core/muon.h"
#include "core/rule.h"
#include "core/slot.h"
#include "core/summary.h"
#include "cpu/threads.h"

namespace gradkeel {

// What a step has found and done for one slot.
struct Progress {
  Magnitudes magnitudes;  // of the whole gradient, by the time of the update
  double factor = 1;      // for the gradient; NaN skips the slot
  Applied applied;
  std::optional<Plan> muon_plan;  // for run_muon(), unless the slot is skipped
  bool measured = false;
  bool updated = false;
};

// These keep an entry of `progress` for each slot.

// Whether measuring may also update the slots that have a single pass. If not, it writes to no
// tensor.
enum class SinglePass : bool { kForbidden, kAllowed };

// Both fill in every slot's magnitudes.
void measure(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
             std::vector<Progress>& progress, const ThreadPool& pool, SinglePass single_pass);
std::vector<Summary> summarize(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
                               std::vector<Progress>& progress, const ThreadPool& pool,
                               SinglePass single_pass);

// Whether to add up the changes of each slot. They must all have been through summarize().
enum class Watch : bool { kNothing, kChanges };

// Steps every slot that is not yet updated on its gradient times its factor. It measures those that
// are not yet measured, in a single pass where they have one. It only plans the step of a Muon
// slot.
void update(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
            std::vector<Progress>& progress, const ThreadPool& pool, Watch watch = Watch::kNothing);

// Takes Muon slots through a stage, after update(). A skipped one gets a direction of zeros.
void run_muon(MuonStage stage, const std::vector<Direction>& directions,
              const std::vector<Slot>& slots, std::vector<Progress>& progress,
              const ThreadPool& pool);

}  // namespace gradkeel
