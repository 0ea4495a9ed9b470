// The loop of all kernels that read and write in order, and what else kernels share.
#pragma once

#include "cuda/device.hpp"
#include "cuda/kernels.hpp"

namespace sonnx::cuda {

constexpr int kThreads = 256, kWarp = 32;

__host__ __device__ constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, const Arguments&... arguments) {
  if (blocks > INT32_MAX) throw CudaError("the array needs more blocks than a grid has");
  if (blocks) kernel<<<static_cast<unsigned>(blocks), kThreads, 0, cudaStreamLegacy>>>(arguments...);
  check(cudaGetLastError());
}

// Division of numbers below 2^63 by a multiplication, whose estimate is at most 1 too low.
struct Divisor {
  uint64_t value = 1, reciprocal = UINT64_MAX;

  Divisor() = default;
  explicit Divisor(int64_t by) : value(by), reciprocal(UINT64_MAX / by) {}

  __device__ int64_t quotient(uint64_t x) const {
    const uint64_t estimate = __umul64hi(x, reciprocal);
    return estimate + (x - estimate * value >= value);
  }
  // Divides x, and gives the remainder.
  __device__ int64_t split(int64_t& x) const {
    const int64_t whole = x;
    x = quotient(whole);
    return whole - x * value;
  }
};

template <int N> struct alignas(4 * N < kVector ? 4 * N : kVector) Words {
  uint32_t at[N];
};

// An array read in units. The last may reach past its end, and is then filled up with copies of a word.
template <class Unit> struct Units {
  const void* data;
  int64_t bytes;
  uint32_t padding = 0;

  __host__ __device__ int64_t count() const { return divide_up(bytes, sizeof(Unit)); }
  __device__ Unit whole(int64_t i) const { return static_cast<const Unit*>(data)[i]; }
  __device__ Unit padded(int64_t i) const {
    const int64_t first = i * sizeof(Unit), left = bytes - first;
    if (left >= int64_t{sizeof(Unit)}) return whole(i);
    uint8_t octets[sizeof(Unit)];
#pragma unroll
    for (int j = 0; j < int{sizeof(Unit)}; ++j)
      octets[j] = j < left ? static_cast<const uint8_t*>(data)[first + j] : padding >> j % 4 * 8;
    Unit unit;
    memcpy(&unit, octets, sizeof unit);
    return unit;
  }
};

// to[i] = op(unit i). A thread starts all of its `kEach` loads before it uses one.
template <int kEach, class Source, class Op, class Out> __global__ void map_kernel(Source source, Op op, Out* to) {
  const int64_t first = int64_t{blockIdx.x} * kEach * kThreads + threadIdx.x;
  if (blockIdx.x + 1 == gridDim.x) {
    for (int64_t i = first; i < source.count(); i += kThreads) to[i] = op(source.padded(i));
    return;
  }
  decltype(source.whole(0)) units[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j) units[j] = source.whole(first + j * kThreads);
#pragma unroll
  for (int j = 0; j < kEach; ++j) to[first + j * kThreads] = op(units[j]);
}

template <int kEach = 4, class Source, class Op> void map(const Source& source, const Op& op, void* to) {
  using Out = typename Op::Out;
  launch(map_kernel<kEach, Source, Op, Out>, divide_up(source.count(), kEach * kThreads), source, op,
         static_cast<Out*>(to));
}

}  // namespace sonnx::cuda
