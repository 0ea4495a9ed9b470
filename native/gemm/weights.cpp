#include "gemm/weights.hpp"

namespace sonnx {
namespace {

constexpr int64_t kManyTaps = 3;

Weights::Kind kind_named(const std::string& name) {
  if (name == "float32") return Weights::Kind::float32;
  if (name == "int8") return Weights::Kind::int8;
  require(name == "depthwise" || name == "blocks", "float32, int8, depthwise or blocks");
  return name == "blocks" ? Weights::Kind::blocks : Weights::Kind::depthwise;
}

void add_column_sums(const UnpackedB& b, uint32_t* sums) {
  for (int64_t c = 0; c < b.columns; ++c) {
    const auto* column = reinterpret_cast<const int8_t*>(b.data) + c * b.column_stride;
    uint32_t sum = 0;
    for (int64_t k = 0; k < b.k_size; ++k) sum += column[k * b.k_stride];
    sums[c] += sum;
  }
}

}  // namespace

char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns) {
  if (!settings.has(name)) return nullptr;
  char* data = settings.store.take((columns + settings.context.kernels.panel) * size_of(type));
  settings.context.copy(settings.tensor(name).broadcast({columns}), {type, {columns}, {1}, data, nullptr});
  return data;
}

Weights::Weights(const Settings& settings)
    : target(&settings.context.kernels), kind(kind_named(settings.text("kind"))) {
  const Tensor& given = settings.tensor("weights");
  require(given.rank() == 4 && given.count() > 0, "weights of rank 4 that are not empty");
  groups = given.shape[0];
  segments = given.shape[1];
  length = given.shape[2];
  columns = given.shape[3];
  require(segments < INT32_MAX, "fewer segments");
  kind == Kind::blocks ? pack_blocks(settings, given) : pack_dense(settings, given);
}

void Weights::pack_dense(const Settings& settings, const Tensor& given) {
  const Kernels& kernels = settings.context.kernels;
  const bool integers = kind == Kind::int8;
  require(given.type == (integers ? Type::i8 : Type::f32), integers ? "int8 weights" : "float32 weights");
  require(kind != Kind::depthwise || (length == 1 && groups == 1), "depthwise weights of one group and length 1");
  const GemmKernel& floats = kind == Kind::depthwise ? kernels.depthwise_f32 : kernels.gemm_f32;
  const GemmKernel& kernel = integers ? kernels.gemm_u8s8 : floats;
  kr = kernel.kr;
  words = divide_up(length, kr);
  width = std::min<int64_t>(kernel.nr, round_up(columns, kernels.lanes));
  panels = divide_up(columns, width);
  panel_bytes = times(segments * words, 4 * width);
  data = settings.store.take(times(groups * panels, panel_bytes));
  const auto take_by_column = [&] {
    return reinterpret_cast<uint32_t*>(integers ? settings.store.take(4 * (all_columns() + kernels.panel)) : nullptr);
  };
  uint32_t *totals = take_by_column(), *excess = take_by_column();
  settings.context.each(groups * panels, panel_bytes, [&](int64_t p, int) {
    const int64_t group = p / panels, first = p % panels * width, column = group * columns + first;
    if (kind == Kind::float32 && segments >= kManyTaps && std::abs(given.strides[1]) == 1) {
      // The taps of a filter lie side by side, so those of one channel are transposed at once.
      const int64_t start = given.strides[1] > 0 ? 0 : segments - 1;
      const float* from = given.as<float>() + group * given.strides[0] + first * given.strides[3] - start;
      float* to = reinterpret_cast<float*>(data + p * panel_bytes) + start * words * width;
      for (int64_t k = 0; k < length; ++k) {
        kernels.pack_columns(from + k * given.strides[2], segments, static_cast<int>(std::min(width, columns - first)),
                             1, given.strides[3], to + k * width, given.strides[1] * words * width);
      }
      return;
    }
    for (int64_t s = 0; s < segments; ++s) {
      const UnpackedB b{given.at(group * given.strides[0] + s * given.strides[1] + first * given.strides[3]), length,
                        static_cast<int>(std::min(width, columns - first)), given.strides[2], given.strides[3]};
      kernel.pack_b(b, data + p * panel_bytes + s * words * 4 * width, width, integers ? excess + column : nullptr);
      if (integers) add_column_sums(b, totals + column);
    }
  });
  if (!integers) return;
  column_excess = excess;
  column_total = reinterpret_cast<const int32_t*>(totals);
  weight_zero = reinterpret_cast<const int32_t*>(by_column(settings, "weight_zero", Type::i32, all_columns()));
}

}  // namespace sonnx
