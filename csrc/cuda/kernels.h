#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/rule.h"
#include "cuda/job.h"
#include "cuda/measure.h"
#include "cuda/muon.h"
#include "cuda/reduce.h"
#include "cuda/update.h"

// The kernels. Only launch.cu includes this.
namespace gradkeel::gpu {

// Leaves the kernels that move the memory 96 registers a thread, and 40 KB in flight on an SM.
inline constexpr int kBlocksPerSm = 5;
// A single pass or a monitored step also holds its sums, in 128 registers.
inline constexpr int kSinglePassBlocksPerSm = 4;

struct Place {
  uint32_t item, offset;
};

// The item whose run holds `number`, and how far into it that is.
__device__ inline Place locate(const Runs& runs, uint32_t number) {
  uint32_t low = 0, high = runs.count;
  while (high - low > 1) {
    const uint32_t middle = low + (high - low) / 2;
    (runs.starts[middle] <= number ? low : high) = middle;
  }
  return {low, number - runs.starts[low]};
}

__device__ inline Rule current(const LiveRule& live) {
  Rule rule = live.rule;
  if (live.lr.data) rule.lr = element(live.lr, 0);
  if (live.beta1.data) rule.beta1 = element(live.beta1, 0);
  if (live.beta2.data) rule.beta2 = element(live.beta2, 0);
  return rule;
}

// The checks that the host cannot make without waiting for the device.
__device__ inline bool is_in_range(const Rule& rule, const Slot& slot) {
  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  return rule.lr >= 0 && rule.lr < kInfinity && is_beta(rule.beta1) && is_beta(rule.beta2) &&
         slot.scalars.is_valid();
}

// Advances a slot's scalars and plans its update, unless it is to be left alone or has had its
// single pass.
__device__ inline Decision decide(const StepJob& job, uint32_t index, const Magnitudes& grad,
                                  double factor, bool is_done = false) {
  const Slot& slot = job.slots[index];
  const Rule rule = current(job.rules[slot.rule]);
  if (!is_in_range(rule, slot)) return kSkip;
  keep_sums(rule, slot, grad, factor);
  if (is_done) return kSinglePass;
  if (is_skipped(rule, grad, factor)) return kSkip;
  const Plan plan = plan_step(rule, slot, grad, factor);
  job.plans[index] = plan;  // ThreadSanitizer would not see a call's result being stored.
  return rule.is_muon() ? kMuon : kUpdate;
}

// Measures a chunk. True in one thread of one block for each slot, once its magnitudes are stored.
__device__ inline bool measure_slot(const StepJob& job, Place place, Magnitudes* magnitudes) {
  const Slot& slot = job.slots[place.item];
  Magnitudes grad =
      measure_chunk<MagnitudeTotals>(slot.grad, GpuChunking(slot.numel)[place.offset]);
  if (!merge_chunks(job.reduction, place.item, place.offset, grad) || threadIdx.x > 0) return false;
  magnitudes[place.item] = grad;
  return true;
}

template <bool is_watched = false>
__device__ Changes update_slot(const StepJob& job, Place place) {
  const Slot& slot = job.slots[place.item];
  return update_chunk<is_watched>(slot, job.plans[place.item],
                                  GpuChunking(slot.numel)[place.offset], [](const auto&, int) {});
}

// Measures and updates all slots in the order of the job's tasks, so that an update finds its
// gradient in the L2 cache. Blocks take tickets as they start. An update waits only for lower
// tickets, whose blocks are thus running and wait for nothing: this cannot deadlock.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    measure_and_update_kernel(StepJob job, Magnitudes* magnitudes) {
  const uint32_t ticket = from_first_thread(
      [&] { return Atomic(*job.next_ticket).fetch_add(1, cuda::memory_order_relaxed); });
  const Place in_task = locate(job.tickets, ticket);
  const Task task = job.tasks[in_task.item];
  const Place place{task.slot, in_task.offset};
  const Atomic decision(job.decisions[task.slot]);

