#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/dtype.h"
#include "core/inline.h"
#include "cpu/storage.h"
#include "cpu/vec.h"

namespace gradkeel::GK_ISA {

// A loop takes this many vectors of each array at once. Their long chains of operations overlap,
// and branches on the arrays' types cost little, so that one loop can serve for all types.
inline constexpr int kGroupVectors = 4;

template <class T>
inline constexpr int kGroupSize = kGroupVectors * Vec<T>::kLanes;

// `size` consecutive values in registers.
template <class T, int size = kGroupSize<T>>
struct Group {
  static constexpr int kLanes = Vec<T>::kLanes, kVectors = size / kLanes;

  template <class Make>
  GK_INLINE static Group of(Make make) {
    Group group;
    GK_UNROLL
    for (int i = 0; i < kVectors; ++i) group.vectors[i] = make(i);
    return group;
  }

  template <class Stored>
  GK_INLINE static Group load_from(const void* array, int64_t at) {
    const Stored* from = static_cast<const Stored*>(array) + at;
    return of([&](int i) GK_LAMBDA { return load(from + i * kLanes); });
  }

  GK_INLINE static Group load_as(DType dtype, const void* array, int64_t at) {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::kBFloat16) return load_from<BFloat16>(array, at);
      if (dtype == DType::kFloat16) return load_from<Float16>(array, at);
    }
    return load_from<T>(array, at);
  }

  template <class Visit>
  GK_INLINE void each(Visit visit) const {
    GK_UNROLL
    for (int i = 0; i < kVectors; ++i) visit(i, vectors[i]);
  }

  GK_INLINE void store_to(void* array, int64_t at) const {
    each([&](int i, Vec<T> x) GK_LAMBDA { store(x, static_cast<T*>(array) + at + i * kLanes); });
  }

  template <class Other>
  GK_INLINE Group<Other, size> as() const {
    if constexpr (std::is_same_v<Other, T>) {
      return *this;
    } else {
      typedef T From __attribute__((vector_size(size * sizeof(T))));
      typedef Other To __attribute__((vector_size(size * sizeof(Other))));
      From from;
      std::memcpy(&from, vectors, sizeof from);
      const To to = __builtin_convertvector(from, To);
      return Group<Other, size>::template load_from<Other>(&to, 0);
    }
  }

  Vec<T> vectors[kVectors];
};

}  // namespace gradkeel::GK_ISA
