// Packs quantized and 16-bit weights into a `BlockFormat`.
#include <cstring>

#include "gemm/weights.hpp"

namespace sonnx {
namespace {

template <class Element> void gather(const char* from, int64_t stride, int64_t count, char* to) {
  const auto* source = reinterpret_cast<const Element*>(from);
  auto* target = reinterpret_cast<Element*>(to);
  for (int64_t c = 0; c < count; ++c) target[c] = source[c * stride];
}

// Entries [first, first + count) of one row of a matrix.
void copy_row(const Tensor& matrix, int64_t row, int64_t first, int64_t count, char* to) {
  const char* from = matrix.at(row * matrix.strides[-2] + first * matrix.strides[-1]);
  switch (size_of(matrix.type)) {
    case 1: return gather<uint8_t>(from, matrix.strides[-1], count, to);
    case 2: return gather<uint16_t>(from, matrix.strides[-1], count, to);
    default: return gather<uint32_t>(from, matrix.strides[-1], count, to);
  }
}

// A [K, N] matrix of 4-bit codes, one to a byte or two.
struct NibbleMatrix {
  static constexpr int kUnpacked = 0, kAlongK = 2, kAlongN = 3;

  const Tensor& bytes;
  int packed_axis;
  int64_t k_size;

  // Rows [k, k + 8) of some columns, as the words of a `BlockFormat`, which start as zeros.
  void read_words(int64_t k, int64_t first, int64_t count, uint32_t* words) const {
    if (packed_axis == kAlongK && bytes.strides[2] == 1 && k + 8 <= k_size) {
      const char* from = bytes.at(k / 2 + first * bytes.strides[3]);
      for (int64_t c = 0, stride = bytes.strides[3]; c < count; ++c) std::memcpy(words + c, from + c * stride, 4);
      for (int64_t c = 0; c < count; ++c) words[c] = interleaved(words[c]);
      return;
    }
    for (int64_t row = k; row < std::min(k + 8, k_size); ++row) {
      uint8_t codes[kWidestPanel];
      read_row(row, first, count, codes);
      const auto shift = static_cast<int>(row % 4 * 8 + row % 8 / 4 * 4);
      for (int64_t c = 0; c < count; ++c) words[c] |= (codes[c] & 15U) << shift;
    }
  }

 private:
  // Nibbles 0 1 2 3 4 5 6 7 to 0 4 1 5 2 6 3 7: the middle bytes swap, and then the middle nibbles of each half.
  static uint32_t interleaved(uint32_t word) {
    uint32_t moved = (word ^ word >> 8) & 0x0000FF00U;
    word ^= moved | moved << 8;
    moved = (word ^ word >> 4) & 0x00F000F0U;
    return word ^ (moved | moved << 4);
  }

