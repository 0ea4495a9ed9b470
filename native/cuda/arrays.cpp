#include "cuda/arrays.hpp"

#include "cuda/kernels.hpp"
#include "runtime/tensor.hpp"

namespace py = pybind11;

namespace sonnx::cuda {
namespace {

// Takes over a capsule of this kind.
template <class Managed> std::shared_ptr<Managed> consumed(const py::object& capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), Managed::kName)) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return {managed, [](Managed* done) {
            if (done->deleter) done->deleter(done);
          }};
}

std::vector<int64_t> row_major_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size());
  uint64_t stride = 1;
  for (size_t k = shape.size(); k--; stride *= std::max<int64_t>(shape[k], 1)) strides[k] = stride;
  return strides;
}

template <class Managed> struct Exported {
  Managed managed;
  std::shared_ptr<Memory> memory;
  std::vector<int64_t> shape, strides;
};

template <class Managed>
py::capsule exported(Managed managed, const std::shared_ptr<Memory>& memory, const std::vector<int64_t>& shape) {
  auto owner = std::make_unique<Exported<Managed>>(Exported<Managed>{managed, memory, shape, row_major_strides(shape)});
  owner->managed.tensor.shape = owner->shape.data();
  owner->managed.tensor.strides = owner->strides.data();
  owner->managed.context = owner.get();
  owner->managed.deleter = [](Managed* done) { delete static_cast<Exported<Managed>*>(done->context); };
  py::capsule capsule(&owner->managed, Managed::kName, [](PyObject* dropped) {
    if (!PyCapsule_IsValid(dropped, Managed::kName)) return;  // a consumer has renamed it, and owns it
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dropped, Managed::kName));
    unused->deleter(unused);
  });
  static_cast<void>(owner.release());
  return capsule;
}

}  // namespace

Borrowed::Borrowed(int device, const py::function& produce) : device_(device) {
  const DeviceGuard guard(device);
  const py::object capsule = produce();
  if (const auto versioned = consumed<dlpack::Versioned>(capsule)) {
    require(versioned->major == 1, "version 1 of DLPack");
    owner_ = versioned;
    tensor_ = &versioned->tensor;
    is_padded_ = versioned->flags & dlpack::kIsPadded;
  } else {
    const auto legacy = consumed<dlpack::Legacy>(capsule);
    require(legacy != nullptr, "an unused DLPack capsule from __dlpack__");
    owner_ = legacy;
    tensor_ = &legacy->tensor;
  }
  require(tensor_->device_type == dlpack::kCudaManaged ||
              (tensor_->device_type == dlpack::kCuda && tensor_->device == device),
          "a capsule on the device that __dlpack_device__ names");
  require(tensor_->rank >= 0, "a rank that is not negative");
  for (const int64_t size : shape()) {
    require(size >= 0, "sizes that are not negative");
    count_ = times(count_, size);
  }
}

Dense::Dense(const Borrowed& array) {
  const dlpack::Tensor& tensor = array.tensor();
  const int width = static_cast<int>(divide_up(tensor.bits, 8));
  const std::vector<int64_t> shape = array.shape(), row_major = row_major_strides(shape);
  std::vector<Axis> axes;
  for (int k = 0; k < tensor.rank; ++k) {
    // CuPy divides a negative stride as an unsigned number, which an unsigned product undoes.
    const uint64_t stride = tensor.strides ? tensor.strides[k] : row_major[k];
    axes.push_back({shape[k], static_cast<int64_t>(stride * width)});
  }
  data_ = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  if (!array.count() || (merged_bytes(axes, width).size() == 1 && reinterpret_cast<uintptr_t>(data_) % kVector == 0))
    return;
  gather(data_, axes, width, copy_.emplace(array.count() * width).data());
  data_ = copy_->data();
}

py::capsule capsule_of(const std::shared_ptr<Memory>& memory, std::vector<int64_t> shape, uint8_t code, uint8_t bits,
                       std::optional<uint64_t> flags) {
  memory->share();
  const auto rank = static_cast<int32_t>(shape.size());
  const dlpack::Tensor tensor{
      memory->data(), dlpack::kCuda, memory->device(), rank, code, bits, 1, nullptr, nullptr, 0};
  if (!flags) return exported(dlpack::Legacy{tensor, nullptr, nullptr}, memory, shape);
  return exported(dlpack::Versioned{1, 1, nullptr, nullptr, *flags, tensor}, memory, shape);
}

std::shared_ptr<Memory> new_result(int64_t bytes) {
  return {new Memory(bytes), [](const Memory* memory) {
            std::optional<py::gil_scoped_release> released;
            if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
            delete memory;
          }};
}

}  // namespace sonnx::cuda
