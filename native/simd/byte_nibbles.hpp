// Nibble decoding for targets whose widest table lookup is in bytes. Every 4-bit value is exact in
// bfloat16, so two lookups give the two bytes of a float that are not zero.
#pragma once

namespace sonnx::SONNX_TARGET {

class Nibbles {
 public:
  explicit Nibbles(const float* values) {
    uint8_t low[4 * kLanes], high[4 * kLanes];
    for (int i = 0; i < 4 * kLanes; ++i) {
      low[i] = static_cast<uint8_t>(as<uint32_t>(values[i % 16]) >> 16);
      high[i] = static_cast<uint8_t>(as<uint32_t>(values[i % 16]) >> 24);
    }
    low_ = load<I32>(low);
    high_ = load<I32>(high);
  }

  SONNX_INLINE void decode(U32 word, F32 (&out)[8]) const {
    const U32 arranged = low_halves_first(word);  // so that zipping returns each byte to its own lane
    unroll<2>(SONNX_EACH(half) {
      const U32 codes = (arranged >> (4 * half)) & 0x0F0F0F0FU;
      const I32 low = lookup(low_, codes), high = lookup(high_, codes);
      const U32 first = zip_first_bytes(low, high), last = zip_last_bytes(low, high);
      out[4 * half] = as<F32>(first << 16);
      out[4 * half + 1] = as<F32>(first & 0xFFFF0000U);
      out[4 * half + 2] = as<F32>(last << 16);
      out[4 * half + 3] = as<F32>(last & 0xFFFF0000U);
    });
  }

 private:
  I32 low_, high_;
};

}  // namespace sonnx::SONNX_TARGET
