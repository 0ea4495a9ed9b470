// The extension module. sonnx_q/_native.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "gemm/weights.hpp"
#include "platform/targets.hpp"
#include "runtime/kv_cache.hpp"
#include "runtime/plan.hpp"

namespace py = pybind11;

namespace sonnx {
namespace {

// Python's handles. A tensor in a KV cache does not become an array, which could not say that it may grow.
struct CacheHandle {
  std::shared_ptr<KvCache> cache;
  int64_t length;
};
struct WeightsHandle {
  std::shared_ptr<Engine> engine;  // owns the memory
  Weights weights;
};

std::vector<Tensor> tensors_from(const py::sequence& objects) {
  std::vector<Tensor> tensors;
  for (const auto& object : objects) {
    if (py::isinstance<py::array>(object) || !py::isinstance<CacheHandle>(object)) {
      tensors.push_back(tensor_from(object));
      continue;
    }
    const auto& [cache, length] = object.cast<const CacheHandle&>();
    cache->rewind_to(length);
    tensors.push_back(cache->prefix(length));
  }
  return tensors;
}

std::any setting_from(const py::handle& value) {
  if (value.is_none()) return {};
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<Plan>(value)) return std::shared_ptr<const Plan>(value.cast<std::shared_ptr<Plan>>());
  if (py::isinstance<WeightsHandle>(value)) {
    const auto handle = value.cast<std::shared_ptr<WeightsHandle>>();
    return std::shared_ptr<const Weights>(handle, &handle->weights);
  }
  return tensor_from(py::module_::import("numpy").attr("asarray")(value));
}

Settings settings_from(const py::dict& given, Context& context, WeightStore& store) {
  Settings settings(context, store);
  for (const auto& [name, value] : given) settings.set(py::str(name), setting_from(value));
  return settings;
}

std::shared_ptr<WeightsHandle> pack_weights(const std::shared_ptr<Engine>& engine, const py::dict& given) {
  Context context = engine->context();
  const Settings settings = settings_from(given, context, engine->packed_weights);
  auto handle = std::make_shared<WeightsHandle>(WeightsHandle{engine, Weights(settings)});
  settings.check_all_read("packing");
  return handle;
}

// Python code hands the GIL to other threads now and then.
py::object called(const py::function& function, const py::tuple& arguments) {
  PyObject* result = unless_finalized([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Step python_step(const py::function& function) {
  return [function](Context& context, Values& v) {
    context.pool.release();  // the function may run a plan of its own
    const WithGil gil;
    py::list inputs;
    for (int i = 0; i < v.size(); ++i) {
      require(!v.has(i) || v.any(i).storage, "inputs that the step has not released");
      inputs.append(v.has(i) ? object_from(v.any(i)) : py::none());
    }
    const std::vector<Tensor> results = tensors_from(called(function, py::make_tuple(inputs)));
    require(static_cast<int>(results.size()) == v.output_count(), "a result for each output");
    for (int i = 0; i < v.output_count(); ++i) v.set(results[i], i);
  };
}

void raise_if_interrupted() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::vector<Tensor> run_unlocked(const Plan& plan, const py::sequence& given,
                                 const std::optional<std::vector<int>>& wanted, Profile* profile) {
  require(plan.is_sealed(), "a sealed plan");  // asked with the GIL, so that no other thread is still building
  std::vector<Tensor> inputs = tensors_from(given);
  std::vector<std::shared_ptr<Storage>> borrowed;  // kept here, so that they are dropped with the GIL
  borrowed.reserve(inputs.size());
  for (const Tensor& input : inputs) borrowed.push_back(KvCache::holding(input) ? nullptr : input.storage);
  const WithoutGil released;
  return plan.run(std::move(inputs), {raise_if_interrupted, profile}, wanted);
}

py::list run(const Plan& plan, const py::sequence& given, const std::optional<std::vector<int>>& wanted) {
  py::list outputs;
  for (const Tensor& result : run_unlocked(plan, given, wanted, nullptr)) {
    const auto cache = KvCache::holding(result);
    outputs.append(cache ? py::cast(CacheHandle{cache, result.shape[cache->axis()]}) : object_from(result));
  }
  return outputs;
}

uintptr_t id_of(const Plan* plan) { return reinterpret_cast<uintptr_t>(plan); }

py::dict profile(const Plan& plan, const py::sequence& given) {
  Profile records;
  run_unlocked(plan, given, {}, &records);
  py::dict by_plan;
  for (const auto& [entered, steps] : records) {
    py::list rows;
    for (const StepRecord& step : steps) rows.append(py::make_tuple(step.calls, step.seconds, step.unsupported));
    by_plan[py::int_(id_of(entered))] = rows;
  }
  return by_plan;
}

int add_step(Plan& plan, const std::optional<std::string>& kind, const py::dict& settings, std::vector<int> inputs,
             int output_count, const std::optional<py::function>& fallback) {
  Context context = plan.engine().context();
  Step step = kind ? make_step(*kind, settings_from(settings, context, plan.store())) : Step{};
  return plan.add_step(std::move(step), fallback ? python_step(*fallback) : Step{}, std::move(inputs), output_count);
}

CacheHandle new_cache(const Engine& engine, const py::object& contents, int axis, bool narrow) {
  Context context = engine.context();
  const Tensor given = tensor_from(contents);
  return {KvCache::from(context, given, axis, narrow), given.shape[given.axis(axis)]};
}

CacheHandle cache_prefix(const CacheHandle& handle, int64_t length) {
  require(length >= 0 && length <= handle.length, "a length within the cache");
  return {handle.cache, length};
}

py::object cache_array(const CacheHandle& handle) {
  const Tensor prefix = handle.cache->prefix(handle.length);
  return object_from(prefix).attr("astype")(name_of(prefix.declared_type()), py::arg("order") = "C");
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Kernels& target : available_targets()) names.emplace_back(target.name);
  return names;
}

}  // namespace
}  // namespace sonnx

PYBIND11_MODULE(_native, module) {
  using sonnx::Arena, sonnx::CacheHandle, sonnx::Engine, sonnx::Plan, sonnx::WeightsHandle;
  py::register_exception<sonnx::Unsupported>(module, "Unsupported", PyExc_ValueError);
  static const py::handle too_large = py::exception<sonnx::TooLarge>(module, "TooLarge", PyExc_MemoryError).release();
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          if (thrown) std::rethrow_exception(thrown);
        } catch (const sonnx::TooLarge& error) {
          py::set_error(too_large, py::make_tuple(sonnx::id_of(error.plan), error.step));
        }
      });
  module.def("targets", sonnx::target_names);
  module.def("step_kinds", sonnx::step_kinds);
  module.def("call_in_default_float_mode", [](const py::function& function) {
    const sonnx::DefaultFloatMode mode;
    return sonnx::called(function, py::tuple());
  });

  py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
      .def(py::init<int64_t, uint64_t>(), py::arg("most_spare"), py::arg("runs_kept"));
  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init([](const std::string& target, int threads, int cores, const std::shared_ptr<Arena>& arena) {
             return std::make_shared<Engine>(sonnx::target_named(target), threads, cores, arena);
           }),
           py::arg("target"), py::arg("threads"), py::arg("cores") = 1, py::arg("arena") = py::none());
  py::class_<WeightsHandle, std::shared_ptr<WeightsHandle>>(module, "PackedWeights")
      .def(py::init(&sonnx::pack_weights), py::arg("engine").none(false), py::arg("settings"));
  py::class_<CacheHandle>(module, "KvCache")
      .def(py::init(&sonnx::new_cache), py::arg("engine"), py::arg("contents"), py::arg("axis"),
           py::arg("narrow") = false)
      .def("prefix", sonnx::cache_prefix)
      .def("array", sonnx::cache_array)
      .def("view", [](const CacheHandle& handle) { return sonnx::object_from(handle.cache->prefix(handle.length)); });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init<std::shared_ptr<Engine>, int>())
      .def_property_readonly("id", sonnx::id_of)
      .def("add_constant",
           [](Plan& plan, const py::object& value) { return plan.add_constant(sonnx::tensor_from(value)); })
      .def("add_step", sonnx::add_step)
      .def("seal", &Plan::seal, py::arg("outputs"), py::arg("keep_layouts") = false)
      .def("run", sonnx::run, py::arg("inputs"), py::arg("wanted") = py::none())
      .def("profile", sonnx::profile);
}
