// A strided array, copied into row-major order.
#include <algorithm>
#include <cstdlib>

#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

// From a row-major index to an offset in bytes.
struct Offsets {
  static constexpr int kMost = 64;  // each axis at least doubles the number of elements
  int rank = 0;
  Divisor sizes[kMost];  // from the last axis to the first
  int64_t strides[kMost];

  explicit Offsets(const std::vector<Axis>& axes) {
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis, ++rank) {
      sizes[rank] = Divisor(axis->size);
      strides[rank] = axis->stride;
    }
  }
  __device__ int64_t operator()(int64_t i) const {
    int64_t offset = 0;
    for (int k = 0; k < rank; ++k) offset += sizes[k].split(i) * strides[k];
    return offset;
  }
};

constexpr int kEach = 4;

template <class T>
__global__ void gather_elements(const char* from, const __grid_constant__ Offsets offsets, int64_t count, T* to) {
  const int64_t first = int64_t{blockIdx.x} * kEach * kThreads + threadIdx.x;
  T elements[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j)
    elements[j] = *reinterpret_cast<const T*>(from + offsets(min(first + j * kThreads, count - 1)));
#pragma unroll
  for (int j = 0; j < kEach; ++j)
    if (first + j * kThreads < count) to[first + j * kThreads] = elements[j];
}

// For an array that is densest along an axis other than the last: tiles are read along it, and written along the last.
constexpr int kSide = 64;

struct Transposition {
  Axis dense, last;
  int64_t dense_stride_in_result;
  Offsets from, to;  // of a tile's corner
  Divisor across, down;
};

template <class T> __global__ void gather_tiles(const char* from, const __grid_constant__ Transposition t, char* to) {
  __shared__ T tile[kSide][kSide + 1];
  int64_t rest = blockIdx.x;
  const int64_t column = t.across.split(rest) * kSide, row = t.down.split(rest) * kSide;
  const int rows = min(t.dense.size - row, int64_t{kSide}), columns = min(t.last.size - column, int64_t{kSide});
  const int lane = threadIdx.x % kSide, first = threadIdx.x / kSide;
  from += t.from(rest) + (row + lane) * t.dense.stride + column * t.last.stride;
  to += t.to(rest) + row * t.dense_stride_in_result + (column + lane) * sizeof(T);
#pragma unroll
  for (int j = 0; j < kSide; j += kThreads / kSide)
    if (const int c = first + j; lane < rows && c < columns)
      tile[c][lane] = __ldg(reinterpret_cast<const T*>(from + c * t.last.stride));
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kSide; j += kThreads / kSide)
    if (const int r = first + j; lane < columns && r < rows)
      *reinterpret_cast<T*>(to + r * t.dense_stride_in_result) = tile[lane][r];
}

int64_t count_of(const std::vector<Axis>& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

template <class T> void gather_as(const char* from, const std::vector<Axis>& axes, void* to) {
  const int64_t count = count_of(axes);
  const auto dense = std::min_element(axes.rbegin(), axes.rend(), [](const Axis& a, const Axis& b) {
    return a.stride && (!b.stride || std::abs(a.stride) < std::abs(b.stride));
  });
  if constexpr (sizeof(T) <= 4) {
    if (dense != axes.rbegin() && std::min(dense->size, axes.back().size) >= kSide / 4) {
      std::vector<Axis> others, others_in_result;
      int64_t stride = count * sizeof(T), dense_stride = 0;
      for (const Axis& axis : axes) {
        stride /= axis.size;
        if (&axis == &*dense) dense_stride = stride;
        if (&axis == &*dense || &axis == &axes.back()) continue;
        others.push_back(axis);
        others_in_result.push_back({axis.size, stride});
      }
      const int64_t across = divide_up(axes.back().size, kSide), down = divide_up(dense->size, kSide);
      const Transposition transposition{
          *dense,          axes.back(),  dense_stride, Offsets(others), Offsets(others_in_result),
          Divisor(across), Divisor(down)};
      return launch(gather_tiles<T>, count_of(others) * across * down, from, transposition, static_cast<char*>(to));
    }
  }
  launch(gather_elements<T>, divide_up(count, kEach * kThreads), from, Offsets(axes), count, static_cast<T*>(to));
}

}  // namespace

std::vector<Axis> merged_bytes(std::vector<Axis> axes, int width) {
  axes.push_back({width, 1});
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (axis.size == 1 && &axis != &axes.back()) continue;
    if (!merged.empty() && merged.back().stride == axis.size * axis.stride) {
      merged.back() = {merged.back().size * axis.size, axis.stride};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

void gather(const void* from, const std::vector<Axis>& given, int width, void* to) {
  if (!count_of(given)) return;
  std::vector<Axis> axes = merged_bytes(given, width);
  const int64_t run = axes.back().size;
  if (axes.size() == 1) return check(cudaMemcpyAsync(to, from, run, cudaMemcpyDefault, cudaStreamLegacy));

  // Bytes move in the widest units that the address, the strides and the contiguous runs allow.
  axes.pop_back();
  uint64_t bits = reinterpret_cast<uintptr_t>(from) | run | kVector;
  for (const Axis& axis : axes) bits |= axis.stride;
  const int64_t unit = bits & -bits;
  if (run > unit) axes.push_back({run / unit, unit});
  const auto* bytes = static_cast<const char*>(from);
  switch (unit) {
    case 1: return gather_as<uint8_t>(bytes, axes, to);
    case 2: return gather_as<uint16_t>(bytes, axes, to);
    case 4: return gather_as<uint32_t>(bytes, axes, to);
    case 8: return gather_as<Words<2>>(bytes, axes, to);
    default: return gather_as<Words<4>>(bytes, axes, to);
  }
}

}  // namespace sonnx::cuda
