#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cuda/job.h"

// Planning launches on the host: the order of work, and where everything lies in scratch memory.
namespace gradkeel::gpu {

// Scratch memory starts with a table that the host fills in. Room for the kernels follows.
class Layout {
 public:
  const std::vector<std::byte>& table() const { return table_; }
  size_t scratch_bytes() const { return scratch_bytes_; }
  uint32_t tensor_count() const { return chunk_starts_.size() - 1; }
  uint32_t chunk_count() const { return chunk_starts_.back(); }
  uint32_t first_chunk(uint32_t tensor) const { return chunk_starts_[tensor]; }

 protected:
  template <class T>
  struct Offset {
    T* in(void* scratch) const {
      return reinterpret_cast<T*>(static_cast<std::byte*>(scratch) + bytes);
    }
    size_t bytes = 0;
  };

  template <class Tensor>
  explicit Layout(const std::vector<Tensor>& tensors);

  template <class T>
  Offset<T> put(const std::vector<T>& values);

  // After the last put().
  template <class T>
  Offset<T> reserve(size_t count);

  template <class Partial>
  Reduction<Partial> reduction(void* scratch, Offset<Partial> partials) const;

 private:
  std::vector<std::byte> table_;
  size_t scratch_bytes_ = 0;
  std::vector<uint32_t> chunk_starts_{0};
  Offset<uint32_t> starts_, arrivals_;
};

class StepLayout : public Layout {
 public:
  StepLayout(const std::vector<Slot>& slots, const std::vector<LiveRule>& rules,
             int64_t cache_bytes);

  StepJob job(void* scratch) const;
  bool parameters_overlap() const { return parameters_overlap_; }
  // Whether any slot is set to. Only the device knows whether it has the sums for it.
  bool wants_single_pass() const { return wants_single_pass_; }

 private:
  bool parameters_overlap_;
  bool wants_single_pass_;
  Offset<Slot> slots_;
  Offset<LiveRule> rules_;
  Offset<uint32_t> decisions_, change_arrivals_, ticket_starts_, next_ticket_;
  Offset<Task> tasks_;
  Offset<Magnitudes> partials_;
  Offset<Summary> summaries_;
  Offset<Changes> changes_;
  Offset<Plan> plans_;
};

class SummaryLayout : public Layout {
 public:
  explicit SummaryLayout(const std::vector<DenseTensor>& tensors);

  SummaryJob job(void* scratch) const;

 private:
  Offset<DenseTensor> tensors_;
  Offset<Summary> partials_;
};

// The order in which one launch measures and updates the slots.
std::vector<Task> schedule(const std::vector<Slot>& slots, int64_t cache_bytes);

}  // namespace gradkeel::gpu
