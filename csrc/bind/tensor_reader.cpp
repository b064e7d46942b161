#include "bind/tensor_reader.h"

#include <cstring>
#include <stdexcept>

namespace gradkeel {
namespace {

std::optional<DType> to_dtype(const dlpack::Tensor& tensor) {
  if (tensor.type_code == dlpack::kCodeBfloat && tensor.type_bits == 16) return DType::kBFloat16;
  if (tensor.type_code != dlpack::kCodeFloat) return std::nullopt;
  if (tensor.type_bits == 16) return DType::kFloat16;
  if (tensor.type_bits == 32) return DType::kFloat32;
  if (tensor.type_bits == 64) return DType::kFloat64;
  return std::nullopt;
}

Integer to_integer(const dlpack::Tensor& tensor) {
  if (tensor.type_code == dlpack::kCodeUint && tensor.type_bits == 8) return Integer::kUint8;
  if (tensor.type_code != dlpack::kCodeInt) return Integer::kNone;
  if (tensor.type_bits == 16) return Integer::kInt16;
  return tensor.type_bits == 32 ? Integer::kInt32 : Integer::kNone;
}

// Dense means that the dimensions can be ordered so that each stride spans all those before it.
bool is_dense(const dlpack::Tensor& tensor, int64_t numel) {
  for (int64_t spanned = 1; spanned < numel;) {
    int32_t dim = tensor.ndim - 1;
    while (dim >= 0 && (tensor.shape[dim] == 1 || tensor.strides[dim] != spanned)) --dim;
    if (dim < 0) return false;
    spanned *= tensor.shape[dim];
  }
  return true;
}

py::object call(const py::object& method, py::handle self) {
  PyObject* result = PyObject_CallOneArg(method.ptr(), self.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

bool TensorView::is_ordered_like(const TensorView& other) const {
  if (ndim != other.ndim) return false;
  for (int32_t dim = 0; dim < ndim; ++dim) {
    if (shape[dim] != other.shape[dim]) return false;
    if (numel > 0 && shape[dim] > 1 && strides[dim] != other.strides[dim]) return false;
  }
  return true;
}

TensorReader::TensorReader() {
  const py::module_ torch = py::module_::import("torch");
  tensor_type_ = torch.attr("Tensor");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  default_dispatch_ = tensor_type_.attr("__torch_dispatch__");
  is_neg_ = tensor_type_.attr("is_neg");
  storage_offset_ = tensor_type_.attr("storage_offset");
  increment_version_ = torch.attr("autograd").attr("graph").attr("increment_version");
  const py::capsule capsule = tensor_type_.attr("__dlpack_c_exchange_api__");
  api_ = capsule.get_pointer<dlpack::ExchangeApi>();
  if (api_->major_version != dlpack::kMajorVersion || api_->export_borrowed == nullptr) {
    throw std::runtime_error(
        "this version of torch has a DLPack interface that gradkeel does not support: upgrade "
        "gradkeel");
  }
}

const TensorReader& TensorReader::instance() {
  // Never destroyed: its Python objects must not be released after the interpreter has gone.
  static const TensorReader* reader = new TensorReader;
  return *reader;
}

// The first field of a tensor object points to its C++ side. Were that to change, this would
// only stop helping: a prefetch cannot fault.
void TensorReader::prefetch(py::handle tensor) {
  if (Py_TYPE(tensor.ptr())->tp_basicsize < Py_ssize_t{sizeof(PyObject) + sizeof(void*)}) return;
  uintptr_t address;
  std::memcpy(&address, tensor.ptr() + 1, sizeof address);
  for (int line = 0; line < 4; ++line)
    __builtin_prefetch(reinterpret_cast<void*>(address + 64 * line));
}

// A subclass that intercepts operators may keep its values anywhere, or nowhere.
bool TensorReader::is_plain(py::handle tensor) const {
  const py::handle type = py::type::handle_of(tensor);
  if (type.is(tensor_type_) || type.is(parameter_type_)) return true;
  return py::isinstance(tensor, tensor_type_) &&
         default_dispatch_.is(type.attr("__torch_dispatch__"));
}

// A view into freed storage has the address null + offset. Only a low address can be one.
bool TensorReader::is_freed(py::handle tensor, const dlpack::Tensor& exported) const {
  const uint64_t address = reinterpret_cast<uintptr_t>(exported.data) + exported.byte_offset;
  if (address >= uint64_t{1} << 42) return false;
  const auto offset = call(storage_offset_, tensor).cast<uint64_t>();
  return address <= offset * (exported.type_bits / 8);
}

std::optional<TensorView> TensorReader::read_memory(py::handle tensor, Device device) const {
  if (!is_plain(tensor)) return std::nullopt;
  dlpack::Tensor exported;
  if (api_->export_borrowed(tensor.ptr(), &exported) != 0) {
    PyErr_Clear();  // sparse, meta and the like: the caller takes another path
    return std::nullopt;
  }
  if (exported.device_type != device.type || exported.type_lanes != 1) return std::nullopt;
  if (device.type != dlpack::kDeviceCpu && exported.device_id != device.index) return std::nullopt;
  int64_t numel = 1;
  for (int32_t dim = 0; dim < exported.ndim; ++dim) numel *= exported.shape[dim];
  if (numel > 0 && (!is_dense(exported, numel) || is_freed(tensor, exported))) return std::nullopt;
  void* data = static_cast<char*>(exported.data) + exported.byte_offset;
  return TensorView{data,          to_dtype(exported), to_integer(exported), numel,
                    exported.ndim, exported.shape,     exported.strides};
}

std::optional<TensorView> TensorReader::read(py::handle tensor, Device device) const {
  const std::optional<TensorView> view = read_memory(tensor, device);
  // A lazily negated view exports the memory of its opposite.
  if (!view || call(is_neg_, tensor).ptr() == Py_True) return std::nullopt;
  return view;
}

std::vector<DenseTensor> TensorReader::read_all(const py::tuple& tensors, Device device,
                                                py::list& declined) const {
  std::vector<DenseTensor> dense(tensors.size());
  for (size_t index = 0; index < dense.size(); ++index) {
    const std::optional<TensorView> view = read(tensors[index], device);
    if (view && view->dtype) {
      dense[index] = {{view->data, *view->dtype}, view->numel};
    } else {
      declined.append(index);
    }
  }
  return dense;
}

}  // namespace gradkeel
