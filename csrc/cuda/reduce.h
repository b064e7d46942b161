#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cuda/atomic>
#include <new>

#include "core/scalar.h"
#include "cuda/job.h"

// Reductions in a fixed order, of any T whose default value is neutral to T::merge(). Every
// thread of a block must call them.
namespace gradkeel::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarps = kThreads / kWarpSize;

using Atomic = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

// A T without its constructor, which shared memory cannot run.
template <class T>
struct Words {
  unsigned long long words[(sizeof(T) + 7) / 8];
};

// The value that another thread of this warp gives, by its index in the block.
__device__ inline uint32_t from_lane(uint32_t value, unsigned thread) {
  return __shfl_sync(0xffffffff, value, thread % kWarpSize);
}

// Merges the values of a warp's first `lanes` lanes into lane 0.
template <int lanes, class T>
__device__ T warp_reduce(T value) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    Words<T> other = bit_cast<Words<T>>(value);
#pragma unroll
    for (auto& word : other.words) word = __shfl_down_sync(0xffffffff, word, distance);
    value.merge(bit_cast<T>(other));
  }
  return value;
}

// Gives every thread the merge of all threads' values.
template <class T>
__device__ T block_reduce(T value) {
  __shared__ Words<T> by_warp[kWarps];
  __shared__ Words<T> total;
  value = warp_reduce<kWarpSize>(value);
  if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = bit_cast<Words<T>>(value);
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    value = warp_reduce<kWarps>(bit_cast<T>(by_warp[threadIdx.x % kWarps]));
    if (threadIdx.x == 0) total = bit_cast<Words<T>>(value);
  }
  __syncthreads();
  return bit_cast<T>(total);
}

// Gives every thread what `compute` returns in thread 0. Each use has its own shared memory.
template <class Compute>
__device__ const auto& from_first_thread(Compute compute) {
  using T = decltype(compute());
  __shared__ Words<T> result;
  if (threadIdx.x == 0) new (&result) T(compute());
  __syncthreads();
  return *reinterpret_cast<const T*>(&result);
}

// The second stage. Takes thread 0's `value` for one chunk of a tensor. The block that is last to
// do so gets true, and in thread 0 the whole tensor's value, which does not depend on who is last.
template <class T>
__device__ bool merge_chunks(const Reduction<T>& reduction, uint32_t tensor, uint32_t chunk,
                             T& value) {
  const uint32_t start = reduction.chunks.starts[tensor];
  const uint32_t count = reduction.chunks.starts[tensor + 1] - start;
  if (count == 1) return true;
  T* partials = reduction.partials + start;
  const uint32_t earlier = from_first_thread([&] {
    partials[chunk] = value;
    return Atomic(reduction.arrivals[tensor]).fetch_add(1, cuda::memory_order_acq_rel);
  });
  if (earlier + 1 < count) return false;
  T merged;
  for (uint32_t index = threadIdx.x; index < count; index += kThreads)
    merged.merge(partials[index]);
  value = block_reduce(merged);
  return true;
}

}  // namespace gradkeel::gpu
