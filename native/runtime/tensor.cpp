#include "runtime/tensor.hpp"

#include <array>
#include <cstdlib>

namespace sonnx {
namespace {

// NumPy's names, in the order of `Type`.
constexpr std::array kTypeNames{"float32",       "float16",        "bfloat16", "float8_e4m3fn", "float8_e5m2",
                                "float4_e2m1fn", "float8_e8m0fnu", "bool",     "int4",          "uint4",
                                "int8",          "uint8",          "int16",    "uint16",        "int32",
                                "int64",         "float64",        "uint32",   "uint64",        "object"};

}  // namespace

Type type_named(const std::string& name) {
  const auto* found = std::find(kTypeNames.begin(), kTypeNames.end(), name);
  return found == kTypeNames.end() ? Type::opaque : static_cast<Type>(found - kTypeNames.begin());
}

const char* name_of(Type type) { return kTypeNames[static_cast<size_t>(type)]; }

Dims Dims::filled(int count, int64_t value) {
  Dims dims;
  for (int i = 0; i < count; ++i) dims.push(value);
  return dims;
}

Dims Dims::counting(int count) {
  Dims dims;
  for (int i = 0; i < count; ++i) dims.push(i);
  return dims;
}

Dims Dims::part(int first, int last) const {
  Dims dims;
  for (int i = first; i < last; ++i) dims.push(values_[i]);
  return dims;
}

Dims Dims::operator+(const Dims& tail) const {
  Dims dims = *this;
  for (const int64_t value : tail) dims.push(value);
  return dims;
}

Dims Dims::in_order(const Dims& order) const {
  Dims dims;
  for (const int64_t i : order) dims.push(values_[i]);
  return dims;
}

int64_t Dims::product() const {
  int64_t total = 1;
  for (const int64_t value : *this) total = times(total, value);
  return total;
}

Dims dense_strides(const Dims& shape, const Dims& order) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    require(shape[order[i]] >= 0, "sizes that are not negative");
    strides[order[i]] = stride;
    stride = times(stride, std::max<int64_t>(shape[order[i]], 1));
  }
  return strides;
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Dims shape = a;
  for (int i = -b.size(); i < 0; ++i) {
    require(a[i] == b[i] || a[i] == 1 || b[i] == 1, "shapes that broadcast");
    if (a[i] == 1) shape[i] = b[i];
  }
  return shape;
}

int64_t offset_of(int64_t index, const Dims& shape, const Dims& strides) {
  int64_t offset = 0;
  for (int i = shape.size() - 1; i >= 0 && index; index /= shape[i--]) offset += index % shape[i] * strides[i];
  return offset;
}

bool Tensor::is_dense() const {
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; expected *= shape[i--]) {
    if (shape[i] != 1 && strides[i] != expected) return count() == 0;
  }
  return true;
}

Dims Tensor::memory_order() const {
  Dims order = Dims::counting(rank());
  const auto moves = [&](int64_t axis) { return shape[axis] > 1 && strides[axis] != 0; };
  for (int i = 0; i < rank(); ++i) {
    for (int j = i + 1; j < rank() && moves(order[i]); ++j) {
      if (moves(order[j]) && std::abs(strides[order[j]]) > std::abs(strides[order[i]])) std::swap(order[i], order[j]);
    }
  }
  return order;
}

int Tensor::axis(int64_t given) const {
  require(given >= -rank() && given < rank(), "an axis within the rank");
  return static_cast<int>(given < 0 ? given + rank() : given);
}

int64_t Tensor::integer(int64_t offset) const {
  switch (type) {
    case Type::i64: return as<int64_t>()[offset];
    case Type::i32: return as<int32_t>()[offset];
    case Type::i8: return as<int8_t>()[offset];
    case Type::u8: return as<uint8_t>()[offset];
    case Type::boolean: return as<uint8_t>()[offset] != 0;
    default: throw Unsupported("expected integers");
  }
}

Dims Tensor::integers() const {
  require(rank() <= 1, "a list of integers");
  Dims values;
  for (int64_t i = 0; i < count(); ++i) values.push(integer(rank() ? i * strides[0] : 0));
  return values;
}

Tensor Tensor::permuted(const Dims& order) const {
  const Dims all = Dims::counting(rank());
  require(std::is_permutation(order.begin(), order.end(), all.begin(), all.end()), "a permutation of the axes");
  return {type, shape.in_order(order), strides.in_order(order), data, storage};
}

Tensor Tensor::broadcast(const Dims& to) const {
  require(to.size() >= rank(), "shapes that broadcast");
  Tensor view{type, to, Dims::filled(to.size(), 0), data, storage};
  for (int i = -rank(); i < 0; ++i) {
    require(shape[i] == to[i] || shape[i] == 1, "shapes that broadcast");
    if (shape[i] == to[i]) view.strides[i] = strides[i];
  }
  return view;
}

Tensor Tensor::sliced(int axis, int64_t first, int64_t count, int64_t step) const {
  Tensor view = *this;
  view.shape[axis] = count;
  if (count > 0) view.data = at(first * strides[axis]);
  if (count > 1) view.strides[axis] *= step;
  return view;
}

bool Tensor::reshape_in_place(const Dims& to) {
  Dims found = dense_strides(to, Dims::counting(to.size()));
  require(to.product() == count(), "a shape with the same number of elements");
  // Each run of old axes that is contiguous in itself must cover a whole number of new axes.
  int next = to.size() - 1;
  for (int i = rank() - 1; i >= 0 && count() > 0; --i) {
    if (shape[i] == 1) continue;
    const int64_t stride = strides[i];
    int64_t run = shape[i], covered = 1;
    while (i > 0 && (shape[i - 1] == 1 || strides[i - 1] == run * stride)) run *= shape[--i];
    for (; next >= 0 && covered < run; covered *= to[next--]) found[next] = covered * stride;
    if (covered != run) return false;
  }
  shape = to;
  strides = found;
  return true;
}

}  // namespace sonnx
