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
  if (dtype == DType::kFloat32 && size < kMinFloat32Elements) return false;
  const double smallest_square = dtype == DType::kFloat32 ? 0x1p-90 : 0x1p-930;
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
template <class T>
Summary summarize_nonfinite(const T* values, int64_t size) {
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

// Right for any values: works in float64, scaled by a power of two, a small piece at a time.
template <class T>
Summary summarize_rescaled(const T* values, int64_t size) {
  constexpr int64_t kPiece = 1024;
  const Kernels& kernels = kernels_for(DType::kFloat64);
  Summary summary;
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const T* piece = values + begin;
    const int64_t count = std::min(kPiece, size - begin);
    if (!std::all_of(piece, piece + count, [](T value) { return std::isfinite(value); })) {
      summary.merge(summarize_nonfinite(piece, count));
      continue;
    }
    const auto [low, high] = std::minmax_element(piece, piece + count);
    const double peak = std::max<double>({-*low, *high, std::numeric_limits<double>::min()});
    const int twos = std::min(std::ilogb(peak), 1022);
    const double scale = std::ldexp(1.0, twos), inverse = 1 / scale;
    double scaled[kPiece];
    std::transform(piece, piece + count, scaled, [&](T value) { return value * inverse; });

    Summary part = to_summary(kernels.summarize(scaled, count), kernels, scaled, count);
    part.magnitudes.l1 *= scale;
    part.magnitudes.norm *= scale;
    part.magnitudes.mean_log += twos * kLn2;
    part.mean *= scale;
    part.deviation_norm *= scale;
    // Scaling down can turn small values into zeros.
    part.zeros = std::count(piece, piece + count, T{0});
    part.min = *low;
    part.max = *high;
    summary.merge(part);
  }
  return summary;
}

Summary summarize_carefully(Elements values, Range chunk) {
  return with_type(values.dtype, [&](auto type) {
    return summarize_rescaled(static_cast<decltype(type)*>(values.at(chunk.begin)), chunk.size);
  });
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
