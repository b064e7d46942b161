#include "bind/slot_list.h"

#include <optional>

namespace gradkeel {
namespace {

// Made once and never destroyed, like TensorReader.
struct Names {
  static const Names& instance() {
    static const Names* names = new Names;
    return *names;
  }
  static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }

  py::handle grad = intern("grad");
  py::handle residual = intern("residual");
  py::handle step = intern("step");
  py::handle exp_avg = intern("exp_avg");
  py::handle exp_avg_sq = intern("exp_avg_sq");
  py::handle entropy_state = intern("entropy_state");
};

py::object own(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

// dict.get(key), which never inserts into a defaultdict. None if `dict` is not one.
py::object lookup(py::handle dict, py::handle key) {
  if (!PyDict_Check(dict.ptr())) return py::none();
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return own(value ? value : Py_None);
}

// Looks up parameters in the optimizer's state. Hashing a tensor runs Python code, so this first
// tries the next entry: state is usually in the order of the parameters.
py::object lookup_in_order(py::handle state, py::handle param, Py_ssize_t& position) {
  Py_ssize_t next = position;
  PyObject *key, *value;
  if (!PyDict_Next(state.ptr(), &next, &key, &value) || key != param.ptr()) {
    return lookup(state, param);
  }
  position = next;
  return own(value);
}

// A number that is a tensor on a GPU stays 0: the kernels read it there.
void read_setting(PyObject* value, double& setting) {
  if (PyFloat_Check(value)) setting = PyFloat_AS_DOUBLE(value);
}
void read_setting(PyObject* value, bool& setting) { setting = value == Py_True; }
void read_setting(PyObject* value, int64_t& setting) { setting = py::cast<int64_t>(value); }
void read_setting(PyObject* value, EntropyMode& setting) {
  const bool is_centered = PyUnicode_CompareWithASCIIString(value, "centered") == 0;
  setting = is_centered ? EntropyMode::kCentered : EntropyMode::kAbsolute;
}

// The source is a named tuple. Its names are looked up once, since that takes microseconds.
Rule read_rule(py::handle source) {
  static const std::vector<Py_ssize_t> places = [&] {
    const py::object index = source.attr("_fields").attr("index");
    std::vector<Py_ssize_t> found;
    Rule().for_each(
        [&](const char* name, auto&) { found.push_back(py::cast<Py_ssize_t>(index(name))); });
    return found;
  }();
  Rule rule{};
  auto place = places.begin();
  rule.for_each([&](const char*, auto& setting) {
    PyObject* value = PyTuple_GetItem(source.ptr(), *place++);
    if (value == nullptr) throw py::error_already_set();
    read_setting(value, setting);
  });
  return rule;
}

}  // namespace

// Makes it the last rule, which add_slot() goes by.
void SlotList::keep_rule(py::handle rule) {
  if (!python_rules_.empty() && python_rules_.back().is(rule)) return;
  rules_.push_back(read_rule(rule));
  python_rules_.push_back(own(rule));
}

SlotList::Objects SlotList::collect(py::handle param, py::handle values, py::handle grad,
                                    py::handle state) {
  const Names& names = Names::instance();
  return {own(param),
          own(values),
          own(grad),
          lookup(state, names.exp_avg),
          lookup(state, names.exp_avg_sq),
          lookup(state, names.step),
          lookup(state, names.entropy_state),
          lookup(state, names.residual)};
}

bool SlotList::read_tensors(const Objects& objects, Slot& slot) const {
  const TensorReader& reader = TensorReader::instance();
  const std::optional<TensorView> values = reader.read(objects.values, device_);
  if (!values || !values->dtype) return false;
  slot.param = {values->data, *values->dtype};
  slot.numel = slot.whole_numel = values->numel;

  const auto read_alike = [&](py::handle tensor) {
    const std::optional<TensorView> view = reader.read(tensor, device_);
    return view && view->is_ordered_like(*values) ? view : std::nullopt;
  };
  const auto read_floats = [&](py::handle tensor, DType dtype, DType other, Elements& elements) {
    const std::optional<TensorView> view = read_alike(tensor);
    if (!view || (view->dtype != dtype && view->dtype != other)) return false;
    elements = {view->data, *view->dtype};
    return true;
  };
  if (is_16_bit(slot.param.dtype)) {
    const std::optional<TensorView> residual = read_alike(objects.residual);
    if (!residual || !residual->is_int16) return false;
    slot.residual = static_cast<int16_t*>(residual->data);
  } else if (!objects.residual.is_none()) {
    return false;  // left from before a change of type, for Python to remove
  }
  const DType param = slot.param.dtype, moment = moment_dtype(param);
  return read_floats(objects.grad, param, arithmetic_dtype(param), slot.grad) &&
         read_floats(objects.exp_avg, moment, moment, slot.exp_avg) &&
         read_floats(objects.exp_avg_sq, moment, moment, slot.exp_avg_sq);
}

bool SlotList::add_slot(Objects& objects) {
  const TensorReader& reader = TensorReader::instance();
  const int64_t scalar_count = Scalars::kHeaderSize + rules_.back().max_entropy_history;
  Slot slot;
  slot.rule = rules_.size() - 1;
  slot.scalars = {reader.read_doubles(objects.step, device_, 1),
                  reader.read_doubles(objects.entropy_state, device_, scalar_count)};
  if (!slot.scalars.step || !slot.scalars.entropy_state) return false;
  // A GPU checks the scalars that it holds for itself.
  const bool is_host = device_.type == dlpack::kDeviceCpu;
  if (is_host) {
    __builtin_prefetch(slot.scalars.step);
    __builtin_prefetch(slot.scalars.entropy_state);
  }

  if (!read_tensors(objects, slot) || (is_host && !slot.scalars.is_valid())) return false;
  slots_.push_back(slot);
  objects_.push_back(std::move(objects));
  return true;
}

py::list SlotList::add_group(py::handle rule, const py::tuple& params, py::handle state) {
  // With many small tensors, the step's time goes to cache misses on torch's own objects. So
  // each loop here fetches what a later turn will need.
  constexpr size_t kAhead = 2;
  std::vector<Objects> candidates;
  candidates.reserve(params.size());
  for (size_t index = 0; index < params.size(); ++index) {
    if (index + kAhead < params.size()) {
      TensorReader::prefetch(params[index + kAhead]);
    }
    const py::object param = params[index];
    const py::object grad = param.attr(Names::instance().grad);
    const py::object param_state = lookup_in_order(state, param, state_position_);
    if (!grad.is_none()) candidates.push_back(collect(param, param, grad, param_state));
  }

  keep_rule(rule);
  py::list declined;
  for (size_t index = 0; index < candidates.size(); ++index) {
    if (index + kAhead < candidates.size()) {
      const Objects& later = candidates[index + kAhead];
      for (const py::handle tensor :
           std::initializer_list<py::handle>{later.values, later.grad, later.exp_avg,
                                             later.exp_avg_sq, later.step, later.entropy_state}) {
        TensorReader::prefetch(tensor);
      }
    }
    if (!add_slot(candidates[index])) declined.append(candidates[index].param);
  }
  return declined;
}

bool SlotList::add(py::handle rule, py::handle param, int64_t whole_numel, py::handle values,
                   py::handle grad, py::handle state) {
  Objects objects = collect(param, values, grad, state);
  keep_rule(rule);
  if (!add_slot(objects)) return false;
  slots_.back().whole_numel = whole_numel;
  return true;
}

}  // namespace gradkeel
