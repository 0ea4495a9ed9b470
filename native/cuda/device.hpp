// Errors, the current device, and device memory. All work goes to the legacy default stream.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>

namespace sonnx::cuda {

struct CudaError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

void check(cudaError_t status);

// Makes a device the current one for a while.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int device_, previous_ = 0;
};

// A block on the current device. It is padded to whole vectors, so that kernels need not store a part of one.
class Memory {
 public:
  explicit Memory(int64_t bytes);
  Memory(const Memory&) = delete;
  ~Memory();

  void* data() const { return data_; }
  int64_t size() const { return size_; }
  int device() const { return device_; }
  // From now on, streams that we know nothing of may use it.
  void share() { shared_ = true; }

 private:
  void* data_ = nullptr;
  int64_t size_;
  int device_ = 0;
  std::atomic<bool> shared_ = false;
};

}  // namespace sonnx::cuda
