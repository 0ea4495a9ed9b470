// One bit for each element: 1 where it is at least 0.
#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

struct FloatSigns {
  using Out = uint8_t;
  __device__ Out operator()(const Words<8>& x) const {
    uint32_t bits = 0;
    for (int j = 0; j < 8; ++j) bits |= uint32_t{__uint_as_float(x.at[j]) >= 0} << j;
    return bits;
  }
};

// Two halves at a time: a sum carries into a half's top bit where its magnitude is above a limit.
struct HalfSigns {
  using Out = uint8_t;
  uint32_t infinity;
  __device__ Out operator()(const Words<4>& x) const {
    uint32_t bits = 0;
    for (int j = 0; j < 4; ++j) {
      const uint32_t size = x.at[j] & 0x7FFF7FFF;
      const uint32_t is_nan = size + (0x7FFF - infinity) * 0x10001, is_negative = x.at[j] & (size + 0x7FFF7FFF);
      bits |= (~(is_nan | is_negative) & 0x80008000) >> (15 - 2 * j);
    }
    return bits | bits >> 15;
  }
};

// The product brings the four sign bits of a word together at its top.
struct ByteSigns {
  using Out = uint16_t;
  __device__ Out operator()(const Words<4>& x) const {
    uint32_t bits = 0;
    for (int j = 0; j < 4; ++j) bits |= (~x.at[j] & 0x80808080) * 0x00204081 >> 28 << 4 * j;
    return bits;
  }
};

struct FourSigns {
  uint32_t bits, scale;
};

// Half a byte to a thread, so that a warp's stores are contiguous.
struct ScaledSigns {
  const uint8_t* bytes;
  const uint32_t* scales;
  int64_t nibbles;
  Divisor row;

  __host__ __device__ int64_t count() const { return nibbles; }
  __device__ FourSigns whole(int64_t i) const {
    return {uint32_t{bytes[i >> 1]} >> 4 * (i & 1), scales[row.quotient(i)]};
  }
  __device__ FourSigns padded(int64_t i) const { return whole(i); }
};

// The sign is flipped as a bit, since a GPU's negation would not keep a NaN's payload.
struct ApplySigns {
  using Out = Words<4>;
  __device__ Out operator()(FourSigns x) const {
    Out y;
    for (int j = 0; j < 4; ++j) y.at[j] = x.scale ^ ~x.bits >> j << 31;
    return y;
  }
};

}  // namespace

void pack_signs(const void* from, Type type, int64_t count, void* to) {
  const int64_t bytes = count * size_of(type);
  if (type == Type::f32) return map<2>(Units<Words<8>>{from, bytes}, FloatSigns{}, to);
  if (type == Type::i8) return map(Units<Words<4>>{from, bytes}, ByteSigns{}, to);
  map(Units<Words<4>>{from, bytes}, HalfSigns{type == Type::f16 ? 0x7C00U : 0x7F80U}, to);
}

void unpack_signs(const void* from, int64_t count, const void* scales, int64_t rows, void* to) {
  if (!count) return;
  const ScaledSigns source{static_cast<const uint8_t*>(from), static_cast<const uint32_t*>(scales), 2 * count,
                           Divisor(2 * count / rows)};
  map(source, ApplySigns{}, to);
}

}  // namespace sonnx::cuda
