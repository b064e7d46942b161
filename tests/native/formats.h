#pragma once

#include <cstring>

#include "check.h"
#include "core/slot.h"
#include "oracle.h"

// A single pass and Muon, with weights of every type and moments of every width, for the CPU and
// CUDA kernels.
namespace gradkeel::test {

// Each array has exactly its size on the heap, so that AddressSanitizer sees one byte too many.
struct AnyParameter {
  AnyParameter(DType dtype, Width width, int64_t size)
      : dtype(dtype),
        width(width),
        size(size),
        values(size * size_of(dtype)),
        grad(values),
        exp_avg(size * (width == Width::k8    ? 1
                        : width == Width::k16 ? 2
                                              : size_of(arithmetic_dtype(dtype)))),
        exp_avg_sq(exp_avg),
        scales((size + kBlockSize - 1) / kBlockSize),
        square_scales(scales),
        residual(size) {}

  Slot slot() {
    const bool has_residual = is_16_bit(dtype) && width == Width::kFull;
    const Arrays arrays{{values.data(), dtype},
                        {grad.data(), dtype},
                        {exp_avg.data(), scales.data()},
                        {exp_avg_sq.data(), square_scales.data()},
                        has_residual ? residual.data() : nullptr,
                        width};
    return {arrays, 0, size, size, 0, {&step, entropy_state, &previous_sums, &seed}};
  }

  // Gives gradients from 1 to 2 in magnitude, which all types hold, and maybe a NaN at the end.
  std::vector<double> set_gradient(unsigned seed, bool ends_in_nan) {
    std::mt19937 generator(seed);
    for (int64_t i = 0; i < size; ++i) {
      const uint32_t random = generator(), sign = random >> 31, fraction = random & 127;
      uint32_t bits = sign << 31 | 0x3f800000 | fraction << 16;
      uint16_t half = sign << 15 | 0x3c00 | fraction << 3;
      if (ends_in_nan && i == size - 1) bits = 0x7fc00000, half = 0x7e00;
      if (dtype == DType::kBFloat16) half = bits >> 16;
      const double wide = bit_cast<float>(bits);
      const void* from = is_16_bit(dtype)           ? &half
                         : dtype == DType::kFloat32 ? static_cast<const void*>(&bits)
                                                    : &wide;
      std::memcpy(&grad[i * size_of(dtype)], from, size_of(dtype));
    }
    return widened(grad);
  }

  std::vector<double> widened(const std::vector<char>& bytes) const {
    return with_type(dtype, [&](auto value) {
      std::vector<double> wide;
      for (int64_t i = 0; i < size; ++i) {
        std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
        wide.push_back(static_cast<double>(value));
      }
      return wide;
    });
  }

  DType dtype;
  Width width;
  int64_t size;
  std::vector<char> values, grad, exp_avg, exp_avg_sq;
  std::vector<BFloat16> scales, square_scales;
  std::vector<int16_t> residual;
  double step = 0, entropy_state[5] = {-1, 1, 1, -1, -1};
  Magnitudes previous_sums;
  uint32_t seed = 7;
};

// `step` updates a list of slots under kRule.
template <class Step>
void check_formats(const std::vector<int64_t>& sizes, Step step) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
    for (const Width width : {Width::kFull, Width::k16, Width::k8}) {
      std::vector<AnyParameter> params;
      std::vector<Reference> references;
      for (const int64_t size : sizes) {
        params.emplace_back(dtype, width, size);
        references.push_back({std::vector<double>(size)});
      }
      for (unsigned seed = 1; seed <= 2; ++seed) {
        std::vector<Slot> slots;
        for (size_t index = 0; index < sizes.size(); ++index) {
          const std::vector<double> first = params[index].set_gradient(1, false);
          references[index].step(params[index].set_gradient(seed, seed == 2), 1, first);
          slots.push_back(params[index].slot());
        }
        step(slots);
      }
      // Two steps of 0.1 at most. The second has moments that were rounded once.
      const double tolerance = (is_16_bit(dtype) ? 2e-3 : 1e-6) + (width == Width::k8    ? 8e-3
                                                                   : width == Width::k16 ? 8e-4
                                                                                         : 0);
      for (size_t index = 0; index < sizes.size(); ++index) {
        const std::vector<double> weights = params[index].widened(params[index].values);
        for (size_t i = 0; i < weights.size(); ++i) {
          assert(near(weights[i], references[index].p[i], tolerance));
        }
        assert(params[index].step == 2 && params[index].previous_sums.l1 == 0);
      }
    }
  }
}

// `step` takes slots through both of Muon's stages under a rule, with nothing between the two.
template <class Step>
void check_muon_formats(const std::vector<int64_t>& sizes, Step step) {
  Rule rule = kRule;
  rule.update = Update::kMuon;
  rule.beta1 = 0.5;
  rule.bias_correction = rule.entropy_weighting = rule.adaptive_parameters = false;
  rule.single_pass = false;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
    for (const Width width : {Width::kFull, Width::k16, Width::k8}) {
      const DType direction_dtype = dtype == DType::kFloat64 ? dtype
                                    : width == Width::k16    ? DType::kFloat32
                                                             : DType::kBFloat16;
      std::vector<AnyParameter> params;
      std::vector<std::vector<char>> memory;
      for (const int64_t size : sizes) {
        params.emplace_back(dtype, width, size);
        memory.emplace_back(size * size_of(direction_dtype));
      }
      std::vector<Slot> slots;
      std::vector<Direction> directions;
      for (uint32_t index = 0; index < sizes.size(); ++index) {
        params[index].set_gradient(1, index == 0);
        Slot& slot = slots.emplace_back(params[index].slot());
        slot.exp_avg_sq = {};
        slot.scalars.previous_sums = nullptr;
        directions.push_back({index, {memory[index].data(), direction_dtype}});
      }
      step(slots, rule, directions);
      for (size_t index = 0; index < sizes.size(); ++index) {
        const AnyParameter& param = params[index];
        const std::vector<double> weights = param.widened(param.values),
                                  grad = param.widened(param.grad);
        for (size_t i = 0; i < weights.size(); ++i) {
          assert(near(weights[i], index == 0 ? 0 : -rule.lr * 0.75 * grad[i], 2e-3));
        }
      }
    }
  }
}

}  // namespace gradkeel::test
