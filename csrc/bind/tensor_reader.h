#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "bind/dlpack.h"
#include "core/dtype.h"

namespace gradkeel {

namespace py = pybind11;

struct Device {
  int32_t type = dlpack::kDeviceCpu;
  int32_t index = 0;  // of a GPU
};

// The integer types that the optimizer's state has.
enum class Integer : uint8_t { kNone, kUint8, kInt16, kInt32 };

// A tensor whose elements fill one stretch of memory, in any order of dimensions. Shape and
// strides are borrowed: use them before any Python code runs.
struct TensorView {
  void* data;
  std::optional<DType> dtype;  // if it is one that the kernels compute with
  Integer integer;
  int64_t numel;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides;

  bool has(DType type) const { return dtype == type; }
  bool has(Integer type) const { return integer == type; }

  // Whether both hold the same index at the same offset.
  bool is_ordered_like(const TensorView& other) const;
};

// Gets raw pointers from torch tensors. Without libtorch, every safety check is ours.
class TensorReader {
 public:
  static const TensorReader& instance();

  // A view of `tensor`, if a kernel on `device` can safely use its memory as it is.
  std::optional<TensorView> read(py::handle tensor, Device device) const;

  // As read(), for the optimizer's own scalars and vectors: `numel` values of this type, or null.
  template <class Type>
  void* read_own(py::handle tensor, Device device, Type type, int64_t numel) const {
    const std::optional<TensorView> view = read_memory(tensor, device);
    return view && view->has(type) && view->numel == numel ? view->data : nullptr;
  }

  // The elements of each tensor. One that read() declines, or that has no floating-point type,
  // gives none, and its index goes into `declined`.
  std::vector<DenseTensor> read_all(const py::tuple& tensors, Device device,
                                    py::list& declined) const;

  // Starts loading what read() will need.
  static void prefetch(py::handle tensor);

  // Tells autograd that these tensors were changed in place.
  void mark_written(const py::list& tensors) const { increment_version_(tensors); }

 private:
  TensorReader();

  bool is_plain(py::handle tensor) const;
  bool is_freed(py::handle tensor, const dlpack::Tensor& exported) const;
  std::optional<TensorView> read_memory(py::handle tensor, Device device) const;

  py::object tensor_type_, parameter_type_, default_dispatch_, is_neg_, storage_offset_;
  py::object increment_version_;
  const dlpack::ExchangeApi* api_;
};

}  // namespace gradkeel
