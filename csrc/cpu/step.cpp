#include "cpu/step.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/chunk_list.h"
#include "cpu/denormals.h"
#include "cpu/dispatch.h"
#include "cpu/measure.h"

namespace gradkeel {
namespace {

// A worker takes whole tensors of up to this fraction of its share of the step. Larger ones
// would leave the others idle, so they are split, at the price of a separate read for the sums.
constexpr int64_t kWholeTensorsPerWorker = 8;

// Settles a measured slot's outcome and advances its scalars. Returns no plan if it is skipped.
std::optional<Plan> plan_update(Slot& slot, double clip) {
  if (!slot.magnitudes.finite()) {
    slot.outcome = Outcome::kNonFinite;
    return std::nullopt;
  }
  if (is_negligible(*slot.rule, slot.magnitudes.l1 * clip)) {
    slot.outcome = Outcome::kNegligible;
    return std::nullopt;
  }
  slot.outcome = Outcome::kUpdated;
  return with_type(slot.param.dtype, [&](auto type) {
    return advance<Arithmetic<decltype(type)>>(*slot.rule, slot.scalars, slot.magnitudes,
                                               slot.whole_numel, clip);
  });
}

UpdateSpan span_of(const Slot& slot, const Plan& plan, Range range) {
  return {slot.param.dtype,
          slot.param.at(range.begin),
          slot.residual ? slot.residual + range.begin : nullptr,
          slot.grad.at(range.begin),
          slot.exp_avg.at(range.begin),
          slot.exp_avg_sq.at(range.begin),
          range.size,
          &plan};
}

void update_range(const Slot& slot, const Plan& plan, Range range) {
  kernels_for(slot.grad.dtype).sum_and_update(nullptr, 0, span_of(slot, plan, range));
}

// Steps whole tensors on one thread. Each is measured inside the update loop of the one before,
// which hides the arithmetic and leaves its gradient in cache for its own update. Largest
// first, every tensor's sums fit inside the loop before.
class Pipeline {
 public:
  void push(Slot& slot, double clip) {
    __builtin_prefetch(slot.scalars.step);
    __builtin_prefetch(slot.scalars.entropy_state);
    if (!slot.measured) measure_while_updating(slot);
    drain();
    if (const auto plan = plan_update(slot, clip)) {
      current_ = &slot;
      plan_ = *plan;
      left_ = {0, slot.numel};
    }
  }

  void drain() {
    if (left_.size > 0) update_range(*current_, plan_, take(left_.size));
  }

 private:
  void measure_while_updating(Slot& slot) {
    const Chunking chunks(slot.numel);
    for (int64_t index = 0; index < chunks.count(); ++index) {
      const Range chunk = chunks[index];
      UpdateSpan alongside;
      if (left_.size > 0 && current_->grad.dtype == slot.grad.dtype) {
        alongside = span_of(*current_, plan_, take(chunk.size));
      }
      slot.magnitudes.merge(measure_chunk(slot.grad, chunk, alongside));
    }
    slot.measured = true;
  }

  Range take(int64_t limit) {
    const Range taken{left_.begin, std::min(limit, left_.size)};
    left_ = {left_.begin + taken.size, left_.size - taken.size};
    return taken;
  }

  const Slot* current_ = nullptr;
  Plan plan_{};
  Range left_;
};

template <class Predicate>
void measure_where(std::vector<Slot>& slots, const ThreadPool& pool, Predicate wanted) {
  ChunkList chunks;
  for (size_t index = 0; index < slots.size(); ++index) {
    Slot& slot = slots[index];
    if (slot.measured || !wanted(slot)) continue;
    chunks.add(index, slot.numel);
    slot.measured = true;
  }
  chunks.reduce(
      pool, Denormals::kFlush,
      [&](const auto& chunk) { return measure_chunk(slots[chunk.tensor].grad, chunk.range); },
      [&](size_t tensor, const Magnitudes& part) { slots[tensor].magnitudes.merge(part); });
}

bool parameters_overlap(const std::vector<Slot>& slots) {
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

}  // namespace

void measure(std::vector<Slot>& slots, const ThreadPool& pool) {
  measure_where(slots, pool, [](const Slot&) { return true; });
}

void update(std::vector<Slot>& slots, double clip, const ThreadPool& pool) {
  int64_t total = 0;
  for (const Slot& slot : slots) total += slot.numel;
  int workers = pool.workers_for(total);
  // Parameters that share memory are stepped one after another, as torch's optimizers do.
  if (workers > 1 && parameters_overlap(slots)) workers = 1;
  const auto is_split = [&](const Slot& slot) {
    return workers > 1 && slot.numel > total / (workers * kWholeTensorsPerWorker);
  };
  measure_where(slots, pool, is_split);

  std::vector<Slot*> whole;
  std::vector<int64_t> whole_sizes;
  std::vector<std::pair<const Slot*, Plan>> split;
  ChunkList split_chunks;
  for (Slot& slot : slots) {
    if (!is_split(slot)) {
      whole.push_back(&slot);
      whole_sizes.push_back(slot.numel);
      continue;
    }
    const ScopedDenormals mode(Denormals::kFlush);
    if (const auto plan = plan_update(slot, clip)) {
      split_chunks.add(split.size(), slot.numel);
      split.emplace_back(&slot, *plan);
    }
  }

  WorkQueue whole_queue(whole_sizes, workers);
  WorkQueue chunk_queue = split_chunks.queue(workers);
  pool.run(workers, [&](int worker) {
    // The moments of an unused embedding row decay into denormals, which are slow.
    const ScopedDenormals mode(Denormals::kFlush);
    Pipeline pipeline;
    while (const auto index = whole_queue.claim(worker)) pipeline.push(*whole[*index], clip);
    pipeline.drain();
    // Chunks come last: they are small enough to even out the finish.
    while (const auto index = chunk_queue.claim(worker)) {
      const auto& [slot, plan] = split[split_chunks[*index].tensor];
      update_range(*slot, plan, split_chunks[*index].range);
    }
  });
}

}  // namespace gradkeel
