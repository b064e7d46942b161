#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/job.h"
#include "cuda/layout.h"

// Everything that calls the CUDA runtime. Nothing here allocates device memory or waits for the
// device, and a call that fails throws std::runtime_error. A layout needs at least one tensor,
// and its table serves one pass over them.
namespace gradkeel::gpu {

// Where work is queued, and the scratch memory of its layout.
struct Queue {
  int device;
  void* stream;
  void* scratch;
};

int64_t cache_bytes(int device);

// The CUDA version and the architectures that this was built for.
std::string build_description();

// Carries the table to scratch memory as launch arguments, which a CUDA graph keeps a copy of.
void upload(const Layout& layout, const Queue& queue);

inline Rows<Magnitudes> rows_of(const Magnitudes* table) {
  return {reinterpret_cast<const double*>(table), sizeof(Magnitudes) / sizeof(double)};
}

// Both fill a row of the table for each tensor.
void measure(const StepLayout& layout, const Queue& queue, Magnitudes* table);
void measure(const SummaryLayout& layout, const Queue& queue, Stats* table);

// As measure(), and on the way updates the slots that have a single pass. update() must follow.
void single_pass(const StepLayout& layout, const Queue& queue, Magnitudes* table);
void single_pass(const StepLayout& layout, const Queue& queue, Stats* table);

// Adds up a table, and checks the settings and scalars that only the device can read.
void conclude(const StepLayout& layout, const Queue& queue, Rows<Magnitudes> table,
              GradSummary* summary);

// Steps each remaining slot on its gradient times its factor, or skips it if that is NaN. Factors
// without data are 1. With `applied`, any single pass before must have taken statistics. It only
// plans the step of a Muon slot.
void update(const StepLayout& layout, const Queue& queue, Rows<Magnitudes> table,
            Rows<double> factors, Applied* applied = nullptr);

// As single_pass() and then update() without factors. If no slot wants one, this is one launch.
void measure_and_update(const StepLayout& layout, const Queue& queue, Magnitudes* table);

// The stages of core/muon.h, after either kind of update. A skipped slot gets a direction of zeros.
void write_directions(const StepLayout& layout, const Queue& queue,
                      const std::vector<Direction>& directions);
void follow_directions(const StepLayout& layout, const Queue& queue,
                       const std::vector<Direction>& directions, Applied* applied = nullptr);

}  // namespace gradkeel::gpu