  // Into the low halves of `codes`.
  void read_row(int64_t k, int64_t first, int64_t count, uint8_t* codes) const {
    if (packed_axis == kAlongN) {
      uint8_t pairs[kWidestPanel / 2];
      copy_row(bytes, k, first / 2, count / 2, reinterpret_cast<char*>(pairs));
      for (int64_t i = 0; i < count / 2; ++i) {
        codes[2 * i] = pairs[i];
        codes[2 * i + 1] = pairs[i] >> 4;
      }
      return;
    }
    copy_row(bytes, packed_axis == kAlongK ? k / 2 : k, first, count, reinterpret_cast<char*>(codes));
    if (packed_axis != kAlongK || k % 2 == 0) return;
    for (int64_t c = 0; c < count; ++c) codes[c] >>= 4;
  }
};

// In 16 bits where that changes none of them: one row times a matrix takes as long as reading it.
Tensor shortest_scales(Context& context, const Tensor& scales) {
  if (scales.type != Type::f32) return scales;
  const Tensor in_memory = context.dense(scales.permuted(scales.memory_order()));
  for (const Type type : {Type::bf16, Type::f16}) {
    Tensor halves = context.narrowed(in_memory, type);
    if (std::memcmp(context.floats(halves).data, in_memory.data, 4 * scales.count()) != 0) continue;
    halves.shape = scales.shape;
    halves.strides = dense_strides(scales.shape, scales.memory_order());
    return halves;
  }
  return scales;
}

bool is_uniform(Context& context, const Tensor& bytes) {
  const Tensor x = context.dense(bytes.permuted(bytes.memory_order()));
  return std::memcmp(x.data, x.data + 1, x.count() - 1) == 0;
}

}  // namespace

void Weights::pack_blocks(const Settings& settings, const Tensor& given) {
  Context& context = settings.context;
  const bool is_packed = settings.has("packed_type");
  const Type type = is_packed ? settings.type("packed_type") : given.type;
  const bool nibbles = type == Type::e2m1 || type == Type::i4 || type == Type::u4;
  const int64_t packed_axis = is_packed ? settings.integer("packed_axis") : NibbleMatrix::kUnpacked;
  if (is_packed) {
    require(nibbles && given.type == Type::u8, "4-bit codes in uint8");
    require(packed_axis == NibbleMatrix::kAlongK || packed_axis == NibbleMatrix::kAlongN, "a packed axis of 2 or 3");
    (packed_axis == NibbleMatrix::kAlongK ? length : columns) *= 2;
  }
  require(nibbles || type == Type::i8 || type == Type::e4m3 || type == Type::f16 || type == Type::bf16,
          "weights of 4, 8 or 16 bits");
  require(groups == 1 && segments == 1, "one matrix of blocks");
  const int64_t block = settings.integer("block");
  require(block >= 8 && block <= 128 && (block & (block - 1)) == 0, "blocks of 8, 16, 32, 64 or 128");
  const int64_t blocks = divide_up(length, block);
  const Dims by_block{blocks, columns};

  format = {type == Type::i4 ? Type::u4 : type,
            Type::opaque,
            settings.type("dequantized_type"),
            false,
            0,
            static_cast<int>(block),
            0};
  require(is_float(format.rounded), "a float type for the weights");
  Tensor scales, zeros;
  if (settings.has("scales")) {
    const Tensor& all = settings.tensor("scales");
    require(is_float(all.type) || (all.type == Type::e4m3 && settings.has("global_scale")), "float or e4m3 scales");
    scales = shortest_scales(context, all).broadcast(by_block);
    format.scales = scales.type;
  }
  if (auto* found = reinterpret_cast<float*>(by_column(settings, "global_scale", Type::f32, columns))) {
    for (int64_t c = 0; c < columns; ++c) found[c] *= 256;  // as `load_e4m3` wants it
    global_scales = found;
  }
  // int4 is stored as uint4, with codes and zero points raised by 8.
  const int raised = type == Type::i4 ? 8 : 0;
  format.zero = raised;
  if (settings.has("zero_points")) {
    const Tensor& all = settings.tensor("zero_points");
    require(all.type == Type::i8 && (type == Type::i4 || type == Type::u4 || type == Type::i8),
            "int8 zero points, for codes that can have them");
    zeros = all.broadcast(by_block);
    format.zero_points = !nibbles || !is_uniform(context, all);
    format.zero = format.zero_points ? 0 : raised + *all.as<int8_t>();
  }
  format.codebook = reinterpret_cast<const float*>(by_column(settings, "codebook", Type::f32, 16));
  require(!format.codebook || (type == Type::u4 && !zeros.data), "a codebook for uint4 without zero points");

  width = context.kernels.gemv.nr;
  require(width <= kWidestPanel, "a narrower panel");
  panels = divide_up(columns, width);
  words = blocks * block;
  const int64_t scale_bytes = scales.data ? width * size_of(scales.type) : 0;
  const int64_t head_bytes = scale_bytes + (format.zero_points ? width : 0);
  const int64_t row_bytes = nibbles ? width / 2 : width * size_of(type);
  format.block_bytes = head_bytes + block * row_bytes;
  panel_bytes = times(blocks, format.block_bytes);
  data = settings.store.take(times(panels, panel_bytes));

  const NibbleMatrix matrix{given, static_cast<int>(packed_axis), length};
  context.each(panels * blocks, block * width, [&](int64_t i, int) {
    const int64_t b = i % blocks, first = i / blocks * width, count = std::min(width, columns - first);
    char* to = data + i * format.block_bytes;
    if (scales.data) copy_row(scales, b, first, count, to);
    if (format.zero_points) {
      copy_row(zeros, b, first, count, to + scale_bytes);
      for (int64_t c = 0; c < count; ++c) to[scale_bytes + c] = static_cast<char>(to[scale_bytes + c] + raised);
    }
    to += head_bytes;
    const int64_t end = std::min((b + 1) * block, length), step = nibbles ? 8 : 1;
    for (int64_t k = b * block; k < end; k += step, to += step * row_bytes) {
      if (type == Type::i8) {
        char codes[kWidestPanel], *words_start = to - k % 4 * row_bytes;
        copy_row(given, k, first, count, codes);
        for (int64_t c = 0; c < count; ++c) words_start[4 * c + k % 4] = codes[c];
        continue;
      }
      if (!nibbles) {
        copy_row(given, k, first, count, to);
        continue;
      }
      auto* row_words = reinterpret_cast<uint32_t*>(to);
      matrix.read_words(k, first, count, row_words);
      for (int64_t c = 0; c < count; ++c) row_words[c] ^= raised * 0x11111111U;
    }
  });
}

}  // namespace sonnx
