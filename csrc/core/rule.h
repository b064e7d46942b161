#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/element.h"
#include "core/inline.h"
#include "core/magnitudes.h"
#include "core/scalar.h"
#include "core/spikes.h"

// The per-tensor part of BGE-Adam: from a gradient's magnitudes to the plan for its elements.
namespace gradkeel {

enum class EntropyMode : bool { kAbsolute, kCentered };
enum class Update : bool { kAdam, kMuon };

// One parameter group's settings. For Muon, `beta1` is the momentum, and what it lacks is off.
struct Rule {
  double lr, beta1, beta2, eps, weight_decay;
  double entropy_scaling, beta1_adaptation, beta2_adaptation, min_entropy;
  EntropyMode entropy_mode;
  bool bias_correction, entropy_weighting, adaptive_parameters, maximize;
  int64_t max_entropy_history;
  bool single_pass = false;
  int64_t state_bits = 32;
  double spike_clip = 0;  // 0 for None
  Update update = Update::kAdam;

  GK_DEVICE bool is_muon() const { return update == Update::kMuon; }
  GK_DEVICE bool centered() const { return entropy_mode == EntropyMode::kCentered; }

  // Gives each setting with its name in Rule of _backends/rule.py.
  template <class Visit>
  void for_each(Visit visit) {
    visit("lr", lr);
    visit("beta1", beta1);
    visit("beta2", beta2);
    visit("eps", eps);
    visit("weight_decay", weight_decay);
    visit("entropy_scaling", entropy_scaling);
    visit("beta1_adaptation", beta1_adaptation);
    visit("beta2_adaptation", beta2_adaptation);
    visit("min_entropy", min_entropy);
    visit("entropy_mode", entropy_mode);
    visit("bias_correction", bias_correction);
    visit("entropy_weighting", entropy_weighting);
    visit("adaptive_parameters", adaptive_parameters);
    visit("maximize", maximize);
    visit("max_entropy_history", max_entropy_history);
    visit("single_pass", single_pass);
    visit("state_bits", state_bits);
    visit("spike_clip", spike_clip);
    visit("update", update);
  }
};

// Smaller tensors, such as norms and biases, would save little with 8 bits, and suffer most.
inline constexpr int64_t kMin8BitElements = 4096;

inline Width width_for(const Rule& rule, int64_t numel) {
  if (rule.state_bits == 8 && numel >= kMin8BitElements) return Width::k8;
  return rule.state_bits == 16 ? Width::k16 : Width::kFull;
}

// The state that a tensor has besides that of its elements, by its keys.
struct Scalars {
  static constexpr int64_t kHeaderSize = 3;

  double* step;
  double* entropy_state;
  Magnitudes* previous_sums = nullptr;  // with single_pass; zeros if they cannot steer a step
  const uint32_t* seed = nullptr;       // with narrow moments
  SpikeState* spike_state = nullptr;    // with spike_clip

  GK_DEVICE double& mean_entropy() const {
    return entropy_state[0];
  }  // negative until first measured
  GK_DEVICE double& beta1_product() const { return entropy_state[1]; }
  GK_DEVICE double& beta2_product() const { return entropy_state[2]; }
  GK_DEVICE double* history() const { return entropy_state + kHeaderSize; }

