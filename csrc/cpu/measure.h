#pragma once

#include <cstdint>
#include <vector>

#include "core/chunking.h"
#include "core/dtype.h"
#include "core/magnitudes.h"
#include "core/summary.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

// Statistics that hold for any values, from kernels that hold for ordinary ones.
namespace gradkeel {

// Of one chunk. `alongside`, whose gradient has the same type, is carried out on the way.
Magnitudes measure_chunk(Elements values, Range chunk, const UpdateSpan& alongside = {});
Summary summarize_chunk(Elements values, Range chunk, const UpdateSpan& alongside = {});

std::vector<Summary> summarize(const std::vector<DenseTensor>& tensors, const ThreadPool& pool);

}  // namespace gradkeel