  if (!task.is_update) {
    if (measure_slot(job, place, magnitudes)) {
      decision.store(decide(job, task.slot, magnitudes[task.slot], 1), cuda::memory_order_release);
    }
    return;
  }
  const uint32_t decided = from_first_thread([&] {
    uint32_t seen;
    while ((seen = decision.load(cuda::memory_order_acquire)) == kPending) __nanosleep(200);
    return seen;
  });
  if (decided == kUpdate) update_slot(job, place);
}

// A block for each chunk.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    measure_kernel(StepJob job, Magnitudes* magnitudes) {
  measure_slot(job, locate(job.reduction.chunks, blockIdx.x), magnitudes);
}

// A thread for each slot from `begin` to `end`.
__global__ void __launch_bounds__(kThreads)
    plan_single_pass_kernel(StepJob job, uint32_t begin, uint32_t end) {
  const uint32_t index = begin + blockIdx.x * kThreads + threadIdx.x;
  if (index >= end) return;
  const Slot& slot = job.slots[index];
  const Rule rule = current(job.rules[slot.rule]);
  if (!has_single_pass(rule, slot) || !is_in_range(rule, slot)) return;
  const Plan plan = plan_single_pass(rule, slot);
  job.plans[index] = plan;
  job.decisions[index] = kSinglePass;
}

__device__ inline Changes& changes_of(const StepJob& job, Place place) {
  return job.changes.partials[job.changes.chunks.starts[place.item] + place.offset];
}

// Measures a chunk, and updates it on the way if its slot has a single pass. True in one thread of
// one block for each slot, which has the whole slot's `result`.
template <template <class> class Totals, class Result>
__device__ bool pass_over(const StepJob& job, const Reduction<Result>& reduction, Place place,
                          Result& result) {
  const Slot& slot = job.slots[place.item];
  const Range chunk = GpuChunking(slot.numel)[place.offset];
  const Totals<double> totals =
      job.decisions[place.item] == kSinglePass
          ? update_and_sum<Totals>(slot, job.plans[place.item], chunk, changes_of(job, place))
          : fast_totals<Totals>(slot.grad, chunk);
  result = conclude_chunk(slot.grad, chunk, totals.sums());
  return merge_chunks(reduction, place.item, place.offset, result) && threadIdx.x == 0;
}

// Both have a block for each chunk from `first_chunk` on.
__global__ void __launch_bounds__(kThreads, kSinglePassBlocksPerSm)
    single_pass_kernel(StepJob job, uint32_t first_chunk, Magnitudes* magnitudes) {
  const Place place = locate(job.reduction.chunks, first_chunk + blockIdx.x);
  Magnitudes result;
  if (pass_over<MagnitudeTotals>(job, job.reduction, place, result))
    magnitudes[place.item] = result;
}

__global__ void __launch_bounds__(kThreads, kSinglePassBlocksPerSm)
    single_pass_with_stats_kernel(StepJob job, uint32_t first_chunk, Stats* stats) {
  const Place place = locate(job.reduction.chunks, first_chunk + blockIdx.x);
  Summary result;
  if (pass_over<SummaryTotals>(job, job.summaries, place, result))
    stats[place.item] = result.stats();
}

struct SummaryOfSlots {
  double norm = 0;
  uint32_t nonfinite = 0, invalid = 0;

  __device__ void merge(const SummaryOfSlots& other) {
    norm = merge_norms(norm, other.norm);
    nonfinite |= other.nonfinite;
    invalid |= other.invalid;
  }
};

// One block.
__global__ void __launch_bounds__(kThreads)
    conclude_kernel(StepJob job, Rows<Magnitudes> magnitudes, GradSummary* summary) {
  SummaryOfSlots found;
  for (uint32_t index = threadIdx.x; index < job.reduction.chunks.count; index += kThreads) {
    const Slot& slot = job.slots[index];
    const Magnitudes& grad = magnitudes[index];
    found.merge({grad.norm, !grad.finite(), !is_in_range(current(job.rules[slot.rule]), slot)});
  }
  found = block_reduce(found);
  if (threadIdx.x > 0) return;
  *summary = {found.norm, static_cast<double>(found.nonfinite), static_cast<double>(found.invalid)};
}

