#include "cuda/launch.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/kernels.h"

namespace gradkeel::gpu {
namespace {

void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error in ") + doing + ": " +
                           cudaGetErrorString(error));
}

uint32_t blocks_for(uint32_t threads) { return (threads + kThreads - 1) / kThreads; }

template <class Kernel, class... Arguments>
void launch(const char* name, Kernel kernel, uint32_t blocks, const Queue& queue,
            const Arguments&... arguments) {
  // A thread that has not used the device yet has no context. The caller restores its device.
  check(cudaSetDevice(queue.device), "cudaSetDevice");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// Calls `step` with all slots at once, or with each in turn if they share memory.
template <class Step>
void in_turns(const StepLayout& layout, Step step) {
  const uint32_t count = layout.tensor_count();
  const uint32_t at_once = layout.parameters_overlap() ? 1 : count;
  for (uint32_t begin = 0; begin < count; begin += at_once) step(begin, begin + at_once);
}

template <class Kernel, class Row>
void launch_single_pass(const char* name, Kernel kernel, const StepLayout& layout,
                        const Queue& queue, Row* table) {
  const StepJob job = layout.job(queue.scratch);
  in_turns(layout, [&](uint32_t begin, uint32_t end) {
    const uint32_t first_chunk = layout.first_chunk(begin);
    launch("plan_single_pass_kernel", plan_single_pass_kernel, blocks_for(end - begin), queue, job,
           begin, end);
    launch(name, kernel, layout.first_chunk(end) - first_chunk, queue, job, first_chunk, table);
  });
}

// A launch for each slot keeps those that share memory apart, and its direction needs no table.
template <class Kernel, class... Arguments>
void launch_for_each(const char* name, Kernel kernel, const StepLayout& layout, const Queue& queue,
                     const std::vector<Direction>& directions, const Arguments&... arguments) {
  for (const Direction& direction : directions) {
    const uint32_t chunks =
        layout.first_chunk(direction.slot + 1) - layout.first_chunk(direction.slot);
    launch(name, kernel, chunks, queue, layout.job(queue.scratch), direction, arguments...);
  }
}

}  // namespace

int64_t cache_bytes(int device) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device), "cudaDeviceGetAttribute");
  return bytes;
}

std::string build_description() {
  return "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
         std::to_string(CUDART_VERSION % 1000 / 10) + " for " GK_CUDA_TARGETS;
}

void upload(const Layout& layout, const Queue& queue) {
  const std::vector<std::byte>& table = layout.table();
  LaunchArgs args{};
  for (size_t done = 0; done < table.size(); done += kLaunchArgsBytes) {
    const size_t bytes = std::min(kLaunchArgsBytes, table.size() - done);
    std::memcpy(&args, &table[done], bytes);
    const auto quads = static_cast<uint32_t>(bytes / sizeof(uint4));
    launch("upload_kernel", upload_kernel, blocks_for(quads), queue, args, quads,
           static_cast<uint4*>(queue.scratch) + done / sizeof(uint4));
  }
}

void measure(const StepLayout& layout, const Queue& queue, Magnitudes* table) {
  const StepJob job = layout.job(queue.scratch);
  launch("measure_kernel", measure_kernel, layout.chunk_count(), queue, job, table);
}

void measure(const SummaryLayout& layout, const Queue& queue, Stats* table) {
  const SummaryJob job = layout.job(queue.scratch);
  launch("summarize_kernel", summarize_kernel, layout.chunk_count(), queue, job, table);
}

void single_pass(const StepLayout& layout, const Queue& queue, Magnitudes* table) {
  launch_single_pass("single_pass_kernel", single_pass_kernel, layout, queue, table);
}

void single_pass(const StepLayout& layout, const Queue& queue, Stats* table) {
  launch_single_pass("single_pass_with_stats_kernel", single_pass_with_stats_kernel, layout, queue,
                     table);
}

void conclude(const StepLayout& layout, const Queue& queue, Rows<Magnitudes> table,
              GradSummary* summary) {
  launch("conclude_kernel", conclude_kernel, 1, queue, layout.job(queue.scratch), table, summary);
}

void update(const StepLayout& layout, const Queue& queue, Rows<Magnitudes> table,
            Rows<double> factors, Applied* applied) {
  const StepJob job = layout.job(queue.scratch);
  in_turns(layout, [&](uint32_t begin, uint32_t end) {
    const uint32_t first_chunk = layout.first_chunk(begin), end_chunk = layout.first_chunk(end);
    launch("decide_kernel", decide_kernel, blocks_for(end - begin), queue, job, begin, end, table,
           factors, applied);
    if (applied) {
      launch("update_with_stats_kernel", update_with_stats_kernel, end_chunk - first_chunk, queue,
             job, end_chunk - 1, applied);
    } else {
      launch("update_kernel", update_kernel, end_chunk - first_chunk, queue, job, end_chunk - 1);
    }
  });
}

void measure_and_update(const StepLayout& layout, const Queue& queue, Magnitudes* table) {
  if (layout.wants_single_pass()) {
    single_pass(layout, queue, table);
    return update(layout, queue, rows_of(table), {});
  }
  if (layout.parameters_overlap()) {
    measure(layout, queue, table);
    return update(layout, queue, rows_of(table), {});
  }
  launch("measure_and_update_kernel", measure_and_update_kernel, 2 * layout.chunk_count(), queue,
         layout.job(queue.scratch), table);
}

void write_directions(const StepLayout& layout, const Queue& queue,
                      const std::vector<Direction>& directions) {
  launch_for_each("muon_momentum_kernel", muon_momentum_kernel, layout, queue, directions);
}

void follow_directions(const StepLayout& layout, const Queue& queue,
                       const std::vector<Direction>& directions, Applied* applied) {
  launch_for_each("muon_descent_kernel", muon_descent_kernel, layout, queue, directions, applied);
}

}  // namespace gradkeel::gpu
