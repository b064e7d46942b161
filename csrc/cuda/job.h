#pragma once

#include <cstddef>
#include <cstdint>

#include "core/chunking.h"
#include "core/dtype.h"
#include "core/element.h"
#include "core/magnitudes.h"
#include "core/rule.h"
#include "core/slot.h"
#include "core/summary.h"

// What the host hands to the kernels. Every pointer here is to device memory.
namespace gradkeel::gpu {

// Every block has this many threads, and takes one chunk.
inline constexpr int kThreads = 128;

// The most that one launch carries to the device as its argument.
inline constexpr size_t kLaunchArgsBytes = 32000;

// Small chunks, because all those in progress share the L2 cache.
using GpuChunking = Chunking<8192, 4096>;

// Items that each take a run of consecutive numbers: item i those from starts[i] to starts[i + 1].
struct Runs {
  const uint32_t* starts;
  uint32_t count;
};

// Where the blocks that sum one tensor's chunks meet. Even an empty tensor has a chunk.
template <class Partial>
struct Reduction {
  Runs chunks;         // of each tensor
  uint32_t* arrivals;  // for each tensor, from zero
  Partial* partials;   // for each chunk
};

// Settings that are given as tensors on the device are read there. The others have no data.
struct LiveRule {
  Rule rule;
  Elements lr, beta1, beta2;
};

enum Decision : uint32_t { kPending, kSkip, kUpdate, kSinglePass, kMuon };

// One pass over all chunks of one slot.
struct Task {
  uint32_t slot;
  bool is_update;  // or else it measures
};

struct StepJob {
  const Slot* slots;
  const LiveRule* rules;
  Reduction<Magnitudes> reduction;
  Reduction<Summary> summaries;  // in its place, for a single pass with statistics
  Reduction<Changes> changes;    // for a step with statistics
  uint32_t* decisions;           // for each slot, from kPending
  Plan* plans;                   // for each slot

  // For measuring and updating in one launch.
  const Task* tasks;
  Runs tickets;  // of each task
  uint32_t* next_ticket;
};

// The first values of each row of a float64 table. With a stride of 0, one row serves for all.
template <class T>
struct Rows {
  const double* data;
  uint32_t stride;

  GK_DEVICE const T& operator[](uint32_t row) const {
    return *reinterpret_cast<const T*>(data + size_t{row} * stride);
  }
};

// The totals of GradSummary in _backends/protocol.py.
struct GradSummary {
  double norm;
  double nonfinite;  // 1 if a gradient is not finite, or else 0
  double invalid;    // 1 if a slot has settings or scalars out of range, and is skipped
};

struct SummaryJob {
  const DenseTensor* tensors;
  Reduction<Summary> reduction;
};

}  // namespace gradkeel::gpu
