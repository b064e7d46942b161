#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

// Stands in for CUDA's header, so that a host compiler builds csrc/cuda as it is.

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// A block stays on one host thread, which runs no other block meanwhile.
#define __shared__ static thread_local

#define CUDART_VERSION 0

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

namespace emulator {
dim3 thread_index();
dim3 block_index();
void require_aligned(const void* address, size_t bytes);
// `address` tells the kernel from others.
int launch(unsigned blocks, unsigned threads, void* stream, const void* address,
           std::function<void()> kernel);
// How many launches there have been.
int launch_count();
}  // namespace emulator

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()

void __syncthreads();
unsigned long long __shfl_down_sync(unsigned mask, unsigned long long value, unsigned distance);
unsigned __shfl_sync(unsigned mask, unsigned value, int lane);
void __nanosleep(unsigned nanoseconds);

template <class Unit>
Unit __ldcg(const Unit* from) {
  emulator::require_aligned(from, sizeof(Unit));
  Unit value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class Unit>
Unit __ldcs(const Unit* from) {
  return __ldcg(from);
}
template <class Unit>
void __stcs(Unit* to, Unit value) {
  emulator::require_aligned(to, sizeof(Unit));
  __builtin_memcpy(to, &value, sizeof value);
}

using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess = 0, cudaErrorInvalidConfiguration = 9 };
enum cudaDeviceAttr { cudaDevAttrL2CacheSize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
const char* cudaGetErrorString(cudaError_t error);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 32764);
  return emulator::launch(config->gridDim.x, config->blockDim.x, config->stream,
                          reinterpret_cast<const void*>(kernel), [=] { kernel(arguments...); });
}
