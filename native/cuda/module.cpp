// The optional extension module. sonnx_q/_cuda.pyi describes it, and sonnx_q/pack.py has checked types and shapes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "cuda/arrays.hpp"
#include "cuda/kernels.hpp"
#include "steps/levels.hpp"

namespace py = pybind11;

namespace sonnx::cuda {
namespace {

using Result = std::shared_ptr<Memory>;
using Shape = std::array<int64_t, 3>;

// Runs `body(to)` on a device, and waits for it. DLPack has no way to make the producer's stream wait for a reader,
// so until then the input could be neither overwritten nor given back.
template <class Body> Result finished(int device, int64_t bytes, const Body& body) {
  const py::gil_scoped_release released;
  const DeviceGuard guard(device);
  const Result y = new_result(bytes);
  body(y->data());
  check(cudaStreamSynchronize(cudaStreamLegacy));
  return y;
}

// The same for `body(from, to)`.
template <class Body> Result computed(const Borrowed& x, int64_t bytes, const Body& body) {
  return finished(x.device(), bytes, [&](void* to) { body(Dense(x).data(), to); });
}

Result run_pack_signs(const Borrowed& x, Type type) {
  return computed(x, x.count() / 8, [&](const void* from, void* to) { pack_signs(from, type, x.count(), to); });
}

Result run_unpack_signs(const Borrowed& x, const Borrowed& scales) {
  return computed(x, 32 * x.count(), [&](const void* from, void* to) {
    unpack_signs(from, x.count(), Dense(scales).data(), scales.count(), to);
  });
}

Result run_pack_codes(const Borrowed& x, int bits) {
  return computed(x, divide_up(x.count() * bits, 8),
                  [&](const void* from, void* to) { pack_codes(from, x.count(), bits, to); });
}

Result run_unpack_codes(const Borrowed& x, int bits) {
  return computed(x, x.count() * 8 / bits,
                  [&](const void* from, void* to) { unpack_codes(from, x.count(), bits, to); });
}

Result run_pack_pairs(const Borrowed& x, Shape shape, bool transposed) {
  return computed(x, x.count() / 2, [&](const void* from, void* to) {
    if (!transposed) return pack_pairs(from, x.count(), to);
    pack_pairs_transposed(from, {shape[0], shape[1], shape[2]}, to);
  });
}

Result run_unpack_pairs(const Borrowed& x, Shape shape, bool transposed, bool is_signed, std::optional<double> scale) {
  const Nibbles nibbles{is_signed, scale.has_value(), static_cast<float>(scale.value_or(0))};
  return computed(x, 8 * x.count(), [&](const void* from, void* to) {
    if (!transposed) return unpack_pairs(from, x.count(), nibbles, to);
    unpack_pairs_transposed(from, {shape[0], 2 * shape[2], shape[1]}, nibbles, to);
  });
}

Result run_pack_range(const Borrowed& x) {
  return computed(x, 8 * divide_up(x.count(), 16), [&](const void* from, void* to) {
    const auto [lowest, highest] = min_max(from, x.count());
    pack_range(from, x.count(), lowest, range_of_levels(lowest, highest), to);
  });
}

Result run_encode(const Borrowed& x, Type type, Type encoded) {
  return computed(x, x.count(), [&](const void* from, void* to) { encode(from, type, x.count(), encoded, to); });
}

py::capsule lend(Result memory, std::vector<int64_t> shape, uint8_t code, uint8_t bits, bool versioned, bool copy) {
  if (copy) {
    memory = finished(memory->device(), memory->size(), [&](void* to) {
      check(cudaDeviceSynchronize());  // an earlier consumer may be writing to it
      check(cudaMemcpyAsync(to, memory->data(), memory->size(), cudaMemcpyDeviceToDevice, cudaStreamLegacy));
    });
  }
  const uint64_t flags = copy ? dlpack::kIsCopied : 0;
  return capsule_of(memory, std::move(shape), code, bits, versioned ? std::optional(flags) : std::nullopt);
}

void register_errors(const py::module_& module) {
  const auto errors = py::module_::import("sonnx_q.errors");
  static const py::handle input_error = py::object(errors.attr("InputError")).release();
  py::register_local_exception<CudaError>(module, "CudaError",
                                          py::make_tuple(errors.attr("SonnxError"), py::handle(PyExc_RuntimeError)));
  py::register_local_exception<OutOfMemory>(module, "OutOfMemory",
                                            py::make_tuple(input_error, py::handle(PyExc_MemoryError)));
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Unsupported& error) {
      py::set_error(input_error, error.what());
    }
  });
}

}  // namespace
}  // namespace sonnx::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace sonnx::cuda;
  using sonnx::Type;
  register_errors(module);
  py::enum_<Type>(module, "Type", py::module_local())
      .value("float32", Type::f32)
      .value("float16", Type::f16)
      .value("bfloat16", Type::bf16)
      .value("int8", Type::i8)
      .value("float8_e4m3fn", Type::e4m3)
      .value("float8_e5m2", Type::e5m2)
      .value("float4_e2m1fn", Type::e2m1);
  py::class_<Borrowed>(module, "Borrowed")
      .def(py::init<int, const py::function&>())
      .def_property_readonly("shape", &Borrowed::shape)
      .def_property_readonly("element", [](const Borrowed& x) {
        return py::make_tuple(x.tensor().code, x.tensor().bits, x.tensor().lanes, x.is_padded());
      });
  py::class_<Memory, Result>(module, "Memory")
      .def_property_readonly("size", &Memory::size)
      .def_property_readonly("device", &Memory::device)
      .def("lend", lend);
  module.def("pack_signs", run_pack_signs);
  module.def("unpack_signs", run_unpack_signs);
  module.def("pack_codes", run_pack_codes);
  module.def("unpack_codes", run_unpack_codes);
  module.def("pack_pairs", run_pack_pairs);
  module.def("unpack_pairs", run_unpack_pairs);
  module.def("pack_range", run_pack_range);
  module.def("encode", run_encode);
}
