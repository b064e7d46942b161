#include "cpu/measure.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/math.h"
#include "cpu/chunk_list.h"
#include "cpu/dispatch.h"

namespace gradkeel {
namespace {

// Over fewer elements float32's rounding does not average out, and beta2 magnifies it.
constexpr int64_t kMinFloat32Elements = 32;

// Whether the kernel's sums met no NaN, no overflow, and no loss of digits that matters.
bool is_reliable(const MagnitudeSums& sums, DType dtype, int64_t size) {
  const bool is_single = dtype != DType::kFloat64;
  if (is_single && size < kMinFloat32Elements) return false;
  const double smallest_square = is_single ? 0x1p-90 : 0x1p-930;
  return sums.l1 == 0 || (std::isfinite(sums.squares) && sums.squares >= smallest_square * size);
}

Magnitudes to_magnitudes(const MagnitudeSums& sums) {
  if (sums.l1 == 0) return {};
  return {sums.l1, std::sqrt(sums.squares), kLn2 * sums.l1_log2 / sums.l1};
}

Summary to_summary(const SummarySums& sums, const Kernels& kernels, const void* data,
                   int64_t size) {
  DeviationSums deviations{0, sums.sum, sums.magnitudes.squares};
  // A mean above the spread cancels the variance's digits. Go over the chunk again, from cache.
  if (sums.sum / size * sums.sum > sums.magnitudes.squares / 2) {
    deviations = kernels.deviations(data, size, std::clamp(sums.sum / size, sums.min, sums.max));
  }
  const double offset = deviations.sum / size;
  Summary summary;
  summary.magnitudes = to_magnitudes(sums.magnitudes);
  summary.count = size;
  summary.zeros = sums.zeros;
  summary.mean = deviations.pivot + offset;
  summary.deviation_norm = std::sqrt(std::max(deviations.squares - offset * deviations.sum, 0.0));
  summary.min = sums.min;
  summary.max = sums.max;
  return summary;
}

// NaN and inf spread to the figures as they do in torch's own reductions.
Summary summarize_nonfinite(const double* values, int64_t size) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  Summary summary;
  summary.count = size;
  summary.deviation_norm = nan;
  double l1 = 0;
  for (int64_t i = 0; i < size; ++i) {
    const double value = values[i];
    summary.zeros += value == 0;
    summary.min = std::min(summary.min, value);
    summary.max = std::max(summary.max, value);
    if (std::isfinite(value)) continue;
    ++summary.nonfinite;
    summary.mean += value;
    l1 += std::abs(value);
  }
  summary.magnitudes = {l1, l1, nan};
  if (std::isnan(l1)) summary.min = summary.max = nan;
  return summary;
}

// Scales the values by a power of two into the range of the float64 kernel, and its sums back.
Summary summarize_rescaled(double* values, int64_t size) {
  if (!std::all_of(values, values + size, [](double value) { return std::isfinite(value); })) {
    return summarize_nonfinite(values, size);
  }
  // Scaling down can turn small values into zeros, so these come first.
  const double low = *std::min_element(values, values + size);
  const double high = *std::max_element(values, values + size);
  const int64_t zeros = std::count(values, values + size, 0.0);

  const int twos =
      std::min(std::ilogb(std::max({-low, high, std::numeric_limits<double>::min()})), 1022);
  const double scale = std::ldexp(1.0, twos), inverse = 1 / scale;
  for (int64_t i = 0; i < size; ++i) values[i] *= inverse;
  const Kernels& kernels = kernels_for(DType::kFloat64);
  Summary summary = to_summary(kernels.summarize(values, size), kernels, values, size);
  summary.magnitudes.l1 *= scale;
  summary.magnitudes.norm *= scale;
  summary.magnitudes.mean_log += twos * kLn2;
  summary.mean *= scale;
  summary.deviation_norm *= scale;
  summary.zeros = zeros;
  summary.min = low;
  summary.max = high;
  return summary;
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

Summary summarize_chunk(Elements values, Range chunk) {
  const Kernels& kernels = kernels_for(values.dtype);
  const void* data = values.at(chunk.begin);
  const SummarySums sums = kernels.summarize(data, chunk.size);
  if (!is_reliable(sums.magnitudes, values.dtype, chunk.size)) {
    return summarize_carefully(values, chunk);
  }
  return to_summary(sums, kernels, data, chunk.size);
}

}  // namespace

Magnitudes measure_chunk(Elements values, Range chunk, const UpdateSpan& alongside) {
  const MagnitudeSums sums =
      kernels_for(values.dtype).sum_and_update(values.at(chunk.begin), chunk.size, alongside);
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
