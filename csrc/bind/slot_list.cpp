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
  py::handle exp_avg_scales = intern("exp_avg_scales");
  py::handle exp_avg_sq_scales = intern("exp_avg_sq_scales");
  py::handle previous_sums = intern("previous_sums");
  py::handle seed = intern("seed");
  py::handle spike_state = intern("spike_state");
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

// None stays 0. So does a number that is a tensor on a GPU: the kernels read it there.
void read_setting(PyObject* value, double& setting) {
  if (PyFloat_Check(value)) setting = PyFloat_AS_DOUBLE(value);
}
void read_setting(PyObject* value, bool& setting) { setting = value == Py_True; }
void read_setting(PyObject* value, int64_t& setting) { setting = py::cast<int64_t>(value); }
void read_setting(PyObject* value, EntropyMode& setting) {
  const bool is_centered = PyUnicode_CompareWithASCIIString(value, "centered") == 0;
  setting = is_centered ? EntropyMode::kCentered : EntropyMode::kAbsolute;
}
void read_setting(PyObject* value, Update& setting) {
  setting = PyUnicode_CompareWithASCIIString(value, "muon") == 0 ? Update::kMuon : Update::kAdam;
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
          lookup(state, names.residual),
          lookup(state, names.exp_avg_scales),
          lookup(state, names.exp_avg_sq_scales),
          lookup(state, names.previous_sums),
          lookup(state, names.seed),
          lookup(state, names.spike_state)};
}

bool SlotList::read_tensors(const Objects& objects, Slot& slot) const {
  const TensorReader& reader = TensorReader::instance();
  const std::optional<TensorView> values = reader.read(objects.values, device_);
  if (!values || !values->dtype) return false;
  slot.param = {values->data, *values->dtype};
  slot.numel = values->numel;
  slot.whole_numel = larger(slot.whole_numel, slot.numel);
  slot.width = width_for(rules_.back(), slot.whole_numel);

  const auto read_alike = [&](py::handle tensor) {
    const std::optional<TensorView> view = reader.read(tensor, device_);
    return view && view->is_ordered_like(*values) ? view : std::nullopt;
  };
  const DType arithmetic = arithmetic_dtype(slot.param.dtype);
  const auto read_moment = [&](py::handle tensor, Moment& moment) {
    const std::optional<TensorView> view = read_alike(tensor);
    if (!view) return false;
    moment.data = view->data;
    if (slot.width == Width::k8) return view->has(Integer::kUint8);
    return view->has(slot.width == Width::k16 ? DType::kBFloat16 : arithmetic);
  };
  if (is_16_bit(slot.param.dtype) && slot.width == Width::kFull) {
    const std::optional<TensorView> residual = read_alike(objects.residual);
    if (!residual || !residual->has(Integer::kInt16)) return false;
    slot.residual = static_cast<int16_t*>(residual->data);
  } else if (!objects.residual.is_none()) {
    return false;  // left from before a change of type, for Python to remove
  }
  const std::optional<TensorView> grad = read_alike(objects.grad);
  if (!grad || !(grad->has(slot.param.dtype) || grad->has(arithmetic))) return false;
  slot.grad = {grad->data, *grad->dtype};
  if (!read_moment(objects.exp_avg, slot.exp_avg)) return false;
  return rules_.back().is_muon() ? objects.exp_avg_sq.is_none()
                                 : read_moment(objects.exp_avg_sq, slot.exp_avg_sq);
}

// Each key must be there if the settings call for it, and only then. Python makes and removes them.
bool SlotList::read_optional_state(const Objects& objects, Slot& slot) const {
  const auto read = [&](bool is_needed, py::handle tensor, auto type, int64_t numel,
                        auto& pointer) {
    if (!is_needed) return tensor.is_none();
    void* data = TensorReader::instance().read_own(tensor, device_, type, numel);
    pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(data);
    return data != nullptr || numel == 0;
  };
  const bool has_scales = slot.width == Width::k8;
  const int64_t blocks = (slot.numel + kBlockSize - 1) / kBlockSize;
  return read(has_scales, objects.exp_avg_scales, DType::kBFloat16, blocks, slot.exp_avg.scales) &&
         read(has_scales && !rules_.back().is_muon(), objects.exp_avg_sq_scales, DType::kBFloat16,
              blocks, slot.exp_avg_sq.scales) &&
         read(slot.width != Width::kFull, objects.seed, Integer::kInt32, 1, slot.scalars.seed) &&
         read(rules_.back().single_pass, objects.previous_sums, DType::kFloat64,
              sizeof(Magnitudes) / sizeof(double), slot.scalars.previous_sums) &&
         read(rules_.back().spike_clip > 0, objects.spike_state, DType::kFloat64,
              sizeof(SpikeState) / sizeof(double), slot.scalars.spike_state);
}

bool SlotList::add_slot(Objects& objects, Slot slot) {
  const auto read_doubles = [&](py::handle tensor, int64_t numel) {
    return static_cast<double*>(
        TensorReader::instance().read_own(tensor, device_, DType::kFloat64, numel));
  };
  const int64_t scalar_count = Scalars::kHeaderSize + rules_.back().max_entropy_history;
  slot.rule = rules_.size() - 1;
  slot.scalars = {read_doubles(objects.step, 1), read_doubles(objects.entropy_state, scalar_count)};
  if (!slot.scalars.step || !slot.scalars.entropy_state) return false;
  // A GPU checks the scalars that it holds for itself.
  const bool is_host = device_.type == dlpack::kDeviceCpu;
  if (is_host) {
    __builtin_prefetch(slot.scalars.step);
    __builtin_prefetch(slot.scalars.entropy_state);
  }

  if (!read_tensors(objects, slot) || !read_optional_state(objects, slot)) return false;
  if (is_host && !slot.scalars.is_valid()) return false;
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
                   py::handle grad, py::handle state, int64_t first_element) {
  Objects objects = collect(param, values, grad, state);
  keep_rule(rule);
  Slot slot;
  slot.whole_numel = whole_numel;
  slot.first_element = first_element;
  return add_slot(objects, slot);
}

py::list SlotList::muon_params() const {
  py::list found;
  for (size_t index = 0; index < size(); ++index) {
    const uint32_t rule = slots_[index].rule;
    if (!rules_[rule].is_muon()) continue;
    const Objects& objects = objects_[index];
    found.append(py::make_tuple(index, python_rules_[rule], objects.param, objects.exp_avg));
  }
  return found;
}

std::vector<Direction> SlotList::read_directions(const py::list& rows,
                                                 const py::list& tensors) const {
  const TensorReader& reader = TensorReader::instance();
  std::vector<Direction> directions;
  for (size_t place = 0; place < rows.size(); ++place) {
    const auto index = py::cast<uint32_t>(rows[place]);
    const DType arithmetic = arithmetic_dtype(slots_.at(index).param.dtype);
    const std::optional<TensorView> momentum = reader.read(objects_[index].exp_avg, device_);
    const std::optional<TensorView> view = reader.read(tensors[place], device_);
    if (!momentum || !view || !view->is_ordered_like(*momentum) ||
        !(view->has(arithmetic) ||
          (arithmetic == DType::kFloat32 && view->has(DType::kBFloat16)))) {
      throw py::value_error("a direction must be laid out as its parameter's momentum");
    }
    directions.push_back({index, {view->data, *view->dtype}});
  }
  return directions;
}

}  // namespace gradkeel