// A thread for each slot from `begin` to `end`.
__global__ void __launch_bounds__(kThreads)
    decide_kernel(StepJob job, uint32_t begin, uint32_t end, Rows<Magnitudes> magnitudes,
                  Rows<double> factors, Applied* applied) {
  const uint32_t index = begin + blockIdx.x * kThreads + threadIdx.x;
  if (index >= end) return;
  const Decision decision = decide(job, index, magnitudes[index], factors.data ? factors[index] : 1,
                                   job.decisions[index] == kSinglePass);
  job.decisions[index] = decision;
  if (applied) applied[index] = decision == kSkip ? Applied{} : applied_by(job.plans[index]);
}

// A block for each chunk, backwards from `last_chunk`: what was measured last is still in L2.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    update_kernel(StepJob job, uint32_t last_chunk) {
  const Place place = locate(job.reduction.chunks, last_chunk - blockIdx.x);
  if (job.decisions[place.item] == kUpdate) update_slot(job, place);
}

// As update_kernel, and adds up the changes of each slot, also those of its single pass.
__global__ void __launch_bounds__(kThreads, kSinglePassBlocksPerSm)
    update_with_stats_kernel(StepJob job, uint32_t last_chunk, Applied* applied) {
  const Place place = locate(job.reduction.chunks, last_chunk - blockIdx.x);
  const Slot& slot = job.slots[place.item];
  if (job.decisions[place.item] == kMuon) return;
  Changes changes;
  if (job.decisions[place.item] == kUpdate) {
    changes = block_reduce(update_slot<true>(job, place));
  } else if (job.decisions[place.item] == kSkip) {
    // A NaN among these weights may be why they were skipped.
    const Range chunk = GpuChunking(slot.numel)[place.offset];
    changes.weight_squares = fast_totals<MagnitudeTotals>(slot.param, chunk).squares;
  } else if (threadIdx.x == 0) {
    changes = changes_of(job, place);
  }
  if (merge_chunks(job.changes, place.item, place.offset, changes) && threadIdx.x == 0) {
    applied[place.item].changes = changes;
  }
}

// Both have a block for each chunk of the direction's slot.
__global__ void __launch_bounds__(kThreads, kSinglePassBlocksPerSm)
    muon_momentum_kernel(StepJob job, Direction direction) {
  const Slot& slot = job.slots[direction.slot];
  const Range chunk = GpuChunking(slot.numel)[blockIdx.x];
  if (job.decisions[direction.slot] != kMuon) return clear_chunk(direction.elements, chunk);
  run_muon<MuonStage::kMomentum>(slot, job.plans[direction.slot], direction.elements, chunk);
}

__global__ void __launch_bounds__(kThreads, kSinglePassBlocksPerSm)
    muon_descent_kernel(StepJob job, Direction direction, Applied* applied) {
  if (job.decisions[direction.slot] != kMuon) return;
  const Slot& slot = job.slots[direction.slot];
  Changes changes = run_muon<MuonStage::kDescent>(
      slot, job.plans[direction.slot], direction.elements, GpuChunking(slot.numel)[blockIdx.x]);
  if (!applied) return;
  changes = block_reduce(changes);
  if (merge_chunks(job.changes, direction.slot, blockIdx.x, changes) && threadIdx.x == 0) {
    applied[direction.slot].changes = changes;
  }
}

// A block for each chunk.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    summarize_kernel(SummaryJob job, Stats* stats) {
  const Place place = locate(job.reduction.chunks, blockIdx.x);
  const DenseTensor tensor = job.tensors[place.item];
  Summary summary =
      measure_chunk<SummaryTotals>(tensor.elements, GpuChunking(tensor.numel)[place.offset]);
  if (merge_chunks(job.reduction, place.item, place.offset, summary) && threadIdx.x == 0) {
    stats[place.item] = summary.stats();
  }
}

struct LaunchArgs {
  uint4 quads[kLaunchArgsBytes / sizeof(uint4)];
};

// A thread for each of `count` quads.
__global__ void __launch_bounds__(kThreads)
    upload_kernel(const __grid_constant__ LaunchArgs args, uint32_t count, uint4* to) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) to[index] = args.quads[index];
}

}  // namespace gradkeel::gpu
