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

// A whole tensor of more than this fraction of a worker's share could leave the others idle.
constexpr int64_t kWholeTensorsPerWorker = 8;

// Which slots the workers share by chunks, at the price of a separate read for the sums: the
// largest, until their chunks can keep all other workers busy while one takes the next whole.
std::vector<bool> choose_split(const std::vector<Slot>& slots, int64_t total, int workers) {
  std::vector<size_t> large;
  for (size_t index = 0; workers > 1 && index < slots.size(); ++index) {
    if (slots[index].numel > total / (workers * kWholeTensorsPerWorker)) large.push_back(index);
  }
  std::sort(large.begin(), large.end(), [&](size_t a, size_t b) {
    return std::pair(slots[b].numel, a) < std::pair(slots[a].numel, b);
  });
  std::vector<bool> is_split(slots.size());
  int64_t shared = 0;
  for (const size_t index : large) {
    if (shared >= (workers - 1) * slots[index].numel) break;
    is_split[index] = true;
    shared += slots[index].numel;
  }
  return is_split;
}

// Advances a measured slot's scalars. Returns no plan if it is skipped.
std::optional<Plan> plan_update(const Slot& slot, const Rule& rule, Progress& progress) {
  const Magnitudes& grad = progress.magnitudes;
  if (is_skipped(rule, grad, progress.factor)) return std::nullopt;
  const Plan plan =
      advance(rule, slot.scalars, grad, slot.whole_numel, progress.factor, slot.param.dtype);
  progress.updated = true;
  progress.betas = {plan.beta1, plan.beta2};
  return plan;
}

UpdateSpan span_of(const Slot& slot, const Plan& plan, Range range, Caching caching) {
  return {slot.param.dtype,
          slot.param.at(range.begin),
          slot.residual ? slot.residual + range.begin : nullptr,
          slot.grad.at(range.begin),
          slot.exp_avg.at(range.begin),
          slot.exp_avg_sq.at(range.begin),
          range.size,
          &plan,
          caching};
}

void update_range(const Slot& slot, const Plan& plan, Range range, Caching caching) {
  kernels_for(slot.grad.dtype).sum_and_update(nullptr, 0, span_of(slot, plan, range, caching));
}

// Steps whole tensors on one thread. Each is measured inside the update loop of the one before,
// which hides the arithmetic and leaves its gradient in cache for its own update. Largest
// first, every tensor's sums fit inside the loop before.
class Pipeline {
 public:
  explicit Pipeline(Caching caching) : caching_(caching) {}

  void push(const Slot& slot, const Rule& rule, Progress& progress) {
    __builtin_prefetch(slot.scalars.step);
    __builtin_prefetch(slot.scalars.entropy_state);
    if (!progress.measured) measure_while_updating(slot, progress);
    drain();
    if (const auto plan = plan_update(slot, rule, progress)) {
      current_ = &slot;
      plan_ = *plan;
      left_ = {0, slot.numel};
    }
  }

  void drain() {
    if (left_.size > 0) update_range(*current_, plan_, take(left_.size), caching_);
  }

 private:
  void measure_while_updating(const Slot& slot, Progress& progress) {
    const CpuChunking chunks(slot.numel);
    for (int64_t index = 0; index < chunks.count(); ++index) {
      const Range chunk = chunks[index];
      UpdateSpan alongside;
      if (left_.size > 0 && current_->grad.dtype == slot.grad.dtype) {
        alongside = span_of(*current_, plan_, take(chunk.size), caching_);
      }
      progress.magnitudes.merge(measure_chunk(slot.grad, chunk, alongside));
    }
    progress.measured = true;
  }

  Range take(int64_t limit) {
    const Range taken{left_.begin, std::min(limit, left_.size)};
    left_ = {left_.begin + taken.size, left_.size - taken.size};
    return taken;
  }

  Caching caching_;
  const Slot* current_ = nullptr;
  Plan plan_{};
  Range left_;
};

template <class Predicate>
void measure_where(const std::vector<Slot>& slots, std::vector<Progress>& progress,
                   const ThreadPool& pool, Predicate wanted) {
  progress.resize(slots.size());
  ChunkList chunks;
  for (size_t index = 0; index < slots.size(); ++index) {
    if (progress[index].measured || !wanted(index)) continue;
    chunks.add(index, slots[index].numel);
    progress[index].measured = true;
  }
  chunks.reduce(
      pool, Denormals::kFlush,
      [&](const auto& chunk) { return measure_chunk(slots[chunk.tensor].grad, chunk.range); },
      [&](size_t tensor, const Magnitudes& part) { progress[tensor].magnitudes.merge(part); });
}

}  // namespace

void measure(const std::vector<Slot>& slots, std::vector<Progress>& progress,
             const ThreadPool& pool) {
  measure_where(slots, progress, pool, [](size_t) { return true; });
}

void update(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
            std::vector<Progress>& progress, const ThreadPool& pool) {
  int64_t total = 0;
  for (const Slot& slot : slots) total += slot.numel;
  int workers = pool.workers_for(total);
  if (workers > 1 && parameters_overlap(slots)) workers = 1;
  const std::vector<bool> is_split = choose_split(slots, total, workers);
  measure_where(slots, progress, pool, [&](size_t index) { return is_split[index]; });

  std::vector<size_t> whole;
  std::vector<int64_t> whole_sizes;
  std::vector<std::pair<const Slot*, Plan>> split;
  ChunkList split_chunks;
  for (size_t index = 0; index < slots.size(); ++index) {
    const Slot& slot = slots[index];
    if (!is_split[index]) {
      whole.push_back(index);
      whole_sizes.push_back(slot.numel);
      continue;
    }
    const ScopedDenormals mode(Denormals::kFlush);
    if (const auto plan = plan_update(slot, rules[slot.rule], progress[index])) {
      split_chunks.add(split.size(), slot.numel);
      split.emplace_back(&slot, *plan);
    }
  }

  const Caching caching = caching_for(total);
  WorkQueue whole_queue(whole_sizes, workers);
  WorkQueue chunk_queue = split_chunks.queue(workers);
  pool.run(workers, [&](int worker) {
    // The moments of an unused embedding row decay into denormals, which are slow.
    const ScopedDenormals mode(Denormals::kFlush);
    Pipeline pipeline(caching);
    while (const auto claimed = whole_queue.claim(worker)) {
      const size_t index = whole[*claimed];
      pipeline.push(slots[index], rules[slots[index].rule], progress[index]);
    }
    pipeline.drain();
    // Chunks come last: they are small enough to even out the finish.
    while (const auto index = chunk_queue.claim(worker)) {
      const auto& [slot, plan] = split[split_chunks[*index].tensor];
      update_range(*slot, plan, split_chunks[*index].range, caching);
    }
  });
}

}  // namespace gradkeel
