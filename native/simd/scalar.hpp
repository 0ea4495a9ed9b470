// Plain C++, lane by lane, for any CPU.
#pragma once

namespace sonnx::SONNX_TARGET {

constexpr int kVectors = 2, kFloatRows = 4, kIntegerRows = 2, kA8Rows = 2, kDotOffset = 0;

template <class Vector, class Lane> SONNX_INLINE Vector by_lane(Lane lane) {
  return Vector{lane(0), lane(1), lane(2), lane(3)};
}

// The product is exact in double. Rounding the sum twice goes wrong only if the first result lies halfway between two
// floats, or among the subnormal ones.
__attribute__((noinline, const)) inline F32 fma(F32 a, F32 b, F32 c) {
  using F64 = double __attribute__((vector_size(8 * kLanes)));
  using U64 = uint64_t __attribute__((vector_size(8 * kLanes)));
  const F64 sum = __builtin_convertvector(a, F64) * __builtin_convertvector(b, F64) + __builtin_convertvector(c, F64);
  const F32 rounded = __builtin_convertvector(sum, F32);
  const U32 low = __builtin_convertvector(reinterpret_cast<U64>(sum), U32);
  const I32 doubt = ((low & 0x1FFFFFFFU) == 0x10000000U) | ((abs(rounded) <= 0x1p-126F) & (a != 0) & (b != 0));
  if (!as<__int128_t>(doubt)) return rounded;
  return by_lane<F32>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
SONNX_INLINE F32 sqrt(F32 x) {
  return by_lane<F32>([&](int i) { return __builtin_sqrtf(x[i]); });
}
SONNX_INLINE F32 round_even(F32 x) {
  const F32 whole = abs(x) < 0x1p23F ? (abs(x) + 0x1p23F) - 0x1p23F : x;
  return as<F32>(as<U32>(whole) | sign_bit(x));
}
SONNX_INLINE F32 floor(F32 x) { return round_even(x) > x ? round_even(x) - 1 : round_even(x); }
SONNX_INLINE F32 at_least(F32 x, F32 low) { return x < low ? low : x; }
SONNX_INLINE F32 at_most(F32 x, F32 high) { return x > high ? high : x; }

template <class Element> SONNX_INLINE I32 load_widened(const void* p) {
  return by_lane<I32>(
      [&](int i) -> int32_t { return load<Element>(static_cast<const char*>(p) + i * sizeof(Element)); });
}
template <class Element> SONNX_INLINE void store_narrowed(void* p, I32 v) {
  for (int i = 0; i < kLanes; ++i) store(static_cast<char*>(p) + i * sizeof(Element), static_cast<Element>(v[i]));
}

SONNX_INLINE F32 from_half(U32 bits) {
  const U32 shifted = (bits & 0x7FFFU) << 13;
  const U32 finite = as<U32>(as<F32>(shifted) * 0x1p112F);
  return as<F32>((shifted >= 0x0F800000U ? shifted | 0x7F800000U : finite) | (bits & 0x8000U) << 16);
}

SONNX_INLINE I32 load_u8(const void* p) { return load_widened<uint8_t>(p); }
SONNX_INLINE I32 load_i8(const void* p) { return load_widened<int8_t>(p); }
SONNX_INLINE I32 load_u16(const void* p) { return load_widened<uint16_t>(p); }
SONNX_INLINE F32 load_f16(const void* p) { return from_half(as<U32>(load_u16(p))); }
SONNX_INLINE F32 load_e4m3(const void* p) { return from_half(as<U32>(load_i8(p)) << 7 & 0xBFFFU); }
SONNX_INLINE void store_8(void* p, I32 v) { store_narrowed<uint8_t>(p, v); }
SONNX_INLINE void store_16(void* p, I32 v) { store_narrowed<uint16_t>(p, v); }
SONNX_INLINE void store_f16(void* p, F32 v) {
  // Adding a power of two 13 places higher leaves the rounded significand in the low bits.
  const F32 size = at_most(abs(v), splat(65536.0F));
  const U32 exponent = as<U32>(at_least(size, splat(0x1p-14F))) & 0x7F800000U, lifted = exponent + (13U << 23);
  const U32 code = ((exponent - (113U << 23)) >> 13) + (as<U32>(size + as<F32>(lifted)) - lifted);
  store_16(p, as<I32>((v != v ? U32{} + 0x7E00U : code) | sign_bit(v) >> 16));
}
SONNX_INLINE void store_codes(void* p, const F32 (&row)[kVectors], int16_t zero, uint8_t flip) {
  for (int v = 0; v < kVectors; ++v) {
    const F32 code = round_even(row[v]) + static_cast<float>(zero);
    store_8(static_cast<char*>(p) + v * kLanes, to_int(code > 0 ? at_most(code, splat(255.0F)) : F32{}) ^ flip);
  }
}
SONNX_INLINE uint32_t sign_mask(I32 v) { return (v[0] & 1) | (v[1] & 2) | (v[2] & 4) | (v[3] & 8); }

SONNX_INLINE I32 dot4(I32 sum, I32 a, I32 b) {
  unroll<4>(SONNX_EACH(k) { sum += (a >> (8 * k) & 0xFF) * (as<I32>(as<U32>(b) << (24 - 8 * k)) >> 24); });
  return sum;
}
SONNX_INLINE I32 dot4_small(I32 sum, I32 a, I32 b) { return dot4(sum, a, b); }

SONNX_INLINE I32 lookup(I32 table, U32 bytes) {
  uint8_t entries[16], result[16];
  store(entries, table);
  store(result, bytes);
  for (uint8_t& byte : result) byte = entries[byte];
  return load<I32>(result);
}

class Nibbles {
 public:
  explicit Nibbles(const float* values) : values_(values) {}

  SONNX_INLINE void decode(U32 word, F32 (&out)[8]) const {
    unroll<8>(SONNX_EACH(k) {
      out[k] = by_lane<F32>([&](int i) { return values_[word[i] >> (k % 4 * 8 + k / 4 * 4) & 15]; });
    });
  }

 private:
  const float* values_;
};

}  // namespace sonnx::SONNX_TARGET
