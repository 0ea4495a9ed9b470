// Sixteen levels between the least and the greatest value.
#include <cstring>

#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

// Unsigned keys in the order of the floats, with NaNs beyond the infinities.
__device__ uint32_t key_of(uint32_t bits) { return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000); }

float float_of(uint32_t key) {
  const uint32_t bits = key >> 31 ? key ^ 0x80000000 : ~key;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

constexpr int kVectorsOfThread = 32;

// found = {~least key, greatest key}, so that both start at 0 and grow.
__global__ void min_max_kernel(Units<Words<4>> source, uint32_t* found) {
  uint32_t least = UINT32_MAX, greatest = 0;
  const auto take = [&](uint32_t bits) {
    least = min(least, key_of(bits));
    greatest = max(greatest, key_of(bits));
  };
  const int64_t first = int64_t{blockIdx.x} * kVectorsOfThread * kThreads;
  if (blockIdx.x + 1 == gridDim.x) {
#pragma unroll 16
    for (int64_t i = 4 * first + threadIdx.x; i < source.bytes / 4; i += kThreads)
      take(static_cast<const uint32_t*>(source.data)[i]);
  } else {
#pragma unroll 8
    for (int j = 0; j < kVectorsOfThread; ++j) {
      const Words<4> x = source.whole(first + j * kThreads + threadIdx.x);
      for (const uint32_t bits : x.at) take(bits);
    }
  }
  for (int distance = kWarp / 2; distance; distance /= 2) {
    least = min(least, __shfl_xor_sync(~0U, least, distance));
    greatest = max(greatest, __shfl_xor_sync(~0U, greatest, distance));
  }
  if (threadIdx.x % kWarp < 2) atomicMax(found + threadIdx.x % 2, threadIdx.x % 2 ? greatest : ~least);
}

// The first code is in the top four bits. Each operation rounds on its own, as on the CPU.
struct PackRange {
  using Out = uint64_t;
  float lowest, range;
  __device__ Out operator()(const Words<16>& x) const {
    uint64_t codes = 0;
#pragma unroll
    for (const uint32_t bits : x.at)
      codes = codes << 4 | __float2uint_rz(__fdiv_rn(__fmul_rn(__fsub_rn(__uint_as_float(bits), lowest), 15), range));
    return codes;
  }
};

}  // namespace

MinMax min_max(const void* from, int64_t count) {
  if (!count) return {};
  uint32_t keys[2];
  const Memory found(sizeof keys);
  const Units<Words<4>> source{from, 4 * count};
  check(cudaMemsetAsync(found.data(), 0, sizeof keys, cudaStreamLegacy));
  launch(min_max_kernel, divide_up(source.count(), kVectorsOfThread * kThreads), source,
         static_cast<uint32_t*>(found.data()));
  check(cudaMemcpy(keys, found.data(), sizeof keys, cudaMemcpyDeviceToHost));
  return {float_of(~keys[0]), float_of(keys[1])};
}

void pack_range(const void* from, int64_t count, float lowest, float range, void* to) {
  Units<Words<16>> source{from, 4 * count};
  std::memcpy(&source.padding, &lowest, sizeof lowest);  // whose code is 0
  map<1>(source, PackRange{lowest, range}, to);
}

}  // namespace sonnx::cuda
