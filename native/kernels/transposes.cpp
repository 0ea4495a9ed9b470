// Transposition, a square of registers at a time.
#include "kernels/kernels.hpp"
#include "simd/vector.hpp"

namespace sonnx::SONNX_TARGET {
namespace {

void transpose_bytes(const Turn& turn) {
  const char* from = turn.from;
  char* to = turn.to;
  const int64_t rows = turn.rows, columns = turn.columns, from_stride = turn.from_stride, to_stride = turn.to_stride;
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  const int64_t whole_rows = rows / 16 * 16, whole_columns = columns / 16 * 16;
  for (int64_t c = 0; c < whole_columns; c += 16) {
    for (int64_t r = 0; r < whole_rows; r += 16) {
      Sixteen square[16], zipped[16];
      unroll<16>(SONNX_EACH(i) { square[i] = load<Sixteen>(from + (r + i) * from_stride + c); });
      for (int round = 0; round < 4; ++round) {
        unroll<8>(SONNX_EACH(i) {
          zipped[2 * i] =
              __builtin_shufflevector(square[i], square[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
          zipped[2 * i + 1] = __builtin_shufflevector(square[i], square[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
                                                      13, 29, 14, 30, 15, 31);
        });
        unroll<16>(SONNX_EACH(i) { square[i] = zipped[i]; });
      }
      unroll<16>(SONNX_EACH(i) { store(to + (c + i) * to_stride + r, square[i]); });
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c)
      to[c * to_stride + r] = from[r * from_stride + c];
  }
}

void transpose_words(const Turn& given) {
  const Turn turn = given;
  for (int64_t c = 0; c < turn.columns; c += kLanes) {
    for (int64_t r = 0; r < turn.rows; r += kLanes) {
      const float* from = reinterpret_cast<const float*>(turn.from) + r * turn.from_stride + c;
      float* to = reinterpret_cast<float*>(turn.to) + c * turn.to_stride + r;
      F32 square[kLanes];
      unroll<kLanes>(SONNX_EACH(i) {
        square[i] = r + i < turn.rows ? load_some(from + i * turn.from_stride, turn.columns - c) : F32{};
      });
      transpose(square);
      unroll<kLanes>(SONNX_EACH(i) {
        if (c + i < turn.columns) store_some(to + i * turn.to_stride, square[i], turn.rows - r);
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
