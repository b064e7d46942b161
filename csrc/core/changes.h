#pragma once

#include "core/inline.h"

namespace gradkeel {

// What an update did to some weights. 16-bit weights count before they are rounded, because the
// residual or stochastic rounding loses none of their update.
struct Changes {
  double weight_squares = 0;  // afterwards
  double update_squares = 0;
  double changed = 0;  // how many elements

  GK_DEVICE void merge(const Changes& other) {
    weight_squares += other.weight_squares;
    update_squares += other.update_squares;
    changed += other.changed;
  }
};

// Stands in for a sum of changes where nobody watches.
struct Unwatched {
  template <class V>
  GK_INLINE void add(V, V) {}
  GK_INLINE void end_stretch() {}
  GK_INLINE Changes result() const { return {}; }
};

}  // namespace gradkeel
