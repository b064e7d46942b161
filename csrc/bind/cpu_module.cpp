#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "bind/slot_list.h"
#include "bind/tensor_reader.h"
#include "cpu/dispatch.h"
#include "cpu/measure.h"
#include "cpu/step.h"
#include "cpu/windows.h"

namespace gradkeel {
namespace {

using Array = py::array_t<double, py::array::forcecast>;

constexpr py::ssize_t kSumColumns = sizeof(Magnitudes) / sizeof(double);

// A table with the record that `row(index)` returns in each row. Its columns are contiguous.
template <class Row>
py::array make_table(size_t rows, Row row) {
  constexpr size_t kColumns = sizeof(row(0)) / sizeof(double);
  py::array_t<double, py::array::f_style> table({rows, kColumns});
  double* cells = table.mutable_data();
  for (size_t index = 0; index < rows; ++index) {
    const auto values = bit_cast<std::array<double, kColumns>>(row(index));
    for (size_t column = 0; column < kColumns; ++column)
      cells[column * rows + index] = values[column];
  }
  return table;
}

py::array stats_table(const std::vector<Summary>& summaries) {
  return make_table(summaries.size(), [&](size_t index) { return summaries[index].stats(); });
}

// Also returns the indices of the tensors that no kernel can read as they are, whose rows are void.
py::tuple measure_tensors(const py::tuple& tensors) {
  py::list declined;
  const std::vector<DenseTensor> dense = TensorReader::instance().read_all(tensors, {}, declined);
  std::vector<Summary> summaries;
  {
    const py::gil_scoped_release unlocked;
    summaries = summarize(dense, torch_thread_pool());
  }
  return py::make_tuple(stats_table(summaries), declined);
}

// The native part of CpuBatch in _backends/cpu.py. Measuring returns a GradSummary's fields.
// Called again, no method but Muon's steps a parameter twice, so an interrupted step can be
// finished.
class Batch : public SlotList {
 public:
  Batch() : SlotList(Device{}) {}

  bool is_updated() const { return is_updated_; }

  py::tuple measure(bool with_stats, bool allows_single_pass) {
    const SinglePass single_pass{allows_single_pass};
    std::vector<Summary> summaries;
    {
      const py::gil_scoped_release unlocked;
      if (with_stats) {
        summaries = summarize(slots_, rules_, progress_, torch_thread_pool(), single_pass);
      } else {
        gradkeel::measure(slots_, rules_, progress_, torch_thread_pool(), single_pass);
      }
    }
    return summary(with_stats ? stats_table(summaries) : magnitudes());
  }

  py::tuple measure_and_update() {
    step(Watch::kNothing);
    // On cold caches, making an array would take a tenth of a small step. This is never destroyed.
    static const auto* no_rows = new py::array(make_table(0, [](size_t) { return Magnitudes{}; }));
    const auto is_finite = [](const Progress& slot) { return slot.magnitudes.finite(); };
    return summary(std::all_of(progress_.begin(), progress_.end(), is_finite) ? *no_rows
                                                                              : magnitudes());
  }

  // `factors` is a float for all slots, or an array with one for each.
  py::object update(const Array& table, py::handle factors) {
    read_magnitudes(table);
    if (PyFloat_Check(factors.ptr())) {
      for (Progress& slot : progress_) slot.factor = PyFloat_AS_DOUBLE(factors.ptr());
    } else {
      const Array each = py::reinterpret_borrow<py::object>(factors);
      for (size_t index = 0; index < size(); ++index) progress_[index].factor = each.at(index);
    }
    const Watch watch{table.shape(1) > kSumColumns};
    step(watch);
    if (watch == Watch::kNothing) return py::none();
    return make_table(size(), [&](size_t index) { return progress_[index].applied; });
  }

  void write_directions(const py::list& rows, const py::list& directions) {
    run_stage(MuonStage::kMomentum, read_directions(rows, directions));
  }

  // Returns the Changes of these rows.
  py::array follow_directions(const py::list& rows, const py::list& tensors) {
    const std::vector<Direction> directions = read_directions(rows, tensors);
    run_stage(MuonStage::kDescent, directions);
    return make_table(directions.size(), [&](size_t place) {
      return progress_[directions[place].slot].applied.changes;
    });
  }

