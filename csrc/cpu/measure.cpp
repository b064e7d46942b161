#include "cpu/measure.h"

#include <algorithm>
#include <cmath>

#include "core/sums.h"
#include "cpu/chunk_list.h"
#include "cpu/dispatch.h"

namespace gradkeel {
namespace {

Summary to_summary(const SummarySums& sums, const Kernels& kernels, const void* data,
                   int64_t size) {
  return to_summary(sums, size,
                    [&](double pivot) { return kernels.deviations(data, size, pivot); });
}

// Scales the values by a power of two into the range of the float64 kernel, and its sums back.
Summary summarize_rescaled(double* values, int64_t size) {
  SummarySums unscaled{{}, 0, kInfinity, -kInfinity, 0};
  int64_t nonfinite = 0;
  for (int64_t i = 0; i < size; ++i) {
    unscaled.magnitudes.l1 += std::abs(values[i]);
    unscaled.min = smaller(unscaled.min, values[i]);
    unscaled.max = larger(unscaled.max, values[i]);
    unscaled.zeros += values[i] == 0;
    nonfinite += !std::isfinite(values[i]);
  }
  if (nonfinite > 0) return nonfinite_summary(unscaled, size, nonfinite);

  const int twos = rescuing_exponent(larger(-unscaled.min, unscaled.max));
  const double scale = std::ldexp(1.0, -twos);
  for (int64_t i = 0; i < size; ++i) values[i] *= scale;
  const Kernels& kernels = kernels_for(DType::kFloat64);
  const Summary scaled = to_summary(kernels.summarize(values, size, {}), kernels, values, size);
  return scaled_back(scaled, twos, unscaled);
}

// Right for any values: converts them to float64, a small piece at a time.
Summary summarize_carefully(Elements values, Range chunk) {
  constexpr int64_t kPiece = 1024;
  Summary summary;
  for (int64_t done = 0; done < chunk.size; done += kPiece) {
    const int64_t count = std::min(kPiece, chunk.size - done);
    double piece[kPiece];
    with_type(values.dtype, [&](auto type) {
      const auto* stored = static_cast<const decltype(type)*>(values.at(chunk.begin + done));
      for (int64_t i = 0; i < count; ++i) piece[i] = static_cast<double>(stored[i]);
    });
    summary.merge(summarize_rescaled(piece, count));
  }
  return summary;
}

}  // namespace

Summary summarize_chunk(Elements values, Range chunk, const UpdateSpan& alongside) {
  const Kernels& kernels = kernels_for(values.dtype);
  const void* data = values.at(chunk.begin);
  const SummarySums sums = kernels.summarize(data, chunk.size, alongside);
  if (!is_reliable(sums.magnitudes, values.dtype, chunk.size)) {
    return summarize_carefully(values, chunk);
  }
  return to_summary(sums, kernels, data, chunk.size);
}

Magnitudes measure_chunk(Elements values, Range chunk, const UpdateSpan& alongside) {
  const MagnitudeSums sums =
      kernels_for(values.dtype).sum(values.at(chunk.begin), chunk.size, alongside);
  if (is_reliable(sums, values.dtype, chunk.size)) return to_magnitudes(sums);
  // A NaN settles it. An inf may be an overflow of finite values.
  if (std::isnan(sums.l1)) return {sums.l1, sums.l1, sums.l1};
  return summarize_carefully(values, chunk).magnitudes;
}

std::vector<Summary> summarize(const std::vector<DenseTensor>& tensors, const ThreadPool& pool) {
  ChunkList chunks;
  for (size_t index = 0; index < tensors.size(); ++index) chunks.add(index, tensors[index].numel);
  std::vector<Summary> summaries(tensors.size());
  chunks.reduce(
      pool, Denormals::kKeep,
      [&](const auto& chunk) {
        return summarize_chunk(tensors[chunk.tensor].elements, chunk.range);
      },
      [&](size_t tensor, const Summary& part) { summaries[tensor].merge(part); });
  return summaries;
}

}  // namespace gradkeel
