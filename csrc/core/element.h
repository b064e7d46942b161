#pragma once

#include "core/inline.h"
#include "core/math.h"

// The update of one element.
namespace gradkeel {

// The per-tensor numbers that the element update needs. rule.h derives them.
template <class V>
struct Coefficients {
  V prescale;  // a power of two that keeps `gain` and `falloff` normal under a huge gradient
  V gain;      // clipping, sign, and 1 / prescale
  V falloff;   // -entropy_scaling / sum|g * prescale|
  V beta1, one_minus_beta1;
  V beta2, one_minus_beta2;
  V step_size;  // lr * sqrt(c2) / c1
  V eps;        // eps * sqrt(c2)
  V decay;      // lr * weight_decay
};

template <class V>
GK_INLINE Coefficients<V> broadcast(const Coefficients<double>& c) {
  return {V(c.prescale), V(c.gain),           V(c.falloff),   V(c.beta1), V(c.one_minus_beta1),
          V(c.beta2),    V(c.one_minus_beta2), V(c.step_size), V(c.eps),   V(c.decay)};
}

// Gradients saturate here, so that their squares stay finite. Both moments see the same value,
// so their ratio, and with it the step, keeps its usual size.
template <class T>
inline constexpr double kGradientLimit = sizeof(T) == 4 ? 0x1p63 : 0x1p511;

// Nearly every gradient is kOrdinary: far below the limit, with weights close to 1.
enum class Regime { kOrdinary, kAny };

template <Regime regime, class V>
GK_INLINE V weighted_gradient(V grad, const Coefficients<V>& c) {
  if constexpr (regime == Regime::kOrdinary) {
    return grad * c.gain * exp_near_zero(abs(grad) * c.falloff);
  } else {
    constexpr double limit = kGradientLimit<typename V::Scalar>;
    grad = grad * c.prescale;
    const V weighted = grad * c.gain * exp_nonpositive(abs(grad) * c.falloff);
    return min(max(weighted, V(-limit)), V(limit));
  }
}

// Advances both moments and returns what to subtract from the parameter.
template <Regime regime, class V>
GK_INLINE V descent(V param, V grad, V& exp_avg, V& exp_avg_sq, const Coefficients<V>& c) {
  const V w = weighted_gradient<regime>(grad, c);
  exp_avg = fma(c.beta1, exp_avg, c.one_minus_beta1 * w);
  exp_avg_sq = fma(c.beta2, exp_avg_sq, c.one_minus_beta2 * w * w);
  return fma(c.step_size, exp_avg / sqrt_add(exp_avg_sq, c.eps), c.decay * param);
}

}  // namespace gradkeel
