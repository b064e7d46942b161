#pragma once

#include <cstddef>
#include <cstdint>

namespace gradkeel {

// Storage types, in the order of KernelTable.
enum class DType { kFloat32, kFloat64 };
inline constexpr int kDTypeCount = 2;

// Calls `function` with a value of the C++ type that `dtype` names.
template <class Function>
auto with_type(DType dtype, Function function) {
  return dtype == DType::kFloat32 ? function(float{}) : function(double{});
}

// A typed pointer to dense elements.
struct Elements {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  void* at(int64_t index) const {
    const int64_t size = with_type(dtype, [](auto value) { return sizeof value; });
    return static_cast<std::byte*>(data) + index * size;
  }
};

}  // namespace gradkeel
