#pragma once

#include <pybind11/pybind11.h>

#include <deque>
#include <vector>

#include "cpu/step.h"

namespace gradkeel {

namespace py = pybind11;

// The tensors of one optimizer step. Pointers can move between steps, so a batch serves once.
class Batch {
 public:
  // Takes the parameters that have a gradient and that a kernel can step as they are, with
  // their entries in the optimizer's `state`. Returns the others that have a gradient.
  py::list add_group(const py::tuple& rule, const py::list& params, py::handle state);

  // Takes one parameter by way of stand-ins for its values and gradient. Returns whether it could.
  bool add(const py::tuple& rule, py::handle param, py::handle values, py::handle grad,
           py::handle state);

  size_t size() const { return slots_.size(); }

  // Reads every gradient and writes nothing.
  void measure();
  void update(double clip);

  // Of all gradients together, once measure() or update() has run.
  double norm() const;
  py::list nonfinite() const;

 private:
  const Rule& keep_rule(const py::tuple& rule);
  bool add_slot(const Rule& rule, py::handle param, py::handle values, py::handle grad,
                py::handle state);

  std::vector<Slot> slots_;
  std::vector<py::object> params_;  // one for each slot
  std::vector<py::object> tensors_;  // kept alive while the GIL is released
  std::deque<Rule> rules_;
};

}  // namespace gradkeel
