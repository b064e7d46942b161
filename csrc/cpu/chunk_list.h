#pragma once

#include <cstdint>
#include <vector>

#include "core/chunking.h"
#include "cpu/denormals.h"
#include "cpu/threads.h"

namespace gradkeel {

using CpuChunking = Chunking<16384, 1024>;

// The chunks of several tensors, in order.
class ChunkList {
 public:
  struct Chunk {
    size_t tensor;
    Range range;
  };

  void add(size_t tensor, int64_t numel) {
    const CpuChunking chunking(numel);
    for (int64_t index = 0; index < chunking.count(); ++index) {
      chunks_.push_back({tensor, chunking[index]});
      sizes_.push_back(chunks_.back().range.size);
    }
    numel_ += numel;
  }

  size_t size() const { return chunks_.size(); }
  int64_t numel() const { return numel_; }

  const Chunk& operator[](size_t index) const { return chunks_[index]; }

  WorkQueue queue(int workers) const { return WorkQueue(sizes_, workers); }

  // Computes read(chunk) for all chunks in parallel, then calls merge(tensor, result) in order.
  template <class Read, class Merge>
  void reduce(const ThreadPool& pool, Denormals denormals, Read read, Merge merge) const {
    if (chunks_.empty()) return;
    std::vector<decltype(read(chunks_.front()))> results(chunks_.size());
    const int workers = pool.workers_for(numel_);
    WorkQueue work = queue(workers);
    pool.run(workers, [&](int worker) {
      const ScopedDenormals mode(denormals);
      while (const auto index = work.claim(worker)) results[*index] = read(chunks_[*index]);
    });
    const ScopedDenormals mode(denormals);
    for (size_t index = 0; index < chunks_.size(); ++index) {
      merge(chunks_[index].tensor, results[index]);
    }
  }

 private:
  std::vector<Chunk> chunks_;
  std::vector<int64_t> sizes_;
  int64_t numel_ = 0;
};

}  // namespace gradkeel
