// Transposition, a square of registers at a time.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

using Sixteen = uint8_t __attribute__((vector_size(16)));

template <int From, int... I> SONNX_INLINE Sixteen zip_bytes(Sixteen a, Sixteen b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, (From + I / 2 + I % 2 * 16)...);
}

// Whole lines go through buffers, because rows that are a power of two apart push each other out of the cache.
void transpose_bytes(const Transpose& given) {
  constexpr auto kAll = std::make_integer_sequence<int, 16>{};
  const Transpose block = given;
  alignas(64) char before[Transpose::kSide][Transpose::kSide], after[Transpose::kSide][Transpose::kSide];
  const auto copy_line = [](char* to, const char* from, int64_t count) {
    count == Transpose::kSide ? std::memcpy(to, from, Transpose::kSide) : std::memcpy(to, from, count);
  };
  for (int64_t r = 0; r < block.rows; ++r) copy_line(before[r], block.from + r * block.from_stride, block.columns);
  for (int64_t c = 0; c < block.columns; c += 16) {
    for (int64_t r = 0; r < block.rows; r += 16) {
      Sixteen square[16], zipped[16];
      unroll<16>(SONNX_EACH(i) { square[i] = load<Sixteen>(&before[r + i][c]); });
      for (int round = 0; round < 4; ++round) {
        unroll<8>(SONNX_EACH(i) {
          zipped[2 * i] = zip_bytes<0>(square[i], square[i + 8], kAll);
          zipped[2 * i + 1] = zip_bytes<8>(square[i], square[i + 8], kAll);
        });
        unroll<16>(SONNX_EACH(i) { square[i] = zipped[i]; });
      }
      unroll<16>(SONNX_EACH(i) { store(&after[c + i][r], square[i]); });
    }
  }
  for (int64_t c = 0; c < block.columns; ++c) copy_line(block.to + c * block.to_stride, after[c], block.rows);
}

void transpose_words(const Transpose& given) {
  const Transpose block = given;
  for (int64_t c = 0; c < block.columns; c += kLanes) {
    for (int64_t r = 0; r < block.rows; r += kLanes) {
      const float* from = reinterpret_cast<const float*>(block.from) + r * block.from_stride + c;
      float* to = reinterpret_cast<float*>(block.to) + c * block.to_stride + r;
      F32 square[kLanes];
      unroll<kLanes>(SONNX_EACH(i) {
        square[i] = r + i < block.rows ? load_some(from + i * block.from_stride, block.columns - c) : F32{};
      });
      transpose(square);
      unroll<kLanes>(SONNX_EACH(i) {
        if (c + i < block.columns) store_some(to + i * block.to_stride, square[i], block.rows - r);
      });
    }
  }
}

}  // namespace

void add_transposes(Kernels& kernels) {
  kernels.transpose_bytes = transpose_bytes;
  kernels.transpose_words = transpose_words;
}

}  // namespace sonnx::SONNX_TARGET