 private:
  void run_stage(MuonStage stage, const std::vector<Direction>& directions) {
    if (!is_updated_) throw py::value_error("update() must come before Muon's stages");
    const py::gil_scoped_release unlocked;
    run_muon(stage, directions, slots_, progress_, torch_thread_pool());
  }

  void step(Watch watch) {
    if (!is_updated_) {
      const py::gil_scoped_release unlocked;
      gradkeel::update(slots_, rules_, progress_, torch_thread_pool(), watch);
      is_updated_ = true;
    }
    mark_written([&](size_t index) { return progress_[index].updated; });
  }

  void read_magnitudes(const Array& table) {
    const auto cells = table.unchecked<2>();
    if (static_cast<size_t>(cells.shape(0)) != size() || cells.shape(1) < kSumColumns) {
      throw py::value_error("the table must have a row for each parameter");
    }
    progress_.resize(size());
    for (size_t index = 0; index < size(); ++index) {
      progress_[index].magnitudes = {cells(index, 0), cells(index, 1), cells(index, 2)};
      progress_[index].measured = true;
    }
  }

  py::array magnitudes() const {
    return make_table(size(), [&](size_t index) { return progress_[index].magnitudes; });
  }

  py::tuple summary(const py::array& table) const {
    double norm = 0;
    bool nonfinite = false;
    for (const Progress& slot : progress_) {
      norm = merge_norms(norm, slot.magnitudes.norm);
      nonfinite |= !slot.magnitudes.finite();
    }
    return py::make_tuple(table, norm, nonfinite, false);
  }

  std::vector<Progress> progress_;
  bool is_updated_ = false;
};

// Pushes a value to each series, and returns a column of WindowStats for each.
py::object push_to_windows(Windows& windows, const Array& values, size_t detailed_series) {
  if (values.ndim() != 1 || static_cast<size_t>(values.size()) != windows.series()) {
    throw py::value_error("there must be one value for each series");
  }
  return make_table(windows.series(),
                    [&](size_t series) {
                      windows.push(series, values.at(series));
                      return windows.stats(series, series < detailed_series);
                    })
      .attr("T");
}

// A column for each series, the oldest value first, and NaN where there is none yet.
Array window_values(const Windows& windows) {
  Array table({windows.size(), windows.series()});
  auto cells = table.mutable_unchecked<2>();
  for (size_t series = 0; series < windows.series(); ++series) {
    for (size_t age = 0; age < windows.size(); ++age) {
      cells(age, series) = age < windows.count(series) ? windows.values(series)[age] : kNaN;
    }
  }
  return table;
}

}  // namespace
}  // namespace gradkeel

PYBIND11_MODULE(_cpu, module) {
  using namespace gradkeel;
  // Finds torch's interfaces now: an import can fail cleanly, and holds the lock that this needs.
  TensorReader::instance();

  py::class_<Batch>(module, "Batch")
      .def(py::init<>())
      .def("__len__", &Batch::size)
      .def("add_group", &Batch::add_group)
      .def("add", &Batch::add)
      .def("params", &Batch::params)
      .def("is_updated", &Batch::is_updated)
      .def("measure", &Batch::measure)
      .def("measure_and_update", &Batch::measure_and_update)
      .def("update", &Batch::update)
      .def("muon_params", &Batch::muon_params)
      .def("write_directions", &Batch::write_directions)
      .def("follow_directions", &Batch::follow_directions);
  py::class_<Windows>(module, "Windows")
      .def(py::init([](size_t series, size_t size) {
        if (size == 0) throw py::value_error("a window needs room for a value");
        return Windows(series, size);
      }))
      .def("push", &push_to_windows)
      .def("values", &window_values);
  module.def("measure", &measure_tensors);
  module.def("available_instruction_sets", &available_instruction_sets);
  module.def("instruction_set", &instruction_set);
  module.def("select_instruction_set", &select_instruction_set);
  module.def("thread_count", [] { return torch_thread_pool().size(); });
}
