#include "runtime/context.hpp"

#include <cstring>
#include <utility>

#include "runtime/tiling.hpp"

namespace sonnx {
namespace {

constexpr int64_t kPartSize = 4096;

template <class Word> void copy_part(const Tiling& tiling, int64_t index, const Tensor& from, const Tensor& to) {
  const Tiling::Part part = tiling.part(index);
  const Word* source = from.as<Word>() + tiling.offset(part, 0);
  Word* target = to.as<Word>() + tiling.offset(part, 1);
  const int64_t from_row = tiling.row_stride(0), to_row = tiling.row_stride(1);
  const int64_t from_step = tiling.stride(0), to_step = tiling.stride(1);
  if (part.columns < 8) {
    for (int64_t c = 0; c < part.columns; ++c) {
      for (int64_t r = 0; r < part.rows; ++r) target[r * to_row + c * to_step] = source[r * from_row + c * from_step];
    }
    return;
  }
  for (int64_t r = 0; r < part.rows; ++r, source += from_row, target += to_row) {
    if (from_step == 1 && to_step == 1) {
      std::memcpy(target, source, part.columns * sizeof(Word));
    } else {
      for (int64_t c = 0; c < part.columns; ++c) target[c * to_step] = source[c * from_step];
    }
  }
}

// The length of the innermost axes of `x` that are also evenly spaced in `other`. It takes them out of `rest`.
int64_t contiguous_run(const Tensor& x, const Tensor& other, Dims& rest, int64_t& other_stride) {
  const Dims order = x.memory_order();
  int64_t run = 1;
  for (int i = x.rank() - 1; i >= 0; --i) {
    const int64_t axis = order[i];
    if (rest[axis] == 1) continue;
    if (x.strides[axis] != run || (run > 1 && other.strides[axis] != run * other_stride)) break;
    if (run == 1) other_stride = other.strides[axis];
    run *= std::exchange(rest[axis], 1);
  }
  return run;
}

// Where the two are contiguous along different axes, as between channels first and last.
bool copy_transposing(Context& context, const Tensor& from, const Tensor& to) {
  constexpr int64_t kSide = Transpose::kSide, kShortest = 8;
  const int size = size_of(to.type);
  if ((size != 1 && size != 4) || to.count() < kSide * kShortest) return false;
  Dims rest = to.shape;
  int64_t from_stride = 0, to_stride = 0;
  const int64_t rows = contiguous_run(to, from, rest, from_stride), columns = contiguous_run(from, to, rest, to_stride);
  if (rows < kShortest || columns < kShortest) return false;
  const int64_t down = divide_up(rows, kSide), across = divide_up(columns, kSide);
  context.each(rest.product() * down * across, kSide * kSide, [&](int64_t i, int) {
    const int64_t matrix = i / (down * across), r = i % down * kSide, c = i / down % across * kSide;
    const Transpose block{from.at(offset_of(matrix, rest, from.strides) + r * from_stride + c),
                          to.at(offset_of(matrix, rest, to.strides) + c * to_stride + r),
                          std::min(kSide, rows - r),
                          std::min(kSide, columns - c),
                          from_stride,
                          to_stride};
    (size == 1 ? context.kernels.transpose_bytes : context.kernels.transpose_words)(block);
  });
  return true;
}

}  // namespace

Tensor Context::allocate(Type type, const Dims& shape, const Dims& order) {
  require(type != Type::opaque, "a tensor of numbers");
  Tensor tensor{type, shape, dense_strides(shape, order), nullptr, nullptr};
  tensor.storage = arena_.take(times(tensor.count(), size_of(type)), tensor.data);
  return tensor;
}

Scratch Context::scratch(int64_t floats) {
  const int64_t each = round_up(floats, 32);
  return {allocate(Type::f32, {pool.size(), each}), each};
}

void Context::copy(const Tensor& from, const Tensor& to) {
  require(from.type == to.type && from.shape == to.shape, "tensors of one type and shape");
  if (copy_transposing(*this, from, to)) return;
  const Tiling tiling(to.shape, to.memory_order(), {&from.strides, &to.strides}, kPartSize);
  each(tiling.count(), tiling.part_size(), [&](int64_t i, int) {
    switch (size_of(to.type)) {
      case 1: return copy_part<uint8_t>(tiling, i, from, to);
      case 2: return copy_part<uint16_t>(tiling, i, from, to);
      case 4: return copy_part<uint32_t>(tiling, i, from, to);
      default: return copy_part<uint64_t>(tiling, i, from, to);
    }
  });
}

Tensor Context::copied(const Tensor& from) {
  Tensor to = allocate(from.type, from.shape);
  copy(from, to);
  return to;
}

Tensor Context::reshaped(Tensor from, const Dims& shape) {
  if (from.reshape_in_place(shape)) return from;
  Tensor to = copied(from);
  to.reshape_in_place(shape);
  return to;
}

Tensor Context::floats(const Tensor& from) {
  if (from.type == Type::f32) return from;
  require(widens(from.type), "a type that converts to float32");
  const Dims order = from.memory_order();
  Tensor to = allocate(Type::f32, from.shape, order);
  const Tiling tiling(to.shape, order, {&from.strides, &to.strides}, kPartSize);
  each(tiling.count(), tiling.part_size(), [&](int64_t i, int) {
    const Tiling::Part part = tiling.part(i);
    kernels.widen(from.at(tiling.offset(part, 0)), from.type, part.rows, tiling.row_stride(0), part.columns,
                  tiling.stride(0), to.as<float>() + tiling.offset(part, 1));
  });
  return to;
}

Tensor Context::float_rows(const Tensor& from) {
  require(from.rank() > 0, "at least one axis");
  const Tensor wide = floats(from);
  return wide.strides[-1] == 1 || wide.shape[-1] <= 1 ? wide : copied(wide);
}

Tensor Context::narrowed(const Tensor& from, Type type) {
  if (type == Type::f32) return from;
  Tensor to = allocate(type, from.shape, from.memory_order());
  ranges(from.count(), 1, [&](int64_t first, int64_t last, int) {
    kernels.narrow(from.as<float>() + first, last - first, type, to.at(first));
  });
  return to;
}

}  // namespace sonnx
