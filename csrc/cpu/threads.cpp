#include "cpu/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace gradkeel {
namespace {

constexpr int64_t kMinElementsPerWorker = 16384;

// Reaches torch's stable C interface at run time, so that one build serves every torch version.
class TorchThreadPool : public ThreadPool {
 public:
  TorchThreadPool() {
#if defined(__APPLE__)
    void* torch = dlopen("@rpath/libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
#else
    void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
    if (torch == nullptr) return;
    parallel_for_ = reinterpret_cast<ParallelFor>(dlsym(torch, "torch_parallel_for"));
    get_num_threads_ = reinterpret_cast<GetNumThreads>(dlsym(torch, "torch_get_num_threads"));
  }

  int size() const override {
    uint32_t threads = 1;
    if (parallel_for_ && get_num_threads_) get_num_threads_(&threads);
    return static_cast<int>(threads);
  }

  void run(int workers, const std::function<void(int)>& work) const override {
    if (workers == 1) return work(0);
    const auto run_range = [](int64_t begin, int64_t end, void* context) {
      const auto& work = *static_cast<const std::function<void(int)>*>(context);
      for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker));
    };
    void* context = const_cast<std::function<void(int)>*>(&work);
    if (parallel_for_(0, workers, 1, run_range, context) != 0) {
      throw std::runtime_error("torch's thread pool failed to run gradkeel's kernels");
    }
  }

 private:
  using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                  void (*)(int64_t, int64_t, void*), void* context);
  using GetNumThreads = int32_t (*)(uint32_t*);

  ParallelFor parallel_for_ = nullptr;
  GetNumThreads get_num_threads_ = nullptr;
};

}  // namespace

int ThreadPool::workers_for(int64_t elements) const {
  const int64_t wanted = elements / kMinElementsPerWorker;
  return wanted < 2 ? 1 : static_cast<int>(std::min<int64_t>(wanted, size()));
}

const ThreadPool& torch_thread_pool() {
  static const TorchThreadPool pool;
  return pool;
}

WorkQueue::WorkQueue(const std::vector<int64_t>& weights, int workers)
    : runs_(workers), order_(weights.size()) {
  std::iota(order_.begin(), order_.end(), size_t{0});
  const auto heavier = [&](size_t a, size_t b) { return weights[a] > weights[b]; };
  const int64_t total = std::accumulate(weights.begin(), weights.end(), int64_t{0});
  size_t end = 0;
  int64_t assigned = 0;
  for (int worker = 0; worker < workers; ++worker) {
    const size_t begin = end;
    const int64_t target = total * (worker + 1) / workers;
    while (end < weights.size() && assigned + weights[end] / 2 <= target)
      assigned += weights[end++];
    const auto first = order_.begin() + begin, last = order_.begin() + end;
    if (!std::is_sorted(first, last, heavier)) std::stable_sort(first, last, heavier);
    runs_[worker].next = begin;
    runs_[worker].end = end;
  }
}

std::optional<size_t> WorkQueue::claim(int worker) {
  for (size_t offset = 0; offset < runs_.size(); ++offset) {
    Run& run = runs_[(worker + offset) % runs_.size()];
    if (run.next.load(std::memory_order_relaxed) >= run.end) continue;
    const size_t position = run.next.fetch_add(1, std::memory_order_relaxed);
    if (position < run.end) return order_[position];
  }
  return std::nullopt;
}

}  // namespace gradkeel
