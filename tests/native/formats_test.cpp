#include "formats.h"

#include "cpu/step.h"

namespace gradkeel::test {

void test_formats() {
  for (const bool with_stats : {false, true}) {
    check_formats({1, 31, 63, 64, 65, 1030, 16385 + 64}, [&](const std::vector<Slot>& slots) {
      const TestPool pool(2, true);
      std::vector<Progress> progress;
      if (with_stats) summarize(slots, {kRule}, progress, pool, SinglePass::kAllowed);
      update(slots, {kRule}, progress, pool);
    });
  }
  check_muon_formats({5, 1, 63, 64, 1030, 16385 + 64},
                     [](const auto& slots, const Rule& rule, const auto& directions) {
                       const TestPool pool(2, true);
                       std::vector<Progress> progress;
                       update(slots, {rule}, progress, pool);
                       run_muon(MuonStage::kMomentum, directions, slots, progress, pool);
                       run_muon(MuonStage::kDescent, directions, slots, progress, pool);
                     });
}

}  // namespace gradkeel::test
