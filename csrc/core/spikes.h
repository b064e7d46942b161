#pragma once

#include "core/inline.h"
#include "core/scalar.h"

namespace gradkeel {

// What spike_clip remembers of one tensor's gradient norms: state["spike_state"].
struct SpikeState {
  static constexpr double kWarmUpSteps = 10, kLowestWeight = 0.05;
  // When cuts outnumber the other steps by this much, the gradient has risen for good.
  static constexpr double kPatience = 10;

  double mean = 0;        // of the clipped norms
  double count = 0;       // of those
  double cut_lead = 0;    // goes up with each cut, and back down to 0 with the other steps
  double lowest_cut = 0;  // the smallest norm that was cut since cut_lead left 0

  // Takes in a finite norm, and returns the factor that holds it to `ratio` times the mean.
  GK_DEVICE double clip(double norm, double ratio) {
    // A gradient of zeros says nothing of the size that a real one will have.
    if (!(norm > 0)) return 1;
    if (!(mean > 0 && mean < kInfinity && count >= 1 && cut_lead >= 0)) *this = {};
    const double clipped = count < kWarmUpSteps ? norm : smaller(norm, ratio * mean);
    count += 1;
    mean += (clipped - mean) * larger(1 / count, kLowestWeight);
    if (clipped < norm) {
      lowest_cut = cut_lead > 0 ? smaller(lowest_cut, norm) : norm;
      cut_lead += 1;
    } else {
      cut_lead = larger(cut_lead - 1, 0.0);
    }
    // The mean alone would take hundreds of steps to follow a large rise.
    if (cut_lead >= kPatience) {
      mean = larger(mean, lowest_cut);
      cut_lead = 0;
    }
    return clipped / norm;
  }
};

}  // namespace gradkeel
