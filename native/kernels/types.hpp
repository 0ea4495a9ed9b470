// Element types. Those narrower than a byte take a whole one, as in NumPy.
#pragma once

#include <cstdint>

namespace sonnx {

enum class Type : uint8_t {
  f32,
  f16,
  bf16,
  e4m3,
  e5m2,
  e2m1,
  e8m0,
  boolean,
  i4,
  u4,
  i8,
  u8,
  i16,
  u16,
  i32,  // these convert to float
  i64,
  f64,
  u32,
  u64,
  opaque,  // a Python object that native steps only pass along
};

// value = (byte - zero) * scale
struct Quantization {
  float scale = 1, zero = 0;
};

// Always inlined, like all that kernels share with other code: see simd/vector.hpp.
__attribute__((always_inline)) constexpr int size_of(Type type) {
  switch (type) {
    case Type::f16:
    case Type::bf16:
    case Type::i16:
    case Type::u16: return 2;
    case Type::f32:
    case Type::i32:
    case Type::u32: return 4;
    case Type::i64:
    case Type::f64:
    case Type::u64: return 8;
    default: return 1;
  }
}

}  // namespace sonnx
