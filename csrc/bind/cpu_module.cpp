#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <limits>
#include <vector>

#include "bind/batch.h"
#include "bind/tensor_reader.h"
#include "cpu/dispatch.h"
#include "cpu/measure.h"

namespace gradkeel {
namespace {

constexpr py::ssize_t kFigureCount = 9;

// A table with one column for each tensor and the rows of FIGURES in _backends/summary.py, and
// the indices of the tensors that no kernel can read as they are, whose columns are void.
py::tuple summarize_tensors(const py::tuple& tensors) {
  std::vector<DenseTensor> dense(tensors.size());
  py::list declined;
  for (size_t index = 0; index < dense.size(); ++index) {
    const auto view = TensorReader::instance().read(tensors[index]);
    if (view && view->dtype) {
      dense[index] = {{view->data, *view->dtype}, view->numel};
    } else {
      declined.append(index);
    }
  }

  py::array_t<double> table({kFigureCount, static_cast<py::ssize_t>(dense.size())});
  auto cells = table.mutable_unchecked<2>();
  {
    const py::gil_scoped_release unlocked;
    const std::vector<Summary> summaries = summarize(dense, torch_thread_pool());
    for (size_t index = 0; index < summaries.size(); ++index) {
      const Summary& s = summaries[index];
      const auto if_any = [&](double value) {
        return s.count > 0 ? value : std::numeric_limits<double>::quiet_NaN();
      };
      const double figures[kFigureCount] = {s.magnitudes.norm,
                                            s.magnitudes.l1,
                                            if_any(s.mean),
                                            if_any(s.deviation_norm / std::sqrt(s.count)),
                                            if_any(s.min),
                                            if_any(s.max),
                                            s.magnitudes.entropy(s.count),
                                            static_cast<double>(s.zeros),
                                            static_cast<double>(s.nonfinite)};
      for (py::ssize_t row = 0; row < kFigureCount; ++row) cells(row, index) = figures[row];
    }
  }
  return py::make_tuple(table, declined);
}

}  // namespace
}  // namespace gradkeel

PYBIND11_MODULE(_cpu, module) {
  using namespace gradkeel;
  // Finds torch's interfaces now: an import can fail cleanly, and holds the lock that this needs.
  TensorReader::instance();

  py::class_<Batch>(module, "Batch")
      .def(py::init<>())
      .def("add_group", &Batch::add_group)
      .def("add", &Batch::add)
      .def("measure", &Batch::measure)
      .def("magnitudes", &Batch::magnitudes)
      .def("set_magnitudes", &Batch::set_magnitudes)
      .def("update", &Batch::update);
  module.def("summarize", &summarize_tensors);
  module.def("available_instruction_sets", &available_instruction_sets);
  module.def("instruction_set", &instruction_set);
  module.def("select_instruction_set", &select_instruction_set);
  module.def("thread_count", [] { return torch_thread_pool().size(); });
}
