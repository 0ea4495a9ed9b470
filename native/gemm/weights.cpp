#include "gemm/weights.hpp"

#include <cstring>

namespace sonnx {
namespace {

using Kind = Weights::Kind;

constexpr int64_t kManyTaps = 3;
// float32 holds any sum of this many products of bytes.
constexpr int64_t kMostDepthwiseTaps = 256;

Kind kind_named(const std::string& name) {
  constexpr Kind kKinds[] = {Kind::float32, Kind::int8, Kind::winograd, Kind::depthwise, Kind::blocks};
  return kKinds[named(name, {"float32", "int8", "winograd", "depthwise", "blocks"})];
}

const GemmKernel& depthwise_kernel(Context& context, const Tensor& given) {
  if (given.type == Type::f32) return context.kernels.depthwise_f32;
  require(given.type == Type::i16 && given.shape[1] <= kMostDepthwiseTaps, "float32 weights, or a few of int16");
  const Tensor dense = context.dense(given);
  const auto [least, most] = std::minmax_element(dense.as<int16_t>(), dense.as<int16_t>() + dense.count());
  require(*least >= -255 && *most <= 255, "differences of bytes");
  return *least >= -128 && *most < 128 ? context.kernels.depthwise_u8s8 : context.kernels.depthwise_u8;
}

const GemmKernel& dense_kernel(Context& context, Kind kind, const Tensor& given) {
  if (kind == Kind::depthwise) {
    require(given.shape[0] == 1 && given.shape[2] == 1, "depthwise weights of one group and length 1");
    return depthwise_kernel(context, given);
  }
  if (kind == Kind::bfloat16) return context.kernels.gemm_bf16;
  const bool integers = kind == Kind::int8;
  require(given.type == (integers ? Type::i8 : Type::f32), integers ? "int8 weights" : "float32 weights");
  return integers ? context.kernels.gemm_u8s8 : context.kernels.gemm_f32;
}

}  // namespace

void repeat_into_padding(void* values, int64_t size, int64_t columns, int64_t panel) {
  auto* bytes = static_cast<char*>(values);
  for (int64_t i = 0; columns < panel && i < panel * size; ++i) bytes[columns * size + i] = bytes[i];
}

char* by_column(const Settings& settings, const std::string& name, Type type, int64_t columns, int64_t repeats) {
  if (!settings.has(name)) return nullptr;
  char* data = settings.store.take((columns + settings.context.kernels.panel) * size_of(type));
  const Dims shape{repeats, columns / repeats};
  settings.context.copy(settings.tensor(name).broadcast({shape[1]}).broadcast(shape),
                        {type, shape, {shape[1], 1}, data, nullptr});
  repeat_into_padding(data, size_of(type), columns, settings.context.kernels.panel);
  return data;
}

Tensor sign_flipped(Context& context, const Tensor& x) {
  const Dims order = x.memory_order();
  const Tensor from = context.dense(x.permuted(order));
  Tensor to = context.allocate(x.type == Type::u8 ? Type::i8 : Type::u8, x.shape, order);
  context.ranges(
      x.count(), 1, [source = from.as<uint8_t>(), target = to.as<uint8_t>()](int64_t first, int64_t last, int) {
        std::transform(source + first, source + last, target + first, [](uint8_t byte) { return byte ^ 0x80; });
      });
  return to;
}

void Weights::take_shape(const Tensor& given) {
  require(given.rank() == 4 && given.count() > 0, "weights of rank 4 that are not empty");
  groups = given.shape[0];
  segments = given.shape[1];
  length = given.shape[2];
  columns = given.shape[3];
  require(segments < INT32_MAX, "fewer segments");
}

void Weights::lay_out_panels(const GemmKernel& chosen) {
  kernel = &chosen;
  // A word of depthwise weights holds several taps, for all of a panel.
  const bool by_taps = kind == Kind::depthwise && chosen.kr > 1;
  kr = by_taps ? 1 : chosen.kr;
  words = divide_up(length, kr);
  width = by_taps ? chosen.nr : std::min<int64_t>(chosen.nr, round_up(columns, target->lanes));
  panels = divide_up(columns, width);
  panel_bytes = times(by_taps ? divide_up(segments, chosen.kr) : segments * words, 4 * width);
}

// `take(bytes)` gives zeroed memory.
template <class Take> void Weights::pack_dense(Context& context, const Tensor& given, const Take& take) {
  lay_out_panels(dense_kernel(context, kind, given));
  data = take(times(groups * panels, panel_bytes));
  const auto take_by_column = [&] {
    return reinterpret_cast<uint32_t*>(is_float(given.type) ? nullptr : take(4 * (all_columns() + target->panel)));
  };
  uint32_t *totals = take_by_column(), *excess = take_by_column();
  context.each(groups * panels, panel_bytes, [&](int64_t p, int) {
    const int64_t group = p / panels, first = p % panels * width, column = group * columns + first;
    const int count = static_cast<int>(std::min(width, columns - first));
    const ColumnSums sums = totals ? ColumnSums{totals + column, excess + column} : ColumnSums{};
    const char* corner = given.at(group * given.strides[0] + first * given.strides[3]);
    char* to = data + p * panel_bytes;
    if (kind == Kind::depthwise)
      return kernel->pack_b({corner, segments, count, given.strides[1], given.strides[3]}, to, width, sums);
    if (kind == Kind::float32 && segments >= kManyTaps && std::abs(given.strides[1]) == 1) {
      // The taps of a filter lie side by side, so those of one channel are transposed at once.
      const int64_t start = given.strides[1] > 0 ? 0 : segments - 1;
      for (int64_t k = 0; k < length; ++k) {
        target->pack_columns(reinterpret_cast<const float*>(corner) - start + k * given.strides[2], segments, count, 1,
                             given.strides[3], reinterpret_cast<float*>(to) + (start * words + k) * width,
                             given.strides[1] * words * width);
      }
      return;
    }
    for (int64_t s = 0; s < segments; ++s) {
      const char* from = corner + s * given.strides[1] * size_of(given.type);
      kernel->pack_b({from, length, count, given.strides[2], given.strides[3]}, to + s * words * 4 * width, width,
                     sums);
    }
  });
  if (totals) repeat_into_padding(totals, 4, all_columns(), target->panel);
  column_excess = excess;
  column_total = reinterpret_cast<const int32_t*>(totals);
}

Weights::Weights(const Settings& settings)
    : target(&settings.context.kernels), kind(kind_named(settings.text("kind"))) {
  const Tensor& given = settings.tensor("weights");
  take_shape(given);
  const auto take = [&](int64_t bytes) { return settings.store.take(bytes); };
  const bool is_bfloat16 = settings.flag("native_bfloat16") && given.type == Type::bf16;
  // The word of an odd length would reach into a neighbour, which may be NaN.
  if (is_bfloat16 && target->gemm_bf16.run && length % 2 == 0 && (kind == Kind::float32 || kind == Kind::blocks)) {
    kind = Kind::bfloat16;
    static_cast<void>(settings.has("block"));  // it is for other CPUs
    pack_dense(settings.context, given, take);
  } else if (kind == Kind::blocks) {
    pack_blocks(settings, given);
  } else if (kind == Kind::winograd) {
    pack_winograd(settings, given);
  } else {
    pack_dense(settings.context, is_bfloat16 ? settings.context.floats(given) : given, take);
  }
  if (kind == Kind::int8)
    weight_zero = reinterpret_cast<const int32_t*>(by_column(settings, "weight_zero", Type::i32, all_columns()));
}

Weights::Weights(Context& context, const Tensor& given, const Tensor* zero_points)
    : target(&context.kernels), kind(Kind::int8) {
  require(is_byte(given.type) && (!zero_points || zero_points->type == given.type), "weights and zero points of bytes");
  take_shape(given);
  const auto take = [&](int64_t bytes) {
    const Tensor block = context.allocate(Type::u8, {bytes});
    memory_.push_back(block.storage);
    return static_cast<char*>(std::memset(block.data, 0, bytes));
  };
  const int lowered = given.type == Type::u8 ? 128 : 0;
  pack_dense(context, lowered ? sign_flipped(context, given) : given, take);
  auto* zeros = reinterpret_cast<int32_t*>(take(4 * (all_columns() + target->panel)));
  const Tensor each = zero_points ? context.dense(zero_points->broadcast({groups, columns})) : Tensor{};
  for (int64_t c = 0; c < all_columns(); ++c) {
    zeros[c] = static_cast<int32_t>(zero_points ? each.integer(c) : 0) - lowered;
    if (zeros[c]) weight_zero = zeros;
  }
}

}  // namespace sonnx
