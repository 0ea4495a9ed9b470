// The nearest FP4 or FP8 code, saturating.
#include <cuda_fp16.h>

#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

// The method of `small_float_code` in simd/convert.hpp, without the sign.
template <int Width, int Fraction, int Bias, int Top, uint32_t Nan> struct SmallFloat {
  static constexpr int kWidth = Width;
  __device__ static uint32_t code(float x) {
    constexpr uint32_t kLowest = (128U - Bias) << 23;
    const float size = fminf(fabsf(x), Top);
    const uint32_t exponent = max(__float_as_uint(size) & 0x7F800000U, kLowest);
    const uint32_t lifted = exponent + ((23U - Fraction) << 23);
    const uint32_t significand = __float_as_uint(__fadd_rn(size, __uint_as_float(lifted))) - lifted;
    return isnan(x) ? Nan : ((exponent - kLowest) >> (23 - Fraction)) + significand;
  }
};
using E4M3 = SmallFloat<8, 3, 7, 448, 0x7F>;
using E5M2 = SmallFloat<8, 2, 15, 57344, 0x7E>;
using E2M1 = SmallFloat<4, 1, 1, 6, 8>;

__device__ uint32_t low_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// `tops` holds the top byte of each input. Signs come from there, since widening a NaN loses its sign.
template <class Format> __device__ uint32_t four_codes(float a, float b, float c, float d, uint32_t tops) {
  return low_bytes(Format::code(a), Format::code(b), Format::code(c), Format::code(d)) ^
         (tops & 0x80808080) >> (8 - Format::kWidth);
}

template <class Format> struct EncodeFloats {
  using Out = uint32_t;
  __device__ Out operator()(const Words<4>& x) const {
    const auto value = [&](int j) { return __uint_as_float(x.at[j]); };
    return four_codes<Format>(value(0), value(1), value(2), value(3),
                              low_bytes(x.at[0] >> 24, x.at[1] >> 24, x.at[2] >> 24, x.at[3] >> 24));
  }
};

template <class Format, Type kHalf> struct EncodeHalves {
  using Out = Words<2>;
  __device__ static float widened(uint16_t bits) {
    return kHalf == Type::f16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
  }
  __device__ static uint32_t codes(uint32_t a, uint32_t b) {
    return four_codes<Format>(widened(a), widened(a >> 16), widened(b), widened(b >> 16), __byte_perm(a, b, 0x7531));
  }
  __device__ Out operator()(const Words<4>& x) const { return {{codes(x.at[0], x.at[1]), codes(x.at[2], x.at[3])}}; }
};

template <class Format> void encode_as(const void* from, Type type, int64_t count, void* to) {
  const Units<Words<4>> values{from, count * size_of(type)};
  if (type == Type::f32) return map(values, EncodeFloats<Format>{}, to);
  if (type == Type::f16) return map(values, EncodeHalves<Format, Type::f16>{}, to);
  map(values, EncodeHalves<Format, Type::bf16>{}, to);
}

}  // namespace

void encode(const void* from, Type type, int64_t count, Type encoded, void* to) {
  if (encoded == Type::e4m3) return encode_as<E4M3>(from, type, count, to);
  if (encoded == Type::e5m2) return encode_as<E5M2>(from, type, count, to);
  encode_as<E2M1>(from, type, count, to);
}

}  // namespace sonnx::cuda
