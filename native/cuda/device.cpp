#include "cuda/device.hpp"

#include <map>
#include <mutex>
#include <string>

#include "cuda/kernels.hpp"

namespace sonnx::cuda {
namespace {

// Mapping fresh memory takes longer than any of the kernels, so some freed memory is kept for the next result.
struct Pool {
  cudaMemPool_t handle = nullptr;
  size_t most_unused = 0;
};

Pool new_pool(int device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  Pool pool{nullptr, total / 16};
  check(cudaMemPoolCreate(&pool.handle, &properties));
  uint64_t never = UINT64_MAX;  // this threshold would count live results too, so `trim` does its job
  check(cudaMemPoolSetAttribute(pool.handle, cudaMemPoolAttrReleaseThreshold, &never));
  return pool;
}

Pool pool_of(int device) {
  static std::mutex mutex;
  static auto& pools = *new std::map<int, Pool>;  // results may be dropped after static destructors have run
  const std::lock_guard lock(mutex);
  if (!pools.count(device)) pools[device] = new_pool(device);
  return pools[device];
}

void trim(const Pool& pool) {
  uint64_t used = 0;
  check(cudaMemPoolGetAttribute(pool.handle, cudaMemPoolAttrUsedMemCurrent, &used));
  check(cudaMemPoolTrimTo(pool.handle, used + pool.most_unused));
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  const std::string message = std::string(cudaGetErrorName(status)) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw CudaError(message);
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Memory::Memory(int64_t bytes) : size_(bytes) {
  check(cudaGetDevice(&device_));
  const Pool pool = pool_of(device_);
  const size_t padded = bytes ? (bytes + kVector - 1) / kVector * kVector : kVector;
  try {
    check(cudaMallocFromPoolAsync(&data_, padded, pool.handle, cudaStreamLegacy));
  } catch (const OutOfMemory&) {
    trim(pool);
    throw OutOfMemory("the result is too large to allocate: cuda:" + std::to_string(device_) + " has no " +
                      std::to_string(bytes) + " bytes free");
  }
}

Memory::~Memory() {
  try {
    const DeviceGuard guard(device_);
    // PyTorch and CuPy drop an array while kernels that read it are still queued. cudaFree would wait too.
    if (shared_) check(cudaDeviceSynchronize());
    check(cudaFreeAsync(data_, cudaStreamLegacy));
    check(cudaStreamSynchronize(cudaStreamLegacy));
    trim(pool_of(device_));
  } catch (const std::runtime_error&) {
    // The process is ending, or the device has failed and the next call will say so.
  }
}

}  // namespace sonnx::cuda
