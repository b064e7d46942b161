#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <forward_list>
#include <vector>

#include "cpu/step.h"

namespace gradkeel {

namespace py = pybind11;

// The tensors of one optimizer step. Pointers can move between steps, so a batch serves once.
class Batch {
 public:
  // Takes the parameters that have a gradient and that a kernel can step as they are, with
  // their entries in the optimizer's `state`. Returns the others that have a gradient.
  py::list add_group(const py::tuple& rule, const py::tuple& params, py::handle state);

  // Takes one parameter of `whole_numel` elements by way of stand-ins for its values and its
  // gradient, which may be shards. Returns whether it could.
  bool add(const py::tuple& rule, py::handle param, int64_t whole_numel, py::handle values,
           py::handle grad, py::handle state);

  // (l1, norm, mean_log) for each slot, after measure(). A shard's are set to the whole tensor's.
  using MagnitudeRows = std::vector<std::array<double, 3>>;
  MagnitudeRows magnitudes() const;
  void set_magnitudes(const MagnitudeRows& rows);

  // Both return a Reading: see _backends/rule.py. measure() writes to no tensor.
  py::tuple measure();
  py::tuple update(double clip);

 private:
  // The Python objects behind a slot, kept alive while the GIL is released.
  struct Objects {
    py::object param, values, grad, exp_avg, exp_avg_sq, step, entropy_state, residual;
  };

  static Objects collect(py::handle param, py::handle values, py::handle grad, py::handle state);
  static bool read_tensors(const Objects& objects, Slot& slot);
  const Rule& keep_rule(const py::tuple& rule);
  bool add_slot(const Rule& rule, Objects& objects);
  py::tuple reading() const;

  std::vector<Slot> slots_;
  std::vector<Objects> objects_;   // one for each slot
  std::forward_list<Rule> rules_;  // slots point into it
  Py_ssize_t state_position_ = 0;
};

}  // namespace gradkeel