  GK_DEVICE bool is_valid() const {
    const auto is_fraction = [](double value) { return value >= 0 && value <= 1; };
    return *step >= 0 && *step < 0x1p53 && std::isfinite(mean_entropy()) &&
           is_fraction(beta1_product()) && is_fraction(beta2_product());
  }
};

// A tensor is skipped if its factor is NaN or its gradient is not finite. So is one whose gradient
// is too small to have an entropy, unless the rule is AdamW's.
GK_DEVICE inline bool is_skipped(const Rule& rule, const Magnitudes& grad, double factor) {
  if (std::isnan(factor) || !grad.finite()) return true;
  const bool uses_entropy = rule.entropy_weighting || rule.adaptive_parameters;
  return uses_entropy && (grad.l1 * factor < rule.eps || grad.l1 * factor == 0);
}

// Whether these sums can steer the tensor's next step, which then needs no read of its own first.
GK_DEVICE inline bool can_steer(const Rule& rule, const Magnitudes& sums) {
  return sums.l1 > 0 && std::isfinite(sums.mean_log) && !is_skipped(rule, sums, 1);
}

// The upper clamps of the betas.
inline constexpr double kHighestBeta1 = 0.99, kHighestBeta2 = 0.9999;

// Whether another optimizer has counted steps that the products lack: they are larger than the
// highest betas could have left them, which is at most exp(step * (beta - 1)).
GK_DEVICE inline bool missed_steps(const Rule& rule, Scalars state) {
  const auto is_too_large = [&](double product, double beta, double highest) {
    // Denormal products stop shrinking, and have long ceased to matter.
    return product > 1e-30 && std::log(product) > *state.step * (larger(beta, highest) - 1) + 1e-9;
  };
  return is_too_large(state.beta1_product(), rule.beta1, kHighestBeta1) &&
         is_too_large(state.beta2_product(), rule.beta2, kHighestBeta2);
}

// Counts the step, records the entropy, and returns the signal h that moves the betas.
GK_DEVICE inline double record_entropy(const Rule& rule, Scalars state, double entropy,
                                       int64_t numel) {
  if (rule.max_entropy_history > 0) {
    state.history()[static_cast<int64_t>(*state.step) % rule.max_entropy_history] = entropy;
  }
  const double normalized = entropy / std::log(static_cast<double>(larger<int64_t>(numel, 2)));
  if (*state.step == 0 || state.mean_entropy() < 0 || missed_steps(rule, state)) {
    // Any earlier steps were AdamW's, whose betas did not vary.
    state.mean_entropy() = normalized;
    state.beta1_product() = std::pow(rule.beta1, *state.step);
    state.beta2_product() = std::pow(rule.beta2, *state.step);
  }
  *state.step += 1;
  const double surprise = normalized - state.mean_entropy();
  state.mean_entropy() += surprise * larger(1 / *state.step, 0.01);
  return rule.centered() ? surprise : entropy;
}

GK_DEVICE inline double adapt_beta(const Rule& rule, double beta, double change, double low,
                                   double high) {
  if (!rule.adaptive_parameters) return beta;
  if (rule.centered()) {
    low = smaller(low, beta);
    high = larger(high, beta);
  }
  return clamp(beta * (1 + change), low, high);
}

GK_DEVICE inline double bias_correction(const Rule& rule, double beta, double product,
                                        double step) {
  if (!rule.bias_correction) return 1;
  return 1 - (rule.centered() && rule.adaptive_parameters ? product : std::pow(beta, step));
}

// Advances the tensor's scalars by one step and plans its update. `grad` is finite and not yet
// scaled by `factor`.
GK_DEVICE inline Plan advance(const Rule& rule, Scalars state, const Magnitudes& grad,
                              int64_t numel, double factor, DType dtype, Width width) {
  const double entropy = larger(grad.entropy(numel), rule.min_entropy);
  const double signal = record_entropy(rule, state, entropy, numel);
  const double beta1 =
      adapt_beta(rule, rule.beta1, rule.beta1_adaptation * signal, 0.1, kHighestBeta1);
  const double beta2 =
      adapt_beta(rule, rule.beta2, -rule.beta2_adaptation * signal, 0.9, kHighestBeta2);
  state.beta1_product() *= beta1;
  state.beta2_product() *= beta2;
  const double c1 = bias_correction(rule, beta1, state.beta1_product(), *state.step);
  const double root_c2 =
      std::sqrt(bias_correction(rule, beta2, state.beta2_product(), *state.step));

  const bool is_single = dtype != DType::kFloat64;
  const double limit =
      is_single || width != Width::kFull ? kGradientLimit<float> : kGradientLimit<double>;
  const double largest = is_single ? kLargest<float> : kLargest<double>;
  const bool huge = grad.norm >= limit;
  const double scaling = rule.entropy_weighting ? rule.entropy_scaling : 0;

  Plan plan;
  plan.prescale = huge ? 1 / limit : 1;
  plan.gain = (rule.maximize ? -factor : factor) / plan.prescale;
  plan.falloff = scaling == 0 ? 0 : -smaller(scaling / (grad.l1 * plan.prescale), largest);
  plan.beta1 = beta1;
  plan.beta2 = beta2;
  plan.step_size = rule.lr * root_c2 / c1;
  // The floor is the largest gradient whose share of the second moment is flushed to zero.
  plan.eps = larger(rule.eps * root_c2, 1 / (limit * std::sqrt(1 - beta2)));
  plan.decay = rule.lr * rule.weight_decay;
  plan.limit = limit;
  plan.lowest_exponent = -kInfinity;
  plan.dither = {state.seed ? *state.seed : 0, state.seed ? Dither::phase_at(*state.step) : 0};
  // Within these limits the powers of `falloff` stay in range. The shorter arithmetic for narrow
  // moments would cancel if a step replaced most of the second moment or all of the weight.
  const bool is_gentle = width == Width::kFull || (beta2 >= 0.5 && plan.decay <= 0.5);
  const bool has_ordinary = !huge && is_gentle && plan.falloff >= kSteepestFalloff;
  plan.ordinary_limit = has_ordinary ? smaller(kModerate, kNearZero / std::fabs(plan.falloff)) : 0;
  // The norm bounds every element.
  const bool near_one = grad.norm <= kModerate && -plan.falloff * grad.norm <= kNearZero;
  plan.regime = has_ordinary && near_one ? Regime::kOrdinary : Regime::kAny;
  if (rule.is_muon()) {
    // Without a second moment, nothing is squared.
    plan.beta2 = kNaN;
    plan.limit = limit * limit;
  }
  return plan;
}

// Makes a plan from the previous step's sums hold for any gradient.
GK_DEVICE inline Plan for_unknown_gradient(const Rule& rule, Plan plan) {
  plan.regime = Regime::kUnknown;
  plan.lowest_exponent = -rule.entropy_scaling;
  return plan;
}

}  // namespace gradkeel
