#include "bind/batch.h"

#include <optional>

#include "bind/tensor_reader.h"

namespace gradkeel {
namespace {

// Made once and never destroyed, like TensorReader.
struct Names {
  static const Names& instance() {
    static const Names* names = new Names;
    return *names;
  }
  static py::handle intern(const char* text) { return PyUnicode_InternFromString(text); }

  py::handle native = intern("native");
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

}  // namespace

const Rule& Batch::keep_rule(const py::tuple& rule) {
  const auto number = [&](int index) { return rule[index].cast<double>(); };
  const auto flag = [&](int index) { return rule[index].cast<bool>(); };
  rules_.push_front({number(0), number(1), number(2), number(3), number(4), number(5), number(6),
                     number(7), number(8), flag(9), flag(10), flag(11), flag(12), flag(13),
                     rule[14].cast<uint32_t>()});
  return rules_.front();
}

Batch::Objects Batch::collect(py::handle param, py::handle values, py::handle grad,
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

bool Batch::read_tensors(const Objects& objects, Slot& slot) {
  const TensorReader& reader = TensorReader::instance();
  const std::optional<TensorView> values = reader.read(objects.values);
  if (!values || !values->dtype) return false;
  slot.param = {values->data, *values->dtype};
  slot.numel = slot.whole_numel = values->numel;

  const auto read_alike = [&](py::handle tensor) {
    const std::optional<TensorView> view = reader.read(tensor);
    return view && view->is_ordered_like(*values) ? view : std::nullopt;
  };
  const DType wide = arithmetic_dtype(slot.param.dtype);
  const auto read_floats = [&](py::handle tensor, DType other_choice, Elements& elements) {
    const std::optional<TensorView> view = read_alike(tensor);
    if (!view || (view->dtype != wide && view->dtype != other_choice)) return false;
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
  return read_floats(objects.grad, slot.param.dtype, slot.grad) &&
         read_floats(objects.exp_avg, wide, slot.exp_avg) &&
         read_floats(objects.exp_avg_sq, wide, slot.exp_avg_sq);
}

bool Batch::add_slot(const Rule& rule, Objects& objects) {
  const TensorReader& reader = TensorReader::instance();
  Slot slot;
  slot.rule = &rule;
  slot.scalars = {
      reader.read_doubles(objects.step, 1),
      reader.read_doubles(objects.entropy_state, Scalars::kHeaderSize + rule.history_size)};
  if (!slot.scalars.step || !slot.scalars.entropy_state) return false;
  __builtin_prefetch(slot.scalars.step);
  __builtin_prefetch(slot.scalars.entropy_state);

  if (!read_tensors(objects, slot) || !slot.scalars.is_sound()) return false;
  slots_.push_back(slot);
  objects_.push_back(std::move(objects));
  return true;
}

py::list Batch::add_group(const py::tuple& rule, const py::tuple& params, py::handle state) {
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

  const Rule& kept_rule = keep_rule(rule);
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
    if (!add_slot(kept_rule, candidates[index])) declined.append(candidates[index].param);
  }
  return declined;
}

bool Batch::add(const py::tuple& rule, py::handle param, int64_t whole_numel, py::handle values,
                py::handle grad, py::handle state) {
  Objects objects = collect(param, values, grad, state);
  if (!add_slot(keep_rule(rule), objects)) return false;
  slots_.back().whole_numel = whole_numel;
  return true;
}

Batch::MagnitudeRows Batch::magnitudes() const {
  MagnitudeRows rows;
  for (const Slot& slot : slots_) {
    rows.push_back({slot.magnitudes.l1, slot.magnitudes.norm, slot.magnitudes.mean_log});
  }
  return rows;
}

void Batch::set_magnitudes(const MagnitudeRows& rows) {
  for (size_t index = 0; index < slots_.size(); ++index) {
    const auto [l1, norm, mean_log] = rows.at(index);
    slots_[index].magnitudes = {l1, norm, mean_log};
  }
}

py::tuple Batch::measure() {
  {
    const py::gil_scoped_release unlocked;
    gradkeel::measure(slots_, torch_thread_pool());
  }
  return reading();
}

py::tuple Batch::update(double clip) {
  {
    const py::gil_scoped_release unlocked;
    gradkeel::update(slots_, clip, torch_thread_pool());
  }
  // Without this, a backward pass that saved the old weights would silently use the new ones.
  py::list written;
  for (size_t index = 0; index < slots_.size(); ++index) {
    if (slots_[index].outcome != Outcome::kUpdated) continue;
    const Objects& objects = objects_[index];
    written.append(objects.param);
    if (!objects.values.is(objects.param)) written.append(objects.values);
  }
  TensorReader::instance().mark_written(written);
  return reading();
}

py::tuple Batch::reading() const {
  double norm = 0;
  py::list nonfinite;
  for (size_t index = 0; index < slots_.size(); ++index) {
    const Magnitudes& magnitudes = slots_[index].magnitudes;
    norm = merge_norms(norm, magnitudes.norm);
    if (!magnitudes.finite()) nonfinite.append(objects_[index].param);
  }
  return py::make_tuple(norm, nonfinite, slots_.empty() ? Py_None : Names::instance().native);
}

}  // namespace gradkeel
