// The extension module. sonnx_q/_native.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/arrays.hpp"
#include "platform/targets.hpp"
#include "runtime/plan.hpp"

namespace py = pybind11;

namespace sonnx {
namespace {

std::vector<Tensor> tensors_from(const py::sequence& objects) {
  std::vector<Tensor> tensors;
  for (const auto& object : objects) tensors.push_back(tensor_from(object));
  return tensors;
}

Step native_step(Plan& plan, const std::string& kind, const py::dict& given) {
  Context context = plan.context();
  Settings settings(context, plan.store());
  const py::object as_array = py::module_::import("numpy").attr("asarray");
  for (const auto& [key, value] : given) {
    const auto name = std::string(py::str(key));
    if (py::isinstance<py::str>(value)) {
      settings.texts[name] = value.cast<std::string>();
    } else if (!value.is_none()) {
      settings.tensors[name] = tensor_from(as_array(value));
    }
  }
  return make_step(kind, settings);
}

Step python_step(const py::function& function) {
  return [function](Context& context, Values& v) {
    context.pool.release();  // the function may run a plan of its own
    const py::gil_scoped_acquire gil;
    py::list inputs;
    for (int i = 0; i < v.size(); ++i) inputs.append(v.has(i) ? object_from(v.any(i)) : py::none());
    const std::vector<Tensor> results = tensors_from(function(inputs));
    require(static_cast<int>(results.size()) == v.output_count(), "a result for each output");
    for (int i = 0; i < v.output_count(); ++i) v.set(results[i], i);
  };
}

void raise_if_interrupted() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

py::list run(const Plan& plan, const py::sequence& given, std::vector<StepRecord>* records) {
  require(plan.is_sealed(), "a sealed plan");  // asked with the GIL, so that no other thread is still building
  const std::vector<Tensor> inputs = tensors_from(given);
  std::vector<Tensor> results;
  {
    const py::gil_scoped_release released;
    results = plan.run(inputs, raise_if_interrupted, records);
  }
  py::list outputs;
  for (const Tensor& result : results) outputs.append(object_from(result));
  return outputs;
}

std::vector<std::pair<double, std::string>> profile(const Plan& plan, const py::sequence& given) {
  std::vector<StepRecord> records;
  run(plan, given, &records);
  std::vector<std::pair<double, std::string>> pairs;
  pairs.reserve(records.size());
  for (const StepRecord& record : records) pairs.emplace_back(record.seconds, record.unsupported);
  return pairs;
}

int add_step(Plan& plan, const std::optional<std::string>& kind, const py::dict& settings, std::vector<int> inputs,
             int output_count, const std::optional<py::function>& fallback) {
  Step step = kind ? native_step(plan, *kind, settings) : Step{};
  return plan.add_step(std::move(step), fallback ? python_step(*fallback) : Step{}, std::move(inputs), output_count);
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Kernels& target : available_targets()) names.emplace_back(target.name);
  return names;
}

}  // namespace
}  // namespace sonnx

PYBIND11_MODULE(_native, module) {
  using sonnx::Plan;
  py::register_exception<sonnx::Unsupported>(module, "Declined", PyExc_ValueError);
  static const py::handle too_large = py::exception<sonnx::TooLarge>(module, "TooLarge", PyExc_MemoryError).release();
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          if (thrown) std::rethrow_exception(thrown);
        } catch (const sonnx::TooLarge& error) {
          py::set_error(too_large, py::int_(error.step));
        }
      });
  module.def("targets", sonnx::target_names);
  module.def("step_kinds", sonnx::step_kinds);
  py::class_<Plan>(module, "Plan")
      .def(py::init([](const std::string& target, int threads, int inputs) {
        return std::make_unique<Plan>(sonnx::target_named(target), threads, inputs);
      }))
      .def("add_constant",
           [](Plan& plan, const py::object& value) { return plan.add_constant(sonnx::tensor_from(value)); })
      .def("add_step", sonnx::add_step)
      .def("seal", &Plan::seal, py::arg("outputs"), py::arg("keep_layouts") = false)
      .def("run", [](const Plan& plan, const py::sequence& inputs) { return sonnx::run(plan, inputs, nullptr); })
      .def("profile", sonnx::profile);
}
