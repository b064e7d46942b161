#pragma once

#include <algorithm>
#include <cstdint>

namespace gradkeel {

struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

// Splits a tensor into chunks that depend on its size alone. Sums are taken chunk by chunk and
// merged in order, so they do not depend on which thread took which chunk.
class Chunking {
 public:
  explicit Chunking(int64_t numel)
      : numel_(numel), size_(kUnit * std::max<int64_t>(1, ceil_div(numel, kUnit * kMaxChunks))) {}

  int64_t count() const { return ceil_div(numel_, size_); }

  Range operator[](int64_t index) const {
    return {index * size_, std::min(size_, numel_ - index * size_)};
  }

 private:
  static constexpr int64_t kUnit = 16384;
  // Bounds the partial sums kept for one tensor, whatever its size.
  static constexpr int64_t kMaxChunks = 1024;

  static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

  int64_t numel_;
  int64_t size_;
};

}  // namespace gradkeel
