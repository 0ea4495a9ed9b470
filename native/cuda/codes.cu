// ONNX's order for 4-bit and 2-bit codes: the first in a byte's lowest bits.
#include "cuda/map.cuh"

namespace sonnx::cuda {
namespace {

struct PackFourBits {
  using Out = Words<2>;
  __device__ Out operator()(Words<4> x) const {
    for (uint32_t& word : x.at) word = (word & 0x000F000F) | (word >> 4 & 0x00F000F0);
    return {{__byte_perm(x.at[0], x.at[1], 0x6420), __byte_perm(x.at[2], x.at[3], 0x6420)}};
  }
};

// The product brings the four codes of a word together in its top byte.
struct PackTwoBits {
  using Out = uint32_t;
  __device__ Out operator()(const Words<4>& x) const {
    uint32_t bytes = 0;
    for (int j = 0; j < 4; ++j) bytes |= (x.at[j] & 0x03030303) * 0x01041040 >> 24 << 8 * j;
    return bytes;
  }
};

struct UnpackFourBits {
  using Out = Words<4>;
  __device__ Out operator()(const Words<2>& x) const {
    Out y;
    for (int j = 0; j < 4; ++j)
      y.at[j] = __byte_perm(x.at[j / 2], x.at[j / 2] >> 4, j % 2 ? 0x7362 : 0x5140) & 0x0F0F0F0F;
    return y;
  }
};

struct UnpackTwoBits {
  using Out = Words<4>;
  __device__ Out operator()(uint32_t x) const {
    Out y;
    for (int j = 0; j < 4; ++j) {
      const uint32_t byte = x >> 8 * j & 255, pairs = byte | byte << 12;
      y.at[j] = (pairs | pairs << 6) & 0x03030303;
    }
    return y;
  }
};

}  // namespace

void pack_codes(const void* from, int64_t count, int bits, void* to) {
  const Units<Words<4>> codes{from, count};
  bits == 4 ? map(codes, PackFourBits{}, to) : map(codes, PackTwoBits{}, to);
}

void unpack_codes(const void* from, int64_t count, int bits, void* to) {
  if (bits == 4) return map(Units<Words<2>>{from, count}, UnpackFourBits{}, to);
  map(Units<uint32_t>{from, count}, UnpackTwoBits{}, to);
}

}  // namespace sonnx::cuda
