// Strided tensors. Transposing, slicing and broadcasting change only the strides, and so does the choice
// of a layout: a convolution's output has the shape NCHW and the strides of NHWC.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/types.hpp"

namespace sonnx {

// Arguments that native code will not take, whether they are wrong or only unusual.
struct Unsupported : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

inline void require(bool holds, const char* expected) {
  if (!holds) throw Unsupported(std::string("expected ") + expected);
}

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// No size may reach this, so that sums and small multiples of sizes cannot overflow.
constexpr int64_t kTooLarge = int64_t{1} << 48;

inline int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product) && product < kTooLarge && product > -kTooLarge,
          "a size that fits in memory");
  return product;
}

// An index that may count from the end, counted from the start.
inline int64_t checked_index(int64_t index, int64_t size) {
  require(index >= -size && index < size, "indices within the axis");
  return index < 0 ? index + size : index;
}

class Dims {
 public:
  static constexpr int kMost = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) push(value);
  }
  static Dims filled(int count, int64_t value);
  static Dims counting(int count);

  int size() const { return size_; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  // Negative positions count from the end.
  int64_t& operator[](int64_t i) { return values_[i < 0 ? i + size_ : i]; }
  int64_t operator[](int64_t i) const { return values_[i < 0 ? i + size_ : i]; }
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  void push(int64_t value) {
    require(size_ < kMost, "at most 8 axes");
    values_[size_++] = value;
  }
  Dims part(int first, int last) const;
  Dims operator+(const Dims& tail) const;
  Dims in_order(const Dims& order) const;
  int64_t product() const;

 private:
  int64_t values_[kMost] = {};
  int size_ = 0;
};

// Whatever keeps a tensor's memory alive.
struct Storage {
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;
  size_t own_bytes = 0;      // 0 for memory that is somebody else's
  bool is_narrowed = false;  // float16 in place of the graph's float32, in a `KvCache`
};

struct Tensor {
  Type type = Type::opaque;
  Dims shape, strides;  // in elements
  char* data = nullptr;
  std::shared_ptr<Storage> storage;

  int rank() const { return shape.size(); }
  int64_t count() const { return shape.product(); }
  char* at(int64_t offset) const { return data + offset * size_of(type); }
  template <class T> T* as() const { return reinterpret_cast<T*>(data); }

  bool is_narrowed() const { return storage && storage->is_narrowed; }
  Type declared_type() const { return is_narrowed() ? Type::f32 : type; }

  bool is_dense() const;
  // The axes from the outermost in memory to the innermost.
  Dims memory_order() const;
  // Checks an axis, which may count from the end.
  int axis(int64_t given) const;
  // An element of any integer or boolean tensor.
  int64_t integer(int64_t offset) const;
  // The entries of an integer tensor of rank 0 or 1.
  Dims integers() const;

  Tensor permuted(const Dims& order) const;
  Tensor broadcast(const Dims& to) const;
  Tensor sliced(int axis, int64_t first, int64_t count, int64_t step = 1) const;
  // Gives the tensor a shape of the same count, if no copy is needed for that.
  bool reshape_in_place(const Dims& to);
};

Dims broadcast_shapes(const Dims& a, const Dims& b);
Dims dense_strides(const Dims& shape, const Dims& order);
// The offset of the index-th position of `shape`, counting in row-major order.
int64_t offset_of(int64_t index, const Dims& shape, const Dims& strides);
Type type_named(const std::string& name);
const char* name_of(Type type);

inline bool is_float(Type type) { return type <= Type::bf16; }
inline bool is_byte(Type type) { return type == Type::u8 || type == Type::i8; }
inline bool widens(Type type) { return type <= Type::i32; }

}  // namespace sonnx
