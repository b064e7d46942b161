#pragma once

#include "core/changes.h"
#include "core/codecs.h"
#include "core/inline.h"
#include "core/math.h"
#include "core/scalar.h"

// The update of one element.
namespace gradkeel {

// Gradients saturate here, so that their squares stay finite. Both moments see the same value,
// so their ratio, and with it the step, keeps its usual size.
template <class T>
inline constexpr double kGradientLimit = sizeof(T) == 4 ? 0x1p63 : 0x1p511;

// Nearly every gradient is kOrdinary: of moderate norm, with all entropy weights close to 1. One
// that has not been measured is kUnknown, and may even hold NaN: the kernels look at its elements.
enum class Regime { kOrdinary, kAny, kUnknown };

inline constexpr double kModerate = 0x1p20, kSteepestFalloff = -0x1p40;

// The per-tensor numbers that the element update needs. rule.h derives them.
struct Plan {
  Regime regime;
  double prescale;  // a power of two that keeps `gain` and `falloff` normal under a huge gradient
  double gain;      // clipping, sign, and 1 / prescale
  double falloff;   // -entropy_scaling / sum|g * prescale|
  double beta1, beta2;
  double step_size;        // lr * sqrt(c2) / c1
  double eps;              // eps * sqrt(c2)
  double decay;            // lr * weight_decay
  double limit;            // kGradientLimit for the moments' type
  double lowest_exponent;  // caps q at 1, where sum|g| is that of an earlier gradient
  double ordinary_limit;   // elements of an unknown gradient are ordinary below this
  Dither dither;
};

// What a tensor was stepped with, or NaN if it was left alone, and what that did to it. The order
// is that of APPLIED_COLUMNS in _backends/protocol.py.
struct Applied {
  double beta1 = kNaN, beta2 = kNaN, clip_factor = kNaN;
  Changes changes;
};

GK_DEVICE inline Applied applied_by(const Plan& plan) {
  return {plan.beta1, plan.beta2, larger(plan.gain, -plan.gain) * plan.prescale, {}};
}

// The update of an element, for each kind of gradient.
template <class V>
class Descent {
 public:
  GK_INLINE explicit Descent(const Plan& plan)
      : weight_near_one_(plan.gain, plan.falloff),
        prescale_(plan.prescale),
        gain_(plan.gain),
        falloff_(plan.falloff),
        limit_(plan.limit),
        lowest_exponent_(plan.lowest_exponent),
        beta1_(plan.beta1),
        one_minus_beta1_(1 - plan.beta1),
        beta2_(plan.beta2),
        one_minus_beta2_(1 - plan.beta2),
        step_size_(plan.step_size),
        eps_(plan.eps),
        decay_(plan.decay),
        one_minus_decay_(factor_for(plan)) {}

  GK_INLINE void on_ordinary(V grad, V& param, V& exp_avg, V& exp_avg_sq) const {
    descend(grad * weight_near_one_(abs(grad)), param, exp_avg, exp_avg_sq);
  }

  // With narrow moments, arithmetic limits a CPU before memory does. This takes two thirds of the
  // multiplications for a step that is within 1e-4, far less than those moments lose in rounding.
  // It needs fused multiply-adds, or a small decay would be rounded by itself.
  GK_INLINE void roughly_on_ordinary(V grad, V& param, V& exp_avg, V& exp_avg_sq) const {
    const V weighted = grad * weight_near_one_.tangent(abs(grad));
    exp_avg = fma(one_minus_beta1_, weighted - exp_avg, exp_avg);
    exp_avg_sq = fma(one_minus_beta2_, fma(weighted, weighted, -exp_avg_sq), exp_avg_sq);
    param =
        fma(one_minus_decay_, param, -step_size_ * (exp_avg / rough_sqrt_add(exp_avg_sq, eps_)));
  }

  // A NaN or inf leaves all three alone.
  GK_INLINE void on_any(V grad, V& param, V& exp_avg, V& exp_avg_sq) const {
    const V scaled = grad * prescale_;
    const V weighted =
        scaled * gain_ * exp_nonpositive(max(abs(scaled) * falloff_, lowest_exponent_));
    V new_param = param, new_exp_avg = exp_avg, new_exp_avg_sq = exp_avg_sq;
    descend(min(max(weighted, -limit_), limit_), new_param, new_exp_avg, new_exp_avg_sq);
    const auto is_finite = abs(grad).raw <= V(kLargest<typename V::Scalar>).raw;
    param.raw = is_finite ? new_param.raw : param.raw;
    exp_avg.raw = is_finite ? new_exp_avg.raw : exp_avg.raw;
    exp_avg_sq.raw = is_finite ? new_exp_avg_sq.raw : exp_avg_sq.raw;
  }

 private:
  // Float32 would round most of a small decay out of its factor, so this too is rounded at random.
  GK_INLINE static double factor_for(const Plan& plan) {
    if (!kIsSingle<V> || plan.decay > 1) return 1 - plan.decay;
    const double random = (plan.dither.phase >> 16) * 0x1p-16;
    return 1 - static_cast<int32_t>(plan.decay * 0x1p24 + random) * 0x1p-24;
  }

  // `weighted` is g * exp(-entropy_scaling * q), after clipping.
  GK_INLINE void descend(V weighted, V& param, V& exp_avg, V& exp_avg_sq) const {
    exp_avg = fma(one_minus_beta1_, weighted, beta1_ * exp_avg);
    exp_avg_sq = fma(one_minus_beta2_ * weighted, weighted, beta2_ * exp_avg_sq);
    // An infinite weight, such as a masked logit, must stay as it is, and inf - inf is NaN.
    const V finite_param = clamp_to_finite(param);
    param = param - fma(step_size_, exp_avg / sqrt_add(exp_avg_sq, eps_), decay_ * finite_param);
  }

  ExpNearZero<V> weight_near_one_;
  V prescale_, gain_, falloff_, limit_, lowest_exponent_;
  V beta1_, one_minus_beta1_, beta2_, one_minus_beta2_, step_size_, eps_, decay_, one_minus_decay_;
};

}  // namespace gradkeel
