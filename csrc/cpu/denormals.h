#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace gradkeel {

enum class Denormals { kKeep, kFlush };

// Sets how this thread treats denormal numbers, and puts the old mode back afterwards.
class ScopedDenormals {
 public:
  explicit ScopedDenormals(Denormals mode) : saved_(read()) {
    write(mode == Denormals::kFlush ? saved_ | kFlushBits : saved_ & ~kFlushBits);
  }
  ~ScopedDenormals() { write(saved_); }

  ScopedDenormals(const ScopedDenormals&) = delete;
  ScopedDenormals& operator=(const ScopedDenormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kFlushBits = 1 << 24;  // FPCR.FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  uint64_t saved_;
};

}  // namespace gradkeel
