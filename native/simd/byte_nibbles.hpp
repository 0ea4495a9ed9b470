// Nibble decoding for targets whose widest table lookup is in bytes. The values of int4 and E2M1 are exact in
// bfloat16, so two lookups give the two bytes of a float that are not zero. Those of a codebook take all four.
#pragma once

namespace sonnx::SONNX_TARGET {

class Nibbles {
 public:
  explicit Nibbles(const float* values) {
    uint8_t bytes[4][4 * kLanes];
    for (int i = 0; i < 4 * kLanes; ++i) {
      const auto bits = as<uint32_t>(values[i % 16]);
      for (int b = 0; b < 4; ++b) bytes[b][i] = static_cast<uint8_t>(bits >> 8 * b);
      has_low_bytes_ |= (bits & 0xFFFF) != 0;
    }
    for (int b = 0; b < 4; ++b) tables_[b] = load<I32>(bytes[b]);
  }

  SONNX_INLINE void decode(U32 word, F32 (&out)[8]) const {
    const U32 arranged = low_halves_first(word);  // so that zipping returns each byte to its own lane
    unroll<2>(SONNX_EACH(half) {
      const U32 codes = (arranged >> (4 * half)) & 0x0F0F0F0FU;
      U32 bits[4];
      const I32 low = lookup(tables_[2], codes), high = lookup(tables_[3], codes);
      const U32 first = zip_first_bytes(low, high), last = zip_last_bytes(low, high);
      bits[0] = first << 16;
      bits[1] = first & 0xFFFF0000U;
      bits[2] = last << 16;
      bits[3] = last & 0xFFFF0000U;
      if (__builtin_expect(has_low_bytes_, false)) add_low_bytes(codes, bits);
      unroll<4>(SONNX_EACH(k) { out[4 * half + k] = as<F32>(bits[k]); });
    });
  }

 private:
  SONNX_INLINE void add_low_bytes(U32 codes, U32 (&bits)[4]) const {
    const I32 low = lookup(tables_[0], codes), high = lookup(tables_[1], codes);
    const U32 first = zip_first_bytes(low, high), last = zip_last_bytes(low, high);
    bits[0] |= first & 0xFFFFU;
    bits[1] |= first >> 16;
    bits[2] |= last & 0xFFFFU;
    bits[3] |= last >> 16;
  }

  I32 tables_[4];  // for each byte of a float
  bool has_low_bytes_ = false;
};

}  // namespace sonnx::SONNX_TARGET
