// An optimizer step's memory traffic without its arithmetic, on the same threads.
#include <cstdint>
#include <numeric>

#include "cpu/threads.h"

namespace {

typedef float Line __attribute__((vector_size(64), aligned(4)));
constexpr int64_t kLanes = 16;
constexpr int64_t kAhead = 16;

volatile float sink;

void touch(Line* param, const Line* grad, Line* exp_avg, Line* exp_avg_sq, int64_t lines) {
  for (int64_t i = 0; i < lines; ++i) {
    __builtin_prefetch(param + i + kAhead);
    __builtin_prefetch(exp_avg + i + 2 * kAhead);
    __builtin_prefetch(exp_avg_sq + i + 3 * kAhead);
    __builtin_prefetch(grad + i + 4 * kAhead);
    const Line nothing = grad[i] * 0.0f;
    param[i] += nothing;
    exp_avg[i] += nothing;
    exp_avg_sq[i] += nothing;
  }
}

void read(const Line* grad, int64_t lines) {
  Line sum{};
  for (int64_t i = 0; i < lines; ++i) {
    __builtin_prefetch(grad + i + 4 * kAhead);
    sum += grad[i];
  }
  sink = sum[0];
}

}  // namespace

// `pointers` holds four for each tensor. With `read_first`, each gradient is read twice, as
// BGE-Adam must read it.
extern "C" void traffic(Line** pointers, const int64_t* sizes, int64_t count, bool read_first) {
  const gradkeel::ThreadPool& pool = gradkeel::torch_thread_pool();
  const int64_t total = std::accumulate(sizes, sizes + count, int64_t{0});
  const int workers = pool.workers_for(total);
  pool.run(workers, [&](int worker) {
    for (int64_t tensor = 0; tensor < count; ++tensor) {
      int64_t begin = 0, lines = sizes[tensor] / kLanes;
      if (lines >= 1024) {
        lines /= workers;
        begin = lines * worker;
      } else if (tensor * workers / count != worker) {
        continue;
      }
      Line** p = pointers + 4 * tensor;
      if (read_first) read(p[1] + begin, lines);
      touch(p[0] + begin, p[1] + begin, p[2] + begin, p[3] + begin, lines);
    }
  });
}
