#include "cpu/step.h"

#include <algorithm>
#include <cstring>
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
std::vector<bool> choose_split(const std::vector<Slot>& slots,
                               const std::vector<Progress>& progress, int64_t total, int workers) {
  std::vector<size_t> large;
  for (size_t index = 0; workers > 1 && index < slots.size(); ++index) {
    if (progress[index].updated) continue;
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

Plan noted(const Plan& plan, Progress& progress) {
  progress.updated = true;
  progress.applied = applied_by(plan);
  return plan;
}

// Advances a measured slot's scalars. Returns no plan if it is skipped, or left for run_muon().
std::optional<Plan> plan_update(const Slot& slot, const Rule& rule, Progress& progress) {
  if (is_skipped(rule, progress.magnitudes, progress.factor)) return std::nullopt;
  const Plan plan = noted(plan_step(rule, slot, progress.magnitudes, progress.factor), progress);
  if (!rule.is_muon()) return plan;
  progress.muon_plan = plan;
  return std::nullopt;
}

void update_alone(const UpdateSpan& span) {
  const Kernels& kernels = kernels_for(span.arrays->grad.dtype);
  if (span.changes) return kernels.update(span);
  kernels.sum(nullptr, 0, span);
}

// Steps whole tensors on one thread. Each is measured inside the update loop of the one before,
// which hides the arithmetic and leaves its gradient in cache for its own update. Largest
// first, every tensor's sums fit inside the loop before.
class Pipeline {
 public:
  Pipeline(Caching caching, Watch watch) : caching_(caching), watch_(watch) {}

  void push(const Slot& slot, const Rule& rule, Progress& progress) {
    __builtin_prefetch(slot.scalars.step);
    __builtin_prefetch(slot.scalars.entropy_state);
    if (!progress.measured) measure_while_updating(slot, progress);
    drain();
    if (const auto plan = plan_update(slot, rule, progress)) {
      current_ = &slot;
      plan_ = *plan;
      changes_ = watch_ == Watch::kChanges ? &progress.applied.changes : nullptr;
      left_ = {0, slot.numel};
    }
  }

  void drain() {
    if (left_.size > 0) update_alone({current_, take(left_.size), &plan_, caching_, changes_});
  }

 private:
  void measure_while_updating(const Slot& slot, Progress& progress) {
    const CpuChunking chunks(slot.numel);
    for (int64_t index = 0; index < chunks.count(); ++index) {
      const Range chunk = chunks[index];
      UpdateSpan alongside;
      if (left_.size > 0 && current_->grad.dtype == slot.grad.dtype) {
        alongside = {current_, take(chunk.size / kBlockSize * kBlockSize), &plan_, caching_};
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
  Watch watch_;
  const Slot* current_ = nullptr;
  Changes* changes_ = nullptr;
  Plan plan_{};
  Range left_;
};

// One read of the gradients of some slots, which all workers share by chunks.
class Read {
 public:
  Read(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
       std::vector<Progress>& progress)
      : slots_(slots), rules_(rules), progress_(progress) {
    progress.resize(slots.size());
  }

  void add(size_t index, SinglePass single_pass) {
    const Slot& slot = slots_[index];
    Progress& progress = progress_[index];
    chunks_.add(index, slot.numel);
    progress.measured = true;
    progress.magnitudes = {};
    const Rule& rule = rules_[slot.rule];
    if (single_pass == SinglePass::kAllowed && !progress.updated && has_single_pass(rule, slot)) {
      const ScopedDenormals mode(Denormals::kFlush);
      plans_.resize(slots_.size());
      plans_[index] = noted(plan_single_pass(rule, slot), progress);
    }
  }

  void add_all(SinglePass single_pass) {
    for (size_t index = 0; index < slots_.size(); ++index) add(index, single_pass);
  }

  // `measure` is a function of cpu/measure.h. `merge` gets each of its results, with the slot's
  // index.
  template <class Measure, class Merge>
  void run(const ThreadPool& pool, Denormals denormals, Measure measure, Merge merge) const {
    const ThreadPool one_thread;
    const bool takes_turns = !plans_.empty() && pool.size() > 1 && parameters_overlap(slots_);
    const Caching caching = caching_for(chunks_.numel());
    const auto read = [&](const ChunkList::Chunk& chunk) {
      const Slot& slot = slots_[chunk.tensor];
      Changes changes;
      if (plans_.empty() || !plans_[chunk.tensor]) {
        return std::pair(measure(slot.grad, chunk.range, {}), changes);
      }
      const ScopedDenormals mode(Denormals::kFlush);
      const UpdateSpan span{&slot, chunk.range, &*plans_[chunk.tensor], caching, &changes};
      const auto sums = measure(slot.grad, chunk.range, span);
      return std::pair(sums, changes);
    };
    chunks_.reduce(takes_turns ? one_thread : pool, denormals, read,
                   [&](size_t index, const auto& part) {
                     merge(index, part.first);
                     progress_[index].applied.changes.merge(part.second);
                   });
  }

  void measure(const ThreadPool& pool) const {
    run(pool, Denormals::kFlush, measure_chunk,
        [&](size_t index, const Magnitudes& part) { progress_[index].magnitudes.merge(part); });
  }

 private:
  const std::vector<Slot>& slots_;
  const std::vector<Rule>& rules_;
  std::vector<Progress>& progress_;
  ChunkList chunks_;
  std::vector<std::optional<Plan>> plans_;  // by slot, if any has a single pass
};

// Updates the slots that are left, each of which needs its own sums first.
void update_after_measuring(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
                            std::vector<Progress>& progress, const ThreadPool& pool, Watch watch) {
  int64_t total = 0;
  for (size_t index = 0; index < slots.size(); ++index) {
    if (!progress[index].updated) total += slots[index].numel;
  }
  int workers = pool.workers_for(total);
  if (workers > 1 && parameters_overlap(slots)) workers = 1;
  const std::vector<bool> is_split = choose_split(slots, progress, total, workers);
  Read read(slots, rules, progress);
  for (size_t index = 0; index < slots.size(); ++index) {
    if (is_split[index] && !progress[index].measured) read.add(index, SinglePass::kForbidden);
  }
  read.measure(pool);

  std::vector<size_t> whole;
  std::vector<int64_t> whole_sizes;
  std::vector<std::pair<size_t, Plan>> split;
  ChunkList split_chunks;
  for (size_t index = 0; index < slots.size(); ++index) {
    const Slot& slot = slots[index];
    if (progress[index].updated) continue;
    if (!is_split[index]) {
      whole.push_back(index);
      whole_sizes.push_back(slot.numel);
      continue;
    }
    const ScopedDenormals mode(Denormals::kFlush);
    if (const auto plan = plan_update(slot, rules[slot.rule], progress[index])) {
      split_chunks.add(split.size(), slot.numel);
      split.emplace_back(index, *plan);
    }
  }

  const Caching caching = caching_for(total);
  WorkQueue whole_queue(whole_sizes, workers);
  WorkQueue chunk_queue = split_chunks.queue(workers);
  std::vector<Changes> changes(watch == Watch::kChanges ? split_chunks.size() : 0);
  pool.run(workers, [&](int worker) {
    // The moments of an unused embedding row decay into denormals, which are slow.
    const ScopedDenormals mode(Denormals::kFlush);
    Pipeline pipeline(caching, watch);
    while (const auto claimed = whole_queue.claim(worker)) {
      const size_t index = whole[*claimed];
      pipeline.push(slots[index], rules[slots[index].rule], progress[index]);
    }
    pipeline.drain();
    // Chunks come last: they are small enough to even out the finish.
    while (const auto index = chunk_queue.claim(worker)) {
      const auto& [slot, plan] = split[split_chunks[*index].tensor];
      update_alone({&slots[slot], split_chunks[*index].range, &plan, caching,
                    changes.empty() ? nullptr : &changes[*index]});
    }
  });
  for (size_t index = 0; index < changes.size(); ++index) {
    progress[split[split_chunks[index].tensor].first].applied.changes.merge(changes[index]);
  }
}

// No update has passed over these weights, and a NaN among them may be why they were skipped.
void measure_skipped_weights(const std::vector<Slot>& slots, std::vector<Progress>& progress,
                             const ThreadPool& pool) {
  ChunkList chunks;
  for (size_t index = 0; index < slots.size(); ++index) {
    if (!progress[index].updated) chunks.add(index, slots[index].numel);
  }
  chunks.reduce(
      pool, Denormals::kFlush,
      [&](const auto& chunk) { return measure_chunk(slots[chunk.tensor].param, chunk.range).norm; },
      [&](size_t index, double norm) { progress[index].applied.changes.merge({norm * norm}); });
}

}  // namespace

void measure(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
             std::vector<Progress>& progress, const ThreadPool& pool, SinglePass single_pass) {
  Read read(slots, rules, progress);
  read.add_all(single_pass);
  read.measure(pool);
}

std::vector<Summary> summarize(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
                               std::vector<Progress>& progress, const ThreadPool& pool,
                               SinglePass single_pass) {
  Read read(slots, rules, progress);
  read.add_all(single_pass);
  std::vector<Summary> summaries(slots.size());
  read.run(pool, Denormals::kKeep, summarize_chunk,
           [&](size_t index, const Summary& part) { summaries[index].merge(part); });
  for (size_t index = 0; index < slots.size(); ++index) {
    progress[index].magnitudes = summaries[index].magnitudes;
  }
  return summaries;
}

void update(const std::vector<Slot>& slots, const std::vector<Rule>& rules,
            std::vector<Progress>& progress, const ThreadPool& pool, Watch watch) {
  Read read(slots, rules, progress);
  for (size_t index = 0; index < slots.size(); ++index) {
    if (!progress[index].measured && has_single_pass(rules[slots[index].rule], slots[index])) {
      read.add(index, SinglePass::kAllowed);
    }
  }
  read.measure(pool);
  update_after_measuring(slots, rules, progress, pool, watch);
  if (watch == Watch::kChanges) measure_skipped_weights(slots, progress, pool);
  for (size_t index = 0; index < slots.size(); ++index) {
    const Slot& slot = slots[index];
    keep_sums(rules[slot.rule], slot, progress[index].magnitudes, progress[index].factor);
  }
}

void run_muon(MuonStage stage, const std::vector<Direction>& directions,
              const std::vector<Slot>& slots, std::vector<Progress>& progress,
              const ThreadPool& pool) {
  ChunkList chunks;
  std::vector<Slot> own_slots;
  for (const auto& [index, elements] : directions) {
    const Slot& slot = slots[index];
    if (progress[index].muon_plan) {
      chunks.add(own_slots.size(), slot.numel);
    } else if (stage == MuonStage::kMomentum && slot.numel > 0) {
      std::memset(elements.data, 0, slot.numel * size_of(elements.dtype));
    }
    own_slots.push_back(slot);
  }
  const auto run = [&](const ChunkList::Chunk& chunk) {
    const auto& [index, elements] = directions[chunk.tensor];
    const Arrays arrays = arrays_for(stage, slots[index], elements);
    Changes changes;
    kernels_for(elements.dtype)
        .muon(stage, {&arrays, chunk.range, &*progress[index].muon_plan, Caching::kKeep, &changes});
    return changes;
  };
  const ThreadPool one_thread;
  chunks.reduce(parameters_overlap(own_slots) ? one_thread : pool, Denormals::kFlush, run,
                [&](size_t place, const Changes& changes) {
                  progress[directions[place].slot].applied.changes.merge(changes);
                });
}

}  // namespace gradkeel
