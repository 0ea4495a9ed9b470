// Bit packing. Loops over whole words are left to the compiler, which vectorises them for each target.
#include "kernels/kernels.hpp"
#include "simd/convert.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

// The sign bits of 16 elements, of which `count` exist.
template <Type T> SONNX_INLINE uint16_t sixteen_signs(const char* from, int count) {
  uint32_t bits = 0;
  unroll<16 / kLanes>(SONNX_EACH(v) {
    const int first = v * kLanes;
    if (first >= count) return;
    bits |= sign_mask(load_some_as<T>(from + int64_t{first} * size_of(T), count - first) >= 0) << first;
  });
  return static_cast<uint16_t>(bits);
}

void pack_signs(const char* from, Type type, int64_t count, uint8_t* to) {
  with_type<Type::f32, Type::f16, Type::bf16, Type::i8>(type, [=](auto known) {
    constexpr Type kType = decltype(known)::value;
    int64_t i = 0;
    for (; kType == Type::i8 && i + 64 <= count; i += 64) {
      uint8_t signs[64];
      // Shifts bring the eight sign bits of a word together in its low byte.
      for (int64_t j = i; j < i + 64; ++j) {
        uint64_t bits = ~load<uint64_t>(from + 8 * j) >> 7 & 0x0101010101010101U;
        bits |= bits >> 7;
        bits |= bits >> 14;
        signs[j - i] = static_cast<uint8_t>(bits | bits >> 28);
      }
      std::memcpy(to + i, signs, sizeof signs);
    }
    for (; i + 2 <= count; i += 2) store(to + i, sixteen_signs<kType>(from + 8 * i * size_of(kType), 16));
    if (i < count) to[i] = static_cast<uint8_t>(sixteen_signs<kType>(from + 8 * i * size_of(kType), 8));
  });
}

void unpack_signs(const uint8_t* from, int64_t count, float scale, float* to) {
  const I32 lane_bit = splat(1) << lane_numbers();
  for (int64_t i = 0; i < count; i += 2) {
    const int32_t bits = i + 1 < count ? load<uint16_t>(from + i) : from[i];
    unroll<16 / kLanes>(SONNX_EACH(v) {
      const int64_t at = 8 * i + v * kLanes;
      if (at >= 8 * count) return;
      store_some(to + at, (splat(bits >> (v * kLanes)) & lane_bit) != 0 ? splat(scale) : splat(-scale), 8 * count - at);
    });
  }
}

void pack_codes(const uint8_t* __restrict from, int bits, int64_t count, uint8_t* __restrict to) {
  if (bits == 4) {
    for (int64_t i = 0; i < count; ++i) {
      const auto two = static_cast<uint16_t>(load<uint16_t>(from + 2 * i) & 0x0F0F);
      to[i] = static_cast<uint8_t>(two | two >> 4);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t four = load<uint32_t>(from + 4 * i) & 0x03030303U, pairs = four | four >> 6;
      to[i] = static_cast<uint8_t>(pairs | pairs >> 12);
    }
  }
}

void unpack_codes(const uint8_t* __restrict from, int bits, int64_t count, uint8_t* __restrict to) {
  if (bits == 4) {
    for (int64_t i = 0; i < count; ++i) store(to + 2 * i, static_cast<uint16_t>((from[i] | from[i] << 4) & 0x0F0F));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t byte = from[i], pairs = byte | byte << 12;
      store(to + 4 * i, (pairs | pairs << 6) & 0x03030303U);
    }
  }
}

void pack_pairs(const int32_t* __restrict high, const int32_t* __restrict low, int64_t count, uint8_t* __restrict to) {
  const auto pair = [](uint32_t a, uint32_t b) { return static_cast<uint8_t>(a << 4 | (b & 15)); };
  if (low) {
    for (int64_t i = 0; i < count; ++i) to[i] = pair(high[i], low[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = pair(high[2 * i], high[2 * i + 1]);
  }
}

template <class Out, class Value>
void unpack_pairs_as(const uint8_t* __restrict from, int64_t count, Value value, Out* __restrict high,
                     Out* __restrict low) {
  if (low) {
    for (int64_t i = 0; i < count; ++i) {
      high[i] = value(from[i] >> 4);
      low[i] = value(from[i] & 15);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      high[2 * i] = value(from[i] >> 4);
      high[2 * i + 1] = value(from[i] & 15);
    }
  }
}

void unpack_pairs(const uint8_t* from, int64_t count, bool is_signed, const float* scale, void* high, void* low) {
  const auto whole = [flip = is_signed ? 8 : 0](int32_t nibble) { return (nibble ^ flip) - flip; };
  if (!scale) return unpack_pairs_as(from, count, whole, static_cast<int32_t*>(high), static_cast<int32_t*>(low));
  const auto scaled = [whole, factor = *scale](int32_t nibble) { return static_cast<float>(whole(nibble)) * factor; };
  unpack_pairs_as(from, count, scaled, static_cast<float*>(high), static_cast<float*>(low));
}

// Sixteen codes to a 64-bit word, the first in its top four bits.
void pack_range(const float* from, int64_t count, float lowest, float range, uint8_t* to) {
  constexpr int64_t kBatch = 256;
  for (int64_t first = 0; first < count; first += kBatch) {
    const int64_t bytes = least(kBatch, count - first);
    uint8_t codes[2 * kBatch], pairs[kBatch];
    for (int64_t i = 0; i < 2 * bytes; i += kLanes) {
      fetch_ahead<sizeof(F32)>(from + 2 * first + i);
      store_8(codes + i, to_int((load(from + 2 * first + i) - lowest) * 15 / range));
    }
    for (int64_t i = 0; i < bytes; ++i) pairs[i] = static_cast<uint8_t>(codes[2 * i] << 4 | codes[2 * i + 1]);
    for (int64_t i = 0; i < bytes; i += 8) store(to + first + i, __builtin_bswap64(load<uint64_t>(pairs + i)));
  }
}

}  // namespace

void add_bits(Kernels& kernels) {
  kernels.pack_signs = pack_signs;
  kernels.unpack_signs = unpack_signs;
  kernels.pack_codes = pack_codes;
  kernels.unpack_codes = unpack_codes;
  kernels.pack_pairs = pack_pairs;
  kernels.unpack_pairs = unpack_pairs;
  kernels.pack_range = pack_range;
}

}  // namespace sonnx::SONNX_TARGET
