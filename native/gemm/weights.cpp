#include "gemm/weights.hpp"

#include <cstring>

namespace sonnx {
namespace {

Weights::Kind kind_named(const std::string& name) {
  if (name == "floats") return Weights::Kind::floats;
  if (name == "integers") return Weights::Kind::integers;
  require(name == "depthwise" || name == "narrow", "floats, integers, depthwise or narrow");
  return name == "narrow" ? Weights::Kind::narrow : Weights::Kind::depthwise;
}

// Entries [first, first + count) of one row of a matrix.
void copy_row(const Tensor& matrix, int64_t row, int64_t first, int64_t count, char* to) {
  const char* from = matrix.at(row * matrix.strides[-2] + first * matrix.strides[-1]);
  const int64_t size = size_of(matrix.type), step = matrix.strides[-1] * size;
  if (step == size) {
    std::memcpy(to, from, count * size);
  } else if (size == 1) {
    for (int64_t c = 0; c < count; ++c) to[c] = from[c * step];
  } else {
    for (int64_t c = 0; c < count; ++c) std::memcpy(to + c * size, from + c * step, size);
  }
}

}  // namespace

char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns) {
  if (!settings.has(name)) return nullptr;
  char* data = settings.store.take((columns + settings.context.kernels.panel) * size_of(type));
  settings.context.copy(settings.tensor(name).broadcast({columns}), {type, {columns}, {1}, data, nullptr});
  return data;
}

Weights::Weights(const Settings& settings) : kind(kind_named(settings.text("kind"))) {
  const Tensor& given = settings.tensor("weights");
  const Kernels& kernels = settings.context.kernels;
  require(given.rank() == 4 && given.count() > 0, "weights of rank 4 that are not empty");
  groups = given.shape[0];
  segments = given.shape[1];
  length = given.shape[2];
  columns = given.shape[3];
  require(segments < INT32_MAX, "fewer segments");
  words = kind == Kind::integers ? divide_up(length, 4) : length;
  width = kind == Kind::narrow ? kernels.panel : std::min<int64_t>(kernels.panel, round_up(columns, kernels.lanes));
  panels = divide_up(columns, width);
  if (kind == Kind::narrow) {
    pack_blocks(settings, given);
    return;
  }
  panel_bytes = times(segments * words, 4 * width);
  data = settings.store.take(times(groups * panels, panel_bytes));
  kind == Kind::integers ? pack_integers(settings, given) : pack_floats(settings, given);
}

void Weights::pack_floats(const Settings& settings, const Tensor& given) {
  require(given.type == Type::f32, "float32 weights");
  require(kind == Kind::floats || (length == 1 && groups == 1), "depthwise weights of one group and length 1");
  settings.context.each(groups * panels, panel_bytes, [&](int64_t p, int) {
    const int64_t first = p % panels * width;
    for (int64_t s = 0; s < segments; ++s) {
      const float* from =
          given.as<float>() + p / panels * given.strides[0] + s * given.strides[1] + first * given.strides[3];
      settings.context.kernels.pack_columns(
          from, length, static_cast<int>(std::min(width, columns - first)), given.strides[2], given.strides[3],
          reinterpret_cast<float*>(data + p * panel_bytes) + s * words * width, width);
    }
  });
}

