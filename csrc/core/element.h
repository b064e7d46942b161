#pragma once

#include "core/inline.h"
#include "core/math.h"
#include "core/scalar.h"

// The update of one element.
namespace gradkeel {

// Gradients saturate here, so that their squares stay finite. Both moments see the same value,
// so their ratio, and with it the step, keeps its usual size.
template <class T>
inline constexpr double kGradientLimit = sizeof(T) == 4 ? 0x1p63 : 0x1p511;

// Nearly every gradient is kOrdinary: of moderate norm, with all entropy weights close to 1.
enum class Regime { kOrdinary, kAny };

// The per-tensor numbers that the element update needs. rule.h derives them.
struct Plan {
  Regime regime;
  double prescale;  // a power of two that keeps `gain` and `falloff` normal under a huge gradient
  double gain;      // clipping, sign, and 1 / prescale
  double falloff;   // -entropy_scaling / sum|g * prescale|
  double beta1, beta2;
  double step_size;  // lr * sqrt(c2) / c1
  double eps;        // eps * sqrt(c2)
  double decay;      // lr * weight_decay
};

// Those that a tensor was stepped with, or NaN if it was left alone.
struct Betas {
  double beta1 = kNaN, beta2 = kNaN;
};

// w = g * exp(-entropy_scaling * q), after clipping.
template <Regime regime, class V>
class Weighting;

template <class V>
class Weighting<Regime::kOrdinary, V> {
 public:
  GK_INLINE explicit Weighting(const Plan& plan) : weight_(plan.gain, plan.falloff) {}
  GK_INLINE V operator()(V grad) const { return grad * weight_(abs(grad)); }

 private:
  ExpNearZero<V> weight_;
};

template <class V>
class Weighting<Regime::kAny, V> {
 public:
  GK_INLINE explicit Weighting(const Plan& plan)
      : prescale_(plan.prescale), gain_(plan.gain), falloff_(plan.falloff) {}

  GK_INLINE V operator()(V grad) const {
    constexpr double limit = kGradientLimit<typename V::Scalar>;
    grad = grad * prescale_;
    const V weighted = grad * gain_ * exp_nonpositive(abs(grad) * falloff_);
    return min(max(weighted, V(-limit)), V(limit));
  }

 private:
  V prescale_, gain_, falloff_;
};

template <Regime regime, class V>
class Descent {
 public:
  GK_INLINE explicit Descent(const Plan& plan)
      : weighting_(plan),
        beta1_(plan.beta1),
        one_minus_beta1_(1 - plan.beta1),
        beta2_(plan.beta2),
        one_minus_beta2_(1 - plan.beta2),
        step_size_(plan.step_size),
        eps_(plan.eps),
        decay_(plan.decay) {}

  // Advances both moments and returns what to subtract from the parameter.
  GK_INLINE V operator()(V param, V grad, V& exp_avg, V& exp_avg_sq) const {
    const V w = weighting_(grad);
    exp_avg = fma(one_minus_beta1_, w, beta1_ * exp_avg);
    exp_avg_sq = fma(one_minus_beta2_ * w, w, beta2_ * exp_avg_sq);
    // An infinite weight, such as a masked logit, must stay as it is, and inf - inf is NaN.
    constexpr double largest = kLargest<typename V::Scalar>;
    const V finite_param = min(max(param, V(-largest)), V(largest));
    return fma(step_size_, exp_avg / sqrt_add(exp_avg_sq, eps_), decay_ * finite_param);
  }

 private:
  Weighting<regime, V> weighting_;
  V beta1_, one_minus_beta1_, beta2_, one_minus_beta2_, step_size_, eps_, decay_;
};

}  // namespace gradkeel
