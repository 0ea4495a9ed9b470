#include "bindings/arrays.hpp"

#include <pybind11/numpy.h>

#include <array>
#include <vector>

#include "bindings/gil.hpp"

namespace py = pybind11;

namespace sonnx {
namespace {

// Dropped by steps too, which run without the GIL.
struct Borrowed final : Storage {
  explicit Borrowed(py::object held) : object(held.release()) {}
  ~Borrowed() override {
    const WithGil gil;
    object.dec_ref();
  }
  py::handle object;
};

constexpr size_t kTypeCount = static_cast<size_t>(Type::opaque);

// Made under the GIL and kept for good.
const std::array<py::handle, kTypeCount>& dtypes() {
  static std::array<py::handle, kTypeCount> known;
  if (!known.back()) {
    py::module_::import("ml_dtypes");
    for (size_t i = 0; i < kTypeCount; ++i) known[i] = py::dtype(name_of(static_cast<Type>(i))).release();
  }
  return known;
}

Type type_of(const py::dtype& dtype) {
  const auto& known = dtypes();
  const auto* found = std::find_if(known.begin(), known.end(), [&](py::handle other) { return dtype.is(other); });
  if (found == known.end())
    found = std::find_if(known.begin(), known.end(), [&](py::handle other) { return dtype.equal(other); });
  return static_cast<Type>(found - known.begin());
}

bool is_aligned(const py::array& array) {
  auto bits = reinterpret_cast<uintptr_t>(array.data());
  for (int i = 0; i < array.ndim(); ++i) bits |= static_cast<uintptr_t>(array.strides(i));
  return bits % array.itemsize() == 0;
}

}  // namespace

Tensor tensor_from(const py::object& given) {
  Tensor tensor;
  if (py::isinstance<py::array>(given)) {
    auto array = py::reinterpret_borrow<py::array>(given);
    const Type type = type_of(array.dtype());
    if (type != Type::opaque && array.ndim() <= Dims::kMost) {
      if (!is_aligned(array)) array = py::module_::import("numpy").attr("array")(array);
      tensor.type = type;
      for (int i = 0; i < array.ndim(); ++i) {
        tensor.shape.push(array.shape(i));
        tensor.strides.push(array.shape(i) > 1 ? array.strides(i) / size_of(type) : 1);
      }
      dense_strides(tensor.shape, Dims::counting(tensor.rank()));  // checks the sizes
      tensor.data = static_cast<char*>(const_cast<void*>(array.data()));
      tensor.storage = std::make_shared<Borrowed>(array);
      return tensor;
    }
  }
  tensor.storage = std::make_shared<Borrowed>(given);
  return tensor;
}

py::object object_from(const Tensor& tensor) {
  if (tensor.type == Type::opaque)
    return py::reinterpret_borrow<py::object>(static_cast<const Borrowed&>(*tensor.storage).object);
  std::vector<py::ssize_t> shape(tensor.shape.begin(), tensor.shape.end()),
      strides(tensor.strides.begin(), tensor.strides.end());
  for (py::ssize_t& stride : strides) stride *= size_of(tensor.type);
  using Share = std::shared_ptr<Storage>;
  const py::capsule owner(new Share(tensor.storage), [](void* share) { delete static_cast<Share*>(share); });
  const auto dtype = py::reinterpret_borrow<py::dtype>(dtypes()[static_cast<size_t>(tensor.type)]);
  return py::array(dtype, std::move(shape), std::move(strides), tensor.data, owner);
}

}  // namespace sonnx
