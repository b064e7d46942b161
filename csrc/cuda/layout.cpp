#include "cuda/layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace gradkeel::gpu {
namespace {

// A grid has fewer than 2^31 blocks, and a step can take two for each chunk.
constexpr int64_t kMaxChunks = (int64_t{1} << 30) - 1;

size_t padded(size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

template <class Tensor>
Layout::Layout(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    const int64_t end = chunk_count() + std::max<int64_t>(GpuChunking(tensor.numel).count(), 1);
    if (end > kMaxChunks)
      throw std::length_error("the tensors have too many elements in total for one CUDA launch");
    chunk_starts_.push_back(end);
  }
  starts_ = put(chunk_starts_);
  arrivals_ = put(std::vector<uint32_t>(tensors.size()));
}

template <class T>
Layout::Offset<T> Layout::put(const std::vector<T>& values) {
  const Offset<T> offset = reserve<T>(values.size());
  table_.resize(scratch_bytes_);
  if (!values.empty()) std::memcpy(&table_[offset.bytes], values.data(), values.size() * sizeof(T));
  return offset;
}

template <class T>
Layout::Offset<T> Layout::reserve(size_t count) {
  const Offset<T> offset{scratch_bytes_};
  scratch_bytes_ += padded(count * sizeof(T));
  return offset;
}

template <class Partial>
Reduction<Partial> Layout::reduction(void* scratch, Offset<Partial> partials) const {
  return {{starts_.in(scratch), tensor_count()}, arrivals_.in(scratch), partials.in(scratch)};
}

// Measuring runs ahead of updating: far enough that a slot is decided by the time its update
// starts, and no further, so that its gradient is still in the cache. Largest first, so that no
// gradient waits in the cache while a far larger one is measured.
std::vector<Task> schedule(const std::vector<Slot>& slots, int64_t cache_bytes) {
  const int64_t lead_bytes = cache_bytes / 8;
  const auto bytes = [&](uint32_t slot) {
    return slots[slot].numel * size_of(slots[slot].grad.dtype);
  };
  std::vector<uint32_t> order(slots.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return bytes(a) > bytes(b); });

  std::vector<Task> tasks;
  tasks.reserve(2 * slots.size());
  auto unmeasured = order.begin();
  int64_t waiting_bytes = 0;
  for (const uint32_t slot : order) {
    while (unmeasured != order.end() && waiting_bytes <= bytes(slot) + lead_bytes) {
      waiting_bytes += bytes(*unmeasured);
      tasks.push_back({*unmeasured++, false});
    }
    tasks.push_back({slot, true});
    waiting_bytes -= bytes(slot);
  }
  return tasks;
}

StepLayout::StepLayout(const std::vector<Slot>& slots, const std::vector<LiveRule>& rules,
                       int64_t cache_bytes)
    : Layout(slots),
      parameters_overlap_(gradkeel::parameters_overlap(slots)),
      wants_single_pass_(std::any_of(slots.begin(), slots.end(), gradkeel::wants_single_pass)) {
  const std::vector<Task> tasks = schedule(slots, cache_bytes);
  std::vector<uint32_t> ticket_starts{0};
  for (const Task& task : tasks) {
    const uint32_t chunks = first_chunk(task.slot + 1) - first_chunk(task.slot);
    ticket_starts.push_back(ticket_starts.back() + chunks);
  }
  slots_ = put(slots);
  rules_ = put(rules);
  decisions_ = put(std::vector<uint32_t>(slots.size(), kPending));
  change_arrivals_ = put(std::vector<uint32_t>(slots.size()));
  tasks_ = put(tasks);
  ticket_starts_ = put(ticket_starts);
  next_ticket_ = put(std::vector<uint32_t>{0});
  partials_ = reserve<Magnitudes>(chunk_count());
  summaries_ = reserve<Summary>(wants_single_pass_ ? chunk_count() : 0);
  changes_ = reserve<Changes>(chunk_count());
  plans_ = reserve<Plan>(slots.size());
}

StepJob StepLayout::job(void* scratch) const {
  Reduction<Changes> changes = reduction(scratch, changes_);
  changes.arrivals = change_arrivals_.in(scratch);  // A single pass has used up the others.
  return {slots_.in(scratch),
          rules_.in(scratch),
          reduction(scratch, partials_),
          reduction(scratch, summaries_),
          changes,
          decisions_.in(scratch),
          plans_.in(scratch),
          tasks_.in(scratch),
          {ticket_starts_.in(scratch), 2 * tensor_count()},
          next_ticket_.in(scratch)};
}

SummaryLayout::SummaryLayout(const std::vector<DenseTensor>& tensors) : Layout(tensors) {
  tensors_ = put(tensors);
  partials_ = reserve<Summary>(chunk_count());
}

SummaryJob SummaryLayout::job(void* scratch) const {
  return {tensors_.in(scratch), reduction(scratch, partials_)};
}

}  // namespace gradkeel::gpu
