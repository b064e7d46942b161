#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace gradkeel {

// clang-format off
namespace baseline { extern const KernelTable kTable; }
namespace avx2 { extern const KernelTable kTable; }
namespace avx512 { extern const KernelTable kTable; }
namespace neon { extern const KernelTable kTable; }
// clang-format on

namespace {

struct InstructionSet {
  const char* name;
  const KernelTable* table;
};

#if defined(__x86_64__)
// Older versions of Clang do not know this one by name.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", &avx512::kTable});
  }
  if (has_avx2) found.push_back({"avx2", &avx2::kTable});
  found.push_back({"baseline", &baseline::kTable});
#else
  found.push_back({"neon", &neon::kTable});
#endif
  return found;
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> selected{&available.front()};

}  // namespace

std::vector<std::string> available_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.emplace_back(set.name);
  return names;
}

std::string instruction_set() { return selected.load()->name; }

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const InstructionSet& set : available) {
    if (name == set.name) {
      selected = &set;
      return;
    }
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("'" + name + "' is not an instruction set that this machine runs: " +
                              "choose from " + choices);
}

const Kernels& kernels_for(DType dtype) {
  return selected.load()->table->by_dtype[static_cast<int>(dtype)];
}

// A step far larger than the caches gains nothing from them but the second read of a gradient,
// which the other arrays would push out. Bypassing was measured to help on AMD, and not on Intel.
Caching caching_for([[maybe_unused]] int64_t elements) {
#if defined(__x86_64__)
  if (elements >= int64_t{1} << 25 && __builtin_cpu_is("amd")) return Caching::kBypass;
#endif
  return Caching::kKeep;
}

}  // namespace gradkeel
