#pragma once

// The tests are assertions, whatever the build type.
#undef NDEBUG
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "core/dtype.h"
#include "cpu/threads.h"

namespace gradkeel::test {

void test_formats();
void test_math();
void test_narrow_types();
void test_step();
void test_summary();

inline bool near(double actual, double expected, double tolerance) {
  return std::abs(actual - expected) <= tolerance;
}

// Set for emulated processors. They are slow, and only their kernels differ, not how work is split.
inline bool has_one_large_size = false;

// Every tail, and both sides of a chunk's end.
inline std::vector<int64_t> edge_sizes() {
  std::vector<int64_t> sizes{1023, 1025, 16385};
  if (!has_one_large_size) sizes.insert(sizes.end(), {16383, 16384, 70001});
  for (int64_t size = 0; size <= 66; ++size) sizes.push_back(size);
  return sizes;
}

// Exactly `size` elements on the heap, so that AddressSanitizer sees one element too many.
template <class T>
std::vector<T> random_values(int64_t size, unsigned seed, double scale = 1) {
  std::mt19937 generator(seed);
  std::vector<T> values(size);
  for (T& value : values) value = scale * std::pow(generator() / 2147483648.0 - 1, 3);
  return values;
}

template <class T>
Elements elements_of(std::vector<T>& values) {
  return {values.data(), sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64};
}

// Runs its workers at once, or else last to first, one after another.
class TestPool : public ThreadPool {
 public:
  TestPool(int size, bool concurrent) : size_(size), concurrent_(concurrent) {}

  int size() const override { return size_; }

  void run(int workers, const std::function<void(int)>& work) const override {
    std::vector<std::thread> threads;
    for (int worker = workers - 1; worker >= 0; --worker) {
      if (concurrent_) {
        threads.emplace_back(work, worker);
      } else {
        work(worker);
      }
    }
    for (std::thread& thread : threads) thread.join();
  }

 private:
  int size_;
  bool concurrent_;
};

}  // namespace gradkeel::test
