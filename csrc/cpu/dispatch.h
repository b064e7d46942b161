#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace gradkeel {

// The instruction sets that this build holds and this processor runs, best first.
std::vector<std::string> available_instruction_sets();

std::string instruction_set();

// Throws std::invalid_argument unless `name` is available. Not for use during a step.
void select_instruction_set(const std::string& name);

const Kernels& kernels_for(DType dtype);

// What suits a step over this many elements on this processor.
Caching caching_for(int64_t elements);

}  // namespace gradkeel
