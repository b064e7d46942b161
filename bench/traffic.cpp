// An optimizer step's memory traffic without its arithmetic, on the same threads.
#include <cstdint>
#include <numeric>

#include "cpu/threads.h"

namespace {

// GCC would move a vector that is wider than a register through the stack.
typedef uint32_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(1)));

// A cache line. Loops advance by 64 elements, so an array has as many lines as an element has
// bytes.
struct Line {
  Vector parts[64 / sizeof(Vector)];
};
constexpr int64_t kBlock = 64;
constexpr int64_t kAhead = 16;

volatile uint32_t sink, zero;
// Whether prefetching helps depends on the processor.
bool prefetches;

template <int lines>
void rewrite(Line* array, int64_t block, int stream, Vector nothing) {
#pragma GCC unroll 4
  for (Line* line = array + block * lines; line < array + (block + 1) * lines; ++line) {
    if (prefetches) __builtin_prefetch(line + stream * kAhead);
#pragma GCC unroll 4
    for (Vector& part : line->parts) part += nothing;
  }
}

template <int lines>
Vector read(const Line* array, int64_t block) {
  Vector sum{};
#pragma GCC unroll 4
  for (const Line* line = array + block * lines; line < array + (block + 1) * lines; ++line) {
    if (prefetches) __builtin_prefetch(line + 4 * kAhead);
#pragma GCC unroll 4
    for (const Vector& part : line->parts) sum += part;
  }
  return sum;
}

template <int weight_bytes, int moment_bytes>
void touch(Line* const* arrays, int64_t begin, int64_t end, bool read_first) {
  Line *param = arrays[0], *grad = arrays[1], *exp_avg = arrays[2], *exp_avg_sq = arrays[3];
  Vector sum{};
  for (int64_t block = begin; read_first && block < end; ++block) {
    sum += read<weight_bytes>(grad, block);
  }
  sink = sum[0];
  const uint32_t mask = zero;
  for (int64_t block = begin; block < end; ++block) {
    const Vector nothing = read<weight_bytes>(grad, block) & mask;
    rewrite<weight_bytes>(param, block, 1, nothing);
    rewrite<moment_bytes>(exp_avg, block, 2, nothing);
    rewrite<moment_bytes>(exp_avg_sq, block, 3, nothing);
  }
}

template <int weight_bytes>
auto touch_for(int moment_bytes) {
  if (moment_bytes == 4) return touch<weight_bytes, 4>;
  return moment_bytes == 2 ? touch<weight_bytes, 2> : touch<weight_bytes, 1>;
}

}  // namespace

// `pointers` holds four for each tensor: weights, gradient and moments. With `read_first`, each
// gradient is read twice, as it is without a single pass.
extern "C" void traffic(Line** pointers, const int64_t* sizes, int64_t count, int weight_bytes,
                        int moment_bytes, bool read_first, bool with_prefetching) {
  prefetches = with_prefetching;
  const gradkeel::ThreadPool& pool = gradkeel::torch_thread_pool();
  const int64_t total = std::accumulate(sizes, sizes + count, int64_t{0});
  const int workers = pool.workers_for(total);
  const auto touch = weight_bytes == 4 ? touch_for<4>(moment_bytes) : touch_for<2>(moment_bytes);
  pool.run(workers, [&](int worker) {
    for (int64_t tensor = 0; tensor < count; ++tensor) {
      int64_t begin = 0, blocks = sizes[tensor] / kBlock;
      if (blocks >= 256) {
        blocks /= workers;
        begin = blocks * worker;
      } else if (tensor * workers / count != worker) {
        continue;
      }
      touch(pointers + 4 * tensor, begin, begin + blocks, read_first);
    }
  });
}
