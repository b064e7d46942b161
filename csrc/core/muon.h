#pragma once

#include "core/element.h"
#include "core/inline.h"
#include "core/scalar.h"

// Muon's work on one element, on either side of the matrix products, which are torch's.
namespace gradkeel {

// Both stages also go through a matrix's direction: an array like the parameter's, in the type of
// the products.
enum class MuonStage {
  kMomentum,  // moves the momentum on, and writes the direction
  kDescent,   // steps the weights along the direction, which has been orthogonalized and scaled
};

// The arrays that a stage uses. The direction takes the place of one that it has no use for.
GK_HOST GK_INLINE Arrays arrays_for(MuonStage stage, Arrays arrays, Elements direction) {
  if (stage == MuonStage::kMomentum) {
    arrays.param = direction;
    arrays.residual = nullptr;
  } else {
    arrays.grad = direction;
    arrays.exp_avg = {};
  }
  return arrays;
}

template <class V>
class MuonDescent {
 public:
  GK_INLINE explicit MuonDescent(const Plan& plan)
      : prescale_(plan.prescale),
        gain_(plan.gain),
        limit_(plan.limit),
        momentum_(plan.beta1),
        one_minus_momentum_(1 - plan.beta1),
        lr_(plan.step_size),
        decay_(plan.decay) {}

  // Returns the direction, which looks ahead as Nesterov's momentum does.
  GK_INLINE V accumulate(V grad, V& exp_avg) const {
    const V clipped = min(max(grad * prescale_ * gain_, -limit_), limit_);
    exp_avg = fma(one_minus_momentum_, clipped, momentum_ * exp_avg);
    V direction = fma(one_minus_momentum_, clipped, momentum_ * exp_avg);
    if constexpr (kIsSingle<V>) {
      direction.raw = abs(direction).raw < V(kNegligible).raw ? V(0.0).raw : direction.raw;
    }
    return direction;
  }

  GK_INLINE V descend(V param, V direction) const {
    // An infinite weight must stay as it is, and inf - inf is NaN.
    return param - fma(lr_, direction, decay_ * clamp_to_finite(param));
  }

 private:
  // The momentum of a dead unit decays through values whose products are denormal, and slow.
  static constexpr double kNegligible = 0x1p-60;

  V prescale_, gain_, limit_, momentum_, one_minus_momentum_, lr_, decay_;
};

// The high half of the result is the nearest bfloat16, with ties to even as in torch.
template <class V>
GK_INLINE typename V::Bits round_direction_to_bfloat16(V direction) {
  const auto bits = direction.bits();
  return bits + 0x7FFF + (bits >> 16 & 1);
}

}  // namespace gradkeel
