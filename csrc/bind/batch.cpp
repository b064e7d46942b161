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

  py::handle grad = intern("grad");
  py::handle step = intern("step");
  py::handle exp_avg = intern("exp_avg");
  py::handle exp_avg_sq = intern("exp_avg_sq");
  py::handle entropy_state = intern("entropy_state");
};

// dict.get(key), which never inserts into a defaultdict. None if `dict` is not one.
py::handle lookup(py::handle dict, py::handle key) {
  if (!PyDict_Check(dict.ptr())) return Py_None;
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return value ? value : Py_None;
}

// The step indexes the history, so it must convert to a non-negative integer.
bool is_step_count(double step) { return step >= 0 && step < 0x1p53; }

}  // namespace

const Rule& Batch::keep_rule(const py::tuple& rule) {
  const auto number = [&](int index) { return rule[index].cast<double>(); };
  const auto flag = [&](int index) { return rule[index].cast<bool>(); };
  rules_.push_back({number(0), number(1), number(2), number(3), number(4), number(5), number(6),
                    number(7), number(8), flag(9), flag(10), flag(11), flag(12), flag(13),
                    rule[14].cast<uint32_t>()});
  return rules_.back();
}

bool Batch::add_slot(const Rule& rule, py::handle param, py::handle values, py::handle grad,
                     py::handle state) {
  const TensorReader& reader = TensorReader::instance();
  const Names& names = Names::instance();
  const auto keep = [&](py::handle tensor) -> py::handle {
    return tensors_.emplace_back(py::reinterpret_borrow<py::object>(tensor));
  };

  const std::optional<TensorView> layout = reader.read(keep(values));
  if (!layout) return false;
  const auto read_matching = [&](py::handle tensor, Elements& elements) {
    const std::optional<TensorView> view = reader.read(keep(tensor));
    if (!view || !view->matches(*layout)) return false;
    elements = view->elements;
    return true;
  };

  Slot slot;
  slot.param = layout->elements;
  slot.numel = layout->numel;
  slot.rule = &rule;
  if (!read_matching(grad, slot.grad) ||
      !read_matching(lookup(state, names.exp_avg), slot.exp_avg) ||
      !read_matching(lookup(state, names.exp_avg_sq), slot.exp_avg_sq)) {
    return false;
  }
  slot.scalars = {reader.read_doubles(keep(lookup(state, names.step)), 1),
                  reader.read_doubles(keep(lookup(state, names.entropy_state)),
                                      Scalars::kHeaderSize + rule.history_size)};
  if (!slot.scalars.step || !slot.scalars.entropy_state || !is_step_count(*slot.scalars.step)) {
    return false;
  }
  slots_.push_back(slot);
  params_.push_back(py::reinterpret_borrow<py::object>(param));
  return true;
}

py::list Batch::add_group(const py::tuple& rule, const py::list& params, py::handle state) {
  const Rule& kept_rule = keep_rule(rule);
  py::list declined;
  for (const py::handle param : params) {
    const py::object grad = param.attr(Names::instance().grad);
    if (grad.is_none()) continue;
    if (!add_slot(kept_rule, param, param, grad, lookup(state, param))) declined.append(param);
  }
  return declined;
}

bool Batch::add(const py::tuple& rule, py::handle param, py::handle values, py::handle grad,
                py::handle state) {
  return add_slot(keep_rule(rule), param, values, grad, state);
}

void Batch::measure() {
  const py::gil_scoped_release unlocked;
  gradkeel::measure(slots_, torch_thread_pool());
}

void Batch::update(double clip) {
  {
    const py::gil_scoped_release unlocked;
    gradkeel::update(slots_, clip, torch_thread_pool());
  }
  // Without this, a backward pass that saved the old weights would silently use the new ones.
  py::list written;
  for (size_t index = 0; index < slots_.size(); ++index) {
    if (slots_[index].outcome == Outcome::kUpdated) written.append(params_[index]);
  }
  TensorReader::instance().mark_written(written);
}

double Batch::norm() const {
  double norm = 0;
  for (const Slot& slot : slots_) norm = merge_norms(norm, slot.magnitudes.norm);
  return norm;
}

py::list Batch::nonfinite() const {
  py::list params;
  for (size_t index = 0; index < slots_.size(); ++index) {
    if (!slots_[index].magnitudes.finite()) params.append(params_[index]);
  }
  return params;
}

}  // namespace gradkeel
