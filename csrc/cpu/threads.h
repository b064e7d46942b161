#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace gradkeel {

// Threads to run on. The default has one.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  virtual int size() const { return 1; }

  // Calls work(0) .. work(workers - 1), perhaps one after another: no worker may wait for another.
  virtual void run(int workers, const std::function<void(int)>& work) const {
    for (int worker = 0; worker < workers; ++worker) work(worker);
  }

  // As many workers as this many elements keep busy for longer than it takes to wake them.
  int workers_for(int64_t elements) const;
};

// Torch's intra-op pool, or one thread if this process has not loaded torch.
const ThreadPool& torch_thread_pool();

// Hands out the indices of weighted items. Each worker gets a run of equal weight, so that it
// meets the same memory at every step, takes the heaviest of it first, and then helps with what
// the others have left.
class WorkQueue {
 public:
  WorkQueue(const std::vector<int64_t>& weights, int workers);

  std::optional<size_t> claim(int worker);

 private:
  struct alignas(64) Run {
    std::atomic<size_t> next;
    size_t end;
  };
  std::vector<Run> runs_;
  std::vector<size_t> order_;
};

}  // namespace gradkeel
