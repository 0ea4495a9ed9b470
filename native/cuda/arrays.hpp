// DLPack capsules in and out.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/dlpack.hpp"

namespace sonnx::cuda {

// Another library's array, which it gets back when this is destroyed.
class Borrowed {
 public:
  // `produce` gives the capsule. It is called with `device` current, which PyTorch and CuPy need.
  Borrowed(int device, const pybind11::function& produce);

  const dlpack::Tensor& tensor() const { return *tensor_; }
  bool is_padded() const { return is_padded_; }
  int device() const { return device_; }
  int64_t count() const { return count_; }
  std::vector<int64_t> shape() const { return {tensor_->shape, tensor_->shape + tensor_->rank}; }

 private:
  std::shared_ptr<void> owner_;
  const dlpack::Tensor* tensor_ = nullptr;
  bool is_padded_ = false;
  int device_;
  int64_t count_ = 1;
};

// An array as kernels want it: dense, and starting on a vector. It is copied only if it is not so already.
class Dense {
 public:
  explicit Dense(const Borrowed& array);
  const void* data() const { return data_; }

 private:
  std::optional<Memory> copy_;
  const void* data_;
};

// Of a row-major array at the start of `memory`. Without `flags` it is a legacy capsule.
pybind11::capsule capsule_of(const std::shared_ptr<Memory>& memory, std::vector<int64_t> shape, uint8_t code,
                             uint8_t bits, std::optional<uint64_t> flags);

// The last reference may go in any thread. It waits for the device, whose queued work may need the GIL.
std::shared_ptr<Memory> new_result(int64_t bytes);

}  // namespace sonnx::cuda
