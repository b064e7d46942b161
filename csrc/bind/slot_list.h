#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bind/tensor_reader.h"
#include "core/rule.h"
#include "core/slot.h"

namespace gradkeel {

namespace py = pybind11;

// The tensors of one optimizer step on one device. Pointers can move between steps, so a list
// serves once.
class SlotList {
 public:
  explicit SlotList(Device device) : device_(device) {}

  size_t size() const { return slots_.size(); }

  py::list params() const {
    py::list params;
    for (const Objects& objects : objects_) params.append(objects.param);
    return params;
  }

  // Takes the parameters that have a gradient and that a kernel can step as they are, with
  // their entries in the optimizer's `state`. Returns the others that have a gradient.
  py::list add_group(py::handle rule, const py::tuple& params, py::handle state);

  // Takes one parameter of `whole_numel` elements by way of stand-ins for its values and its
  // gradient, which may be shards from `first_element` on. Returns whether it could.
  bool add(py::handle rule, py::handle param, int64_t whole_numel, py::handle values,
           py::handle grad, py::handle state, int64_t first_element);

  // The fields of MuonParam in _backends/protocol.py, for each slot that Muon steps.
  py::list muon_params() const;

 protected:
  // The Python objects behind a slot, kept alive while the GIL is released.
  struct Objects {
    py::object param, values, grad, exp_avg, exp_avg_sq, step, entropy_state, residual;
    py::object exp_avg_scales, exp_avg_sq_scales, previous_sums, seed, spike_state;
  };

  // Takes a tensor for each of these Muon slots, which is laid out as its momentum.
  std::vector<Direction> read_directions(const py::list& rows, const py::list& tensors) const;

  // Without this, a backward pass that saved the old weights would silently use the new ones.
  template <class Predicate>
  void mark_written(Predicate is_written) const {
    py::list written;
    for (size_t index = 0; index < objects_.size(); ++index) {
      if (!is_written(index)) continue;
      const Objects& objects = objects_[index];
      written.append(objects.param);
      if (!objects.values.is(objects.param)) written.append(objects.values);
    }
    TensorReader::instance().mark_written(written);
  }

  Device device_;
  std::vector<Slot> slots_;
  std::vector<Objects> objects_;  // one for each slot
  std::vector<Rule> rules_;
  std::vector<py::object> python_rules_;  // one for each rule

 private:
  static Objects collect(py::handle param, py::handle values, py::handle grad, py::handle state);
  bool read_tensors(const Objects& objects, Slot& slot) const;
  bool read_optional_state(const Objects& objects, Slot& slot) const;
  void keep_rule(py::handle rule);
  bool add_slot(Objects& objects, Slot slot = {});

  Py_ssize_t state_position_ = 0;
};

}  // namespace gradkeel
