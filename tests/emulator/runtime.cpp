// Runs CUDA kernels on the host. Each of a few host threads plays a multiprocessor that runs one
// block at a time, with a fiber for each CUDA thread. ThreadSanitizer is told of no order but
// what CUDA promises, so this file is built without its instrumentation.
#include <cuda_runtime.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>

#include "fiber.h"

namespace emulator {
namespace {

constexpr unsigned kMultiprocessors = 3;
constexpr unsigned kWarpSize = 32;
// Small, so that small tensors get the schedule of large ones.
constexpr int kCacheBytes = 256 * 1024;

#if defined(EMULATOR_UNDER_TSAN)
void release(void* point) { __tsan_release(point); }
void acquire(void* point) { __tsan_acquire(point); }
#else
void release(void*) {}
void acquire(void*) {}
#endif

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s\n", fault);
  std::abort();
}

struct Launch {
  unsigned blocks, threads;
  std::function<void()> kernel;
};

enum class Stop { kShuffle, kBarrier, kEnd };

struct Thread {
  explicit Thread(void (*entry)()) : fiber(entry) {}

  Fiber fiber;
  Stop stop = Stop::kEnd;
  unsigned long long sent = 0, received = 0;
  unsigned source = 0;  // a lane; beyond the warp, a thread gets its own value back
};

class Multiprocessor;
thread_local Multiprocessor* here;

class Multiprocessor {
 public:
  unsigned block = 0, thread = 0;

  void run(const Launch& launch, unsigned index) {
    launch_ = &launch;
    block = index;
    while (threads_.size() < launch.threads) threads_.emplace_back([] { here->serve(); });
    release(&started_);
    const unsigned warps = launch.threads / kWarpSize;
    for (Stop stop = Stop::kBarrier; stop == Stop::kBarrier; ++barriers_) {
      for (unsigned turn = 0; turn < warps; ++turn) {
        // Odd blocks go backwards, so that relying on an order shows without a sanitizer too.
        const Stop warp_stop = run_warp(index % 2 ? warps - 1 - turn : turn);
        require(turn == 0 || warp_stop == stop, "not all warps reached a __syncthreads()");
        stop = warp_stop;
      }
    }
    acquire(&ended_);
  }

  void barrier() {
    char* point = &barrier_points_[barriers_ % 2];
    release(point);
    stop_at(Stop::kBarrier);
    acquire(point);
  }

  unsigned long long shuffle(unsigned long long value, unsigned source) {
    Thread& self = threads_[thread];
    self.sent = value;
    self.source = source;
    stop_at(Stop::kShuffle);
    return self.received;
  }

 private:
  void serve() {
    threads_[thread].fiber.arrive(scheduler_);
    for (;;) {
      acquire(&started_);
      launch_->kernel();
      release(&ended_);
      stop_at(Stop::kEnd);
    }
  }

  void stop_at(Stop stop) {
    threads_[thread].stop = stop;
    threads_[thread].fiber.switch_to(scheduler_);
  }

  Stop run_warp(unsigned warp) {
    const unsigned first = warp * kWarpSize, end = first + kWarpSize;
    for (;;) {
      for (thread = first; thread < end; ++thread) {
        scheduler_.switch_to(threads_[thread].fiber);
        require(threads_[thread].stop == threads_[first].stop, "the lanes of a warp diverged");
      }
      if (threads_[first].stop != Stop::kShuffle) return threads_[first].stop;
      for (unsigned lane = first; lane < end; ++lane) {
        const unsigned source = first + threads_[lane].source;
        threads_[lane].received = threads_[source < end ? source : lane].sent;
      }
    }
  }

  Fiber scheduler_;
  std::deque<Thread> threads_;
  const Launch* launch_ = nullptr;
  unsigned barriers_ = 0;
  char started_, ended_, barrier_points_[2];
};

class Device {
 public:
  static Device& instance() {
    static Device* device = new Device;  // Its threads outlive main().
    return *device;
  }

  void run(const Launch& launch) {
    const std::lock_guard one_at_a_time(running_);
    std::unique_lock lock(mutex_);
    launch_ = &launch;
    next_block_ = 0;
    busy_ = kMultiprocessors;
    ++generation_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  Device() {
    for (unsigned index = 0; index < kMultiprocessors; ++index) {
      std::thread([this, index] { serve(index); }).detach();
    }
  }

  void serve(unsigned index) {
    Multiprocessor multiprocessor;
    here = &multiprocessor;
    for (unsigned done = 0;; ++done) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return generation_ > done; });
      lock.unlock();
      // CUDA promises no order of blocks, so they start from the last. The first few are dealt
      // out, or one host thread might take them all.
      for (unsigned turn = index; turn < launch_->blocks; turn = kMultiprocessors + next_block_++) {
        multiprocessor.run(*launch_, launch_->blocks - 1 - turn);
      }
      lock.lock();
      if (--busy_ == 0) changed_.notify_all();
    }
  }

  std::mutex running_, mutex_;
  std::condition_variable changed_;
  const Launch* launch_ = nullptr;
  std::atomic<unsigned> next_block_ = 0;
  unsigned busy_ = 0, generation_ = 0;
};

// If set, it owns each launch, and returns the launch's error code.
int (*launch_hook)(Launch* launch, int device, void* stream, const void* address) = nullptr;
thread_local int current_device = 0;
std::atomic<int> launches = 0;

}  // namespace

dim3 thread_index() { return here->thread; }
dim3 block_index() { return here->block; }
int launch_count() { return launches; }

void require_aligned(const void* address, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "misaligned address");
}

int launch(unsigned blocks, unsigned threads, void* stream, const void* address,
           std::function<void()> kernel) {
  if (blocks == 0 || blocks >> 31 || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  require(threads % kWarpSize == 0, "partial warps are not emulated");
  ++launches;
  Launch launch{blocks, threads, std::move(kernel)};
  if (launch_hook)
    return launch_hook(new Launch(std::move(launch)), current_device, stream, address);
  Device::instance().run(launch);
  return cudaSuccess;
}

// For device.py.
#pragma GCC visibility push(default)
extern "C" {
void emulator_set_launch_hook(void* hook) {
  launch_hook = reinterpret_cast<decltype(launch_hook)>(hook);
}
void emulator_run(void* launch) { Device::instance().run(*static_cast<Launch*>(launch)); }
void emulator_free(void* launch) { delete static_cast<Launch*>(launch); }
}
#pragma GCC visibility pop

}  // namespace emulator

void __syncthreads() { emulator::here->barrier(); }

unsigned long long __shfl_down_sync(unsigned mask, unsigned long long value, unsigned distance) {
  emulator::require(mask == 0xffffffff, "partial shuffles are not emulated");
  return emulator::here->shuffle(value, emulator::here->thread % emulator::kWarpSize + distance);
}

unsigned __shfl_sync(unsigned mask, unsigned value, int lane) {
  emulator::require(mask == 0xffffffff, "partial shuffles are not emulated");
  return emulator::here->shuffle(value, lane);
}

void __nanosleep(unsigned nanoseconds) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds));
}

cudaError_t cudaSetDevice(int device) {
  emulator::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::kCacheBytes;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "emulated failure";
}
