#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "bind/slot_list.h"
#include "bind/tensor_reader.h"
#include "cuda/launch.h"
#include "cuda/layout.h"

// Python allocates all memory through torch, and passes it here by address.
namespace gradkeel::gpu {
namespace {

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// A table's address, and how many values lie between its rows.
using Strided = std::pair<uintptr_t, uint32_t>;

template <class T>
Rows<T> rows_at(Strided table) {
  return {at<double>(table.first), table.second};
}

class Batch : public SlotList {
 public:
  explicit Batch(int device) : SlotList({dlpack::kDeviceCuda, device}) {}

  SummaryLayout lay_out_gradients() const { return SummaryLayout(gradients_of(slots_)); }

  StepLayout lay_out() const {
    std::vector<LiveRule> rules;
    for (size_t index = 0; index < rules_.size(); ++index) {
      const py::object& rule = python_rules_[index];
      rules.push_back({rules_[index], read_setting(rule, "lr"), read_setting(rule, "beta1"),
                       read_setting(rule, "beta2")});
    }
    return StepLayout(slots_, rules, cache_bytes(device_.index));
  }

  void write_directions(const StepLayout& layout, const Queue& queue, const py::list& rows,
                        const py::list& tensors) const {
    const std::vector<Direction> directions = read_directions(rows, tensors);
    const py::gil_scoped_release unlocked;
    gpu::write_directions(layout, queue, directions);
  }

  void follow_directions(const StepLayout& layout, const Queue& queue, const py::list& rows,
                         const py::list& tensors, uintptr_t applied) const {
    const std::vector<Direction> directions = read_directions(rows, tensors);
    const py::gil_scoped_release unlocked;
    gpu::follow_directions(layout, queue, directions, at<Applied>(applied));
  }

  // Only the device knows which it leaves alone.
  void mark_all_written() const {
    mark_written([](size_t) { return true; });
  }

 private:
  Elements read_setting(const py::object& rule, const char* name) const {
    const py::object value = rule.attr(name);
    if (PyFloat_Check(value.ptr())) return {};
    const std::optional<TensorView> view = TensorReader::instance().read(value, device_);
    if (!view || !view->dtype || view->numel != 1) {
      throw std::invalid_argument(
          std::string("the kernels cannot read the tensor given as ") + name +
          ": pass a float, or a one-element floating-point tensor on the parameters' GPU");
    }
    return {view->data, *view->dtype};
  }
};

// Also returns the indices of the tensors that no kernel can read as they are, whose rows are void.
py::tuple lay_out_summary(int device, const py::tuple& tensors) {
  py::list declined;
  SummaryLayout layout(
      TensorReader::instance().read_all(tensors, {dlpack::kDeviceCuda, device}, declined));
  return py::make_tuple(std::move(layout), declined);
}

}  // namespace
}  // namespace gradkeel::gpu

PYBIND11_MODULE(_cuda, module) {
  using namespace gradkeel;
  using namespace gradkeel::gpu;
  TensorReader::instance();  // as in cpu_module.cpp
  // A launch blocks while the device's queue is full.
  const py::call_guard<py::gil_scoped_release> unlocked;

  module.attr("LAUNCH_ARGS_BYTES") = kLaunchArgsBytes;
  module.def("build_description", &build_description);
  module.def("lay_out_summary", &lay_out_summary);

  py::class_<Queue>(module, "Queue", py::module_local())
      .def(py::init([](int device, uintptr_t stream, uintptr_t scratch) {
        return Queue{device, at<void>(stream), at<void>(scratch)};
      }));

  py::class_<Batch>(module, "Batch", py::module_local())
      .def(py::init<int>())
      .def("__len__", &Batch::size)
      .def("add_group", &Batch::add_group)
      .def("add", &Batch::add)
      .def("params", &Batch::params)
      .def("lay_out_gradients", &Batch::lay_out_gradients)
      .def("lay_out", &Batch::lay_out)
      .def("muon_params", &Batch::muon_params)
      .def("write_directions", &Batch::write_directions)
      .def("follow_directions", &Batch::follow_directions)
      .def("mark_all_written", &Batch::mark_all_written);

  py::class_<Layout>(module, "Layout", py::module_local())
      .def_property_readonly("table_bytes", [](const Layout& self) { return self.table().size(); })
      .def_property_readonly("scratch_bytes", &Layout::scratch_bytes)
      .def("copy_table",
           [](const Layout& self, uintptr_t host) {
             std::memcpy(at<void>(host), self.table().data(), self.table().size());
           })
      .def("upload", &upload, unlocked);

  py::class_<StepLayout, Layout>(module, "StepLayout", py::module_local())
      .def(
          "measure",
          [](const StepLayout& self, const Queue& queue, uintptr_t table) {
            measure(self, queue, at<Magnitudes>(table));
          },
          unlocked)
      .def_property_readonly("wants_single_pass", &StepLayout::wants_single_pass)
      .def(
          "single_pass",
          [](const StepLayout& self, const Queue& queue, uintptr_t table, bool with_stats) {
            if (with_stats) return single_pass(self, queue, at<Stats>(table));
            single_pass(self, queue, at<Magnitudes>(table));
          },
          unlocked)
      .def(
          "conclude",
          [](const StepLayout& self, const Queue& queue, Strided table, uintptr_t summary) {
            conclude(self, queue, rows_at<Magnitudes>(table), at<GradSummary>(summary));
          },
          unlocked)
      .def(
          "update",
          [](const StepLayout& self, const Queue& queue, Strided table, Strided factors,
             uintptr_t applied) {
            update(self, queue, rows_at<Magnitudes>(table), rows_at<double>(factors),
                   at<Applied>(applied));
          },
          unlocked)
      .def(
          "measure_and_update",
          [](const StepLayout& self, const Queue& queue, uintptr_t table) {
            measure_and_update(self, queue, at<Magnitudes>(table));
          },
          unlocked);

  py::class_<SummaryLayout, Layout>(module, "SummaryLayout", py::module_local())
      .def(
          "measure",
          [](const SummaryLayout& self, const Queue& queue, uintptr_t table) {
            measure(self, queue, at<Stats>(table));
          },
          unlocked);
}