void Weights::pack_integers(const Settings& settings, const Tensor& given) {
  require(given.type == Type::i8, "int8 weights");
  auto* totals = reinterpret_cast<uint32_t*>(settings.store.take(4 * (all_columns() + settings.context.kernels.panel)));
  auto* excess = reinterpret_cast<uint32_t*>(
      settings.context.kernels.row_correction ? settings.store.take(4 * all_columns()) : nullptr);
  settings.context.each(groups * panels, panel_bytes, [&, stride = given.strides[2], count = length](int64_t p, int) {
    const int64_t group = p / panels, first = p % panels * width, row_bytes = 4 * width;
    for (int64_t c = first; c < std::min(first + width, columns); ++c) {
      uint32_t total = 0;
      for (int64_t s = 0; s < segments; ++s) {
        const int8_t* from =
            given.as<int8_t>() + group * given.strides[0] + s * given.strides[1] + c * given.strides[3];
        auto* to = reinterpret_cast<int8_t*>(data + p * panel_bytes + s * words * row_bytes + (c - first) * 4);
        for (int64_t k = 0; k < count; ++k) total += to[k / 4 * row_bytes + k % 4] = from[k * stride];
        for (int64_t k = 0; excess && k < words; ++k) {
          int8_t* word = to + k * row_bytes;
          std::swap(word[1], word[2]);
          excess[group * columns + c] += word[0] * word[1] + word[2] * word[3];
        }
      }
      totals[group * columns + c] = total;
    }
  });
  column_excess = excess;
  column_total = reinterpret_cast<const int32_t*>(totals);
  weight_zero = reinterpret_cast<const int32_t*>(by_column(settings, "weight_zero", Type::i32, all_columns()));
}

void Weights::pack_blocks(const Settings& settings, const Tensor& given) {
  const Type type = given.type;
  const int64_t block = settings.integer("block");
  const bool nibbles = type == Type::e2m1 || type == Type::i4 || type == Type::u4;
  require(nibbles || type == Type::i8 || type == Type::e4m3 || type == Type::f16 || type == Type::bf16,
          "narrow weights");
  require(groups == 1 && segments == 1, "one narrow matrix");
  require(block >= 8 && block <= 128 && (block & (block - 1)) == 0, "blocks of 8, 16, 32, 64 or 128");
  const int64_t blocks = divide_up(length, block);
  const auto by_block = [&](const char* name) {
    return settings.has(name) ? settings.tensor(name).broadcast({blocks, columns}) : Tensor{};
  };
  const Tensor scales = by_block("scales"), zeros = by_block("zero_points");
  require(!scales.data || scales.type == Type::f32 || (scales.type == Type::e4m3 && settings.has("factors")),
          "float32 or e4m3 scales");
  require(!zeros.data || zeros.type == Type::i8, "int8 zero points");
  require(is_float(settings.type("weight_type")), "a float type for the weights");
  if (auto* found = reinterpret_cast<float*>(by_column(settings, "factors", Type::f32, columns))) {
    for (int64_t c = 0; c < columns; ++c) found[c] *= 256;  // as `load_e4m3` wants it
    factors = found;
  }

  const int64_t scale_bytes = scales.data ? width * size_of(scales.type) : 0,
                head = scale_bytes + (zeros.data ? width : 0);
  const int64_t row_bytes = width * size_of(type), block_bytes = head + block * row_bytes / (nibbles ? 2 : 1);
  format = {type,       scales.type, settings.type("weight_type"), zeros.data != nullptr, static_cast<int>(block),
            block_bytes};
  words = blocks * block;
  panel_bytes = times(blocks, block_bytes);
  data = settings.store.take(times(panels, panel_bytes));
  settings.context.each(panels * blocks, block * width, [&](int64_t i, int) {
    const int64_t b = i % blocks, first = i / blocks * width, count = std::min(width, columns - first);
    char* to = data + i * block_bytes;
    if (scales.data) copy_row(scales, b, first, count, to);
    if (zeros.data) copy_row(zeros, b, first, count, to + scale_bytes);
    for (int64_t k = 0; k < std::min(block, length - b * block); ++k) {
      if (!nibbles) {
        copy_row(given, b * block + k, first, count, to + head + k * row_bytes);
        continue;
      }
      const uint8_t* from = given.as<uint8_t>() + (b * block + k) * given.strides[2] + first * given.strides[3];
      auto* word = reinterpret_cast<uint32_t*>(to + head + k / 8 * 4 * width);
      const int64_t shift = k % 4 * 8 + k % 8 / 4 * 4;
      for (int64_t c = 0, step = given.strides[3]; c < count; ++c) word[c] |= (from[c * step] & 15U) << shift;
    }
  });
}

}  // namespace sonnx
